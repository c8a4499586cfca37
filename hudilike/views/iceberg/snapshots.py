"""This module writes a commit's Iceberg snapshot, reusing all it can from the previous one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from hudilike.format import instants
from hudilike.pool import run_in_order
from hudilike.runtime import Runtime
from hudilike.txlog.snapshot import Snapshot
from hudilike.views.bundles import bundle_slices, split_runs
from hudilike.views.columns import Json
from hudilike.views.iceberg import manifests
from hudilike.views.iceberg.folder import MANIFESTS, Draft, checksums, inventory_of, source_of
from hudilike.views.iceberg.manifests import ADDED, DATA, DELETED, DELETES, EXISTING
from hudilike.views.iceberg.schema import UNPARTITIONED, PartitionSpec
from hudilike.views.iceberg.slices import IcebergBundle, group_by_source
from hudilike.views.slices import Written

# Summary keys for the versions of the table's last commit, and of its last change to the rows.
COMMIT, STATE = "hudilike.commit-slot", "hudilike.state-slot"

# An interim snapshot's id is its commit's instant plus this, which no other instant can equal.
_INTERIM = 10**17
# The fields kept for a removed file. Its bounds are dropped, since they may hold erased values.
_OF_REMOVED = ("content", "file_path", "file_format", "record_count", "file_size_in_bytes")


@dataclass(frozen=True)
class _ManifestGroup:
    """File groups that share their manifests, in bundles, each with its Iceberg files."""

    source: str
    bundles: list[tuple[IcebergBundle, list[Json]]]

    @property
    def files(self) -> list[Json]:
        return [file for _, files in self.bundles for file in files]


class SnapshotWriter:
    """Writes the `snapshots` that lead to the table's `head`, and updates the `inventory`."""

    def __init__(self, runtime: Runtime, draft: Draft, head: Snapshot, old: Json | None) -> None:
        self._runtime = runtime
        self._draft = draft
        self._head = head
        self._parent: Json | None = old["snapshots"][-1] if old else None
        # The parent's entries in the manifests that are written anew, by their files' locations.
        self._entries: dict[str, Json] = {}
        self.snapshots: list[Json] = []
        self.inventory = inventory_of(old) if old else set()

    def write(self, inserts: Collection[str]) -> None:
        """Write the snapshots. `inserts` are the instants since the parent if all just insert."""
        draft, parent = self._draft, self._parent
        parts = split_runs(self._head.files, draft.sizes.manifest_groups)
        sources = {draft.digest(_paths(files)): files for files in parts}
        before = draft.folder.records(parent["manifest-list"]) if parent else []
        live = [m for m in before if m["added_files_count"] or m["existing_files_count"]]
        listed = [m for m in live if source_of(m["manifest_path"]) in sources]
        self._read_entries(m for m in live if source_of(m["manifest_path"]) not in sources)
        self.inventory -= checksums([*self._entries, *(m["manifest_path"] for m in before)])

        written = group_by_source([entry["data_file"] for entry in self._entries.values()])
        unchanged = {source_of(manifest["manifest_path"]) for manifest in listed}
        shards: Iterable[_ManifestGroup] = (
            self._describe(source, files, written)
            for source, files in sources.items()
            if source not in unchanged
        )
        if inserts:
            shards = list(shards)
            if self._entries.keys() - {file["file_path"] for s in shards for file in s.files}:
                self._write_interim(shards, live, inserts)

        new: list[Json] = []
        for shard in shards:
            new += self._write_manifests(shard.source, [self._take_entry(f) for f in shard.files])
            self.inventory |= checksums(file["file_path"] for file in shard.files)
        # Removals get manifests of their own, so that later snapshots can reuse the others.
        removed = [self._mark_removed(entry) for entry in self._entries.values()]
        new += self._write_manifests(draft.digest(["removed"]), removed)
        self.inventory |= checksums(manifest["manifest_path"] for manifest in listed + new)
        self._write_snapshot(listed + new, self._operation(new))

    def _read_entries(self, outdated: Iterable[Json]) -> None:
        reads = (partial(self._draft.folder.records, m["manifest_path"]) for m in outdated)
        for entry in chain.from_iterable(run_in_order(self._runtime.executor, reads)):
            self._entries[entry["data_file"]["file_path"]] = entry

    def _describe(self, source: str, files: pa.Table, written: Written) -> _ManifestGroup:
        draft = self._draft
        is_same = bool(
            self._parent and self._parent["schema-id"] == draft.columns.schema["schema-id"]
        )
        bundles = [
            IcebergBundle(draft.shared, bundle, draft, is_same)
            for bundle in bundle_slices(files, draft.sizes)
        ]
        tasks = (partial(bundle.describe, written) for bundle in bundles)
        described = run_in_order(self._runtime.executor, tasks, ahead=self._runtime.width)
        return _ManifestGroup(source, list(zip(bundles, described, strict=True)))

    def _write_interim(
        self, shards: Sequence[_ManifestGroup], live: list[Json], inserts: Collection[str]
    ) -> None:
        """Publish inserts that came with a rewrite of files as an `append`, ahead of that rewrite.

        Engines read incrementally only from appends, and pass over other snapshots in silence.
        """
        tasks = (
            partial(bundle.select_inserted, files, inserts)
            for shard in shards
            for bundle, files in shard.bundles
            if any(file["file_path"] not in self._entries for file in files)
        )
        final = self._draft
        self._draft = replace(final, snapshot_id=final.snapshot_id + _INTERIM)
        added = list(map(self._take_entry, chain(*run_in_order(self._runtime.executor, tasks))))
        new = self._write_manifests(final.digest(["inserted"]), added)
        self._write_snapshot(live + new, "append")
        self._entries |= {entry["data_file"]["file_path"]: entry for entry in added}
        self._draft = replace(final, sequence=final.sequence + 1)

    def _take_entry(self, file: Json) -> Json:
        """Return a file's entry. The parent's entries that are never taken count as removed."""
        if known := self._entries.pop(file["file_path"], None):
            return {**known, "status": EXISTING, "data_file": file}
        return {
            "status": ADDED,
            "snapshot_id": self._draft.snapshot_id,
            "sequence_number": self._draft.sequence,
            "file_sequence_number": self._draft.sequence,
            "data_file": file,
        }

    def _mark_removed(self, entry: Json) -> Json:
        old = entry["data_file"]
        file = {name: old[name] for name in _OF_REMOVED}
        # A new column may have taken the name of a partition field.
        names = (field.name for field in self._draft.spec.fields)
        file["partition"] = dict(zip(names, old["partition"].values(), strict=False))
        removal = {"status": DELETED, "snapshot_id": self._draft.snapshot_id, "data_file": file}
        return entry | removal

    def _write_manifests(self, source: str, entries: Iterable[Json]) -> list[Json]:
        """Write a manifest for each content type and partition spec, since one cannot mix them."""
        kinds: dict[tuple[int, PartitionSpec], list[Json]] = defaultdict(list)
        for entry in entries:
            file = entry["data_file"]
            spec = self._draft.spec if file["partition"] else UNPARTITIONED
            kinds[file["content"], spec].append(entry)
        return [self._write_manifest(source, *kind, alike) for kind, alike in kinds.items()]

    def _write_manifest(
        self, source: str, content: int, spec: PartitionSpec, entries: list[Json]
    ) -> Json:
        draft = self._draft
        data = manifests.encode_manifest(entries, content, draft.columns.schema, spec)
        return {
            "manifest_path": draft.write(MANIFESTS, source, f"m{content}{spec.id}.avro", data),
            "manifest_length": len(data),
            "content": content,
            "sequence_number": draft.sequence,
            "added_snapshot_id": draft.snapshot_id,
            **manifests.summarize(entries, spec),
        }

    def _operation(self, new: Sequence[Json]) -> str:
        if self._parent and int(self._parent["summary"][STATE]) == self._head.state.version:
            return "replace"
        hides_rows = any(m["content"] == DELETES and m["added_files_count"] for m in new)
        return "overwrite" if hides_rows or any(m["deleted_files_count"] for m in new) else "append"

    def _write_snapshot(self, listed: list[Json], operation: str) -> None:
        draft, head, parent = self._draft, self._head, self._parent
        data = manifests.encode_manifest_list(listed, draft.snapshot_id, draft.sequence)
        source = draft.digest([str(draft.snapshot_id)])
        summary = {
            "operation": operation,
            "total-data-files": _total(listed, DATA, "files"),
            "total-records": _total(listed, DATA, "rows"),
            "total-delete-files": _total(listed, DELETES, "files"),
            "total-position-deletes": _total(listed, DELETES, "rows"),
            "total-equality-deletes": 0,
            "hudilike.state": head.state.instant,
            COMMIT: head.commit.version,
            STATE: head.state.version,
        }
        self._parent = {
            "snapshot-id": draft.snapshot_id,
            **({"parent-snapshot-id": parent["snapshot-id"]} if parent else {}),
            "sequence-number": draft.sequence,
            "timestamp-ms": instants.to_ms(head.state.completed),
            "manifest-list": draft.write(MANIFESTS, source, "list.avro", data),
            "schema-id": draft.columns.schema["schema-id"],
            "summary": {name: str(value) for name, value in summary.items()},
        }
        self.snapshots.append(self._parent)


def is_interim(snapshot: Json) -> bool:
    """Return whether the snapshot is the `append` that was published ahead of a rewrite."""
    return bool(snapshot["snapshot-id"] >= _INTERIM)


def _paths(files: pa.Table) -> list[str]:
    return list(pc.binary_join_element_wise(files["partition"], files["name"], "/").to_pylist())


def _total(listed: Sequence[Json], content: int, unit: str) -> int:
    counts = (f"added_{unit}_count", f"existing_{unit}_count")
    return sum(m[count] for m in listed if m["content"] == content for count in counts)
