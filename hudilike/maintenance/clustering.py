"""Clustering: merging small file groups, splitting oversized ones, and sorting rows."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from hudilike.errors import InvalidInputError
from hudilike.metadata.definition import Definition
from hudilike.metadata.files import DataFile, FileSlice, file_slices, file_table
from hudilike.metadata.slot import Change, Operation, PlannedSlice, Slot
from hudilike.metadata.snapshot import Snapshot
from hudilike.read.slices import SliceReader
from hudilike.runtime import CORES, Runtime, Sizes, run_in_order
from hudilike.timeline.commit import Attempt, Committer, ConflictError
from hudilike.timeline.history import Commit, commit_of
from hudilike.timeline.publish import REPLACE_COMMIT
from hudilike.timeline.recovery import recover
from hudilike.timeline.transact import transact
from hudilike.write.files import FileWriter, Target

# All as shares of a full file group.
_SMALL, _OVERSIZED = 0.5, 1.5
_SORTED_TOGETHER = 8
_QUIET_ATTEMPTS = 3


@dataclass(frozen=True)
class _Bin:
    """Slices of one partition that one task reads, and the number of groups that it makes."""

    slices: list[FileSlice]
    groups: int

    @property
    def size_bytes(self) -> int:
        return sum(file.size for slice_ in self.slices for file in slice_.files)


def cluster(
    runtime: Runtime, committer: Committer, sort_by: Sequence[str], executor: Executor | None
) -> Commit:
    work = partial(_attempt, runtime, committer, sort_by, executor)
    return transact(runtime, committer, work, action=REPLACE_COMMIT, is_brief=False)


def cluster_quiet(
    runtime: Runtime, committer: Committer, budget_bytes: int, executor: Executor | None = None
) -> Commit:
    """Cluster only what nobody else is working on, and give way rather than keep the lock."""
    recover(runtime, committer)
    began = committer.slots.latest().time
    for _ in range(_QUIET_ATTEMPTS):
        # Looking first spares reserving an instant when there is nothing to do.
        if not _quiet_bins(committer.slots.latest(), began, runtime.sizes, budget_bytes):
            break
        with suppress(ConflictError), ExitStack() as stack:
            # One hold for both, or two workers could each give way to the other.
            with committer.locked():
                attempt = stack.enter_context(committer.attempt(REPLACE_COMMIT))
                if _has_rival(committer, attempt):
                    break
            bins = _quiet_bins(attempt.snapshot, began, runtime.sizes, budget_bytes)
            # With no lock, a rival may have finished since the snapshot.
            if bins == _quiet_bins(committer.slots.latest(), began, runtime.sizes, budget_bytes):
                return _execute(runtime, committer, attempt, bins, (), executor)
    return Commit(None, str(Operation.CLUSTER), None)


def _has_rival(committer: Committer, attempt: Attempt) -> bool:
    """Whether another clustering, an overwrite or a restore is under way."""
    actions = committer.heartbeats.actions()
    return any(actions[other] == REPLACE_COMMIT for other in actions.keys() - {attempt.instant})


def _quiet_bins(snapshot: Snapshot, began: str, sizes: Sizes, budget_bytes: int) -> list[_Bin]:
    """Slices with logs are left to compaction, and those written since `began` to their writers."""
    quiet = [s for s in file_slices(snapshot.files) if not s.logs and s.version <= began]
    bins = _partition_bins(quiet, sizes, sorts=False)
    chosen: list[_Bin] = []
    for bin_ in sorted(bins, key=lambda b: b.size_bytes / len(b.slices)):
        if budget_bytes > 0 and (bin_.size_bytes <= budget_bytes or not chosen):
            chosen.append(bin_)
            budget_bytes -= bin_.size_bytes
    return chosen


def _attempt(
    runtime: Runtime,
    committer: Committer,
    sort_by: Sequence[str],
    executor: Executor | None,
    attempt: Attempt,
) -> Commit:
    snapshot = attempt.snapshot
    order = [_sort_key(column, snapshot.definition) for column in sort_by]
    bins = _partition_bins(file_slices(snapshot.files), runtime.sizes, sorts=bool(order))
    return _execute(runtime, committer, attempt, bins, order, executor)


def _execute(
    runtime: Runtime,
    committer: Committer,
    attempt: Attempt,
    bins: Sequence[_Bin],
    order: Sequence[tuple[str, str]],
    executor: Executor | None,
) -> Commit:
    if not bins:
        return Commit(None, str(Operation.CLUSTER), None)

    writer = FileWriter.of(runtime, attempt.snapshot.definition, attempt.instant, executor)
    tasks = (
        partial(_rewrite, writer, b, order, [runtime.new_id() for _ in range(b.groups)])
        for b in bins
    )
    # Sorting holds several file groups in memory, so fewer tasks run at once.
    results = run_in_order(
        executor or runtime.executor, tasks, ahead=None if executor else CORES // 2
    )
    files = [file for made in results for file in made]
    replaced = tuple(PlannedSlice.of(slice_) for b in bins for slice_ in b.slices)
    change = Change(Operation.CLUSTER, file_table(files), replaced=replaced)
    return commit_of(committer.commit(attempt, change, partial(_conflicts, change.groups)))


def _conflicts(groups: set[int], since: Sequence[Slot]) -> bool:
    return any(s.change.definition or s.change.resets or s.change.groups & groups for s in since)


def _sort_key(column: str, definition: Definition) -> tuple[str, str]:
    schema = definition.schema
    if column not in schema.names or pa.types.is_nested(schema.field(column).type):
        flat = ", ".join(field.name for field in schema if not pa.types.is_nested(field.type))
        raise InvalidInputError(f"cannot sort by {column!r}; the flat columns are: {flat}")
    return definition.layout.stored_name(column), "ascending"


def _partition_bins(slices: Sequence[FileSlice], sizes: Sizes, *, sorts: bool) -> list[_Bin]:
    by_partition: dict[str, list[FileSlice]] = {}
    for slice_ in slices:
        by_partition.setdefault(slice_.files[0].partition, []).append(slice_)
    return [b for members in by_partition.values() for b in _bins(members, sizes, sorts)]


def _bins(slices: Sequence[FileSlice], sizes: Sizes, sorts: bool) -> Iterator[_Bin]:
    chosen: list[FileSlice] = []
    total, limit = 0.0, _SORTED_TOGETHER if sorts else 1
    for slice_ in slices:
        share = _share(slice_, sizes)
        if share > _OVERSIZED and not sorts:
            yield _Bin([slice_], int(np.ceil(share)))
        elif share < _SMALL or sorts:
            if chosen and total + share > limit:
                yield _Bin(chosen, int(np.ceil(total)))
                chosen, total = [], 0.0
            chosen.append(slice_)
            total += share
    # One small group stays as it is, unless it is empty.
    if len(chosen) > 1 or (chosen and (sorts or not total)):
        yield _Bin(chosen, int(np.ceil(total)))


def _share(slice_: FileSlice, sizes: Sizes) -> float:
    written = sum(file.rows or 0 for file in slice_.files)
    row_bytes = sum(file.data_bytes for file in slice_.files) / max(written, 1)
    return slice_.rows * max(1 / sizes.group_rows, row_bytes / sizes.group_bytes)


def _rewrite(
    writer: FileWriter, bin_: _Bin, order: Sequence[tuple[str, str]], ids: Sequence[uuid.UUID]
) -> list[DataFile]:
    reader = SliceReader(writer.storage, writer.definition)
    rows = pa.concat_tables(
        [reader.all(slice_, writer.carried_schema).table for slice_ in bin_.slices]
    )
    rows = rows.sort_by(order) if order else rows
    cuts = np.linspace(0, len(rows), len(ids) + 1).astype(int).tolist()
    partition = bin_.slices[0].files[0].partition
    return [
        writer.new_group(Target(partition, f"{id_}-0", 0, end - start), rows[start:end])
        for id_, start, end in zip(ids, cuts, cuts[1:], strict=False)
        if end > start
    ]
