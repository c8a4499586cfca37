"""An `Index` is the immutable record index at one commit: a stack of runs, as in an LSM tree.

A run is an immutable set of index entries, split into shards by hash and probed with NumPy.

A shard's entries stay in the order in which they came, since moving them would cost the most. Only
its column of handles is sorted: each handle packs a key's hash and its entry's position.

The older runs may be remote: still in the table's storage, and read a few blocks at a time.
"""

import mmap
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudilike.arrays import Flags, Ints, take_or_null, to_mask, value_ranges
from hudilike.compat import cached_property
from hudilike.format.keys import POSITION_BITS, POSITION_MASK, KeyOrder, hash_keys, order_keys
from hudilike.index.blocks import Blocks, hash_bounds, prefetch
from hudilike.memory import release_if_tight
from hudilike.runtime import Runtime
from hudilike.schema import TableMetadata

# The file group of an unknown key. A tombstone stores minus its time in milliseconds as its group.
NO_GROUP = 0

_ENTRY = ["key", "group", "row_id", "ordering"]
_CACHED_HANDLES = 1 << 12
# A probe steps through this many handles of a bucket, and then falls back to a binary search.
_STEPS = 4

# Runs merge once the newer ones hold this many times the keys of an older one.
_FANOUT = 3
# The version of a run whose commit is still under way.
_UNCOMMITTED = sys.maxsize
# A shard adds a handle and a bucket to each entry.
_HANDLE_BYTES = 12
# A remote run is downloaded whole once this share of its blocks has been fetched one by one.
_FETCHED_SHARE = 1 / 4


def entry_schema(ordering: pa.DataType) -> pa.Schema:
    return pa.schema(zip(_ENTRY, [pa.string(), pa.int64(), pa.int32(), ordering], strict=True))


def shard_schema(ordering: pa.DataType) -> pa.Schema:
    return pa.schema([*entry_schema(ordering), ("handle", pa.int64()), ("bucket", pa.int32())])


def entries(keys: pa.Array, groups: Ints, row_ids: Ints, ordering: pa.Array) -> pa.RecordBatch:
    columns = [keys, pa.array(groups), pa.array(row_ids.astype(np.int32)), ordering]
    return pa.RecordBatch.from_arrays(columns, _ENTRY)


def latest_entries(
    oldest_first: Sequence[pa.RecordBatch],
    hashes: Ints | None = None,
    counts: Callable[[Ints], Flags] | None = None,
) -> tuple[pa.RecordBatch, KeyOrder]:
    """Return each key's last entry, leaving out those whose group `counts` rejects."""
    batch = pa.concat_batches(oldest_first)
    order = order_keys(batch["key"], hashes)
    rows = order.last_rows()
    if counts:
        rows = rows[counts(batch["group"].to_numpy())[rows]]
    if len(rows) == len(batch):
        return batch, order
    order = order.only(rows)
    return batch.drop_columns("key").take(rows).add_column(0, "key", order.keys), order


def shard_of(distinct: pa.RecordBatch, order: KeyOrder) -> pa.RecordBatch:
    """Build a shard: the entries, their sorted handles, and where each hash bucket starts.

    Hashes are spread evenly, so a probe costs two cache misses where a binary search costs ten.
    """
    hashes = order.hashes
    buckets = _buckets(hashes, hashes[0], _bucket_scale(hashes[0], hashes[-1], len(hashes)))
    sizes = np.bincount(buckets, minlength=len(hashes))
    starts = np.zeros(len(hashes), np.int32)
    np.cumsum(sizes[:-1], out=starts[1:])
    columns = [*distinct.columns, hashes << POSITION_BITS | order.positions, starts]
    return pa.RecordBatch.from_arrays(columns, schema=shard_schema(distinct["ordering"].type))


def _bucket_scale(lowest: int, highest: int, count: int) -> float:
    return (count - 1) / max(highest - lowest, 1)


def _buckets(hashes: Ints, lowest: Ints, scale: float | NDArray[np.float64]) -> Ints:
    return np.asarray((hashes - lowest) * scale, np.int64)


def _by_shard(
    method: Callable[..., Ints], arrays: Sequence[Ints], shards: Ints, values: Ints
) -> Ints:
    """Call a method of each shard's array with that shard's values. `shards` ascends."""
    parts = [method(arrays[shard], values[span]) for shard, span in value_ranges(shards).items()]
    return parts[0] if len(parts) == 1 else np.concatenate([values[:0], *parts])


class _Probe:
    """Searches all the shards of a run together, since there may be a thousand of them."""

    def __init__(self, shards: Sequence[pa.RecordBatch]) -> None:
        self.entries = [shard.select(_ENTRY) for shard in shards]
        self.handles: list[Ints] = [shard["handle"].to_numpy() for shard in shards]
        self.sizes = np.array([*map(len, shards)])
        self.lowest, self.highest = (
            np.array([own[[0, -1]] for own in self.handles]).T >> POSITION_BITS
        )
        self._starts = [shard["bucket"].to_numpy() for shard in shards]
        self._scales = np.array([*map(_bucket_scale, self.lowest, self.highest, self.sizes)])
        self._is_small = self.sizes.sum() <= _CACHED_HANDLES

    def places(self, hashes: Ints) -> tuple[Ints, Ints]:
        """Return the shard and place of the first handle at or above each hash, or of the last."""
        hashes = np.minimum(hashes, self.highest[-1])
        shards, wanted = self.highest.searchsorted(hashes), hashes << POSITION_BITS
        if self._is_small:
            return shards, _by_shard(np.ndarray.searchsorted, self.handles, shards, wanted)
        lowest = self.lowest.take(shards)
        buckets = _buckets(np.maximum(hashes, lowest), lowest, self._scales.take(shards))
        places = _by_shard(np.ndarray.take, self._starts, shards, buckets).astype(np.int64)
        behind = np.flatnonzero(self.handles_at(shards, places) < wanted)
        for _ in range(_STEPS):
            places[behind] = later = places[behind] + 1
            behind = behind[self.handles_at(shards[behind], later) < wanted[behind]]
        search = np.ndarray.searchsorted
        places[behind] = _by_shard(search, self.handles, shards[behind], wanted[behind])
        return shards, places

    def handles_at(self, shards: Ints, places: Ints) -> Ints:
        return _by_shard(np.ndarray.take, self.handles, shards, places)

    def entries_of(self, shards: Ints, handles: Ints) -> pa.RecordBatch:
        rows, spans = pa.array(handles & POSITION_MASK), value_ranges(shards)
        parts = [self.entries[shard].take(rows[span]) for shard, span in spans.items()]
        return parts[0] if len(parts) == 1 else pa.concat_batches(parts)


@dataclass(frozen=True)
class Run:
    """One entry for each key. Shards are not empty, ascend by hash, and never split a hash."""

    shards: tuple[pa.RecordBatch, ...]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # No entry is from a later version than this.
    version: int = _UNCOMMITTED

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.shards))

    @cached_property
    def size_bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    @cached_property
    def _probe(self) -> _Probe:
        return _Probe(self.shards)

    def find(
        self, keys: pa.Array, positions: Ints, hashes: Ints
    ) -> Iterator[tuple[Ints, pa.RecordBatch]]:
        """Yield which of the ascending `hashes` belong to keys in this run, with their entries."""
        if not (self.shards and len(hashes)):
            return
        probe, asked = self._probe, np.arange(len(hashes))
        shards, places = probe.places(hashes)
        while len(asked):
            handles = probe.handles_at(shards, places)
            if not len(hits := np.flatnonzero(handles >> POSITION_BITS == hashes[asked])):
                return
            asked, shards, places = asked[hits], shards[hits], places[hits]
            found = probe.entries_of(shards, handles[hits])
            same = pc.equal(found["key"], keys.take(positions[asked]))
            if not same.false_count:
                yield asked, found
                return
            yield asked[to_mask(same)], found.filter(same)
            # Another key has this hash, so the next entry may be the one.
            again = ~to_mask(same) & (places + 1 < probe.sizes[shards])
            asked, shards, places = asked[again], shards[again], places[again] + 1

    def between(self, low: int, high: int) -> Iterator[tuple[pa.RecordBatch, Ints]]:
        """Yield the entries whose hashes are in a half-open range, together with those hashes."""
        if not self.shards:
            return
        probe = self._probe
        for shard in range(probe.highest.searchsorted(low), probe.lowest.searchsorted(high)):
            rows, handles = probe.entries[shard], probe.handles[shard]
            if low <= probe.lowest[shard] and probe.highest[shard] < high:
                hashes = np.empty_like(handles)
                hashes[handles & POSITION_MASK] = handles >> POSITION_BITS
                yield rows, hashes
            else:
                bounds = [(low << POSITION_BITS) - 1, (high << POSITION_BITS) - 1]
                handles = handles[slice(*handles.searchsorted(bounds, "right"))]
                yield rows.take(handles & POSITION_MASK), handles >> POSITION_BITS


def run_of(batches: Sequence[pa.RecordBatch]) -> Run:
    return Run((shard_of(*latest_entries(batches)),) if any(map(len, batches)) else ())


class RemoteRun:
    """A run in the table's storage. Reading it may raise `DamagedRunError`."""

    def __init__(self, blocks: Blocks, version: int) -> None:
        self.blocks, self.version = blocks, version
        self.id, self.size = blocks.name, blocks.keys
        # The same run on this host, once it has been downloaded.
        self.local: Run | None = None
        self._downloading = threading.Lock()

    def find(
        self, keys: pa.Array, positions: Ints, hashes: Ints
    ) -> Iterator[tuple[Ints, pa.RecordBatch]]:
        """Do as `Run.find` does, with the blocks of these hashes."""
        if len(hashes):
            near = self.blocks.read(np.unique(self.blocks.numbers(hashes)).tolist())
            found = near.filter(pc.is_in(near["key"], keys.take(positions)))
            yield from run_of([found]).find(keys, positions, hashes)

    def between(self, low: int, high: int) -> Iterator[tuple[pa.RecordBatch, Ints]]:
        first, last = self.blocks.numbers(np.array([low, high - 1])).tolist()
        near = self.blocks.read(range(first, last + 1))
        hashes = hash_keys(near["key"])
        inside = (low <= hashes) & (hashes < high)
        yield near.filter(inside), hashes[inside]

    def is_worth_downloading(self, hashes: Ints, used_bytes: int) -> bool:
        """Return whether the run fits the cache, and fetching blocks would soon cost as much."""
        blocks, sizes = self.blocks, self.blocks.runtime.sizes
        if used_bytes + blocks.data_bytes + self.size * _HANDLE_BYTES > sizes.cache_bytes:
            return False
        wanted = len(blocks.missing(np.unique(blocks.numbers(hashes)).tolist()))
        if not wanted:
            return blocks.fetched_count >= blocks.count
        is_most = wanted > max(sizes.lookup_blocks, blocks.count // 2)
        return is_most or blocks.fetched_count >= blocks.count * _FETCHED_SHARE

    def read(self) -> Run:
        runtime, ordering = self.blocks.runtime, self.blocks.schema.field("ordering").type
        shards = merged_shards([self], runtime.sizes.shard_keys)
        return replace(_make_run(shards, self.size, ordering, runtime), version=self.version)

    def download(self) -> None:
        """Set `local`, unless another thread is about to."""
        if self._downloading.acquire(blocking=False):
            try:
                self.local = self.local or self.read()
            finally:
                self._downloading.release()


AnyRun = Run | RemoteRun


def merged_shards(
    oldest_first: Sequence[AnyRun], shard_keys: int, counts: Callable[[Ints], Flags] | None = None
) -> Iterator[pa.RecordBatch]:
    """Merge runs one range of hashes at a time, so that memory stays bounded."""
    keys = sum(run.size for run in oldest_first)
    count = -(-keys // shard_keys)
    for low, high in pairwise(hash_bounds(count).tolist() if count else ()):
        release_if_tight(keys * _HANDLE_BYTES)
        if parts := [part for run in oldest_first for part in run.between(low, high)]:
            batches, hashes = zip(*parts, strict=True)
            latest, order = latest_entries(batches, np.concatenate(hashes), counts)
            if len(latest):
                yield shard_of(latest, order)


def _make_run(
    shards: Iterable[pa.RecordBatch], size: int, ordering: pa.DataType, runtime: Runtime
) -> Run:
    if size <= runtime.sizes.resident_run_keys:
        return Run(tuple(shards))
    with runtime.scratch_errors(), runtime.scratch_file() as file:
        write_shards(file, shard_schema(ordering), shards)
        file.flush()
        return Run(map_shards(file))


def write_shards(
    sink: IO[bytes] | pa.NativeFile, schema: pa.Schema, shards: Iterable[pa.RecordBatch]
) -> None:
    with pa.ipc.new_stream(sink, schema) as writer:
        for shard in shards:
            writer.write_batch(shard)


def read_shards(data: bytes | mmap.mmap) -> tuple[pa.RecordBatch, ...]:
    return tuple(shard for shard in pa.ipc.open_stream(pa.py_buffer(data)) if len(shard))


def map_shards(file: IO[bytes]) -> tuple[pa.RecordBatch, ...]:
    """Memory-map a file's shards. They stay valid if the file is removed."""
    return read_shards(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@dataclass(frozen=True)
class Found:
    """What the index knows of some keys. Unknown ones have no group and a null ordering value."""

    groups: Ints
    row_ids: Ints
    ordering: pa.Array

    @property
    def live(self) -> Flags:
        return np.asarray(self.groups != NO_GROUP)

    def take(self, rows: Ints) -> "Found":
        return Found(self.groups[rows], self.row_ids[rows], self.ordering.take(rows))


@dataclass(frozen=True)
class Index:
    ordering_type: pa.DataType
    runs: tuple[AnyRun, ...] = ()  # oldest first
    # The version and digest of the last commit that the entries include.
    version: int = -1
    digest: str = ""
    horizon_ms: int = 0
    # False if the index holds only the changes of some commits, and not the whole table.
    is_whole: bool = True
    # The newest version that the stored index is known to have. It is None after a rebuild.
    stored_version: int | None = None

    @property
    def remote_runs(self) -> list[RemoteRun]:
        return [run for run in self.runs if isinstance(run, RemoteRun)]

    @property
    def size_bytes(self) -> int:
        """The size of the runs that are on this host."""
        return sum(run.size_bytes for run in self.runs if isinstance(run, Run))

    def with_downloads(self) -> "Index":
        """Return this index with each run that has been downloaded in place of the remote one."""
        if not any(run.local for run in self.remote_runs):
            return self
        runs = (run.local or run if isinstance(run, RemoteRun) else run for run in self.runs)
        return replace(self, runs=tuple(runs))

    def downloaded(self) -> "Index":
        """Return this index with all its runs on this host, whatever their size."""
        runs = (run.local or run.read() if isinstance(run, RemoteRun) else run for run in self.runs)
        return replace(self, runs=tuple(runs))

    def lookup(self, order: KeyOrder, runtime: Runtime | None = None) -> Found:
        """Look up the keys, and return their entries in the order in which they were given.

        With a `runtime`, many keys are probed in parallel, since probes mostly wait for memory.
        """
        for run in reversed(self.remote_runs):
            if not run.local and run.is_worth_downloading(
                order.hashes, self.with_downloads().size_bytes
            ):
                run.download()
        return self.with_downloads()._lookup(order, runtime)

    def _lookup(self, order: KeyOrder, runtime: Runtime | None) -> Found:
        count = len(order.keys)
        if remote := self.remote_runs:
            # The keys are taken a few blocks at a time, so that memory stays bounded.
            blocks = max((run.blocks for run in remote), key=lambda blocks: blocks.count)
            firsts = np.flatnonzero(np.diff(blocks.numbers(order.hashes), prepend=-1))
            cuts = [*firsts[:: blocks.runtime.sizes.lookup_blocks].tolist(), count]
            hits = [hit for cut in pairwise(cuts) for hit in self._probe(order, slice(*cut))]
        elif runtime:
            step = max(-(-count // runtime.width), runtime.sizes.lookup_task_keys)
            parts = [slice(at, at + step) for at in range(0, count, step)]
            hits = list(chain(*runtime.run([partial(self._probe, order, part) for part in parts])))
        else:
            hits = self._probe(order, slice(count))
        groups, row_ids = np.zeros(count, np.int64), np.zeros(count, np.int64)
        if not hits:
            return Found(groups, row_ids, pa.nulls(count, self.ordering_type))

        rows, batches = zip(*hits, strict=True)
        found, known = pa.concat_batches(batches), np.concatenate(rows)
        stored, sources = found["group"].to_numpy(), np.full(count, -1)
        groups[known], row_ids[known] = np.maximum(stored, NO_GROUP), found["row_id"].to_numpy()
        sources[known] = np.where(self.still_counts(stored), np.arange(len(found)), -1)
        return Found(groups, row_ids, take_or_null(found["ordering"], sources))

    def _probe(self, order: KeyOrder, stretch: slice) -> list[tuple[Ints, pa.RecordBatch]]:
        """Probe the runs, newest first, for some keys. Return the hits' positions and entries."""
        positions, hashes, hits = order.positions[stretch], order.hashes[stretch], []
        remote = self.remote_runs
        for run in reversed(self.runs):
            if remote and run is remote[-1]:
                prefetch([run.blocks for run in remote], hashes)
            if found := list(run.find(order.keys, positions, hashes)):
                hits += [(positions[asked], part.drop_columns("key")) for asked, part in found]
                known = np.concatenate([asked for asked, _ in found])
                positions, hashes = np.delete(positions, known), np.delete(hashes, known)
        return hits

    def at_commit(self, version: int, digest: str, horizon_ms: int) -> "Index":
        runs = tuple(
            replace(run, version=version) if isinstance(run, Run) and run.version > version else run
            for run in self.runs
        )
        return replace(self, runs=runs, version=version, digest=digest, horizon_ms=horizon_ms)

    def still_counts(self, groups: Ints) -> Flags:
        """Mark live entries, and tombstones that have not expired if the table has an ordering."""
        if pa.types.is_null(self.ordering_type):
            return np.asarray(groups > NO_GROUP)
        return np.asarray((groups > NO_GROUP) | (-groups >= self.horizon_ms))

    def knows_any(self, order: KeyOrder) -> bool:
        hits = (run.find(order.keys, order.positions, order.hashes) for run in self.runs)
        return any(len(asked) for found in hits for asked, _ in found)

    def updated(self, oldest_first: Sequence[pa.RecordBatch], runtime: Runtime) -> "Index":
        """Return this index with newer entries added. The last entry for a key wins."""
        return self.add_distinct(*latest_entries(oldest_first), runtime)

    def add_distinct(self, entries: pa.RecordBatch, order: KeyOrder, runtime: Runtime) -> "Index":
        """Return this index with entries for distinct keys added. Their buffers are not copied."""
        if not len(entries):
            return self
        if len(entries) > POSITION_MASK:
            half = len(entries) // 2
            return self.updated([entries[:half]], runtime).updated([entries[half:]], runtime)
        make_run = partial(_make_run, ordering=self.ordering_type, runtime=runtime)
        runs = [*self.with_downloads().runs, make_run([shard_of(entries, order)], len(entries))]
        sizes = [run.size for run in runs]
        # Only the runs above the remote ones merge, since that needs no request.
        lowest = max((i + 1 for i, run in enumerate(runs) if isinstance(run, RemoteRun)), default=0)
        places = range(lowest, len(runs))
        outgrown = (i for i in places if sizes[i] * _FANOUT <= sum(sizes[i + 1 :]))
        if (first := next(outgrown, None)) is not None:
            # Expired tombstones can be dropped only if no older run has an entry that they hide.
            counts = self.still_counts if first == 0 and self.is_whole else None
            shards = merged_shards(runs[first:], runtime.sizes.shard_keys, counts)
            runs[first:] = [make_run(shards, sum(sizes[first:]))]
        return replace(self, runs=tuple(run for run in runs if run.size))


def empty_index(metadata: TableMetadata) -> Index:
    ordering = metadata.stored_ordering
    return Index(pa.null() if ordering is None else ordering.type)
