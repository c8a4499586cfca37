"""This module finds the actions that take the view from its last version to a table's commit."""

import json
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain
from urllib.parse import quote, unquote

import pyarrow as pa

from hudilike.format import instants
from hudilike.pool import run_in_order
from hudilike.read.base_files import BaseFile
from hudilike.runtime import Runtime
from hudilike.txlog.data_files import DataFile
from hudilike.txlog.snapshot import Snapshot
from hudilike.views.bundles import bundle_slices, split_runs
from hudilike.views.columns import Json
from hudilike.views.delta import schema, vectors
from hudilike.views.delta.log import FORMAT, INFO, DeltaState
from hudilike.views.files import SHARED
from hudilike.views.layers import RowFile, SharedFiles
from hudilike.views.slices import BundleFiles, Written, hides_nan

# A file's tags hold the digest of its inputs, and that of its vector's.
_SOURCE, _VECTOR_SOURCE = "hudilike.source", "hudilike.vector-source"
# A VACUUM deletes the files whose removal is old enough, and an old client may run one with no look
# at the protocol. So every removal is dated to the end of the year 9999.
_NEVER_MS = 253_402_300_799_000


@dataclass(frozen=True)
class DeltaBundle(BundleFiles):
    """Its records are `add` actions, and those that hold only the vector of one."""

    LOCATION = "path"

    columns: pa.Schema

    def _suits_engines(self, base: DataFile, written: Written) -> bool:
        file = BaseFile.open(self.shared.storage, base)
        found = file.metadata.schema.to_arrow_schema()
        return schema.has_types(found, self.columns) and not hides_nan(file, self.columns)

    def _describe(self, file: RowFile) -> Json:
        return {
            "path": quote(file.path, safe="/="),
            "partitionValues": {},
            "size": file.size,
            "modificationTime": instants.to_ms(self.bundle.slices[0].files[0].instant),
            "stats": schema.statistics(file.bounds, file.rows, self.columns),
            "tags": {_SOURCE: file.source},
        }

    def _count_rows(self, record: Json) -> int:
        if "of" in record:
            return -int(record["deletionVector"]["cardinality"])
        return int(json.loads(record["stats"])["numRecords"])

    def _hide(self, files: Sequence[tuple[Json, RowFile]], written: Written) -> list[Json]:
        sources = {file.hidden_by for _, file in files}
        known = {(r.get("of"), source): r for source in sources for r in written.get(source, ())}
        return [
            known.get((record["path"], file.hidden_by))
            or {"of": record["path"], "source": file.hidden_by, "positions": file.hidden}
            for record, file in files
        ]


def next_actions(runtime: Runtime, old: DeltaState, head: Snapshot, listed: Set[str]) -> list[Json]:
    """Write the files that the next version needs, and return its actions.

    `listed` holds the paths of the shared files and of the vectors.
    """
    files = _live_files(runtime, old, head, listed)
    info = {
        "format": FORMAT,
        # deltalake's history counts down from the newest version, so it misnumbers beyond a gap.
        "version": old.version + 1,
        "table": head.metadata.id,
        "instant": head.commit.instant,
        "commit": head.commit.version,
        "state": head.state.version,
        "time": max(runtime.clock.now_ms(), old.info.get("time", 0)),
    }
    changes_rows = any(old.info.get(key) != info[key] for key in ("table", "state"))
    commit = {
        "timestamp": info["time"],
        "operation": "WRITE" if changes_rows else "OPTIMIZE",
        "operationParameters": {},
        "engineInfo": "hudilike",
        "userMetadata": head.commit.instant,
        INFO: info,
    }
    actions: list[Json] = [{"commitInfo": commit}]
    if (protocol := schema.protocol_action(head.metadata.physical, old.protocol)) != old.protocol:
        actions.append({"protocol": protocol})
    if (metadata := schema.metadata_action(head.metadata)) != old.metadata:
        actions.append({"metaData": metadata})
    # Delta knows a file by its path and its vector together.
    for path, add in old.files.items():
        if path not in files or files[path].get("deletionVector") != add.get("deletionVector"):
            remove: Json = {
                name: add[name] for name in ("path", "size", "deletionVector") if name in add
            }
            remove |= {"deletionTimestamp": _NEVER_MS, "dataChange": changes_rows}
            actions.append({"remove": remove})
    added = (add for path, add in files.items() if add != old.files.get(path))
    return actions + [{"add": add | {"dataChange": changes_rows}} for add in added]


def own_paths(state: DeltaState) -> set[str]:
    """Return the paths of the shared files and the files of vectors that a version names."""
    shared = {unquote(path) for path in state.files if path.startswith(SHARED)}
    hiding = [add["deletionVector"] for add in state.files.values() if "deletionVector" in add]
    return shared | set(map(vectors.path_of, {v["pathOrInlineDv"]: v for v in hiding}.values()))


def _live_files(
    runtime: Runtime, old: DeltaState, head: Snapshot, listed: Set[str]
) -> dict[str, Json]:
    written = _records(old) if own_paths(old) <= listed else {}
    shared = SharedFiles(runtime, head.metadata, head.version, listed)
    columns = schema.columns_of(head.metadata.physical)
    runs = split_runs(head.files, runtime.sizes.manifest_groups)
    bundles = chain.from_iterable(bundle_slices(run, runtime.sizes) for run in runs)
    tasks = (partial(DeltaBundle(shared, each, columns).describe, written) for each in bundles)

    files: dict[str, Json] = {}
    hidden = vectors.VectorFile(old.version + 1, runtime.new_id())
    for records in run_in_order(runtime.executor, tasks, ahead=runtime.width):
        for record in sorted(records, key=lambda record: "of" in record):
            if "path" in record:
                files[record["path"]] = record
                continue
            add = files[record["of"]]
            vector = record.get("deletionVector") or hidden.add(record["positions"])
            tags = add["tags"] | {_VECTOR_SOURCE: record["source"]}
            files[add["path"]] = add | {"deletionVector": vector, "tags": tags}
    if hidden.data:
        runtime.storage.write(hidden.path, bytes(hidden.data))
    return files


def _records(state: DeltaState) -> Written:
    """Return a version's files as the records of a `DeltaBundle`."""
    found: dict[str, list[Json]] = {}
    for path, add in state.files.items():
        source, record = add["tags"][_SOURCE], dict(add)
        if vector := record.pop("deletionVector", None):
            hider = {"of": path, "source": add["tags"][_VECTOR_SOURCE], "deletionVector": vector}
            found.setdefault(hider["source"], []).append(hider)
        found.setdefault(source, []).append(record | {"tags": {_SOURCE: source}})
    return found
