"""Markers: the names of an instant's files, recorded before those are written.

They have the lines that Spark's timeline server writes, so that many files cost one request.
"""

import zlib
from collections.abc import Iterable
from contextlib import suppress

from hudilike.format import paths
from hudilike.storage import Storage

_PREFIX = "MARKERS"
_LINE_END = ".marker.CREATE\n"


def mark(storage: Storage, instant: str, files: Iterable[str]) -> None:
    folder, lines = paths.markers(instant), "".join(file + _LINE_END for file in files).encode()
    # Workers share no counter, and Java takes the number for a signed 32-bit one.
    number = zlib.crc32(lines) >> 2
    while not storage.create(f"{folder}/{_PREFIX}{number}", lines, durable=False):
        number += 1


def marked_paths(storage: Storage, instant: str) -> list[str]:
    """The files that an unfinished instant may have written."""
    folder, found = paths.markers(instant), set()
    for name in storage.names(folder):
        with suppress(FileNotFoundError):
            text = storage.read(f"{folder}/{name}").decode(errors="replace")
            # A crash may have cut the last line short, but then its file was never begun.
            found.update(text.split(_LINE_END)[:-1])
    return sorted(path for path in found if _is_own(path, instant))


def _is_own(path: str, instant: str) -> bool:
    """A marker has no checksum, and what it names gets deleted."""
    is_inside = "\0" not in path and not {"", ".", ".."}.intersection(path.split("/"))
    return is_inside and paths.own_writer_of(path) == instant
