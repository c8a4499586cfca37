import random
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hudilike.errors import CorruptTableError, InvalidInputError
from hudilike.format.hfile import HFile, decode_hfile, encode_hfile

SCHEMA = '"bytes"'
CELLS = {"b": b"two", "é": b"", "a": b"one"}
TRAILER_BYTES = 4096
both_codecs = pytest.mark.parametrize("compress", [False, True])


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.text(), st.binary()), st.text(), st.booleans())
def test_cells_come_back_sorted_by_their_bytes(cells, schema, compress):
    file = decode_hfile(memoryview(encode_hfile(cells, schema, compress=compress)))
    assert file == HFile(cells, schema)
    assert list(file.cells) == sorted(cells, key=str.encode)


@both_codecs
def test_the_order_of_the_input_does_not_change_the_bytes(compress):
    backwards = dict(reversed(CELLS.items()))
    files = {encode_hfile(cells, SCHEMA, compress=compress) for cells in (CELLS, backwards)}
    assert len(files) == 1


def test_a_cell_has_the_layout_that_hudi_writes():
    cell = bytes.fromhex("0000000d 00000001 0001 6b 007fffffffffffffff04 76 00")
    header = b"DATABLK*" + struct.pack(">iiqBii", 27, 23, -1, 0, 16384, 56)
    assert encode_hfile({"k": b"v"}, SCHEMA).startswith(header + cell + bytes(4) + b"IDXROOT2")


@pytest.mark.parametrize(
    ("size", "prefix"), [(125, "7f 007d"), (126, "8f80 007e"), (254, "8e0100 00fe")]
)
def test_the_index_sizes_keys_with_hadoop_integers(size, prefix):
    index = encode_hfile({"k" * size: b""}, SCHEMA).split(b"IDXROOT2")[1]
    assert bytes.fromhex(prefix) + b"k" * size in index


@both_codecs
def test_a_large_file_has_several_data_blocks(compress):
    cells = {f"key{n}": bytes([n]) * 7000 for n in range(30)}
    data = encode_hfile(cells, SCHEMA, compress=compress)
    assert data.count(b"DATABLK*") == 3
    assert decode_hfile(data).cells == cells


def test_a_key_too_long_for_the_format_is_refused():
    with pytest.raises(InvalidInputError, match="32768 bytes"):
        encode_hfile({"k" * 32768: b""}, SCHEMA)


@both_codecs
def test_a_file_cut_short_is_corrupt(compress):
    data = encode_hfile(CELLS, SCHEMA, compress=compress)
    for size in range(len(data)):
        with pytest.raises(CorruptTableError):
            decode_hfile(data[:size])


def test_a_lost_data_block_is_noticed():
    with pytest.raises(CorruptTableError, match="number of cells"):
        decode_hfile(encode_hfile(CELLS, SCHEMA).replace(b"DATABLK*", b"DATABLK?"))


@pytest.mark.parametrize(("claimed", "cause"), [(10, "wrong size"), (2**31 - 1, "impossible size")])
def test_decompression_is_bounded(claimed, cause):
    data = bytearray(encode_hfile({"k": bytes(1_000_000)}, SCHEMA, compress=True))
    struct.pack_into(">i", data, 12, claimed)
    with pytest.raises(CorruptTableError, match=cause):
        decode_hfile(bytes(data))


@both_codecs
def test_mutated_bytes_give_a_value_or_corruption(compress):
    data = encode_hfile(CELLS, SCHEMA, compress=compress)
    dice = random.Random(1)
    for at in range(len(data) - TRAILER_BYTES + 100):
        for patch in (b"\0", b"\x80", b"\xff" * 12, b"\x7f\xff\xff\xff", dice.randbytes(1)):
            for rest in (data[at + len(patch) :], data[at:]):
                with suppress(CorruptTableError):
                    assert isinstance(decode_hfile(data[:at] + patch + rest), HFile)
