"""Hudi's `HoodieDeleteRecordList`: an array of key, partition and ordering value.

The ordering value is a union of many types, which the general codec does not handle.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from hudilike.errors import CorruptTableError, UnsupportedError
from hudilike.format.avro.buffers import Longs, from_numpy, offsets_of
from hudilike.format.avro.cursors import Cursor
from hudilike.format.avro.decode import decode_records
from hudilike.format.avro.encode import encode_records
from hudilike.format.avro.schema import parse

_NULL, _INT, _ARRAY = 0, 2, 12
_ORDERING_TYPES: list[Any] = [
    "null",
    "boolean",
    "int",
    "long",
    "float",
    "double",
    "bytes",
    "string",
    {"type": "int", "logicalType": "date"},
    {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15},
    {"type": "long", "logicalType": "time-micros"},
    {"type": "long", "logicalType": "timestamp-micros"},
]
# Java fails on comparing the branches of dates, timestamps and decimals with a row's value. It
# holds a row's date or timestamp as a plain number, so those take the branch of that number.
_WRITTEN_BRANCHES = {
    pa.int32(): _INT,
    pa.date32(): _INT,
    pa.int64(): 3,
    pa.timestamp("us"): 3,
    pa.timestamp("us", "UTC"): 3,
    pa.float32(): 4,
    pa.float64(): 5,
    pa.string(): 7,
}


def _record(**types: Any) -> dict[str, Any]:
    fields = [{"name": name, "type": avro} for name, avro in types.items()]
    return {"type": "record", "name": "HoodieDeleteRecord", "fields": fields}


_IDENTITY = _record(key=["null", "string"], partition=["null", "string"])
_ORDERINGS = [_record(ordering=avro) for avro in _ORDERING_TYPES]


def encode_deletes(
    keys: pa.Array, partitions: Sequence[str], sizes: Sequence[int], ordering: pa.Array | None
) -> list[bytes]:
    """For each partition, a datum that deletes so many keys. All use one ordering branch."""
    codes = from_numpy(pa.int32(), np.arange(len(sizes), dtype=np.int32).repeat(sizes))
    paths = pa.DictionaryArray.from_arrays(codes, pa.array(partitions, pa.string()), safe=False)
    records = _encode([keys, paths], _ordering_columns(ordering, len(keys)))
    counts = _encode([], [from_numpy(pa.int64(), np.array(sizes, np.int64))]).to_pylist()
    data, cuts = records.buffers()[2], offsets_of(records)[list(accumulate(sizes, initial=0))]
    return [
        b"".join([count, data[start:end], b"\0"]) if end > start else b"\0"
        for count, (start, end) in zip(counts, pairwise(cuts.tolist()), strict=True)
    ]


def decode_deletes(datum: memoryview) -> pa.Table:
    """The columns `key` and `ordering`, which has the null type if no delete has a value."""
    starts, middles, branches, values, ends = _locate(datum).T
    data = np.frombuffer(datum, np.uint8)
    keys = decode_records(data, starts, middles, _IDENTITY, ["key"])["key"]
    if keys.null_count:
        raise CorruptTableError("a delete has no key")

    valued = branches != _NULL
    ints = np.flatnonzero(branches == _INT)
    valued[ints] = data[values[ints]] != 0  # The int 0 stands for no ordering value.
    used = np.unique(branches[valued]).tolist() or [_NULL]
    if len(used) > 1:
        raise CorruptTableError("a delete block mixes ordering values of several types")
    ordering = decode_records(data, values[valued], ends[valued], _ORDERINGS[used[0]])["ordering"]
    ordering = ordering.take(from_numpy(pa.int64(), valued.cumsum() - 1, valued))
    return pa.Table.from_arrays([keys, ordering], ["key", "ordering"])


def _repeat(value: int, rows: int) -> pa.Array:
    return from_numpy(pa.int32(), np.full(rows, value, np.int32))


def _encode(optional: list[pa.Array], required: list[pa.Array]) -> pa.Array:
    columns = optional + required
    fields = [pa.field(str(n), array.type, n < len(optional)) for n, array in enumerate(columns)]
    return encode_records(pa.Table.from_arrays(columns, schema=pa.schema(fields)))


def _ordering_columns(ordering: pa.Array | None, rows: int) -> list[pa.Array]:
    """The ordering union as plain columns. A branch number is coded like an int."""
    if ordering is not None and ordering.type in _WRITTEN_BRANCHES:
        return [_repeat(_WRITTEN_BRANCHES[ordering.type], rows), ordering]
    return [_repeat(_INT, rows), _repeat(0, rows)]


def _locate(datum: memoryview) -> Longs:
    """For each delete: its start, the end of its partition, its branch, its value and its end."""
    identity, orderings = parse(_IDENTITY), [parse(avro) for avro in _ORDERINGS]
    cursor = Cursor(datum, 0)
    found = []
    while count := cursor.block_count():
        for _ in range(count):
            start = cursor.at
            cursor.skip(identity)
            middle, branch, value = cursor.at, cursor.long(), cursor.at
            if branch == _ARRAY:
                raise UnsupportedError("cannot read deletes that are ordered by several columns")
            if not 0 <= branch < len(orderings):
                raise CorruptTableError("invalid Avro union branch")
            cursor.skip(orderings[branch])
            found.append((start, middle, branch, value, cursor.at))
    if cursor.at != len(datum):
        raise CorruptTableError("a delete block has bytes after its last delete")
    return np.array(found, np.int64).reshape(-1, 5)
