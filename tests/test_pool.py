"""The shared thread pool, under errors, interrupts, forks, exits and storage that hangs."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from hudilike.pool import POOL, THREADS, run_in_order
from tests.checks import check, create, up
from tests.crashes.faults import PATIENCE_S, Worker, watched
from tests.locks.contention import wait_until


class Data:
    """Stands for a task's input or result. Unlike bytes, it can be referred to weakly."""


class Gate:
    """A task that runs until it is opened."""

    def __init__(self):
        self.entered, self.opened, self.has_ended = threading.Event(), threading.Event(), False

    def __call__(self):
        self.entered.set()
        assert self.opened.wait(PATIENCE_S)
        self.has_ended = True


@contextmanager
def all_threads_busy():
    gates = [Gate() for _ in range(THREADS)]
    tasks = [POOL.submit(gate) for gate in gates]
    try:
        assert all(gate.entered.wait(PATIENCE_S) for gate in gates)
        yield
    finally:
        for gate in gates:
            gate.opened.set()
        wait(tasks)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_results_come_in_order_and_few_tasks_run_ahead():
    submitted = []
    tasks = (submitted.append(number) or partial(int, number) for number in range(20))
    for number, result in enumerate(run_in_order(POOL, tasks, ahead=2)):
        assert (result, len(submitted)) == (number, min(number + 3, 20))


@pytest.mark.parametrize(
    ("budget", "cores"), [("768MiB", 2), ("1GiB", 2), ("4GiB", 8), ("1TiB", 64), ("much", 64)]
)
def test_a_large_machine_uses_only_the_cores_that_the_budget_has_room_for(budget, cores):
    program = (
        "import os; os.sched_getaffinity = lambda _: range(64)\n"
        "from hudilike.pool import CORES; print(CORES)"
    )
    variables = os.environ | {"HUDILIKE_MEMORY": budget}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=variables)) == cores


def test_tasks_may_wait_for_more_tasks_than_there_are_threads():
    def count_leaves(depth):
        below = [partial(count_leaves, depth - 1)] * THREADS
        return sum(run_in_order(POOL, below, ahead=None)) if depth else 1

    assert count_leaves(2) == THREADS**2


def test_an_error_cancels_the_tasks_that_have_not_begun():
    ran = []
    with all_threads_busy(), pytest.raises(ZeroDivisionError):
        list(run_in_order(POOL, [lambda: 1 / 0, partial(ran.append, 1)]))
    wait([POOL.submit(int)])
    assert not ran


def interrupt_a_wait(report):
    gate = Gate()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Timer(0.1, gate.opened.set).start()

    def tasks():
        yield gate
        gate.entered.wait()
        threading.Timer(0.1, interrupt).start()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        list(run_in_order(POOL, tasks(), ahead=None))
    report(gate.has_ended)


def test_an_interrupt_waits_for_the_tasks_that_have_begun():
    with Worker(interrupt_a_wait) as worker:
        assert worker.next_report()


def test_an_interrupt_of_a_task_on_the_callers_thread_reaches_the_caller():
    def interrupt():
        raise KeyboardInterrupt

    with all_threads_busy(), pytest.raises(KeyboardInterrupt):
        list(run_in_order(POOL, [interrupt, int]))


@pytest.mark.usefixtures("no_collector")
def test_no_data_of_a_finished_failed_or_cancelled_task_is_kept_while_the_threads_hang():
    alive = weakref.WeakSet()

    def make(*_):
        alive.add(data := Data())
        return data

    def fail(_data):
        raise ValueError

    with all_threads_busy():
        results = run_in_order(POOL, (partial(call, make()) for call in (make, fail, make)))
        next(results)
        assert len(alive) == 2
        with suppress(ValueError):
            next(results)
        assert not alive


@pytest.mark.usefixtures("no_collector")
def test_an_abandoned_iterator_may_be_collected_inside_its_own_task():
    gate, collected = Gate(), threading.Event()

    def collect():
        gate()
        gc.collect()
        collected.set()

    cycle = [run_in_order(POOL, [int, collect])]
    cycle.append(cycle)
    next(cycle[0])
    gate.entered.wait()
    del cycle
    gate.opened.set()
    assert collected.wait(PATIENCE_S)


def fork_amid_an_iterator(report):
    gate = Gate()
    results = run_in_order(POOL, [int, gate])
    next(results)
    gate.entered.wait()
    if not (child := os.fork()):
        signal.alarm(PATIENCE_S)
        with pytest.raises(BrokenExecutor, match="after a fork"):
            next(results)
        report(len(wait([POOL.submit(int)]).done))
        os._exit(0)
    os.waitpid(child, 0)
    gate.opened.set()
    report(list(results))


def test_a_forked_child_gets_new_threads_and_does_not_wait_for_its_parents():
    with Worker(fork_amid_an_iterator) as worker:
        assert list(worker.reports()) == [1, [None]]


def test_tasks_still_run_while_the_interpreter_exits():
    program = """
import atexit, threading, time
from hudilike.pool import POOL, run_in_order

def work():
    print(*run_in_order(POOL, [int, float]))

unfinished = run_in_order(POOL, [int, lambda: time.sleep(0.1)])
next(unfinished)
threading.Thread(target=lambda: threading.main_thread().join() or work()).start()
atexit.register(work)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 0.0\n" * 2, "")


def test_a_table_whose_storage_hangs_holds_up_no_other(path, tmp_path):
    rows = [up(key, 1, region=str(key)) for key in range(4)]
    create(path, partition_by="region").upsert(rows)
    stuck, answers = set(), threading.Event()

    def hang(_method, file):
        if file.endswith(".parquet"):
            stuck.add(threading.current_thread().name)
            answers.wait()

    hanging = watched(path, hang)
    with ThreadPoolExecutor(THREADS, "caller") as callers:
        try:
            scans = [callers.submit(hanging.scan().to_arrow) for _ in range(THREADS)]
            wait_until(lambda: sum("caller" not in name for name in [*stuck]) == THREADS)
            with create(tmp_path / "other", partition_by="region") as other:
                other.upsert(rows)
                other.upsert(rows)
                assert other.compact().instant
                check(other, rows)
        finally:
            answers.set()
    assert [len(scan.result()) for scan in scans] == [len(rows)] * THREADS
