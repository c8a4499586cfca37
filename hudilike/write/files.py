"""This module writes one instant's base files, logs and tombstones."""

import base64
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import ceil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudilike.arrays import Flags, Ints
from hudilike.errors import UnavailableError
from hudilike.format import paths, private, row_ids
from hudilike.format.meta_columns import (
    COMMIT_TIME,
    DELETED,
    FILE_NAME,
    PARTITION_PATH,
    RECORD_KEY,
    SEQNO,
)
from hudilike.format.row_ids import RowIds
from hudilike.read.base_files import ROW_IDS_KEY, null_table, project
from hudilike.read.merge import Delta, Rows, SliceReader, apply_delta, net_effect
from hudilike.row_sizes import cut, row_sizes
from hudilike.runtime import Runtime, Sizes
from hudilike.schema import TableMetadata, constant
from hudilike.storage import Storage
from hudilike.timeline.publish import partition_metadata
from hudilike.transaction import Transaction
from hudilike.txlog.actions import Counts
from hudilike.txlog.data_files import DataFile, FileSlice
from hudilike.txlog.zone_maps import zone_map_of_parquet
from hudilike.write.parquet import encode_parquet


def _number_rows(tables: Iterable[pa.Table]) -> Iterator[Rows]:
    end = 0
    for table in tables:
        yield Rows(table, np.arange(end, end := end + len(table)))


@dataclass(frozen=True)
class TargetGroup:
    """The file group that a file is written to."""

    partition: str
    file_id: str
    task: int
    next_row_id: int


@dataclass(frozen=True)
class FileWriter:
    storage: Storage
    metadata: TableMetadata
    instant: str
    sizes: Sizes
    # A caller's executor may run a task twice, even at once or after the commit.
    may_repeat: bool
    # The files that were begun, which the transaction removes unless it commits.
    begun: set[str] | None

    @classmethod
    def of(
        cls,
        runtime: Runtime,
        metadata: TableMetadata,
        txn: Transaction,
        executor: Executor | None = None,
    ) -> "FileWriter":
        is_remote = executor is not None
        txn.has_unseen_files |= is_remote
        begun = None if is_remote else txn.files
        return cls(runtime.storage, metadata, txn.instant, runtime.sizes, is_remote, begun)

    @property
    def carried_schema(self) -> pa.Schema:
        """The columns that a row takes along into a new base file."""
        everything = self.metadata.physical.with_meta
        constants = (PARTITION_PATH, FILE_NAME, DELETED)
        return pa.schema([field for field in everything if field.name not in constants])

    def write_merged_base(
        self,
        target: TargetGroup,
        old: FileSlice | None,
        records: Sequence[Rows] = (),
        deleted: Sequence[RowIds] = (),
    ) -> DataFile:
        """Write a group's next base file: its old slice, if any, with this instant's changes."""
        size_bytes = sum(rows.table.nbytes for rows in records) + (old.data_bytes if old else 0)
        # The task holds the file and, at most, all its rows.
        with self.sizes.file_share.reserve(2 * size_bytes):
            if old and not (records or deleted):
                reader = SliceReader(self.storage, self.metadata, self.sizes)
                stored = reader.parts(old, self.carried_schema, coded=True)
                logged = (Counts(log.inserts, log.updates, log.deletes) for log in old.logs)
                file = self._write_base(target, stored, sum(logged, Counts()))
                return replace(file, changed=old.version)
            if records and (whole := Rows.concat(records, records[0].table.schema)).ascends:
                records = [whole]
                if not (old or deleted):
                    return self._write_new(target, Delta([whole], whole.ids))
            delta = net_effect(reversed(records), deleted)
            return (
                self._write_changed(target, old, delta) if old else self._write_new(target, delta)
            )

    def _write_new(self, target: TargetGroup, delta: Delta) -> DataFile:
        merged, count = iter(delta.runs), sum(map(len, delta.runs))
        # Row groups of equal size keep the cores equally busy.
        step = ceil(count / ceil(count / self.sizes.row_group_rows)) if count else 1
        if len(delta.runs) > 1:
            merged = apply_delta((), delta, self.sizes.row_group_bytes)
        parts = (
            rows[start : start + step] for rows in merged for start in range(0, len(rows), step)
        )
        stamped = (self._stamp(part, target.task) for part in parts)
        return self._write_base(target, stamped, Counts(count), step)

    def _write_changed(self, target: TargetGroup, old: FileSlice, delta: Delta) -> DataFile:
        schema, reader = self.carried_schema, SliceReader(self.storage, self.metadata, self.sizes)
        runs = [Rows(project(self._stamp(r, target.task).table, schema), r.ids) for r in delta.runs]
        updates = sum(int(run.ids.searchsorted(old.next_row_id)) for run in runs)
        touched = int(delta.superseded.searchsorted(old.next_row_id))
        stored, changes = reader.parts(old, schema), Delta(runs, delta.superseded)
        counts = Counts(sum(map(len, runs)) - updates, updates, touched - updates)
        return self._write_base(
            target, apply_delta(stored, changes, self.sizes.row_group_bytes), counts
        )

    def write_new_groups(
        self, partition: str, prefix: uuid.UUID, tables: Iterable[pa.Table], max_rows: int
    ) -> list[DataFile]:
        """Write stored rows to as many new groups as they need. They keep their commit times."""
        files = []
        parts = cut(map(self._with_sizes, tables), max_rows, self.sizes.max_group_bytes)
        for number, part in enumerate(parts):
            target = TargetGroup(partition, f"{prefix}-{number}", 0, 0)
            file = self._write_base(target, _number_rows(part), Counts())
            files.append(replace(file, inserts=file.rows or 0, next_row_id=file.rows))
        return files

    def restamp(self, rows: Rows, task: int, changed: Flags) -> pa.Table:
        """Give the stored rows that are `changed` this commit's time."""
        table = rows.table
        stamp = project(self._stamp(rows, task).table, table.schema)
        for name in (COMMIT_TIME, SEQNO):
            values = pc.if_else(changed, stamp[name], table[name])
            table = table.set_column(table.schema.get_field_index(name), name, values)
        return table

    def _with_sizes(self, table: pa.Table) -> tuple[pa.Table, Ints]:
        return table, row_sizes(self._key_and_columns(table))

    def _stamp(self, rows: Rows, task: int) -> Rows:
        """Give rows this instant as their commit time, and new sequence numbers."""
        table = self._key_and_columns(rows.table)
        seqnos = row_ids.to_seqnos(self.instant, [task], [len(table)], rows.ids)
        table = table.add_column(0, SEQNO, seqnos)
        return Rows(table.add_column(0, COMMIT_TIME, constant(self.instant, len(table))), rows.ids)

    def _write_base(
        self, target: TargetGroup, parts: Iterable[Rows], counts: Counts, row_group_rows: int = 0
    ) -> DataFile:
        """Write a base file of rows that already have their commit times and sequence numbers."""
        name, data_bytes = paths.base_file(target.file_id, self.instant), 0
        footer = self._footer()

        def tables() -> Iterator[tuple[pa.Table, Ints]]:
            nonlocal data_bytes
            seen = [np.empty(0, np.int64)]
            for part in parts:
                seen.append(part.ids)
                table, sizes = self._with_sizes(part.table)
                data_bytes += int(sizes.sum())
                yield table, sizes
            if len(ids := np.concatenate(seen)) and ids[-1] != len(ids) - 1:
                footer[ROW_IDS_KEY] = base64.b64encode(row_ids.encode(ids)).decode()

        def add_constants(rows: pa.Table) -> pa.Table:
            rows = rows.append_column(PARTITION_PATH, constant(target.partition, len(rows)))
            rows = rows.append_column(FILE_NAME, constant(name, len(rows)))
            for column, values in self.metadata.physical.constants(len(rows)).items():
                rows = rows.append_column(column, values)
            return rows.select(self.metadata.physical.with_meta.names)

        cuts = cut(
            tables(), row_group_rows or self.sizes.row_group_rows, self.sizes.row_group_bytes
        )
        row_groups = map(pa.concat_tables, cuts)
        # A file needs a row group, even if it has no rows.
        first = next(row_groups, null_table(self.carried_schema))
        encoded = encode_parquet(map(add_constants, chain([first], row_groups)), footer, self.sizes)
        data, parquet, footer_size = encoded.data, encoded.metadata, encoded.footer_size
        file = DataFile(
            *(target.partition, target.file_id, name, self.instant),
            is_log=False,
            size=len(data),
            rows=parquet.num_rows,
            inserts=counts.inserted,
            updates=counts.updated,
            deletes=counts.deleted,
            next_row_id=target.next_row_id,
            checksum=zlib.crc32(data[-footer_size:]),
            footer_size=footer_size,
            data_bytes=data_bytes,
            chunk_checksums=encoded.chunk_checksums,
            zone_map=zone_map_of_parquet(parquet, self.metadata),
        )
        describe = partial(self._describe_partition, target.partition)
        self.storage.gather([describe, partial(self.put, file.path, data)])
        return file

    def _describe_partition(self, partition: str) -> None:
        path = paths.join(partition, paths.PARTITION_METADATA)
        if not self.storage.exists(path):
            self.storage.create(path, partition_metadata(self.instant, partition))

    def empty_base(self) -> bytes:
        """Return the content of a base file with no rows."""
        nothing = null_table(self.metadata.physical.with_meta)
        return encode_parquet(iter([nothing]), self._footer(), self.sizes).data

    def _footer(self) -> dict[str, str]:
        schema = self.metadata.avro_json_with_meta
        return {"parquet.avro.schema": schema, "writer.model.name": "avro"}

    def tombstones(self, version: int, tombstones: pa.Table) -> dict[str, int]:
        path = paths.tombstones(self.instant, version)
        self.put(path, private.encode({}, tombstones))
        return {path: len(tombstones)}

    def put(self, path: str, data: bytes | memoryview) -> None:
        if self.begun is not None:
            self.begun.add(path)
        if not self.may_repeat:
            self.storage.write(path, data)
        elif not self.storage.create(path, bytes(data)) and self.storage.read(path) != data:
            raise UnavailableError(
                f"two workers made {path} differently; give all the same pyarrow"
            )

    def _key_and_columns(self, rows: pa.Table) -> pa.Table:
        return rows.select([RECORD_KEY, *self.metadata.physical.stored.names])
