"""Appending a chunk's changes to their file groups, as one log each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from hudilike.format import row_ids
from hudilike.metadata.definition import Definition
from hudilike.metadata.files import NO_FILES
from hudilike.read.ordering import Flags, Ints
from hudilike.runtime import Runtime
from hudilike.write.batch import Batch
from hudilike.write.files import FileWriter
from hudilike.write.groups import Groups
from hudilike.write.logs import Deletes, EncodedLogs, Log, encode_logs
from hudilike.write.moves import Moves, Task, stretches
from hudilike.write.staging import Fetch, StagedBatch, pack, unpack

# Enough to be worth a thread and the fixed cost of encoding, and few enough to stay in cache.
_BUNDLE_EVENTS = 1 << 14


@dataclass(frozen=True)
class _Bundle:
    """Logs that are encoded together, with the keys that they write and those that they delete."""

    logs: Sequence[Log]
    written: Ints
    left: Ints


class Appender:
    def __init__(self, batch: Batch, writer: FileWriter, runtime: Runtime, groups: Groups) -> None:
        self._batch = batch
        self._writer = writer
        self._runtime = runtime
        self._groups = groups

    def append(self, chunk: pa.Table, moves: Moves, version: int) -> Iterator[Task]:
        if not (moves.is_due.any() or moves.leaves.any()):
            return
        writer, definition = self._writer, self._writer.definition
        # Each bundle takes rows from all over the chunk.
        chunk = chunk.combine_chunks()
        planned = self._plan(moves, version)
        writer.mark(log.path for log in planned.logs)

        def events(bundle: _Bundle) -> tuple[pa.Table, Ints, Deletes]:
            keys, gone = bundle.written, bundle.left
            ordering = moves.ordering.take(gone) if definition.orders_deletes else None
            deletes = Deletes(moves.keys.take(gone), ordering, moves.old_ids[gone])
            return chunk.take(moves.rows[keys]), moves.ids[keys], deletes

        def encode(bundle: _Bundle) -> EncodedLogs:
            return encode_logs(definition, bundle.logs, *events(bundle))

        if isinstance(self._batch, StagedBatch):
            for bundle in _split(planned, 0):
                addresses, ids, deletes = events(bundle)
                parts = bundle.logs, self._batch.fetcher(addresses), pack(ids), deletes
                yield partial(_write, writer, partial(_encode_staged, definition, *parts))
            return

        bundles = sorted(_split(planned, _BUNDLE_EVENTS), key=lambda bundle: -len(bundle.written))
        alone = [partial(encode, bundle) for bundle in bundles if len(bundle.logs) == 1]
        shared = [partial(encode, bundle) for bundle in bundles if len(bundle.logs) > 1]
        yield from (partial(_write, writer, encoding) for encoding in alone)
        with closing(self._runtime.run(shared)) as results:
            for encoded in results:
                # A task for each log overlaps the waits for storage. The first reports them all.
                for number, (path, data) in enumerate(encoded.contents.items()):
                    yield partial(_put, writer, path, data, NO_FILES if number else encoded.files)

    def _plan(self, moves: Moves, version: int) -> _Bundle:
        written = _by_group(moves.is_due, moves.groups, moves.ids)
        left = _by_group(moves.leaves, moves.old_groups, moves.old_ids)
        writes, removals = stretches(moves.groups[written]), stretches(moves.old_groups[left])
        inserts = np.cumsum(np.append(0, (moves.old_groups != moves.groups)[written]))
        logs = []
        for number in sorted({*writes, *removals}):
            rows, gone = writes.get(number, slice(0, 0)), removals.get(number, slice(0, 0))
            inserted = int(inserts[rows.stop] - inserts[rows.start])
            counts = rows.stop - rows.start, inserted, gone.stop - gone.start
            logs.append(Log(self._groups[number].target, self._writer.instant, version, *counts))
        return _Bundle(logs, written, left)


def _by_group(chosen: Flags, groups: Ints, ids: Ints) -> Ints:
    """The chosen keys by group and then by id. One sort key is much the quickest."""
    if not len(keys := np.flatnonzero(chosen)):
        return keys
    coded = pa.array(groups[keys]).dictionary_encode()
    ranks = coded.dictionary.to_numpy().argsort().argsort() * (row_ids.LIMIT + 1)
    return keys[np.argsort(ranks.take(coded.indices.to_numpy()) + ids[keys])]


def _split(planned: _Bundle, events: int) -> Iterator[_Bundle]:
    """Into bundles of about so many events, or of one log."""
    logs, first = planned.logs, 0
    rows = list(accumulate((log.rows for log in logs), initial=0))
    deletes = list(accumulate((log.deletes for log in logs), initial=0))
    for end in range(1, len(logs) + 1):
        written = planned.written[rows[first] : rows[end]]
        left = planned.left[deletes[first] : deletes[end]]
        size = len(written) + len(left)
        if end == len(logs) or size + (logs[end].rows + logs[end].deletes) // 2 >= events:
            yield _Bundle(logs[first:end], written, left)
            first = end


def _encode_staged(
    definition: Definition, logs: Sequence[Log], fetch: Fetch, ids: bytes, deletes: Deletes
) -> EncodedLogs:
    return encode_logs(definition, logs, fetch(), unpack(ids), deletes)


def _write(writer: FileWriter, encode: Callable[[], EncodedLogs]) -> pa.Table:
    encoded = encode()
    for path, data in encoded.contents.items():
        writer.put(path, data)
    return encoded.files


def _put(writer: FileWriter, path: str, data: bytes, report: pa.Table) -> pa.Table:
    writer.put(path, data)
    return report
