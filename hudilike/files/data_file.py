"""Opens a binary stream as a file in any format, whose schema can be inferred and rows read.

Opening unpacks the stream, converts text to UTF-8 and picks the reader for its format.
"""

import codecs
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from itertools import islice
from typing import BinaryIO

import pyarrow as pa

from hudilike.batch import ChangeBatch
from hudilike.compat import cached_property
from hudilike.errors import InvalidInputError
from hudilike.files.blocks import line_at, whole_lines
from hudilike.files.csv_file import CsvFile, find_layout
from hudilike.files.formats import (
    SNIFFED_BYTES,
    as_utf8,
    binary_format,
    detect_encoding,
    marked_encoding,
    named_format,
    refuse_other_formats,
    text_format,
)
from hudilike.files.hive import NO_PARTITION, HivePartition
from hudilike.files.infer import TypeGuess
from hudilike.files.json_file import JsonFile
from hudilike.files.locale import Locale
from hudilike.files.streams import (
    ZIP_SIGNATURES,
    CutShortError,
    Spool,
    chunks,
    decompress,
    find_codec,
    spool_to_disk,
    unzip,
)
from hudilike.files.typed_file import TYPED_FORMATS, TypedFile
from hudilike.read_options import DETECTED, ReadOptions
from hudilike.schema import check_shape, is_reserved, positions, resolve

_TAIL_BYTES = 1 << 20


class Input(ABC):
    """The rows of one file, or of a folder of them. Each pass reads them from the start."""

    @property
    @abstractmethod
    def is_text(self) -> bool: ...

    @property
    def is_empty(self) -> bool:
        """Whether there are no bytes, not even those of a header."""
        return False

    @property
    def is_plain_parquet(self) -> bool:
        """Whether any reader of Parquet gets these very rows from the stored file."""
        return False

    @property
    def guesses(self) -> list[tuple[str, TypeGuess]]:
        return []

    @abstractmethod
    def done_bytes(self) -> int:
        """Return how far reading has come, in bytes of the file as it is stored."""

    @abstractmethod
    def notes(self) -> list[str]:
        """Return what was assumed in reading, which the user should be told."""

    @abstractmethod
    def codes(self) -> dict[str, str]:
        """Return for each column a value such as `007` that has been read as a number."""

    @abstractmethod
    def columns(self) -> list[pa.Field]:
        """Return the input's own columns, with types that hold every row."""

    @abstractmethod
    def parts(self, schema: pa.Schema, *, partial: bool) -> Iterator[ChangeBatch]:
        """Yield the rows. If `partial`, say which columns each has, which varies only in JSON."""

    @abstractmethod
    def locate(self, error: InvalidInputError) -> str:
        """Return the error's message, with the line of a text file in place of the row."""

    def infer_schema(self, declared: pa.Schema | None = None) -> pa.Schema:
        """Infer a new table's schema from every row. `declared` replaces and adds columns."""
        return with_declared(self.columns(), declared)

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield tables of bounded size for `cast_table`. The schema says how text is read."""
        return (part.rows for part in self.parts(schema, partial=False))


@dataclass
class InputFile(Input):
    """A seekable stream in a known format, not compressed, and in UTF-8 if it is text."""

    stream: BinaryIO
    format: str
    options: ReadOptions = DETECTED
    partition: HivePartition = NO_PARTITION
    # The encoding that the text was converted from, if it was detected and not stated.
    detected_encoding: str | None = None
    stored_ratio: float = 1

    @property
    def is_text(self) -> bool:
        return self.format not in TYPED_FORMATS

    @property
    def is_empty(self) -> bool:
        return not _size(self.stream)

    @property
    def is_plain_parquet(self) -> bool:
        is_stored = self.stored_ratio == 1 and not self.partition
        return is_stored and isinstance(self.reader, TypedFile) and self.reader.is_plain_parquet()

    def done_bytes(self) -> int:
        return int(self.stream.tell() * self.stored_ratio)

    def notes(self) -> list[str]:
        notes = []
        if self.detected_encoding not in (None, "utf-8"):
            notes.append(
                f"it is not UTF-8, so it is read as {self.detected_encoding}; see --encoding"
            )
        with suppress(InvalidInputError):  # Reading reports a bad header.
            if isinstance(self.reader, CsvFile) and self.reader.layout.index_width:
                notes.append("its first column has no name, so it is left out as an index")
        return notes

    def codes(self) -> dict[str, str]:
        return self.locale.codes

    @cached_property
    def reader(self) -> CsvFile | JsonFile | TypedFile:
        if self.format == "csv":
            return CsvFile(self.stream, find_layout(self.stream, self.options))
        if self.is_text:
            return JsonFile(self.stream, is_free_form=self.format == "json")
        return TypedFile(self.stream, self.format, self.options.max_bytes)

    @cached_property
    def locale(self) -> Locale:
        reader = self.reader
        if isinstance(reader, TypedFile):
            return Locale()
        has_semicolons = isinstance(reader, CsvFile) and reader.layout.dialect.separator == ";"
        return Locale(self.options, reader.texts, has_semicolons=has_semicolons)

    @cached_property
    def guesses(self) -> list[tuple[str, TypeGuess]]:
        return [] if isinstance(self.reader, TypedFile) else self.reader.guesses(self.locale)

    def columns(self) -> list[pa.Field]:
        if isinstance(self.reader, TypedFile):
            own = [field for field in self.reader.schema() if not is_reserved(field.name)]
            return self.partition.with_fields(own)
        return self.partition.with_fields(_inferred_fields(self.guesses))

    @cached_property
    def sound_columns(self) -> list[pa.Field] | None:
        """The columns inferred from the readable records alone, or None if that fails too."""
        with suppress(InvalidInputError):
            return self.columns()
        with suppress(InvalidInputError):
            if not isinstance(self.reader, TypedFile):
                own = _inferred_fields(self.reader.guesses(self.locale, skips_bad=True))
                return self.partition.with_fields(own)
        return None

    def parts(self, schema: pa.Schema, *, partial: bool) -> Iterator[ChangeBatch]:
        positions([name for name, _ in self.partition.levels], schema)
        parts: Iterator[ChangeBatch]
        if isinstance(self.reader, TypedFile):
            positions(self.reader.schema().names, schema)
            parts = map(ChangeBatch, self.reader.tables())
        else:
            parts = self.reader.read(schema, self.locale, partial=partial)
        first_row = 0
        for part in parts:
            yield self.partition.fill(part, schema, first_row)
            first_row += len(part.rows)

    def locate(self, error: InvalidInputError) -> str:
        row = f"row {error.row}"
        if not (error.row and str(error).startswith(row)) or isinstance(self.reader, TypedFile):
            return str(error)
        offset = next(islice(self.reader.offsets(), error.row - 1, None), None)
        place = row if offset is None else f"line {line_at(self.stream, offset)}"
        return place + str(error).removeprefix(row)


def with_declared(found: list[pa.Field], declared: pa.Schema | None) -> pa.Schema:
    """Return the columns found, with the declared ones replacing them or added at the end."""
    overrides = {field.name: field for field in declared or []}
    meanings = resolve([field.name for field in found], list(overrides))
    fields = [overrides.get(name, f) for name, f in zip(meanings, found, strict=True)]
    fields += [field for name, field in overrides.items() if name not in meanings]
    if not fields:
        raise InvalidInputError("there are no columns to make a table from")
    schema = pa.schema(fields)
    check_shape(schema)
    return schema


@contextmanager
def open_file(
    stream: BinaryIO,
    name: str,
    options: ReadOptions = DETECTED,
    partition: HivePartition = NO_PARTITION,
) -> Iterator[InputFile]:
    """Open a stream as data. Any `InvalidInputError` raised inside gains its name and the line."""
    with ExitStack() as files:
        with naming_errors(name):
            file = _open(stream, name, options, partial(spool_to_disk, files))
        file = replace(file, partition=partition)
        with naming_errors(name, file.locate):
            yield file


@contextmanager
def naming_errors(name: str, describe: Callable[[InvalidInputError], str] = str) -> Iterator[None]:
    """Begin the message of any `InvalidInputError` with the name of its input."""
    try:
        yield
    except InvalidInputError as error:
        message = f"{name}: {describe(error)}"
        raise InvalidInputError(message, row=error.row, column=error.column) from error


def open_in_memory(data: bytes, format_: str, options: ReadOptions) -> InputFile:
    """Open data that is held in memory, such as a request's body, without temporary files."""
    return _open(BytesIO(data), f"body.{format_}", options, lambda p: BytesIO(b"".join(p)))


def is_cut_short(stream: BinaryIO, name: str, options: ReadOptions = DETECTED) -> bool:
    """Return whether a file plainly lacks its end, as one does that is still being written."""
    stream.seek(0)
    try:
        with ExitStack() as files:
            file = _open(stream, name, options, partial(spool_to_disk, files))
            file.stream.seek(max(_size(file.stream) - _TAIL_BYTES, 0))
            tail = file.stream.read()
            if file.format in ("csv", "jsonl"):
                tail = tail[whole_lines(tail) :]
                if not tail.strip() or (len(tail) == _TAIL_BYTES and tail.endswith(b"}")):
                    return False
            return not file.reader.is_whole(tail)
    except InvalidInputError as error:
        return isinstance(error, CutShortError)


def _inferred_fields(guesses: list[tuple[str, TypeGuess]]) -> list[pa.Field]:
    try:
        return [guess.field(name) for name, guess in guesses if not is_reserved(name)]
    except UnicodeError:
        raise InvalidInputError("a column's name is not valid Unicode") from None


def _open(stream: BinaryIO, name: str, options: ReadOptions, spool: Spool) -> InputFile:
    if not stream.seekable() or stream.tell():
        stream = spool(chunks(stream))
    stored_bytes, detected = _size(stream), None
    if _read_start(stream).startswith(ZIP_SIGNATURES):
        stream, name = unzip(stream, options.max_bytes, spool)
    if codec := find_codec(_read_start(stream), name):
        stream = spool(decompress(stream, codec, options.max_bytes))
    start, named = _read_start(stream), named_format(name)
    refuse_other_formats(start, name)
    if not (format_ := binary_format(start, named)):
        if not (encoding := marked_encoding(start) or options.encoding):
            encoding = detected = detect_encoding(stream)
        if codecs.lookup(encoding).name != "utf-8":
            stream = spool(as_utf8(stream, encoding))
        format_ = text_format(_read_start(stream), named)
    share = stored_bytes / max(_size(stream), 1)
    return InputFile(stream, format_, options, detected_encoding=detected, stored_ratio=share)


def _read_start(stream: BinaryIO) -> bytes:
    stream.seek(0)
    return stream.read(SNIFFED_BYTES)


def _size(stream: BinaryIO) -> int:
    return stream.seek(0, os.SEEK_END)
