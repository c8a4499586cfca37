"""Write handles turn tagged records into the files of their file groups.

The append handle writes a log for each group. Each call to Arrow or NumPy has a fixed cost, so it
encodes many logs together. The merge handle writes a base file instead: for a new group, on a
copy-on-write table, or where a group must be rewritten.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, islice, pairwise
from operator import call

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from hudilike.arrays import Flags, Ints, stable_order, to_mask, value_ranges
from hudilike.format import paths, row_ids
from hudilike.format.avro.encode import BATCH_ROWS
from hudilike.format.log import AvroRecords, avro_blocks, delete_blocks, encode_block, parquet_block
from hudilike.format.meta_columns import COMMIT_TIME, FILE_NAME, PARTITION_PATH, RECORD_KEY, SEQNO
from hudilike.format.row_ids import RowIds
from hudilike.memory import share
from hudilike.read.merge import Rows
from hudilike.read.spool import Spool, SpooledRows
from hudilike.row_sizes import row_sizes
from hudilike.runtime import Runtime
from hudilike.schema import TableMetadata, constant, leaf_types
from hudilike.txlog.data_files import DataFile, FileSlice, file_table
from hudilike.txlog.zone_maps import zone_maps
from hudilike.write.files import FileWriter, TargetGroup
from hudilike.write.spool import SpooledBatch
from hudilike.write.staging import Fetch, StagedBatch, pack, unpack

# A task returns the base file that it writes, the file table of some logs, or nothing.
Task = Callable[[], DataFile | pa.Table | None]

# A bundle has about this many rows and deletes: enough to be worth a thread and the fixed cost of
# encoding, and few enough to stay in the processor's cache.
_BUNDLE_EVENTS = 1 << 14

_ROW_ID = "row id"  # No stored column has a space in its name.
_BLOCK_ROWS = 1 << 16


@dataclass
class FileGroup:
    """A file group as one transaction changes it. `number` stands for it in the record index."""

    number: int
    partition: str
    file_id: str
    # This number keeps `_hoodie_commit_seqno` distinct among the transaction's groups.
    task: int
    rows: int = 0
    next_row_id: int = 0
    size_bytes: int = 0
    is_new: bool = False
    # Whether the group has had to turn new keys away.
    is_full: bool = False
    # Whether the merge handle collects the group's changes for a base file.
    gets_base: bool = False
    pending_rows: list[SpooledRows] = field(default_factory=list)
    deleted_ids: list[Ints] = field(default_factory=list)

    @property
    def is_filling(self) -> bool:
        return self.is_new and self.gets_base

    @property
    def has_changes(self) -> bool:
        return bool(self.pending_rows or self.deleted_ids)

    @property
    def target(self) -> TargetGroup:
        return TargetGroup(self.partition, self.file_id, self.task, self.next_row_id)

    def add_rows(self, count: int) -> Ints:
        ids = np.arange(self.next_row_id, self.next_row_id + count)
        self.rows, self.next_row_id = self.rows + count, self.next_row_id + count
        return ids


_Groups = Mapping[int, FileGroup]


@dataclass(frozen=True)
class TaggedRecords:
    """The records that a chunk changes, each tagged with its old and its new location."""

    rows: Ints
    keys: pa.Array
    ordering: pa.Array
    old_groups: Ints
    old_ids: Ints
    groups: Ints
    ids: Ints
    # Whether a record still has to be written to its group, or deleted from its old one.
    is_due: Flags
    leaves: Flags
    sizes: Ints

    def assign(self, keys: Ints, group: FileGroup) -> None:
        self.groups[keys], self.ids[keys] = group.number, group.add_rows(len(keys))
        group.size_bytes += int(self.sizes[keys].sum())


@dataclass(frozen=True)
class _Deletes:
    keys: pa.Array
    ordering: pa.Array | None
    ids: RowIds  # These ascend within each log.


@dataclass(frozen=True)
class _PlannedLog:
    """The log that will hold one chunk's changes to one file group."""

    target: TargetGroup
    instant: str
    name: str
    rows: int
    inserts: int
    deletes: int

    @property
    def path(self) -> str:
        return paths.join(self.target.partition, self.name)


_Logs = Sequence[_PlannedLog]


@dataclass(frozen=True)
class _EncodedLogs:
    contents: dict[str, bytes]  # By path.
    # This makes the logs' file table, which can be done while they are written.
    describe: Callable[[], pa.Table]


@dataclass(frozen=True)
class _Records:
    """Consecutive upserts of some logs, both as rows and as the records of their data blocks."""

    rows: pa.Table
    # This is a table if the blocks are Parquet, which cannot be encoded in parts.
    encoded: AvroRecords | pa.Table


def _record_tasks(
    metadata: TableMetadata, logs: _Logs, take: Callable[[slice], pa.Table], ids: RowIds
) -> list[Callable[[], _Records]]:
    """Return tasks that encode the logs' upserts in batches, so that one log can use all cores."""
    codes = np.arange(len(logs), dtype=np.int32).repeat([log.rows for log in logs])

    def encode(span: slice) -> _Records:
        records = _with_meta(metadata, logs, rows := take(span), ids[span], codes[span])
        is_avro = len(rows) and not _needs_parquet(metadata)
        return _Records(rows, AvroRecords.encode(records) if is_avro else records)

    count = max(round(len(ids) / BATCH_ROWS), 1)
    cuts = (len(ids) * number // count for number in range(count + 1))
    return [partial(encode, slice(*span)) for span in pairwise(cuts)]


def _encode_logs(
    metadata: TableMetadata, logs: _Logs, records: Sequence[_Records], deletes: _Deletes
) -> _EncodedLogs:
    """Encode several logs at once. `records` and `deletes` have those of each log in turn."""
    instant, rows = logs[0].instant, pa.concat_tables(batch.rows for batch in records)
    blocks = _data_blocks(metadata, instant, records, [log.rows for log in logs])
    if len(deletes.ids):
        places = [log.target.partition for log in logs], [log.deletes for log in logs]
        schema_json = metadata.avro_json_with_meta
        endings = delete_blocks(instant, schema_json, deletes.keys, *places, deletes.ordering)
        blocks = map(bytes.__add__, blocks, endings)
    contents = {log.path: data for log, data in zip(logs, blocks, strict=True)}
    return _EncodedLogs(contents, partial(_describe, metadata, logs, rows, deletes.ids, contents))


def _describe(
    metadata: TableMetadata,
    logs: _Logs,
    rows: pa.Table,
    deleted_ids: RowIds,
    contents: Mapping[str, bytes],
) -> pa.Table:
    sizes, before = [log.rows for log in logs], np.append(0, row_sizes(rows).cumsum())
    data_sizes = np.diff(before[list(accumulate(sizes, initial=0))]).tolist()
    files, deleted = [], 0
    for log, data, data_bytes in zip(logs, contents.values(), data_sizes, strict=True):
        file = DataFile(
            *(log.target.partition, log.target.file_id, log.name, log.instant),
            is_log=True,
            size=len(data),
            rows=log.rows,
            inserts=log.inserts,
            updates=log.rows - log.inserts,
            deletes=log.deletes,
            next_row_id=log.target.next_row_id,
            deleted_row_ids=row_ids.encode(deleted_ids[deleted : deleted + log.deletes]),
            checksum=zlib.crc32(data),
            data_bytes=data_bytes,
        )
        files.append(file)
        deleted += log.deletes
    return file_table(files, zone_maps(rows, sizes, metadata))


def _with_meta(
    metadata: TableMetadata, logs: _Logs, rows: pa.Table, ids: RowIds, codes: NDArray[np.int32]
) -> pa.Table:
    """Add Hudi's columns to rows. The ascending `codes` say which of the logs each row is for."""
    instant, targets = logs[0].instant, [log.target for log in logs]
    sizes = np.bincount(codes, minlength=len(logs)).tolist()

    def each(texts: list[str]) -> pa.DictionaryArray:
        return pa.DictionaryArray.from_arrays(codes, pa.array(texts, pa.string()), safe=False)

    return pa.table(
        {
            COMMIT_TIME: constant(instant, len(rows)),
            SEQNO: row_ids.to_seqnos(instant, [target.task for target in targets], sizes, ids),
            RECORD_KEY: rows[RECORD_KEY],
            PARTITION_PATH: each([target.partition for target in targets]),
            FILE_NAME: each([target.file_id for target in targets]),
            **{name: rows[name] for name in metadata.physical.stored.names},
            **metadata.physical.constants(len(rows)),
        }
    )


def _needs_parquet(metadata: TableMetadata) -> bool:
    """The `hudi` package fails on a timestamp inside a nested value of an Avro block.

    Other logs stay Avro, although Parquet is quicker: Hudi's Trino connector reads only Avro.
    """
    nested = filter(types.is_nested, metadata.physical.stored.types)
    return any(types.is_timestamp(leaf) for type_ in nested for leaf in leaf_types(type_))


def _data_blocks(
    metadata: TableMetadata, instant: str, records: Sequence[_Records], sizes: Sequence[int]
) -> Iterator[bytes]:
    schema_json, batches = metadata.avro_json_with_meta, [batch.encoded for batch in records]
    if isinstance(batches[0], AvroRecords):
        return avro_blocks(instant, schema_json, batches, sizes)
    plain = pa.concat_tables(batches).cast(metadata.physical.with_meta)
    return (
        encode_block(parquet_block(instant, schema_json, plain[start:end])) if end > start else b""
        for start, end in pairwise(accumulate(sizes, initial=0))
    )


@dataclass(frozen=True)
class _Bundle:
    """Logs that are encoded together, with the positions of their upserts and deletes."""

    logs: _Logs
    written: Ints
    left: Ints


class AppendHandle:
    """Writes a log for each file group that a chunk changes."""

    def __init__(
        self, batch: SpooledBatch, writer: FileWriter, runtime: Runtime, groups: _Groups
    ) -> None:
        self._batch = batch
        self._writer = writer
        self._runtime = runtime
        self._groups = groups

    def append(self, chunk: pa.Table, tagged: TaggedRecords, version: int) -> Iterator[Task]:
        if not (tagged.is_due.any() or tagged.leaves.any()):
            return
        writer, metadata = self._writer, self._writer.metadata
        # Each bundle takes rows from all over the chunk, which is quicker from one piece.
        chunk = chunk.combine_chunks()
        planned = self._plan(tagged, version)

        def deletes_of(bundle: _Bundle) -> _Deletes:
            gone = bundle.left
            ordering = tagged.ordering.take(gone) if metadata.orders_deletes else None
            return _Deletes(tagged.keys.take(gone), ordering, tagged.old_ids[gone])

        def tasks_of(bundle: _Bundle) -> list[Callable[[], _Records]]:
            rows, ids = tagged.rows[bundle.written], tagged.ids[bundle.written]
            return _record_tasks(metadata, bundle.logs, lambda span: chunk.take(rows[span]), ids)

        if isinstance(self._batch, StagedBatch):
            for bundle in _split(planned, 0):
                fetch = self._batch.fetcher(chunk.take(tagged.rows[bundle.written]))
                parts = bundle.logs, fetch, pack(tagged.ids[bundle.written]), deletes_of(bundle)
                yield partial(_write_staged, writer, *parts)
            return

        # The largest logs go first, so that the others are encoded while those are written.
        bundles = sorted(_split(planned, _BUNDLE_EVENTS), key=lambda bundle: -len(bundle.written))
        tasks = list(map(tasks_of, bundles))
        with closing(self._runtime.run([*chain(*tasks)])) as results:
            for bundle, own in zip(bundles, tasks, strict=True):
                records = [*islice(results, len(own))]
                encoded = _encode_logs(metadata, bundle.logs, records, deletes_of(bundle))
                if not writer.storage.folder:
                    yield partial(_put_all, writer, encoded)
                    continue
                # A task for each log overlaps the disk's syncs.
                yield from (partial(writer.put, *file) for file in encoded.contents.items())
                yield encoded.describe

    def _plan(self, tagged: TaggedRecords, version: int) -> _Bundle:
        written = _sort_by_group(tagged.is_due, tagged.groups, tagged.ids)
        left = _sort_by_group(tagged.leaves, tagged.old_groups, tagged.old_ids)
        writes = value_ranges(tagged.groups[written])
        removals = value_ranges(tagged.old_groups[left])
        inserts = np.cumsum(np.append(0, (tagged.old_groups != tagged.groups)[written]))
        logs, instant = [], self._writer.instant
        for number in sorted({*writes, *removals}):
            rows, gone = writes.get(number, slice(0, 0)), removals.get(number, slice(0, 0))
            inserted = int(inserts[rows.stop] - inserts[rows.start])
            counts = rows.stop - rows.start, inserted, gone.stop - gone.start
            name = paths.log_file(self._groups[number].file_id, instant, version)
            logs.append(_PlannedLog(self._groups[number].target, instant, name, *counts))
        return _Bundle(logs, written, left)


def _sort_by_group(chosen: Flags, groups: Ints, ids: Ints) -> Ints:
    """Order the chosen records by group and row id, through one sort key, which is quickest."""
    if not len(keys := np.flatnonzero(chosen)):
        return keys
    coded = pa.array(groups[keys]).dictionary_encode()
    ranks = coded.dictionary.to_numpy().argsort().argsort() * (row_ids.LIMIT + 1)
    return keys[np.argsort(ranks.take(coded.indices.to_numpy()) + ids[keys])]


def _split(planned: _Bundle, events: int) -> Iterator[_Bundle]:
    """Split planned logs into bundles of about so many events, and at least one log."""
    logs, first = planned.logs, 0
    rows = list(accumulate((log.rows for log in logs), initial=0))
    deletes = list(accumulate((log.deletes for log in logs), initial=0))
    for end in range(1, len(logs) + 1):
        written = planned.written[rows[first] : rows[end]]
        left = planned.left[deletes[first] : deletes[end]]
        size = len(written) + len(left)
        if end == len(logs) or size + (logs[end].rows + logs[end].deletes) // 2 >= events:
            yield _Bundle(logs[first:end], written, left)
            first = end


def _write_staged(
    writer: FileWriter, logs: _Logs, fetch: Fetch, ids: bytes, deletes: _Deletes
) -> pa.Table:
    tasks = _record_tasks(writer.metadata, logs, fetch().__getitem__, unpack(ids))
    return _put_all(writer, _encode_logs(writer.metadata, logs, [*map(call, tasks)], deletes))


def _put_all(writer: FileWriter, encoded: _EncodedLogs) -> pa.Table:
    writer.storage.gather([partial(writer.put, *file) for file in encoded.contents.items()])
    return encoded.describe()


class MergeHandle:
    """Collects the changes of file groups that get a new base file instead of a log."""

    def __init__(
        self, batch: SpooledBatch, writer: FileWriter, runtime: Runtime, groups: _Groups
    ) -> None:
        self._batch = batch
        self._writer = writer
        self._groups = groups
        self._spool = Spool(runtime, share("pending", runtime.sizes.spool_bytes))

    @property
    def groups(self) -> list[FileGroup]:
        return [group for group in self._groups.values() if group.gets_base]

    def close(self) -> None:
        self._spool.close()

    def collect(
        self, chunk: pa.Table, tagged: TaggedRecords, is_complete: Callable[[FileGroup], bool]
    ) -> Iterator[Task]:
        """Take its groups' changes out of `tagged`, and yield a task for each complete group."""
        if not (groups := self.groups):
            return
        numbers = pa.array([group.number for group in groups], pa.int64())
        left, places = _find_in_groups(numbers, tagged.old_groups, tagged.leaves)
        left = left[order := stable_order(places)]
        for place, span in value_ranges(places[order]).items():
            groups[place].deleted_ids.append(tagged.old_ids[left[span]])
        written, places = _find_in_groups(numbers, tagged.groups, tagged.is_due)
        tagged.is_due[written], tagged.leaves[left] = False, False

        rows, ids = tagged.rows[written], tagged.ids[written]
        for place, pieces in _split_by_group(chunk, rows, ids, places).items():
            if is_complete(group := groups[place]):
                yield self.base_task(group, None, pieces)
            elif len(chunk) == self._batch.rows:
                group.pending_rows += pieces  # The only chunk stays in memory anyway.
            else:
                # Copy the rows, since slices would keep their whole chunk in memory.
                copy = pa.concat_batches(pa.concat_tables(pieces).to_batches())
                group.pending_rows.append(self._spool.put(pa.table(copy), copy.nbytes))

    def base_task(
        self, group: FileGroup, old: FileSlice | None, latest: Sequence[pa.Table] = ()
    ) -> Task:
        write = partial(
            self._writer.write_merged_base, group.target, old, deleted=group.deleted_ids
        )
        task: Task = write
        if pieces := [*self._spool.get(group.pending_rows), *latest]:
            if isinstance(self._batch, StagedBatch):
                rows = pa.concat_tables(pieces)
                ids = pack(rows[_ROW_ID].to_numpy())
                task = partial(_staged_base, write, self._batch.fetcher(rows), ids)
            else:
                task = partial(write, [Rows(rows, rows[_ROW_ID].to_numpy()) for rows in pieces])
        group.gets_base, group.pending_rows, group.deleted_ids = False, [], []
        return task


def _staged_base(write: Callable[[list[Rows]], DataFile], fetch: Fetch, ids: bytes) -> DataFile:
    return write([Rows(fetch(), unpack(ids))])


def _find_in_groups(known: pa.Array, groups: Ints, chosen: Flags) -> tuple[Ints, Ints]:
    """Return the chosen records that are in a `known` group, and that group's place in `known`."""
    keys = np.flatnonzero(chosen)
    places = pc.index_in(pa.array(groups[keys]), known)
    if places.null_count:
        keys, places = keys[to_mask(places.is_valid())], places.drop_null()
    return keys, places.to_numpy()


def _split_by_group(
    chunk: pa.Table, rows: Ints, ids: Ints, places: Ints
) -> dict[int, list[pa.Table]]:
    """Split ascending rows and their ids by group, a block at a time so as to stay in cache."""
    pieces: dict[int, list[pa.Table]] = {}
    for start in range(0, len(rows), _BLOCK_ROWS):
        order = start + stable_order(places[start : start + _BLOCK_ROWS])
        wanted = rows[order]
        # Arrow joins a table's pieces before a `take`, so cut out only the needed rows first.
        block = chunk[rows[start] : wanted.max() + 1]
        if (np.diff(wanted) != 1).any():
            block = block.take(wanted - rows[start])
        block = block.append_column(_ROW_ID, pa.array(ids[order]))
        for place, span in value_ranges(places[order]).items():
            pieces.setdefault(place, []).append(block[span])
    return pieces
