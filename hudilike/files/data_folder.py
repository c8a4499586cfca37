"""Reads a local folder of data files, such as an export of Spark's, as if it were one file."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from hudilike.batch import ChangeBatch
from hudilike.compat import cached_property
from hudilike.errors import InvalidInputError
from hudilike.files.data_file import Input, InputFile, open_file
from hudilike.files.hive import HivePartition, is_bookkeeping
from hudilike.read_options import ReadOptions
from hudilike.schema import is_nested, resolve, widen_type
from hudilike.storage import Storage, open_storage

# If one file infers the first type of a pair and another the second, the second holds both.
_SUPERTYPES = [(pa.int64(), pa.float64()), (pa.date32(), pa.timestamp("us"))]


class InputFolder(Input):
    """A folder's files, which are read one at a time in the order of their names."""

    def __init__(self, root: Path, options: ReadOptions) -> None:
        self._root, self._options = root, options
        self._sizes = list_files(root)
        self._done_bytes = 0
        # How many rows came before each file, in the latest reading.
        self._first_rows: list[int] = []
        self._notes: dict[str, list[str]] = {}
        self._codes: dict[str, str] = {}

    @property
    def is_text(self) -> bool:
        with self._open(next(iter(self._sizes))) as file:
            return file.is_text

    def done_bytes(self) -> int:
        return self._done_bytes

    def notes(self) -> list[str]:
        return [f"{name}: {note}" for name, notes in self._notes.items() for note in notes]

    def codes(self) -> dict[str, str]:
        return self._codes

    def columns(self) -> list[pa.Field]:
        return self._columns

    def parts(self, schema: pa.Schema, *, partial: bool) -> Iterator[ChangeBatch]:
        self._done_bytes, self._first_rows, rows = 0, [], 0
        for name, size_bytes in self._sizes.items():
            self._first_rows.append(rows)
            with self._open(name) as file:
                for part in file.parts(schema, partial=partial):
                    rows += len(part.rows)
                    yield part
            self._done_bytes += size_bytes

    def locate(self, error: InvalidInputError) -> str:
        """Return the error's message, with a file and its line in place of the folder's row."""
        row = f"row {error.row}"
        if not (error.row and str(error).startswith(row)):
            return str(error)
        number = bisect_left(self._first_rows, error.row) - 1
        name, own_row = list(self._sizes)[number], error.row - self._first_rows[number]
        own = InvalidInputError(f"row {own_row}{str(error).removeprefix(row)}", row=own_row)
        with self._open(name) as file:
            return f"{name}: {file.locate(own)}"

    @cached_property
    def _columns(self) -> list[pa.Field]:
        found: dict[str, pa.Field] = {}
        for name in self._sizes:
            with self._open(name) as file:
                fields = file.columns()
            meanings = resolve([field.name for field in fields], list(found))
            for field, known in zip(fields, meanings, strict=True):
                found[known or field.name] = _merge(found[known], field) if known else field
        return list(found.values())

    @contextmanager
    def _open(self, name: str) -> Iterator[InputFile]:
        partition = HivePartition.of(absolute(self._root), name, self._options)
        with (
            (self._root / name).open("rb") as stream,
            open_file(stream, name, self._options, partition) as file,
        ):
            self._notes[name] = file.notes()
            yield file
            self._codes = file.codes() | self._codes


def list_files(root: Path) -> dict[str, int]:
    """Return the size of each data file below a folder, in the order of their paths."""

    def fail(error: OSError) -> None:
        raise error

    def is_data(name: str) -> bool:
        return not (name.startswith(".") or is_bookkeeping(name))

    for parent in root.resolve().parents:
        if os.access(parent, os.R_OK):
            refuse_table(open_storage(parent))
    sizes = {}
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        refuse_table(open_storage(Path(folder).resolve()))
        subfolders[:] = filter(is_data, subfolders)
        for path in (Path(folder, name) for name in names if is_data(name)):
            if size_bytes := path.stat().st_size:
                sizes[path.relative_to(root).as_posix()] = size_bytes
    if not sizes:
        raise InvalidInputError(f"{root}: this folder has no data files")
    return dict(sorted(sizes.items()))


def absolute(path: Path) -> str:
    """Return the whole path as it was named. Resolving a link would rename its folders."""
    return os.path.normpath(path.absolute())


def _merge(first: pa.Field, second: pa.Field) -> pa.Field:
    """Return a column that holds the values of two files, as text if no other type does."""
    for narrow, wide in _SUPERTYPES:
        if {first.type, second.type} == {narrow, wide}:
            return first.with_type(wide)
    wide = widen_type(first.type, second.type)
    holds_both = is_nested(wide) or wide == widen_type(second.type, first.type)
    return first.with_type(wide if holds_both else pa.string())


def refuse_table(storage: Storage, folder: str = "") -> None:
    """Refuse a folder that is a table, since its files also hold replaced and deleted rows."""

    def has(subfolder: str, ending: str) -> bool:
        return any(name.endswith(ending) for name in storage.names(f"{prefix}{subfolder}"))

    prefix = f"{folder}/" if folder else ""
    if has(".hoodie", "hoodie.properties"):
        kind, remedy = "a Hudi table", "export its rows with hudilike read, or adopt it"
    elif has("_delta_log", ".json"):
        kind, remedy = "a Delta Lake table", "export its rows first"
    elif has("metadata", ".metadata.json"):
        kind, remedy = "an Iceberg table", "export its rows first"
    else:
        return
    place = f"{storage.uri}/{folder}".rstrip("/")
    raise InvalidInputError(
        f"{place} is {kind}, whose files also hold replaced and deleted rows; {remedy}"
    )
