"""The compactor runs the table services, with one scheduler and one monitor for all tables.

The scheduler gives a table a turn whenever its cron expression says so. The monitor inspects each
table at an interval, for the metrics and to compact early. Neither of the two touches storage:
they start workers, so that a table that hangs holds up no other.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from datetime import UTC

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from hudilike_services import metrics
from hudilike_services.config import CompactorConfig, GlueConfig
from hudilike_services.http.routes import serving_metrics
from hudilike_services.options import cron_trigger
from hudilike_services.sink import Sink
from hudilike_services.table_services.databases import DatabaseServices, WatchedDatabase
from hudilike_services.table_services.glue import Glue
from hudilike_services.table_services.upkeep import TableServices
from hudilike_services.threads import TIMEOUTS, Timeouts, Worker, join_workers, start_staggered

log = logging.getLogger("hudilike")

_POLL_S = 0.05


class Compactor:
    def __init__(
        self,
        config: CompactorConfig,
        sinks: Sequence[Sink],
        stopping: threading.Event | None = None,
        timeouts: Timeouts = TIMEOUTS,
        databases: Sequence[WatchedDatabase] = (),
        glue: GlueConfig | None = None,
    ) -> None:
        self._glue = Glue(glue) if glue else None
        self._config = config
        self._stopping = stopping or threading.Event()
        self._timeouts = timeouts
        # Jobs only start workers, so they run on the scheduler's own thread. Turns that were
        # missed, as during a suspend, count as one.
        self._scheduler = BackgroundScheduler(
            timezone=UTC,
            executors={"default": DebugExecutor()},
            job_defaults={"misfire_grace_time": None, "coalesce": True},
        )
        # Only whole mappings are ever put here, so that any thread may read them.
        self._sinks: dict[Sink, Sequence[TableServices]] = {}
        self._databases: dict[WatchedDatabase, DatabaseServices] = {}
        self.update(sinks, databases)

    def update(self, sinks: Sequence[Sink], databases: Sequence[WatchedDatabase]) -> None:
        """Look after these from now on, and drain the work on all others."""
        self._drop({*self._sinks} - {*sinks}, {*self._databases} - {*databases})
        self._sinks = {sink: self._sinks.get(sink) or self._open(sink) for sink in sinks}
        self._databases = {
            each: self._databases.get(each)
            or DatabaseServices(each, self._config, self._stopping, self._glue)
            for each in databases
        }
        crons = {sink.config.compact_cron for sink in sinks}
        crons |= {database.cron for database in self._databases.values()}
        scheduled = {job.id for job in self._scheduler.get_jobs()}
        for cron in scheduled - crons:
            self._scheduler.remove_job(cron)
        for cron in crons - scheduled:
            self._scheduler.add_job(self._start_turns, cron_trigger(cron), [cron], id=cron)

    @contextmanager
    def running(self, *, serves_metrics: bool = False) -> Iterator[None]:
        server = serving_metrics(self._config, self._stopping) if serves_metrics else nullcontext()
        with server, self.monitoring(may_compact=True):
            self._scheduler.start()
            try:
                yield
            finally:
                self._scheduler.shutdown()

    @contextmanager
    def monitoring(self, *, may_compact: bool = False) -> Iterator[None]:
        """Keep the tables' metrics current. By default, the work is left to another process."""
        monitor = threading.Thread(target=self._monitor, args=[may_compact], daemon=True)
        monitor.start()
        try:
            yield
        finally:
            self._stopping.set()
            monitor.join()
            self._drain([w for table in self._tables for w in (table.inspection, table.turn)])

    def run_once(self) -> bool:
        """Give each table one turn, and return whether all of the work was done."""
        surveys = self._start_surveys()
        self._await(surveys)
        workers = [Worker(table.run_all) for table in self._tables]
        runs = start_staggered(workers, self._timeouts.stagger_s)
        self._await(runs)
        self._drain(workers)
        return all(run.done() and run.result() for run in [*surveys, *runs])

    @property
    def _tables(self) -> list[TableServices]:
        mirrored = (table for each in self._databases.values() for table in each.tables.values())
        return [*(table for pair in self._sinks.values() for table in pair), *mirrored]

    def _open(self, sink: Sink) -> Sequence[TableServices]:
        # A dead-letter queue follows its table's schedule, but has no view.
        viewless = sink.config.model_copy(update={"iceberg_view": False, "delta_view": False})
        queue = TableServices(sink.dead_letters, viewless, self._config, self._stopping)
        metrics.DEAD_LETTERS_WAITING.labels(sink.name).set_function(queue.count_rows)
        entry = self._glue.table_entry(sink.name) if self._glue else None
        return TableServices(sink, sink.config, self._config, self._stopping, entry), queue

    def _drop(self, sinks: set[Sink], databases: set[WatchedDatabase]) -> None:
        tables = [table for sink in sinks for table in self._sinks[sink]]
        for database in (self._databases[each] for each in databases):
            database.cancel()
            self._drain([database.survey])
            tables += database.tables.values()
        for table in tables:
            table.cancel()
        self._drain([w for table in tables for w in (table.inspection, table.turn)])
        # A table that stays under a new config may have lost a task, which must not stay overdue.
        if names := {table.name for table in tables}:
            metrics.forget(lambda labels: "task" in labels and labels["table"] in names)

    def _start_surveys(self) -> list[Future[bool]]:
        return [database.survey.start() for database in self._databases.values()]

    def _start_turns(self, cron: str) -> None:
        tables = []
        for table in (table for table in self._tables if table.cron == cron):
            if table.needs_turn:
                table.mark_due()
                tables.append(table)
            else:
                table.pass_over()
        start_staggered((table.turn for table in tables), self._timeouts.stagger_s, repeat=True)

    def _monitor(self, may_compact: bool) -> None:
        while not self._stopping.is_set():
            wait(self._start_surveys(), self._timeouts.stagger_s)
            tables = self._tables
            for table in tables:
                table.may_compact_early = may_compact
            due = (t.inspection for t in tables if t.needs_inspection and not t.inspection.running)
            start_staggered(due, self._timeouts.stagger_s)
            self._stopping.wait(self._config.check_interval)

    def _await(self, runs: Sequence[Future[bool]]) -> None:
        while wait(runs, _POLL_S).not_done and not self._stopping.is_set():
            pass

    def _drain(self, workers: Sequence[Worker[bool]]) -> None:
        # Work that hangs is left as a crash would leave it, and the next run rolls it back.
        if not join_workers(workers, self._timeouts.service_drain_s):
            log.warning("upkeep that is held up is left to the next run")
