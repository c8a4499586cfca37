import shutil
from pathlib import Path

import pytest

from hudilike import Changes
from tests.shared import require


def rows(run, *options):
    outcome = run("read t --json", *options)
    assert outcome.code == 0, outcome.err
    return {row["id"]: row["name"] for row in outcome.objects}


def put(run, text):
    [commit] = run("upsert t - --key id --json", stdin=f"id,name\n{text}\n").objects
    return commit


def data_bytes():
    files = [path for path in Path("t").iterdir() if path.is_file()]
    return sum(path.stat().st_size for path in files)


def test_states_are_read_restored_expired_and_cleaned(run):
    commits = [put(run, text) for text in ("1,a", "2,b\n3,c", "1,z")]
    states = [{1: "a"}, {1: "a", 2: "b", 3: "c"}, {1: "z", 2: "b", 3: "c"}]
    for commit, state in zip(commits, states, strict=True):
        assert rows(run, "--as-of", commit["instant"]) == state
        assert rows(run, "--as-of", commit["completed_at"]) == state
    _, second, third = (commit["instant"] for commit in commits)

    assert run(f"restore t {second}").out.startswith(f"Restored {second} (commit ")
    assert (rows(run), rows(run, "--as-of", third)) == (states[1], states[2])
    assert run(f"expire t {third} --json").objects == [{"expired": third}]
    gone = run(f"read t --as-of {third}")
    assert (gone.code, "no readable state" in gone.err) == (1, True)

    run("configure t retain_max_commits=3 reader_grace=0s")
    before = data_bytes()
    [planned] = run("clean t --dry-run --json").objects
    assert data_bytes() == before
    assert run("clean t --json").objects == [planned]
    assert data_bytes() < before
    assert (rows(run), rows(run, "--as-of", second)) == (states[1], states[1])


def test_the_times_that_history_prints_name_their_own_states(run):
    for name in "abc":
        put(run, f"1,{name}")
    times = [line.split()[2] for line in run("history t").out.splitlines()[-3:]]
    assert [rows(run, "--as-of", time) for time in times] == [{1: name} for name in "abc"]


def test_a_savepoint_names_a_state_until_it_is_dropped(run):
    first = put(run, "1,a")["instant"]
    put(run, "1,b")
    assert run(f"savepoint t old {first}").code == run("savepoint t new").code == 0
    assert (rows(run, "--as-of=old"), rows(run, "--as-of=new")) == ({1: "a"}, {1: "b"})
    assert run("savepoint t old --drop").out == "Dropped the savepoint old\n"
    lines = [line.split() for line in run("describe t").out.splitlines()]
    assert ["savepoints", "new"] in lines
    assert ["retain_for", "24h"] in lines
    assert ["archival", "held", "by", "none"] in lines


def test_configure_prints_all_settings_and_refuses_bad_ones(run, orders):
    assert run("configure t retain_max_commits=5 --json").objects[0]["retain_max_commits"] == 5
    assert "retain_max_commits   none" in run("configure t retain_max_commits=none").out
    for bad in ("retain_for=7", "other=1"):
        outcome = run("configure t", bad)
        assert (outcome.code, "setting" in outcome.err) == (1, True)


def test_changes_name_the_next_cursor(run):
    first = put(run, "1,a\n2,b")["instant"]
    second = put(run, "1,z")["instant"]
    run("delete t 2")
    outcome = run(f"changes t --after {first} --until {second}")
    assert outcome.out == "id,name,_change_type\n1,z,update\n"
    assert outcome.err == f"Next cursor: {second}\n"


def test_a_cursor_file_gives_each_change_once(run):
    def changes():
        outcome = run("changes t --json --cursor-file c")
        assert outcome.code == 0, outcome.err
        return [(row["id"], row["_change_type"]) for row in outcome.objects]

    run("create t --key id --schema", "id int64, name string")
    assert changes() == []
    put(run, "1,a")
    assert (changes(), changes()) == ([(1, "insert")], [])
    run("delete t --where", "name = 'a'")
    assert changes() == [(1, "delete")]


def test_the_cursor_stays_if_the_output_fails(run, monkeypatch):
    def failing(self):
        yield from []
        raise OSError("broken")

    first = put(run, "1,a")["instant"]
    run("changes t --cursor-file c")
    put(run, "1,b")
    monkeypatch.setattr(Changes, "to_batches", failing)
    assert run("changes t --cursor-file c -o out.csv").code == 1
    assert Path("c").read_text() == f"{first}\n"
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("name", ["empty", "missing/c"])
def test_an_unusable_cursor_file_stops_the_call_before_any_output(run, orders, name):
    Path("empty").touch()
    outcome = run("changes t --cursor-file", name)
    assert (outcome.code, outcome.out, name in outcome.err) == (1, "", True)


def test_overwrite_replaces_partitions_or_the_table(run, orders):
    text = "id,seq,name,day\n3,1,c,2025-02-09\n"
    assert run("overwrite t - --partitions-only", stdin=text).code == 0
    assert rows(run) == {1: "Zoë", 3: "c"}
    assert run("overwrite t - --json", stdin=text).objects[0]["operation"] == "overwrite"
    assert rows(run) == {3: "c"}


def test_overwrite_refuses_an_input_of_no_bytes(run, orders):
    assert "delete --where true" in run("overwrite t -").err
    assert "2 deleted" in run("delete t --where true").out


def test_cluster_sorts(run):
    put(run, "1,c\n2,a\n3,b")
    assert run("cluster t").out == "Nothing to cluster\n"
    assert run("cluster t --sort-by name").out.startswith("Clustered")
    assert list(rows(run)) == [2, 3, 1]


@pytest.mark.parametrize("command", ["create t --like a.csv", "upsert t a.csv"])
def test_a_copy_on_write_table_has_no_logs(run, command):
    for call in (command, "upsert t a.csv", "upsert t a.csv"):
        assert run(f"{call} --key id --table-type copy_on_write").code == 0
    [facts] = run("describe t --json").objects
    assert (facts["table_type"], facts["log_files"]) == ("copy_on_write", 0)


def test_a_spark_table_is_writable_once_adopted(run):
    shutil.unpack_archive(require("hudi-tables/mor/v9_txns_simple_meta.zip"), "spark")
    uri = str(next(Path("spark").glob("**/.hoodie")).parent)
    assert "nothing was changed" in run(f"adopt {uri} --dry-run").err
    assert "hudilike adopt" in run(f"delete {uri} --where true").err
    [facts] = run(f"adopt {uri} --json").objects
    assert facts["writable"]
    assert run(f"read {uri} -o all.csv").code == 0
    assert run(f"upsert {uri} all.csv --json").objects[0]["updated"] == facts["rows"]


def test_a_version_8_table_is_released_and_adopted(run):
    assert run("upsert t a.csv --key id --table-version 8").code == 0
    assert (
        "--table-version is 9, but the table has 8" in run("upsert t a.csv --table-version 9").err
    )
    assert "newest format" in run("upgrade t").out
    assert run("release t --json").objects[0]["operation"] == "release"
    assert "hudilike adopt" in run("upsert t a.csv").err
    assert run("adopt t --json").objects[0]["table_version"] == 8
    assert run("upsert t a.csv --json").objects[0]["updated"] == 2
