"""The file groups of a partition share their layers and their file of deletes."""

import random
from uuid import UUID

import pytest

from hudilike.runtime import Sizes
from hudilike.views.bundles import bundle_slices
from hudilike.views.files import SHARED
from tests.checks import create, down, files_of, reopen, up
from tests.crashes.faults import once, watched
from tests.views.checks import FORGETFUL, assert_same, by_duckdb, check_view, newest_metadata
from tests.views.clients import pyiceberg
from tests.views.delta.readers import assert_delta, check_delta
from tests.views.delta.test_life import RUNS

KEYS = range(200)


def with_groups(path, groups, **options):
    create(path, **options).close()
    table = reopen(path, sizes=Sizes(group_rows=len(KEYS) // groups))
    table.upsert([up(key, 0, f"v{key}") for key in KEYS])
    return table


def compact_some(table, choose):
    return table.engine.compact(None, choose)


@pytest.mark.parametrize("groups", [2, 40])
def test_a_refresh_writes_as_many_files_however_many_groups_changed(path, duckdb, groups):
    table, calls = with_groups(path, groups), []
    refresher = watched(path, lambda *call: calls.append(call))
    for seq in (1, 2):
        table.upsert(
            [up(key, seq) for key in KEYS[seq::4]] + [down(key, seq) for key in KEYS[::50]]
        )
        calls.clear()
        for name in ("iceberg", "delta"):
            refresher.view(name)
    assert len({file for _, file in calls if ".log." in file}) == groups
    written = [file.rpartition(".")[2] for method, file in calls if method == "write"]
    assert sorted(written) == [*["avro"] * 4, "bin", "parquet", "parquet"]
    assert not any(file.endswith(".parquet") for method, file in calls if method == "read")
    check_view(table, duckdb)
    check_delta(table)


def test_a_merge_leaves_a_large_old_layer_alone(path):
    table, calls, read = with_groups(path, 4), [], []
    refresher = watched(path, lambda *call: calls.append(call))
    for seq in range(1, 11):
        table.upsert([up(key, seq) for key in (KEYS[::2] if seq == 1 else [seq])])
        calls.clear()
        refresher.view("delta")
        read.append(len({file for _, file in calls if ".log." in file}))
    assert read == [4, *[1] * 7, 8, 1]
    check_delta(table)


def test_a_group_with_large_logs_has_files_of_its_own(path):
    table, calls = with_groups(path, 4), []
    refresher = watched(path, lambda *call: calls.append(call), sizes=Sizes(group_bytes=20_000))
    table.upsert([up(0, 1, "large" * 2000), up(60, 1), up(110, 1)])
    refresher.view("delta")
    assert len(list(path.glob(f"{SHARED}/*.parquet"))) == 2
    compact_some(table, lambda slices: [s for s in slices if s.data_bytes > 10_000])
    calls.clear()
    refresher.view("delta")
    assert not any(".log." in file for _, file in calls)
    check_delta(table)


def test_groups_with_many_deletes_are_not_taken_together(path):
    """Such logs hold no rows, but a refresh holds all the ids of a bundle at once."""
    table = with_groups(path, 4)
    table.delete([*KEYS[:40], *KEYS[50:90], 100, 150])
    bundles = bundle_slices(table.engine.latest().files, Sizes(group_bytes=4000))
    assert sorted([log.deletes for log in b.logs] for b in bundles) == [[1, 1], [40], [40]]


def test_a_refresh_reads_no_log_that_only_deletes(path):
    table, calls = with_groups(path, 4), []
    table.delete([*KEYS[::7]])
    watched(path, lambda *call: calls.append(call)).view("delta")
    assert not any(".log." in file for _, file in calls)
    check_delta(table)


def lose_a_race(path, table, name):
    """Leave a layer that no version names, and whose index is the last of its digest."""
    table.upsert([up(0, 1)])
    overtake = once("write", SHARED, lambda _: table.view(name))
    watched(path, overtake, new_id=lambda: UUID(int=2**128 - 1)).view(name)
    return lambda: table.upsert([up(199, 2)])


def merge_a_layer_away(_, table, name):
    """Leave a layer that has all the logs which remain once the second group is compacted."""
    for seq, key in enumerate([0, *[199] * 5], 1):
        table.upsert([up(key, seq)])
        table.view(name)
    return lambda: compact_some(table, lambda slices: [s for s in slices if len(s.logs) > 1])


@pytest.mark.parametrize("name", ["iceberg", "delta"])
@pytest.mark.parametrize("leave_unused", [lose_a_race, merge_a_layer_away])
def test_a_refresh_takes_up_no_layer_that_a_clean_is_about_to_delete(path, name, leave_unused):
    table = with_groups(path, 2, settings=FORGETFUL)
    commit, refreshed = leave_unused(path, table, name), []

    def meanwhile(_):
        commit()
        refreshed.append(table.view(name))

    watched(path, once("delete", SHARED, meanwhile)).clean()
    assert refreshed
    if name == "delta":
        assert_delta(path, table.scan().to_arrow())
    else:
        assert_same(pyiceberg(newest_metadata(path)).scan().to_arrow(), table.scan().to_arrow())


def test_an_erased_row_leaves_the_layer_that_it_shared(path):
    table = with_groups(path, 4, partition_by="region")
    table.upsert([up(0, 1, "zz-secret"), up(199, 1), up(300, 1, region="zz-place")])
    for name in ("iceberg", "delta"):
        table.view(name)
    assert table.erase([0, 300]).ok
    # Only the name of a partition's folder may remain, as the report says.
    left = {f: data.replace(b"region=zz-place/", b"") for f, data in files_of(path).items()}
    assert [f for f, data in left.items() if b"zz-secret" in data] == []
    assert [f for f, data in left.items() if b"zz-place" in data and "_delta_log" in f] == []
    check_delta(table)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, RUNS))]
)
def test_a_random_life_of_many_groups(path, duckdb, seed):
    chance, past = random.Random(seed), {}
    with_groups(path, 20, settings=FORGETFUL if seed % 3 == 2 else {}).close()
    sizes = Sizes(
        group_rows=12,
        group_bytes=chance.choice([6000, 1 << 20]),
        log_bundle_bytes=chance.choice([1, 1 << 20]),
        manifest_groups=chance.choice([4, 32]),
        view_row_files=8,
    )
    table = reopen(path, sizes=sizes)

    def keys():
        return chance.sample(range(220), chance.choice([1, 3, 25]))

    def travel(_):
        """Show a past state, which starts from the files of a later one."""
        if known := sorted(past.keys() & {commit.instant for commit in table.history()}):
            instant = chance.choice(known)
            view = table.engine.refresh_view("iceberg", lambda history: history.find(instant))
            assert_same(pyiceberg(view.metadata_location).scan().to_arrow(), past[instant])

    operations = [
        *[lambda step: table.upsert([up(key, step, "v" * step) for key in keys()])] * 5,
        *[lambda step: table.upsert([up(1000 + step, step)])] * 3,
        *[lambda step: table.upsert([down(key, step) for key in keys()])] * 2,
        lambda _: compact_some(table, lambda slices: chance.sample(slices, min(len(slices), 2))),
        lambda _: table.clean(),
        travel,
    ]
    for step in range(1, 31):
        chance.choice(operations)(step)
        past[table.history()[-1].instant] = rows = table.scan().to_arrow()
        for name in chance.sample(["iceberg", "delta", None], 2):
            if name == "delta":
                check_delta(table)
            elif name:
                location = table.view(name)
                assert_same(pyiceberg(location).scan().to_arrow(), rows)
                assert_same(by_duckdb(duckdb, location), rows)
    assert table.verify().ok
