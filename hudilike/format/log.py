"""This module encodes and decodes Hudi's log files, which are blocks of records or deletes."""

import json
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hudilike.errors import CorruptTableError, UnsupportedError
from hudilike.format.avro.buffers import Bytes, Longs, from_numpy, offsets_of, windows
from hudilike.format.avro.decode import Cursor, decode_records
from hudilike.format.avro.encode import encode_records
from hudilike.format.avro.schema import parse, to_arrow

# Spark refuses old dates and timestamps in a Parquet file unless its footer has this entry, which
# tells it that they are in the proleptic Gregorian calendar.
GREGORIAN_FOOTER = {"org.apache.spark.version": "3.5.0"}

_MAGIC = b"#HUDI#"
_LOG_VERSION = 1
_CONTENT_VERSION = 3
_INT = struct.Struct(">i")
_LONG = struct.Struct(">q")

# A record starts with its commit time: a union tag, the length 17, and 17 digits.
_PREFIX_BYTES = 19
_PREFIX_LENGTH_BYTE = 2 * 17
# Below this many records, following their lengths one by one is faster than searching.
_FEW_RECORDS = 128
# Search this many bytes at a time, so that the mask of matches stays in the CPU cache.
_SEARCH_BYTES = 1 << 18

# A delete's ordering value is an Avro union of these types, followed by an array of them.
_NULL_BRANCH, _INT_BRANCH, _ARRAY_BRANCH = 0, 2, 12
_ORDERING_TYPES: list[Any] = [
    "null",
    "boolean",
    "int",
    "long",
    "float",
    "double",
    "bytes",
    "string",
    {"type": "int", "logicalType": "date"},
    {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15},
    {"type": "long", "logicalType": "time-micros"},
    {"type": "long", "logicalType": "timestamp-micros"},
]
# Java fails on comparing the branches of dates, timestamps and decimals with a row's value. It
# holds a row's date or timestamp as a plain number, so those take the branch of that number.
_WRITTEN_BRANCHES = {
    pa.int32(): _INT_BRANCH,
    pa.date32(): _INT_BRANCH,
    pa.int64(): 3,
    pa.timestamp("us"): 3,
    pa.timestamp("us", "UTC"): 3,
    pa.float32(): 4,
    pa.float64(): 5,
    pa.string(): 7,
}


class BlockType(IntEnum):
    COMMAND = 0
    DELETE = 1
    CORRUPT = 2
    AVRO_DATA = 3
    HFILE_DATA = 4
    PARQUET_DATA = 5
    CDC_DATA = 6


class Header(IntEnum):
    """The keys of a block's header that we use. Hudi's other keys are kept as numbers."""

    INSTANT_TIME = 0
    SCHEMA = 2
    IS_PARTIAL = 7


@dataclass(frozen=True)
class Block:
    type: BlockType
    header: Mapping[int, str]
    content: bytes | memoryview

    @property
    def instant(self) -> str:
        """The requested time of the instant that wrote the block."""
        return self.header[Header.INSTANT_TIME]

    @property
    def is_partial(self) -> bool:
        """Whether the columns that its records lack keep their earlier values."""
        return self.header.get(Header.IS_PARTIAL, "").lower() == "true"


def encode_block(block: Block) -> bytes:
    return _frame(_head(block.type, block.header), [block.content])


def _head(kind: BlockType, header: Mapping[int, str]) -> bytes:
    parts = [_INT.pack(_LOG_VERSION), _INT.pack(kind), _INT.pack(len(header))]
    for key, text in header.items():
        value = text.encode()
        parts += [_INT.pack(key), _INT.pack(len(value)), value]
    return b"".join(parts)


def _frame(head: bytes, content: Sequence[bytes | memoryview]) -> bytes:
    body = [head, _LONG.pack(sum(map(len, content))), *content, _INT.pack(0)]
    size = sum(map(len, body)) + _LONG.size
    return b"".join([_MAGIC, _LONG.pack(size), *body, _LONG.pack(size + len(_MAGIC))])


def decode_blocks(data: bytes) -> list[Block]:
    """Split a log file into blocks, whose content is a view of `data`."""
    file = _BlockReader(data)
    blocks = []
    while file.rest:
        if file.take(len(_MAGIC)) != _MAGIC:
            raise CorruptTableError("a log block does not start with #HUDI#")
        blocks.append(_decode_block(file.take(file.number(_LONG))))
    return blocks


@dataclass(frozen=True)
class AvroRecords:
    """Encoded records end to end, each preceded by its length."""

    offsets: Longs
    data: Bytes

    @classmethod
    def encode(cls, rows: pa.Table) -> "AvroRecords":
        # Filling the lengths in afterwards spares a second pass over all bytes.
        records = encode_records(rows, margin=_INT.size)
        offsets, data = offsets_of(records), np.frombuffer(records.buffers()[2], np.uint8)
        windows(data, ">i4")[offsets[:-1]] = offsets[1:] - offsets[:-1] - _INT.size
        return cls(offsets, data)


def avro_blocks(
    instant: str, schema_json: str, records: Iterable[AvroRecords], sizes: Sequence[int]
) -> Iterator[bytes]:
    """Yield a data block for each run of `sizes` records, or no bytes for an empty run."""
    head = _head(BlockType.AVRO_DATA, _header(instant, schema_json))
    batches, at, end = iter(records), 0, 0
    for size in sizes:
        content: list[bytes | memoryview] = [_INT.pack(_CONTENT_VERSION), _INT.pack(size)]
        left = size
        while left:
            if at == end:
                batch = next(batches)
                at, end = 0, len(batch.offsets) - 1
            taken = min(left, end - at)
            content.append(batch.data.data[batch.offsets[at] : batch.offsets[at + taken]])
            at, left = at + taken, left - taken
        yield _frame(head, content) if size else b""


def parquet_block(instant: str, schema_json: str, table: pa.Table) -> Block:
    """Build a data block that holds `table` as a Parquet file."""
    sink = pa.BufferOutputStream()
    options = {"store_schema": False, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(GREGORIAN_FOOTER)
    content = sink.getvalue().to_pybytes()
    return Block(BlockType.PARQUET_DATA, _header(instant, schema_json), content)


def delete_blocks(
    instant: str,
    schema_json: str,
    keys: pa.Array,
    partitions: Sequence[str],
    sizes: Sequence[int],
    ordering: pa.Array | None = None,
) -> Iterator[bytes]:
    """Yield an encoded delete block for each run of `sizes` keys, or no bytes for an empty run.

    The deletes are unconditional if they have no ordering values that Java can compare.
    """
    head = _head(BlockType.DELETE, _header(instant, schema_json))
    for size, datum in zip(sizes, _encode_deletes(keys, partitions, sizes, ordering), strict=True):
        content = [_INT.pack(_CONTENT_VERSION), _INT.pack(len(datum)), datum]
        yield _frame(head, content) if size else b""


def read_records(blocks: Sequence[Block], columns: Collection[str] | None = None) -> list[pa.Table]:
    """Decode each Avro or Parquet data block to a table in that block's own schema."""
    tables: dict[int, pa.Table] = {}
    by_schema: defaultdict[str, dict[int, Block]] = defaultdict(dict)
    for index, block in enumerate(blocks):
        if block.type not in (BlockType.AVRO_DATA, BlockType.PARQUET_DATA):
            raise CorruptTableError(f"expected a data block, found block type {block.type:d}")
        if Header.SCHEMA not in block.header:
            raise CorruptTableError("a data block has no schema")
        if block.type == BlockType.PARQUET_DATA:
            tables[index] = _read_parquet(block, columns)
        else:
            by_schema[block.header[Header.SCHEMA]][index] = block
    for schema_json, group in by_schema.items():
        decoded = _read_avro(list(group.values()), _load_schema(schema_json), columns)
        tables.update(zip(group, decoded, strict=True))
    return [tables[index] for index in range(len(blocks))]


def may_hold(block: Block, keys: Sequence[str]) -> bool:
    """Return False if a block's bytes contain none of the keys. Avro stores text uncompressed."""
    if block.type != BlockType.AVRO_DATA:
        return True
    content = bytes(block.content)
    return any(key.encode() in content for key in keys)


def read_deletes(block: Block) -> pa.Table:
    """Decode a delete block to `key` and `ordering`. A null ordering deletes unconditionally."""
    size, datum = _open_content(block)
    if size != len(datum):
        raise CorruptTableError("a delete block does not end where its length says")
    return _decode_deletes(datum)


class _BlockReader:
    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data).cast("B")

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise CorruptTableError("a log block is cut short")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, layout: struct.Struct = _INT) -> int:
        return int(layout.unpack(self.take(layout.size))[0])

    def entries(self) -> dict[int, str]:
        count = self.number()
        try:
            entries = {self.number(): str(self.take(self.number()), "utf-8") for _ in range(count)}
        except UnicodeDecodeError as error:
            raise CorruptTableError("a log block's header is not UTF-8") from error
        if len(entries) != count:
            raise CorruptTableError("a log block's header has the wrong number of entries")
        return entries


def _header(instant: str, schema_json: str) -> dict[int, str]:
    return {Header.INSTANT_TIME: instant, Header.SCHEMA: schema_json}


def _decode_block(body: memoryview) -> Block:
    reader = _BlockReader(body)
    if (version := reader.number()) != _LOG_VERSION:
        raise CorruptTableError(f"unknown log format version {version}")
    if not 0 <= (kind := reader.number()) < len(BlockType):
        raise CorruptTableError(f"unknown log block type {kind}")
    header = reader.entries()
    content = reader.take(reader.number(_LONG))
    reader.entries()  # The footer, which nothing uses.
    if reader.number(_LONG) != len(body) + len(_MAGIC) or reader.rest:
        raise CorruptTableError("a log block has the wrong final length")
    if Header.INSTANT_TIME not in header:
        raise CorruptTableError("a log block has no instant time")
    return Block(BlockType(kind), header, content)


def _open_content(block: Block) -> tuple[int, memoryview]:
    """Return the count or size that follows the content's version, and the bytes after it."""
    reader = _BlockReader(block.content)
    if (version := reader.number()) != _CONTENT_VERSION:
        raise CorruptTableError(f"unknown log block content version {version}")
    return reader.number(), reader.rest


def _load_schema(schema_json: str) -> Any:
    try:
        return json.loads(schema_json)
    except (ValueError, RecursionError) as error:
        raise CorruptTableError("a data block's schema is not JSON") from error


def _read_parquet(block: Block, columns: Collection[str] | None) -> pa.Table:
    fields = to_arrow(_load_schema(block.header[Header.SCHEMA]))
    schema = pa.schema([field for field in fields if columns is None or field.name in columns])
    try:
        file = pq.ParquetFile(pa.BufferReader(block.content), page_checksum_verification=True)
        table = file.read(schema.names, use_threads=False)
        table.validate(full=True)
        if len(table) != file.metadata.num_rows:
            raise ValueError("wrong number of rows")
        return table if table.schema == schema else table.cast(schema)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise CorruptTableError(f"invalid Parquet block ({str(error).strip()})") from error


def _read_avro(blocks: list[Block], avro: Any, columns: Collection[str] | None) -> list[pa.Table]:
    bodies, starts, ends, row_ranges = [], [], [], []
    rows = size = 0
    for count, content in map(_open_content, blocks):
        body = np.frombuffer(content, np.uint8)
        bounds = _search_bounds(body, count) if count >= _FEW_RECORDS else None
        bounds = (_follow_bounds(content, count) if bounds is None else bounds) + size
        bodies.append(body)
        starts.append(bounds[:-1])
        ends.append(bounds[1:])
        row_ranges.append((rows, count))
        rows, size = rows + count, size + len(body)
    data = bodies[0] if len(bodies) == 1 else np.concatenate(bodies)
    first_bytes = np.concatenate(starts) + _INT.size
    table = decode_records(data, first_bytes, np.concatenate(ends), avro, columns)
    return [table.slice(first, count) for first, count in row_ranges]


def _search_bounds(body: Bytes, count: int) -> Longs | None:
    """Find the offsets of records, and their end, by searching for their shared commit time.

    Any value can hold the same bytes, so return None unless each record's length leads to the next.
    """
    anchors = body[_INT.size + 1 : len(body) - _PREFIX_BYTES + 2]
    if len(body) < _INT.size + _PREFIX_BYTES or anchors[0] != _PREFIX_LENGTH_BYTE:
        return None
    found = np.concatenate(
        [
            at + np.flatnonzero(anchors[at : at + _SEARCH_BYTES] == _PREFIX_LENGTH_BYTE)
            for at in range(0, len(anchors), _SEARCH_BYTES)
        ]
    )
    words = windows(body, "<u8")
    for shift in (_INT.size, _INT.size + _PREFIX_BYTES - words.itemsize):
        found = found[words[found + shift] == words[shift]]
    if len(found) != count:
        return None
    bounds = np.append(found, len(body))
    chained = (found + _INT.size + windows(body, ">i4")[found] == bounds[1:]).all()
    return bounds if chained else None


def _follow_bounds(body: memoryview, count: int) -> Longs:
    bounds = [at := 0]
    with suppress(struct.error):
        # Read as unsigned, a negative length leads out of the block and not backwards.
        unpack = struct.Struct(">I").unpack_from
        for _ in range(count):
            bounds.append(at := at + 4 + unpack(body, at)[0])
    if len(bounds) != count + 1 or at != len(body):
        raise CorruptTableError("a data block's record lengths do not add up to its size")
    return np.array(bounds, np.int64)


def _delete_schema(**types: Any) -> dict[str, Any]:
    fields = [{"name": name, "type": avro} for name, avro in types.items()]
    return {"type": "record", "name": "HoodieDeleteRecord", "fields": fields}


_IDENTITY = _delete_schema(key=["null", "string"], partition=["null", "string"])
_ORDERINGS = [_delete_schema(ordering=avro) for avro in _ORDERING_TYPES]


def _encode_deletes(
    keys: pa.Array, partitions: Sequence[str], sizes: Sequence[int], ordering: pa.Array | None
) -> list[bytes]:
    """Encode a `HoodieDeleteRecordList` for each partition, which has `sizes[i]` of the keys."""
    codes = from_numpy(pa.int32(), np.arange(len(sizes), dtype=np.int32).repeat(sizes))
    paths = pa.DictionaryArray.from_arrays(codes, pa.array(partitions, pa.string()), safe=False)
    records = _encode_columns([keys, paths], _ordering_columns(ordering, len(keys)))
    counts = _encode_columns([], [from_numpy(pa.int64(), np.array(sizes, np.int64))]).to_pylist()
    data, cuts = records.buffers()[2], offsets_of(records)[list(accumulate(sizes, initial=0))]
    return [
        b"".join([count, data[start:end], b"\0"]) if end > start else b"\0"
        for count, (start, end) in zip(counts, pairwise(cuts.tolist()), strict=True)
    ]


def _decode_deletes(datum: memoryview) -> pa.Table:
    """Decode a delete list. Its ordering is a union of many types, which `decode_records` lacks."""
    starts, middles, branches, values, ends = _locate_deletes(datum).T
    data = np.frombuffer(datum, np.uint8)
    keys = decode_records(data, starts, middles, _IDENTITY, ["key"])["key"]
    if keys.null_count:
        raise CorruptTableError("a delete has no key")

    valued = branches != _NULL_BRANCH
    ints = np.flatnonzero(branches == _INT_BRANCH)
    valued[ints] = data[values[ints]] != 0  # The int 0 stands for no ordering value.
    used = np.unique(branches[valued]).tolist() or [_NULL_BRANCH]
    if len(used) > 1:
        raise CorruptTableError("a delete block mixes ordering values of several types")
    ordering = decode_records(data, values[valued], ends[valued], _ORDERINGS[used[0]])["ordering"]
    ordering = ordering.take(from_numpy(pa.int64(), valued.cumsum() - 1, valued))
    return pa.Table.from_arrays([keys, ordering], ["key", "ordering"])


def _repeat(value: int, rows: int) -> pa.Array:
    return from_numpy(pa.int32(), np.full(rows, value, np.int32))


def _encode_columns(optional: list[pa.Array], required: list[pa.Array]) -> pa.Array:
    columns = optional + required
    fields = [pa.field(str(n), array.type, n < len(optional)) for n, array in enumerate(columns)]
    return encode_records(pa.Table.from_arrays(columns, schema=pa.schema(fields)))


def _ordering_columns(ordering: pa.Array | None, rows: int) -> list[pa.Array]:
    """Express the ordering union as two plain columns, since Avro codes a branch like an int."""
    if ordering is not None and ordering.type in _WRITTEN_BRANCHES:
        return [_repeat(_WRITTEN_BRANCHES[ordering.type], rows), ordering]
    return [_repeat(_INT_BRANCH, rows), _repeat(0, rows)]


def _locate_deletes(datum: memoryview) -> Longs:
    """Return each delete's start, end of partition, branch, start of value, and end."""
    identity, orderings = parse(_IDENTITY), [parse(avro) for avro in _ORDERINGS]
    cursor = Cursor(datum, 0)
    found = []
    while count := cursor.block_count():
        for _ in range(count):
            start = cursor.at
            cursor.skip(identity)
            middle, branch, value = cursor.at, cursor.long(), cursor.at
            if branch == _ARRAY_BRANCH:
                raise UnsupportedError("cannot read deletes that are ordered by several columns")
            if not 0 <= branch < len(orderings):
                raise CorruptTableError("invalid Avro union branch")
            cursor.skip(orderings[branch])
            found.append((start, middle, branch, value, cursor.at))
    if cursor.at != len(datum):
        raise CorruptTableError("a delete block has bytes after its last delete")
    return np.array(found, np.int64).reshape(-1, 5)
