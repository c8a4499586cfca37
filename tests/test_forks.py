"""A process that has used hudilike forks. Each scenario runs in a process of its own."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from hudilike import Client, Table, sql
from hudilike.compat import cached_property
from hudilike.locks import FileLock
from tests.checks import check, create, up
from tests.services.http.servers import Server

PATIENCE_S = 60
FORK = multiprocessing.get_context("fork")
FIRST = [up(key, 0, region=str(key % 4)) for key in range(8)]


def serve():
    """Run each scenario in a fork of this unused interpreter, to pay for the imports once.

    A `multiprocessing` worker would not do, since it skips the exit handlers that are under test.
    """
    for line in sys.stdin:
        name, os.environ["HUDILIKE_CACHE_DIR"], *arguments = json.loads(line)
        errors, sink = os.pipe()
        if not (child := os.fork()):
            os.dup2(sink, sys.stderr.fileno())
            signal.alarm(3 * PATIENCE_S)
            globals()[name](*arguments)
            sys.exit()
        os.close(sink)
        with os.fdopen(errors) as file:
            text = file.read()
        print(json.dumps([os.waitpid(child, 0)[1], text]), flush=True)


@pytest.fixture(scope="module")
def interpreter():
    script = "import pandas, pyarrow.dataset, sqlglot, tests.test_forks as t; t.serve()"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parent.parent, text=True, **pipes) as process:
        yield process


@pytest.fixture
def run(interpreter, cache_dir):
    def run(scenario, *arguments):
        request = [scenario.__name__, *map(str, (cache_dir, *arguments))]
        print(json.dumps(request), file=interpreter.stdin, flush=True)
        status, errors = json.loads(interpreter.stdout.readline())
        assert (status, errors) == (0, ""), errors

    return run


def in_child(work):
    """The child leaves through `sys.exit`, which runs the libraries' own exit handlers."""
    if not (child := os.fork()):
        signal.alarm(PATIENCE_S)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def use_table(path, lock=None):
    table = create(path, partition_by="region", lock=lock)
    table.upsert(FIRST)
    table.upsert(FIRST)
    table.compact()
    return table


def write(path, key):
    signal.alarm(PATIENCE_S)
    with Table.open(path) as table:
        table.upsert([up(key, 1)])
        table.compact()
        assert table.get([key]).to_pylist() == [up(key, 1)]
        assert sql(f"SELECT seq FROM t WHERE id = {key}", t=table).to_pylist() == [{"seq": 1}]


def children_and_a_grandchild(path, lock=None):
    def both():
        write(path, 11)
        in_child(partial(write, path, 12))

    table = use_table(path, lock)
    assert sql("FROM t", t=table).num_rows == len(FIRST)
    in_child(partial(write, path, 10))
    in_child(both)
    table.upsert([up(13, 1)])
    table.close()


@pytest.mark.parametrize("has_zookeeper", [False, True])
def test_a_child_writes_to_a_table_that_its_parent_has_used(run, path, request, has_zookeeper):
    lock = [request.getfixturevalue("zookeeper").url] if has_zookeeper else []
    run(children_and_a_grandchild, path, *lock)
    check(Table.open(path), [*FIRST, *(up(key, 1) for key in range(10, 14))])


def pools_beside_a_busy_thread(path):
    def keep_saving():
        while not stop.is_set():
            with Table.open(path) as own:
                own.upsert(FIRST[:1])

    table, stop = use_table(path), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        saving = threads.submit(keep_saving)
        try:
            with FORK.Pool(2, maxtasksperchild=1) as pool:
                pool.map_async(partial(write, path), range(10, 14), 1).get(PATIENCE_S)
            table.upsert(FIRST)
            with ProcessPoolExecutor(2, FORK) as workers:
                assert table.compact(executor=workers).instant
        finally:
            stop.set()
    saving.result()


def test_pools_fork_while_another_thread_writes(run, path):
    run(pools_beside_a_busy_thread, path)
    check(Table.open(path), [*FIRST, *(up(key, 1) for key in range(10, 14))])


def a_thread_inside_a_cached_property():
    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @cached_property
        def value(self):
            return self.compute()

    def read():
        assert Lazy(lambda: 7).value == 7

    inside, may_leave = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(lambda: Lazy(lambda: inside.set() or may_leave.wait()).value)
        inside.wait()
        try:
            in_child(read)
        finally:
            may_leave.set()


def test_a_child_computes_a_cached_property_that_a_thread_was_computing(run):
    run(a_thread_inside_a_cached_property)


def reads_made_before_the_fork(path):
    def read():
        assert [len(each.to_arrow()) for each in reads] == [len(FIRST)] * 2

    table = use_table(path)
    reads = table.scan(), table.changes()
    read()
    in_child(read)


def test_a_child_reads_a_scan_that_its_parent_made(run, path):
    run(reads_made_before_the_fork, path)


def a_parent_that_dies_with_the_lock(folder):
    gone, alive = os.pipe()
    with FileLock(Path(folder)).hold():
        if os.fork():
            os._exit(0)
        os.close(alive)
        os.read(gone, 1)
        with FileLock(Path(folder), timeout_s=10).hold():
            pass


def test_a_child_does_not_keep_the_lock_of_its_dead_parent(run, tmp_path):
    run(a_parent_that_dies_with_the_lock, tmp_path)


def a_client_in_two_processes(url):
    def ask(key):
        for _ in range(20):
            assert client.get("orders", [key]).to_pylist() == [{"id": key}]

    client = Client(url, retries=0, timeout_s=PATIENCE_S)
    client.upsert("orders", [{"id": 1}, {"id": 2}])
    child = FORK.Process(target=ask, args=[1])
    child.start()
    ask(2)
    child.join()
    assert child.exitcode == 0


def test_a_client_that_is_shared_by_a_fork_gives_each_process_its_own_answers(run, tmp_path):
    with Server(tmp_path) as server:
        run(a_client_in_two_processes, server.url)
