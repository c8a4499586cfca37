"""Casts Arrow data to a table's types. A value that the cast would change is refused."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from hudilike.batch.errors import CastError, convert_chunks, refusing, within_value
from hudilike.batch.parse import all_true, parse, truncates, zone_cast_error
from hudilike.errors import InvalidInputError
from hudilike.format.meta_columns import DELETED
from hudilike.schema import (
    children,
    input_schema,
    is_bytes,
    is_list,
    is_moment,
    is_nested,
    is_number,
    is_text,
    positions,
    resolve,
)

_FRACTION_BITS = {16: 11, 32: 24, 64: 53}
_DAY_US = 86_400_000_000


def nulls(count: int, type_: pa.DataType) -> pa.Array:
    """Return an array of nulls that Parquet accepts."""
    # `pa.nulls` also puts nulls in a struct's required fields, which Parquet refuses.
    return (
        pa.array([None], type_).take(np.zeros(count, int))
        if is_nested(type_)
        else pa.nulls(count, type_)
    )


def shared_nulls(count: int) -> Callable[[pa.DataType], pa.Array]:
    """Return a source of null columns. Those of one type are one array, however many there are."""
    return cache(partial(nulls, count))


def spread(values: pa.Array, valid: pa.Array) -> pa.Array:
    """Place the values where `valid` is true, with nulls between them."""
    if len(values) == len(valid):
        return values
    mask = valid.to_numpy(zero_copy_only=False)
    places = np.where(mask, np.cumsum(mask) - 1, len(values))
    return pa.concat_arrays([values, nulls(1, values.type)]).take(places)


def as_list(array: pa.Array) -> pa.Array:
    """Return a map as the list of its entries, and a list as it is."""
    return array.view(pa.list_(array.type.field(0))) if types.is_map(array.type) else array


def build_lists(lengths: Sequence[int], items: pa.Array, target: pa.DataType) -> pa.Array:
    """Build lists or maps, none of them null, from their lengths and all their items."""
    _check_nulls(items, target.field(0))
    if types.is_fixed_size_list(target):
        if np.any(np.not_equal(lengths, target.list_size)):
            raise CastError(f"does not have {target.list_size} items")
        return pa.Array.from_buffers(target, len(lengths), [None], children=[items])
    with refusing("is too large"):
        width = pa.int64() if types.is_large_list(target) else pa.int32()
        offsets = pa.array(np.append(0, np.cumsum(lengths, dtype=np.int64)), width)
    buffers = [None, offsets.buffers()[1]]
    return pa.Array.from_buffers(target, len(lengths), buffers, children=[items])


def build_structs(count: int, columns: dict[str, pa.Array], target: pa.DataType) -> pa.Array:
    """Build structs, none of them null. A field with no entry in `columns` is null."""
    arrays = [columns[f.name] if f.name in columns else nulls(count, f.type) for f in target]
    for array, field in zip(arrays, target, strict=True):
        _check_nulls(array, field)
    return pa.Array.from_buffers(target, count, [None], children=arrays)


def fields_for(names: Sequence[str], target: pa.DataType) -> list[pa.Field]:
    """Return the field of the struct that each name means."""
    meanings = resolve(names, [field.name for field in target])
    if None in meanings:
        raise CastError(f"has the unknown field {names[meanings.index(None)]!r}")
    if len(set(meanings)) < len(meanings):
        raise CastError("has a field twice")
    return [target.field(name) for name in meanings]


def _check_nulls(array: pa.Array, field: pa.Field) -> None:
    if array.null_count and not field.nullable:
        raise CastError(f"has a null {field.name!r}, which the type forbids")


def cast_array(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Return the same values in the target type. Raise `CastError` if any would change."""
    if array.type == target and not _needs_checks(target):
        return array
    array = decoded(array)
    source = array.type
    if array.null_count == len(array):
        return nulls(len(array), target)
    if types.is_null(target):
        raise CastError("goes where the column has no type yet; declare one with --schema")
    if (is_text(source) or is_bytes(source)) and (is_text(target) or is_bytes(target)):
        with refusing("is not UTF-8 text" if is_text(target) else f"does not fit {target}"):
            return array.cast(target)
    if is_text(source):
        return cast_array(parse(array, target), target)
    if is_number(source) and is_number(target):
        return _cast_numbers(array, target)
    if is_moment(source) and is_moment(target):
        return _cast_moments(array, target)
    if types.is_time(source) and types.is_time(target):
        return _rescale(_to_microseconds(array, pa.time64("us")), target)
    if types.is_duration(source) and types.is_duration(target):
        return _rescale(array, target)
    if types.is_interval(source) and types.is_duration(target):
        return _rescale(_interval_to_duration(array), target)
    if types.is_struct(source) and types.is_struct(target):
        return _cast_structs(array, target)
    if _is_sequence(source) and _is_sequence(target):
        return _cast_sequences(array, target)
    if _is_empty_mapping(array, target):
        return _cast_empty_mappings(array, target)
    if source == target:
        return array
    raise CastError(f"cannot be stored as {target}")


def decoded(array: pa.Array) -> pa.Array:
    """Return the plain values of a dictionary, run-end, view or extension array."""
    source = array.type
    if isinstance(source, pa.BaseExtensionType):
        is_boolean = source.extension_name == "arrow.bool8"
        return array.storage.cast(pa.bool_()) if is_boolean else decoded(array.storage)
    if types.is_dictionary(source):
        return decoded(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(source):
        runs = pa.RunEndEncodedArray.from_arrays(array.run_ends, pa.arange(0, len(array.values)))
        return decoded(array.values).take(pc.run_end_decode(runs.slice(array.offset, len(array))))
    if types.is_string_view(source):
        return array.cast(pa.large_string())
    if types.is_binary_view(source):
        return array.cast(pa.large_binary())
    return array


def _needs_checks(type_: pa.DataType) -> bool:
    """Return whether Arrow lets an array of this type hold values that the table cannot."""
    if types.is_timestamp(type_) or types.is_time(type_):
        return bool(type_.unit == "ns")
    parts = children(type_)
    required = parts[1:] if types.is_map(type_) else parts  # Arrow itself checks a map's keys.
    return any(not f.nullable for f in required) or any(_needs_checks(f.type) for f in parts)


def _is_sequence(type_: pa.DataType) -> bool:
    return is_list(type_) or bool(types.is_map(type_))


def _is_empty_mapping(array: pa.Array, target: pa.DataType) -> bool:
    """Return whether the values have no entries, and the target is a map or struct for them."""
    source = array.type
    if is_list(source):  # Polars holds a map as a list.
        return target == pa.struct([]) and not len(array.flatten())
    if not all(types.is_struct(type_) or types.is_map(type_) for type_ in (source, target)):
        return False
    return not len(as_list(array).flatten() if types.is_map(source) else source)


def _cast_empty_mappings(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Cast empty dicts, which stand equally for empty maps and for structs of nulls."""
    empty = pa.array([[]], target) if types.is_map(target) else build_structs(1, {}, target)
    valid = array.is_valid()
    return spread(empty.take(pa.repeat(0, valid.true_count)), valid)


def _cast_numbers(array: pa.Array, target: pa.DataType) -> pa.Array:
    source = array.type
    if types.is_integer(source) and types.is_integer(target):
        with refusing(f"is out of range for {target}"):
            return array.cast(target)
    if types.is_floating(source) and types.is_floating(target):
        return _cast_floats(array.cast(pa.float64()), target)
    if types.is_floating(source) and types.is_integer(target):
        return _floats_to_integers(
            array.cast(pa.float64()), _FRACTION_BITS[source.bit_width], target
        )
    # Text is the one exact form that integers, decimals and floats share.
    return cast_array(array.cast(pa.string()), target)


def _cast_floats(doubles: pa.Array, target: pa.DataType) -> pa.Array:
    narrow = doubles.cast(target, safe=False)
    changed = pc.and_not(pc.not_equal(narrow.cast(pa.float64()), doubles), pc.is_nan(doubles))
    printed = narrow.filter(changed).cast(pa.string()).cast(pa.float64())
    if not all_true(pc.equal(printed, doubles.filter(changed))):
        raise CastError(
            f"would lose digits as float{target.bit_width}; round it, or widen the column with "
            "input of the type float64"
        )
    return narrow


def _floats_to_integers(doubles: pa.Array, fraction_bits: int, target: pa.DataType) -> pa.Array:
    if not all_true(pc.equal(pc.floor(doubles), doubles)):
        raise CastError("is not a whole number")
    # Above this size several integers share one float, so it may be a rounded id.
    if not all_true(pc.less(pc.abs(doubles), 2.0**fraction_bits)):
        raise CastError("is a float too large to stand for one integer")
    return cast_array(doubles.cast(pa.int64()), target)


def _cast_moments(array: pa.Array, target: pa.DataType) -> pa.Array:
    zone = getattr(target, "tz", None)
    if bool(getattr(array.type, "tz", None)) != bool(zone):
        raise zone_cast_error(target)
    if types.is_date(array.type):
        array = array.cast(pa.date64()).view(pa.timestamp("ms"))
    stamps = _to_microseconds(array, pa.timestamp("us", zone))
    if types.is_timestamp(target):
        return _rescale(stamps, target)
    dates = stamps.cast(target)
    if not all_true(pc.equal(dates.cast(stamps.type), stamps)):
        raise CastError("has a time of day, but the column holds dates")
    return dates


def _to_microseconds(array: pa.Array, target: pa.DataType) -> pa.Array:
    if array.type.unit == "ns" and truncates.get():
        counts = array.view(pa.int64())
        floored = counts.fill_null(0).to_numpy() // 1000
        return pc.if_else(counts.is_valid(), floored, None).view(target)
    with refusing("is finer than a microsecond" if array.type.unit == "ns" else "is out of range"):
        return array.cast(target)


def _rescale(array: pa.Array, target: pa.DataType) -> pa.Array:
    with refusing(f"does not fit {target}"):
        return array.cast(target)


def _interval_to_duration(array: pa.Array) -> pa.Array:
    """Convert intervals, which is how DuckDB returns durations."""
    intervals = array.to_pylist()
    if any(interval and interval.months for interval in intervals):
        raise CastError("has months, which have no fixed length")
    if any(interval and interval.nanoseconds % 1000 for interval in intervals):
        raise CastError("is finer than a microsecond")
    with refusing("is out of range"):
        counts = [i and i.days * _DAY_US + i.nanoseconds // 1000 for i in intervals]
        return pa.array(counts, pa.duration("us"))


def _cast_structs(array: pa.Array, target: pa.DataType) -> pa.Array:
    fields = fields_for([field.name for field in array.type], target)
    valid = array.is_valid()
    with within_value():
        columns = {
            field.name: cast_array(column, field.type).filter(valid)
            for field, column in zip(fields, array.flatten(), strict=True)
        }
    return spread(build_structs(len(array) - array.null_count, columns, target), valid)


def _cast_sequences(array: pa.Array, target: pa.DataType) -> pa.Array:
    lists = as_list(array)
    items, item_type = lists.flatten(), target.field(0).type
    if types.is_map(array.type) and types.is_map(target):
        # Libraries give different names to a map's key and value fields.
        items = pa.StructArray.from_arrays(items.flatten(), [field.name for field in item_type])
    with within_value():
        items = cast_array(items, item_type)
    lengths = pc.list_value_length(lists).drop_null().to_numpy()
    return spread(build_lists(lengths, items, target), array.is_valid())


def cast_table(table: pa.Table, schema: pa.Schema, first_row: int = 0) -> pa.Table:
    """Return the rows with exactly the schema's columns, all nullable, and then `DELETED`.

    Raise `InvalidInputError` for the first value that would change. Errors count rows from
    `first_row`, the number of input rows before this table.
    """
    found = positions(table.column_names, schema)
    wanted = input_schema(schema)
    columns, errors, absent = [], [], shared_nulls(len(table))
    for field in wanted:
        if field.name not in found:
            columns.append(absent(field.type))
            continue
        column = table.column(found[field.name])
        try:
            if column.type != field.type or _needs_checks(field.type):
                column = convert_chunks(cast_array, column, field.type, field.name, first_row)
            columns.append(column)
        except InvalidInputError as error:
            errors.append(error)
    if errors:
        raise min(errors, key=lambda error: error.row or 0)
    is_marked = DELETED in found
    columns[-1] = columns[-1].fill_null(False) if is_marked else pa.repeat(False, len(table))
    return pa.Table.from_arrays(columns, schema=wanted)
