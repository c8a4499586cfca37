"""Row groups that are encoded apart and joined give the file that one writer would."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudilike.format import thrift
from hudilike.runtime import Sizes
from hudilike.write import parquet


def row_group(start, count):
    numbers = range(start, start + count)
    columns = {
        # These texts go into the footer as bounds, and look like its fields of offsets.
        "text": ["&\x08&\x08\x00" * (n % 3) or None for n in numbers],
        "price": pa.array([Decimal(n) for n in numbers], pa.decimal128(15, 2)),
        "items": [[{"n": n, "on": n % 2 == 0}] * (n % 3) for n in numbers],
        "nothing": pa.nulls(count, pa.int32()),
        **{f"n{more}": [n * 7919**2 % (3 + more**6) for n in numbers] for more in range(16)},
    }
    return pa.table(columns)


@pytest.mark.parametrize("counts", [[3], [3, 3], [3] * 17, [9000, 3, 9000]])
def test_a_joined_file_has_the_bytes_of_one_writers_file(counts, monkeypatch):
    monkeypatch.setattr(parquet, "CORES", 3)
    groups = [row_group(*each) for each in enumerate(counts)]

    def encode(memory_bytes):
        footer = {}

        def then_footer():
            yield from groups
            footer["late"] = "value"

        return parquet.encode_parquet(then_footer(), footer, Sizes(memory_bytes=memory_bytes))

    def without_page_table(file):
        tail = int.from_bytes(file.data[-8:-4], "little") + 8
        return file.data[: -file.footer_size] + file.data[-tail:]

    joined = encode(16 << 30)
    # A tight budget has no room for row groups side by side.
    monkeypatch.delattr(parquet, "_join")
    whole = encode(1)
    assert without_page_table(joined) == without_page_table(whole)
    assert joined.chunk_checksums == whole.chunk_checksums
    assert joined.metadata.metadata[b"late"] == b"value"
    assert pq.read_table(pa.BufferReader(joined.data)) == pa.concat_tables(groups)


def test_a_field_far_from_the_last_one_has_its_number_spelt_out():
    # Field 1 is true, field 2 a double, field 100 the number -3, and field 101 a list of 64.
    data = b"\x11\x17" + bytes(8) + b"\x06\xc8\x01\x05" + b"\x19\x15\x80\x01" + b"\0"
    fields, end = thrift.parse_struct(data + b"rest", 0)
    assert end == len(data)
    assert [thrift.read_int(data, at) for at in (fields[100], *fields[101])] == [-3, 64]
    changed = thrift.replace_ints(data, {fields[101][0]: 1, fields[100]: 64})
    assert changed == data[:13] + b"\x80\x01\x19\x15\x02\0"
