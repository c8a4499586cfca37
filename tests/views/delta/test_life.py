"""The Delta view through all that can happen to a table."""

import json
import os
import random
import shutil

import polars as pl
import pyarrow as pa
import pytest

from hudilike import Table
from hudilike.cli import main
from hudilike.txlog.history import History
from tests.checks import SCHEMA, TINY, check, create, down, reopen, up
from tests.maintenance.test_adoption import ELIGIBLE
from tests.services.table_services.lakes import config_of, run_once
from tests.storage.minio import aws_environment, minio  # noqa: F401
from tests.views.checks import FORGETFUL, assert_same
from tests.views.delta.lakes import with_logs
from tests.views.delta.readers import (
    assert_delta,
    by_deltalake,
    check_delta,
    log_of,
    named_paths,
    stored_paths,
)

RUNS = int(os.environ.get("HUDILIKE_MODEL_RUNS", 4))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, RUNS))]
)
def test_a_random_life(path, seed):
    create(
        path,
        SCHEMA.set(1, pa.field("seq", pa.int32())),
        partition_by="region",
        table_type="copy_on_write" if seed % 4 == 3 else "merge_on_read",
        settings={"retain_min_commits": 1, "retain_max_commits": 4, "reader_grace": "0s"},
    ).close()
    table, chance, published = reopen(path, sizes=TINY), random.Random(seed), {}

    def rows(step, keys=None, **more):
        # A key moves to another partition every few steps.
        regions = ["east", "a/b c%20é", None]
        keys = keys or chance.sample(range(40), 8)
        return [up(key, step, f"v{step}", regions[(key + step // 5) % 3]) | more for key in keys]

    def past():
        states = [c for c in table.history() if c.operation not in ("compact", "cluster")]
        return [commit.instant for commit in states[:-1]]

    def alter(step):
        added = [name for name in table.schema.names if name not in SCHEMA.names]
        if not added:
            return table.alter(rename={"v": f"was{step}"} if "v" in table.schema.names else {})
        changes = [{"drop": added[:1]}, {"rename": {added[0]: f"r{step}"}}]
        return table.alter(**chance.choice([*changes, {"types": {added[0]: "string"}}]))

    def save(_):
        return table.drop_savepoint("saved") if table.savepoints() else table.savepoint("saved")

    def expire(_):
        if past() and not table.savepoints():
            table.expire(chance.choice(past()))

    def clean(_):
        table.clean()
        assert named_paths(path) <= stored_paths(path)
        assert seed % 2 or named_paths(path) == stored_paths(path)
        kept = {state.info["instant"] for state in log_of(path).states()}
        # A state may be readable only through a later compaction, whose version then stands for it.
        history = History(table.engine.txlog, table.engine.latest())
        commits = [c for c, _ in history.retained()] + [
            s.commit for s in history.savepoints.values()
        ]
        assert kept >= {c.instant for c in commits} & {i for i, _ in published.values()}
        for version in {*log_of(path).versions} & published.keys():
            assert_delta(path, published[version][1], version)

    operations = [
        *[lambda step: table.upsert(rows(step))] * 3,
        lambda step: table.upsert(rows(step, [100 + step])),
        lambda step: table.upsert([down(key, step) for key in chance.sample(range(40), 6)]),
        lambda step: table.upsert(rows(step, **{f"c{step % 2}": None if step % 3 else "1"})),
        lambda step: table.upsert(rows(step, [200], seq=2**40 + step)),
        lambda step: table.overwrite(rows(step, [1, 4]), partitions_only=True),
        lambda _: table.compact(),
        lambda _: table.cluster(sort_by="id"),
        lambda _: past() and table.restore(chance.choice(past())),
        *[alter, save, expire, clean, clean],
    ]
    check_delta(table)
    table.upsert(rows(0, range(30)))
    for step, operation in enumerate(chance.sample(operations * 2, len(operations) * 2), 1):
        operation(step)
        if seed % 2 and chance.random() < 0.5:
            table.view("iceberg")
        published[check_delta(table)] = table.history()[-1].instant, table.scan().to_arrow()
    assert table.verify().ok


def test_hudis_readers_pass_over_the_log(path):
    table = with_logs(path, partition_by="region")
    check_delta(table)
    table.compact()
    table.clean()
    check(table, [up(0, 2, "new"), up(2, 1, "old"), up(3, 1, "old")])
    table.release()
    check_delta(Table.adopt(path))


@pytest.mark.long
@pytest.mark.parametrize("name", ELIGIBLE)
def test_adopted_tables(unpack, name):
    table = Table.adopt(unpack(name))
    check_delta(table)
    rows = table.scan().to_arrow()
    table.upsert(rows[:1])
    table.delete(rows[1:2])
    check_delta(table)


def test_a_table_that_was_moved_needs_no_refresh(path, tmp_path):
    table = with_logs(path)
    check_delta(table)
    rows = table.scan().to_arrow()
    assert_delta(shutil.move(path, tmp_path / "moved"), rows)


@pytest.mark.parametrize("name", ["a b", "订单", "a#b", "a%b", "a^b", "k=v+[1]~(x)"])
def test_a_refresh_warns_once_of_a_path_under_which_polars_ignores_vectors(tmp_path, name, caplog):
    table = with_logs(tmp_path / name)
    location, rows = table.view("delta"), table.scan().to_arrow()
    table.view("delta")
    assert_same(by_deltalake(location), rows)
    is_misread = len(pl.scan_delta(location).collect()) != len(rows)
    assert caplog.text.count("Polars also returns deleted and superseded rows") == is_misread


@pytest.mark.minio
def test_on_s3(minio):  # noqa: F811
    with aws_environment(minio.endpoint):
        table = with_logs(minio.new_uri(), partition_by="region", settings=FORGETFUL)
        for step in (
            lambda: table.upsert([up(2, 2, "moved", "a/b c")]),
            table.compact,
            table.clean,
        ):
            step()
            found = by_deltalake(table.view("delta"), storage_options={"allow_http": "true"})
            assert_same(found, table.scan().to_arrow())


def test_the_command_prints_the_location(path, capsys):
    table = with_logs(path)
    assert main(["delta", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"location": str(path), "version": 0}
    assert_delta(path, table.scan().to_arrow())


def test_the_compactor_makes_the_view_if_asked_and_keeps_it_right(tmp_path, path):
    table = with_logs(path, settings=FORGETFUL)
    assert run_once(config_of(tmp_path, "orders"))
    assert not log_of(path).paths
    for seq, keys in enumerate(["delta_view = true", ""], 3):
        table.upsert([up(0, seq)])
        assert run_once(config_of(tmp_path, "orders", table=keys))
        assert_delta(path, table.scan().to_arrow())
