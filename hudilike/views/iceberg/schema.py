"""This module maps a table's columns, partitions and zone maps to their Iceberg counterparts."""

import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from hudilike.format.avro import comment_of
from hudilike.schema import LOCAL_TIMESTAMP, TIMESTAMP, PhysicalSchema, TableMetadata, avro_names
from hudilike.views.columns import Bounds, Json, read_bounds, without_times

NAME_MAPPING = "schema.name-mapping.default"

_PRIMITIVES = {
    pa.bool_(): "boolean",
    pa.int32(): "int",
    pa.int64(): "long",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.binary(): "binary",
    pa.date32(): "date",
    # This includes naive timestamps: the files say UTC, and DuckDB would otherwise shift them.
    TIMESTAMP: "timestamptz",
    LOCAL_TIMESTAMP: "timestamp",
}

_FORMATS = {"boolean": "<?", "int": "<i", "date": "<i", "float": "<f", "double": "<d"}

FIRST_FIELD_ID = 1000

_UNITS = {"year": "Y", "month": "M", "day": "D", "hour": "h"}


@dataclass(frozen=True)
class Column:
    id: int
    # A primitive's Iceberg type, or else `struct`, `list` or `map`.
    kind: str


@dataclass(frozen=True)
class ViewSchema:
    """The view's Iceberg schema, and the name mapping that gives field ids to base files."""

    schema: Json
    # The mapping also covers Hudi's meta columns, and columns that only older schemas have.
    mapping: list[Json]
    last_id: int
    by_stored_name: dict[str, Column]

    @classmethod
    def of(cls, physical: PhysicalSchema, previous: Json | None) -> "ViewSchema":
        """Build the schema. A stored name keeps its id, unless it returns as an unrelated type."""
        schemas = previous["schemas"] if previous else []
        mapping = json.loads(previous["properties"][NAME_MAPPING]) if previous else []
        ids = _FieldIds(schemas, previous["last-column-id"] if previous else 0)
        struct = ids.struct(list(physical.schema), list(without_times(physical.stored)), mapping)
        visible = dict(zip(physical.stored.names, struct["fields"], strict=False))
        for field in physical.with_meta:
            if field.name not in visible:
                ids.claim(field.name, kind_of(field.type), mapping)
        same = (s["schema-id"] for s in schemas if s["fields"] == struct["fields"])
        schema = {**struct, "schema-id": next(same, len(schemas))}
        columns = {name: Column(f["id"], _kind(f["type"])) for name, f in visible.items()}
        return cls(schema, mapping, ids.last, columns)

    def can_read(self, schema: Json) -> bool:
        """Whether the mapping still finds all the fields of an older schema."""
        return {column.id for column in _descendants(schema)} <= set(_mapped_ids(self.mapping))


class _FieldIds:
    """Assigns field ids, walking the declared and stored types and extending the name mapping."""

    def __init__(self, schemas: Sequence[Json], last: int) -> None:
        self.last = last
        # Types only widen, so the newest schema that has an id has its widest type.
        self._kinds = {c.id: c.kind for schema in schemas for c in _descendants(schema)}

    def struct(self, declared: list[pa.Field], stored: list[pa.Field], mapping: list[Json]) -> Json:
        fields = []
        for ours, field in zip(declared, stored, strict=False):
            id_, type_ = self._field(field.name, ours.type, field.type, mapping)
            doc = {"doc": comment} if (comment := comment_of(ours)) else {}
            fields.append({"id": id_, "name": ours.name, "required": False, "type": type_, **doc})
        return {"type": "struct", "fields": fields}

    def claim(self, name: str, kind: str, mapping: list[Json]) -> tuple[Json, str]:
        """Find or add a name's entry in the mapping. Return it with the field's new type."""
        # DuckDB ignores letter case in the mapping, so only one spelling of a name may be in it.
        for entry in [e for e in mapping if e["names"][0].lower() == name.lower()]:
            # A restore may narrow a column, but Iceberg cannot, so the field keeps the wider type.
            widest = promote(self._kinds.get(entry["field-id"], kind), kind)
            if widest and entry["names"] == [name]:
                return entry, widest
            mapping.remove(entry)
        self.last += 1
        mapping.append({"field-id": self.last, "names": [name]})
        return mapping[-1], kind

    def _field(
        self, name: str, declared: pa.DataType, stored: pa.DataType, mapping: list[Json]
    ) -> tuple[int, Json | str]:
        entry, kind = self.claim(name, kind_of(stored), mapping)
        if not types.is_nested(stored):
            return entry["field-id"], kind
        return entry["field-id"], self._nested(declared, stored, entry.setdefault("fields", []))

    def _nested(self, declared: pa.DataType, stored: pa.DataType, mapping: list[Json]) -> Json:
        if types.is_struct(stored):
            return self.struct(list(declared), list(stored), mapping)
        if types.is_map(stored):
            key_id, key = self._field("key", declared.key_type, stored.key_type, mapping)
            id_, value = self._field("value", declared.item_type, stored.item_type, mapping)
            keys = {"type": "map", "key-id": key_id, "key": key}
            return {**keys, "value-id": id_, "value": value, "value-required": False}
        # The first field of a map that is stored as a list is its struct of key and value.
        id_, element = self._field("element", declared.field(0).type, stored.value_type, mapping)
        return {"type": "list", "element-id": id_, "element": element, "element-required": False}


def kind_of(stored: pa.DataType) -> str:
    """Return the Iceberg type for a stored type, or "" if there is none."""
    if types.is_decimal(stored):
        return f"decimal({stored.precision}, {stored.scale})"
    if types.is_fixed_size_binary(stored):
        return f"fixed[{stored.byte_width}]"
    if types.is_nested(stored):
        return "struct" if types.is_struct(stored) else "map" if types.is_map(stored) else "list"
    return _PRIMITIVES.get(stored, "")


def promote(one: str, other: str) -> str | None:
    """Return the type to which Iceberg can promote the other, or None if neither can be."""
    pair = sorted({one, other}, key=lambda kind: (len(kind), kind))
    same_scale = all(k.startswith("decimal") for k in pair) and one.split()[1] == other.split()[1]
    promotes = len(pair) == 1 or same_scale or pair in (["int", "long"], ["float", "double"])
    return pair[-1] if promotes else None


def _kind(type_: Json | str) -> str:
    return type_ if isinstance(type_, str) else type_["type"]


def _descendants(type_: Json | str) -> Iterator[Column]:
    if isinstance(type_, dict):
        children = [(field["id"], field["type"]) for field in type_.get("fields", ())]
        children += [
            (type_[f"{n}-id"], type_[n]) for n in ("element", "key", "value") if n in type_
        ]
        for id_, child in children:
            yield Column(id_, _kind(child))
            yield from _descendants(child)


def _mapped_ids(mapping: Sequence[Json]) -> Iterator[int]:
    for entry in mapping:
        yield entry["field-id"]
        yield from _mapped_ids(entry.get("fields", ()))


def statistics(bounds: Bounds, rows: int, columns: Mapping[str, Column]) -> Json:
    found: dict[str, dict[int, Any]] = {
        name: {} for name in ("value_counts", "null_value_counts", "lower_bounds", "upper_bounds")
    }
    for name, column in columns.items():
        low, high, nulls = read_bounds(bounds, name)
        if nulls is not None:
            found["value_counts"][column.id] = rows
            found["null_value_counts"][column.id] = nulls
        if isinstance(low, float):
            # A zone map does not tell of NaNs, which engines sort above every number.
            # Nor does it know the sign of a zero, and Spark answers `min` from the lower bound.
            low, high = None if math.isnan(low) or low == 0 else low, None
        for side, value in (("lower_bounds", low), ("upper_bounds", high)):
            if value is not None:
                found[side][column.id] = encode_value(value, column.kind)
    return {name: to_pairs(values) for name, values in found.items()}


def to_pairs(values: Mapping[int, Any]) -> list[Json]:
    """Express a map as a list of pairs, since Avro's own maps take only text keys."""
    return [{"key": key, "value": value} for key, value in values.items()]


def encode_value(value: Any, kind: str) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if kind.startswith("decimal"):
        return int(value).to_bytes(max(value, ~value).bit_length() // 8 + 1, signed=True)
    return struct.pack(_FORMATS.get(kind, "<q"), value)


@dataclass(frozen=True)
class SpecField:
    id: int
    name: str
    transform: str
    source: Column
    stored_name: str

    @property
    def kind(self) -> str:
        """The Iceberg type of its values."""
        return {"identity": self.source.kind, "day": "date"}.get(self.transform, "int")

    def apply(self, value: Any) -> Any:
        if self.transform == "identity":
            return value
        moment = np.array(value, f"datetime64[{'D' if self.source.kind == 'date' else 'us'}]")
        return int(moment.astype(f"datetime64[{_UNITS[self.transform]}]").astype(np.int64))


@dataclass(frozen=True)
class PartitionSpec:
    id: int
    fields: tuple[SpecField, ...] = ()

    @classmethod
    def of(cls, metadata: TableMetadata, columns: ViewSchema) -> "PartitionSpec":
        fields: list[SpecField] = []
        for field, name in zip(metadata.partition_by, metadata.partition_names, strict=True):
            stored_name = metadata.physical.stored_name(field.column)
            source = columns.by_stored_name[stored_name]
            same = {f.transform for f in metadata.partition_by if f.column == field.column}
            finest = [None, *(unit for unit in _UNITS if unit in same)][-1]
            # Iceberg allows one time transform a column. Column bounds prune for omitted fields.
            if field.transform in (None, finest) and not source.kind.startswith("decimal"):
                others = set(metadata.schema.names) - {None if field.transform else field.column}
                (name,) = avro_names([name], taken=[*others, *(f.name for f in fields)])
                transform = field.transform or "identity"
                fields.append(
                    SpecField(FIRST_FIELD_ID + len(fields), name, transform, source, stored_name)
                )
        return cls(1, tuple(fields)) if fields else UNPARTITIONED

    def to_json(self) -> Json:
        fields = [
            {"source-id": f.source.id, "field-id": f.id, "name": f.name, "transform": f.transform}
            for f in self.fields
        ]
        return {"spec-id": self.id, "fields": fields}

    def partition_of(self, bounds: Bounds) -> Json:
        """Return the partition values that all of a file's rows share, or {} if there are none.

        The folder does not tell: null and empty text share one, as may any values in an adopted
        table.
        """
        values: Json = {}
        for field in self.fields:
            low, high, nulls = read_bounds(bounds, field.stored_name)
            # PyIceberg fails on some filters if a partition value is null.
            if nulls != 0 or None in (low, high) or field.apply(low) != field.apply(high):
                return {}
            # DuckDB puts times before 1970 into another partition, and would skip the file.
            if field.transform != "identity" and low < 0:
                return {}
            values[field.name] = field.apply(low)
        return values


UNPARTITIONED = PartitionSpec(0)
