"""Publishing writes a commit record out as Hudi's timeline and metadata table ("the listing").

Any process may publish a record, any number of times: every file is put-if-absent and has the same
bytes whoever writes it. The files go out in steps, and those of one step in any order. The last
step has the one file that shows the work to be done.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hudilike.errors import CorruptTableError
from hudilike.format import hudi_records, instants, paths
from hudilike.format.hudi_records import Json
from hudilike.format.properties import decode_properties, encode_properties
from hudilike.schema import TableMetadata
from hudilike.storage import Storage, Sync, reading
from hudilike.timeline import metadata_table
from hudilike.timeline.inflight import find_files
from hudilike.txlog.actions import COMMITS, REWRITES, Actions, CommitRecord, Operation, PlannedSlice
from hudilike.txlog.data_files import DataFile, data_files
from hudilike.txlog.file_history import FileHistory
from hudilike.txlog.log import LogStart, TransactionLog, first_snapshot

DELTA_COMMIT, COMMIT, REPLACE_COMMIT = "deltacommit", "commit", "replacecommit"
COMPACTION, ROLLBACK, CLEAN = "compaction", "rollback", "clean"
_LISTING_GROUP = metadata_table.PARTITION, metadata_table.FILE_ID

# Hudi's names for the operations that it lacks or calls otherwise.
_OPERATION_TYPES = {
    Operation.OVERWRITE: "INSERT_OVERWRITE",
    **dict.fromkeys(REWRITES, "INSERT_OVERWRITE"),
    Operation.UPGRADE: "UPSERT",
    Operation.RELEASE: "UPSERT",
}

_MEGABYTE = 1 << 20
_CLEAN_POLICY = "KEEP_LATEST_COMMITS"

_Call = Callable[[], object]
_Steps = list[list[_Call]]


def publication(record: CommitRecord) -> list[str]:
    """Return the non-empty files that publishing a record writes, in their order."""
    actions, instant, times = record.actions, record.instant, (record.instant, record.completed)

    def listed(name: str, completed: str) -> list[str]:
        return [f"{metadata_table.FOLDER}/{name}", f"{paths.METADATA_TABLE}/{completed}"]

    log = listed(metadata_table.log_name(instant), paths.completed(*times, DELTA_COMMIT))
    match actions.operation:
        case Operation.CREATE | Operation.ADOPT:
            first = paths.completed(instants.ZERO, record.completed, DELTA_COMMIT)
            base = listed(metadata_table.base_name(instants.ZERO), first)
            return [f"{paths.METADATA_TABLE}/{paths.PROPERTIES}", *base, paths.PROPERTIES]
        case operation if operation in COMMITS:
            return [*log, paths.completed(*times, actions.timeline_action)]
        case Operation.PLAN_COMPACTION:
            return [paths.requested(instant, COMPACTION)]
        case Operation.COMPACT_METADATA:
            plan = f"{paths.METADATA_TABLE}/{paths.requested(instant, COMPACTION)}"
            base = listed(metadata_table.base_name(instant), paths.completed(*times, COMMIT))
            return [plan, *base]
        case Operation.ROLLBACK:
            return [paths.requested(instant, ROLLBACK), paths.completed(*times, ROLLBACK)]
        case Operation.CLEAN if actions.cleaned or actions.timeline_action:
            logged = log if actions.is_listed else []
            return [paths.requested(instant, CLEAN), *logged, paths.completed(*times, CLEAN)]
    return []


def is_published(storage: Storage, record: CommitRecord, listed: Collection[str] = ()) -> bool:
    """Return whether publishing is done. Names `listed` on the timeline may spare a request."""
    files = publication(record)
    if record.actions.operation is Operation.ADOPT:
        with reading(paths.PROPERTIES):
            announced = decode_properties(storage.read(paths.PROPERTIES))
        return bool(announced.get("hoodie.table.metadata.partitions"))
    if not files and record.actions.operation is Operation.CLEAN:
        return LogStart.read(storage).clean >= record.version
    return (
        not files
        or files[-1].removeprefix(f"{paths.TIMELINE}/") in listed
        or storage.exists(files[-1])
    )


def publish(
    storage: Storage,
    record: CommitRecord,
    metadata: TableMetadata,
    overwrite: str = "",
    beside_last: Sequence[_Call] = (),
) -> None:
    """Write the record's files that are absent, and replace the damaged one named `overwrite`.

    The calls `beside_last` share the last step's round trip.
    """
    # hudilike 0.1 would not look for files that a power cut took.
    synced: Sync = "data" if may_be_lost(record) and metadata.format_version > 1 else "all"
    table = _Instant(storage, "", record.instant, record.completed, overwrite, synced)
    *earlier, last = _plan(table, record, metadata) or [[]]
    for step in (*earlier, [*last, *beside_last]):
        storage.gather(step)


def may_be_lost(record: CommitRecord) -> bool:
    """Return whether a local disk may leave the names of the record's files unsynced for a while.

    That is so for a commit that only adds and updates rows, since Hudi's readers then just miss
    those. A lost delete could leave them a key twice.
    """
    actions = record.actions
    deletes = actions.files["deletes"].to_numpy().any()
    return actions.operation is Operation.UPSERT and not (
        deletes or actions.superseded or actions.metadata
    )


def sync(storage: Storage) -> None:
    """Make all that was published outlive a power cut. Recovery looks no further back than this."""
    listing = (f"{paths.METADATA_TABLE}/{paths.TIMELINE}", metadata_table.FOLDER)
    for folder in (*listing, paths.TIMELINE):
        storage.make_folder(folder)


def partition_metadata(instant: str, partition: str) -> bytes:
    depth = partition.count("/") + 1 if partition else 0
    return encode_properties({"commitTime": instant, "partitionDepth": str(depth)})


@dataclass(frozen=True)
class _Instant:
    """Makes the puts of an instant's files, on the timeline of the table or its metadata table."""

    storage: Storage
    root: str
    time: str
    completed: str
    overwrite: str
    sync: Sync

    def requested(self, action: str, plan: bytes = b"") -> _Call:
        return self.put(paths.requested(self.time, action), plan)

    def inflight(self, action: str, plan: bytes = b"") -> _Call:
        return self.put(paths.inflight(self.time, action), plan)

    def complete(self, action: str, metadata: bytes) -> _Call:
        return self.put(paths.completed(self.time, self.completed, action), metadata)

    def put(self, path: str, data: bytes) -> _Call:
        path = paths.join(self.root, path)
        if path == self.overwrite:
            return partial(self.storage.replace, path, data)
        return partial(self.storage.create, path, data, sync=self.sync)


def _plan(table: _Instant, record: CommitRecord, metadata: TableMetadata) -> _Steps:
    """Return the steps. A plan goes first, since Hudi reads it once its instant is inflight."""
    storage, actions = table.storage, record.actions
    listing = replace(table, root=paths.METADATA_TABLE)
    match actions.operation:
        case Operation.CREATE:
            properties = table.put(paths.PROPERTIES, encode_properties(metadata.hudi_properties()))
            return [_start_listing(listing, metadata, {}), [properties]]
        case Operation.ADOPT:
            first = first_snapshot(record)
            sizes = FileHistory(TransactionLog(storage, first), first).sizes()
            announcement = encode_properties(metadata.hudi_properties())
            announce = partial(storage.replace, paths.PROPERTIES, announcement)
            return [_start_listing(listing, metadata, sizes), [announce]]
        case operation if operation in COMMITS:
            return _plan_commit(table, listing, actions, metadata)
        case Operation.PLAN_COMPACTION:
            plan = _encode_compaction_plan(actions.slices)
            return [[table.requested(COMPACTION, plan)], [table.inflight(COMPACTION)]]
        case Operation.COMPACT_METADATA:
            return _compact_listing(listing, actions.metadata_instants)
        case Operation.ROLLBACK:
            plan, result = _encode_rollback(record, storage.uri)
            return [
                [table.requested(ROLLBACK, plan)],
                [table.inflight(ROLLBACK), partial(_roll_back, storage, record)],
                [table.complete(ROLLBACK, result)],
            ]
        case Operation.CLEAN:
            return _plan_clean(table, listing, record)
    return []


def _announce_key(storage: Storage, metadata: TableMetadata) -> None:
    """Rewrite Hudi's properties if they name another key, as after a mirror has changed it."""
    wanted, name = metadata.hudi_properties(), "hoodie.table.recordkey.fields"
    with reading(paths.PROPERTIES):
        announced = decode_properties(storage.read(paths.PROPERTIES))
    if announced.get(name) != wanted.get(name):
        storage.replace(paths.PROPERTIES, encode_properties(wanted))


def _plan_commit(
    table: _Instant, listing: _Instant, actions: Actions, metadata: TableMetadata
) -> _Steps:
    files, action = data_files(actions.files), actions.timeline_action
    extra = {"schema": metadata.avro_json}
    if actions.checkpoints:
        extra["hudilike.checkpoints"] = json.dumps(actions.checkpoints)
    operation = _OPERATION_TYPES.get(actions.operation, actions.operation.upper())
    replaced = actions.replaced if action == REPLACE_COMMIT else None
    done = [
        table.complete(action, _encode_commit(operation, files, extra, actions.slices, replaced))
    ]

    cells = metadata_table.cells_adding({file.path: file.size for file in files})
    listed = _add_to_listing(listing, cells)
    if actions.operation is Operation.COMPACT:
        # The plan wrote this file too, but an empty file may not survive a power cut.
        return [[table.inflight(COMPACTION), *listed], done]
    if action == REPLACE_COMMIT:
        may_rekey = actions.metadata and not metadata.is_adopted
        announced = [partial(_announce_key, table.storage, metadata)] if may_rekey else []
        return [[table.requested(action), *announced], [table.inflight(action), *listed], done]
    return [[table.requested(action), table.inflight(action), *listed], done]


def _plan_clean(table: _Instant, listing: _Instant, record: CommitRecord) -> _Steps:
    """Plan to publish a clean. The cleaner deletes the data files afterwards, without the lock."""
    actions, retention = record.actions, record.actions.retention
    assert retention
    log_start = table.put(
        LogStart(record.version, retention.log_start, retention.archived).path, b"1"
    )
    if not (actions.cleaned or actions.timeline_action):
        return [[log_start]]
    plan, result = _encode_clean(record, table.storage.uri)
    listed = []
    if actions.cleaned:
        data = (path for path in actions.cleaned if not path.startswith(paths.PRIVATE))
        listed = _add_to_listing(listing, metadata_table.cells_removing(data))
    elif actions.end_files:
        listed = _add_to_listing(listing, metadata_table.cells_adding(actions.end_files))
    return [
        [log_start, table.requested(CLEAN, plan)],
        [table.inflight(CLEAN, plan), *listed],
        [table.complete(CLEAN, result)],
    ]


def _start_listing(
    listing: _Instant, metadata: TableMetadata, sizes: Mapping[str, int]
) -> list[_Call]:
    first, partition = replace(listing, time=instants.ZERO), metadata_table.PARTITION
    base, put = _listing_file(first, metadata_table.cells_adding(sizes), is_log=False)
    folder_file = paths.join(partition, paths.PARTITION_METADATA)
    return [
        first.put(paths.PROPERTIES, encode_properties(metadata_table.properties(metadata))),
        first.put(folder_file, partition_metadata(instants.ZERO, partition)),
        first.requested(DELTA_COMMIT),
        first.inflight(DELTA_COMMIT),
        put,
        first.complete(DELTA_COMMIT, _encode_listing_commit("BULK_INSERT", base)),
        partial(listing.storage.make_folder, paths.TIMELINE),
    ]


def _add_to_listing(instant: _Instant, cells: Mapping[str, bytes]) -> list[_Call]:
    """These need no order, since no reader uses the listed files before their own commit."""
    log, put = _listing_file(instant, cells, is_log=True)
    done = instant.complete(DELTA_COMMIT, _encode_listing_commit("UPSERT_PREPPED", log))
    return [instant.requested(DELTA_COMMIT), instant.inflight(DELTA_COMMIT), put, done]


def _compact_listing(instant: _Instant, merged_instants: Sequence[str]) -> _Steps:
    old_base, new_base = map(metadata_table.base_name, (merged_instants[0], instant.time))
    logs = [metadata_table.log_name(time) for time in merged_instants[1:]]
    try:
        cells = metadata_table.merge_cells(instant.storage, [old_base, *logs])
    except CorruptTableError:
        # If the result exists, read that, since its inputs may have been archived.
        if not instant.storage.exists(f"{metadata_table.FOLDER}/{new_base}"):
            raise
        cells = metadata_table.merge_cells(instant.storage, [new_base])
    merged = PlannedSlice(0, *_LISTING_GROUP, old_base, logs, 0, 0, 0)
    base, put = _listing_file(instant, cells, is_log=False)
    done = instant.complete(COMMIT, _encode_listing_commit("COMPACT", base, [merged]))
    plan = instant.requested(COMPACTION, _encode_compaction_plan([merged]))
    return [[plan, put], [instant.inflight(COMPACTION), done]]


def _listing_file(
    instant: _Instant, cells: Mapping[str, bytes], *, is_log: bool
) -> tuple[DataFile, _Call]:
    time = instant.time
    name = metadata_table.log_name(time) if is_log else metadata_table.base_name(time)
    data = metadata_table.encode_log(time, cells) if is_log else metadata_table.encode_base(cells)
    file = DataFile(*_LISTING_GROUP, name, time, is_log, len(data), len(cells))
    return file, instant.put(file.path, data)


def _roll_back(storage: Storage, record: CommitRecord) -> None:
    target = record.actions.rollback
    assert target
    # An owner that was only paused may have written more since the rollback was planned.
    files = sorted({*target.paths, *find_files(storage, target.instant)})
    remove_work(storage, target.instant, target.action, files)


def remove_work(storage: Storage, instant: str, action: str | None, files: Sequence[str]) -> None:
    """Remove every trace of an instant that can no longer commit."""
    pending = [paths.inflight(instant, action), paths.requested(instant, action)] if action else []
    storage.delete_many(files)
    for path in pending:
        storage.delete(path)
    storage.delete_folder(paths.markers(instant))  # hudilike 0.1 wrote these.
    # The heartbeat goes last, since it is what leads recovery to the rest.
    storage.delete(paths.heartbeat(instant))


def _encode_listing_commit(
    operation: str, file: DataFile, merged: Sequence[PlannedSlice] = ()
) -> bytes:
    extra = {"schema": hudi_records.METADATA_RECORD_JSON_WITHOUT_META}
    return _encode_commit(operation, [file], extra, merged)


def _encode_commit(
    operation: str,
    files: Sequence[DataFile],
    extra: Mapping[str, str],
    merged: Sequence[PlannedSlice],
    replaced: Sequence[PlannedSlice] | None = None,
) -> bytes:
    inputs = {(slice_.partition, slice_.file_id): slice_ for slice_ in merged}
    stats: dict[str, list[Json]] = {}
    for file in files:
        stat = _write_stat(file, inputs.get((file.partition, file.file_id)))
        stats.setdefault(file.partition, []).append(stat)
    record: Json = {
        # Naming the union's branch spares fastavro a validation of every entry.
        "partitionToWriteStats": ("map", stats),
        "compacted": operation == "COMPACT",
        "extraMetadata": extra,
        "operationType": operation,
    }
    if replaced is None:
        return hudi_records.COMMIT_METADATA.to_file(record)
    ids: dict[str, list[str]] = {}
    for slice_ in replaced:
        ids.setdefault(slice_.partition, []).append(slice_.file_id)
    return hudi_records.REPLACE_METADATA.to_file({**record, "partitionToReplaceFileIds": ids})


def _write_stat(file: DataFile, merged: PlannedSlice | None) -> Json:
    stat: dict[str, Json] = {
        "fileId": file.file_id,
        "partitionPath": file.partition,
        "path": file.path,
        "prevCommit": "null",
        "numWrites": file.rows,
        "numInserts": file.inserts,
        "numUpdateWrites": file.updates,
        "numDeletes": file.deletes,
        "totalWriteBytes": file.size,
        "fileSizeInBytes": file.size,
        "totalLogRecords": merged.log_records if merged else 0,
        "totalUpdatedRecordsCompacted": merged.log_records if merged else 0,
        "totalLogBlocks": len(merged.logs) if merged else 0,
        "totalLogFilesCompacted": len(merged.logs) if merged else 0,
        "totalLogSizeCompacted": merged.log_bytes if merged else 0,
        "totalLogReadTimeMs": 0,
        "totalWriteErrors": 0,
        "totalCorruptLogBlock": 0,
        "totalRollbackBlocks": 0,
        "numUpdates": 0,
    }
    if merged and merged.base:
        stat |= {"prevCommit": _parse_name(merged.base).instant, "prevBaseFile": merged.base}
    if file.is_log:
        stat |= {"prevCommit": file.instant, "baseFile": "", "logFiles": [file.name]}
        stat |= {"logVersion": _parse_name(file.name).version, "logOffset": 0}
    return stat


def _encode_compaction_plan(slices: Sequence[PlannedSlice]) -> bytes:
    operations = []
    for slice_ in slices:
        read_mb = (slice_.base_bytes + slice_.log_bytes) // _MEGABYTE
        write_mb = slice_.base_bytes // _MEGABYTE
        operations.append(
            {
                "baseInstantTime": _parse_name(slice_.names[0]).instant,
                "deltaFilePaths": slice_.logs,
                "dataFilePath": slice_.base or None,
                "fileId": slice_.file_id,
                "partitionPath": slice_.partition,
                "metrics": {
                    "TOTAL_LOG_FILES": len(slice_.logs),
                    "TOTAL_LOG_FILES_SIZE": slice_.log_bytes,
                    "TOTAL_IO_READ_MB": read_mb,
                    "TOTAL_IO_WRITE_MB": write_mb,
                    "TOTAL_IO_MB": read_mb + write_mb,
                },
            }
        )
    plan = {"operations": operations, "extraMetadata": {}, "missingSchedulePartitions": []}
    return hudi_records.COMPACTION_PLAN.to_file({**plan, "version": 2})


def _encode_rollback(record: CommitRecord, uri: str) -> tuple[bytes, bytes]:
    """Encode a rollback's plan and result."""
    target = record.actions.rollback
    assert target
    info = {"commitTime": target.instant, "action": target.action}
    files = {
        partition: [f"{uri}/{paths.join(partition, name)}" for name in names]
        for partition, names in _by_partition(target.paths).items()
    }
    requests = [{"partitionPath": p, "filesToBeDeleted": whole} for p, whole in files.items()]
    plan = {"instantToRollback": info, "RollbackRequests": requests}
    result = {
        "startRollbackTime": record.instant,
        "commitsRollback": [target.instant],
        "instantsRollback": [info],
        **_removals(record, files),
    }
    return hudi_records.ROLLBACK_PLAN.to_file(plan), hudi_records.ROLLBACK_METADATA.to_file(result)


def _encode_clean(record: CommitRecord, uri: str) -> tuple[bytes, bytes]:
    """Encode a clean's plan and result."""
    files = _by_partition(record.actions.cleaned)
    whole = {
        partition: [
            {"filePath": f"{uri}/{paths.join(partition, name)}", "isBootstrapBaseFile": False}
            for name in names
        ]
        for partition, names in files.items()
    }
    plan = {"policy": _CLEAN_POLICY, "version": 2, "filePathsToBeDeletedPerPartition": whole}
    earliest = record.actions.earliest or ""
    result = {"startCleanTime": record.instant, "earliestCommitToRetain": earliest, "version": 2}
    result |= (removals := _removals(record, files))
    for partition in removals["partitionMetadata"].values():
        partition["deletePathPatterns"] = partition["successDeleteFiles"]
        partition.update(policy=_CLEAN_POLICY, isPartitionDeleted=False)
    return hudi_records.CLEANER_PLAN.to_file(plan), hudi_records.CLEAN_METADATA.to_file(result)


def _removals(record: CommitRecord, files: Mapping[str, list[str]]) -> Json:
    return {
        "timeTakenInMillis": instants.to_ms(record.completed) - instants.to_ms(record.instant),
        "totalFilesDeleted": sum(map(len, files.values())),
        "partitionMetadata": {
            partition: {
                "partitionPath": partition,
                "successDeleteFiles": names,
                "failedDeleteFiles": [],
            }
            for partition, names in files.items()
        },
    }


def _by_partition(files: Sequence[str]) -> dict[str, list[str]]:
    listing = metadata_table.listing_of(dict.fromkeys(files, 0))
    return {p: list(names) for p, names in listing.items() if not p.startswith(paths.PRIVATE)}


def _parse_name(name: str) -> paths.FileName:
    parsed = paths.parse_file(name)
    assert parsed
    return parsed
