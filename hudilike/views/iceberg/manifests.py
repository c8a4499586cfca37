"""This module encodes manifests and manifest lists, as dicts with the specification's names."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import fastavro

from hudilike.errors import CorruptTableError
from hudilike.views.columns import Json
from hudilike.views.iceberg.schema import PartitionSpec, SpecField, encode_value

DATA, DELETES = 0, 1
EXISTING, ADDED, DELETED = 0, 1, 2

_STATUSES = {"added": ADDED, "existing": EXISTING, "deleted": DELETED}


def _required(id_: int, name: str, type_: Any) -> Json:
    return {"name": name, "type": type_, "field-id": id_}


def _optional(id_: int, name: str, type_: Any) -> Json:
    return {**_required(id_, name, ["null", type_]), "default": None}


def _record(name: str, *fields: Json) -> Json:
    return {"type": "record", "name": name, "fields": list(fields)}


def _by_column(id_: int, name: str, key_id: int, type_: str) -> Json:
    key, value = _required(key_id, "key", "int"), _required(key_id + 1, "value", type_)
    pair = _record(f"k{key_id}_v{key_id + 1}", key, value)
    return _optional(id_, name, {"type": "array", "logicalType": "map", "items": pair})


_SUMMARY = _record(
    "r508",
    _required(509, "contains_null", "boolean"),
    _optional(518, "contains_nan", "boolean"),
    _optional(510, "lower_bound", "bytes"),
    _optional(511, "upper_bound", "bytes"),
)
_MANIFEST_FILE = _record(
    "manifest_file",
    _required(500, "manifest_path", "string"),
    _required(501, "manifest_length", "long"),
    _required(502, "partition_spec_id", "int"),
    _required(517, "content", "int"),
    _required(515, "sequence_number", "long"),
    _required(516, "min_sequence_number", "long"),
    _required(503, "added_snapshot_id", "long"),
    *(_required(id_, f"{name}_files_count", "int") for id_, name in enumerate(_STATUSES, 504)),
    *(_required(id_, f"{name}_rows_count", "long") for id_, name in enumerate(_STATUSES, 512)),
    _optional(507, "partitions", {"type": "array", "items": _SUMMARY, "element-id": 508}),
)


@lru_cache(64)
def _entry_schema(spec: PartitionSpec) -> Any:
    date = {"type": "int", "logicalType": "date"}
    partition = (_optional(f.id, f.name, date if f.kind == "date" else f.kind) for f in spec.fields)
    data_file = _record(
        "r2",
        _required(134, "content", "int"),
        _required(100, "file_path", "string"),
        _required(101, "file_format", "string"),
        _required(102, "partition", _record("r102", *partition)),
        _required(103, "record_count", "long"),
        _required(104, "file_size_in_bytes", "long"),
        _by_column(109, "value_counts", 119, "long"),
        _by_column(110, "null_value_counts", 121, "long"),
        _by_column(125, "lower_bounds", 126, "bytes"),
        _by_column(128, "upper_bounds", 129, "bytes"),
        _optional(143, "referenced_data_file", "string"),
    )
    entry = _record(
        "manifest_entry",
        _required(0, "status", "int"),
        _optional(1, "snapshot_id", "long"),
        _optional(3, "sequence_number", "long"),
        _optional(4, "file_sequence_number", "long"),
        _required(2, "data_file", data_file),
    )
    return fastavro.parse_schema(entry)


def encode_manifest(
    entries: Sequence[Json], content: int, schema: Json, spec: PartitionSpec
) -> bytes:
    header = {
        "schema": json.dumps(schema),
        "schema-id": schema["schema-id"],
        "partition-spec": json.dumps(spec.to_json()["fields"]),
        "partition-spec-id": spec.id,
        "content": "deletes" if content == DELETES else "data",
    }
    return _encode(_entry_schema(spec), map(_name_branches, entries), header)


def _name_branches(entry: Json) -> Json:
    """Say that each list is one, or fastavro would check all its items to choose a branch."""
    file = entry["data_file"]
    lists = {name: ("array", value) for name, value in file.items() if isinstance(value, list)}
    return entry | {"data_file": file | lists}


def summarize(entries: Sequence[Json], spec: PartitionSpec) -> Json:
    """Return what a manifest list says of a manifest's entries."""
    summary: Json = {
        "partition_spec_id": spec.id,
        "min_sequence_number": min(entry["sequence_number"] for entry in entries),
        "partitions": [_range(field, entries) for field in spec.fields],
    }
    for name, status in _STATUSES.items():
        rows = [e["data_file"]["record_count"] for e in entries if e["status"] == status]
        summary |= {f"{name}_files_count": len(rows), f"{name}_rows_count": sum(rows)}
    return summary


def encode_manifest_list(manifests: Sequence[Json], snapshot_id: int, sequence: int) -> bytes:
    header = {"snapshot-id": snapshot_id, "sequence-number": sequence}
    return _encode(_MANIFEST_FILE, manifests, header)


def decode(data: bytes) -> list[Json]:
    """Decode a manifest or manifest list. Dates stay numbers, since Python's end in 9999."""
    try:
        blocks: Any = fastavro.block_reader(io.BytesIO(data))
        schema = _parse_plain(blocks.metadata["avro.schema"])
        records: list[Any] = [
            fastavro.schemaless_reader(block.bytes_, schema, None)
            for block in blocks
            for _ in range(block.num_records)
        ]
    except Exception as error:  # fastavro has no error type of its own for bad bytes.
        raise CorruptTableError("it is not a whole Avro file") from error
    return records


def _range(field: SpecField, entries: Sequence[Json]) -> Json:
    values = {entry["data_file"]["partition"][field.name] for entry in entries}
    return {
        "contains_null": False,
        "contains_nan": False,
        "lower_bound": encode_value(min(values), field.kind),
        "upper_bound": encode_value(max(values), field.kind),
    }


def _encode(schema: Json, records: Iterable[Json], header: Mapping[str, object]) -> bytes:
    sink = io.BytesIO()
    metadata = {name: str(value) for name, value in {**header, "format-version": 2}.items()}
    fastavro.writer(sink, schema, records, codec="deflate", metadata=metadata)
    return sink.getvalue()


@lru_cache(64)
def _parse_plain(schema_json: str) -> Any:
    return fastavro.parse_schema(json.loads(schema_json, object_hook=_drop_logical_type))


def _drop_logical_type(type_: Json) -> Json:
    return {name: value for name, value in type_.items() if name != "logicalType"}
