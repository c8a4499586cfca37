"""The upkeep of one table: its inspections, the steps of its turns, and their metrics."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import pyarrow as pa

from hudilike import HudilikeError, Table
from hudilike.engine import FileSlice, Snapshot, dask_executor, instants
from hudilike.schema import duration_ms
from hudilike.storage import storage_errors
from hudilike_services import metrics
from hudilike_services.config import CompactorConfig, TableServicesConfig
from hudilike_services.pipeline import explain
from hudilike_services.sink import Sink
from hudilike_services.table_services.glue import GlueEntry
from hudilike_services.table_services.policy import (
    Candidate,
    TableBacklog,
    choose_early,
    choose_on_schedule,
)
from hudilike_services.threads import Worker

log = logging.getLogger("hudilike")

# After a turn, early compaction waits this many times as long as the last compaction took.
_REST_FACTOR = 4
# States expire while a table is idle, so it still gets so many turns within its retention.
_IDLE_TURNS = 24
_DAY_MS = 86_400_000


class Cancellation(threading.Event):
    """Ends a part of the work. `is_set` is also true once the whole, its parent, has ended."""

    def __init__(self, parent: threading.Event) -> None:
        super().__init__()
        self._parent = parent

    def is_set(self) -> bool:
        return super().is_set() or self._parent.is_set()


class TableServices:
    """One table's inspections, and its turns: compact, cluster, refresh the view, and clean."""

    def __init__(
        self,
        sink: Sink,
        config: TableServicesConfig,
        compactor: CompactorConfig,
        stopping: threading.Event,
        glue: GlueEntry | None = None,
    ) -> None:
        self.name, self.cron = sink.name, config.compact_cron
        self.inspection, self.turn = Worker(self._inspect), Worker(self._take_turn)
        self.may_compact_early = False
        self._sink = sink
        self._glue = glue
        self._config = config
        self._compactor = compactor
        self._stopping = Cancellation(stopping)
        self._backlog = TableBacklog()
        self._is_due = self._was_passed_over = False
        # The digest of the snapshot in which a turn last left nothing to rewrite, and when a turn
        # is due all the same.
        self._settled: str | None = None
        self._idle_turn_at = 0.0
        self._compaction_s = self._rested_at = 0.0
        self._spent_bytes = 0
        self._inspecting = ServiceTask(sink.name, "inspect")
        self._compacting = ServiceTask(sink.name, "compact")
        self._steps: dict[ServiceTask, Callable[[Table], object]] = {
            self._compacting: partial(self._compact, is_early=False),
            ServiceTask(sink.name, "cluster"): self._cluster,
        }
        if config.iceberg_view:
            self._steps[ServiceTask(sink.name, "iceberg")] = self._refresh_view
        if config.delta_view:
            self._steps[ServiceTask(sink.name, "delta")] = lambda table: table.view("delta")
        self._steps[ServiceTask(sink.name, "clean")] = self._clean
        # This comes last, since a clean may give the view a new version.
        if glue:
            self._steps[ServiceTask(sink.name, "glue")] = partial(self._publish, glue)
        self._export_metrics()

    @property
    def needs_inspection(self) -> bool:
        """Any program may write to the table, so only storage can tell whether it has changed."""
        return True

    @property
    def needs_turn(self) -> bool:
        """Whether a turn may find work, by what this process has seen. That costs no request."""
        if self._inspecting.error or self._backlog.oldest_pending:
            return True
        if not (seen := self._seen):
            return False
        return seen.digest != self._settled or time.monotonic() >= self._idle_turn_at

    @property
    def _seen(self) -> Snapshot | None:
        table = self._sink.opened
        return table.engine.seen if table else None

    @property
    def _is_slow(self) -> bool:
        return self._backlog.is_urgent or self._backlog.slowdown > self._config.compact_slowdown

    def cancel(self) -> None:
        self._stopping.set()

    def count_rows(self) -> int:
        return self._backlog.rows

    def mark_due(self) -> None:
        """Make the next turn a full one."""
        for task in self._steps:
            task.mark_due()
        self._is_due, self._was_passed_over = True, False

    def pass_over(self) -> None:
        """Leave out a turn. It is made up if the next inspection finds that it was needed."""
        self._was_passed_over = True
        for task in self._steps:
            task.succeed()

    def run_all(self) -> bool:
        """Run every step, even after a failure: on a full disk, it is the clean that helps."""
        before, settled = self._seen, self._settled
        self._spent_bytes, self._settled = 0, None
        outcomes = [self._run(task, step) for task, step in self._steps.items()]
        # A turn that rewrote files may have left some, for lack of budget. So another follows it.
        is_quiet = (after := self._seen) and before and before.commit == after.commit
        if after and is_quiet and all(outcomes) and not after.files["is_log"].to_numpy().any():
            self._settled = after.digest
            self._idle_turn_at = time.monotonic() + self._idle_s(after, after.digest != settled)
        return all(outcomes)

    def _idle_s(self, snapshot: Snapshot, has_changed: bool) -> float:
        """Return how long an idle table may go without a turn."""
        kept_ms, tombstones_ms, grace_ms = (
            duration_ms(snapshot.metadata.setting(name))
            for name in ("retain_for", "tombstone_retention", "reader_grace")
        )
        idle_ms = min(kept_ms // _IDLE_TURNS, tombstones_ms // _IDLE_TURNS, _DAY_MS)
        # What a change has superseded can go once readers have had their grace.
        return (min(idle_ms, grace_ms) if has_changed else idle_ms) / 1000

    def _export_metrics(self) -> None:
        """A scrape reads no storage. It works out the ages, which so grow during an outage too."""
        for timed in (metrics.LOCK_WAIT_SECONDS, metrics.LOCK_WAITERS):
            timed.labels(self._sink.name)
        for gauge, value in [
            (metrics.LOG_BYTES, lambda: self._backlog.log_bytes),
            (metrics.LOG_FILES, lambda: self._backlog.log_files),
            (metrics.SCAN_SLOWDOWN, lambda: self._backlog.slowdown),
            (metrics.OLDEST_LOG_AGE, lambda: _instant_age_s(self._backlog.oldest_log)),
            (metrics.PENDING_AGE, lambda: _instant_age_s(self._backlog.oldest_pending)),
        ]:
            gauge.labels(self._sink.name).set_function(value)

    def _inspect(self) -> bool:
        def inspect() -> None:
            was_passed_over, self._was_passed_over = self._was_passed_over, False
            self._backlog = self._find_backlog()
            if was_passed_over and self.needs_turn:
                self.mark_due()
                self.turn.start(repeat=True)
            elif self.may_compact_early and self._is_slow:
                self.turn.start(repeat=True)

        succeeded = not self._stopping.is_set() and self._inspecting.run(inspect)
        self._sink.outage = self._inspecting.error
        return succeeded

    def _find_backlog(self) -> TableBacklog:
        table = self._sink.find()
        return TableBacklog.of(table) if table else TableBacklog()

    def _take_turn(self) -> bool:
        if self._is_due:
            self._is_due = False
            succeeded = self.run_all()
        elif time.monotonic() >= self._rested_at:
            succeeded = self._run(self._compacting, partial(self._compact, is_early=True))
        else:
            return True
        # The memory that the work needed at its peak would otherwise stay with the process.
        pa.default_memory_pool().release_unused()
        rest_s = max(_REST_FACTOR * self._compaction_s, self._compactor.check_interval)
        self._rested_at = time.monotonic() + rest_s
        return succeeded

    def _run(self, task: "ServiceTask", step: Callable[[Table], object]) -> bool:
        def work() -> None:
            if table := self._sink.find():
                step(table)

        return not self._stopping.is_set() and task.run(work)

    def _compact(self, table: Table, *, is_early: bool) -> None:
        config, backlog = self._config, TableBacklog.of(table)
        overdue_ms = max(table.engine.now_ms() - int(config.compact_log_age * 1000), 0)
        # The size of each chosen slice. A compaction chooses twice if it may have to split some.
        chosen: dict[int, int] = {}

        # The slices come from the plan's own snapshot, without those that others are compacting.
        def choose(slices: Sequence[FileSlice]) -> list[FileSlice]:
            candidates, budget = [*map(Candidate.of, slices)], config.compact_budget
            best = (
                choose_early(candidates, budget, backlog.compacted_ms, config.compact_slowdown)
                if is_early
                else choose_on_schedule(candidates, budget, instants.from_ms(overdue_ms))
            )
            chosen.update((each.slice.group, each.size_bytes) for each in best)
            return [candidate.slice for candidate in best]

        started = time.monotonic()
        try:
            with self._open_executor() as executor:
                instant = table.engine.compact(executor, choose, self._stopping).instant
        finally:
            self._compaction_s = time.monotonic() - started
        if instant:
            self._spent_bytes = size = sum(chosen.values())
            self._log("compacted", instant=instant, slices=len(chosen), bytes=size, early=is_early)

    def _cluster(self, table: Table) -> None:
        if self._config.compact_small_files:
            left_bytes = self._config.compact_budget - self._spent_bytes
            with self._open_executor() as executor:
                instant = table.engine.cluster_quiet(left_bytes, executor, self._stopping).instant
            if instant:
                self._log("clustered", instant=instant)

    def _refresh_view(self, table: Table) -> None:
        table.engine.refresh_view("iceberg")

    def _clean(self, table: Table) -> None:
        cleaned = table.engine.clean(self._stopping)
        if cleaned.files:
            self._log("cleaned", files=cleaned.files, bytes=cleaned.bytes)

    def _publish(self, glue: GlueEntry, table: Table) -> None:
        glue.publish(table)

    def _open_executor(self) -> AbstractContextManager[Executor | None]:
        return dask_executor(self._compactor.dask) if self._compactor.dask else nullcontext()

    def _log(self, message: str, **fields: object) -> None:
        log.info(message, extra={"table": self._sink.name, **fields})


class ServiceTask:
    """Keeps the metrics of one kind of work on one table, and logs its failures."""

    def __init__(self, table: str, name: str) -> None:
        # Why the last run failed, if it did.
        self.error: str | None = None
        self._fields = {"table": table, "task": name}
        self._due_at: float | None = None
        self._last_success = metrics.UPKEEP_LAST_SUCCESS.labels(table, name)
        self._seconds = metrics.UPKEEP_SECONDS.labels(table, name)
        self._errors = metrics.UPKEEP_ERRORS.labels(table, name)
        metrics.UPKEEP_OVERDUE.labels(table, name).set_function(lambda: _age_s(self._due_at))

    def mark_due(self) -> None:
        self._due_at = self._due_at or time.time()

    def run(self, work: Callable[[], object]) -> bool:
        """Return whether the work succeeded. An error is logged, and not raised."""
        self.mark_due()
        try:
            with self._seconds.time(), storage_errors():
                work()
        except CancelledError:
            log.info("upkeep interrupted", extra=self._fields)
            return False
        except Exception as error:
            is_known = isinstance(error, HudilikeError)
            self.error = text = explain(error)
            log.error("upkeep failed", extra=self._fields | {"error": text}, exc_info=not is_known)
            self._errors.inc()
            return False
        self.succeed()
        return True

    def succeed(self) -> None:
        self._due_at = self.error = None
        self._last_success.set_to_current_time()


def _age_s(timestamp: float | None) -> float:
    return 0 if timestamp is None else max(time.time() - timestamp, 0)


def _instant_age_s(instant: str | None) -> float:
    return _age_s(instants.to_ms(instant) / 1000 if instant else None)
