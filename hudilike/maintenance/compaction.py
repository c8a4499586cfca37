"""Compaction: merging logs into new base files while writers go on."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import pyarrow as pa

from hudilike.errors import CorruptTableError, HudilikeError, UnavailableError
from hudilike.index.keys import order_keys
from hudilike.metadata.files import DataFile, FileSlice, file_slices, file_table, in_groups
from hudilike.metadata.slot import COMMITS, Change, Operation, PlannedSlice, Slot
from hudilike.metadata.tombstones import read_tombstones
from hudilike.runtime import CORES, Runtime, run_in_order
from hudilike.timeline.commit import MAX_RACES, Attempt, Committer, ConflictError
from hudilike.timeline.history import Commit, commit_of
from hudilike.timeline.publish import COMMIT
from hudilike.timeline.recovery import recover
from hudilike.timeline.slots import was_cleaned
from hudilike.write.files import FileWriter, Target

# Tombstone files grow to about this size, which bounds the memory that merging them takes.
_MAX_MERGED_TOMBSTONES = 1 << 20

Choice = Callable[[Sequence[FileSlice]], list[FileSlice]]


def compact(
    runtime: Runtime, committer: Committer, executor: Executor | None, choose: Choice = list
) -> Commit:
    """`choose` picks among the slices that have logs and that no other compaction has claimed."""
    for _ in range(MAX_RACES):
        recover(runtime, committer, thorough=True)
        seen = committer.slots.seen.number
        try:
            with suppress(ConflictError), ExitStack() as stack:
                # One hold for both, or under steady writes some commit would always come between.
                with committer.locked():
                    attempt = stack.enter_context(committer.attempt())
                    slices = _plan(committer, attempt, choose)
                if slices:
                    return _execute(runtime, committer, attempt, slices, executor)
                return Commit(None, str(Operation.COMPACT), None)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, CorruptTableError) and was_cleaned(runtime.storage, error, seen):
                continue
            # Free the file groups for the next compaction.
            with suppress(OSError, HudilikeError):
                recover(runtime, committer)
            raise
    raise UnavailableError("other writers kept a compaction from being planned")


def _plan(committer: Committer, attempt: Attempt, choose: Choice) -> list[FileSlice]:
    files = attempt.snapshot.files
    claimed = [group for groups in attempt.snapshot.compactions.values() for group in groups]
    logged = files["group"].to_numpy()[files["is_log"].to_numpy()]
    free = np.setdiff1d(logged, np.array(claimed, np.int64))
    slices = choose(file_slices(in_groups(files, free)))
    if slices:
        # A plan holds just the logs that completed before its instant, so no slot may intervene.
        plan = Change(Operation.PLAN_COMPACTION, slices=tuple(map(PlannedSlice.of, slices)))
        committer.commit(attempt, plan, lambda _: True)
    return slices


def _execute(
    runtime: Runtime,
    committer: Committer,
    attempt: Attempt,
    slices: Sequence[FileSlice],
    executor: Executor | None,
) -> Commit:
    snapshot = attempt.snapshot
    writer = FileWriter.of(runtime, snapshot.definition, attempt.instant, executor)
    files = merged_bases(runtime, writer, slices, executor)

    # Two compactions must not merge the same tombstone files, so only the oldest one may.
    merged = () if snapshot.compactions else _tombstones_to_merge(snapshot.tombstones)
    change = Change(
        Operation.COMPACT,
        file_table(files),
        tombstones=_merge_tombstones(writer, merged) if merged else {},
        merged_tombstones=merged,
        action=COMMIT,
        slices=tuple(map(PlannedSlice.of, slices)),
    )
    return commit_of(committer.commit(attempt, change, partial(_conflicts, change)))


def merged_bases(
    runtime: Runtime,
    writer: FileWriter,
    slices: Sequence[FileSlice],
    executor: Executor | None = None,
) -> list[DataFile]:
    """Write a new base file for each slice."""
    tasks = (partial(writer.merged_base, _target(slice_), slice_) for slice_ in slices)
    # Each task holds its file in memory, so more than one a core run only to overlap uploads.
    # A caller's executor bounds the memory by its number of workers.
    at_once = CORES if runtime.storage.folder else CORES + 1
    ahead = None if executor else at_once - 1
    return list(run_in_order(executor or runtime.executor, tasks, ahead=ahead))


def _conflicts(change: Change, since: Sequence[Slot]) -> bool:
    """Logs may come on top of the planned slices, but nothing may take those away."""
    groups = change.groups
    return any(
        other.resets
        or (other.definition and other.operation in COMMITS)
        or any(slice_.group in groups for slice_ in other.superseded)
        for other in (slot.change for slot in since)
    )


def _target(slice_: FileSlice) -> Target:
    first = slice_.files[0]
    return Target(first.partition, first.file_id, 0, slice_.next_row_id)


def _tombstones_to_merge(sizes: Mapping[str, int]) -> tuple[str, ...]:
    """The newest files, as long as merging them costs little more than they added."""
    chosen, total = [], 0
    for path, size in reversed(list(sizes.items())):
        if total + size > _MAX_MERGED_TOMBSTONES or size > max(
            2 * total, _MAX_MERGED_TOMBSTONES // 16
        ):
            break
        chosen.append(path)
        total += size
    return tuple(reversed(chosen)) if len(chosen) > 1 else ()


def _merge_tombstones(writer: FileWriter, oldest_first: Sequence[str]) -> dict[str, int]:
    table = pa.concat_tables(
        [read_tombstones(writer.storage, path, writer.definition) for path in oldest_first]
    )
    return writer.tombstones(1, table.take(order_keys(table["key"].combine_chunks()).last_rows()))
