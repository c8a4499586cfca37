"""These NumPy helpers work on masks, ranks, and runs of entries that share a key."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def to_mask(mask: pa.Array | pa.ChunkedArray) -> Flags:
    return np.asarray(mask.to_numpy(zero_copy_only=False), np.bool_)


def ranks(arrays: Sequence[pa.Array]) -> list[Ints]:
    """Return small integers that compare as the values do, whatever their type. Null is 0."""
    values = pa.concat_arrays(arrays)
    dense = pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int64)
    dense[to_mask(values.is_null())] = 0
    return np.split(dense, np.cumsum([len(array) for array in arrays[:-1]], dtype=np.int64))


def stable_order(codes: Ints) -> Ints:
    """Return a stable sort order. The codes are narrowed, so that NumPy uses a radix sort."""
    if not (highest := codes.max(initial=0)):
        return np.arange(len(codes))
    return np.argsort(codes.astype(np.min_scalar_type(highest)), kind="stable")


def value_ranges(values: Ints) -> dict[int, slice]:
    """Return the range of each value, in an array that has equal values together."""
    if not len(values):
        return {}
    if values[0] == values[-1]:
        return {int(values[0]): slice(0, len(values))}
    cuts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return {int(values[start]): slice(start, end) for start, end in pairwise(cuts)}


def highest_before(values: Ints, runs: Ints) -> Ints:
    """Return the highest earlier value in each value's run, or 0. Run numbers must ascend."""
    shifts = runs * (values.max(initial=0) + 1)
    highest = np.maximum.accumulate(values + shifts)
    return np.asarray(np.maximum(np.concatenate([[0], highest])[:-1] - shifts, 0))


def last_in_run(chosen: Flags, runs: Ints, count: int) -> Ints:
    """Return the position of the last chosen entry in each of `count` runs, or -1."""
    positions = np.flatnonzero(chosen)
    positions = positions[np.diff(runs[positions], append=-1) != 0]
    last = np.full(count, -1)
    last[runs[positions]] = positions
    return last


def take_or_null(values: pa.Array | pa.Table, positions: Ints) -> pa.Array | pa.Table:
    return values.take(pa.array(positions, mask=positions < 0))
