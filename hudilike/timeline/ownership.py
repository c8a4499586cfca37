"""Telling hudilike's instants on Hudi's timeline from another program's.

Times alone do not show it: a slow writer completes an old instant, and a clock may be behind.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

from hudilike.errors import CorruptTableError, UnsupportedError
from hudilike.format import hudi_records, paths
from hudilike.format.paths import InstantName
from hudilike.format.properties import decode_properties
from hudilike.metadata import listing
from hudilike.metadata.slot import Slot
from hudilike.metadata.snapshot import Snapshot
from hudilike.storage import Storage
from hudilike.timeline.archive import was_archived
from hudilike.timeline.foreign import COMMIT_ACTIONS
from hudilike.timeline.markers import marked_paths
from hudilike.timeline.slots import Slots


def foreign_instants(slots: Slots, names: Collection[str]) -> list[InstantName]:
    """The instants among these timeline files that hudilike neither began nor adopted.

    The slots must have been read after the names were listed. The cheapest proofs come first.
    """
    storage, head = slots.storage, slots.seen
    adopted = set(head.definition.adopted_commits)
    decided = _decided(slots.recent)
    suspects = [
        instant
        for instant in _latest_states(names)
        if instant.time not in adopted and (instant.time, instant.completed) not in decided
    ]
    if suspects:
        # Only hudilike gives an instant the same completion time in the metadata table.
        twins = storage.names(f"{paths.METADATA_TABLE}/{paths.TIMELINE}", min(suspects).time)
        times = {name.partition(".")[0] for name in twins}
        suspects = [i for i in suspects if f"{i.time}_{i.completed}" not in times]
    suspects = [instant for instant in suspects if not _is_marked_as_ours(storage, head, instant)]
    if suspects:
        suspects = slots.reading(lambda: _not_in_slots(slots, suspects))
    # One of our own may have been archived or rolled back since it was listed.
    return [i for i in suspects if storage.exists(f"{paths.TIMELINE}/{i.name}")]


def foreign_change(slots: Slots, names: Collection[str]) -> str | None:
    """What another program has done to the table, or is doing, if anything."""
    if found := foreign_instants(slots, names):
        return describe_instant(found[-1])
    return changed_properties(slots.storage, slots.seen)


def changed_properties(storage: Storage, head: Snapshot) -> str | None:
    """Hudi can add an index or upgrade a table with no instant. We would leave that index stale."""
    try:
        found = decode_properties(storage.read(paths.PROPERTIES))
    except (FileNotFoundError, CorruptTableError):
        return None  # That is damage, which `repair` mends.
    announced = found.get("hoodie.table.metadata.partitions", "")
    if not announced and head.number == 0:
        return None  # An adoption announces the metadata table last.
    for name, ours in (
        ("hoodie.table.metadata.partitions", listing.PARTITION),
        ("hoodie.table.metadata.partitions.inflight", ""),
        ("hoodie.table.version", str(head.definition.table_version)),
    ):
        if found.get(name, "") != ours:
            return f"has set {name}={found.get(name, '')} in"
    return None


def describe_instant(instant: InstantName) -> str:
    verb = "has completed" if instant.completed else "has begun"
    return f"{verb} the {instant.action} {instant.time} of"


def refusal(storage: Storage, change: str) -> UnsupportedError:
    return UnsupportedError(
        f"another program {change} {storage.uri}. Let it finish or roll back, stop it, and take "
        "the table over again with: hudilike adopt"
    )


def adopted_instants(storage: Storage, head: Snapshot) -> tuple[str, ...]:
    """All that a table was adopted with. Format 1 lists only the commits among them."""
    earlier = (
        instant.time
        for instant in _latest_states(storage.names(paths.TIMELINE))
        if "" < instant.completed <= head.retention.floor_time
        and not hudi_records.is_own_file(storage.read(f"{paths.TIMELINE}/{instant.name}"))
    )
    return tuple(sorted({*head.definition.adopted_commits, *earlier}))


def _latest_states(names: Collection[str]) -> list[InstantName]:
    """Each instant's completed file, or else a pending one."""
    completed = {name.partition("_")[0] for name in names if "_" in name}
    latest = (name for name in names if name.partition(".")[0] not in completed)
    found = {(i.time, i.completed): i for i in map(paths.parse_instant, sorted(latest)) if i}
    return list(found.values())


def _is_marked_as_ours(storage: Storage, head: Snapshot, instant: InstantName) -> bool:
    """Whether an instant's files show that it is ours, which spares reading old slots."""
    is_forgotten = max(instant.time, instant.completed) <= head.retention.floor_time
    if instant.completed and instant.action in COMMIT_ACTIONS and not is_forgotten:
        return False
    if instant.completed and is_forgotten and head.definition.format_version == 1:
        return True  # It may have been adopted; see `adopted_instants`.
    with suppress(FileNotFoundError):
        if hudi_records.is_own_file(storage.read(f"{paths.TIMELINE}/{instant.name}")):
            return True
    # Hudi's heartbeat files are empty, and ours name their owner.
    with suppress(FileNotFoundError):
        if not instant.completed and storage.read(paths.heartbeat(instant.time)):
            return True
    # Version 0.1 showed an instant before its slot, and a power cut may have taken its heartbeat.
    if not instant.completed and marked_paths(storage, instant.time):
        return True
    # A writer that was paused while it published may have brought back an archived instant.
    return instant.time <= head.retention.archived and was_archived(storage, instant.time)


def _not_in_slots(slots: Slots, suspects: Sequence[InstantName]) -> list[InstantName]:
    decided = _decided(slots.completed_after(min(suspects).time, slots.latest()))
    return [i for i in suspects if (i.time, i.completed) not in decided]


def _decided(slots: Sequence[Slot]) -> set[tuple[str, str]]:
    """The time and completion time of each state in which these slots may show an instant."""
    undone = (slot.change.rollback.instant for slot in slots if slot.change.rollback)
    pending = {(time, "") for time in (*undone, *(slot.instant for slot in slots))}
    return pending | {(slot.instant, slot.completed) for slot in slots}
