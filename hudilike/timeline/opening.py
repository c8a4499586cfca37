"""Finding out what kind of table is at a location, and that nobody else has written to it."""

from hudilike.errors import CorruptTableError, UnsupportedError
from hudilike.format import paths
from hudilike.metadata.snapshot import Snapshot
from hudilike.storage import Storage
from hudilike.timeline import ownership
from hudilike.timeline.foreign import HudiTimeline, foreign_snapshot
from hudilike.timeline.slots import Slots, load_snapshot

# The timeline of this many slots fits one page of a bucket's listing.
_SLOTS_IN_A_PAGE = 300


def open_snapshot(storage: Storage) -> Snapshot:
    snapshot = load_snapshot(storage)
    if snapshot is None:
        if storage.exists(paths.slot(1)) and not storage.exists(paths.slot(0)):
            raise CorruptTableError(f"{paths.slot(0)} is missing")
        return foreign_snapshot(storage)
    return follow(Slots(storage, snapshot), lazily=True)


def follow(slots: Slots, *, lazily: bool = False, is_writing: bool = False) -> Snapshot:
    """The latest snapshot, checked against Hudi's timeline.

    `lazily`, the snapshot last seen will do, as long as the timeline shows nothing newer.
    """
    # The timeline first: whatever hudilike has published there is in the slots read after it.
    storage = slots.storage
    names = frozenset(storage.names(paths.TIMELINE, _start(slots.seen)))
    news = names - slots.checked_names
    snapshot = slots.seen
    if not lazily or snapshot.definition.is_released or _is_behind(snapshot, news):
        snapshot = slots.latest()
    if snapshot.definition.is_released:
        if is_writing:
            raise released_error(storage)
        return snapshot

    found = ownership.foreign_instants(slots, news)
    for instant in found:
        # Pending work changes no row yet, but for a restore, which begins by deleting files.
        if is_writing or instant.completed or instant.action == "restore":
            raise ownership.refusal(storage, ownership.describe_instant(instant))
    if is_writing and (change := ownership.changed_properties(storage, snapshot)):
        raise ownership.refusal(storage, change)
    if _is_behind(snapshot, news):
        raise CorruptTableError(f"{paths.slot(snapshot.number + 1)} is missing")
    if not found:
        slots.checked_names = names
    return snapshot


def check_sole_writer(slots: Slots) -> None:
    """Refuse a table on whose timeline another program has an instant. Damage passes."""
    names = frozenset(slots.storage.names(paths.TIMELINE)) - slots.checked_names
    if slots.latest().definition.is_released:
        raise released_error(slots.storage)
    if found := ownership.foreign_instants(slots, names):
        raise ownership.refusal(slots.storage, ownership.describe_instant(found[-1]))


def released_error(storage: Storage) -> UnsupportedError:
    return UnsupportedError(
        f"{storage.uri} was released to another program, so hudilike can only read its latest "
        "state; take it back with: hudilike adopt"
    )


def _start(snapshot: Snapshot) -> str:
    """Where to list the timeline from. One that no clean keeps short is listed only near its end.

    An earlier instant of another program's would have stopped the writers since, unless its clock
    is behind. Whatever removes files calls `check_sole_writer`, which lists all.
    """
    is_short = snapshot.retention.archived or snapshot.number < _SLOTS_IN_A_PAGE
    if is_short or snapshot.definition.is_adopted:
        return ""
    return min(snapshot.state.instant, snapshot.metadata_instants[0])


def _is_behind(snapshot: Snapshot, names: frozenset[str]) -> bool:
    later = (name for name in names if name.partition("_")[2].partition(".")[0] > snapshot.time)
    return bool(HudiTimeline.of(later).commits)
