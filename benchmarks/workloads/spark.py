"""hudilike against Spark with Hudi. Spark's steps take seconds, so it joins no other workload."""

import math

from benchmarks.harness.results import Result
from benchmarks.harness.run import Run
from benchmarks.orders import KEY
from benchmarks.systems import OURS, SPARK
from benchmarks.systems.base import Between, Query
from benchmarks.workloads import steps
from benchmarks.workloads.data import Source, orders_source
from benchmarks.workloads.life import SCAN

# The table that warms the JVM has one row in so many.
_WARM_UP_SHARE = 20
_QUERIES = {
    SCAN: Query(),
    # Spark answers these inside the JVM, with hardly any rows to hand to Python.
    "Sums of two columns": Query((KEY, "o_totalprice"), answer="sums"),
    "A hundred customers": Query(where=Between("o_custkey", 1, 100)),
}


def measure(run: Run) -> None:
    if SPARK not in run.systems:
        return
    source = orders_source(run)
    if run.size.is_measured:
        # The same steps on a smaller table load and compile Spark's code. Their times are dropped.
        smaller = Source(run, source.rows[: run.size.rows // _WARM_UP_SHARE], source.shape)
        _live(run, Result(len(smaller.rows)), smaller, upserts=(3, 2, 2), scans=2)
    _live(run, run.result("spark"), source, upserts=(10, 3, 3), scans=3)


def _live(
    run: Run, result: Result, source: Source, upserts: tuple[int, int, int], scans: int
) -> None:
    """`upserts` counts the usual, the small and the large ones. Neither side skips a turn."""
    workers = [run.worker(OURS), run.worker(SPARK)]
    small, usual, large = run.size.batches

    def upsert(rows: int, count: int) -> None:
        batches = source.batches(rows, run.size.rounds(count))
        steps.upsert(run, result, steps.upsert_of(rows), workers, batches, takes_all=True)

    steps.load(run, result, workers, source)
    upsert(usual, upserts[0])
    for work, query in _QUERIES.items():
        turns = steps.querying(work, workers, query)
        run.take_turns(result, turns, run.size.rounds(scans), budget_s=math.inf)
    upsert(small, upserts[1])
    upsert(large, upserts[2])
    steps.check_and_close(workers)
