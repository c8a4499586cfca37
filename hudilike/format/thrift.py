"""This module finds the integers in Thrift's compact protocol, in which Parquet describes itself.

Callers read or replace only a few of them, so a struct is parsed to their offsets.
"""

from collections.abc import Mapping
from typing import Any

from hudilike.format.avro.encode import varint

# By field number: the offset of an integer, a nested struct, or a list of either.
Struct = dict[int, Any]

_LAST_BOOLEAN, _BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 2, 3, 7, 8, 9, 12
# A list's head has this in place of a length that follows it.
_LONG_LIST = 15


def parse_struct(data: bytes | memoryview, at: int) -> tuple[Struct, int]:
    """Parse an intact struct that has no map or set. Return it, and its end offset."""
    fields: Struct = {}
    number = 0
    while head := data[at]:
        at += 1
        if head >> 4:
            number += head >> 4
        else:
            number, at = read_int(data, at), _read_varint(data, at)[1]
        if (kind := head & 15) > _LAST_BOOLEAN:
            fields[number], at = _parse_value(data, at, kind)
    return fields, at + 1


def read_int(data: bytes | memoryview, at: int) -> int:
    zigzag = _read_varint(data, at)[0]
    return zigzag >> 1 ^ -(zigzag & 1)


def replace_ints(data: bytes | memoryview, values: Mapping[int, int]) -> bytes:
    """Return the data with new values, which are not negative, for the integers at some offsets."""
    parts: list[bytes | memoryview] = []
    end = 0
    for at, value in sorted(values.items()):
        parts += data[end:at], varint(2 * value)
        end = _read_varint(data, at)[1]
    return b"".join([*parts, data[end:]])


def _parse_value(data: bytes | memoryview, at: int, kind: int) -> tuple[Any, int]:
    if _BYTE < kind < _DOUBLE:
        end = at
        while data[end] & 0x80:
            end += 1
        return at, end + 1
    if kind == _STRUCT:
        return parse_struct(data, at)
    if kind == _BINARY:
        size, at = _read_varint(data, at)
        return None, at + size
    if kind == _LIST:
        (count, kind), at, items = divmod(data[at], 16), at + 1, []
        if count == _LONG_LIST:
            count, at = _read_varint(data, at)
        for _ in range(count):
            item, at = _parse_value(data, at, kind)
            items.append(item)
        return items, at
    return None, at + (8 if kind == _DOUBLE else 1)


def _read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
