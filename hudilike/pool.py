"""The thread pools that all the tables of a process share, and running tasks on them in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, islice
from math import ceil
from typing import Any, TypeVar

from hudilike.errors import InvalidInputError
from hudilike.memory import memory_budget
from hudilike.turns import has_turn, waiting

T = TypeVar("T")

# The allocators keep each thread's freed memory for it, so a core needs this much of the budget.
_CORE_BYTES = 512 << 20


def _count_cores() -> int:
    """Return the cores that the process may use, or as many as its memory budget has room for."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # A bad budget is refused when a table is opened, and not on import.
    with suppress(InvalidInputError):
        return min(cores, ceil(memory_budget() / _CORE_BYTES))
    return cores


CORES = _count_cores()
# There are more threads than cores, so that waits for storage overlap.
THREADS = CORES + 6
# These threads only wait for a bucket's answers, so their number does not follow the cores.
IO_THREADS = 128
_THREAD_PREFIX = "hudilike-pool"


class _Task(Future[T]):
    """A call that runs on a thread of the pool, or on the first thread that waits for it."""

    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__()
        # Whoever empties this list has claimed the task. The pool's queue holds only the list, so
        # that it keeps no finished task's data alive while all threads are busy.
        self.unclaimed = [(self, call)]

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            _claim_and_run(self.unclaimed)
        return is_cancelled

    def result(self, timeout: float | None = None) -> T:
        try:
            _claim_and_run(self.unclaimed)
            with nullcontext() if self.done() else waiting():
                return super().result(timeout)
        finally:
            del self  # The task and its error's traceback would otherwise keep each other alive.


def _claim_and_run(unclaimed: list[tuple[_Task[T], Callable[[], T]]]) -> None:
    try:
        task, call = unclaimed.pop()
    except IndexError:
        return
    try:
        if task.set_running_or_notify_cancel():
            task.set_result(call())
    except BaseException as error:
        if task.done():
            raise  # This is an interrupt that came just after the call.
        task.set_exception(error)
        del task


class _SharedPool(Executor):
    """A caller runs its task itself if no thread has begun it.

    So tasks may wait for other tasks, and a table whose storage hangs cannot stop the others by
    taking every thread.
    """

    _threads: ThreadPoolExecutor | None
    _mutex: threading.Lock

    def __init__(self, start: Callable[[], ThreadPoolExecutor]) -> None:
        self._start = start
        self._reset()
        # A forked child inherits the pool without its threads.
        os.register_at_fork(after_in_child=self._reset)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        task = _Task(partial(function, *args, **kwargs))
        try:
            with self._mutex:
                self._threads = self._threads or self._start()
            self._threads.submit(_claim_and_run, task.unclaimed)
        except RuntimeError:
            # The pool ends with the main thread, but other threads and exit handlers may go on.
            _claim_and_run(task.unclaimed)
        except BaseException:
            # After an interrupt nobody has the task, so it must not outlive the caller's clean-up.
            if not task.cancel():
                wait([task])
            raise
        return task

    def _reset(self) -> None:
        self._threads = None
        self._mutex = threading.Lock()


def _start_threads() -> ThreadPoolExecutor:
    """Start all threads at once, so that their number does not creep up with the tables."""
    threads, all_started = ThreadPoolExecutor(THREADS, _THREAD_PREFIX), threading.Event()
    try:
        for _ in range(THREADS):
            threads.submit(all_started.wait)
    finally:
        all_started.set()
    return threads


POOL = _SharedPool(_start_threads)
IO_POOL = _SharedPool(partial(ThreadPoolExecutor, IO_THREADS, f"{_THREAD_PREFIX}-io"))


def run_in_order(
    executor: Executor, tasks: Iterable[Callable[[], T]], *, ahead: int | None = CORES
) -> Generator[T, None, None]:
    """Yield the tasks' results, working on at most `ahead` more. No task outlives the iterator."""
    if has_turn() and executor is POOL:
        # A lone task is not worth waking a thread, which would not take turns.
        remaining = iter(tasks)
        if len(first := [*islice(remaining, 2)]) == 1:
            yield first[0]()
            return
        tasks = chain(first, remaining)
    running: deque[Future[T]] = deque()
    process, owner = os.getpid(), threading.current_thread()

    def take_first() -> T:
        if os.getpid() != process:
            raise BrokenExecutor("a read cannot go on after a fork; start it in this process")
        # A task leaves the queue only when it is done, so that an interrupt still waits for it.
        result = running[0].result()
        running.popleft()
        return result

    try:
        for task in tasks:
            running.append(executor.submit(task))
            del task
            if ahead is not None and len(running) > ahead:
                yield take_first()
        while running:
            yield take_first()
    finally:
        # A forked child lacks the threads that run these tasks.
        if os.getpid() == process:
            begun = [future for future in running if not future.cancel()]
            # The garbage collector may close an iterator from inside one of its own tasks.
            closer = threading.current_thread()
            if closer is owner or not closer.name.startswith(_THREAD_PREFIX):
                wait(begun)
            begun.clear()
        running.clear()
