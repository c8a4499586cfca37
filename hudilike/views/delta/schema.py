"""This module maps a table's columns and zone maps to Delta's schema, protocol and statistics."""

import json
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
from pyarrow import types

from hudilike.format.avro import comment_of
from hudilike.schema import LOCAL_TIMESTAMP, TIMESTAMP, PhysicalSchema, TableMetadata, leaf_types
from hudilike.views.columns import Bounds, Json, read_bounds, without_times

# No client knows this writer feature, so the protocol forbids them all to write or to vacuum.
READ_ONLY = "hudilikeReadOnly"

_CONFIGURATION = {
    "delta.enableDeletionVectors": "true",
    # Only our cleans know which versions to keep.
    "delta.enableExpiredLogCleanup": "false",
    "delta.logRetentionDuration": "interval 5200 weeks",
    # This holds back a VACUUM that does not check the protocol.
    "delta.deletedFileRetentionDuration": "interval 5200 weeks",
}
_PRIMITIVES = {
    pa.bool_(): "boolean",
    pa.int32(): "integer",
    pa.int64(): "long",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.binary(): "binary",
    pa.date32(): "date",
    TIMESTAMP: "timestamp",
    LOCAL_TIMESTAMP: "timestamp_ntz",
}
# Readers may parse a bound as a double, which keeps this many digits.
_EXACT_DIGITS = 15


def columns_of(physical: PhysicalSchema) -> pa.Schema:
    """Return the view's columns. With no column mapping, they need the names that files have."""
    return pa.schema(list(without_times(physical.stored))[: len(physical.schema)])


def protocol_action(physical: PhysicalSchema, previous: Json | None) -> Json:
    """Return the protocol that these columns need. It never loses a feature."""
    features = {"deletionVectors", *(previous["readerFeatures"] if previous else ())}
    if LOCAL_TIMESTAMP in leaf_types(pa.struct(physical.stored)):
        features.add("timestampNtz")
    return {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": sorted(features),
        "writerFeatures": [*sorted(features), READ_ONLY],
    }


def metadata_action(metadata: TableMetadata) -> Json:
    """Describe the table as unpartitioned. Its files hold every column, and their bounds prune."""
    schema = _type_of(pa.struct(columns_of(metadata.physical)))
    for field, declared in zip(schema["fields"], metadata.schema, strict=True):
        if comment := comment_of(declared):
            field["metadata"] = {"comment": comment}
    return {
        "id": metadata.id,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps(schema, separators=(",", ":")),
        "partitionColumns": [],
        "configuration": _CONFIGURATION,
    }


def _type_of(stored: pa.DataType) -> Any:
    """Return the Delta type of a stored type, or None for one that only another program writes."""
    if types.is_struct(stored):
        fields = [
            {"name": field.name, "type": _type_of(field.type), "nullable": True, "metadata": {}}
            for field in stored
        ]
        return {"type": "struct", "fields": fields}
    if types.is_map(stored):
        key, value = _type_of(stored.key_type), _type_of(stored.item_type)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": True}
    if types.is_list(stored):
        return {"type": "array", "elementType": _type_of(stored.value_type), "containsNull": True}
    if types.is_decimal(stored):
        return f"decimal({stored.precision},{stored.scale})"
    return "binary" if types.is_fixed_size_binary(stored) else _PRIMITIVES.get(stored)


def has_types(found: pa.Schema, columns: pa.Schema) -> bool:
    """Return whether a file has these columns with just these types, or lacks them.

    Delta's readers widen no value, and Spark's matches names whatever their case.
    """
    wanted = {field.name.lower(): field for field in columns}
    pairs = ((field, wanted.get(field.name.lower())) for field in found)
    return all(
        (field.name, _type_of(field.type)) == (column.name, _type_of(column.type))
        for field, column in pairs
        if column is not None
    )


def statistics(bounds: Bounds, rows: int, columns: pa.Schema) -> str:
    """Return a file's statistics as JSON text. Its bounds may be wider than its live rows."""
    found: dict[str, list[str]] = {"minValues": [], "maxValues": [], "nullCount": []}
    for field in columns:
        low, high, nulls = read_bounds(bounds, field.name)
        texts = _bound(low, field.type, is_upper=False), _bound(high, field.type, is_upper=True)
        for entries, text in zip(found.values(), (*texts, nulls), strict=True):
            if text is not None:
                entries.append(f'"{field.name}":{text}')
    objects = ",".join(f'"{name}":{{{",".join(entries)}}}' for name, entries in found.items())
    return f'{{"numRecords":{rows},"tightBounds":false,{objects}}}'


def _bound(value: Any, type_: pa.DataType, *, is_upper: bool) -> str | None:
    """Return a bound as JSON. Floats have none, since a zone map does not tell of NaN."""
    if value is None:
        return None
    if types.is_integer(type_) or types.is_string(type_):
        return json.dumps(value, ensure_ascii=False)
    if types.is_decimal(type_) and abs(value) < 10**_EXACT_DIGITS:
        return f"{Decimal(value).scaleb(-type_.scale):f}"
    # A time beyond the years 1 to 9999 has no text that all readers parse.
    with suppress(OverflowError):
        if types.is_date(type_):
            return f'"{date(1970, 1, 1) + timedelta(days=value)}"'
        if types.is_timestamp(type_):
            # Delta's bounds are whole milliseconds.
            since = timedelta(milliseconds=-(-value // 1000) if is_upper else value // 1000)
            moment = datetime.fromisoformat("1970-01-01") + since
            return f'"{moment.isoformat(timespec="milliseconds")}{"Z" if type_.tz else ""}"'
    return None
