"""The Parquet files that views share, and the indexes by which a refresh finds and reuses them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import pyarrow as pa

from hudilike.errors import CorruptTableError
from hudilike.format import private
from hudilike.format.row_ids import RowIds
from hudilike.read.merge import NO_IDS
from hudilike.runtime import Runtime
from hudilike.schema import TableMetadata
from hudilike.txlog.log import LogStart
from hudilike.views.columns import Bounds
from hudilike.views.files import SHARED, ViewFile

_PLAIN = ["path", "size", "rows", "bounds", "source", "hidden_by"]


@dataclass(frozen=True)
class RowFile:
    """A Parquet file that engines read, with its path in the table."""

    path: str
    size: int
    rows: int
    bounds: Bounds
    # The digest of the table's files for which it was written.
    source: str
    # The id of each row within its bundle, if the file holds rows of logs.
    ids: RowIds = field(default_factory=lambda: NO_IDS)
    # The ascending positions of the rows that later logs supersede, and the digest of the logs that
    # last added to them.
    hidden: RowIds = field(default_factory=lambda: NO_IDS)
    hidden_by: str = ""

    def hide(self, ascending: RowIds, source: str) -> "RowFile":
        if not len(ascending):
            return self
        # A stable sort merges two ascending runs in one pass.
        both = np.sort(np.concatenate([self.hidden, ascending]), kind="stable")
        hidden = both[np.append(True, both[1:] != both[:-1])]
        is_same = len(hidden) == len(self.hidden)
        return self if is_same else replace(self, hidden=hidden, hidden_by=source)


class SharedFiles:
    """Finds and names the shared files for one attempt at a refresh.

    `version` is the table's latest, and `listed` holds the paths in the shared folder.
    """

    def __init__(
        self, runtime: Runtime, metadata: TableMetadata, version: int, listed: Set[str]
    ) -> None:
        self.storage, self.sizes, self.metadata = runtime.storage, runtime.sizes, metadata
        self.attempt = runtime.new_id().hex[-12:]
        self._version = version
        self._listed = listed
        self._log_start = cache(partial(LogStart.read, runtime.storage))
        self._indexes = defaultdict[str, list[ViewFile]](list)
        for name in filter(None, map(ViewFile.parse, sorted(listed, reverse=True))):
            if name.ending == "index":
                self._indexes[name.source].append(name)
        columns = (pa.struct(metadata.physical.schema), pa.struct(metadata.physical.stored))
        self._seed = hashlib.blake2b(f"{metadata.id}{columns}".encode(), digest_size=12)

    def digests(self, paths: Iterable[str]) -> list[str]:
        """Return a digest of the schema and the first path, then the first two, and so on."""
        state, found = self._seed.copy(), []
        for path in paths:
            state.update(f"\0{path}".encode())
            found.append(state.hexdigest())
        return found

    def path(self, source: str, ending: str) -> str:
        return f"{SHARED}/{ViewFile(self._version, self.attempt, source, ending)}"

    def find(self, source: str) -> list[RowFile]:
        """Return the files that any view's refresh has recorded for a digest, if all are there."""
        return next((files for _, files in self._read_indexes(source)), [])

    def find_spared(self, source: str, is_named: Callable[[RowFile], object]) -> list[RowFile]:
        """Like `find`, but pass over files that the latest clean may be about to delete.

        It spares those that were recorded since it began, and those that a view's version names.
        """
        for name, files in self._read_indexes(source):
            if (
                name.version >= self._version
                or all(is_named(file) for file in files if file.path.startswith(SHARED))
                or name.version >= self._log_start().clean
            ):
                return files
        return []

    def _read_indexes(self, source: str) -> Iterator[tuple[ViewFile, list[RowFile]]]:
        for name in self._indexes.get(source, ()):
            # An index is not synced, so a power cut may leave only a part of it.
            with suppress(FileNotFoundError, CorruptTableError):
                files = _decode(self.storage.read(f"{SHARED}/{name}"))
                if {f.path for f in files if f.path.startswith(SHARED)} <= self._listed:
                    yield name, files

    def record(self, source: str, files: list[RowFile]) -> list[RowFile]:
        if files:
            self.storage.create(self.path(source, "index"), _encode(files), sync="none")
        return files


def _encode(files: Sequence[RowFile]) -> bytes:
    plain = [{name: getattr(file, name) for name in _PLAIN} for file in files]
    arrays = [array for file in files for array in (file.ids, file.hidden)]
    # Differences compress well, since most of these numbers ascend.
    steps = np.diff(np.concatenate(arrays), prepend=0)
    return private.encode({"files": plain, "sizes": [*map(len, arrays)]}, pa.table({"": steps}))


def _decode(data: bytes) -> list[RowFile]:
    stored = private.decode(data)
    assert stored.table is not None
    numbers, ends = stored.table[0].to_numpy().cumsum(), np.cumsum(stored.header["sizes"])
    arrays = np.split(numbers, ends[:-1])
    parts = zip(stored.header["files"], arrays[::2], arrays[1::2], strict=True)
    return [RowFile(**plain, ids=ids, hidden=hidden) for plain, ids, hidden in parts]
