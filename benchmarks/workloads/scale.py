"""Our table at two sizes. The large one is the orders several times over, with other keys."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness.expected import Expected, WrongRowsError
from benchmarks.harness.results import Result
from benchmarks.harness.run import Run, Turn
from benchmarks.harness.subject import Subject, read_input, timed
from benchmarks.harness.worker import Worker
from benchmarks.orders import KEY
from benchmarks.systems import OURS
from benchmarks.systems.base import Between, Query
from benchmarks.workloads import steps
from benchmarks.workloads.data import Source, orders_source

LOAD, COMPACTION = "Streamed load", "Compaction of every group"
IN_GROUPS = f"{COMPACTION}: memory added, in file groups"

KEYS_PER_COPY = 10**8


def at(rows: int, work: str) -> str:
    """The name of a work on the table of so many rows."""
    return f"{work} @ {rows:,} rows"


class _Table:
    def __init__(self, run: Run, source: Source, copies: int) -> None:
        self.run, self.source, self.copies = run, source, copies
        self.folder, self.inputs = run.empty_folder(f"copies-{copies}"), [source.path]
        self.result = Result(run.size.rows * copies)

    def new_worker(self) -> Worker:
        """Each step has a process of its own, so that the peak memory is that step's."""
        worker = self.run.new_worker(OURS, 1 if self.copies == 1 else 2, watches_memory=True)
        worker.call(Subject.use, self.folder, self.source.shape)
        return worker


def measure(run: Run) -> None:
    if OURS not in run.systems:
        return
    source = orders_source(run)
    tables = [_Table(run, source, copies) for copies in (1, run.size.growth)]
    for table in tables:
        worker = table.new_worker()
        run.settle()
        table.result.add(LOAD, OURS, worker.call(load_copies, source.path, range(table.copies)))
        steps.add_peak(table.result, LOAD, worker)
        table.result.add("Memory before any work", OURS, worker.idle.total, "MB")
    for rows, count in zip(run.size.batches, (20, 10, 5), strict=True):
        _upsert(run, tables, steps.upsert_of(rows), source.batches(rows, run.size.rounds(count)))
    for table in tables:
        _compact_and_check(table)

    for work in tables[0].result.samples:
        for table in tables:
            for value in table.result.samples[work][OURS]:
                unit = table.result.units.get(work)
                run.result("scale").add(at(table.result.rows, work), OURS, value, unit)


def _upsert(run: Run, tables: list[_Table], work: str, batches: list[Path]) -> None:
    """The batches update the first copy only, and so touch about as many groups in both."""
    workers = [table.new_worker() for table in tables]
    for worker in workers:
        worker.call(Subject.open)
    for batch in batches:
        for table, worker in zip(tables, workers, strict=True):
            turn = Turn(work, worker, lambda w, _, batch=batch: w.call(Subject.upsert, batch))
            run.take_turns(table.result, [turn], 1)
            table.inputs.append(batch)
    for table, worker in zip(tables, workers, strict=True):
        worker.call(Subject.close)
        steps.add_peak(table.result, work, worker)
        table.result.add(f"{work}: file groups touched", OURS, worker.call(_groups_touched), "")


def _compact_and_check(table: _Table) -> None:
    source, result = table.source, table.result
    batch = source.batch(table.run.size.batches[1], np.random.default_rng(1))
    everywhere = pa.concat_tables(_shifted(batch, copy) for copy in range(table.copies))
    table.inputs.append(source.save(everywhere))
    worker = table.new_worker()
    worker.call(Subject.open)
    worker.call(Subject.upsert, table.inputs[-1])
    worker.call(Subject.close)

    worker = table.new_worker()
    worker.call(Subject.open)
    table.run.settle()
    result.add(COMPACTION, OURS, worker.call(Subject.compact))
    steps.add_peak(result, COMPACTION, worker)
    added_mb = worker.peak().total - worker.idle.total
    result.add(IN_GROUPS, OURS, added_mb / worker.call(_largest_group_mb), "")
    worker.call(_check, table.inputs, table.copies)
    worker.call(Subject.close)


def _shifted(rows: pa.Table | pa.RecordBatch, copy: int) -> pa.Table | pa.RecordBatch:
    return rows.set_column(0, KEY, pc.add(rows[KEY], copy * KEYS_PER_COPY))


def load_copies(subject: Subject, path: Path, copies: range) -> float:
    """The first copy makes the table, and later ones go into the open table."""
    # Batches are read as they are asked for, so that any which the table holds on to count.
    file = pa.ipc.open_file(pa.OSFile(str(path)))

    def batches() -> Iterator[pa.RecordBatch]:
        for copy in copies:
            yield from (_shifted(file.get_batch(n), copy) for n in range(file.num_record_batches))

    stream = pa.RecordBatchReader.from_batches(file.schema, batches())
    write = subject.system.upsert if copies.start else subject.system.load
    return timed(lambda: write(stream))[0]


def get_row(subject: Subject, path: Path) -> float:
    """Unlike `Subject.get`, this needs no copy of the table to check its result."""
    row = read_input(path)
    seconds, found = timed(lambda: subject.system.get(row[KEY][0].as_py()))
    if found.to_pylist() != row.to_pylist():
        raise WrongRowsError(f"returned {found.to_pylist()}")
    return seconds


def upsert_half_new(subject: Subject, path: Path) -> float:
    rows = read_input(path)
    seconds, commit = timed(lambda: subject.system.table.upsert(rows))
    if (commit.inserted, commit.updated) != (len(rows) // 2, len(rows) - len(rows) // 2):
        raise WrongRowsError(f"inserted {commit.inserted:,} and updated {commit.updated:,} rows")
    return seconds


def _groups_touched(subject: Subject) -> int:
    subject.open()
    instants = subject.system.table.engine.latest().files["instant"].to_pylist()
    return instants.count(max(instants))


def _largest_group_mb(subject: Subject) -> float:
    return pc.max(subject.system.table.engine.latest().files["data_bytes"]).as_py() / 1e6


def _check(subject: Subject, inputs: list[Path], copies: int) -> None:
    """One copy at a time, to bound memory."""
    first, *batches = map(read_input, inputs)
    seen = 0
    for copy in range(copies):
        keys = Between(KEY, copy * KEYS_PER_COPY, (copy + 1) * KEYS_PER_COPY - 1)
        found = subject.system.read(Query(where=keys))
        Expected([_shifted(first, copy), *batches]).check(Query(where=keys), found)
        seen += len(found)
    if subject.system.count(Query()) != seen:
        raise WrongRowsError("there are rows with keys that were never written")
