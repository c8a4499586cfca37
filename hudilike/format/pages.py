"""This module finds the pages of Parquet column chunks, and encodes a base file's page table.

pyarrow cannot skip pages, and Parquet's own checksums leave out the page headers. The page table
says where each page ends and has a checksum that includes its header, so that a reader can fetch
and verify single pages. It lies just before the footer, where other readers do not look.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hudilike.arrays import Ints
from hudilike.format.thrift import parse_struct, read_int

_MAGIC = b"HUDILIKE-PAGES-1"
_ENTRY = np.dtype([("end", "<u8"), ("rows", "<u4"), ("checksum", "<u4")])

_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
# Field numbers in Parquet's PageHeader, and in the DataPageHeader inside it.
_TYPE, _COMPRESSED_SIZE, _DATA_HEADER, _VALUES = 1, 3, 5, 1


@dataclass(frozen=True)
class Pages:
    """The pages of one column chunk. Page 0 is its dictionary, which is empty if it has none."""

    # The number of bytes, and of rows, from the chunk's start to the end of each page.
    ends: Sequence[int]
    rows: tuple[int, ...]
    # The CRC-32 of those bytes. The last one is thus the whole chunk's.
    checksums: Sequence[int] = ()

    @classmethod
    def find(cls, chunk: memoryview, rows: int, until: int) -> "Pages":
        """Find the pages that start before row `until`. The rest of the chunk counts as one.

        The chunk must be intact. Unless `until` is 0, its column must be flat, since only then
        does a page header count rows.
        """
        ends, counts, at = [0], [0], 0
        while counts[-1] < until:
            header, body = parse_struct(chunk, at)
            at = body + read_int(chunk, header[_COMPRESSED_SIZE])
            if (kind := read_int(chunk, header[_TYPE])) == _DICTIONARY_PAGE:
                ends[0] = at
            elif kind != _DATA_PAGE:
                break
            elif values := read_int(chunk, header[_DATA_HEADER][_VALUES]):
                if counts[-1] + values == rows:
                    break
                ends.append(at)
                counts.append(counts[-1] + values)
        return cls([*ends, len(chunk)], (*counts, rows))

    def with_checksums(self, chunk: memoryview) -> "Pages":
        checksums = [0]
        for start, end in pairwise([0, *self.ends]):
            checksums.append(zlib.crc32(chunk[start:end], checksums[-1]))
        return Pages(self.ends, self.rows, checksums[1:])

    def span(self, run: range) -> slice:
        """Return where a run of pages lies in the chunk."""
        return slice(self.ends[run[0] - 1] if run[0] else 0, self.ends[run[-1]])

    def is_intact(self, run: range, data: memoryview) -> bool:
        before = self.checksums[run[0] - 1] if run[0] else 0
        return zlib.crc32(data, before) == self.checksums[run[-1]]


def select_pages(rows: Sequence[int], ascending: Ints) -> tuple[list[range], Ints]:
    """Return the runs of pages needed for some rows, and the rows' positions within those pages."""
    counts = np.diff(ascending.searchsorted(rows)).tolist()
    runs, skipped, shifts = [range(1)], 0, []
    for page, count in enumerate(counts, 1):
        if not count:
            skipped += rows[page] - rows[page - 1]
        else:
            runs.append(range(runs.pop().start if runs[-1].stop == page else page, page + 1))
        shifts.append(skipped)
    return runs, ascending - np.repeat(shifts, counts)


def encode_page_table(chunks: Sequence[Pages]) -> bytes:
    """Encode the pages of all chunks, listed by row group and then by column."""
    entries = [entry for p in chunks for entry in zip(p.ends, p.rows, p.checksums, strict=True)]
    return _MAGIC + np.array(entries, _ENTRY).tobytes()


class PageTable:
    def __init__(self, entries: bytes) -> None:
        self._entries = np.frombuffer(entries, _ENTRY)
        # Only the first page of each chunk has no rows.
        self._firsts = np.append(np.flatnonzero(self._entries["rows"] == 0), len(self._entries))

    @classmethod
    def decode(cls, data: bytes) -> "PageTable | None":
        """Decode the verified bytes before a footer. Return None if they are no page table."""
        return cls(data[len(_MAGIC) :]) if data.startswith(_MAGIC) else None

    def pages(self, chunk: int) -> Pages:
        entries = self._entries[self._firsts[chunk] : self._firsts[chunk + 1]]
        return Pages(*zip(*entries.tolist(), strict=True))
