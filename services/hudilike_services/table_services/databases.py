"""The upkeep of a mirrored database, which costs no request for a table that is idle.

The latest point says which tables there are, and which have changed. In the mirror's own process,
both the point and the tables' snapshots are in hand already.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from hudilike import Table
from hudilike.engine import Point, PointEntry, PointLog, Snapshot, table_name
from hudilike.storage import open_storage
from hudilike_services import metrics
from hudilike_services.config import CompactorConfig, MirrorConfig
from hudilike_services.sink import Sink
from hudilike_services.table_services.glue import Glue, GlueEntry
from hudilike_services.table_services.policy import TableBacklog
from hudilike_services.table_services.upkeep import Cancellation, ServiceTask, TableServices
from hudilike_services.threads import Worker

# States expire while a table is idle, so it still gets a turn, at a random time within this range.
_IDLE_TURN_S = 12 * 3600, 24 * 3600
# Another process may compact a table, which no point shows. So one with logs is read this often.
_REREAD_S = 300
# The mirror shares the processor with these turns, and every point would wait if all ran at once.
_TURNS_AT_ONCE = max((os.cpu_count() or 1) // 2, 1)


@dataclass(frozen=True, eq=False)
class WatchedDatabase:
    """A database of the config, and the ways to its latest point and to its tables."""

    name: str
    config: MirrorConfig
    find_point: Callable[[], Point | None]
    sink: Callable[[str, str], Sink]
    close: Callable[[], None]

    @classmethod
    def in_storage(cls, name: str, config: MirrorConfig) -> Self:
        """Watch a database that another process mirrors. This needs no driver for its source."""
        stored = _StoredDatabase(name, config)
        return cls(name, config, stored.find_point, stored.sink, stored.close)

    def serves(self, entry: PointEntry) -> bool:
        return entry.state != "retired" and self.config.selects(entry.schema, entry.table)


class _StoredDatabase:
    def __init__(self, name: str, config: MirrorConfig) -> None:
        self._name, self._config = name, config
        self._points = PointLog(open_storage(config.uri, config.storage_options))
        self._point: Point | None = None
        self._sinks: dict[str, Sink] = {}

    def find_point(self) -> Point | None:
        numbers = self._points.numbers()
        if numbers and not (self._point and self._point.number == numbers[-1]):
            self._point = self._points.get(numbers[-1]) or self._point
        return self._point

    def sink(self, schema: str, table: str) -> Sink:
        name = f"{self._name}.{table_name(schema, table)}"
        if name not in self._sinks:
            self._sinks[name] = Sink(name, self._config.table_config(schema, table))
        return self._sinks[name]

    def close(self) -> None:
        for sink in [*self._sinks.values()]:
            sink.close()


class DatabaseServices:
    """Keeps the services of a database's tables in step with its latest point."""

    def __init__(
        self,
        database: WatchedDatabase,
        compactor: CompactorConfig,
        stopping: threading.Event,
        glue: Glue | None,
    ) -> None:
        self._glue = glue
        self.cron = database.config.compact_cron
        task = ServiceTask(database.name, "inspect")
        self.survey = Worker(lambda: task.run(self._survey))
        # Only a whole mapping is ever put here, so that any thread may read it.
        self.tables: Mapping[str, MirroredTableServices] = {}
        self._database, self._compactor = database, compactor
        self._stopping = Cancellation(stopping)
        self._point: Point | None = None
        self._turns = threading.Semaphore(_TURNS_AT_ONCE)

    def cancel(self) -> None:
        self._stopping.set()

    def _survey(self) -> None:
        point = self._database.find_point()
        if point is None or point is self._point or self._stopping.is_set():
            return
        tables = {}
        for entry in point.tables.values():
            if self._database.serves(entry):
                sink = self._database.sink(entry.schema, entry.table)
                known = self.tables.get(sink.name)
                table = known or MirroredTableServices(
                    sink, self._compactor, self._stopping, self._turns, self._glue_entry(entry)
                )
                table.named_instant = entry.instant or ""
                tables[sink.name] = table
        gone = {name: table for name, table in self.tables.items() if name not in tables}
        self.tables, self._point = tables, point
        for table in gone.values():
            table.cancel()
        if gone:
            metrics.forget(lambda labels: labels.get("table") in gone)

    def _glue_entry(self, entry: PointEntry) -> GlueEntry | None:
        names = self._database.name, entry.schema, entry.table
        return self._glue.mirrored_entry(*names) if self._glue else None


class MirroredTableServices(TableServices):
    """The services of a table that only its mirror writes to. It has no dead-letter queue."""

    def __init__(
        self,
        sink: Sink,
        compactor: CompactorConfig,
        stopping: threading.Event,
        turns: threading.Semaphore,
        glue: GlueEntry | None,
    ) -> None:
        super().__init__(sink, sink.config, compactor, stopping, glue)
        self._turns = turns
        # The table's state in the latest point.
        self.named_instant = ""
        self._inspected: Snapshot | None = None
        self._read_at = time.monotonic()

    @property
    def needs_inspection(self) -> bool:
        has_news = self._seen is not self._inspected or self._must_read
        return has_news or (self.may_compact_early and self._is_slow)

    @property
    def needs_turn(self) -> bool:
        if self.named_instant and self._glue and not self._glue.location:
            return True
        return self._is_behind or super().needs_turn

    def pass_over(self) -> None:
        """Leave out a turn for good, since the latest point has shown that it is not needed."""

    def _idle_s(self, snapshot: Snapshot, has_changed: bool) -> float:
        return random.uniform(*_IDLE_TURN_S)

    def _take_turn(self) -> bool:
        with self._turns:
            return super()._take_turn()

    def _publish(self, glue: GlueEntry, table: Table) -> None:
        # A table in its first copy has only some of its rows.
        if self.named_instant:
            super()._publish(glue, table)

    @property
    def _is_behind(self) -> bool:
        """Whether the latest point names a state that this process has not read."""
        return (seen.state.instant if (seen := self._seen) else "") < self.named_instant

    @property
    def _must_read(self) -> bool:
        if self._inspecting.error or self._is_behind:
            return True
        return bool(self._backlog.log_files) and time.monotonic() >= self._read_at + _REREAD_S

    def _find_backlog(self) -> TableBacklog:
        if self._must_read and (table := self._sink.find()):
            table.engine.latest()
            self._read_at = time.monotonic()
        self._inspected = seen = self._seen
        return TableBacklog.of_snapshot(seen) if seen else TableBacklog()
