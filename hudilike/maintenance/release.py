"""Handing a table over to another program, and moving one to the newest format.

Each is one commit that rewrites some file groups and changes the table's definition.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from hudilike.errors import CommitUnknownError, UnavailableError
from hudilike.format import instants, paths, private
from hudilike.format.partitions import is_too_long, reads_as_null
from hudilike.maintenance.compaction import merged_bases
from hudilike.metadata.definition import COPY_ON_WRITE, Definition
from hudilike.metadata.files import FileSlice, file_slices, file_table
from hudilike.metadata.slot import Change, Operation, PlannedSlice, changes_the_table
from hudilike.metadata.snapshot import Snapshot
from hudilike.metadata.zone_maps import column_names
from hudilike.runtime import Runtime
from hudilike.storage import Storage
from hudilike.timeline.commit import Attempt, Committer
from hudilike.timeline.foreign import HudiTimeline
from hudilike.timeline.history import Commit, commit_of
from hudilike.timeline.ownership import adopted_instants, foreign_instants
from hudilike.timeline.publish import COMMIT, DELTA_COMMIT, is_published, publish
from hudilike.timeline.recovery import recover
from hudilike.timeline.slots import Slots
from hudilike.timeline.transact import transact
from hudilike.write.files import FileWriter

log = logging.getLogger("hudilike")

# Quick commits run a little ahead of the clock, which is worth waiting for.
_MAX_WAIT_MS = 5000
# The files that version 0.1 replaced without removing Hadoop's checksums of them.
_REPLACED = (paths.PROPERTIES, f"{paths.TIMELINE}/history/_version_")


def release(runtime: Runtime, committer: Committer) -> Commit:
    """End hudilike's writing. Spark's indexes miss keys that are only in logs, so none is left."""
    storage = runtime.storage
    if (head := committer.slots.latest()).definition.is_released:
        finish_release(committer.slots, head)
        return Commit(None, str(Operation.RELEASE), None)

    def work(attempt: Attempt) -> Commit:
        head = attempt.snapshot
        if instants.to_ms(head.time) - runtime.clock.now_ms() > _MAX_WAIT_MS:
            raise UnavailableError(
                f"the timeline of {storage.uri} is ahead of the clock, so the next writer's "
                "commits would be invisible; release it after "
                f"{instants.to_datetime(head.time):%Y-%m-%d %H:%M:%S} UTC"
            )
        pending = HudiTimeline.read(storage).pending
        if others := pending.union(committer.heartbeats.actions()) - {attempt.instant}:
            raise UnavailableError(
                f"instant {min(others)} of {storage.uri} is under way; stop the table's writers "
                "and compactors, and try again"
            )
        definition = replace(_upgraded(storage, head), is_released=True)
        return _rewrite(runtime, committer, attempt, Operation.RELEASE, definition)

    try:
        commit = _transact(runtime, committer, work, is_brief=True)
    except CommitUnknownError as error:
        message = f"{error}. Release the table again before another program writes to it"
        raise CommitUnknownError(message, instant=error.instant) from error
    ahead_ms = instants.to_ms(committer.slots.seen.time) - runtime.clock.now_ms()
    runtime.clock.sleep(max(ahead_ms + 1, 0) / 1000)
    return commit


def finish_release(slots: Slots, head: Snapshot) -> None:
    """Publish a release that was cut short, unless the next writer has been at work since."""
    storage, slot = slots.storage, slots.get(head.number)
    if not (is_published(storage, slot) or foreign_instants(slots, storage.names(paths.TIMELINE))):
        publish(storage, slot, head.definition)


def upgrade(runtime: Runtime, committer: Committer) -> Commit:
    """Move a table to the newest format, and rewrite the files that Spark could misread."""

    def work(attempt: Attempt) -> Commit:
        if attempt.snapshot.definition.format_version == private.VERSION:
            return Commit(None, str(Operation.UPGRADE), None)
        definition = _upgraded(runtime.storage, attempt.snapshot)
        return _rewrite(runtime, committer, attempt, Operation.UPGRADE, definition)

    return _transact(runtime, committer, work, is_brief=False)


def _transact(
    runtime: Runtime, committer: Committer, work: Callable[[Attempt], Commit], *, is_brief: bool
) -> Commit:
    recover(runtime, committer, thorough=True)
    head = committer.slots.seen
    if head.definition.format_version == 1:
        _drop_stale_checksums(runtime.storage)
        # Java can miss entries in the metadata table's files of version 0.1.
        committer.compact_metadata(at_least=0)
    action = COMMIT if head.definition.table_type == COPY_ON_WRITE else DELTA_COMMIT
    return transact(runtime, committer, work, action=action, is_brief=is_brief)


def _upgraded(storage: Storage, head: Snapshot) -> Definition:
    definition = head.definition
    if definition.format_version == private.VERSION:
        return definition
    for name in definition.partition_names:
        if _has_misread_values(head, name):
            log.warning(
                "Spark misreads the rows of %s whose %s is empty, __HIVE_DEFAULT_PARTITION__ or "
                "too long for a folder's name; upsert them with another value",
                *(storage.uri, name),
            )
    adopted = adopted_instants(storage, head) if definition.is_adopted else ()
    return replace(definition, format_version=private.VERSION, adopted_commits=adopted)


def _has_misread_values(head: Snapshot, name: str) -> bool:
    """Whether a partition column has a value that version 0.1 took and upserts now refuse."""
    lowest = column_names(name)[0]
    if lowest not in head.files.column_names or head.files[lowest].type != pa.string():
        return False
    values = head.files[lowest].unique()
    folders = head.definition.folder_style.folders(name, values).dictionary
    return bool(reads_as_null(values).true_count or is_too_long(folders).true_count)


def _drop_stale_checksums(storage: Storage) -> None:
    for folder, _, name in (path.rpartition("/") for path in _REPLACED):
        storage.delete(f"{folder}/.{name}.crc")


def _rewrite(
    runtime: Runtime,
    committer: Committer,
    attempt: Attempt,
    operation: Operation,
    definition: Definition,
) -> Commit:
    before = attempt.snapshot.definition
    retypes = not definition.layout.stored.equals(before.layout.stored)

    def is_due(slice_: FileSlice) -> bool:
        is_old = before.format_version == 1 and any(file.is_early for file in slice_.files)
        return retypes or is_old or (definition.is_released and bool(slice_.logs))

    slices = list(filter(is_due, file_slices(attempt.snapshot.files)))
    files = merged_bases(runtime, FileWriter.of(runtime, definition, attempt.instant), slices)
    planned = tuple(map(PlannedSlice.of, slices))
    change = Change(operation, file_table(files), slices=planned, definition=definition)
    return commit_of(committer.commit(attempt, change, changes_the_table))
