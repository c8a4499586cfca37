"""Tables that an earlier release wrote, with what each must contain.

`write.py` made the archives. They stand for the files that users already have, so a change that
cannot open one is wrong: mend the change, and never write the archive again.
"""

import hashlib
import json
import tarfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from hudilike import Commit
from tests.golden.release import RELEASE
from tests.golden.relocate import relocate_view

ARCHIVES = Path(__file__).with_name(RELEASE)
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVES.glob("*.tar.xz"))
WRITTEN_IN = Path("/tmp/golden")


@dataclass(frozen=True)
class State:
    """A commit in the table's history, and the rows that it left."""

    commit: Commit
    rows: pa.Table
    # The key columns and `_change_type` of what changed since the state before.
    changes: pa.Table


@dataclass(frozen=True)
class Golden:
    """An unpacked table. Apart from instants and times, a model computed what is expected of it."""

    path: Path
    # The table's properties `key`, `ordering`, `partition_by` and `table_type`.
    definition: dict
    settings: dict
    states: list[State]
    # The instants that were expired or cleaned.
    unreadable: list[str]
    # The instant of each savepoint.
    savepoints: dict
    checkpoints: dict
    # Events that a newer row or a tombstone must block.
    late: pa.Table
    # What only the tests of this one table need.
    details: dict

    @property
    def rows(self) -> pa.Table:
        return self.states[-1].rows


def unpack(name, folder: Path) -> Golden:
    """Unpack a table to `folder / name`, with any input files and index cache beside it."""
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    path, expected = folder / name, folder / f"{name}.expected"
    relocate_view(path, str(WRITTEN_IN / name / name))
    # The release names an index cache by a digest of the table's path.
    for cache in folder.glob(f"{name}.cache/index-v3/*"):
        cache.rename(cache.with_name(hashlib.sha256(bytes(path)).hexdigest()[:20]))

    def read(file):
        return pa.ipc.open_stream((expected / f"{file}.arrows").read_bytes()).read_all()

    def state(commit):
        commit["completed_at"] = datetime.fromisoformat(commit["completed_at"])
        instant = commit["instant"]
        return State(Commit(**commit), read(f"{instant}.rows"), read(f"{instant}.changes"))

    facts = json.loads((expected / "facts.json").read_text())
    states = [state(commit) for commit in facts.pop("history")]
    return Golden(path, states=states, late=read("late"), **facts)


def assert_same(found: pa.Table, expected: pa.Table):
    """Compare types and values in any row order."""
    assert found.schema == expected.schema
    assert as_text(found) == as_text(expected)


def as_text(rows: pa.Table):
    """As text, NaN equals NaN and -0.0 is not 0.0."""
    return sorted(map(repr, rows.to_pylist()))
