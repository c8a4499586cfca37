"""The process's memory budget, and the shares of it that concurrent work must fit into."""

import mmap
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from hudilike.errors import InvalidInputError

# Python and the libraries take about 150 MiB, and writing one file group twice that.
MIN_BUDGET_BYTES = 768 << 20

_BYTES = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BYTES |= {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
# Work that needs less than this part of a share does not queue for it.
_SMALL = 1 / 32
# If nothing is released for this long, the holders are taken to hang on their storage.
_STALL_S = 60
_LARGE_STEP_BYTES = 1 << 20


def size_setting(variable: str) -> int | None:
    """Return the size that an environment variable states, if it is set."""
    if not (text := os.environ.get(variable)):
        return None
    match = re.fullmatch("([0-9]{1,18}) ?([A-Za-z]*)", text)
    if not match or (unit := match[2] or "B") not in _BYTES:
        raise InvalidInputError(
            f"{variable} must be a size such as '800MiB' or '10GB', not {text!r}"
        )
    return int(match[1]) * _BYTES[unit]


def memory_budget() -> int:
    """Return the budget. By default half of the memory is left to the caller and the page cache."""
    if (size := size_setting("HUDILIKE_MEMORY")) is None:
        return max(memory_limit() // 2, MIN_BUDGET_BYTES)
    if size < MIN_BUDGET_BYTES:
        raise InvalidInputError(f"HUDILIKE_MEMORY must be at least {MIN_BUDGET_BYTES >> 20}MiB")
    return size


@cache
def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory, or the lowest limit of the process's control groups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "memory"):
                name = "memory.limit_in_bytes" if controller else "memory.max"
                group = Path(path.lstrip("/"))
                # A container may see only its own group, as the root, and no limit reads "max".
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError):
                        file = root / "sys/fs/cgroup" / controller / folder / name
                        limits.append(int(file.read_text()))
    return min(limits)


def release_if_tight(step_bytes: int = _LARGE_STEP_BYTES) -> None:
    """Give freed memory back to the system, if the process has used half of its budget.

    The allocators keep it for reuse, which is quicker but can double the peak. Call this before
    each step that may allocate much, with its size if that is known.
    """
    if step_bytes < _LARGE_STEP_BYTES:
        return
    with suppress(OSError), open("/proc/self/statm", "rb") as file:  # noqa: PTH123 (for speed)
        _, resident, mapped, *_ = map(int, file.read().split())
        if (resident - mapped) * mmap.PAGESIZE > memory_budget() // 2:
            import pyarrow as pa  # The command line's help loads this module, and must be quick.

            pa.default_memory_pool().release_unused()
            pa.system_memory_pool().release_unused()


class Share:
    """A part of the budget that one kind of work has, across all the tables of a process."""

    def __init__(self, size_bytes: int, stall_s: float = _STALL_S) -> None:
        self._stall_s = stall_s
        self._size_bytes = self._free_bytes = size_bytes
        # The lock is re-entrant, since the garbage collector may release bytes at any point.
        self._released = threading.Condition(threading.RLock())
        self._queue: deque[object] = deque()
        # The bytes of each reservation that is being worked on.
        self._reserved: dict[object, int] = {}

    def try_hold(self, owner: object, size_bytes: int) -> bool:
        """Take bytes for as long as an object lives, or return False if they are not free."""
        with self._released:
            if size_bytes > self._free_bytes:
                return False
            self._free_bytes -= size_bytes
        weakref.finalize(owner, self._release, size_bytes)
        return True

    @contextmanager
    def reserve(self, size_bytes: int) -> Iterator[None]:
        """Wait in turn until these bytes are free. Work that needs more than all runs alone.

        The block must not wait for a table's lock, or for other work in the same share.
        """
        if size_bytes <= self._size_bytes * _SMALL:
            yield
            return
        size_bytes, ticket = min(size_bytes, self._size_bytes), object()
        with self._released:
            self._queue.append(ticket)
            try:
                while self._queue[0] is not ticket or size_bytes > self._free_bytes:
                    if not self._released.wait(self._stall_s):
                        # Hung work no longer counts, or each later task would wait as long.
                        self._release(sum(self._reserved.values()))
                        self._reserved.clear()
            finally:
                self._queue.remove(ticket)
                self._released.notify_all()
            self._free_bytes -= size_bytes
            self._reserved[ticket] = size_bytes
        try:
            yield
        finally:
            with self._released:
                self._release(self._reserved.pop(ticket, 0))

    def _release(self, size_bytes: int) -> None:
        with self._released:
            self._free_bytes += size_bytes
            self._released.notify_all()


_shares: dict[tuple[str, int], Share] = {}
# A forked child lacks the threads that would release what they hold.
os.register_at_fork(after_in_child=_shares.clear)


def share(work: str, size_bytes: int) -> Share:
    """Return the process's share for a kind of work."""
    return _shares.setdefault((work, size_bytes), Share(size_bytes))
