"""Applies each call to a real table and to a plain model, and saves what the model expects."""

import json
from collections import Counter
from pathlib import Path

import pyarrow as pa

from hudilike import Table

DELETED = "_hoodie_is_deleted"
# With these, no state and no tombstone grows too old, on whatever day a test runs.
FOREVER = {"retain_for": "36500d", "tombstone_retention": "36500d"}


class Model:
    """A table as dicts. Only the instants and times of its commits come from the real one."""

    def __init__(self, path, schema, key="id", ordering=None, partition_by=(), **options):
        self.path, self.schema, self.ordering = Path(path), schema, ordering
        self.key = [key] if isinstance(key, str) else key
        self.definition = {
            "key": self.key,
            "ordering": ordering,
            "partition_by": partition_by,
            "table_type": options.get("table_type", "merge_on_read"),
        }
        self.settings = dict(options.get("settings", {}))
        # For each key, its row and the number of the event that wrote it.
        self.rows = {}
        # For each key, live or deleted, the ordering value that an event must reach.
        self.newest = {}
        self.events, self.history, self.unreadable = [], [], []
        self.savepoints, self.checkpoints, self.details = {}, {}, {}
        self._states = {}

    def apply(self, events):
        return Counter(map(self._apply, events))

    def record(self, commit, operation, counts=()):
        """Note the present rows as those of a commit, and return its instant."""
        times = {"instant": commit.instant, "completed_at": commit.completed_at.isoformat()}
        self.history.append({**times, "operation": operation, **dict(counts)})
        self._states[commit.instant] = self.schema, dict(self.rows), dict(self.newest)
        return commit.instant

    def record_latest(self, operation, counts=()):
        """The same for a commit that another process made."""
        with Table.open(self.path) as table:
            return self.record(table.history()[-1], operation, counts)

    def go_back(self, instant):
        self.schema, rows, newest = self._states[instant]
        self.rows, self.newest = dict(rows), dict(newest)

    def give_up(self, instants):
        self.unreadable += instants
        self.history = [c for c in self.history if c["instant"] not in self.unreadable]

    def save(self):
        folder = self.path.with_suffix(".expected")
        folder.mkdir()

        def write(name, rows, schema):
            with pa.ipc.new_stream(str(folder / f"{name}.arrows"), schema) as stream:
                stream.write(pa.Table.from_pylist(rows, schema))

        before = {}
        for instant in (commit["instant"] for commit in self.history):
            schema, rows, _ = self._states[instant]
            write(f"{instant}.rows", [row for row, _ in rows.values()], schema)
            changed = pa.schema([*map(schema.field, self.key), ("_change_type", pa.string())])
            write(f"{instant}.changes", list(_changes(before, rows)), changed)
            before = rows
        write(
            "late", [e for e in self.events if self._is_late(e) and DELETED not in e], self.schema
        )
        names = "definition settings history unreadable savepoints checkpoints details"
        facts = {name: getattr(self, name) for name in names.split()}
        (folder / "facts.json").write_text(json.dumps(facts, indent=1))

    def key_of(self, row):
        return tuple(row[name] for name in self.key)

    def _is_late(self, event):
        value, newest = event.get(self.ordering), self.newest.get(self.key_of(event))
        return value is not None and newest is not None and value < newest

    def _apply(self, event):
        self.events.append(event)
        key = self.key_of(event)
        if self._is_late(event):
            return "skipped"
        if event.get(self.ordering) is not None:
            self.newest[key] = event[self.ordering]
        if DELETED in event:
            return "deleted" if self.rows.pop(key, None) else "skipped"
        outcome = "updated" if key in self.rows else "inserted"
        self.rows[key] = event, len(self.events)
        return outcome


def _changes(before, after):
    for key, (row, number) in (before | after).items():
        if key not in after:
            yield row | {"_change_type": "delete"}
        elif key not in before:
            yield row | {"_change_type": "insert"}
        elif number != before[key][1]:
            yield row | {"_change_type": "update"}


class Recorder(Model):
    """A model that makes the same calls on a real table."""

    def __init__(self, path, schema, key="id", settings=FOREVER, **options):
        super().__init__(path, schema, key, settings=settings, **options)
        self.table = Table.create(path, schema, key=key, settings=settings, **options)

    def upsert(self, *events, checkpoint=None):
        commit = self.table.upsert(self.as_arrow(events), checkpoint=checkpoint)
        return self.record(commit, "upsert", self.apply(events))

    def delete(self, *ids):
        counts = self.apply({"id": key, DELETED: True} for key in ids)
        return self.record(self.table.delete(list(ids)), "delete", counts)

    def overwrite(self, *events, partition=None):
        """With the name of the partition column, replace only the partitions of the events."""
        commit = self.table.overwrite(self.as_arrow(events), partitions_only=bool(partition))
        values = {event.get(partition) for event in events}
        for key in {self.key_of(e) for e in self.events if e.get(partition) in values}:
            self.rows.pop(key, None)
            self.newest.pop(key, None)
        return self.record(commit, "overwrite", self.apply(events))

    def compact(self):
        return self.record(self.table.compact(), "compact")

    def cluster(self, sort_by):
        return self.record(self.table.cluster(sort_by=sort_by), "cluster")

    def restore(self, instant):
        self.go_back(instant)
        return self.record(self.table.restore(instant), "restore")

    def savepoint(self, name, instant):
        self.table.savepoint(name, instant)
        self.savepoints[name] = instant

    def expire(self, instant):
        self.table.expire(instant)
        self.give_up([instant])

    def configure(self, **settings):
        self.table.configure(**settings)
        self.settings |= settings

    def as_arrow(self, events):
        marked = pa.schema([*self.schema, (DELETED, pa.bool_())])
        return pa.Table.from_pylist(list(events), marked)
