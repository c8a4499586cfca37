"""Log blocks: their bytes, their records and deletes, and what damage does to them."""

import datetime as dt
import io
import itertools
import json
import random
import struct
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import fastavro
import pyarrow as pa
import pytest

from hudilike.errors import CorruptTableError, UnsupportedError
from hudilike.format.avro import to_avro
from hudilike.format.avro.encode import BATCH_ROWS
from hudilike.format.log import (
    AvroRecords,
    Block,
    BlockType,
    Header,
    avro_blocks,
    decode_blocks,
    delete_blocks,
    encode_block,
    parquet_block,
    read_deletes,
    read_records,
)

INSTANT = "20260101000000000"
KEYS = pa.array(["a", "é"])
OPTIONAL = ["null", "string"]
BRANCHES = [
    *["null", "boolean", "int", "long", "float", "double", "bytes", "string"],
    {"type": "int", "logicalType": "date"},
    {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15},
    {"type": "long", "logicalType": "time-micros"},
    {"type": "long", "logicalType": "timestamp-micros"},
]


def rows(count, **columns):
    base = {
        "_hoodie_commit_time": pa.array([INSTANT] * count, pa.string()),
        "id": pa.array(range(count), pa.int64()),
        "tags": pa.array([["x"] * (n % 3) for n in range(count)], pa.list_(pa.string())),
    }
    return pa.table(base | columns)


def schema_of(table):
    return json.dumps(to_avro(table.schema, "row", "test"))


def as_avro(table):
    if not len(table):
        return Block(
            BlockType.AVRO_DATA, {0: INSTANT, 2: schema_of(table)}, struct.pack(">2i", 3, 0)
        )
    records = [AvroRecords.encode(table)]
    (block,) = decode_blocks(*avro_blocks(INSTANT, schema_of(table), records, [len(table)]))
    return block


def as_parquet(table):
    return parquet_block(INSTANT, schema_of(table), table)


def as_deletes(keys=KEYS, partition="p=1"):
    (block,) = decode_blocks(*delete_blocks(INSTANT, "{}", keys, [partition], [len(keys)]))
    return block


def ordered_deletes(branch, values):
    """Deletes of the keys "a" and "é" with ordering values, as other writers code them."""
    sink = io.BytesIO()
    fastavro.schemaless_writer(sink, "long", len(values))
    for key, value in zip(KEYS.to_pylist(), values, strict=True):
        for avro, part in [(OPTIONAL, key), (OPTIONAL, "p=1"), ("int", branch)]:
            fastavro.schemaless_writer(sink, avro, part)
        fastavro.schemaless_writer(sink, BRANCHES[branch], value)
    return raw_deletes(sink.getvalue() + b"\0")


def raw_deletes(datum):
    return Block(BlockType.DELETE, {0: INSTANT}, struct.pack(">ii", 3, len(datum)) + datum)


def fastavro_deletes(block):
    """Each delete as (key, partition, branch, value)."""

    def record(name, **types):
        fields = [{"name": field, "type": kind} for field, kind in types.items()]
        return {"type": "record", "name": name, "fields": fields}

    union = ["null", *(record(f"b{n}", value=kind) for n, kind in enumerate(BRANCHES[1:], 1))]
    item = record("delete", key=["null", "string"], path=["null", "string"], ordering=union)
    source = io.BytesIO(block.content[8:])
    found = fastavro.schemaless_reader(
        source, {"type": "array", "items": item}, return_record_name=True
    )
    assert not source.read()
    return [
        (d["key"], d["path"], int(d["ordering"][0][1:]), d["ordering"][1]["value"]) for d in found
    ]


def read_file(data):
    return [
        read_deletes(block) if block.type == BlockType.DELETE else read_records([block])[0]
        for block in decode_blocks(data)
    ]


def test_a_block_is_framed_as_hudi_frames_it():
    body = struct.pack(">5i2sq3si", 1, 4, 1, 0, 2, b"17", 3, b"abc", 0)
    expected = b"#HUDI#" + struct.pack(">q", 45) + body + struct.pack(">q", 51)
    assert encode_block(Block(BlockType.HFILE_DATA, {0: "17"}, b"abc")) == expected


def test_a_file_gives_back_its_blocks_without_copying_them():
    partial = Block(BlockType.AVRO_DATA, {0: "1", Header.IS_PARTIAL: "true", 99: "é"}, b"")
    blocks = [as_avro(rows(2)), as_deletes(), partial]
    data = b"".join(map(encode_block, blocks))
    decoded = decode_blocks(data)
    assert decoded == blocks
    assert [block.instant for block in decoded] == [INSTANT, INSTANT, "1"]
    assert [block.is_partial for block in decoded] == [False, False, True]
    assert decoded[0].content.obj is data


def test_an_empty_file_has_no_blocks():
    assert decode_blocks(b"") == []


def test_a_data_block_holds_a_count_and_length_prefixed_records():
    table = pa.table({"text": ["skipped", "ab", "", None]})[1:]
    assert as_avro(table).content == struct.pack(
        ">3i4si2si1s", 3, 3, 4, b"\2\4ab", 2, b"\2\0", 1, b"\0"
    )


def test_blocks_encoded_together_each_hold_their_own_rows():
    sizes = [0, 1, BATCH_ROWS - 1, 0, 2, 2 * BATCH_ROWS, 3, 0]
    table = pa.table({"id": range(sum(sizes))})
    batches = (table[at : at + BATCH_ROWS] for at in range(0, len(table), BATCH_ROWS))
    blocks = avro_blocks(INSTANT, schema_of(table), map(AvroRecords.encode, batches), sizes)
    starts = itertools.accumulate(sizes, initial=0)
    for data, start, size in zip(blocks, starts, sizes, strict=False):
        assert read_file(data) == ([table[start : start + size]] if size else [])


def test_each_block_is_read_in_order_and_in_its_own_schema():
    tables = [rows(3), rows(2, extra=[1.5, None]), rows(0), rows(4), rows(300), rows(1)]
    writers = [as_avro, as_avro, as_avro, as_parquet, as_avro, as_avro]
    blocks = [write(table) for write, table in zip(writers, tables, strict=True)]
    assert read_records(blocks) == tables
    assert read_records([]) == []


@pytest.mark.parametrize("write", [as_avro, as_parquet])
def test_only_the_columns_asked_for_are_read(write):
    table = rows(3)
    assert read_records([write(table)], ["tags", "absent", "id"]) == [table.select(["id", "tags"])]
    assert len(read_records([write(table)], [])[0]) == 3


@pytest.mark.parametrize("write", [as_avro, as_parquet])
def test_dictionary_and_nested_columns_are_read_in_their_stored_types(write):
    nested = pa.map_(pa.string(), pa.struct({"at": pa.timestamp("us", "UTC")}))
    table = rows(2, word=["a", "a"], nested=pa.array([{"k": {"at": 5}}, None], nested))
    coded = table.set_column(3, "word", table["word"].dictionary_encode())
    assert read_records([write(coded)]) == [table]


@pytest.mark.parametrize(
    "columns",
    [
        {"echo": [INSTANT] * 200},
        {"echo": [bytes(as_avro(rows(2)).content)] * 200},
        {"_hoodie_commit_time": [INSTANT[:-1] + str(n % 2) for n in range(200)]},
        {"_hoodie_commit_time": pa.nulls(200, pa.string())},
        # As many matches as records, but one of them in the wrong place.
        {"_hoodie_commit_time": [INSTANT] * 199 + ["0"], "echo": [INSTANT] + [""] * 199},
    ],
)
def test_records_are_found_wherever_the_commit_time_appears(columns):
    table = rows(200, **columns)
    assert read_records([as_avro(table)]) == [table]


def test_an_unconditional_delete_is_coded_as_spark_codes_it():
    block = as_deletes(pa.array(["TXN-002"]), "region=us")
    assert block.content == raw_deletes(b"\x02\x02\x0eTXN-002\x02\x12region=us\x04\0\0").content
    assert read_deletes(block).to_pylist() == [{"key": "TXN-002", "ordering": None}]


@pytest.mark.parametrize(
    ("branch", "kind", "values"),
    [
        (2, pa.int32(), [-(2**31), 7]),
        (3, pa.int64(), [0, 2**63 - 1]),
        (4, pa.float32(), [0.0, -1.5]),
        (5, pa.float64(), [0.0, 1e300]),
        (7, pa.string(), ["", "é"]),
        (8, pa.date32(), [dt.date(1970, 1, 1), dt.date(1, 1, 1)]),
        (9, pa.decimal128(5, 2), [Decimal(0), Decimal("-1.25")]),
        (9, pa.decimal128(38, 20), [Decimal("1e-15"), Decimal(1 - 10**15)]),
        (11, pa.timestamp("us", "UTC"), [dt.datetime(y, 1, 1, tzinfo=dt.UTC) for y in (1, 2026)]),
    ],
)
def test_a_delete_is_read_with_the_ordering_value_of_any_branch(branch, kind, values):
    found = read_deletes(ordered_deletes(branch, values))
    assert found["key"].to_pylist() == ["a", "é"]
    assert found["ordering"].cast(kind).to_pylist() == values


@pytest.mark.parametrize(
    ("branch", "kind"),
    [(2, pa.date32()), (3, pa.timestamp("us", "UTC")), (3, pa.int64()), (5, pa.float64())],
)
def test_a_delete_states_its_ordering_value_as_java_holds_it(branch, kind):
    data = delete_blocks(INSTANT, "{}", KEYS, ["p"], [2], pa.array([-1, 7], kind))
    assert fastavro_deletes(*decode_blocks(*data)) == [
        ("a", "p", branch, -1),
        ("é", "p", branch, 7),
    ]


def test_a_decimal_ordering_value_makes_a_delete_unconditional():
    data = delete_blocks(INSTANT, "{}", KEYS, ["p=1"], [2], pa.array([Decimal(1), Decimal(2)]))
    assert decode_blocks(*data) == [as_deletes()]


def test_delete_blocks_encoded_together_each_hold_their_own_keys():
    first, none, last = delete_blocks(INSTANT, "{}", pa.array("abc"), ["x", "y", "z"], [1, 0, 2])
    assert fastavro_deletes(*decode_blocks(first)) == [("a", "x", 2, 0)]
    assert none == b""
    assert fastavro_deletes(*decode_blocks(last)) == [("b", "z", 2, 0), ("c", "z", 2, 0)]


def test_a_delete_block_may_be_empty():
    block = raw_deletes(b"\0")
    assert fastavro_deletes(block) == []
    assert read_deletes(block).to_pydict() == {"key": [], "ordering": []}


def test_unconditional_deletes_may_share_a_block_with_ordered_ones():
    datum = b"\x06" + b"\x02\x02a\0\0" + b"\x02\x02b\0\x06\x0a" + b"\x02\x02c\0\x04\0" + b"\0"
    assert read_deletes(raw_deletes(datum)) == pa.table(
        {"key": ["a", "b", "c"], "ordering": [None, 5, None]}
    )


@pytest.mark.parametrize(
    "datum",
    [
        pytest.param(b"\x02\0\0\0\0", id="no key"),
        pytest.param(b"\x02\x02\x02a\0\x01\0", id="negative branch"),
        pytest.param(b"\x04\x02\x02a\0\x04\x02\x02\x02b\0\x06\x02\0", id="two types"),
        pytest.param(b"\0\0", id="trailing byte"),
    ],
)
def test_an_inconsistent_delete_block_is_corruption(datum):
    with pytest.raises(CorruptTableError):
        read_deletes(raw_deletes(datum))


def test_deletes_ordered_by_several_columns_are_unsupported():
    with pytest.raises(UnsupportedError):
        read_deletes(raw_deletes(b"\x02\x02\x02a\0\x18\0\0"))


def test_a_file_cut_anywhere_inside_a_block_is_corruption():
    data = encode_block(as_avro(rows(2)))
    for size in range(1, len(data)):
        with pytest.raises(CorruptTableError):
            decode_blocks(data[:size])


@pytest.mark.parametrize("at", [0, 6, 13, 17, 21, 22, 25, -1])
def test_a_wrong_magic_length_version_type_or_count_is_corruption(at):
    data = bytearray(encode_block(as_avro(rows(2))))
    data[at] ^= 0x80
    with pytest.raises(CorruptTableError):
        decode_blocks(bytes(data))


@pytest.mark.parametrize("count", [-1, 0, 199, 201, 2**31 - 1])
def test_a_wrong_record_count_is_corruption(count):
    block = as_avro(rows(200))
    with pytest.raises(CorruptTableError):
        read_records([replace(block, content=struct.pack(">ii", 3, count) + block.content[8:])])


@pytest.mark.parametrize("write", [as_avro, as_parquet])
@pytest.mark.parametrize(
    "schema", [None, "", "null", '"long"', pytest.param("[" * 9999, id="deep")]
)
def test_a_data_block_without_a_record_schema_is_corruption(write, schema):
    header = {0: INSTANT} | ({} if schema is None else {Header.SCHEMA: schema})
    with pytest.raises(CorruptTableError):
        read_records([replace(write(rows(1)), header=header)])


@pytest.mark.parametrize(
    "block",
    [as_avro(rows(3)), as_avro(rows(150)), as_parquet(rows(3)), ordered_deletes(3, [1, 300])],
    ids=["small", "large", "parquet", "deletes"],
)
def test_a_mutated_file_gives_valid_tables_or_a_corruption_error(block):
    intact, dice = encode_block(block), random.Random(0)
    for _ in range(400):
        data = bytearray(intact)
        for _ in range(dice.randint(1, 2)):
            data[dice.randrange(len(data))] = dice.choice([0, 1, 0x7F, 0xFF, dice.randrange(256)])
        with suppress(CorruptTableError):
            for table in read_file(bytes(data)):
                table.validate(full=True)
