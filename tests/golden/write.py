"""Writes the golden archives, or only the named ones, with a release's code.

From the checkout, with the `judges` extra, Java, faketime and PostgreSQL installed:

    mkdir /tmp/release && git archive 31250d3 hudilike services | tar -xC /tmp/release
    PYTHONPATH=/tmp/release:/tmp/release/services:$PWD python -P -m tests.golden.write [NAME ...]

RocksDB stores the host's name, so write `index_cache` under a neutral one: on Linux, run
`unshare --uts` and then `hostname localhost` first.
"""

import os
import shutil
import sys
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import hudilike
import hudilike_services
from tests.golden import ARCHIVES, WRITTEN_IN
from tests.golden.clock import set_clock
from tests.golden.release import CHECKOUT
from tests.golden.sources import SOURCES
from tests.golden.tables import TABLES

# Every stored time is in the past, wherever and whenever the tests run.
WRITTEN_AT = datetime(2025, 1, 15, tzinfo=UTC)


def write(history):
    name = history.__name__
    folder = WRITTEN_IN / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    history(folder / name).save()
    with tarfile.open(ARCHIVES / f"{name}.tar.xz", "w:xz") as archive:
        for path in sorted(folder.glob(f"{name}*")):
            archive.add(path, path.name, filter=_anonymous)


def _anonymous(member):
    """Drop the owner, and date the file back so that heartbeats have run out."""
    mtime = min(int(member.mtime), int(WRITTEN_AT.timestamp()))
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=mtime, deep=False)


def main(names):
    for package in (hudilike, hudilike_services):
        assert not Path(package.__file__).is_relative_to(CHECKOUT), "this is not the release"
    ARCHIVES.mkdir(exist_ok=True)
    WRITTEN_IN.mkdir(exist_ok=True)
    # Child processes would import the checkout's hudilike from their working directory.
    os.chdir(WRITTEN_IN)
    os.environ["HUDILIKE_CACHE_DIR"] = str(WRITTEN_IN / "cache")
    set_clock(WRITTEN_AT)
    for history in (*TABLES, *SOURCES):
        if history.__name__ in names or not names:
            write(history)
            print(history.__name__)


if __name__ == "__main__":
    main(sys.argv[1:])
