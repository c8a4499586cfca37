"""The compactor keeps the Delta views of a mirrored database, and spares its idle tables."""

import time
from contextlib import closing, contextmanager

import pytest

from hudilike import Table
from hudilike.storage.local import LocalStorage
from hudilike_services.config import load_config
from hudilike_services.table_services.databases import WatchedDatabase
from hudilike_services.table_services.scheduler import Compactor
from hudilike_services.threads import join_workers
from tests.checks import up
from tests.databases import HandMirror
from tests.services.daemons import write_config
from tests.services.table_services.lakes import NEVER, compactor_of, config_of, logged, with_logs
from tests.views.delta.readers import assert_delta, log_of

SHOP = '[databases.shop]\ntype = "postgres"\ndsn = "postgresql://127.0.0.1:1/x"\nuri = "shop"\n'
READS = {"read", "open", "exists", "names", "modified_ms", "walk"}
WRITES = {"write", "replace", "create", "delete"}


@pytest.fixture
def requests(monkeypatch):
    """The folder, method and path of each call to local storage."""
    calls = []
    for name in READS | WRITES:
        method = getattr(LocalStorage, name)

        def call(storage, path, *arguments, name=name, method=method, **options):
            calls.append((storage.folder, name, path))
            return method(storage, path, *arguments, **options)

        monkeypatch.setattr(LocalStorage, name, call)
    return calls


@contextmanager
def watching(folder, keys):
    config = load_config(write_config(folder, SHOP + NEVER + keys))
    with closing(WatchedDatabase.in_storage("shop", config.databases["shop"])) as shop:
        yield Compactor(config.compactor, [], databases=[shop])


def tend(compactor):
    """Do what the monitor and one firing of the cron do."""
    assert all(survey.result() for survey in compactor._start_surveys())
    tables = compactor._tables
    assert all(table.inspection.start().result() for table in tables if table.needs_inspection)
    fire(compactor)


def fire(compactor):
    tables = compactor._tables
    compactor._start_turns(tables[0].cron)
    assert join_workers([table.turn for table in tables], 60)


def test_each_table_of_a_database_gets_a_view_that_follows_it(tmp_path):
    shop = HandMirror(tmp_path / "shop")
    idle = shop.set("idle", "same")
    with watching(tmp_path, "delta_view = true") as compactor:
        for value in "abc":
            shop.set("busy", value)
            shop.set(f"late {value}", value, "billing")
            shop.point()
            tend(compactor)
            for table in shop.tables.values():
                assert_delta(table.uri, table.scan().to_arrow())
    assert log_of(idle.uri).versions == [0]


@pytest.mark.parametrize("has_view", [False, True])
def test_an_idle_table_of_a_database_costs_no_request(tmp_path, requests, has_view):
    shop = HandMirror(tmp_path / "shop")
    for value in "ab":
        table = shop.set("idle", value)
    shop.point()
    with watching(tmp_path, "delta_view = true" * has_view) as compactor:
        # The table is at rest once a turn has found nothing to rewrite.
        for _ in range(3):
            requests.clear()
            tend(compactor)
        # Only the points are looked at, once for the whole database.
        assert {folder for folder, _, _ in requests} == {tmp_path / "shop"}
    assert bool(log_of(table.uri).versions) == has_view


@contextmanager
def at_rest(tmp_path):
    views = "delta_view = true\niceberg_view = true"
    with compactor_of(config_of(tmp_path, "orders", table=views)) as compactor:
        for _ in range(2):
            tend(compactor)
        yield compactor


def test_an_idle_single_table_has_turns_only_for_what_may_expire(
    tmp_path, path, requests, monkeypatch
):
    with_logs(path)
    now_s, turns = time.monotonic, []
    with at_rest(tmp_path) as compactor:
        for minutes in range(0, 160, 8):
            monkeypatch.setattr(time, "monotonic", lambda later=minutes * 60: now_s() + later)
            requests.clear()
            fire(compactor)
            turns += [minutes] * bool(requests)
    # One turn follows the reader grace, and then one each 24th of the retention.
    assert turns == [16, 80, 144]


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_write_just_before_a_turn_is_not_left_to_the_next(tmp_path, path, is_seen):
    with_logs(path)
    with at_rest(tmp_path) as compactor:
        (table := Table.open(path)).upsert([up(1, 99, "late", "east")])
        services = compactor._tables[0]
        if is_seen:
            tend(compactor)
        else:
            fire(compactor)
            assert logged(table)
            assert services.inspection.start().result()
            assert join_workers([services.turn], 60)
    assert not logged(table)
    assert_delta(path, table.scan().to_arrow())


def test_a_shorter_retention_wakes_an_idle_table(tmp_path, path):
    with_logs(path)
    with at_rest(tmp_path) as compactor:
        assert list(path.rglob(".*.log.*_0-0-1"))
        Table.open(path).configure(retain_max_commits=1, reader_grace="0s")
        tend(compactor)
    assert not list(path.rglob(".*.log.*_0-0-1"))


def test_the_view_of_an_idle_single_table_is_only_read(tmp_path, path, requests):
    with_logs(path)
    with compactor_of(config_of(tmp_path, "orders", table="delta_view = true")) as compactor:
        for _ in range(3):
            requests.clear()
            assert compactor.run_once()
    methods = {method for _, method, name in requests if "delta_log" in name or "/views" in name}
    assert methods == {"names", "read"}
