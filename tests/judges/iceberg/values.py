"""Comparing an engine's rows with ours, by value."""

from datetime import UTC, datetime, time, timedelta

import pyarrow as pa
from pyarrow import types


def rows_by(engine, query):
    """Return a query's rows as dicts. Spark gives an Arrow table, and Trino dicts already."""
    rows = engine.sql(query)
    return rows.to_pylist() if isinstance(rows, pa.Table) else rows


def ids_by(engine, name, where="true"):
    return sorted(row["id"] for row in rows_by(engine, f"SELECT id FROM {name} WHERE {where}"))


def assert_rows(found, expected: pa.Table):
    def as_text(rows):
        plain = (_plain(row, pa.struct(expected.schema)) for row in rows)
        # As text, NaN equals NaN and -0.0 is not 0.0.
        return sorted(map(repr, plain))

    # Trino gives names in lower case.
    names = expected.column_names
    assert all(list(row) in (names, [name.lower() for name in names]) for row in found)
    assert as_text(found) == as_text(expected.to_pylist())


def _plain(value, type_):
    """Give a value one form, whether it is ours or as an engine reads it from the view."""
    if value is None:
        return None
    if types.is_map(type_):
        entries = value.items() if isinstance(value, dict) else map(_fields, value)
        return [(_plain(k, type_.key_type), _plain(v, type_.item_type)) for k, v in entries]
    if types.is_struct(type_):
        return [_plain(v, f.type) for v, f in zip(_fields(value), type_, strict=True)]
    if types.is_nested(type_):
        return [_plain(item, type_.value_type) for item in value]
    if isinstance(value, datetime):
        moment = value.astimezone(UTC) if value.tzinfo else value
        return moment.isoformat(timespec="microseconds").removesuffix("+00:00")
    if isinstance(value, time):
        since_midnight = datetime.combine(datetime.min, value) - datetime.min
        return since_midnight // timedelta(microseconds=1)
    if isinstance(value, timedelta):
        return pa.scalar(value, type_).value
    if types.is_decimal(type_):
        return f"{value:f}"
    return int(value) if types.is_integer(type_) else value


def _fields(struct):
    return list(struct.values() if isinstance(struct, dict) else struct)
