"""A bundle becomes Iceberg files: its base files, its logs' rows, and position deletes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from hudilike.arrays import to_mask
from hudilike.format.meta_columns import COMMIT_TIME
from hudilike.read.base_files import CODED_TEXT, BaseFile
from hudilike.schema import PhysicalSchema, leaf_types
from hudilike.storage import Storage
from hudilike.txlog.data_files import DataFile
from hudilike.views.columns import Json, without_times
from hudilike.views.iceberg import folder
from hudilike.views.iceberg.folder import Draft
from hudilike.views.iceberg.manifests import DATA, DELETES
from hudilike.views.iceberg.schema import (
    encode_value,
    kind_of,
    promote,
    statistics,
    to_pairs,
)
from hudilike.views.layers import RowFile
from hudilike.views.slices import BundleFiles, Written, hides_nan

FIELD_ID = b"PARQUET:field_id"
# The field ids that Iceberg reserves for the columns of a position delete file.
_PATH_ID, _POSITION_ID = 2147483546, 2147483545
_POSITIONS = pa.schema(
    pa.field(name, type_, nullable=False, metadata={FIELD_ID: str(id_)})
    for name, type_, id_ in [("file_path", CODED_TEXT, _PATH_ID), ("pos", pa.int64(), _POSITION_ID)]
)
_HIDDEN, _INSERTED = "deletes.parquet", "inserted.parquet"

# The encodings that Iceberg's vectorized reader for Spark decodes. It takes RLE only for levels.
_DICTIONARY_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_VECTORIZED = {"PLAIN", "DELTA_BINARY_PACKED", "RLE", "BIT_PACKED", *_DICTIONARY_ENCODINGS}


@dataclass(frozen=True)
class IcebergBundle(BundleFiles):
    LOCATION = "file_path"

    draft: Draft
    # Whether the last snapshot has this one's schema, by which records name columns.
    has_same_schema: bool

    def select_inserted(self, files: list[Json], instants: Collection[str]) -> list[Json]:
        """Return files with just the rows of these commits. `files` hold all the bundle's rows."""
        schema, wanted = pa.schema({COMMIT_TIME: pa.string()}), pa.array(instants, pa.string())
        inserted, earliest = [], min(instants)
        for slice_ in self.bundle.slices:
            if any(file.instant >= earliest for file in slice_.files):
                times = self._reader.all(slice_, schema)
                inserted.append((slice_, times.ids[to_mask(pc.is_in(times.table[0], wanted))]))
        if not (count := sum(len(ids) for _, ids in inserted)):
            return []
        if count == sum(map(self._count_rows, files)):
            return files
        parts = chain(
            *(self._reader.stream(s, self._stored, ids) for s, ids in inserted if len(ids))
        )
        # This digest differs from the bundle's, so that no later refresh reuses the files.
        source = self.draft.digest(file.path for slice_, _ in inserted for file in slice_.files)
        path_of = partial(self.draft.path, folder.DATA, source)
        with self._reserve(sum(slice_.data_bytes for slice_, _ in inserted)):
            return list(map(self._describe, self._write_rows(parts, source, path_of, _INSERTED)))

    def _find_base(self, base: DataFile, source: str, written: Written) -> Json | None:
        own = written.get(self.draft.folder.location(base.path)) if self.has_same_schema else None
        return own[0] if own else super()._find_base(base, source, written)

    def _suits_engines(self, base: DataFile, written: Written) -> bool:
        # Only another program's file can have columns that a later schema conflicts with.
        is_known = self.draft.folder.location(base.path) in written and base.checksum is not None
        return is_known or suits_engines(self.draft.storage, base, self.draft.metadata.physical)

    def _describe(self, file: RowFile) -> Json:
        return {
            **_file(DATA, self.draft.folder.location(file.path), file.size, file.rows),
            **statistics(file.bounds, file.rows, self.draft.columns.by_stored_name),
            "partition": self.draft.spec.partition_of(file.bounds),
        }

    def _count_rows(self, record: Json) -> int:
        count: int = record["record_count"]
        return -count if record["content"] == DELETES else count

    def _hide(self, files: Sequence[tuple[Json, RowFile]], written: Written) -> list[Json]:
        """Return a file of deletes for each partition, since it applies to no other."""
        source = max((file.hidden_by for _, file in files), key=self._sources.index)
        partitions = defaultdict[tuple[object, ...], list[tuple[Json, RowFile]]](list)
        for record, file in sorted(files, key=lambda pair: pair[0]["file_path"]):
            partitions[*record["partition"].values()].append((record, file))
        return [self._write_deletes(alike, source, written) for alike in partitions.values()]

    def _write_deletes(
        self, files: Sequence[tuple[Json, RowFile]], source: str, written: Written
    ) -> Json:
        targets = [record["file_path"] for record, _ in files]
        # Two refreshes may have written different layers for the same logs.
        ending = f"{self.shared.digests(targets)[-1]}-{_HIDDEN}"
        for record in written.get(source, ()):
            if record["file_path"].endswith(ending):
                return record

        positions = np.concatenate([file.hidden for _, file in files])
        codes = np.arange(len(files), dtype=np.int32).repeat([len(f.hidden) for _, f in files])
        paths = pa.DictionaryArray.from_arrays(codes, targets, safe=False)
        pq.write_table(
            pa.table([paths, positions], schema=_POSITIONS),
            sink := pa.BufferOutputStream(),
            store_schema=False,
            write_page_checksum=True,
            use_dictionary=["file_path"],
        )
        data = memoryview(sink.getvalue()).cast("B")
        location = self.draft.write(folder.DATA, source, ending, data)

        # Equal bounds on the path tell an engine the one file that the positions apply to.
        def bounds(target: str, position: int) -> list[Json]:
            path = encode_value(target, "string")
            return to_pairs({_PATH_ID: path, _POSITION_ID: encode_value(position, "long")})

        return {
            **_file(DELETES, location, len(data), len(positions)),
            "partition": files[0][0]["partition"],
            "lower_bounds": bounds(targets[0], int(positions.min())),
            "upper_bounds": bounds(targets[-1], int(positions.max())),
            "referenced_data_file": targets[0] if len(targets) == 1 else None,
        }


def group_by_source(files: Sequence[Json]) -> Written:
    """Group a snapshot's files by the digest of their inputs. A base file has its own group."""
    found: dict[str, list[Json]] = {}
    for file in files:
        found.setdefault(folder.source_of(file["file_path"]), []).append(file)
    return found


def _file(content: int, location: str, size: int, rows: int) -> Json:
    return {
        "content": content,
        "file_path": location,
        "file_format": "PARQUET",
        "record_count": rows,
        "file_size_in_bytes": size,
    }


def suits_engines(storage: Storage, file: DataFile, physical: PhysicalSchema) -> bool:
    """Return whether engines read a base file correctly. If not, the view holds a copy of it."""
    has_floats = any(map(types.is_floating, physical.stored.types))
    has_times = any(map(types.is_time, leaf_types(pa.struct(physical.schema))))
    # Our own files can have only two faults: Parquet time types, and bounds that ignore a NaN.
    if file.checksum is not None and not has_floats and not has_times:
        return True
    base = BaseFile.open(storage, file)
    found = pa.struct(base.metadata.schema.to_arrow_schema())
    return (
        _is_mapped(found, pa.struct(without_times(physical.with_meta)))
        and _is_vectorized(base.metadata)
        and not hides_nan(base, physical.stored)
    )


def _is_mapped(found: pa.DataType, stored: pa.DataType) -> bool:
    """Whether the name mapping finds every field, with a type that Iceberg can promote."""
    if promote(kind_of(found), kind := kind_of(stored)) != kind:
        return False
    for field in map(found.field, range(found.num_fields)):
        index = stored.get_field_index(field.name) if kind == "struct" else 0
        # The mapping does not have the names that lists of the old, two-level form use.
        is_named = index >= 0 and (kind != "list" or field.name == "element")
        has_id = FIELD_ID in (field.metadata or {})
        if has_id or not is_named or not _is_mapped(field.type, stored.field(index).type):
            return False
    return True


def _is_vectorized(metadata: pq.FileMetaData) -> bool:
    return all(
        {*chunk.encodings} <= _VECTORIZED
        and (chunk.physical_type != "BOOLEAN" or "PLAIN" in chunk.encodings)
        for group in map(metadata.row_group, range(metadata.num_row_groups))
        for chunk in map(group.column, range(group.num_columns))
    )
