"""Maps the user's columns to the names and types under which files store them.

Hudi describes its files in Avro, which allows fewer names and types than Arrow does.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyarrow import types

from hudilike.compat import cached_property
from hudilike.errors import InvalidInputError, UnsupportedError
from hudilike.format.avro import COMMENT, comment_of
from hudilike.format.meta_columns import DELETED, META_COLUMNS
from hudilike.schema.types import MAX_PRECISION, is_list, map_children

TIMESTAMP, LOCAL_TIMESTAMP = pa.timestamp("us", "UTC"), pa.timestamp("us")

_WIDER = {
    pa.int8(): pa.int32(),
    pa.int16(): pa.int32(),
    pa.uint8(): pa.int32(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.large_string(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.date64(): pa.date32(),
}
_AS_THEY_ARE = (
    pa.bool_(),
    pa.int32(),
    pa.int64(),
    pa.float32(),
    pa.float64(),
    pa.string(),
    pa.binary(),
    pa.date32(),
)


@dataclass(frozen=True)
class PhysicalSchema:
    """A table's columns as the user declared them (`schema`) and as files hold them."""

    schema: pa.Schema
    # The same columns in the same order, then those derived for partitioning.
    stored: pa.Schema
    # The columns whose timestamps with no zone are stored with none, as Spark's `timestamp_ntz`.
    local: Collection[str] = ()
    # Whether the files also have Hudi's delete flag as a column, in which no row is deleted.
    has_delete_column: bool = False

    @cached_property
    def without_meta(self) -> pa.Schema:
        """The schema that Hudi's readers know the table by."""
        flag = [(DELETED, pa.bool_())] if self.has_delete_column else []
        return pa.schema([*self.stored, *flag])

    @cached_property
    def with_meta(self) -> pa.Schema:
        """The schema of base files and log records."""
        return pa.schema([*((name, pa.string()) for name in META_COLUMNS), *self.without_meta])

    def constants(self, rows: int) -> dict[str, pa.Array]:
        """Return the columns that follow the stored ones in a file."""
        return {DELETED: pa.repeat(False, rows)} if self.has_delete_column else {}

    @cached_property
    def visible(self) -> pa.Schema:
        """The columns that a scan can be asked for."""
        return pa.schema([*((name, pa.string()) for name in META_COLUMNS), *self.schema])

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return dict(zip(self.visible.names, self.with_meta.names, strict=False))

    def stored_name(self, column: str) -> str:
        return self._stored_names[column]

    def stored_fields(self, columns: Iterable[str]) -> pa.Schema:
        return pa.schema([self.with_meta.field(self.stored_name(column)) for column in columns])

    def store(self, values: pa.Array, column: str) -> pa.Array:
        stored = self.stored.field(self.stored_name(column)).type
        if values.type == stored:
            return values
        widened, avro = self._steps(column)
        return values.cast(widened).view(avro).cast(stored)

    def restore(self, values: pa.Array, column: str) -> pa.Array:
        original = self.visible.field(column).type
        if values.type == original:
            return values
        widened, avro = self._steps(column)
        return values.cast(avro).view(widened).cast(original)

    def _steps(self, column: str) -> tuple[pa.DataType, pa.DataType]:
        """Return the two types between a column's declared and stored ones.

        The first is the nearest that Avro has, and the second is the same with Avro's field names.
        """
        widened = _nearest_avro_type(self.schema.field(column).type, is_local=column in self.local)
        return widened, _avro_type(widened, column)

    def restore_rows(self, rows: pa.Table, columns: Sequence[str]) -> pa.Table:
        """Return the named columns of stored rows, as the user declared them."""
        if not columns:
            return rows.select([])
        schema = pa.schema(map(self.visible.field, columns))
        arrays = []
        for field in schema:
            chunks = rows[self.stored_name(field.name)].chunks
            restored = [self.restore(chunk, field.name) for chunk in chunks]
            arrays.append(pa.chunked_array(restored, field.type))
        return pa.Table.from_arrays(arrays, schema=schema)


def stored_schema(
    schema: pa.Schema,
    derived: Sequence[str],
    local: Collection[str],
    exact: Collection[str],
    fixed: Mapping[str, str],
) -> pa.Schema:
    """Return the columns as they are stored.

    Those in `local` keep timestamps with no zone, and those in `exact` keep Avro's times and
    fixed-size binary, which are otherwise replaced for Spark's sake. Those in `fixed` have the
    stored names that it gives.
    """

    def stored(field: pa.Field) -> pa.DataType:
        avro = _avro_type(_nearest_avro_type(field.type, is_local=field.name in local), field.name)
        return avro if field.name in exact else _spark_type(avro)

    free = (name for name in schema.names if name not in fixed)
    names = iter(avro_names(free, taken=[*META_COLUMNS, DELETED, *derived, *fixed.values()]))
    fields = (
        pa.field(fixed.get(field.name) or next(names), stored(field), metadata=field.metadata)
        for field in schema
    )
    return pa.schema([*fields, *((name, pa.string()) for name in derived)])


def leaf_types(type_: pa.DataType) -> list[pa.DataType]:
    children = [type_.field(child).type for child in range(type_.num_fields)]
    return [leaf for child in children for leaf in leaf_types(child)] or [type_]


def table_schema(schema: pa.Schema) -> pa.Schema:
    """Return a new table's schema, without Hudi's columns and in-memory encodings.

    Of all metadata, only the columns' comments are kept.
    """
    fields = [field for field in schema if field.name not in (*META_COLUMNS, DELETED)]
    _refuse_duplicates([field.name for field in fields], "the schema")
    return pa.schema(pa.field(f.name, plain_type(f.type), f.nullable, _comment(f)) for f in fields)


def _comment(field: pa.Field) -> dict[bytes, str] | None:
    return {COMMENT: text} if (text := comment_of(field)) else None


def avro_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Return valid Avro names that differ by more than case. Later names change no earlier one."""
    used, result = {name.lower() for name in taken}, []
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_x{ord(match[0]):X}", name)
        stem = candidate = stem if re.match(r"[A-Za-z_]", stem) else f"_{stem}"
        suffix = 1
        while candidate.lower() in used:
            suffix += 1
            candidate = f"{stem}_{suffix}"
        used.add(candidate.lower())
        result.append(candidate)
    return result


def plain_type(type_: pa.DataType) -> pa.DataType:
    """Return the type without its in-memory encodings."""
    if types.is_dictionary(type_) or types.is_run_end_encoded(type_):
        return plain_type(type_.value_type)
    if isinstance(type_, pa.BaseExtensionType):
        is_boolean = type_.extension_name == "arrow.bool8"
        return pa.bool_() if is_boolean else plain_type(type_.storage_type)
    if types.is_nested(type_):
        return map_children(type_, plain_type)
    if types.is_timestamp(type_) and type_.tz:
        _check_zone(type_)
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(type_, type_)


def _check_zone(type_: pa.DataType) -> None:
    try:
        pa.array([0], type_).cast(pa.string())
    except pa.ArrowInvalid:
        raise InvalidInputError(f"{type_.tz!r} is not a known time zone") from None


def _nearest_avro_type(type_: pa.DataType, *, is_local: bool) -> pa.DataType:
    """Return the nearest type that Avro has, under the user's names."""
    if is_list(type_):
        return pa.list_(_nearest_avro_type(type_.value_type, is_local=is_local))
    if types.is_nested(type_):
        return map_children(type_, partial(_nearest_avro_type, is_local=is_local))
    if types.is_timestamp(type_):
        return LOCAL_TIMESTAMP if is_local and type_.tz is None else TIMESTAMP
    if types.is_time(type_):
        return pa.time64("us")
    if types.is_duration(type_):
        return pa.int64()
    if types.is_decimal(type_) and type_.precision <= MAX_PRECISION:
        return pa.decimal128(type_.precision, type_.scale)
    return _WIDER.get(type_, type_)


def _spark_type(type_: pa.DataType) -> pa.DataType:
    """Replace times, which Spark cannot read, and fixed-size binary, which it cannot write."""
    if types.is_time(type_):
        return pa.int64()
    return pa.binary() if types.is_fixed_size_binary(type_) else map_children(type_, _spark_type)


def _avro_type(type_: pa.DataType, column: str) -> pa.DataType:
    """Return a widened type with names and maps that Avro allows."""
    if types.is_map(type_) and type_.key_type != pa.string():
        # Avro's maps have text keys only.
        type_ = pa.list_(pa.struct([("key", type_.key_type), ("value", type_.item_type)]))
    if types.is_struct(type_) and type_.num_fields:
        _refuse_duplicates(type_.names, f"column {column!r}")
        children = [_avro_type(field.type, column) for field in type_]
        return pa.struct(zip(avro_names(type_.names), children, strict=True))
    if types.is_map(type_) or types.is_list(type_):
        return map_children(type_, lambda child: _avro_type(child, column))
    if (
        type_ in (*_AS_THEY_ARE, TIMESTAMP, LOCAL_TIMESTAMP, pa.time64("us"))
        or (types.is_fixed_size_binary(type_) and type_.byte_width > 0)
        or (types.is_decimal128(type_) and 0 <= type_.scale <= type_.precision)
    ):
        return type_
    raise UnsupportedError(f"column {column!r}: a Hudi table cannot hold the type {type_}")


def _refuse_duplicates(names: Sequence[str], where: str) -> None:
    if len(set(names)) < len(names):
        ((twice, _),) = Counter(names).most_common(1)
        raise InvalidInputError(f"{where} has the name {twice!r} twice")
