"""One run: its size, its workers, and the turns that they take."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.results import Result, Results
from benchmarks.harness.worker import TooSlowError, Worker
from benchmarks.systems import COPY_ON_WRITE, SYSTEMS


@dataclass(frozen=True)
class Size:
    rows: int
    # The small, the usual and the large upsert.
    batches: tuple[int, int, int]
    # How many times larger the large table is.
    growth: int
    file_counts: tuple[int, ...]
    # If not, steps run once, processes are reused and the disk is left alone.
    is_measured: bool

    def rounds(self, measured: int) -> int:
        return measured if self.is_measured else 1


FULL = Size(3_000_000, (100, 10_000, 100_000), 10, (1000, 10_000, 50_000, 200_000), True)
QUICK = Size(3000, (10, 100, 1000), 2, (200, 300), False)

# A peer stops repeating a step once it has spent this long on it.
BUDGET_S = 3.0


@dataclass(frozen=True)
class Turn:
    work: str
    worker: Worker
    # Given the worker and the round, it returns the seconds taken.
    step: Callable[[Worker, int], float]


class Run:
    def __init__(self, size: Size, systems: Sequence[str], folder: Path) -> None:
        self.size, self.systems, self.folder = size, systems, folder
        self.results: Results = {}
        self._workers: dict[tuple[str, int], Worker] = {}
        self._scratch = Path(tempfile.mkdtemp(dir=folder))

    def result(self, workload: str) -> Result:
        return self.results.setdefault(workload, Result(self.size.rows))

    def path(self, name: str) -> Path:
        """A place that lasts until the workload ends."""
        return self._scratch / name

    def empty_folder(self, name: str) -> Path:
        shutil.rmtree(self.path(name), ignore_errors=True)
        self.path(name).mkdir()
        return self.path(name)

    def workers(
        self, *, partitioned: bool = False, copy_on_write: bool = False, capped: bool = True
    ) -> list[Worker]:
        """Without `capped`, a peer that has a cap sits out, since it would only reach it again."""
        return [
            self.worker(name)
            for name in self.systems
            if SYSTEMS[name].role != "engine"
            and (SYSTEMS[name].has_partitions or not partitioned)
            and (name != COPY_ON_WRITE or copy_on_write)
            and (SYSTEMS[name].cap_s is None or capped)
        ]

    def worker(self, name: str, spare: int = 0) -> Worker:
        worker = self._workers.get((name, spare))
        if worker is None or not worker.is_alive:
            worker = self._workers[name, spare] = Worker(SYSTEMS[name])
        return worker

    def new_worker(self, name: str, spare: int = 1, *, watches_memory: bool = False) -> Worker:
        """A process that has done nothing yet. It takes the place of the spare of that number."""
        if self.size.is_measured:
            if old := self._workers.get((name, spare)):
                old.stop()
            self._workers[name, spare] = Worker(SYSTEMS[name], watches_memory=watches_memory)
        return self.worker(name, spare)

    def settle(self) -> None:
        """Flush the disk, so that nobody is timed while another's writes reach it."""
        if self.size.is_measured:
            os.sync()

    def take_turns(
        self, result: Result, turns: Sequence[Turn], rounds: int, *, budget_s: float = BUDGET_S
    ) -> None:
        spent_s = dict.fromkeys(turns, 0.0)
        for round_ in range(rounds if turns else 0):
            # Each round begins with another system, so that none always comes first.
            first = round_ % len(turns)
            for turn in (*turns[first:], *turns[:first]):
                worker, entry = turn.worker, turn.worker.entry
                if not worker.is_alive or (entry.role != "ours" and spent_s[turn] > budget_s):
                    continue
                self.settle()
                try:
                    seconds = turn.step(worker, round_)
                except TooSlowError:
                    if entry.cap_s is None:
                        raise
                    result.cap(turn.work, worker.name, entry.cap_s)
                else:
                    spent_s[turn] += seconds
                    result.add(turn.work, worker.name, seconds)

    def finish(self) -> Results:
        """End a workload: give its results, and free the disk and the workers' memory."""
        results, self.results = self.results, {}
        for result in results.values():
            names = {name for by_system in result.samples.values() for name in by_system}
            used = (worker for worker in self._workers.values() if worker.name in names)
            result.versions = sorted({worker.version for worker in used})
        if self.size.is_measured:
            self.close()
        shutil.rmtree(self._scratch)
        self._scratch = Path(tempfile.mkdtemp(dir=self.folder))
        return results

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop()
