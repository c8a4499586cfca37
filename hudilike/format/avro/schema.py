"""This module builds Avro schemas from Arrow types, and parses them for the decoder."""

import json
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import pyarrow as pa

from hudilike.compat import cached_property
from hudilike.errors import CorruptTableError, UnsupportedError

# A few bytes of schema could otherwise demand any amount of memory: a null `fixed` still takes
# its full size in Arrow, and each level of references to named types can double the tree.
_MAX_FIXED_BYTES = 1 << 16
_MAX_NODES = 100_000

# An Arrow field has its comment under this key of its metadata, as in Spark. Avro calls it `doc`.
COMMENT = b"comment"


class Wire(Enum):
    """How a value is laid out in a record."""

    FIXED = auto()
    VARINT = auto()
    SIZED = auto()
    UNION = auto()
    RECORD = auto()
    REPEATED = auto()


@dataclass(frozen=True)
class Node:
    """One Avro type. A map is a repeated record of key and value."""

    wire: Wire
    type: pa.DataType
    children: tuple["Node", ...] = ()
    size_bytes: int = 0  # of a FIXED
    value_tag: int = 0  # the byte that selects a UNION's only child
    null_tag: int | None = None  # and the one that selects null
    symbols: tuple[str, ...] | None = None  # of an enum

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self.type, self.null_tag is not None or self.type == pa.null())

    @cached_property
    def node_count(self) -> int:
        return 1 + sum(child.node_count for child in self.children)

    @cached_property
    def takes_no_bytes(self) -> bool:
        if self.wire is Wire.RECORD:
            return all(child.takes_no_bytes for child in self.children)
        return self.wire is Wire.FIXED and not self.size_bytes


_PRIMITIVES = {
    "null": Node(Wire.FIXED, pa.null()),
    "boolean": Node(Wire.FIXED, pa.bool_(), size_bytes=1),
    "int": Node(Wire.VARINT, pa.int32()),
    "long": Node(Wire.VARINT, pa.int64()),
    "float": Node(Wire.FIXED, pa.float32(), size_bytes=4),
    "double": Node(Wire.FIXED, pa.float64(), size_bytes=8),
    "string": Node(Wire.SIZED, pa.string()),
    "bytes": Node(Wire.SIZED, pa.binary()),
}
_LOGICAL_TYPES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    ("long", "timestamp-millis"): pa.timestamp("ms", "UTC"),
    ("long", "timestamp-micros"): pa.timestamp("us", "UTC"),
    ("long", "timestamp-nanos"): pa.timestamp("ns", "UTC"),
    ("long", "local-timestamp-millis"): pa.timestamp("ms"),
    ("long", "local-timestamp-micros"): pa.timestamp("us"),
    ("long", "local-timestamp-nanos"): pa.timestamp("ns"),
}
_PRIMITIVE_NAMES = {node.type: name for name, node in _PRIMITIVES.items() if name != "null"}
_LOGICAL_NAMES = {kind: names for names, kind in _LOGICAL_TYPES.items()}


def to_avro(schema: pa.Schema, name: str, namespace: str) -> dict[str, Any]:
    """Build the Avro record for a schema. Nested types are named for their path, as in Spark."""
    avro = _record(schema, name, namespace)
    parse(avro)  # Refuses what could be written but not read back.
    return avro


def to_arrow(avro: dict[str, Any]) -> pa.Schema:
    """Return the Arrow schema in which records of this Avro schema are decoded."""
    fields = zip(parse(avro).type.fields, avro["fields"], strict=True)
    return pa.schema(
        field.with_metadata({COMMENT: str(stated["doc"])}) if stated.get("doc") else field
        for field, stated in fields
    )


def comment_of(field: pa.Field) -> str:
    return str((field.metadata or {}).get(COMMENT, b"").decode(errors="replace"))


def parse(avro: dict[str, Any]) -> Node:
    try:
        return _parse_json(json.dumps(avro))
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise CorruptTableError(f"invalid Avro schema ({error!r})") from error


def decimal_size_bytes(precision: int) -> int:
    """Return the fewest bytes that hold every signed number of this many digits."""
    largest: int = 10**precision - 1
    return largest.bit_length() // 8 + 1


def _record(fields: pa.Schema | pa.StructType, name: str, namespace: str) -> dict[str, Any]:
    path = _full_name(name, namespace)
    members = [
        {"name": field.name, "type": _field_type(field, field.name, path)}
        | ({"default": None} if field.nullable else {})
        | ({"doc": comment} if (comment := comment_of(field)) else {})
        for field in fields
    ]
    return {"type": "record", "name": name, "namespace": namespace, "fields": members}


def _field_type(field: pa.Field, name: str, namespace: str) -> Any:
    avro = _value_type(field.type, name, namespace)
    return ["null", avro] if field.nullable else avro


def _value_type(kind: pa.DataType, name: str, namespace: str) -> Any:
    if kind in _PRIMITIVE_NAMES:
        return _PRIMITIVE_NAMES[kind]
    if kind in _LOGICAL_NAMES:
        primitive, logical = _LOGICAL_NAMES[kind]
        return {"type": primitive, "logicalType": logical}
    if pa.types.is_dictionary(kind):
        return _value_type(kind.value_type, name, namespace)
    if pa.types.is_struct(kind):
        return _record(kind, name, namespace)
    if pa.types.is_list(kind):
        return {"type": "array", "items": _field_type(kind.value_field, name, namespace)}
    if pa.types.is_map(kind) and kind.key_type == pa.string():
        return {"type": "map", "values": _field_type(kind.item_field, name, namespace)}
    fixed = {"type": "fixed", "name": "fixed", "namespace": _full_name(name, namespace)}
    if pa.types.is_fixed_size_binary(kind):
        return fixed | {"size": kind.byte_width}
    if pa.types.is_decimal128(kind) and 0 <= kind.scale <= kind.precision:
        return fixed | {
            "size": decimal_size_bytes(kind.precision),
            "logicalType": "decimal",
            "precision": kind.precision,
            "scale": kind.scale,
        }
    raise UnsupportedError(f"field {name!r}: Avro has no type for {kind}")


def _full_name(name: str, namespace: str) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name


@lru_cache(maxsize=128)
def _parse_json(text: str) -> Node:
    node = _Parser().parse(json.loads(text), "")
    if node.wire is not Wire.RECORD:
        raise ValueError("not a record")
    return node


class _Parser:
    def __init__(self) -> None:
        self._named: dict[str, Node | None] = {}  # None while the definition is still open

    def parse(self, avro: Any, namespace: str) -> Node:
        match avro:
            case str():
                return _PRIMITIVES.get(avro) or self._look_up(avro, namespace)
            case list():
                return self._union(avro, namespace)
            case {"type": "record" | "enum" | "fixed"}:
                return self._define(avro, namespace)
            case {"type": "array"}:
                item = self.parse(avro["items"], namespace)
                if item.takes_no_bytes:  # Nothing would bound its count.
                    raise UnsupportedError(f"cannot store a list of non-null {item.type}")
                return Node(Wire.REPEATED, pa.list_(item.field("element")), (item,))
            case {"type": "map"}:
                key, value = _PRIMITIVES["string"], self.parse(avro["values"], namespace)
                kind = pa.map_(key.type, value.field("value"))
                entry = Node(Wire.RECORD, kind.field(0).type, (key, value))
                return Node(Wire.REPEATED, kind, (entry,))
            case _:
                return _with_logical_type(self.parse(avro["type"], namespace), avro)

    def _look_up(self, name: str, namespace: str) -> Node:
        full_name = _full_name(name, namespace)
        node = self._named[full_name if full_name in self._named else name]
        if node is None:
            raise UnsupportedError(f"cannot read the recursive Avro type {name!r}")
        return node

    def _union(self, branches: list[Any], namespace: str) -> Node:
        nodes = {2 * index: self.parse(avro, namespace) for index, avro in enumerate(branches)}
        nulls = [tag for tag, node in nodes.items() if node.type == pa.null()]
        values = [tag for tag in nodes if tag not in nulls]
        if len(nulls) > 1 or any(node.wire is Wire.UNION for node in nodes.values()):
            raise ValueError("malformed union")
        if len(values) > 1:
            raise UnsupportedError("cannot read an Avro union of several types other than null")
        tag = (values or nulls)[0]
        null_tag = nulls[0] if nulls and values else None
        return Node(Wire.UNION, nodes[tag].type, (nodes[tag],), value_tag=tag, null_tag=null_tag)

    def _define(self, avro: Any, namespace: str) -> Node:
        name = _full_name(_text(avro["name"]), _text(avro.get("namespace", namespace) or ""))
        self._named[name] = None
        if avro["type"] == "record":
            node = self._record(avro["fields"], name.rpartition(".")[0])
        elif avro["type"] == "enum":
            node = Node(Wire.VARINT, pa.string(), symbols=tuple(map(_text, avro["symbols"])))
        else:
            size = _natural(avro["size"])
            if size > _MAX_FIXED_BYTES:
                raise UnsupportedError(f"fixed-size binary is limited to {_MAX_FIXED_BYTES} bytes")
            node = _with_logical_type(Node(Wire.FIXED, pa.binary(size), size_bytes=size), avro)
        self._named[name] = node
        return node

    def _record(self, fields: list[Any], namespace: str) -> Node:
        members = {_text(field["name"]): self.parse(field["type"], namespace) for field in fields}
        if len(members) != len(fields):
            raise ValueError("repeated field name")
        if sum(node.node_count for node in members.values()) > _MAX_NODES:
            raise UnsupportedError(f"a schema is limited to {_MAX_NODES} nested types")
        kind = pa.struct([node.field(name) for name, node in members.items()])
        return Node(Wire.RECORD, kind, tuple(members.values()))


def _with_logical_type(node: Node, avro: Any) -> Node:
    logical = avro.get("logicalType")
    if logical == "decimal" and avro["type"] in ("bytes", "fixed"):
        precision, scale = _natural(avro["precision"]), _natural(avro.get("scale", 0))
        if scale > precision:
            raise ValueError("decimal scale above its precision")
        if precision > 38 or node.size_bytes > 16:
            raise UnsupportedError("decimals are limited to 38 digits in 16 bytes")
        return replace(node, type=pa.decimal128(precision, scale))
    # The specification has readers ignore logical types that they do not know.
    return replace(node, type=_LOGICAL_TYPES.get((avro["type"], logical), node.type))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value.encode().decode()  # JSON can spell lone surrogates, which Arrow cannot hold.


def _natural(value: object) -> int:
    if type(value) is not int or value < 0:
        raise TypeError("expected a whole number")
    return value
