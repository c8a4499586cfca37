"""This module reads columns and rows from Parquet base files, and verifies their checksums."""

import base64
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hudilike.batch import cast_array, shared_nulls
from hudilike.compat import cached_property
from hudilike.errors import CorruptTableError
from hudilike.format import row_ids
from hudilike.format.pages import Pages, PageTable, select_pages
from hudilike.format.row_ids import RowIds
from hudilike.memory import release_if_tight
from hudilike.read.prefetch import ByteRange, coalesce, fetch
from hudilike.storage import Storage, reading
from hudilike.storage.base import RangedFile
from hudilike.txlog.data_files import DataFile

# The footer key that lists a file's row ids. If it is absent, a row's id is its position.
ROW_IDS_KEY = "hudilike.row.ids"

CODED_TEXT = pa.dictionary(pa.int32(), pa.string())

# A file ends with the length of its metadata, and four magic bytes.
TAIL_BYTES = 8
# An external file's footer has an unknown size. Hudi's often hold a Bloom filter of 430 KB.
_GUESSED_FOOTER_BYTES = 512 << 10
# An oversized file is read in pieces of this size, and decoded in batches of this size on average.
_STREAM_BYTES, _BATCH_BYTES = 8 << 20, 2 << 20
_MISMATCH = "it does not match the checksum recorded at its commit"

# Column chunks of a file, keyed by their byte offsets in ascending order.
_Chunks = dict[int, memoryview]


@dataclass(frozen=True)
class _Selection:
    """Chunks whose pages begin at the same rows, the pages wanted, and the rows wanted in those."""

    chunks: dict[int, Pages]
    runs: list[range]
    positions: RowIds


@dataclass(frozen=True)
class BaseFile:
    storage: Storage
    path: str
    metadata: pq.FileMetaData
    chunk_checksums: bytes | None = None
    page_table: PageTable | None = None

    @classmethod
    def open(cls, storage: Storage, file: DataFile) -> "BaseFile":
        with reading(file.path):
            if file.checksum is None:
                with storage.open(file.path) as source:
                    return cls(storage, file.path, pq.read_metadata(source))
            footer = storage.read(file.path, file.size - file.footer_size)
            check(footer, file)
            metadata = pq.read_metadata(pa.BufferReader(footer))
            page_table = PageTable.decode(footer[: -metadata.serialized_size - TAIL_BYTES])
            return cls(storage, file.path, metadata, file.chunk_checksums, page_table)

    def on(self, storage: Storage) -> "BaseFile":
        """Return this file as read through another storage, such as a prefetched one."""
        return self if storage is self.storage else replace(self, storage=storage)

    @cached_property
    def starts(self) -> RowIds:
        """The position of each row group's first row, and then the number of rows."""
        groups = range(self.metadata.num_row_groups)
        return np.cumsum([0, *(self.metadata.row_group(group).num_rows for group in groups)])

    @cached_property
    def _listed_ids(self) -> RowIds | None:
        text = (self.metadata.metadata or {}).get(ROW_IDS_KEY.encode())
        return None if text is None else row_ids.decode(base64.b64decode(text))

    def row_ids(self) -> RowIds:
        listed = self._listed_ids
        return np.arange(self.metadata.num_rows) if listed is None else listed

    def positions(self, ids: RowIds) -> RowIds:
        """Return the position of the row with each of these ids, or -1 if the file lacks it."""
        rows, listed = self.metadata.num_rows, self._listed_ids
        if listed is None:
            return np.where(ids < rows, ids, -1)
        positions = np.minimum(np.searchsorted(listed, ids), rows - 1)
        return np.where(listed[positions] == ids, positions, -1)

    def chunk_ranges(
        self, schema: pa.Schema, row_groups: Sequence[int] | None = None, gap_bytes: int = 0
    ) -> list[ByteRange]:
        """Return the ranges that `read` reads, joined within each row group."""
        if row_groups is None:
            row_groups = range(self.metadata.num_row_groups)
        if not self.metadata.num_rows:
            return []
        with reading(self.path):
            leaves = self._leaves_of(schema)
            chunks = ([self._range(group, leaf) for leaf in leaves] for group in row_groups)
            # An external file's footer has no checksum, so its offsets may be nonsense.
            sound = ((chunk for chunk in group if chunk.start >= 0) for group in chunks)
            return [range_ for group in sound for range_ in coalesce(group, gap_bytes)]

    def page_ranges(
        self, schema: pa.Schema, row_group: int, ascending: RowIds, gap_bytes: int = 0
    ) -> list[ByteRange]:
        """Return the ranges that `take` reads."""
        if self.page_table is None:
            return self.chunk_ranges(schema, [row_group], gap_bytes)
        selections = _select(self._listed_pages(schema, row_group), ascending)
        return coalesce(self._selected_ranges(row_group, selections), gap_bytes)

    def read(self, schema: pa.Schema, row_groups: Sequence[int] | None = None) -> pa.Table:
        """Read these stored columns from the given row groups, or from all of them."""
        if row_groups is None:
            row_groups = range(self.metadata.num_row_groups)
        # An empty file's row group has no pages, and arbitrary offsets.
        if not (schema.names and row_groups and self.metadata.num_rows):
            return null_table(schema, int(np.diff(self.starts)[list(row_groups)].sum()))
        release_if_tight()
        with reading(self.path), self._open_row_groups(schema, row_groups) as parquet:
            rows = parquet.read_row_groups(row_groups, schema.names, use_threads=False)
            return project(rows, schema)

    def stream(self, schema: pa.Schema, row_group: int, row_bytes: int) -> Iterator[pa.Table]:
        """Read a row group that may not fit in memory, in small batches. That reads it twice."""
        if not (self.metadata.num_rows and (leaves := self._leaves_of(schema))):
            yield null_table(schema, self.metadata.row_group(row_group).num_rows)
            return
        with reading(self.path):
            for leaf in leaves if self.chunk_checksums else ():
                chunk, checksum = self._range(row_group, leaf), 0
                for start in range(chunk.start, chunk.stop, _STREAM_BYTES):
                    data = self.storage.read(
                        self.path, start, min(_STREAM_BYTES, chunk.stop - start)
                    )
                    checksum = zlib.crc32(data, checksum)
                if checksum != self._checksums[row_group, leaf]:
                    raise CorruptTableError(_MISMATCH)
            source, rows = self.storage.open(self.path), _BATCH_BYTES // max(row_bytes, 1) + 1
            with self._open_parquet(schema, source, _STREAM_BYTES // len(leaves) + 1) as parquet:
                for batch in parquet.iter_batches(rows, [row_group], schema.names, False):
                    yield project(pa.table(batch), schema)

    def with_dictionaries(self, schema: pa.Schema) -> pa.Schema:
        """Return the schema with dictionary types for the text that the file stores that way."""
        first = self.metadata.row_group(0) if self.metadata.num_rows else None
        chunks = map(first.column, range(first.num_columns)) if first else ()
        names = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
        return pa.schema(
            field.with_type(CODED_TEXT)
            if field.type == pa.string() and field.name in names
            else field
            for field in schema
        )

    def take(self, schema: pa.Schema, row_group: int, ascending: RowIds) -> pa.Table:
        """Read rows of a row group by position, decoding only the pages that hold them."""
        if not self._leaves_of(schema):
            return null_table(schema, len(ascending))
        with reading(self.path):
            if self.chunk_checksums is None:
                with self._open_row_groups(schema, [row_group]) as parquet:
                    return project(_take(parquet, schema.names, row_group, ascending), schema)
            selections, chunks = self._read_pages(schema, row_group, ascending)
            columns: dict[str, pa.ChunkedArray] = {}
            with self._open_parquet(schema, _file_of(chunks)) as parquet:
                for selection in selections:
                    names = [*dict.fromkeys(self._leaves[leaf][0] for leaf in selection.chunks)]
                    rows = _take(parquet, names, row_group, selection.positions)
                    columns.update(zip(rows.column_names, rows.columns, strict=True))
            return project(pa.table(columns), schema)

    @contextmanager
    def _open_row_groups(
        self, schema: pa.Schema, row_groups: Sequence[int]
    ) -> Iterator[pq.ParquetFile]:
        """Open a file in memory of just the verified chunks, or an external file as it is."""
        if self.chunk_checksums is None:
            storage = fetch(self.storage, partial(self.chunk_ranges, schema, row_groups))
            source = storage.open(self.path)
        else:
            source = _file_of(self._read_chunks(schema, row_groups))
        with self._open_parquet(schema, source) as parquet:
            yield parquet

    @contextmanager
    def _open_parquet(
        self, schema: pa.Schema, source: pa.NativeFile, buffer_bytes: int = 0
    ) -> Iterator[pq.ParquetFile]:
        with source:
            yield pq.ParquetFile(
                source,
                metadata=self.metadata,
                read_dictionary=[field.name for field in schema if field.type == CODED_TEXT],
                page_checksum_verification=self.chunk_checksums is None,
                pre_buffer=False,
                buffer_size=buffer_bytes,
                coerce_int96_timestamp_unit="us",
            )

    @cached_property
    def _leaves(self) -> list[list[str]]:
        return leaf_paths(self.metadata)

    @cached_property
    def _checksums(self) -> np.ndarray:
        """The checksum of each chunk, by row group and leaf."""
        assert self.chunk_checksums is not None
        return np.frombuffer(self.chunk_checksums, "<u4").reshape(-1, len(self._leaves))

    def _leaves_of(self, schema: pa.Schema) -> list[int]:
        names = set(schema.names)
        return [leaf for leaf, path in enumerate(self._leaves) if path[0] in names]

    def _range(self, row_group: int, leaf: int) -> ByteRange:
        span = chunk_span(self.metadata, row_group, leaf)
        return ByteRange(self.path, span.start, span.stop)

    def _read_ranges(self, wanted: Sequence[ByteRange]) -> list[memoryview]:
        ranges = coalesce(wanted)
        read = partial(fetch(self.storage, lambda: ranges).read, self.path)
        cut = _fetcher({each.start: memoryview(read(each.start, each.length)) for each in ranges})
        return [cut(each.start, each.length) if each.length else memoryview(b"") for each in wanted]

    def _read_chunks(self, schema: pa.Schema, row_groups: Sequence[int]) -> _Chunks:
        """Read and verify whole column chunks."""
        leaves, chunks, base = self._leaves_of(schema), {}, self
        if len(row_groups) > 1:
            base = self.on(fetch(self.storage, partial(self.chunk_ranges, schema, row_groups)))
        for group in sorted(row_groups):
            ranges = [self._range(group, leaf) for leaf in leaves]
            for leaf, range_, chunk in zip(leaves, ranges, base._read_ranges(ranges), strict=True):
                if zlib.crc32(chunk) != self._checksums[group, leaf]:
                    raise CorruptTableError(_MISMATCH)
                chunks[range_.start] = chunk
        return chunks

    def _listed_pages(self, schema: pa.Schema, row_group: int) -> dict[int, Pages]:
        assert self.page_table
        first = row_group * len(self._leaves)
        return {leaf: self.page_table.pages(first + leaf) for leaf in self._leaves_of(schema)}

    def _selected_ranges(self, row_group: int, selections: Sequence[_Selection]) -> list[ByteRange]:
        ranges = []
        for selection in selections:
            for leaf, pages in selection.chunks.items():
                start, spans = self._range(row_group, leaf).start, map(pages.span, selection.runs)
                ranges += [ByteRange(self.path, start + s.start, start + s.stop) for s in spans]
        return ranges

    def _read_pages(
        self, schema: pa.Schema, row_group: int, ascending: RowIds
    ) -> tuple[list[_Selection], _Chunks]:
        """Read and verify the pages that hold some rows. Return chunks that begin with them."""
        if self.page_table:
            selections = _select(self._listed_pages(schema, row_group), ascending)
            parts = iter(self._read_ranges(self._selected_ranges(row_group, selections)))
        else:
            whole, found = self._read_chunks(schema, [row_group]), {}
            rows, cut = self.metadata.row_group(row_group).num_rows, _fetcher(whole)
            for leaf, chunk in zip(self._leaves_of(schema), whole.values(), strict=True):
                until = int(ascending[0]) + 1 if len(self._leaves[leaf]) == 1 else 0
                found[leaf] = Pages.find(chunk, rows, until)
            selections = _select(found, ascending)
            ranges = self._selected_ranges(row_group, selections)
            parts = (cut(each.start, each.length) for each in ranges)
        chunks = {}
        for selection in selections:
            for leaf, pages in selection.chunks.items():
                runs = {run: next(parts) for run in selection.runs}
                if self.page_table and not all(pages.is_intact(*run) for run in runs.items()):
                    raise CorruptTableError(_MISMATCH)
                # pyarrow wants a chunk of the full length, but stops decoding before the padding.
                # That is never touched, and so takes no memory.
                chunk, wanted = (
                    memoryview(np.zeros(pages.ends[-1], np.uint8).data),
                    b"".join(runs.values()),
                )
                chunk[: len(wanted)] = wanted
                chunks[self._range(row_group, leaf).start] = chunk
        return selections, dict(sorted(chunks.items()))


def footer_range(file: DataFile, gap_bytes: int) -> ByteRange:
    """Return the range that `BaseFile.open` reads, or the whole file if that is little more."""
    start = file.size - (_GUESSED_FOOTER_BYTES if file.checksum is None else file.footer_size)
    return ByteRange.to_end(file.path, start if start > gap_bytes else 0, file.size)


def _select(chunks: dict[int, Pages], ascending: RowIds) -> list[_Selection]:
    """Select pages for all chunks that break at the same rows at once. Nearly all do."""
    alike: dict[tuple[int, ...], dict[int, Pages]] = {}
    for leaf, pages in chunks.items():
        alike.setdefault(pages.rows, {})[leaf] = pages
    return [_Selection(members, *select_pages(rows, ascending)) for rows, members in alike.items()]


def _take(parquet: pq.ParquetFile, names: list[str], row_group: int, ascending: RowIds) -> pa.Table:
    """Decode a row group only as far as the last of these rows."""
    wanted, parts = int(ascending[-1]) + 1, []
    for part in parquet.iter_batches(wanted, [row_group], names, False):
        parts.append(part)
        if sum(map(len, parts)) >= wanted:
            break
    return pa.Table.from_batches(parts).take(ascending)


def _file_of(chunks: _Chunks) -> pa.NativeFile:
    size = max((start + len(chunk) for start, chunk in chunks.items()), default=0)
    return pa.PythonFile(RangedFile(_fetcher(chunks), size), mode="r")


def _fetcher(parts: _Chunks) -> Callable[[int, int], memoryview]:
    starts = list(parts)

    def cut(start: int, size: int) -> memoryview:
        first = starts[bisect_right(starts, start) - 1]
        return parts[first][start - first :][:size]

    return cut


def leaf_paths(metadata: pq.FileMetaData) -> list[list[str]]:
    """Return the names that lead to each leaf column. A flat column has only its own."""
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(b""), metadata=metadata)
    return list(reader.column_paths)


def chunk_span(metadata: pq.FileMetaData, group: int, column: int) -> slice:
    chunk = metadata.row_group(group).column(column)
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return slice(start, start + chunk.total_compressed_size)


def check(data: bytes, file: DataFile) -> None:
    if file.checksum is not None and zlib.crc32(data) != file.checksum:
        raise CorruptTableError(_MISMATCH)


def project(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast rows to the schema, filling the columns that they lack with nulls."""
    if not schema.names:
        return rows.select([])
    present, absent = set(rows.column_names), shared_nulls(len(rows))
    columns = [rows[f.name] if f.name in present else absent(f.type) for f in schema]
    try:
        return pa.Table.from_arrays(columns, schema=schema)
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        return pa.Table.from_arrays(list(map(_cast_column, columns, schema.types)), schema=schema)


def _cast_column(values: pa.ChunkedArray, type_: pa.DataType) -> pa.ChunkedArray:
    """Cast with our own rules if Arrow has none, as for a column that was stored untyped."""
    try:
        return values.cast(type_)
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        return pa.chunked_array([cast_array(chunk, type_) for chunk in values.chunks], type_)


def null_table(schema: pa.Schema, rows: int = 0) -> pa.Table:
    return project(pa.table([pa.nulls(rows)], [""]), schema)
