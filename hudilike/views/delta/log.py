"""The view's log: a JSON file of actions for each version, and checkpoints that sum them up.

The highest version is the view. It is never removed, so one that a paused process creates below
it counts for nothing. A clean leaves gaps in the versions, and a checkpoint after each gap.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.parquet as pq

from hudilike.compat import cached_property
from hudilike.errors import CorruptTableError, UnsupportedError
from hudilike.storage import Storage
from hudilike.views.columns import Json
from hudilike.views.delta.schema import READ_ONLY

# Polars finds only files below the folder that holds the log, so that is the table's own.
FOLDER = "_delta_log"
HINT = f"{FOLDER}/_last_checkpoint"
# Our key in each version's commit information, and the format of our conventions in the log.
INFO, FORMAT = "hudilike", 1
# Clients must pass over an action that they do not know. deltalake before 0.15 fails on one, which
# keeps it out. It ignores the protocol, and could restore one version and vacuum the others' files.
GUARD = {READ_ONLY: {"reason": "this table is a view"}}

_TEXTS, _TEXT_MAP = pa.list_(pa.string()), pa.map_(pa.string(), pa.string())
_VECTOR = {
    "storageType": pa.string(),
    "pathOrInlineDv": pa.string(),
    "offset": pa.int32(),
    "sizeInBytes": pa.int32(),
    "cardinality": pa.int64(),
}
_ACTIONS = {
    "protocol": {
        "minReaderVersion": pa.int32(),
        "minWriterVersion": pa.int32(),
        "readerFeatures": _TEXTS,
        "writerFeatures": _TEXTS,
    },
    "metaData": {
        "id": pa.string(),
        "format": pa.struct({"provider": pa.string(), "options": _TEXT_MAP}),
        "schemaString": pa.string(),
        "partitionColumns": _TEXTS,
        "configuration": _TEXT_MAP,
    },
    "add": {
        "path": pa.string(),
        "partitionValues": _TEXT_MAP,
        "size": pa.int64(),
        "modificationTime": pa.int64(),
        "dataChange": pa.bool_(),
        "stats": pa.string(),
        "tags": _TEXT_MAP,
        "deletionVector": pa.struct(_VECTOR),
    },
    # Tombstones serve only VACUUM, so these stay empty.
    "remove": {"path": pa.string(), "deletionTimestamp": pa.int64(), "dataChange": pa.bool_()},
    READ_ONLY: {"reason": pa.string()},
}
_CHECKPOINT = pa.schema({name: pa.struct(fields) for name, fields in _ACTIONS.items()})


@dataclass(frozen=True)
class DeltaState:
    """The view at one version."""

    version: int = -1
    # What we noted of the table's commit, and when.
    info: Json = field(default_factory=dict)
    protocol: Json | None = None
    metadata: Json | None = None
    # The `add` action of each live file by its path, without `dataChange`.
    files: dict[str, Json] = field(default_factory=dict)

    def after(self, version: int, actions: Iterable[Json]) -> "DeltaState":
        """Apply a version's actions, of which ours put each `remove` before any `add`."""
        state = replace(self, version=version, files=dict(self.files))
        for action in actions:
            if add := action.get("add"):
                known = (name for name in _ACTIONS["add"] if name != "dataChange")
                state.files[add["path"]] = {n: add[n] for n in known if add.get(n) is not None}
            elif remove := action.get("remove"):
                del state.files[remove["path"]]
            elif protocol := action.get("protocol"):
                state = replace(state, protocol=protocol)
            elif metadata := action.get("metaData"):
                state = replace(state, metadata={n: metadata[n] for n in _ACTIONS["metaData"]})
        return state


@dataclass(frozen=True)
class DeltaLog:
    """The log as one listing found it."""

    storage: Storage
    paths: frozenset[str]

    @classmethod
    def list(cls, storage: Storage) -> "DeltaLog":
        return cls(storage, frozenset(f"{FOLDER}/{name}" for name in storage.names(FOLDER)))

    @cached_property
    def versions(self) -> Sequence[int]:
        return self._numbered(".json")

    @cached_property
    def checkpoints(self) -> Sequence[int]:
        return sorted({*self._numbered(".checkpoint.parquet")} & {*self.versions})

    @property
    def newest(self) -> int:
        return max(self.versions, default=-1)

    def is_ours(self) -> bool:
        """Return whether we began the log. A converter such as XTable may keep one here too."""
        first = self.storage.read_many([version_path(n) for n in self.versions[:1]])
        # A file that is gone was removed by a clean.
        return any(data is None or f'"{INFO}":'.encode() in data for data in first)

    def latest(self) -> DeltaState:
        start = max(self.checkpoints, default=0)
        states = [DeltaState(), *self.states(start)]
        if states[-1].version != self.newest:
            raise _damaged(version_path(self.newest), "a version before it is missing")
        return states[-1]

    def states(self, start: int = 0) -> Iterator[DeltaState]:
        """Yield the state at each version from `start` on, if the log can still tell it."""
        versions = [version for version in self.versions if version >= start]
        # Only a gap needs a checkpoint, but a paused process may have filled one wrongly.
        summed = [version for version in self.checkpoints if version >= start]
        paths = [*map(version_path, versions), *map(checkpoint_path, summed)]
        found, state = dict(zip(paths, self.storage.read_many(paths), strict=True)), DeltaState()
        for version in versions:
            with _parsing(path := version_path(version)):
                actions = [json.loads(line) for line in _present(found[path]).splitlines()]
                info = _info_of(actions, path)
            if version in summed:
                with _parsing(path := checkpoint_path(version)):
                    state = DeltaState().after(version, _decode(_present(found[path])))
            elif version == state.version + 1:
                with _parsing(path):
                    state = state.after(version, actions)
            else:
                continue
            yield replace(state, info=info)

    def publish(self, version: int, actions: Iterable[Json]) -> bool:
        """Create a version, and return False if another process created it first."""
        lines = (json.dumps(action, separators=(",", ":")) + "\n" for action in [*actions, GUARD])
        return self.storage.create(version_path(version), "".join(lines).encode())

    def write_checkpoint(self, state: DeltaState) -> None:
        adds = ({"add": add | {"dataChange": False}} for add in state.files.values())
        actions = [{"protocol": state.protocol}, {"metaData": state.metadata}, *adds, GUARD]
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(actions, _CHECKPOINT), sink, store_schema=False)
        self.storage.create(checkpoint_path(state.version), bytes(sink.getvalue()))
        if state.version >= max(self.checkpoints, default=0):
            hint = {"version": state.version, "size": len(actions)}
            self.storage.replace(HINT, json.dumps(hint).encode())

    def _numbered(self, ending: str) -> Sequence[int]:
        pattern = re.compile(f"{FOLDER}/([0-9]{{20}}){re.escape(ending)}")
        return sorted(int(match[1]) for match in map(pattern.fullmatch, self.paths) if match)


def version_path(version: int) -> str:
    return f"{FOLDER}/{version:020}.json"


def checkpoint_path(version: int) -> str:
    return f"{FOLDER}/{version:020}.checkpoint.parquet"


def _decode(checkpoint: bytes) -> Iterator[Json]:
    """Read a checkpoint, which may be a client's: nothing stops one from writing that."""
    file = pq.ParquetFile(pa.BufferReader(checkpoint))
    for name in ("protocol", "metaData", "add"):
        actions = file.read([name], use_threads=False)[name].drop_null()
        yield from ({name: action} for action in actions.to_pylist(maps_as_pydicts="strict"))


def _info_of(actions: Sequence[Json], path: str) -> Json:
    info: Json | None = actions[0].get("commitInfo", {}).get(INFO)
    if info is None:
        raise _damaged(path, "another program wrote it")
    if info["format"] > FORMAT:
        raise UnsupportedError(
            f"this table's Delta view has format version {info['format']}, and this hudilike "
            f"knows up to {FORMAT}; upgrade hudilike"
        )
    return info


def _present(data: bytes | None) -> bytes:
    if data is None:
        raise ValueError("it is missing")
    return data


@contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: str, reason: str) -> CorruptTableError:
    return CorruptTableError(
        f"{path} cannot be used ({reason}); remove {FOLDER} to build the Delta view anew"
    )
