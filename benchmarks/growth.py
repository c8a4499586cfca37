"""Upserts and `get` on a table of a hundred times the rows, beside the same calls on a small one.

python -m benchmarks.growth [--rows 3000000] [--copies 100] [--memory 1GiB]

The temporary folder needs 50 GB. The run fails if a process's anonymous memory passes the budget.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness.results import Result
from benchmarks.harness.run import FULL, Run, Turn
from benchmarks.harness.subject import Subject
from benchmarks.harness.worker import Worker
from benchmarks.orders import KEY
from benchmarks.report.tables import markdown
from benchmarks.systems import OURS, SYSTEMS
from benchmarks.workloads import steps
from benchmarks.workloads.data import Source, orders_source
from benchmarks.workloads.scale import KEYS_PER_COPY, get_row, load_copies, upsert_half_new
from hudilike.memory import memory_budget

_ROUNDS = 15
# A commit spools its rows, and all of them at once would take another 50 GB of disk.
_COPIES_PER_COMMIT = 10


def main(arguments: Sequence[str] | None = None) -> bool:
    """Print the times and peaks, and return whether all peaks were within the budget."""
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--rows", type=int, default=FULL.rows, help="of the small table")
    parser.add_argument("--copies", type=int, default=100, help="of those rows in the large one")
    parser.add_argument("--memory", default="1GiB", help="the value of HUDILIKE_MEMORY")
    options = parser.parse_args(arguments)
    os.environ["HUDILIKE_MEMORY"] = options.memory

    with tempfile.TemporaryDirectory() as folder:
        size = replace(FULL, rows=options.rows)
        with closing(Run(size, [OURS], Path(folder))) as run:
            results = _measure(run, orders_source(run), (1, options.copies))

    small, large = results.values()
    rows = []
    for work in small.samples:
        values = [result.medians(work)[OURS] for result in (small, large)]
        unit, factor = ("MB", 1) if work in small.units else ("ms", 1000)
        cells = (f"{value * factor:,.1f} {unit}" for value in values)
        rows.append([work, *cells, f"{values[1] / values[0]:.2f}"])
    header = ["Work", f"{small.rows:,} rows", f"{large.rows:,} rows", "Ratio"]
    print(markdown(header, rows, "|---|--:|--:|--:|"))
    peaks_mb = (result.medians(work)[OURS] for result in (small, large) for work in result.units)
    return max(peaks_mb) * 1e6 <= memory_budget()


def _measure(run: Run, source: Source, sizes: Sequence[int]) -> dict[int, Result]:
    results = {copies: Result(run.size.rows * copies) for copies in sizes}
    with ExitStack() as stack:

        def new_worker(copies: int) -> Worker:
            # The large table's index is over the default limit of the cache.
            variables = {"HUDILIKE_MEMORY": f"{memory_budget()}B", "HUDILIKE_CACHE_SIZE": "100GB"}
            worker = Worker(SYSTEMS[OURS], watches_memory=True, variables=variables)
            stack.callback(worker.stop)
            worker.call(Subject.use, run.path(f"copies-{copies}"), source.shape)
            return worker

        for copies, result in results.items():
            worker = new_worker(copies)
            result.add(steps.LOAD, OURS, _load(worker, source, range(copies)))
            result.add(f"{steps.LOAD}: peak memory", OURS, worker.peak().anonymous, "MB")
            worker.stop()

        workers = {copies: new_worker(copies) for copies in sizes}
        for worker in workers.values():
            worker.call(Subject.open)
        for work, step, batch, is_spread in _calls(run, source):
            for copies, worker in workers.items():
                path = source.save(_spread(batch, copies if is_spread else 1))
                turn = Turn(work, worker, lambda w, _, step=step, path=path: w.call(step, path))
                run.take_turns(results[copies], [turn], 1)
        for copies, worker in workers.items():
            results[copies].add("These calls: peak memory", OURS, worker.peak().anonymous, "MB")
    return results


def _load(worker: Worker, source: Source, copies: range) -> float:
    seconds = 0.0
    for start in copies[::_COPIES_PER_COMMIT]:
        seconds += worker.call(load_copies, source.path, copies[start : start + _COPIES_PER_COMMIT])
        if not start:
            worker.call(Subject.open)
    worker.call(Subject.close)
    return seconds


def _calls(run: Run, source: Source) -> Iterator[tuple[str, Callable[..., float], pa.Table, bool]]:
    random = np.random.default_rng(1)
    for _ in range(_ROUNDS):
        row = source.rows.slice(random.integers(len(source.rows)), 1)
        yield "One key, anywhere", get_row, row, True
    for is_spread, where in enumerate(("into the first rows", "spread over the table")):
        for rows in run.size.batches:
            for _ in range(_ROUNDS):
                batch = source.batch(min(rows, len(source.rows)), random)
                yield f"{steps.upsert_of(rows)}, {where}", upsert_half_new, batch, bool(is_spread)


def _spread(rows: pa.Table, copies: int) -> pa.Table:
    """Move each row to one of the copies, which its key chooses."""
    keys = rows[KEY].to_numpy()
    return rows.set_column(0, KEY, [keys + keys % 1009 % copies * KEYS_PER_COPY])


if __name__ == "__main__":
    sys.exit(not main())
