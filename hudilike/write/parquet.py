"""This module encodes Parquet that is quick to write and that Spark reads correctly.

pyarrow writes a file on one core. So if cores and memory are free, row groups are encoded side by
side, each as a file of its own, and those files are joined.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from hudilike.format import thrift
from hudilike.format.log import GREGORIAN_FOOTER
from hudilike.format.meta_columns import (
    COMMIT_TIME,
    DELETED,
    FILE_NAME,
    PARTITION_PATH,
    RECORD_KEY,
    SEQNO,
)
from hudilike.format.pages import Pages, encode_page_table
from hudilike.memory import release_if_tight
from hudilike.pool import CORES, POOL, run_in_order
from hudilike.read.base_files import TAIL_BYTES, chunk_span, leaf_paths
from hudilike.runtime import Sizes

_SAMPLE_ROWS = 2048
# Pages are small, since reading one key decodes a page of each column.
_PAGE_ROWS = 8192
_BATCH_BYTES = 4 << 20
# Writes are gathered, since each one to a Python file waits for the interpreter's lock.
_BUFFER_BYTES = 1 << 20
# A smaller file gets no page table, since reading whole chunks of it costs little.
_PAGED_BYTES = 128 << 10
# These columns get no statistics: nobody filters on them, and statistics of text are costly.
_UNFILTERED = (SEQNO, RECORD_KEY, PARTITION_PATH, FILE_NAME)
# No look-up reads these columns, so a write need not find their pages.
_UNPAGED = (COMMIT_TIME, PARTITION_PATH, FILE_NAME, DELETED)

_MAGIC = b"PAR1"
# Field numbers in Parquet's FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_ROW_GROUPS = 4
_COLUMNS, _GROUP_OFFSET, _ORDINAL = 1, 5, 7
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_DATA_OFFSET, _DICTIONARY_OFFSET = 9, 11

# This has an entry for each file that the process is encoding.
_under_way: set[object] = set()


@dataclass(frozen=True)
class EncodedFile:
    """A Parquet file with its page table, and what a commit record says about its bytes."""

    data: bytes
    metadata: pq.FileMetaData
    # The footer counts from the start of the page table, so that its checksum covers both.
    footer_size: int
    chunk_checksums: bytes


@dataclass(frozen=True)
class _Layout:
    """Where the parts of a file lie."""

    # The footer runs from here to the end of the file.
    footer_at: int
    footer: bytes
    metadata: pq.FileMetaData
    pages: list[Pages]

    @classmethod
    def of(cls, data: memoryview) -> "_Layout":
        at = len(data) - TAIL_BYTES - int.from_bytes(data[-TAIL_BYTES : -len(_MAGIC)], "little")
        metadata, pages = pq.read_metadata(pa.BufferReader(footer := bytes(data[at:]))), []
        is_paged, paths = len(data) >= _PAGED_BYTES, leaf_paths(metadata)
        for number in range(metadata.num_row_groups):
            rows = metadata.row_group(number).num_rows
            for leaf, path in enumerate(paths):
                chunk = data[chunk_span(metadata, number, leaf)]
                until = rows if is_paged and len(path) == 1 and path[0] not in _UNPAGED else 0
                pages.append(Pages.find(chunk, rows, until).with_checksums(chunk))
        return cls(at, footer, metadata, pages)


@dataclass
class _KeptOpen:
    """Passes writes on to a file that outlives Arrow's stream, which closes what it wraps."""

    file: io.BytesIO
    closed: bool = False

    def write(self, data: bytes) -> int:
        return self.file.write(data)

    def close(self) -> None:
        self.closed = True


def encode_parquet(
    row_groups: Iterator[pa.Table], footer: Mapping[str, str], sizes: Sizes
) -> EncodedFile:
    """Encode at least one row group, which may be empty. `footer` is read after the last.

    A column that holds NaN gets no statistics. Arrow leaves NaN out of the bounds, while Spark
    takes it for the largest number and would skip its row group.
    """
    first = next(row_groups)
    expected, found = _columns_with_nan(first), set[str]()

    def watch_for_nan() -> Iterator[pa.Table]:
        for rows in row_groups:
            found.update(_columns_with_nan(rows))
            yield rows

    encoded = _encode(first, watch_for_nan(), footer, expected, sizes)
    if found <= expected:
        return encoded
    # Statistics are chosen before the first row group, so a later NaN means starting over.
    file = pq.ParquetFile(pa.BufferReader(encoded.data))
    again = map(file.read_row_group, range(file.num_row_groups))
    return _encode(next(again), again, footer, expected | found, sizes)


def _columns_with_nan(rows: pa.Table) -> set[str]:
    floats = (field.name for field in rows.schema if types.is_floating(field.type))
    return {name for name in floats if pc.any(pc.is_nan(rows[name])).as_py()}


def _encode(
    first: pa.Table,
    rest: Iterator[pa.Table],
    footer: Mapping[str, str],
    unbounded: set[str],
    sizes: Sizes,
) -> EncodedFile:
    plain_bytes = _plain_bytes(first)
    options = _writer_options(first, plain_bytes, unbounded.union(_UNFILTERED))
    # A row group that is encoded apart is in memory several times over.
    width = sizes.memory_bytes // 64 // (plain_bytes + 1)
    _under_way.add(own := object())
    try:
        if _free_cores(width) > 1 and (second := [*islice(rest, 1)]):
            return _join(first.schema, chain([first], second, rest), options, footer, width)
        return _stream(first.schema, chain([first], rest), options, footer)
    finally:
        _under_way.discard(own)


def _free_cores(most: int) -> int:
    """Return a file's share of the cores. Sharing one with other files would only cost memory."""
    return max(min(CORES // len(_under_way), most), 1)


def _stream(
    schema: pa.Schema,
    row_groups: Iterable[pa.Table],
    options: Mapping[str, Any],
    footer: Mapping[str, str],
) -> EncodedFile:
    # Unlike Arrow's own buffer, this one grows in place, and so is never in memory twice.
    file = io.BytesIO()
    with pa.BufferedOutputStream(pa.PythonFile(_KeptOpen(file), mode="w"), _BUFFER_BYTES) as sink:
        _write(sink, schema, row_groups, options, footer)
    with file.getbuffer() as data:
        layout = _Layout.of(data)
    file.seek(layout.footer_at)
    return _seal(file, layout.metadata, layout.footer, layout.pages)


def _join(
    schema: pa.Schema,
    row_groups: Iterator[pa.Table],
    options: Mapping[str, Any],
    footer: Mapping[str, str],
    width: int,
) -> EncodedFile:
    def encode(groups: list[pa.Table], footer: Mapping[str, str]) -> tuple[memoryview, _Layout]:
        _write(sink := pa.BufferOutputStream(), schema, groups, options, footer)
        return (data := memoryview(sink.getvalue()).cast("B")), _Layout.of(data)

    file, footers, pages = io.BytesIO(), list[pq.FileMetaData](), []
    file.write(_MAGIC)
    while tasks := [partial(encode, [rows], {}) for rows in islice(row_groups, _free_cores(width))]:
        for data, layout in run_in_order(POOL, tasks, ahead=None) if tasks[1:] else [tasks[0]()]:
            footers.append(_move(layout.footer, file.tell() - len(_MAGIC), len(footers)))
            file.write(data[len(_MAGIC) : layout.footer_at])
            pages += layout.pages
        del tasks, data  # These would otherwise stay in memory beside the next ones.
    metadata = encode([], footer)[1].metadata
    for each in footers:
        metadata.append_row_groups(each)
    metadata.write_metadata_file(sink := pa.BufferOutputStream())
    return _seal(file, metadata, sink.getvalue().to_pybytes().removeprefix(_MAGIC), pages)


def _writer_options(first: pa.Table, plain_bytes: int, unbounded: set[str]) -> dict[str, Any]:
    flat = [field for field in first.schema if not types.is_nested(field.type)]
    row_bytes = plain_bytes // max(len(first), 1) + 1
    return {
        "compression": "snappy",
        # Spark writes this version, and pyarrow's default differs by release.
        "data_page_version": "1.0",
        "write_statistics": [field.name for field in flat if field.name not in unbounded],
        "write_page_checksum": True,
        "store_schema": False,
        # A page can end only after a batch, so wide rows go in smaller ones.
        "write_batch_size": min(_PAGE_ROWS, _BATCH_BYTES // row_bytes + 1),
        "max_rows_per_page": _PAGE_ROWS,
        **_encodings(first[:_SAMPLE_ROWS], flat),
    }


def _plain_bytes(rows: pa.Table) -> int:
    # Measuring a dictionary would take a pass over its indices.
    return sum(column.nbytes for column in rows.columns if not types.is_dictionary(column.type))


def _encodings(sample: pa.Table, flat: list[pa.Field]) -> dict[str, Any]:
    """Choose encodings from a sample, since building a dictionary only to drop it is slow."""
    few = max(1, len(sample) * 0.8)

    def repeats(field: pa.Field) -> bool:
        if field.name in (SEQNO, RECORD_KEY):
            return False
        return types.is_dictionary(field.type) or len(sample[field.name].unique()) <= few

    repetitive = [field.name for field in flat if repeats(field)]
    # Deltas are both smaller and quicker than plain integers under Snappy.
    integers = (f.name for f in flat if types.is_integer(f.type) or types.is_timestamp(f.type))
    deltas = {name: "DELTA_BINARY_PACKED" for name in integers if name not in repetitive}
    return {"use_dictionary": repetitive, "column_encoding": deltas or None}


def _write(
    sink: pa.NativeFile,
    schema: pa.Schema,
    row_groups: Iterable[pa.Table],
    options: Mapping[str, Any],
    footer: Mapping[str, str],
) -> None:
    with pq.ParquetWriter(sink, schema, **options) as writer:
        for rows in row_groups:
            release_if_tight(rows.get_total_buffer_size())
            writer.write_table(_tighten_dictionaries(rows), row_group_size=len(rows) or 1)
        writer.add_key_value_metadata({**footer, **GREGORIAN_FOOTER})


def _tighten_dictionaries(rows: pa.Table) -> pa.Table:
    """Drop unused dictionary values, or Parquet would go on storing a deleted row's value."""
    for number, field in enumerate(rows.schema):
        if types.is_dictionary(field.type):
            column = rows.column(number).combine_chunks()
            if len(column.dictionary) > 1 or column.null_count == len(column):
                used = column.indices.dictionary_encode()
                values = column.dictionary.take(used.dictionary)
                column = pa.DictionaryArray.from_arrays(used.indices, values, safe=False)
            rows = rows.set_column(number, field, column)
    return rows


def _move(footer: bytes, shift: int, ordinal: int) -> pq.FileMetaData:
    """Return the metadata of a lone row group that moves so many bytes, to be a later one."""
    [group] = thrift.parse_struct(footer, 0)[0][_ROW_GROUPS]
    places = [group.get(_GROUP_OFFSET)]
    for chunk in group[_COLUMNS]:
        pages = chunk[_CHUNK_METADATA]
        places += chunk[_CHUNK_OFFSET], pages[_DATA_OFFSET], pages.get(_DICTIONARY_OFFSET)
    offsets = {at: thrift.read_int(footer, at) for at in places if at is not None}
    # An offset of 0 stands for none.
    values = {at: offset + shift for at, offset in offsets.items() if offset}
    if _ORDINAL in group:
        values[group[_ORDINAL]] = ordinal
    moved = thrift.replace_ints(footer[:-TAIL_BYTES], values)
    return pq.read_metadata(pa.BufferReader(moved + len(moved).to_bytes(4, "little") + _MAGIC))


def _seal(
    file: io.BytesIO, metadata: pq.FileMetaData, footer: bytes, pages: Sequence[Pages]
) -> EncodedFile:
    """End a file with its page table, if it is worth one, and its footer."""
    if file.tell() + len(footer) >= _PAGED_BYTES and metadata.num_rows:
        footer = encode_page_table(pages) + footer
    file.write(footer)
    checksums = np.array([chunk.checksums[-1] for chunk in pages], "<u4").tobytes()
    return EncodedFile(file.getvalue(), metadata, len(footer), checksums)
