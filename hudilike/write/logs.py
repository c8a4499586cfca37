"""Encoding logs. Each call to Arrow or NumPy costs, so those of many file groups share one."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
from pyarrow import types

from hudilike.format import paths, row_ids
from hudilike.format.layout import (
    COMMIT_TIME,
    FILE_NAME,
    PARTITION_PATH,
    RECORD_KEY,
    SEQNO,
    leaf_types,
)
from hudilike.format.log import avro_blocks, delete_blocks, encode_block, parquet_block
from hudilike.format.partitions import constant
from hudilike.format.row_ids import RowIds
from hudilike.metadata.definition import Definition
from hudilike.metadata.files import DataFile, file_table
from hudilike.metadata.zone_maps import zone_maps
from hudilike.write.files import Target


@dataclass(frozen=True)
class Deletes:
    keys: pa.Array
    ordering: pa.Array | None
    ids: RowIds  # ascending within each log


@dataclass(frozen=True)
class Log:
    """What a chunk does to one file group."""

    target: Target
    instant: str
    version: int
    rows: int
    inserts: int
    deletes: int

    @property
    def name(self) -> str:
        return paths.log_file(self.target.file_id, self.instant, self.version)

    @property
    def path(self) -> str:
        return paths.join(self.target.partition, self.name)


@dataclass(frozen=True)
class EncodedLogs:
    files: pa.Table
    contents: dict[str, bytes]  # by path


def encode_logs(
    definition: Definition, logs: Sequence[Log], rows: pa.Table, ids: RowIds, deletes: Deletes
) -> EncodedLogs:
    """The rows, with keys and stored columns, and the deletes are those of each log in turn."""
    instant, sizes = logs[0].instant, [log.rows for log in logs]
    blocks = _data_blocks(definition, instant, _records(definition, logs, rows, ids), sizes)
    if len(deletes.ids):
        places = [log.target.partition for log in logs], [log.deletes for log in logs]
        schema_json = definition.avro_json_with_meta
        endings = delete_blocks(instant, schema_json, deletes.keys, *places, deletes.ordering)
        blocks = map(bytes.__add__, blocks, endings)
    row_bytes = rows.nbytes / max(len(rows), 1)
    files, contents, deleted = [], {}, 0
    for log, data in zip(logs, blocks, strict=True):
        contents[log.path] = data
        file = DataFile(
            *(log.target.partition, log.target.file_id, log.name, instant),
            is_log=True,
            size=len(data),
            rows=log.rows,
            inserts=log.inserts,
            updates=log.rows - log.inserts,
            deletes=log.deletes,
            next_row_id=log.target.next_row_id,
            deleted_row_ids=row_ids.encode(deletes.ids[deleted : deleted + log.deletes]),
            checksum=zlib.crc32(data),
            data_bytes=round(log.rows * row_bytes),
        )
        files.append(file)
        deleted += log.deletes
    return EncodedLogs(file_table(files, zone_maps(rows, sizes, definition)), contents)


def _records(definition: Definition, logs: Sequence[Log], rows: pa.Table, ids: RowIds) -> pa.Table:
    instant, targets = logs[0].instant, [log.target for log in logs]
    sizes = [log.rows for log in logs]
    codes = np.arange(len(logs), dtype=np.int32).repeat(sizes)

    def each(texts: list[str]) -> pa.DictionaryArray:
        return pa.DictionaryArray.from_arrays(codes, pa.array(texts, pa.string()), safe=False)

    return pa.table(
        {
            COMMIT_TIME: constant(instant, len(rows)),
            SEQNO: row_ids.to_seqnos(instant, [target.task for target in targets], sizes, ids),
            RECORD_KEY: rows[RECORD_KEY],
            PARTITION_PATH: each([target.partition for target in targets]),
            FILE_NAME: each([target.file_id for target in targets]),
            **{name: rows[name] for name in definition.layout.stored.names},
            **definition.layout.constants(len(rows)),
        }
    )


def _data_blocks(
    definition: Definition, instant: str, records: pa.Table, sizes: Sequence[int]
) -> Iterator[bytes]:
    layout, schema_json = definition.layout, definition.avro_json_with_meta
    # The `hudi` package fails on a timestamp inside a nested value of an Avro block.
    nested = filter(types.is_nested, layout.stored.types)
    if not any(types.is_timestamp(leaf) for type_ in nested for leaf in leaf_types(type_)):
        return avro_blocks(instant, schema_json, records, sizes)
    plain = records.cast(layout.with_meta)
    return (
        encode_block(parquet_block(instant, schema_json, plain[start:end])) if end > start else b""
        for start, end in pairwise(accumulate(sizes, initial=0))
    )
