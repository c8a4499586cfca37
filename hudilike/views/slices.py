"""A file slice becomes what every view needs: Parquet files, and positions of rows to hide.

The first file is the base file. Each refresh puts a layer on top, with the live rows of the logs
that are new, and hides the rows below that these supersede. So it reads only the new logs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudilike.format import row_ids
from hudilike.read.base_files import BaseFile
from hudilike.read.merge import LogReplay, Rows, SliceReader, deleted_ids
from hudilike.row_sizes import cut, row_sizes
from hudilike.txlog.data_files import NO_FILES, DataFile, FileSlice, file_slices
from hudilike.txlog.zone_maps import ZoneMap, leaves_of, zone_map
from hudilike.views.columns import Json, without_times
from hudilike.views.layers import RowFile, SharedFiles, zones_at
from hudilike.write.parquet import encode_parquet

_ROW_GROUP_ROWS = 1 << 20
_ROWS, _COPY = "rows.parquet", "copy.parquet"
# The hudilike releases that write this footer key also omit the bounds of a column with NaN.
_SPARK_VERSION = b"org.apache.spark.version"


@dataclass(frozen=True)
class Written:
    """The records of a view's last version."""

    # Those of files of rows, by the digest of their inputs.
    files: dict[str, list[Json]] = field(default_factory=dict)
    # Those that hide rows, each with its digest, by the location of the file that has the rows.
    hiders: dict[str, tuple[str, Json]] = field(default_factory=dict)


@dataclass(frozen=True)
class SliceFiles(ABC):
    """Each view says how it describes a file and hides rows, and which base files it can name."""

    # The key under which the view's record of a file has its location.
    LOCATION: ClassVar[str]

    shared: SharedFiles
    slice: FileSlice
    # This returns the base file's zone map, which only a slice that has changed needs.
    zones: Callable[[], ZoneMap]

    @abstractmethod
    def _describe(self, file: RowFile) -> Json: ...

    @abstractmethod
    def _hide(self, record: Json, file: RowFile, number: int) -> Json:
        """Return the record that hides rows of one file, which has this number in the slice."""

    @abstractmethod
    def _suits_engines(self, base: DataFile, written: Written) -> bool:
        """Return whether engines read a base file correctly. If not, they get a copy of it."""

    def describe(self, written: Written) -> list[Json]:
        """Return the view's records of the slice's files, and write the files that are missing."""
        base, sources = self.slice.base, self._sources
        if base is None or not self.slice.has_row_ids:
            return written.files.get(sources[-1]) or self._copy(sources[-1], self._copy_slice)
        first = written.files.get(sources[0]) or self._describe_base(base, written)
        if not self.slice.logs:
            return first
        if unchanged := self._recall(first, written):
            return unchanged
        files = self._stack_layers(base)
        records, hiders = first + [self._reuse(file, written) for file in files[1:]], []
        for number, (record, file) in enumerate(zip(records, files[not first :], strict=True)):
            if len(file.hidden):
                source, hider = written.hiders.get(record[self.LOCATION], ("", {}))
                hiders.append(
                    hider if source == file.hidden_by else self._hide(record, file, number)
                )
        return records + hiders

    def _reuse(self, file: RowFile, written: Written) -> Json:
        known = (
            r for r in written.files.get(file.source, ()) if r[self.LOCATION].endswith(file.path)
        )
        return next(known, None) or self._describe(file)

    def _recall(self, first: list[Json], written: Written) -> list[Json]:
        """Return the last version's records if they show just these logs, and no later ones."""
        layers = [source for source in self._sources[1:] if source in written.files]
        records = first + [record for source in layers for record in written.files[source]]
        hiders = [*filter(None, (written.hiders.get(r[self.LOCATION]) for r in records))]
        shown = {*layers, *(source for source, _ in hiders)}
        is_same = self._sources[-1] in shown and shown <= {*self._sources}
        return records + [hider for _, hider in hiders] if is_same else []

    @cached_property
    def _sources(self) -> list[str]:
        """The digests of the base file alone, then together with its first log, and so on."""
        return self.shared.digests(file.path for file in self.slice.files)

    @property
    def _stored(self) -> pa.Schema:
        return self.shared.metadata.physical.stored

    @property
    def _reader(self) -> SliceReader:
        return SliceReader(self.shared.storage, self.shared.metadata, self.shared.sizes)

    def _read(self, slice_: FileSlice, replay: LogReplay | None = None) -> Iterator[Rows]:
        return self._reader.stream(slice_, self._stored, replay=replay)

    def _describe_base(self, base: DataFile, written: Written) -> list[Json]:
        source = self._sources[0]
        if not base.rows:
            return []
        if self._suits_engines(base, written):
            return [self._describe(RowFile(base.path, base.size, base.rows, self.zones(), source))]
        return self._copy(source, partial(self._copy_base, base))

    def _copy(self, source: str, write: Callable[[], list[RowFile]]) -> list[Json]:
        files = self.shared.find(source) or self.shared.record(source, write())
        return list(map(self._describe, files))

    def _copy_base(self, base: DataFile) -> list[RowFile]:
        """The copy is one file with the rows in their order, since positions refer to it."""
        source, parts = self._sources[0], self._read(replace(self.slice, logs=()))
        with self.shared.sizes.file_share.reserve(2 * base.data_bytes):
            rows = pa.concat_tables(part.table for part in parts)
            return [self._write_file(rows, self.shared.path(source, _COPY), source)]

    def _copy_slice(self) -> list[RowFile]:
        path_of = partial(self.shared.path, self._sources[-1])
        return self._write_rows(self._read(self.slice), path_of, _COPY)

    def _stack_layers(self, base: DataFile) -> list[RowFile]:
        """Return the base file and the layers' files, with a layer added for any new logs."""
        source, logs = self._sources[-1], self.slice.logs
        found = ((n, self.shared.find(self._sources[n])) for n in range(len(logs), 0, -1))
        start, files = next((each for each in found if each[1]), (0, list[RowFile]()))
        if start == len(logs):
            return files
        if not files or self._should_merge(files[1:], logs[start:]):
            start, files = 0, [RowFile(base.path, base.size, base.rows or 0, {}, self._sources[0])]
        replay = LogReplay(deleted_ids(logs := logs[start:]))
        rows = self._read(FileSlice(self.slice.group, None, logs), replay)
        layer = self._write_rows(rows, partial(self.shared.path, source), _ROWS)
        if _changes_rows(logs):
            hidden = [np.flatnonzero(np.isin(file.ids, replay.superseded)) for file in files]
            if base.rows:
                positions = BaseFile.open(self.shared.storage, base).positions(replay.superseded)
                hidden[0] = positions[positions >= 0]
            files = [file.hide(more, source) for file, more in zip(files, hidden, strict=True)]
        return self.shared.record(source, files + layer)

    def _should_merge(self, layers: list[RowFile], new: tuple[DataFile, ...]) -> bool:
        """Return whether one layer of all the logs should replace these."""
        limit = self.shared.sizes.view_row_files
        if not _changes_rows(new):
            return len({file.source for file in layers}) >= limit
        # Each layer may then need a new file of deletes, so fewer of them are worth keeping.
        is_mostly_hidden = sum(2 * len(file.hidden) - file.rows for file in layers) > 0
        return is_mostly_hidden or 4 * len({file.source for file in layers}) >= limit

    def _write_rows(
        self, rows: Iterable[Rows], path_of: Callable[[str], str], ending: str
    ) -> list[RowFile]:
        """Write rows to as many files as they need, each at most as large as a file group."""

        def write(number: int, parts: list[Rows]) -> RowFile:
            whole = Rows.concat(parts, self._stored)
            path = path_of(f"{number}.{ending}" if number else ending)
            return replace(self._write_file(whole.table, path, self._sources[-1]), ids=whole.ids)

        sizes = self.shared.sizes
        parts = cut(((r, row_sizes(r.table)) for r in rows), row_ids.LIMIT, sizes.group_bytes)
        # The task holds a file and its rows.
        with sizes.file_share.reserve(2 * min(self.slice.data_bytes, sizes.group_bytes)):
            return [write(number, list(part)) for number, part in enumerate(parts)]

    def _write_file(self, rows: pa.Table, path: str, source: str) -> RowFile:
        viewed = rows.cast(without_times(rows.schema))
        parts = cut([(viewed, row_sizes(rows))], _ROW_GROUP_ROWS, self.shared.sizes.row_group_bytes)
        data = encode_parquet(map(pa.concat_tables, parts), {}, self.shared.sizes).data
        self.shared.storage.write(path, data)
        return RowFile(path, len(data), len(rows), zone_map(rows, self.shared.metadata), source)


def _changes_rows(logs: Iterable[DataFile]) -> bool:
    return any(log.updates or log.deletes for log in logs)


def slices_of(files: pa.Table) -> Iterator[tuple[FileSlice, Callable[[], ZoneMap]]]:
    """Yield each slice of a file table, with a function that returns its base file's zone map."""
    bases = files.filter(pc.invert(files["is_log"]))
    rows = {group: row for row, group in enumerate(bases["group"].to_pylist())}
    zones = bases.drop_columns(NO_FILES.column_names)
    for slice_ in file_slices(files):
        yield slice_, partial(zones_at, zones, rows[slice_.group]) if slice_.base else dict


def hides_nan(base: BaseFile, stored: pa.Schema) -> bool:
    """Whether a NaN lies outside its row group's bounds, so that an engine's filter skips it."""
    metadata, leaves = base.metadata, leaves_of(base.metadata)
    # Java's writer lets a NaN spoil the bounds, and readers then ignore them.
    if _SPARK_VERSION in (metadata.metadata or {}) or metadata.created_by.startswith("parquet-mr"):
        return False
    floats = [f for f in stored if pa.types.is_floating(f.type) and f.name in leaves]
    for group in range(metadata.num_row_groups):
        for column in floats:
            bounds = metadata.row_group(group).column(leaves[column.name]).statistics
            if bounds and bounds.has_min_max:
                values = base.read(pa.schema([column]), [group])[0]
                if pc.any(pc.is_nan(values)).as_py():
                    return True
    return False
