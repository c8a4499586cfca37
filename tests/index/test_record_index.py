"""The index is exact, and its cache is only ever a shortcut."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from hudilike import Table, TableNotFoundError
from hudilike.format import keys
from hudilike.index import cache
from hudilike.index.cache import IndexCache
from hudilike.index.index import Run, entries, merged_shards, shard_of
from tests.checks import TINY, Model, check, counts, create, down, reopen, up


def loaded(path, count=40, sizes=TINY):
    create(path)
    with reopen(path, sizes=sizes) as table:
        table.upsert([up(key, 5, "a") for key in range(count)])
        table.upsert([down(0, 9)])


def assert_index_is_right(path, count=40, sizes=TINY, **parts):
    with reopen(path, sizes=sizes, **parts) as table:
        commit = table.upsert([up(key, 5, "b") for key in range(count + 1)])
        assert (commit.skipped, commit.updated, commit.inserted) == (1, count - 1, 1)


def test_colliding_hashes_never_merge_keys(path, monkeypatch):
    hash_keys, low_bits = keys.hash_keys, keys.HASH_BITS - 2
    monkeypatch.setattr(keys, "hash_keys", lambda texts: hash_keys(texts) >> low_bits << low_bits)
    assert len(set(keys.order_keys(pa.array(map(str, range(60)))).hashes)) <= 4
    create(path)
    table, model, random = reopen(path, sizes=TINY), Model(), np.random.default_rng(1)
    for _ in range(8):
        draws = random.integers(0, [60, 9, 4], (25, 3)).tolist()
        events = [up(key, seq) if kind else down(key, seq) for key, seq, kind in draws]
        assert counts(table.upsert(events)) == model.apply(events)
    check(table, model.rows.values())
    assert table.get(list(model.rows)).to_pylist() == list(model.rows.values())


def test_a_hash_depends_on_the_whole_key_and_on_nothing_else():
    texts = ["a" * length + end for length in range(40) for end in ("", "\0", "b")]
    hashes = keys.hash_keys(pa.array(texts))
    assert len(set(hashes)) == len(texts)
    assert list(keys.hash_keys(pa.array(texts[::-1])[3:])) == list(hashes[::-1][3:])


def test_a_new_process_starts_from_the_cache_and_catches_up(path, tmp_path, rebuilds):
    loaded(path)
    with Table.open(path, cache_dir=tmp_path / "another host") as other:
        other.upsert([up(40, 5)])
        other.compact()
    rebuilds.clear()
    assert_index_is_right(path, 41)
    assert not rebuilds


def test_open_tables_share_one_cache_without_waiting_for_each_other(path, rebuilds):
    loaded(path)
    rebuilds.clear()
    tables = [reopen(path, sizes=TINY) for _ in range(3)]
    for key in range(40, 100):
        assert tables[key % 3].upsert([up(key, 5), up(key - 1, 5)]).inserted == 1
    assert_index_is_right(path, 100)
    assert not rebuilds


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """A folder with a table and its cache, and a copy from which to restore both in place."""
    folder, backup = tmp_path_factory.mktemp("cached"), tmp_path_factory.mktemp("backup")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUDILIKE_CACHE_DIR", str(folder / "cache"))
        loaded(folder / "orders")
    return folder, shutil.copytree(folder, backup / "copy")


@pytest.mark.parametrize("pattern", ["*.run", "CURRENT", "MANIFEST-*", "*.sst", "*.log"])
@pytest.mark.parametrize("damage", ["delete", "cut", "scramble"])
def test_a_damaged_cache_is_rebuilt(cached, pattern, damage):
    folder, backup = cached
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)
    path, cache_dir = folder / "orders", folder / "cache"
    files = list(cache_dir.rglob(pattern))
    assert files
    for file in files:
        data = file.read_bytes()
        if damage == "delete":
            file.unlink()
        else:
            half = len(data) // 2
            file.write_bytes(data[:half] + (b"" if damage == "cut" else data[half:][::-1]))
    assert_index_is_right(path, cache_dir=cache_dir)


def test_a_cache_that_cannot_be_written_only_costs_time(path, tmp_path):
    loaded(path)
    (tmp_path / "file").write_text("")
    with reopen(path, sizes=TINY, cache_dir=tmp_path / "file/cache") as table:
        assert table.upsert([up(key, 5) for key in range(41)]).updated == 39


def test_a_cache_whose_folder_is_not_named_in_utf8_only_costs_time(path, tmp_path, caplog):
    caplog.set_level("ERROR", "hudilike")  # xdist cannot pass on a log line that has the name.
    loaded(path)
    assert_index_is_right(path, cache_dir=tmp_path / os.fsdecode(b"\xff"))


def test_a_bug_of_ours_is_not_taken_for_a_damaged_cache(path, cache_dir, monkeypatch):
    loaded(path)
    monkeypatch.setattr(cache, "map_shards", None)
    with pytest.raises(TypeError):
        Table.open(path).get([1])
    assert list(cache_dir.rglob("*.run"))


def test_the_cache_of_a_former_table_at_the_same_path_is_not_trusted(path):
    loaded(path)
    former = Table.open(path)
    shutil.rmtree(path)
    table = create(path)
    assert table.upsert([up(0, 1), up(1, 1)]).inserted == 2
    with pytest.raises(TableNotFoundError, match="is gone"):
        former.upsert([up(2, 1)])
    check(table, [up(0, 1), up(1, 1)])


@pytest.mark.parametrize("later_commits", [0, 1, 3])
def test_a_table_restored_from_a_backup_forgets_what_came_after(path, tmp_path, later_commits):
    loaded(path)
    shutil.copytree(path, tmp_path / "backup")
    with reopen(path, sizes=TINY) as table:
        table.upsert([up(40, 9), down(1, 9)])
    shutil.rmtree(path)
    shutil.copytree(tmp_path / "backup", path)
    for _ in range(later_commits):
        Table.open(path, cache_dir=tmp_path / "another host").upsert([up(2, 5)])
    assert table.get([1, 40])["id"].to_pylist() == [1]
    assert_index_is_right(path)


@pytest.mark.parametrize("shard_keys", [20_000, 700, 3])
@pytest.mark.parametrize("spread", [1 << 39, 3000], ids=["even", "crowded"])
def test_a_large_run_finds_exactly_its_keys(spread, shard_keys):
    random = np.random.default_rng(1)
    hashes, texts = random.integers(0, spread, 20_000), pa.array(map(str, range(20_000)))
    hashes *= (1 << 39) // spread
    order, stored = keys.order_keys(texts, hashes), np.flatnonzero(random.random(20_000) < 0.5)
    batch = entries(texts.take(stored), stored, stored, pa.nulls(len(stored)))
    run = Run(tuple(merged_shards([Run((shard_of(batch, order.only(stored)),))], shard_keys)))
    found = [(order.positions[a], r) for a, r in run.find(texts, order.positions, order.hashes)]
    assert sorted(np.concatenate([asked for asked, _ in found])) == stored.tolist()
    assert all(asked.tolist() == rows["row_id"].to_pylist() for asked, rows in found)


def test_the_index_keeps_nothing_of_the_callers_memory(path):
    """Arrow shares the buffers of NumPy arrays, which a caller may fill again."""
    table = Table.create(
        path, pa.schema({"id": "string", "seq": "int64"}), key="id", ordering="seq"
    )
    text, seq = np.frombuffer(bytearray(b"ab"), np.uint8), np.array([5, 5])
    ids = pa.StringArray.from_buffers(2, pa.py_buffer(np.int32([0, 1, 2])), pa.py_buffer(text))
    table.upsert(pa.table({"id": ids, "seq": seq}))
    text[:], seq[:] = list(b"xy"), 0
    commit = table.upsert([{"id": "a", "seq": 4}, {"id": "b", "seq": 6}, {"id": "x", "seq": 1}])
    assert (commit.skipped, commit.updated, commit.inserted) == (1, 1, 1)


def test_a_large_batch_is_looked_up_in_parts(path):
    loaded(path)
    assert_index_is_right(path, sizes=replace(TINY, lookup_task_keys=1), width=7)


@pytest.mark.parametrize("rival", [False, True], ids=["alone", "another save between"])
def test_runs_saved_ahead_of_their_commit_serve_the_next_process(
    path, monkeypatch, rebuilds, rival
):
    sizes = replace(TINY, unsaved_index_keys=5)
    prepare, written = IndexCache.prepare, []

    def preparing(self, runs):
        prepare(self, runs)
        written.extend(self._data.glob("*.run"))
        for file in written if rival else ():
            file.unlink(missing_ok=True)

    monkeypatch.setattr(IndexCache, "prepare", preparing)
    loaded(path, sizes=sizes)
    assert written
    rebuilds.clear()
    assert_index_is_right(path, sizes=sizes)
    assert not rebuilds


def test_saving_ahead_never_holds_a_thread_that_a_catch_up_waits_for(path):
    loaded(path)
    with ThreadPoolExecutor(1) as pool:
        table = reopen(path, sizes=replace(TINY, unsaved_index_keys=1), executor=pool)
        known = table.engine.index.latest()[0]
        with table.engine.index._mutex:
            table.engine.index.start_saving(replace(known, runs=(Run(known.runs[0].shards),)))
            assert pool.submit(lambda: "free").result(timeout=60) == "free"


def test_runs_whose_commit_failed_do_not_pile_up(path, cache_dir):
    loaded(path)
    table = reopen(path, sizes=TINY)
    ahead, known = IndexCache(table.engine.runtime), table.engine.index.latest()[0]
    before = set(cache_dir.rglob("*.run"))
    for _ in range(3):
        ahead.prepare([Run(known.runs[0].shards)])
    after = set(cache_dir.rglob("*.run"))
    assert before < after
    assert len(after) == len(before) + 1
