"""This module merges the base file of a file slice with its logs.

Our own logs merge by row id. Their writer has already compared ordering values, so the last entry
for an id wins. Logs that another program wrote merge by key, in `merge_by_key`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudilike.arrays import Flags, highest_before, last_in_run, ranks, take_or_null, to_mask
from hudilike.errors import CorruptTableError, UnsupportedError
from hudilike.format import row_ids
from hudilike.format.log import (
    Block,
    BlockType,
    decode_blocks,
    may_hold,
    read_deletes,
    read_records,
)
from hudilike.format.meta_columns import DELETED, RECORD_KEY, SEQNO
from hudilike.format.row_ids import RowIds
from hudilike.memory import release_if_tight
from hudilike.read.base_files import BaseFile, check, footer_range, null_table, project
from hudilike.read.prefetch import ByteRange, Plan, Read, fetch
from hudilike.row_sizes import cut, row_sizes
from hudilike.runtime import Sizes
from hudilike.schema import TableMetadata
from hudilike.storage import Storage, reading
from hudilike.storage.base import PARALLEL_REQUESTS
from hudilike.txlog.data_files import DataFile, FileSlice

T = TypeVar("T")

DATA_BLOCKS = (BlockType.AVRO_DATA, BlockType.PARQUET_DATA)
# With more keys than this, decoding a block is quicker than searching its bytes for each key.
_SEARCHED_KEYS = 4
# A wide gap between pages, as a multiple of `Sizes.request_bytes`.
_WIDE_GAP_REQUESTS = 8
NO_IDS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Rows:
    """Rows of one file group with their row ids. Merged rows are sorted by id."""

    table: pa.Table
    ids: RowIds

    @classmethod
    def concat(cls, parts: Sequence["Rows"], schema: pa.Schema) -> "Rows":
        ids = np.concatenate([NO_IDS, *(part.ids for part in parts)])
        if not (parts and schema.names):
            return cls(null_table(schema, len(ids)), ids)
        return cls(pa.concat_tables(part.table for part in parts), ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, stretch: slice) -> "Rows":
        return Rows(self.table[stretch], self.ids[stretch])

    @property
    def ascends(self) -> bool:
        return bool((self.ids[1:] > self.ids[:-1]).all())

    def take(self, places: RowIds) -> "Rows":
        # A table with no columns forgets its length.
        schema = self.table.schema
        table = self.table.take(places) if schema.names else null_table(schema, len(places))
        return Rows(table, self.ids[places])

    def only(self, ids: RowIds | None) -> "Rows":
        return self if ids is None else self.take(np.flatnonzero(np.isin(self.ids, ids)))

    def between(self, low: int, high: int) -> "Rows":
        """Return the rows in a half-open range of ids, which must ascend."""
        return self[slice(*self.ids.searchsorted([low, high]).tolist())]


class LogReplay:
    """Follows a slice's records from the newest back, so that the first one for an id wins."""

    def __init__(self, deleted: Sequence[RowIds]) -> None:
        # `np.unique` would build a hash table, which takes several times the time and the memory.
        ids = np.sort(np.concatenate(deleted)) if deleted else NO_IDS
        # The ascending ids that were written or deleted, and so hide older rows. An id is never
        # used again, so its delete is its last entry.
        self.superseded = ids[np.diff(ids, append=-1) != 0] if deleted else ids

    def winners(self, written: RowIds) -> RowIds:
        """Take the next older ids, in written order. Return the winners' positions, by id."""
        entries = np.concatenate([written, self.superseded])
        order = np.argsort(entries, kind="stable")
        last = order[np.diff(entries[order], append=-1) != 0]
        self.superseded = entries[last]
        return np.asarray(last[last < len(written)])

    def live(self, records: Rows) -> Rows:
        """Take the next older records. Return the winners, by id."""
        winners = self.winners(records.ids)
        is_unchanged = len(winners) == len(records) and records.ascends
        return records if is_unchanged else records.take(winners)

    def shown(self, stored: Rows) -> Rows:
        """Return the rows of the base file that no log hides."""
        if not len(self.superseded):
            return stored
        return stored.take(np.flatnonzero(~np.isin(stored.ids, self.superseded)))


@dataclass(frozen=True)
class Delta:
    """The net effect of some logs."""

    # Each run is sorted by id, and no id is in two of them.
    runs: Sequence[Rows]
    superseded: RowIds


def read_blocks(storage: Storage, log: DataFile) -> list[Block]:
    with reading(log.path):
        data = storage.read(log.path)
        check(data, log)
        return decode_blocks(data)


def log_ranges(logs: Iterable[DataFile]) -> list[ByteRange]:
    return [ByteRange.to_end(log.path, 0, log.size) for log in logs]


def bundle_logs(logs: Sequence[DataFile], sizes: Sizes) -> list[list[DataFile]]:
    """Split logs into bundles that are decoded together, and return the newest bundle first."""
    found: list[list[DataFile]] = []
    room = 0
    for log in logs:
        size = max(log.size, log.data_bytes)
        if not found or size > room:
            found.append([])
            room = sizes.log_bundle_bytes
        found[-1].append(log)
        room -= size
    return found[::-1]


def read_logs(
    storage: Storage, logs: Sequence[DataFile], schema: pa.Schema, keys: pa.Array | None = None
) -> Rows:
    """Read the logs' records in written order. Blocks that hold none of `keys` may be skipped."""
    release_if_tight(sum(log.size for log in logs))
    storage = fetch(storage, partial(log_ranges, logs))
    blocks = [block for log in logs for block in read_blocks(storage, log)]
    blocks = [block for block in blocks if block.type in DATA_BLOCKS]
    if keys is not None and len(keys) <= _SEARCHED_KEYS:
        blocks = [block for block in blocks if may_hold(block, keys.to_pylist())]
    if not blocks:
        return Rows(null_table(schema), NO_IDS)
    with reading(" or ".join(log.path for log in logs)):
        tables = read_records(blocks, {*schema.names, SEQNO})
    ids = row_ids.from_seqnos(pa.concat_tables([t.select([SEQNO]) for t in tables])[SEQNO])
    if not schema.names:
        return Rows(null_table(schema, len(ids)), ids)
    return Rows(pa.concat_tables(project(table, schema) for table in tables), ids)


def deleted_ids(logs: Sequence[DataFile]) -> list[RowIds]:
    return [row_ids.decode(log.deleted_row_ids) for log in logs if log.deletes]


def net_effect(newest_first: Iterable[Rows], deleted: Sequence[RowIds]) -> Delta:
    """Reduce records and deleted ids to the last entry for each id, dropping the others early."""
    replay = LogReplay(deleted)
    runs = list(filter(len, map(replay.live, newest_first)))
    return Delta(runs, replay.superseded)


def apply_delta(parts: Iterable[Rows], delta: Delta, part_bytes: int) -> Iterator[Rows]:
    """Apply a delta to rows that come in ascending parts. About so many bytes are added to each."""
    cuts, low = _cut_ids(delta.runs, part_bytes), 0
    for part in chain(filter(None, parts), [None]):
        high = int(part.ids[-1]) + 1 if part else row_ids.LIMIT + 1
        for span in pairwise([low, *(id_ for id_ in cuts if low < id_ < high), high]):
            stored = [part.between(*span)] if part else []
            hidden = delta.superseded[slice(*delta.superseded.searchsorted(span))]
            if len(hidden):
                yield from _merge(stored, [run.between(*span) for run in delta.runs], hidden)
            else:
                yield from stored
        low = high


def _cut_ids(runs: Sequence[Rows], part_bytes: int) -> list[int]:
    """Return the ids at which to cut runs, so that the rows in between are within this size."""
    if sum(run.table.get_total_buffer_size() for run in runs) <= part_bytes:
        return []
    ids = np.concatenate([run.ids for run in runs])
    order = np.argsort(ids, kind="stable")
    sizes = np.concatenate([row_sizes(run.table) for run in runs])
    parts = cut([(ids[order], sizes[order])], len(ids), part_bytes)
    return [int(piece[0]) for part in parts for piece in part]


def _merge(stored: list[Rows], written: list[Rows], hidden: RowIds) -> Iterator[Rows]:
    if not (sources := [*filter(len, stored + written)]):
        return
    rows, old = Rows.concat(sources, sources[0].table.schema), sum(map(len, stored))
    kept = np.flatnonzero(~np.isin(rows.ids[:old], hidden))
    places = np.concatenate([kept, np.arange(old, len(rows))])
    if len(sources) == 1 and len(places) == len(rows):
        yield rows
    else:
        yield rows.take(places[np.argsort(rows.ids[places], kind="stable")])


@dataclass(frozen=True)
class _Entries:
    """The records or deletes of one log block that another program wrote."""

    rows: pa.Table
    deletes: Flags
    unconditional: Flags
    # The columns that a partial update leaves out, which keep their earlier values.
    absent: frozenset[str] = frozenset()


def _with_merge_columns(wanted: pa.Schema, metadata: TableMetadata) -> pa.Schema:
    ordering = metadata.stored_ordering
    needed = [*wanted.names, RECORD_KEY, *([] if ordering is None else [ordering.name])]
    return pa.schema(map(metadata.physical.with_meta.field, dict.fromkeys(needed)))


def merge_by_key(
    storage: Storage, slice_: FileSlice, metadata: TableMetadata, wanted: pa.Schema
) -> pa.Table:
    """Merge a slice by key and ordering value, as Hudi does. External logs have no row ids."""
    field = metadata.stored_ordering
    ordering = None if field is None else field.name
    schema = _with_merge_columns(wanted, metadata)
    base = BaseFile.open(storage, slice_.base).read(schema) if slice_.base else null_table(schema)
    blocks = [
        entries for log in slice_.logs for entries in _read_entries(storage, log, schema, ordering)
    ]
    logged = pa.concat_tables([null_table(schema), *(block.rows for block in blocks)])
    if not len(logged):
        return base.select(wanted.names)

    # Sort the log entries into one run for each key, in the order in which they apply.
    keys = logged[RECORD_KEY].combine_chunks().dictionary_encode()
    order = np.argsort(keys.indices.to_numpy(), kind="stable")
    runs, count = keys.indices.to_numpy()[order].astype(np.int64), len(keys.dictionary)
    deletes = np.concatenate([block.deletes for block in blocks])[order]
    unconditional = np.concatenate([block.unconditional for block in blocks])[order]

    _refuse_duplicates(base[RECORD_KEY], keys.dictionary, slice_)
    places = pc.index_in(keys.dictionary, base[RECORD_KEY]).fill_null(-1).to_numpy()
    stored = take_or_null(base, places)
    if ordering:
        values = logged[ordering].take(order).combine_chunks()
        new, old = ranks([values, stored[ordering].combine_chunks()])
    else:
        new, old = np.zeros(len(order), np.int64), np.zeros(count, np.int64)

    # Like Hudi, pick each key's winner among the logs first, then compare it with the base row.
    place = np.arange(len(order))
    counted = place >= last_in_run(unconditional, runs, count)[runs]
    new = np.where(counted & ~unconditional, new, 0)
    accepted = counted & (new >= highest_before(new, runs))
    survivor = last_in_run(accepted, runs, count)
    wins = unconditional[survivor] | (new[survivor] >= old)
    alive = wins & ~deletes[survivor]

    sizes = [len(block.rows) for block in blocks]
    columns = []
    for name in schema.names:
        stated = np.repeat([name not in block.absent for block in blocks], sizes)[order]
        source = last_in_run(accepted & stated, runs, count)[alive]
        source = np.where(source >= 0, order[source], len(order) + np.flatnonzero(alive))
        columns.append(pa.concat_tables([logged, stored])[name].take(source))
    kept = base.filter(pc.invert(pc.is_in(base[RECORD_KEY], keys.dictionary.filter(wins))))
    return pa.concat_tables([kept, pa.table(columns, schema=schema)]).select(wanted.names)


def _refuse_duplicates(stored: pa.ChunkedArray, logged: pa.Array, slice_: FileSlice) -> None:
    """Spark's INSERT can store a key twice. Which of the rows a log changes is not defined."""
    counts = pc.value_counts(stored.filter(pc.is_in(stored, logged)))
    if twice := counts.field("values").filter(pc.greater(counts.field("counts"), 1)):
        raise UnsupportedError(
            f"the key {twice[0].as_py()!r} is in {slice_.files[0].path} more than once, and a "
            "log changes it; compact the table with Hudi first"
        )


def _read_entries(
    storage: Storage, log: DataFile, schema: pa.Schema, ordering: str | None
) -> list[_Entries]:
    found = []
    for block in read_blocks(storage, log):
        with reading(log.path):
            if block.type in DATA_BLOCKS:
                (rows,) = read_records([block], {*schema.names, DELETED})
                marks = project(rows, pa.schema([(DELETED, pa.bool_())]))[DELETED]
                absent = frozenset(schema.names if block.is_partial else ()) - {*rows.column_names}
                never = np.zeros(len(rows), np.bool_)
                deletes = to_mask(marks.fill_null(False))
                found.append(_Entries(project(rows, schema), deletes, never, absent))
            elif block.type == BlockType.DELETE:
                deleted = read_deletes(block)
                rows = pa.table({RECORD_KEY: deleted["key"]})
                unconditional = to_mask(deleted["ordering"].is_null())
                if ordering and not unconditional.all():
                    rows = rows.append_column(ordering, deleted["ordering"])
                always = np.ones(len(rows), np.bool_)
                found.append(_Entries(project(rows, schema), always, unconditional))
            elif block.type != BlockType.CDC_DATA:
                raise UnsupportedError(
                    f"{log.path} has a {block.type.name} block; compact it first"
                )
    return found


@dataclass(frozen=True)
class SliceReader:
    storage: Storage
    metadata: TableMetadata
    sizes: Sizes

    def all(self, slice_: FileSlice, schema: pa.Schema) -> Rows:
        """Return all rows by id. This suits a few narrow columns, such as the key."""
        storage = self.storage
        if slice_.base and not storage.folder:
            storage = self._plan_chunks([slice_], schema, lambda fetched: fetched, storage).run()
        return Rows.concat(list(replace(self, storage=storage).parts(slice_, schema)), schema)

    def parts(self, slice_: FileSlice, schema: pa.Schema, *, coded: bool = False) -> Iterator[Rows]:
        """Yield all rows by id, about a row group at a time, while holding the logs' live rows.

        `coded` keeps text dictionary-encoded.
        """
        if not slice_.has_row_ids:
            # The merge has a fixed order, so positions serve as ids until the slice is rewritten.
            table = merge_by_key(self.storage, slice_, self.metadata, schema)
            return iter([Rows(table, np.arange(len(table)))])
        stored: Iterable[Rows] = ()
        if slice_.base:
            base = BaseFile.open(self.storage, slice_.base)
            # Each part would carry the whole dictionary of the logs.
            if coded and sum(log.data_bytes for log in slice_.logs) <= self.sizes.row_group_bytes:
                schema = base.with_dictionaries(schema)
            stored = self._stored(base, slice_.base, schema)
        return apply_delta(stored, self._delta(slice_, schema), self.sizes.row_group_bytes)

    def stream(
        self,
        slice_: FileSlice,
        schema: pa.Schema,
        ids: RowIds | None = None,
        replay: LogReplay | None = None,
    ) -> Iterator[Rows]:
        """Yield all rows, or those with these ids, in no set order and in bounded memory.

        Pass a `replay` to learn, once all is read, which ids the logs supersede.
        """
        if not slice_.has_row_ids:
            yield from (rows.only(ids) for rows in self.parts(slice_, schema))
            return
        replay = replay or LogReplay(deleted_ids(slice_.logs))
        for logs in bundle_logs(slice_.logs, self.sizes):
            yield replay.live(read_logs(self.storage, logs, schema).only(ids))
        if slice_.base:
            base = BaseFile.open(self.storage, slice_.base)
            stored = self._stored(base, slice_.base, schema, ids)
            yield from (replay.shown(rows.only(ids)) for rows in stored)

    def for_rewrite(self, slice_: FileSlice, schema: pa.Schema) -> Iterator[Rows]:
        """Yield all rows once asked: by id, unless that would hold an oversized group in memory."""
        fits = slice_.data_bytes <= self.sizes.max_group_bytes
        yield from self.parts(slice_, schema) if fits else self.stream(slice_, schema)

    def is_oversized(self, base: DataFile) -> bool:
        """Return whether a base file's row groups may be too large to be decoded whole."""
        return max(base.data_bytes, base.size) > self.sizes.whole_file_bytes

    def row_group(
        self, base: BaseFile, file: DataFile, schema: pa.Schema, group: int
    ) -> Iterator[pa.Table]:
        """Yield a row group whole, or in small batches if its file is oversized."""
        if self.is_oversized(file):
            row_bytes = max(file.data_bytes, file.size) // max(base.metadata.num_rows, 1)
            yield from base.stream(schema, group, row_bytes)
        else:
            yield base.read(schema, [group])

    def _stored(
        self, base: BaseFile, file: DataFile, schema: pa.Schema, wanted: RowIds | None = None
    ) -> Iterator[Rows]:
        """Yield a base file's rows, from only the row groups that have a `wanted` id."""
        for group, ids in enumerate(np.split(base.row_ids(), base.starts[1:-1])):
            if len(ids) and (wanted is None or np.isin(ids, wanted).any()):
                end = 0
                for table in self.row_group(base, file, schema, group):
                    yield Rows(table, ids[end : (end := end + len(table))])

    def _delta(
        self,
        slice_: FileSlice,
        schema: pa.Schema,
        ids: RowIds | None = None,
        keys: pa.Array | None = None,
    ) -> Delta:
        """Read the logs' net effect, or that on some `ids`, whose `keys` help skip blocks."""
        bundles = bundle_logs(slice_.logs, self.sizes)
        records = (read_logs(self.storage, logs, schema, keys).only(ids) for logs in bundles)
        return net_effect(records, deleted_ids(slice_.logs))

    def plan(
        self, slices: Sequence[FileSlice], schema: pa.Schema, task: Callable[[Storage], T]
    ) -> Plan[T]:
        """Plan a task that reads these columns of whole slices from the storage that it is given.

        Pass many plans to `run_plans`, which bundles their requests.
        """
        second_step = partial(self._plan_chunks, slices, schema, task)
        return Read(self.storage, partial(self.first_ranges, slices), second_step)

    def plan_all(self, slice_: FileSlice, schema: pa.Schema) -> Plan[Rows]:
        return self.plan([slice_], schema, partial(self._all_from, slice_, schema))

    def plan_some(
        self,
        slice_: FileSlice,
        schema: pa.Schema,
        ids: RowIds,
        keys: pa.Array | None = None,
        *,
        gap_bytes: int,
    ) -> Plan[Rows]:
        """Plan to read the live rows with these ascending ids.

        Their `keys`, if known, help skip blocks. Pages up to `gap_bytes` apart share a request.
        """
        if slice_.base is None or not slice_.has_row_ids or self.is_oversized(slice_.base):
            return self.plan([slice_], schema, partial(self._some_from, slice_, schema, ids))
        second_step = partial(self._plan_pages, slice_, schema, ids, keys, gap_bytes)
        return Read(self.storage, partial(self.first_ranges, [slice_]), second_step)

    def first_ranges(self, slices: Sequence[FileSlice]) -> list[ByteRange]:
        """Return the footers, and as many logs as fit a window. The others are read in bundles."""
        ranges = [footer_range(s.base, self.sizes.request_bytes) for s in slices if s.base]
        room = self.sizes.prefetch_bytes - sum(range_.length for range_ in ranges)
        for log in log_ranges(log for slice_ in slices for log in reversed(slice_.logs)):
            if (room := room - log.length) < 0:
                break
            ranges.append(log)
        return ranges

    def _all_from(self, slice_: FileSlice, schema: pa.Schema, storage: Storage) -> Rows:
        return replace(self, storage=storage).all(slice_, schema)

    def _some_from(
        self, slice_: FileSlice, schema: pa.Schema, ids: RowIds, storage: Storage
    ) -> Rows:
        rows = Rows.concat([*replace(self, storage=storage).stream(slice_, schema, ids)], schema)
        return rows if rows.ascends else rows.take(np.argsort(rows.ids))

    def _plan_chunks(
        self,
        slices: Sequence[FileSlice],
        schema: pa.Schema,
        task: Callable[[Storage], T],
        storage: Storage,
    ) -> Read[T]:
        def ranges() -> Iterator[ByteRange]:
            for slice_ in slices:
                read = schema if slice_.has_row_ids else _with_merge_columns(schema, self.metadata)
                # The task will meet the same damage, and knows what to do about it.
                with suppress(CorruptTableError):
                    if slice_.base and not self.is_oversized(slice_.base):
                        base = BaseFile.open(storage, slice_.base)
                        yield from base.chunk_ranges(read, None, self.sizes.request_bytes)

        return Read(storage, ranges, task)

    def _plan_pages(
        self,
        slice_: FileSlice,
        schema: pa.Schema,
        ids: RowIds,
        keys: pa.Array | None,
        gap_bytes: int,
        storage: Storage,
    ) -> Read[Rows]:
        """Read the logs, and plan to read from the base file the rows that they lack."""
        assert slice_.base
        delta = replace(self, storage=storage)._delta(slice_, schema, ids, keys)
        ids = ids[~np.isin(ids, delta.superseded)]
        held_bytes = sum(run.table.get_total_buffer_size() for run in delta.runs)

        def merge(stored: Sequence[pa.Table]) -> Rows:
            parts = [Rows(pa.concat_tables(stored), ids)] if stored else []
            return Rows.concat([*apply_delta(parts, delta, self.sizes.row_group_bytes)], schema)

        if not len(ids):
            return Read(storage, list, lambda _: merge([]), held_bytes)
        base = BaseFile.open(storage, slice_.base)
        positions = base.positions(ids)
        ids, positions = ids[positions >= 0], positions[positions >= 0]
        row_groups = np.searchsorted(base.starts, positions, side="right") - 1
        wanted = [
            (group, positions[row_groups == group] - base.starts[group])
            for group in np.unique(row_groups).tolist()
        ]

        def ranges() -> list[ByteRange]:
            return [r for rows in wanted for r in base.page_ranges(schema, *rows, gap_bytes)]

        def take_rows(fetched: Storage) -> Rows:
            file = base.on(fetched)
            return merge([file.take(schema, *rows) for rows in wanted])

        return Read(storage, ranges, take_rows, held_bytes)


def page_gap_bytes(rows: int, schema: pa.Schema, sizes: Sizes) -> int:
    """Return the widest gap to fetch between the pages of so many scattered rows.

    A row may need two requests for each column. If there are more than can be under way at once,
    fetching more bytes is quicker than waiting for further round trips.
    """
    is_few = 2 * rows * len(schema) <= PARALLEL_REQUESTS
    return sizes.request_bytes * (1 if is_few else _WIDE_GAP_REQUESTS)
