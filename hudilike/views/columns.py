"""The types and bounds of a table's columns, as every view shows them."""

from typing import Any

import pyarrow as pa
from pyarrow import types

from hudilike.txlog.zone_maps import ZoneMap, column_names

Json = dict[str, Any]
# A file's zone map as plain values, with times and decimals as integers.
Bounds = dict[str, Any]


def without_times(stored: pa.Schema) -> pa.Schema:
    """Return the schema with times as microseconds, since Spark has no type for them."""

    def convert(type_: pa.DataType) -> pa.DataType:
        if types.is_struct(type_):
            return pa.struct((field.name, convert(field.type)) for field in type_)
        if types.is_map(type_):
            return pa.map_(type_.key_type, convert(type_.item_type))
        if types.is_list(type_):
            return pa.list_(convert(type_.value_type))
        return pa.int64() if types.is_time(type_) else type_

    return pa.schema((field.name, convert(field.type)) for field in stored)


def plain_bounds(zones: ZoneMap) -> Bounds:
    return {name: _plain(scalar) for name, scalar in zones.items()}


def read_bounds(bounds: Bounds, stored_name: str) -> tuple[Any, Any, int | None]:
    """Return a column's minimum, maximum and null count."""
    low, high, nulls = map(bounds.get, column_names(stored_name))
    return low, high, nulls


def _plain(scalar: pa.Scalar) -> Any:
    if not scalar.is_valid:
        return None
    if types.is_decimal(scalar.type):
        # Decimal arithmetic would round to 28 digits.
        numerator, denominator = scalar.as_py().as_integer_ratio()
        return numerator * 10**scalar.type.scale // denominator
    return scalar.value if types.is_temporal(scalar.type) else scalar.as_py()
