"""A zone map has the bounds and null counts of a file's columns, so that a scan can skip it.

Zone maps are stored as extra columns of the file table.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.acero  # Imported now, or the first write would wait for `group_by` to.
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import types

from hudilike.schema import TableMetadata
from hudilike.txlog.data_files import NO_FILES

# These limits keep the zone maps of wide tables and long values small.
MAX_COLUMNS = 32
MAX_TEXT_CHARACTERS = 64
_LAST_CHARACTER = "\U0010ffff"

ZoneMap = dict[str, pa.Scalar]
# Each file's minimum, maximum and null count.
Bounds = tuple[pa.Array, pa.Array, pa.Array]

_FILE = "file number"  # No stored column has a space in its name.


def column_names(stored_name: str) -> tuple[str, str, str]:
    """Return the file table's names for a column's minimum, maximum and null count."""
    return f"min:{stored_name}", f"max:{stored_name}", f"nulls:{stored_name}"


def has_bounds(stored: pa.DataType) -> bool:
    is_binary = types.is_binary(stored) or types.is_fixed_size_binary(stored)
    return not (is_binary or types.is_nested(stored))


def zone_map(rows: pa.Table, metadata: TableMetadata) -> ZoneMap:
    return {name: values[0] for name, values in zone_maps(rows, [len(rows)], metadata).items()}


def zone_maps(rows: pa.Table, sizes: Sequence[int], metadata: TableMetadata) -> dict[str, pa.Array]:
    """Return the zone map columns of files that hold consecutive runs of `sizes` rows."""
    names = [field.name for field in _mapped_fields(metadata)]
    numbers = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    extremes = dict(zip(names, _extremes(rows.select(names), numbers, len(sizes)), strict=True))
    no_nulls = pa.array(np.zeros(len(sizes), np.int64))

    def bounds(field: pa.Field) -> Bounds:
        values, nulls = rows[field.name], no_nulls
        if values.null_count:
            owners = numbers[values.is_null().to_numpy()]
            nulls = pa.array(np.bincount(owners, minlength=len(sizes)))
        low, high = extremes[field.name].flatten()
        return low, high, nulls

    return _columns(bounds, metadata)


def _extremes(rows: pa.Table, numbers: NDArray[np.int32], files: int) -> list[pa.StructArray]:
    """Return each column's minimum and maximum in each file. `numbers` gives each row's file."""
    if files == 1:
        return [pa.repeat(pc.call_function("min_max", [values]), 1) for values in rows.columns]
    grouped = rows.append_column(_FILE, pa.array(numbers)).group_by(_FILE, use_threads=False)
    found = grouped.aggregate([(name, "min_max") for name in rows.column_names])
    places = pc.index_in(pa.array(np.arange(files, dtype=np.int32)), found[_FILE])
    return [column.combine_chunks() for column in found.drop_columns(_FILE).take(places).columns]


def zone_map_of_parquet(footer: pq.FileMetaData, metadata: TableMetadata) -> ZoneMap:
    """Take a zone map from the statistics of our own base file, which spares reading its rows."""
    leaves = leaves_of(footer)
    row_groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
    rows = [row_group.num_rows for row_group in row_groups]

    def bounds(field: pa.Field) -> Bounds:
        lows, highs, nulls = _statistics(row_groups, leaves[field.name], field.type)
        # Parquet has no bounds for very long text, and no statistics for a column with NaN.
        groups = zip(lows, nulls, rows, strict=True)
        if any(low is None and (absent or 0) < count for low, absent, count in groups):
            lows = highs = []
        low = min((value for value in lows if value is not None), default=None)
        high = max((value for value in highs if value is not None), default=None)
        both = pa.array([low, high], field.type)
        return both[:1], both[1:], pa.array([None if None in nulls else sum(nulls)], pa.int64())

    return {name: values[0] for name, values in _columns(bounds, metadata).items()}


def leaves_of(footer: pq.FileMetaData) -> dict[str, int]:
    schema = footer.schema
    return {schema.column(leaf).path: leaf for leaf in range(footer.num_columns)}


def statistics(
    row_groups: Sequence[pq.RowGroupMetaData], leaf: int, stored: pa.DataType
) -> tuple[pa.Array, pa.Array, pa.Array]:
    """Return a column's minimum, maximum and null count in each row group, or null if unknown."""
    lows, highs, nulls = _statistics(row_groups, leaf, stored)
    low, high = (pa.array(values, stored, from_pandas=True) for values in (lows, highs))
    return low, high, pa.array(nulls, pa.int64())


def _statistics(
    row_groups: Sequence[pq.RowGroupMetaData], leaf: int, stored: pa.DataType
) -> tuple[list[Any], list[Any], list[Any]]:
    found = [row_group.column(leaf).statistics for row_group in row_groups]

    def side(name: str) -> list[Any]:
        # Dates and times are read as raw numbers, since Python's types end at the year 9999.
        name = f"{name}_raw" if types.is_temporal(stored) else name
        return [getattr(s, name) if s and s.has_min_max else None for s in found]

    nulls = [s.null_count if s and s.has_null_count else None for s in found]
    return side("min"), side("max"), nulls


def _mapped_fields(metadata: TableMetadata) -> list[pa.Field]:
    partitioning = (field.column for field in metadata.partition_by)
    pairs = zip(metadata.schema.names, metadata.physical.stored, strict=False)
    bounded = {column: stored for column, stored in pairs if has_bounds(stored.type)}
    chosen = {*islice(bounded, MAX_COLUMNS), *metadata.key, metadata.ordering, *partitioning}
    return [field for column, field in bounded.items() if column in chosen]


def _columns(bounds: Callable[[pa.Field], Bounds], metadata: TableMetadata) -> dict[str, pa.Array]:
    exact = {metadata.physical.stored_name(field.column) for field in metadata.partition_by}
    columns: dict[str, pa.Array] = {}
    for field in _mapped_fields(metadata):
        low, high, nulls = bounds(field)
        if types.is_string(field.type) and field.name not in exact:
            low, high = _shorten(low, ""), _shorten(high, _LAST_CHARACTER)
        columns.update(zip(column_names(field.name), (low, high, nulls), strict=True))
    return columns


def _shorten(bounds: pa.Array, ending: str) -> pa.Array:
    """Cut long texts short. An upper bound gets an `ending` that sorts above what was cut."""

    def short(text: str | None) -> str | None:
        if text is None or len(text) <= MAX_TEXT_CHARACTERS:
            return text
        return None if text[MAX_TEXT_CHARACTERS] == ending else text[:MAX_TEXT_CHARACTERS] + ending

    texts = bounds.to_pylist()
    shortened = list(map(short, texts))
    return bounds if shortened == texts else pa.array(shortened, pa.string())


def fit_zone_maps(files: pa.Table, metadata: TableMetadata) -> pa.Table:
    """Keep only the zone maps of a new schema's columns, and cast them to their new types."""
    types_: dict[str, pa.DataType | None] = dict.fromkeys(NO_FILES.column_names)
    for field in (field for field in metadata.physical.stored if has_bounds(field.type)):
        types_.update(zip(column_names(field.name), (field.type, field.type, None), strict=True))
    kept = pa.schema((f.name, types_[f.name] or f.type) for f in files.schema if f.name in types_)
    return files.select(kept.names).cast(kept)
