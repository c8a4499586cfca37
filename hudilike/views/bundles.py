"""This module sorts a table's file slices into bundles, whose slices share their view files.

Each file has a fixed cost, for the refresh and for every engine. Scattered updates give many file
groups a few rows each, so those groups get one file of rows between them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudilike.runtime import Sizes
from hudilike.txlog.data_files import NO_FILES, DataFile, FileSlice, file_slices
from hudilike.views.columns import Bounds, plain_bounds

# A refresh takes about this much memory for the id of each row that a log writes or deletes.
_ID_BYTES = 64


@dataclass(frozen=True)
class Bundle:
    """One file slice, or several of one partition that have base files and logs with row ids."""

    # These are in the order of their first logs, so that later logs leave each in its place.
    slices: Sequence[FileSlice]
    # The logs of them all, in the order of their commits.
    logs: Sequence[DataFile]
    # This returns the bounds of a slice's base file, which a view may know already.
    bounds: Callable[[FileSlice], Bounds]


def split_runs(files: pa.Table, mean_groups: int) -> Iterator[pa.Table]:
    """Split a file table into runs of neighbouring file groups. Files keep their order in a run.

    A group's number decides whether it starts a run, so adding or removing one changes no other
    run. A small table is one run.
    """
    files = files.combine_chunks()
    if len(pc.unique(files["group"])) <= 2 * mean_groups:
        yield from filter(len, [files])
        return
    keys = [("partition", "ascending"), ("file_id", "ascending")]
    order = pc.sort_indices(files, keys).to_numpy()
    groups = files["group"].to_numpy()[order]
    starts = np.flatnonzero((np.diff(groups, prepend=0) != 0) & (groups % mean_groups == 0))
    for start, stop in pairwise(sorted({0, *starts.tolist(), len(files)})):
        yield files.take(np.sort(order[start:stop]))


def bundle_slices(run: pa.Table, sizes: Sizes) -> Iterator[Bundle]:
    """Yield a run's bundles. The logs of one with several slices would fit one file group."""
    places = {
        file: place
        for place, file in enumerate(
            zip(*run.select(["group", "name"]).to_pydict().values(), strict=True)
        )
    }
    zones = cache(partial(_zones_by_name, run))

    def bounds(slice_: FileSlice) -> Bounds:
        assert slice_.base
        place = places[slice_.group, slice_.base.name]
        return plain_bounds({name: values[place] for name, values in zones().items()})

    def bundle(slices: list[FileSlice]) -> Bundle:
        logs = {places[s.group, log.name]: log for s in slices for log in s.logs}
        return Bundle(slices, [logs[place] for place in sorted(logs)], bounds)

    partitions = defaultdict[str, list[FileSlice]](list)
    for slice_ in file_slices(run):
        partitions[slice_.files[0].partition].append(slice_)
    for slices in partitions.values():
        sharing, share_bytes = [], sizes.group_bytes // len(slices)
        for slice_ in slices:
            is_small = sum(map(refresh_bytes, slice_.logs)) <= share_bytes
            if slice_.base and slice_.logs and slice_.has_row_ids and is_small:
                sharing.append(slice_)
            else:
                yield bundle([slice_])
        if sharing:
            yield bundle(sorted(sharing, key=lambda s: places[s.group, s.logs[0].name]))


def refresh_bytes(log: DataFile) -> int:
    """Return the size of what a refresh holds of a log: its rows, and the ids that it names."""
    return log.data_bytes + _ID_BYTES * (log.inserts + log.updates + log.deletes)


def _zones_by_name(files: pa.Table) -> dict[str, pa.ChunkedArray]:
    zones = files.drop_columns(NO_FILES.column_names)
    return dict(zip(zones.column_names, zones.columns, strict=True))
