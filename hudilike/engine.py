"""The engine of one open table: what `Table` wraps, and what the services use beyond `Table`."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import pyarrow as pa

from hudilike.batch import ValidBatch, as_rows, cast_table, is_path, tables
from hudilike.dask import dask_executor
from hudilike.errors import InvalidInputError, TableNotFoundError, UnsupportedError, missing_extra
from hudilike.expressions import parse_where
from hudilike.format import instants, paths, private
from hudilike.format.meta_columns import RECORD_KEY
from hudilike.index.get import get_rows, scan_for_rows
from hudilike.index.record_index import RecordIndex
from hudilike.locks import open_lock
from hudilike.maintenance.alter import Alteration, alter
from hudilike.maintenance.cleaning import Cleaned, Cleaner
from hudilike.maintenance.clustering import Choice, cluster_quiet
from hudilike.maintenance.compaction import compact
from hudilike.maintenance.dead_letters import LetterMatcher, Verdict
from hudilike.maintenance.describe import Description, describe
from hudilike.maintenance.erase import Erased, Eraser
from hudilike.maintenance.release import upgrade
from hudilike.memory import memory_budget, share
from hudilike.pool import run_in_order
from hudilike.read.log_cache import LogCache
from hudilike.read.scan import Scan, Where
from hudilike.read.spool import HashPartitions, Spool, SpooledRows
from hudilike.runtime import Runtime, Sizes, open_runtime
from hudilike.schema import TableMetadata
from hudilike.storage import storage_errors
from hudilike.timeline.external import external_snapshot, released_snapshot
from hudilike.timeline.ownership import open_log, read_latest, released_error
from hudilike.transaction import TransactionManager
from hudilike.turns import taking_turns
from hudilike.txlog.actions import COMMITS, IDEMPOTENCY_MS, CommitRecord, Operation, RequestRange
from hudilike.txlog.checkpoints import NO_CHECKPOINTS, CheckpointUpdate
from hudilike.txlog.data_files import DataFile, FileSlice, file_slices, in_groups, live_rows
from hudilike.txlog.history import Commit, History, commit_of
from hudilike.txlog.log import TransactionLog
from hudilike.txlog.membership import POINT_RETENTION, Membership, find_state
from hudilike.txlog.points import (
    DATABASE_CHECKPOINT,
    Point,
    PointEntry,
    PointLog,
    table_folder,
    table_name,
)
from hudilike.txlog.snapshot import Snapshot
from hudilike.views import ChooseState, ViewVersion, load_view
from hudilike.write.create import define
from hudilike.write.partial import PartialRows
from hudilike.write.spool import SpooledBatch, is_few_rows, key_rows
from hudilike.write.staging import StagedBatch
from hudilike.write.upsert import Rows, WriteOptions, timeline_action, upsert

# Besides the engine, these are the values that its methods take and return, and the names and
# envelope of a table's private files, among which the services keep their own.
__all__ = [
    "COMMITS",
    "DATABASE_CHECKPOINT",
    "IDEMPOTENCY_MS",
    "POINT_RETENTION",
    "Alteration",
    "CheckpointUpdate",
    "CommitRecord",
    "DataFile",
    "Engine",
    "FileSlice",
    "HashPartitions",
    "Membership",
    "Operation",
    "Point",
    "PointEntry",
    "PointLog",
    "RequestRange",
    "Rows",
    "Runtime",
    "Sizes",
    "Snapshot",
    "Spool",
    "SpooledRows",
    "ViewVersion",
    "WriteOptions",
    "commit_of",
    "dask_executor",
    "define",
    "file_slices",
    "find_state",
    "in_groups",
    "instants",
    "live_rows",
    "memory_budget",
    "missing_extra",
    "open_lock",
    "open_runtime",
    "paths",
    "private",
    "share",
    "table_folder",
    "table_name",
]

T = TypeVar("T")


class Engine:
    """Threads may share an engine. Its methods report a failure of storage as unavailability."""

    def __init__(self, runtime: Runtime, txlog: TransactionLog) -> None:
        self.runtime = runtime
        self.txlog = txlog
        self.manager = TransactionManager(runtime, self.txlog)
        self.index = RecordIndex(runtime, self.txlog)
        self.log_cache = LogCache(runtime.sizes.log_share)
        self._process = os.getpid()

    @classmethod
    def open(
        cls,
        uri: str | os.PathLike[str],
        storage_options: Mapping[str, str] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        runtime = open_runtime(uri, storage_options, cache_dir)
        with storage_errors():
            return cls(runtime, open_log(runtime.storage))

    @property
    def uri(self) -> str:
        return self.runtime.storage.uri

    @property
    def seen(self) -> Snapshot:
        """The last snapshot that this process has read. It costs no request."""
        return self.txlog.seen

    @property
    def recent_records(self) -> list[CommitRecord]:
        """The commit records that this process has in hand, newest first."""
        return sorted(self.txlog.recent, key=lambda record: -record.version)

    def now_ms(self) -> int:
        return self.runtime.clock.now_ms()

    def latest(self) -> Snapshot:
        """Return the latest snapshot, of a table that another program writes too."""
        self.check_process()
        with storage_errors():
            if self.seen.metadata.is_external:
                return external_snapshot(self.runtime.storage)
            snapshot = read_latest(self.txlog)
            if snapshot.metadata.is_released:
                return released_snapshot(self.runtime.storage, snapshot.metadata)
            return snapshot

    def latest_metadata(self) -> TableMetadata:
        """Return the metadata that a write's rows are validated under."""
        with self.require_writable():
            return self.txlog.latest().metadata

    def validate(
        self, data: object, executor: Executor | None = None, *, deletes: bool = False
    ) -> SpooledBatch:
        """Spool a caller's data, to be written next."""
        # The transaction will look for a newer schema anyway, so a few rows spare a round trip.
        if executor is None and is_few_rows(data):
            self.require_writable()
            with suppress(InvalidInputError):
                return SpooledBatch(data, self.seen.metadata, self.runtime, deletes=deletes)
        return spool_data(data, self.latest_metadata(), self.runtime, executor, deletes=deletes)

    def spool(
        self, batches: Iterable[ValidBatch], base: TableMetadata, *, partial: bool
    ) -> SpooledBatch | PartialRows:
        """Collect batches that were validated in order, the first under the table's `base`."""
        if partial:
            return PartialRows(list(batches), base)
        return SpooledBatch.of_valid(batches, base, self.runtime)

    @contextmanager
    def beginning(self, operation: Operation) -> Iterator[None]:
        """Take the lock and reserve the instant for the `write` that this block may make."""
        action = timeline_action(operation, self.seen.metadata)
        with self.require_writable(), self.manager.beginning(action):
            yield

    def write(self, rows: Rows, options: WriteOptions) -> list[Commit]:
        """Commit rows, and return a `Commit` for each of the options' requests."""
        storing = nullcontext() if self.manager.is_deferring else self.index.storing()
        with self.require_writable(), storing:
            write = partial(upsert, self.manager, self.index, rows, options)
            return self.index.retry_if_damaged(write)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Make small writes beside those of many other tables, and leave work to `do_deferred`."""
        with self.manager.deferring(), self._taking_turns():
            yield

    def do_deferred(self) -> None:
        """Check Hudi's timeline, compact the metadata table, and save and store the index."""
        with (
            self.require_writable(),
            self._taking_turns(),
            self.index.storing(),
            self.manager.locked(),
        ):
            self.manager.recover()
            self.manager.compact_metadata(self.runtime.sizes.metadata_logs)
        self.index.save()

    def get(self, keys: object) -> pa.Table:
        snapshot = self.latest()
        metadata, rows = snapshot.metadata, as_rows(keys, snapshot.metadata.key)
        with storage_errors():
            if metadata.is_external:
                schema = metadata.schema
                wanted = (cast_table(t, schema).select(schema.names) for t in tables(rows, schema))
                return scan_for_rows(wanted, snapshot, self.runtime)
            return self.get_by_record_key(self.encode_keys(rows, metadata))

    def get_by_record_key(self, keys: pa.Array, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the rows with these record keys. A keyless table's rows have such keys too."""

        def read() -> pa.Table:
            return get_rows(keys, *self.index.latest(lazily=True), self.runtime, columns)

        with storage_errors():
            return self.txlog.retry_if_cleaned(partial(self.index.retry_if_damaged, read))

    def encode_keys(self, rows: object, metadata: TableMetadata) -> pa.Array:
        with closing(SpooledBatch(rows, metadata, self.runtime, deletes=True)) as batch:
            return pa.chunked_array([*batch.keys()], pa.string()).combine_chunks()

    def describe(self) -> Description:
        return describe(self.latest(), self.txlog, self.runtime)

    def count_rows(self, snapshot: Snapshot) -> int:
        return Scan(self.runtime, snapshot, None, None, read_optimized=False).count()

    def read_history(self, read: Callable[[History], T]) -> T:
        """Call `read` on the table's past, and again if a clean removes its files meanwhile."""
        with self.require_writable():
            return self.txlog.retry_if_cleaned(
                lambda: read(History(self.txlog, self._latest_own()))
            )

    def read_records(
        self, read: Callable[[Iterator[CommitRecord]], T], *, after: int = -1, ahead: int = 0
    ) -> T:
        """Call `read` on the records of the last snapshot seen, newest first, down to a version.

        So many records are fetched `ahead` of the one in hand.
        """

        def call() -> T:
            head = self.seen
            versions = range(head.version, max(after, head.retention.log_start - 1), -1)
            reads = (partial(self.txlog.get, version) for version in versions)
            with closing(run_in_order(self.runtime.executor, reads, ahead=ahead)) as records:
                return read(records)

        with storage_errors():
            return self.txlog.retry_if_cleaned(call)

    def pending_instants(self) -> list[str]:
        """Return the instants that have a heartbeat."""
        with storage_errors():
            return self.manager.heartbeats.instants()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the table lock across several calls."""
        with storage_errors(), self.index.storing(), self.manager.locked():
            yield

    def exclude_threads(self) -> None:
        self.manager.exclude_threads()

    def time_lock_waits(self, timer: Callable[[], AbstractContextManager[None]]) -> None:
        self.manager.lock_wait = timer

    def publish(self) -> None:
        """Show the last commit to Hudi's readers, in case its writer failed before that."""
        with self.locked():
            self.manager.publish_latest()

    def compact(
        self,
        executor: Executor | None = None,
        choose: Choice = list,
        stopping: threading.Event | None = None,
    ) -> Commit:
        """Compact the slices that `choose` picks. Setting `stopping` cancels it between files."""
        with self.require_writable(), self.index.storing():
            return compact(self._stoppable(stopping), self.manager, executor, choose)

    def cluster_quiet(
        self,
        budget_bytes: int,
        executor: Executor | None = None,
        stopping: threading.Event | None = None,
    ) -> Commit:
        """Cluster the file groups that no writer is using."""
        with self.require_writable(), self.index.storing():
            return cluster_quiet(self._stoppable(stopping), self.manager, budget_bytes, executor)

    def clean(self, stopping: threading.Event | None = None, *, dry_run: bool = False) -> Cleaned:
        with self.require_writable():
            cleaner = Cleaner(self._stoppable(stopping), self.manager, self.index)
            return cleaner.dry_run() if dry_run else cleaner.clean()

    def alter(
        self,
        wanted: Alteration,
        user_metadata: Mapping[str, str] | None = None,
        checkpoints: CheckpointUpdate = NO_CHECKPOINTS,
    ) -> Commit:
        with self.require_writable(), self.index.storing():
            return alter(self.manager, wanted, user_metadata, checkpoints)

    def erase(self, keys: object, where: Where | None) -> Erased:
        """Erase rows by key or by filter, from the table and from its dead letters."""
        metadata = self.latest_metadata()
        wanted, parsed = None, None
        if where is not None:
            parsed = parse_where(where, metadata.physical.visible)
        elif not (wanted := key_rows(as_rows(keys, metadata.key), metadata, self.runtime)):
            raise InvalidInputError("erase was given no key")
        with self.require_writable():
            report, erased = Eraser(self.manager, self.index, bars=True).erase(wanted, where)
            self.log_cache.clear()
            keys = erased.select(metadata.key)
            matcher = LetterMatcher(self.latest().metadata, self.runtime, keys, parsed)
            return self._erase_letters(matcher, report)

    def has_erased_key(self, record: bytes) -> bool:
        """Return whether a refused record, if it is JSON, has a key that was erased."""
        if not (metadata := self.seen.metadata).erased:
            return False
        return LetterMatcher(metadata, self.runtime).judge(record) is Verdict.MATCH

    def _erase_letters(self, matcher: LetterMatcher, report: Erased) -> Erased:
        """Erase letters. Their positions are not barred, since another record may get one."""
        runtime = self.runtime
        try:
            uri = f"{self.uri}/{paths.DEAD_LETTERS}"
            queue = Engine.open(uri, runtime.storage_options, runtime.cache_dir)
        except TableNotFoundError:
            return report
        with closing(queue):
            upgrade(queue.manager)
            letters = Scan(queue.runtime, queue.latest(), [RECORD_KEY, "record"]).to_arrow()
            verdicts = [matcher.judge(record or b"") for record in letters["record"].to_pylist()]
            chosen = pa.array([verdict is Verdict.MATCH for verdict in verdicts], pa.bool_())
            # This runs even if none is chosen, since earlier states hold discarded letters.
            eraser = Eraser(queue.manager, queue.index, bars=False)
            own, _ = eraser.erase(letters.select([RECORD_KEY]).filter(chosen), None)
        unsure = verdicts.count(Verdict.UNSURE)
        doubt = f"{unsure:,} of the dead letters show no key, but may name an erased row; read them"
        return replace(
            report,
            dead_letters=own.rows,
            checked=(*report.checked, "every dead letter was searched"),
            may_remain=(*report.may_remain, *([doubt] if unsure else [])),
            problems=(*report.problems, *(f"dead letters: {problem}" for problem in own.problems)),
        )

    def refresh_view(self, name: str, choose: ChooseState | None = None) -> ViewVersion:
        """Refresh one of `hudilike.views`, creating it if need be, and return its description."""
        with self.require_writable():
            return load_view(name).refresh(self.runtime, self.txlog, self._latest_own, choose)

    def pin_iceberg_version(self, view: ViewVersion) -> None:
        from hudilike.views.iceberg import pin

        with self.require_writable():
            pin(self.runtime.storage, view)

    def require_writable(self) -> AbstractContextManager[None]:
        """Refuse a table that hudilike may only read, and report failures of storage within."""
        self.check_process()
        if self.seen.metadata.is_external:
            raise UnsupportedError(
                f"{self.uri} was not created by hudilike, which can only read its latest state; "
                "take it over with: hudilike adopt"
            )
        if self.seen.metadata.is_released:
            with storage_errors():
                self.txlog.latest()  # This raises if the table has been adopted since.
            raise released_error(self.runtime.storage)
        return storage_errors()

    def check_process(self) -> None:
        # A forked child lacks the threads behind the table's ZooKeeper session, and would hang.
        if os.getpid() != self._process:
            raise UnsupportedError("a table cannot be used after a fork; open it in this process")

    def close(self) -> None:
        if os.getpid() == self._process:
            self.log_cache.clear()
            self.index.close()
            self.manager.close()

    def _taking_turns(self) -> AbstractContextManager[None]:
        return nullcontext() if self.runtime.storage.folder else taking_turns()

    def _latest_own(self) -> Snapshot:
        snapshot = self.latest()
        with self.require_writable():
            return snapshot

    def _stoppable(self, stopping: threading.Event | None) -> Runtime:
        if stopping is None:
            return self.runtime
        return replace(self.runtime, executor=_Stoppable(self.runtime.executor, stopping))


def load_data(
    data: object,
    metadata: Callable[[], TableMetadata],
    take: Callable[[object], T],
    *,
    overwrites: bool = False,
) -> T:
    """Call `take` with a caller's data, or with the rows of the file that it names."""
    if not is_path(data):
        return take(data)
    # The file readers are slow to import, and most programs never need them.
    from hudilike.files import load_rows

    return load_rows(data, metadata(), take, overwrites=overwrites)


def spool_data(
    data: object,
    metadata: TableMetadata,
    runtime: Runtime,
    executor: Executor | None,
    *,
    deletes: bool = False,
) -> SpooledBatch:
    if executor is None:
        # An `OSError` here comes from the caller's own stream, and is no failure of storage.
        return SpooledBatch(data, metadata, runtime, deletes=deletes)
    with storage_errors():
        return StagedBatch(data, metadata, runtime, executor)


class _Stoppable(Executor):
    """Refuses new tasks once an event is set. The work then undoes itself, as after any error."""

    def __init__(self, executor: Executor, stopping: threading.Event) -> None:
        self._executor = executor
        self._stopping = stopping

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._stopping.is_set():
            raise CancelledError
        return self._executor.submit(function, *args, **kwargs)
