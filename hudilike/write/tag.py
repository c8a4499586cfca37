"""Tagging finds the file group of each record, and hands the record to a write handle.

An update stays in its key's group, unless its partition changes or the group's next base file would
be too large. New keys join the partition's smallest group, or start new groups if there are many.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudilike.arrays import Flags, Ints, stable_order, to_mask, value_ranges
from hudilike.batch import as_array
from hudilike.format import instants, row_ids
from hudilike.format.keys import order_keys
from hudilike.format.meta_columns import DELETED, PARTITION_PATH, RECORD_KEY
from hudilike.index.index import NO_GROUP, entries
from hudilike.index.record_index import RecordIndex
from hudilike.pool import run_in_order
from hudilike.runtime import Runtime
from hudilike.txlog.actions import Counts, RequestRange
from hudilike.txlog.data_files import (
    DataFile,
    FileSlice,
    concat_files,
    file_slices,
    file_table,
    group_bytes,
    group_number,
    in_groups,
    live_rows,
)
from hudilike.txlog.tombstones import tombstone_table
from hudilike.write.files import FileWriter
from hudilike.write.handles import (
    AppendHandle,
    FileGroup,
    MergeHandle,
    TaggedRecords,
    Task,
)
from hudilike.write.overwrite import WritePlan
from hudilike.write.precombine import EFFECTS, INSERTED, Effects, precombine
from hudilike.write.spool import SpooledBatch

# New keys that would fill this share of a file group get base files rather than a log.
_BULK_SHARE = 1 / 8
# Tagging a chunk and encoding its logs takes about this many times its size.
_CHUNK_COPIES = 6


class Tagger:
    """Tags one transaction's chunks. Each chunk sees the index as the earlier ones left it."""

    def __init__(
        self,
        batch: SpooledBatch,
        start: WritePlan,
        writer: FileWriter,
        runtime: Runtime,
        writes_no_logs: bool,
        requests: Sequence[RequestRange],
    ) -> None:
        self.index = start.index
        self._request_ends = np.cumsum([request.rows for request in requests])
        self._effects = np.zeros((len(requests), len(EFFECTS)), np.int64)
        self._rows_tagged = 0
        self.tombstones: dict[str, int] = {}
        self.rewritten: list[FileSlice] = []
        self._batch = batch
        self._start = start
        self._writer = writer
        self._runtime = runtime
        self._writes_no_logs = writes_no_logs
        # Hudi 1.0 cannot order a delete by a decimal, so there a key never rejoins its old group.
        field = writer.metadata.stored_ordering
        is_decimal = field is not None and pa.types.is_decimal(field.type)
        self._reinserts_need_new_group = (
            is_decimal and writer.metadata.orders_deletes and not writes_no_logs
        )
        # Logs with row ids never go on top of another program's logs, which have none.
        files = start.files
        external = files["group"].filter(pc.and_(files["is_log"], files["checksum"].is_null()))
        special = start.rewritten.union(external.to_pylist())
        self._groups = _FileGroups(files, runtime, lambda group: writes_no_logs or group in special)
        self._loaded = self._groups.by_number
        self._merge_handle = MergeHandle(batch, writer, runtime, self._loaded)
        self._append_handle = AppendHandle(batch, writer, runtime, self._loaded)

    @property
    def counts(self) -> list[Counts]:
        """What the rows of each request did."""
        return [Counts(*row) for row in self._effects.tolist()]

    def write(self, executor: Executor, ahead: int | None, record_index: RecordIndex) -> pa.Table:
        """Tag the batch, write its files, and return their file table.

        The record index begins to save its new entries while the last files are written.
        """
        with closing(self._tasks(record_index)) as tasks:
            written = list(run_in_order(executor, tasks, ahead=ahead))
        bases = [file for file in written if isinstance(file, DataFile)]
        logs = [files for files in written if isinstance(files, pa.Table)]
        return concat_files([file_table(bases), *logs] if bases else logs)

    def _tasks(self, record_index: RecordIndex) -> Generator[Task, None, None]:
        """Yield a task for each file to write. Later chunks are tagged while those run."""
        try:
            sizes = self._runtime.sizes
            needed_bytes = _CHUNK_COPIES * min(self._batch.size_bytes, sizes.chunk_bytes)
            tag = self._tag_new if self._start.appends else self._tag
            for version, chunk in enumerate(self._batch.chunks(), 1):
                with sizes.chunk_share.reserve(needed_bytes):
                    yield from tag(chunk, version)
            record_index.start_saving(self.index)
            forced = self._start.rewritten
            if forced:
                self._groups.load(np.array(list(forced)), [])
            due = [g for g in self._merge_handle.groups if g.has_changes or g.number in forced]
            if old := [group.number for group in due if not group.is_new]:
                self.rewritten = file_slices(in_groups(self._start.files, old))
            slices = {slice_.group: slice_ for slice_ in self.rewritten}
            yield from (self._merge_handle.base_task(g, slices.get(g.number)) for g in due)
        finally:
            self._merge_handle.close()

    def _tag(self, chunk: pa.Table, version: int) -> Iterator[Task]:
        order = order_keys(as_array(chunk[RECORD_KEY]))
        stored = self.index.lookup(order, self._runtime)
        field = self._batch.metadata.stored_ordering
        ordering = None if field is None else as_array(chunk[field.name])
        winners = precombine(order, to_mask(as_array(chunk[DELETED])), ordering, stored)
        winners = winners.skip(self._writer.metadata.erased.contains(order.keys))
        self._count(winners.effects)
        if not len(rows := winners.rows):
            return

        order, deleted = order.only(rows), winners.deleted
        keys, old_groups, old_ids = order.keys, stored.groups[rows], stored.row_ids[rows]
        paths = as_array(chunk[PARTITION_PATH])
        partitions, codes = paths.dictionary.to_pylist(), paths.indices.to_numpy()[rows]
        stays = ~deleted & (self._partition_codes(old_groups, partitions) == codes)
        sizes = self._batch.row_sizes(chunk)[rows]
        stays[self._grow_groups(stays, old_groups, sizes)] = False
        leaves = ~stays & (old_groups != NO_GROUP)
        groups, ids = np.where(stays, old_groups, NO_GROUP), old_ids * stays
        tagged = TaggedRecords(
            rows, keys, winners.ordering, old_groups, old_ids, groups, ids, ~deleted, leaves, sizes
        )

        def is_apart(new: Ints) -> bool:
            if not self._reinserts_need_new_group:
                return False
            return bool(stored.ordering.take(rows[new]).null_count < len(new))

        yield from self._hand_over(chunk, tagged, ~deleted & ~stays, version, is_apart)

        if deleted.any():
            homes = self._deleted_partitions(old_groups[deleted], paths.take(tagged.rows[deleted]))
            gone = keys.filter(deleted), tagged.ordering.filter(deleted), homes
            table = tombstone_table(*gone, self._writer.instant)
            number = len(self._start.tombstones) + version
            self.tombstones |= self._writer.tombstones(number, table)
            # The index keeps a deleted key under a negative group, which is its time of deletion.
            tagged.groups[deleted] = -instants.to_ms(self._writer.instant)
        # Copy the entries, since they may point into memory that the caller owns.
        changes = pa.concat_batches([entries(keys, tagged.groups, tagged.ids, tagged.ordering)])
        self.index = self.index.add_distinct(changes, order, self._runtime)

    def _tag_new(self, chunk: pa.Table, version: int) -> Iterator[Task]:
        count, keys = len(chunk), as_array(chunk[RECORD_KEY])
        self._count(np.full(count, INSERTED, np.uint8))
        old_groups, old_ids, groups, ids = np.zeros((4, count), np.int64)
        is_due, sizes = np.ones(count, np.bool_), self._batch.row_sizes(chunk)
        places = old_groups, old_ids, groups, ids
        tagged = TaggedRecords(
            np.arange(count), keys, pa.nulls(count), *places, is_due, ~is_due, sizes
        )
        return self._hand_over(chunk, tagged, is_due, version, lambda _: False)

    def _hand_over(
        self,
        chunk: pa.Table,
        tagged: TaggedRecords,
        arrives: Flags,
        version: int,
        is_apart: Callable[[Ints], bool],
    ) -> Iterator[Task]:
        """Place the records that are new to their partition, and pass all to the write handles."""
        paths, arriving = as_array(chunk[PARTITION_PATH]), np.flatnonzero(arrives)
        codes = paths.indices.to_numpy()[tagged.rows]
        arriving = arriving[stable_order(codes[arriving])]
        for code, span in value_ranges(codes[arriving]).items():
            new, partition = arriving[span], paths.dictionary[code].as_py()
            self._place(tagged, new, partition, len(chunk), is_apart(new))
        chunk = chunk.drop_columns([PARTITION_PATH, DELETED])
        yield from self._merge_handle.collect(chunk, tagged, self._is_complete)
        yield from self._append_handle.append(chunk, tagged, version)

    def _grow_groups(self, stays: Flags, groups: Ints, sizes: Ints) -> Ints:
        """Add updates to the sizes of groups that get a base file. Return those that do not fit.

        Updates in a log always stay, since a compaction splits their group if need be.
        """
        updates, leaving = np.flatnonzero(stays), [np.empty(0, np.int64)]
        if not (len(updates) and (rewritten := self._merge_handle.groups)):
            return leaving[0]
        updates = updates[np.isin(groups[updates], [group.number for group in rewritten])]
        updates = updates[np.argsort(groups[updates], kind="stable")]
        for number, span in value_ranges(groups[updates]).items():
            group, own = self._loaded[number], updates[span]
            growth = sizes[own] - group.size_bytes // max(group.rows, 1)
            room = self._runtime.sizes.max_group_bytes - group.size_bytes
            leaves = (growth.cumsum() > room) & (growth > 0) & (group.rows > 1)
            group.size_bytes += int(growth[~leaves].sum())
            group.is_full |= bool(leaves.any())
            leaving.append(own[leaves])
        return np.concatenate(leaving)

    def _count(self, effects: Effects) -> None:
        ends = (self._request_ends - self._rows_tagged).clip(0, len(effects)).tolist()
        for counts, (start, end) in zip(self._effects, pairwise([0, *ends]), strict=True):
            counts += np.bincount(effects[start:end], minlength=len(EFFECTS))
        self._rows_tagged += len(effects)

    def _deleted_partitions(self, groups: Ints, stated: pa.DictionaryArray) -> pa.Array:
        """Return the partitions that deleted keys were in, or else those that their rows name."""
        numbers, places = np.unique(groups, return_inverse=True)
        known = [self._loaded[n].partition if n != NO_GROUP else None for n in numbers.tolist()]
        return pc.coalesce(pa.array(known, pa.string()).take(places), stated.dictionary_decode())

    def _partition_codes(self, groups: Ints, partitions: list[str]) -> Ints:
        """Return the position of each group's partition in `partitions`, or -1."""
        live = np.flatnonzero(groups != NO_GROUP)
        coded = pa.array(groups[live]).dictionary_encode()
        numbers = coded.dictionary.to_numpy()
        self._groups.load(numbers, partitions)
        known = {partition: code for code, partition in enumerate(partitions)}
        homes = [known.get(self._loaded[number].partition, -1) for number in numbers.tolist()]
        codes = np.full(len(groups), -1)
        codes[live] = np.array(homes, np.int64)[coded.indices.to_numpy()]
        return codes

    def _place(
        self, tagged: TaggedRecords, keys: Ints, partition: str, chunk_rows: int, is_apart: bool
    ) -> None:
        """Give file groups to the keys that are new to a partition: new ones, if `is_apart`."""
        limits, ends = self._runtime.sizes, tagged.sizes[keys].cumsum()
        group = None if is_apart else self._groups.with_room(partition, int(ends[0]))
        if group and not group.is_filling:
            share = max(len(keys) / limits.group_rows, ends[-1] / limits.group_bytes)
            if share * self._batch.rows / chunk_rows < _BULK_SHARE:
                tagged.assign(keys, group)
                return
            group = None
        while len(keys):
            group = group or self._groups.new(partition)
            fitting = int(ends.searchsorted(limits.group_bytes - group.size_bytes, "right"))
            count = max(min(fitting, limits.group_rows - group.rows), 1)
            tagged.assign(keys[:count], group)
            group.is_full = count < len(keys) or group.rows >= limits.group_rows
            keys, ends, group = keys[count:], ends[count:] - ends[count - 1], None

    def _is_complete(self, group: FileGroup) -> bool:
        # With no logs, even a full group waits for the end, since a later chunk may change it.
        return group.is_new and group.is_full and not self._writes_no_logs


class _FileGroups:
    """The file groups that a transaction may write to. Each is loaded when a chunk touches it."""

    def __init__(self, files: pa.Table, runtime: Runtime, rewrites: Callable[[int], bool]) -> None:
        self._rewrites = rewrites
        counts = ["rows", "inserts", "updates", "deletes", "next_row_id", "data_bytes"]
        files = files.select(["group", "partition", "file_id", "is_log", *counts])
        self._files = files.combine_chunks()
        self._runtime = runtime
        self.by_number: dict[int, FileGroup] = {}
        self._by_partition: dict[str, list[FileGroup]] = {}

    def load(self, numbers: Ints, partitions: Collection[str]) -> None:
        """Load these groups, and the smallest one in each of these partitions."""
        wanted = pc.is_in(self._files["partition"], pa.array(partitions, pa.string()))
        is_named = np.isin(self._files["group"].to_numpy(), numbers)
        files = self._files.filter(to_mask(wanted) | is_named)
        found, firsts, members = np.unique(
            files["group"].to_numpy(), return_index=True, return_inverse=True
        )
        rows = np.bincount(members, live_rows(files), len(found)).astype(np.int64)
        sizes, limits = group_bytes(files, members), self._runtime.sizes
        shares = np.maximum(rows / limits.group_rows, sizes / limits.group_bytes)
        next_ids = np.zeros(len(found), np.int64)
        np.maximum.at(next_ids, members, files["next_row_id"].to_numpy())

        names = files["partition"].take(firsts).combine_chunks()
        codes = names.dictionary_encode().indices.to_numpy()
        by_size = np.lexsort([shares, _is_worn_out(next_ids), codes])
        smallest = by_size[np.diff(codes[by_size], prepend=-1) != 0]
        chosen = np.union1d(smallest, np.flatnonzero(np.isin(found, numbers)))
        for number, partition, file_id, *counts in zip(
            found[chosen].tolist(),
            names.take(chosen).to_pylist(),
            files["file_id"].take(firsts[chosen]).to_pylist(),
            rows[chosen].tolist(),
            next_ids[chosen].tolist(),
            sizes[chosen].tolist(),
            strict=True,
        ):
            if number not in self.by_number:
                group = FileGroup(number, partition, file_id, len(self.by_number), *counts)
                group.gets_base = self._rewrites(number)
                self._add(group)

    def with_room(self, partition: str, row_bytes: int) -> FileGroup | None:
        """Return the new group that is being filled, or else the smallest with room for a row."""
        limits = self._runtime.sizes
        candidates = [
            group
            for group in self._by_partition.get(partition, [])
            if not (group.is_full or _is_worn_out(np.array(group.next_row_id)))
            and group.rows < limits.group_rows
            and group.size_bytes + row_bytes <= limits.group_bytes
        ]
        return min(candidates, key=lambda group: (not group.is_filling, group.rows), default=None)

    def new(self, partition: str) -> FileGroup:
        file_id = f"{self._runtime.new_id()}-0"
        group = FileGroup(group_number(partition, file_id), partition, file_id, len(self.by_number))
        group.is_new = group.gets_base = True
        self._add(group)
        return group

    def _add(self, group: FileGroup) -> None:
        self.by_number[group.number] = group
        self._by_partition.setdefault(group.partition, []).append(group)


def _is_worn_out(next_row_ids: Ints) -> np.ndarray:
    """Row ids are never reused, so a group takes new rows only while it has plenty left."""
    return next_row_ids > row_ids.LIMIT // 2
