"""A bundle of file slices becomes what every view needs: Parquet files, and rows to hide in them.

The first files are the base files. Each refresh puts a layer on top, with the live rows of the logs
that are new, and hides the rows below that these supersede. So it reads only the new logs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudilike.compat import cached_property
from hudilike.format import row_ids
from hudilike.format.row_ids import RowIds
from hudilike.read.base_files import BaseFile
from hudilike.read.merge import LogReplay, Rows, SliceReader, bundle_logs, read_logs
from hudilike.row_sizes import cut, row_sizes
from hudilike.txlog.data_files import DataFile, FileSlice
from hudilike.txlog.zone_maps import leaves_of, zone_map
from hudilike.views.bundles import Bundle, refresh_bytes
from hudilike.views.columns import Json, plain_bounds, without_times
from hudilike.views.layers import RowFile, SharedFiles
from hudilike.write.parquet import encode_parquet

_ROW_GROUP_ROWS = 1 << 20
_ROWS, _COPY = "rows.parquet", "copy.parquet"
# The hudilike releases that write this footer key also omit the bounds of a column with NaN.
_SPARK_VERSION = b"org.apache.spark.version"
# Within a bundle, each slice's row ids start this far above those of the slice before it.
_SLICE_IDS = row_ids.LIMIT + 1

# The records of a view's last version, by the digest of their inputs.
Written = Mapping[str, list[Json]]


@dataclass(frozen=True)
class BundleFiles(ABC):
    """Each view says how it describes a file and hides rows, and which base files it can name."""

    # The key under which the view's record of a file has its location.
    LOCATION: ClassVar[str]

    shared: SharedFiles
    bundle: Bundle

    @abstractmethod
    def _describe(self, file: RowFile) -> Json: ...

    @abstractmethod
    def _hide(self, files: Sequence[tuple[Json, RowFile]], written: Written) -> list[Json]:
        """Return the records that hide these files' hidden rows. Each file comes with its own."""

    @abstractmethod
    def _count_rows(self, record: Json) -> int:
        """Return how many rows a record adds, which is negative if it hides some."""

    @abstractmethod
    def _suits_engines(self, base: DataFile, written: Written) -> bool:
        """Return whether engines read a base file correctly. If not, they get a copy of it."""

    def describe(self, written: Written) -> list[Json]:
        """Return the view's records of the bundle's files, and write the files that are missing."""
        first = self.bundle.slices[0]
        if first.base is None or not first.has_row_ids:
            source = self.shared.digests(file.path for file in first.files)[-1]
            return written.get(source) or self._copy(source, partial(self._copy_slice, source))
        bases = [self._describe_base(slice_, written) for slice_ in self.bundle.slices]
        records = [record for record in bases if record]
        if not self.bundle.logs:
            return records
        if unchanged := self._recall(records, written):
            return unchanged
        files = self._stack_layers(written)
        layers = [self._find_record(written, f) or self._describe(f) for f in files[len(bases) :]]
        pairs = zip([*bases, *layers], files, strict=True)
        hiding = [(record, file) for record, file in pairs if record and len(file.hidden)]
        return records + layers + (self._hide(hiding, written) if hiding else [])

    def _find_record(self, written: Written, file: RowFile) -> Json | None:
        records = written.get(file.source, ())
        known = (r for r in records if r.get(self.LOCATION, "").endswith(file.path))
        return next(known, None)

    def _recall(self, bases: list[Json], written: Written) -> list[Json]:
        """Return the last version's records if they show just these logs.

        If that version has later logs too, what hides rows for those is missing from the count.
        """
        if self._sources[-1] not in written:
            return []
        records = [*bases, *chain(*(written.get(source, ()) for source in self._sources))]
        live_rows = sum(slice_.rows for slice_ in self.bundle.slices)
        return records if sum(map(self._count_rows, records)) == live_rows else []

    @cached_property
    def _bases(self) -> list[DataFile]:
        return [slice_.base for slice_ in self.bundle.slices if slice_.base]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """The number of each slice in the bundle, by its file id."""
        return {base.file_id: number for number, base in enumerate(self._bases)}

    @cached_property
    def _sources(self) -> list[str]:
        """The digests of the first log, of the first two, and so on, each with its base file."""
        names = {base.file_id: base.name for base in self._bases}
        return self.shared.digests(f"{log.path}/{names[log.file_id]}" for log in self.bundle.logs)

    @property
    def _stored(self) -> pa.Schema:
        return self.shared.metadata.physical.stored

    @property
    def _reader(self) -> SliceReader:
        return SliceReader(self.shared.storage, self.shared.metadata, self.shared.sizes)

    def _describe_base(self, slice_: FileSlice, written: Written) -> Json | None:
        if not ((base := slice_.base) and base.rows):
            return None
        [source] = self.shared.digests([base.path])
        if known := self._find_base(base, source, written):
            return known
        if not self._suits_engines(base, written):
            return self._copy(source, partial(self._copy_base, slice_, source))[0]
        bounds = self.bundle.bounds(slice_)
        return self._describe(RowFile(base.path, base.size, base.rows, bounds, source))

    def _find_base(self, base: DataFile, source: str, written: Written) -> Json | None:
        """Return the last version's record of a base file or its copy, if that still holds."""
        return written.get(source, [None])[0]

    def _copy(self, source: str, write: Callable[[], list[RowFile]]) -> list[Json]:
        files = self.shared.find(source) or self.shared.record(source, write())
        return list(map(self._describe, files))

    def _copy_base(self, slice_: FileSlice, source: str) -> list[RowFile]:
        """The copy is one file with the rows in their order, since positions refer to it."""
        base = replace(slice_, logs=())
        with self.shared.sizes.file_share.reserve(2 * base.data_bytes):
            rows = pa.concat_tables(part.table for part in self._reader.stream(base, self._stored))
            return [self._write_file(rows, self.shared.path(source, _COPY), source)]

    def _copy_slice(self, source: str) -> list[RowFile]:
        [slice_], path_of = self.bundle.slices, partial(self.shared.path, source)
        rows = self._reader.stream(slice_, self._stored)
        with self._reserve(slice_.data_bytes):
            return self._write_rows(rows, source, path_of, _COPY)

    def _stack_layers(self, written: Written) -> list[RowFile]:
        """Return the base files and the layers' files, with a layer added for any new logs."""
        source, logs = self._sources[-1], self.bundle.logs
        find = partial(self.shared.find_spared, is_named=partial(self._find_record, written))
        found = ((n, find(self._sources[n - 1])) for n in range(len(logs), 0, -1))
        start, files = next((each for each in found if each[1]), (0, list[RowFile]()))
        if start == len(logs):
            return files
        known = len({log.file_id for log in logs[:start]})
        added = (RowFile(b.path, b.size, b.rows or 0, {}, "") for b in self._bases[known:])
        bases, layers = [*files[:known], *added], files[known:]

        kept = self._keep_layers(layers, logs[start:])
        if is_merged := len(kept) < len(layers):
            start = self._sources.index(kept[-1].source) + 1 if kept else 0
        with self._reserve(sum(map(refresh_bytes, logs[start:]))):
            files, layer = self._write_layer(logs[start:], bases, kept)
            if is_merged:
                # `_recall` must not find an earlier state's digest once its layers are gone.
                files = [replace(file, hidden_by=source) for file in files]
            return self.shared.record(source, files + layer)

    def _write_layer(
        self, logs: Sequence[DataFile], bases: list[RowFile], layers: list[RowFile]
    ) -> tuple[list[RowFile], list[RowFile]]:
        """Return the files below, with what these logs supersede hidden, and the new layer's."""
        source, files = self._sources[-1], bases + layers
        deleting = (log for log in logs if log.deletes)
        replay = LogReplay(
            [row_ids.decode(g.deleted_row_ids) + self._first_id(g) for g in deleting]
        )
        rows = self._read_live(logs, replay)
        layer = self._write_rows(rows, source, partial(self.shared.path, source), _ROWS)
        if _changes_rows(logs):
            hidden = self._find_rows(replay.superseded, layers)
            files = [file.hide(more, source) for file, more in zip(files, hidden, strict=True)]
        return files, layer

    def _keep_layers(self, files: list[RowFile], new: Sequence[DataFile]) -> list[RowFile]:
        """Return the files of the layers that stay. The new layer takes in the others' logs."""
        layers = [list(same) for _, same in groupby(files, attrgetter("source"))]
        limit = self.shared.sizes.view_row_files
        if _changes_rows(new):
            if sum(2 * len(file.hidden) - file.rows for file in files) > 0:
                return []
            limit //= 4  # Only a merge keeps inserts from being an append, so they wait longer.
        if len(layers) < limit:
            return files
        # An old layer stays if it is larger than all that is merged, which bounds the rewriting.
        sizes, count = [sum(file.rows for file in layer) for layer in layers], len(layers) // 2
        while count and sizes[count - 1] <= sum(sizes[count:]):
            count -= 1
        return [*chain(*layers[:count])]

    def _first_id(self, log: DataFile) -> int:
        return self._numbers[log.file_id] * _SLICE_IDS

    def _read_live(self, logs: Sequence[DataFile], replay: LogReplay) -> Iterator[Rows]:
        for some in bundle_logs([log for log in logs if log.rows], self.shared.sizes):
            rows = read_logs(self.shared.storage, some, self._stored)
            firsts = np.repeat([*map(self._first_id, some)], [log.rows or 0 for log in some])
            yield replay.live(Rows(rows.table, rows.ids + firsts))

    def _find_rows(self, ascending: RowIds, layers: Sequence[RowFile]) -> Iterator[RowIds]:
        """Yield the positions of the rows with these ids in each base file, and then each layer."""
        cuts = ascending.searchsorted(np.arange(len(self._bases) + 1) * _SLICE_IDS).tolist()
        for base, (start, end) in zip(self._bases, pairwise(cuts), strict=True):
            ids = ascending[start:end] % _SLICE_IDS
            # If a file has every id that was given out, its positions are those ids.
            if len(ids) and base.rows and base.rows != base.next_row_id:
                ids = BaseFile.open(self.shared.storage, base).positions(ids)
            yield ids[(ids >= 0) & (ids < (base.rows or 0))]
        for file in layers:
            nearest = ascending.take(ascending.searchsorted(file.ids), mode="clip")
            yield np.flatnonzero(nearest == file.ids)

    def _reserve(self, size_bytes: int) -> AbstractContextManager[None]:
        """Wait for room to write so many bytes of rows. The task holds one file and its rows."""
        sizes = self.shared.sizes
        return sizes.file_share.reserve(2 * min(size_bytes, sizes.group_bytes))

    def _write_rows(
        self, rows: Iterable[Rows], source: str, path_of: Callable[[str], str], ending: str
    ) -> list[RowFile]:
        """Write rows to as many files as they need, each at most as large as a file group."""

        def write(number: int, parts: list[Rows]) -> RowFile:
            whole = Rows.concat(parts, self._stored)
            path = path_of(f"{number}.{ending}" if number else ending)
            return replace(self._write_file(whole.table, path, source), ids=whole.ids)

        sizes = self.shared.sizes
        parts = cut(((r, row_sizes(r.table)) for r in rows), row_ids.LIMIT, sizes.group_bytes)
        return [write(number, list(part)) for number, part in enumerate(parts)]

    def _write_file(self, rows: pa.Table, path: str, source: str) -> RowFile:
        viewed, sizes = rows.cast(without_times(rows.schema)), self.shared.sizes
        parts = cut([(viewed, row_sizes(rows))], _ROW_GROUP_ROWS, sizes.row_group_bytes)
        data = encode_parquet(map(pa.concat_tables, parts), {}, sizes).data
        self.shared.storage.write(path, data)
        bounds = plain_bounds(zone_map(rows, self.shared.metadata))
        return RowFile(path, len(data), len(rows), bounds, source)


def _changes_rows(logs: Iterable[DataFile]) -> bool:
    return any(log.updates or log.deletes for log in logs)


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
