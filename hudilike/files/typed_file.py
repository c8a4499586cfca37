"""Reads Parquet, ORC, Arrow IPC and Avro files, which bring their own types.

Arrow reads the first three. Avro's blocks are decompressed here, within the limits on size, and
fastavro decodes their records.
"""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any, BinaryIO

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc, types

from hudilike.batch import as_written, has_index, has_range_index, is_hybrid, written_schema
from hudilike.compat import cached_property
from hudilike.errors import InvalidInputError
from hudilike.files.streams import (
    MAX_RECORD_BYTES,
    TOO_DEEP,
    TOO_WIDE,
    CutShortError,
    borrow,
    check_size,
    decompress,
)
from hudilike.schema import MAX_COLUMNS, MAX_DEPTH, check_shape, is_bytes, is_list, is_text

TYPED_FORMATS = {"parquet": "Parquet", "orc": "ORC", "arrow": "Arrow", "avro": "Avro"}

Batches = tuple[pa.Schema, Iterator[pa.RecordBatch]]

_BATCH_ROWS = 65_536
_BUFFER_BYTES = 1 << 20
# This is how Hive marks data in the hybrid Julian calendar, which `as_written` then checks.
_HYBRID = {b"writer.proleptic": b"false"}

_AVRO_PRIMITIVE = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_AVRO_LOGICAL = {
    "date": pa.date32(),
    "time-millis": pa.time32("ms"),
    "time-micros": pa.time64("us"),
    **{f"timestamp-{name}": pa.timestamp(unit, "UTC") for name, unit in _UNITS.items()},
    **{f"local-timestamp-{name}": pa.timestamp(unit) for name, unit in _UNITS.items()},
}
_AVRO_UNIONS = {
    frozenset({pa.int32(), pa.int64()}): pa.int64(),
    frozenset({pa.float32(), pa.float64()}): pa.float64(),
}

_read_avro: Callable[[BinaryIO, Any], Any] = fastavro.schemaless_reader

_SYNC_BYTES = 16
_BATCH_BYTES = 2 << 20
_STREAM_CODECS = {"zstandard": "zstd", "bzip2": "bz2", "xz": "xz"}


@dataclass(frozen=True)
class TypedFile:
    """A file in one of the `TYPED_FORMATS`, which may decompress to at most `max_bytes`."""

    stream: BinaryIO
    format: str
    max_bytes: int | None

    def schema(self) -> pa.Schema:
        with self._open() as (schema, _):
            return plain_schema(written_schema(schema, self._indexed_rows))

    def tables(self) -> Iterator[pa.Table]:
        total_rows, first_row, size_bytes = self._indexed_rows, 0, 0
        with self._open() as (schema, batches):
            for batch in batches:
                batch.validate(full=True)  # No reader checks that text is UTF-8.
                size_bytes += batch.nbytes
                check_size(size_bytes, self.max_bytes)
                for start in range(0, len(batch), _BATCH_ROWS):
                    table = pa.Table.from_batches([batch.slice(start, _BATCH_ROWS)], schema)
                    yield as_written(table, first_row, total_rows)
                    first_row += len(table)

    def is_plain_parquet(self) -> bool:
        """Return whether Arrow's default reader gives the rows that `tables` gives."""
        if self.format != "parquet":
            return False
        with self._open() as (schema, _):
            has_int96 = any(c.physical_type == "INT96" for c in pq.ParquetFile(self.stream).schema)
            return not (has_int96 or has_index(schema) or is_hybrid(schema.metadata or {}))

    def is_whole(self, tail: bytes) -> bool:
        """Return whether the file, whose last bytes are `tail`, has been written to its end."""
        if self.format == "parquet":
            return len(tail) >= 12 and tail.endswith(b"PAR1")
        if self.format == "orc":
            return len(tail) > 4 and tail[:-1].endswith(b"ORC")
        try:
            with self._open() as (_, batches):
                for _ in batches:
                    pass
        except InvalidInputError as error:
            return self.format == "avro" and not isinstance(error, CutShortError)
        return True

    @cached_property
    def _indexed_rows(self) -> int | None:
        """The number of rows, where a pandas index needs it."""
        with self._open() as (schema, batches):
            return sum(map(len, batches)) if has_range_index(schema) else None

    @contextmanager
    def _open(self) -> Iterator[Batches]:
        self.stream.seek(0)
        try:
            schema, batches = _OPENERS[self.format](self.stream, self.max_bytes)
            check_shape(schema)
            yield schema, batches
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InvalidInputError(
                f"not a readable {TYPED_FORMATS[self.format]} file: {error}"
            ) from error


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema without the encodings and units that its writer happened to choose."""
    return pa.schema((field.name, _plain(field.type)) for field in schema)


def _plain(type_: pa.DataType) -> pa.DataType:
    if isinstance(type_, pa.BaseExtensionType):
        return pa.bool_() if type_.extension_name == "arrow.bool8" else _plain(type_.storage_type)
    if types.is_dictionary(type_) or types.is_run_end_encoded(type_):
        return _plain(type_.value_type)
    if is_text(type_):
        return pa.string()
    if is_bytes(type_) and not types.is_fixed_size_binary(type_):
        return pa.binary()
    if types.is_timestamp(type_):
        return pa.timestamp("us", type_.tz)
    if types.is_time(type_):
        return pa.time64("us")
    if types.is_map(type_):
        return pa.map_(_plain(type_.key_type), _plain(type_.item_type))
    if is_list(type_):
        return pa.list_(_plain(type_.value_type), getattr(type_, "list_size", -1))
    if types.is_struct(type_):
        return pa.struct([(field.name, _plain(field.type)) for field in type_])
    return type_


def _blank_columns(file: pq.ParquetFile) -> set[str]:
    """Return the columns with no values, in the type that pandas or Polars invents for those."""
    footer, schema = file.metadata, file.schema_arrow
    if b"pandas" in (footer.metadata or {}):
        suspects = {field.name for field in schema if field.type == pa.float64()}
    elif footer.created_by.startswith("Polars"):
        suspects = {field.name for field in schema if is_text(field.type)}
    else:
        return set()
    for group in map(footer.row_group, range(footer.num_row_groups)):
        suspects &= {
            chunk.path_in_schema
            for chunk in map(group.column, range(group.num_columns))
            if chunk.statistics and chunk.statistics.null_count == group.num_rows
        }
    return suspects if footer.num_rows else set()


def _open_parquet(stream: BinaryIO, max_bytes: int | None) -> Batches:
    file = pq.ParquetFile(
        stream,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        # Read as nanoseconds, Spark's 9999-12-31 would wrap around.
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_size(sum(group.total_byte_size for group in groups), max_bytes)
    # Where a file stores an Arrow schema, the footer's other keys are not in that schema.
    schema = file.schema_arrow.with_metadata(file.metadata.metadata or {})
    batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
    if not (blank := _blank_columns(file)):
        return schema, batches
    fields = [pa.field(f.name, pa.null()) if f.name in blank else f for f in schema]
    untyped = pa.schema(fields, schema.metadata)

    def without_types(batch: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(schema.names, batch.columns, strict=True)
        columns = [pa.nulls(len(batch)) if name in blank else values for name, values in pairs]
        return pa.RecordBatch.from_arrays(columns, schema=untyped)

    return untyped, map(without_types, batches)


def _open_arrow(stream: BinaryIO, _: int | None) -> Batches:
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if not has_footer:
        reader = pa.ipc.open_stream(borrow(stream), options=options)
        return reader.schema, iter(reader)
    file = pa.ipc.open_file(stream, options=options)
    return file.schema, map(file.get_batch, range(file.num_record_batches))


def _open_orc(stream: BinaryIO, _: int | None) -> Batches:
    file = orc.ORCFile(stream)
    # Java's writer uses the hybrid calendar by default, and Arrow does not say whether it did.
    schema = file.schema.with_metadata(_HYBRID if file.writer == "ORC_JAVA" else {})
    return schema, map(file.read_stripe, range(file.nstripes))


class _AvroSchemaWalker:
    """Finds the Arrow type for one Avro schema, and strips that schema of its logical types.

    fastavro then gives Arrow the raw numbers. Decimals keep their logical type.
    """

    def __init__(self) -> None:
        self._named: dict[str, tuple[Any, str, pa.DataType | None]] = {}
        self._columns = 0

    def type_of(self, schema: Any, space: str, depth: int) -> pa.DataType:
        # This limit also stops a type that contains itself.
        if depth > MAX_DEPTH + 1:
            raise ValueError(f"it {TOO_DEEP}")
        if isinstance(schema, list):
            return _union_type({self.type_of(branch, space, depth) for branch in schema})
        if isinstance(schema, str) and schema not in _AVRO_PRIMITIVE:
            schema, space, known = self._named.get(f"{space}.{schema}") or self._named[schema]
            return self.type_of(schema, space, depth) if known is None else known
        schema = {"type": schema} if isinstance(schema, str) else schema
        if schema["type"] == "array":
            return pa.list_(self.type_of(schema["items"], space, depth + 1))
        if schema["type"] == "map":
            return pa.map_(pa.string(), self.type_of(schema["values"], space, depth + 1))
        if schema["type"] not in ("record", "enum", "fixed"):
            return self._leaf(schema, space, depth)
        stated, _, name = schema["name"].rpartition(".")
        space = stated or schema.get("namespace", space)
        known = None if schema["type"] == "record" else self._leaf(schema, space, depth)
        self._named[f"{space}.{name}"] = schema, space, known
        return self._record(schema, space, depth) if known is None else known

    def _record(self, schema: Any, space: str, depth: int) -> pa.DataType:
        self._columns += len(schema["fields"])
        if self._columns > 2 * MAX_COLUMNS:
            raise ValueError(f"it {TOO_WIDE}")
        return pa.struct(
            [(f["name"], self.type_of(f["type"], space, depth + 1)) for f in schema["fields"]]
        )

    def _leaf(self, schema: Any, space: str, depth: int) -> pa.DataType:
        if schema.get("logicalType") == "decimal":
            return pa.decimal128(schema["precision"], schema.get("scale", 0))
        # Keep the logical type under another key, since a record used twice is walked twice.
        logical = schema.setdefault("meaning", schema.pop("logicalType", None))
        kind = schema["type"]
        if logical in _AVRO_LOGICAL:
            return _AVRO_LOGICAL[logical]
        if kind in ("enum", "fixed"):
            return pa.string() if kind == "enum" else pa.binary(schema["size"])
        is_primitive = isinstance(kind, str) and kind in _AVRO_PRIMITIVE
        return _AVRO_PRIMITIVE[kind] if is_primitive else self.type_of(kind, space, depth)


def _union_type(branches: set[pa.DataType]) -> pa.DataType:
    types = frozenset(branches - {pa.null()} or branches)
    if len(types) > 1 and types not in _AVRO_UNIONS:
        raise ValueError(f"no column holds a union of {' and '.join(sorted(map(str, types)))}")
    return _AVRO_UNIONS[types] if len(types) > 1 else next(iter(types))


def _open_avro(stream: BinaryIO, max_bytes: int | None) -> Batches:
    with _avro_errors():
        stream.seek(4)
        header = _read_avro(stream, {"type": "map", "values": "bytes"})
        written = json.loads(header["avro.schema"])
        row_type = _AvroSchemaWalker().type_of(written, "", 0)
        if not (pa.types.is_struct(row_type) and row_type.num_fields):
            raise ValueError("its values are not records with fields")
        codec = header.get("avro.codec", b"null").decode()
        blocks = _avro_blocks(stream, codec, min(max_bytes or MAX_RECORD_BYTES, MAX_RECORD_BYTES))
        batches = _avro_batches(blocks, fastavro.parse_schema(written), row_type)
        return pa.schema(row_type, header), batches


def _avro_batches(
    blocks: Iterator[tuple[int, bytes]], written: Any, row_type: pa.DataType
) -> Iterator[pa.RecordBatch]:
    rows, size_bytes = [], 0
    with _avro_errors():
        for count, block in blocks:
            records = BytesIO(block)
            for _ in range(count):
                start = records.tell()
                rows.append(_read_avro(records, written))
                size_bytes += records.tell() - start
                if size_bytes >= _BATCH_BYTES or len(rows) == _BATCH_ROWS:
                    yield pa.RecordBatch.from_struct_array(pa.array(rows, row_type))
                    rows, size_bytes = [], 0
            if records.tell() < len(block):
                raise ValueError("a block has more records than it counts")
        yield pa.RecordBatch.from_struct_array(pa.array(rows, row_type))


def _avro_blocks(stream: BinaryIO, codec: str, max_bytes: int) -> Iterator[tuple[int, bytes]]:
    sync = stream.read(_SYNC_BYTES)
    while stream.read(1):
        stream.seek(-1, 1)
        count, size_bytes = _read_avro(stream, "long"), _read_avro(stream, "long")
        check_size(size_bytes, max_bytes)
        packed, end = stream.read(max(size_bytes, 0)), stream.read(_SYNC_BYTES)
        if len(end) < _SYNC_BYTES:
            raise EOFError
        block = _decompress_block(packed, codec, max_bytes) if end == sync else None
        if block is None or not 0 <= count <= len(block):
            raise ValueError("a block is damaged")
        yield count, block


def _decompress_block(packed: bytes, codec: str, max_bytes: int) -> bytes | None:
    if codec == "null":
        return packed
    if codec == "deflate":
        block = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, max_bytes + 1)
        check_size(len(block), max_bytes)
        return block
    if codec == "snappy":  # The size comes first, as a varint, and Avro's checksum last.
        zigzag = _read_avro(BytesIO(packed), "long")
        size_bytes = (zigzag << 1) ^ (zigzag >> 63)
        check_size(size_bytes, max_bytes)
        block = pa.decompress(packed[:-4], size_bytes, "snappy", asbytes=True)
        return bytes(block) if zlib.crc32(block) == int.from_bytes(packed[-4:]) else None
    if codec not in _STREAM_CODECS:
        raise ValueError(f"its codec is {codec}; use deflate, snappy, zstandard, bzip2 or xz")
    return b"".join(decompress(BytesIO(packed), _STREAM_CODECS[codec], max_bytes))


@contextmanager
def _avro_errors() -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, OSError):
        raise
    except EOFError:
        raise CutShortError("the Avro data is cut short") from None
    except Exception as error:  # fastavro has no one class for bad data.
        raise InvalidInputError(f"not a readable Avro file: {error}") from error


_OPENERS = {"parquet": _open_parquet, "orc": _open_orc, "arrow": _open_arrow, "avro": _open_avro}
