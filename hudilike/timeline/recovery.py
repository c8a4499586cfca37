"""Clearing up after writers and compactions that died. Whoever comes next does it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from hudilike.errors import CommitUnknownError, UnavailableError
from hudilike.format import paths
from hudilike.metadata.slot import Change, Operation, Rollback, Slot
from hudilike.runtime import Runtime
from hudilike.storage import Storage
from hudilike.timeline import publish
from hudilike.timeline.archive import archive, was_completed
from hudilike.timeline.commit import Attempt, Committer, ConflictError
from hudilike.timeline.foreign import HudiTimeline
from hudilike.timeline.ledger import Ledger
from hudilike.timeline.markers import marked_paths
from hudilike.timeline.opening import check_sole_writer, follow

log = logging.getLogger("hudilike")


def recover(runtime: Runtime, committer: Committer, *, thorough: bool = False) -> None:
    """Finish or roll back each abandoned instant.

    Heartbeats show most of them, for one small listing. A `thorough` search also finds those whose
    heartbeat was lost, as in a power cut.
    """
    if thorough:
        check_sole_writer(committer.slots)
    archived = follow(committer.slots, lazily=True, is_writing=True).retention.archived
    early = (name for name in committer.slots.checked_names if name[: len(archived)] <= archived)
    if archived and any(map(paths.parse_instant, early)):
        committer.settled()
        archive(runtime.storage, archived)
    suspects = unfinished(runtime.storage, committer) if thorough else set()
    for instant in committer.heartbeats.abandoned(suspects):
        committer.slots.reading(partial(resolve, runtime, committer, instant))


def unfinished(storage: Storage, committer: Committer) -> set[str]:
    """Every instant that has left signs of work under way."""
    marked = {path.partition("/")[0] for path in storage.walk(paths.MARKERS)}
    return marked | HudiTimeline.read(storage).pending | {*committer.slots.latest().compactions}


def resolve(
    runtime: Runtime, committer: Committer, instant: str, strays: Sequence[str] = ()
) -> None:
    """End an instant that seems abandoned. `strays` are files of it that no commit lists."""
    storage = runtime.storage
    with committer.locked(), suppress(ConflictError), committer.attempt() as attempt:
        if instant not in committer.heartbeats.abandoned([instant], own=attempt.instant):
            return
        # Another program may have begun it since the timeline was checked.
        check_sole_writer(committer.slots)
        files = sorted({*strays, *marked_paths(storage, instant)})
        if instant <= attempt.snapshot.retention.floor_time:
            # Its slots are gone, so it can no longer commit. Only the ledger says if it ever did.
            committed = Ledger.of(committer.slots, attempt.snapshot).entries
            action = (
                _pending_action(storage, instant) if not was_completed(storage, instant) else None
            )
            publish.remove_work(storage, instant, action, [p for p in files if p not in committed])
            publish.release_instant(storage, instant)
            return
        end = _ending(committer.slots.completed_after(instant, attempt.snapshot), instant)
        if end is None:
            _roll_back(storage, committer, attempt, instant, files)
            return
        if end.rollback and end.rollback.instant == instant:
            # Its owner may have shown its action only after the rollback had guessed one.
            publish.remove_work(storage, instant, _pending_action(storage, instant), files)
        else:
            publish.remove_work(storage, instant, None, strays)
        publish.release_instant(storage, instant)


def _ending(slots: Sequence[Slot], instant: str) -> Change | None:
    """The decision that committed an instant or rolled it back."""
    for slot in slots:
        change = slot.change
        if change.rollback and change.rollback.instant == instant:
            return change
        if slot.instant == instant and change.operation is not Operation.PLAN_COMPACTION:
            return change
    return None


def _roll_back(
    storage: Storage, committer: Committer, attempt: Attempt, instant: str, files: list[str]
) -> None:
    """Through a slot, so that an owner that is only paused can no longer commit."""
    is_compaction = instant in attempt.snapshot.compactions
    action = publish.COMPACTION if is_compaction else _pending_action(storage, instant)
    if not (
        files
        or action
        or storage.exists(paths.heartbeat(instant))
        or storage.walk(paths.markers(instant))
    ):
        return  # Its owner has cleared up by itself.
    log.info("rolling back the abandoned instant %s of %s", instant, storage.uri)
    change = Change(
        Operation.ROLLBACK, rollback=Rollback(instant, action or publish.DELTA_COMMIT, files)
    )
    try:
        committer.commit(attempt, change, lambda since: _concerns(since, instant))
    except CommitUnknownError as error:
        # The caller's own work has not begun.
        raise UnavailableError(f"could not roll back instant {instant}: {error}") from error


def _pending_action(storage: Storage, instant: str) -> str | None:
    for action in (
        publish.DELTA_COMMIT,
        publish.COMMIT,
        publish.REPLACE_COMMIT,
        publish.COMPACTION,
    ):
        if any(storage.exists(path(instant, action)) for path in (paths.requested, paths.inflight)):
            return action
    return None


def _concerns(slots: Sequence[Slot], instant: str) -> bool:
    return _ending(slots, instant) is not None or any(slot.instant == instant for slot in slots)
