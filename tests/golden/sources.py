"""The histories that the daemon wrote. Each function makes one table, and returns its model."""

import json
import os
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from hudilike import Table
from tests.golden.recorder import DELETED, FOREVER, Model, Recorder
from tests.golden.tables import ORDERS, order
from tests.golden.upstream import (
    ORDERED,
    Shop,
    change_event,
    ingest_files,
    ingest_topic,
    serving,
)


def _deliver(path, name, content):
    file = path.with_suffix(".incoming") / name
    file.parent.mkdir(exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(content), file)
    else:
        file.write_text("".join(f"{json.dumps(row)}\n" for row in content))
    # The register holds the time, and an archive keeps only whole seconds exactly.
    os.utime(file, (1_700_000_000, 1_700_000_000))


def files(path):
    """The register has 101 files. The checkpoint has two more, and what one of them replaced."""
    model = Recorder(path, ORDERS, ordering="seq")
    many = {f"{key:03}.jsonl": [order(key, 1)] for key in range(101)}
    few = {"000.jsonl": [order(0, 2)], "recent.jsonl": [order(200, 1), order(1, 2)]}
    for delivery in many, few:
        for name, rows in delivery.items():
            _deliver(path, name, rows)
        ingest_files(path)
        model.record_latest("upsert", sum(map(model.apply, delivery.values()), Counter()))
    return model


def dead_letters(path):
    """A strict table refused a text record and a typed one for a new column, and one for good."""
    model = Recorder(path, ORDERS, ordering="seq")
    model.configure(schema_evolution="strict")
    good = [order(key, 1) for key in range(1, 5)]
    text, typed, bad = order(5, 1, colour="red"), order(6, 1, colour="blue"), order(7, "soon")
    _deliver(path, "a.jsonl", [*good, text, bad])
    _deliver(path, "b.parquet", [typed])
    ingest_files(path)
    model.record_latest("upsert", model.apply(good))
    model.details = {"refused": [text, bad, typed]}
    return model


def receipts(path):
    model = Recorder(path, ORDERS, ordering="seq")
    requests = {
        "first": [order(key, 10) for key in range(1, 5)],
        "second": [order(1, 20), order(2, 5), order(5, 20)],
    }
    with serving(path, time.time_ns()) as post:
        for key, rows in requests.items():
            post(key, rows)
            model.record_latest("upsert", model.apply(rows))
    model.details = {"requests": requests}
    return model


def kafka(path):
    model = Recorder(path, ORDERS, ordering="seq")
    rows = [*(order(key, 10) for key in range(1, 8)), order(1, 20), order(2, 5)]
    messages = [[row["id"] % 3, None, row] for row in rows]
    ingest_topic(path, messages, ORDERED)
    model.record_latest("upsert", model.apply(rows))
    model.details = {"messages": messages}
    return model


def debezium(path):
    """The checkpoint remembers a truncate at 50, a snapshot at 100, and a change at 300."""
    schema = pa.schema({"id": pa.int64(), "note": pa.string(), "_log_position": pa.string()})
    model = Recorder(path, schema, ordering="_log_position")
    messages = [change_event(0, "t", 50)]
    ingest_topic(path, messages, envelope="debezium")
    model.record_latest("overwrite")
    changes = [(0, "r", 100, 1), (0, "r", 100, 2), (1, "c", 200, 3), (1, "u", 300, 3)]
    changes += [(2, "c", 210, 4)]
    messages += [change_event(*change[:3], id=change[3], note="old") for change in changes]
    ingest_topic(path, messages, envelope="debezium")
    rows = [{"id": key, "note": "old", "_log_position": f"{lsn:020}"} for *_, lsn, key in changes]
    model.record_latest("upsert", model.apply(rows))
    model.details = {"messages": messages}
    return model


def postgres(path):
    """One load and one streamed transaction."""
    model = Model(path, ORDERS, settings=FOREVER)
    streamed = """
        UPDATE orders SET seq = 2, note = 'streamed' WHERE id = 1;
        DELETE FROM orders WHERE id = 2
    """
    with Shop() as shop:
        shop.mirror_to(path)
        loaded = [order(key, 1, note="loaded") for key in range(1, 6)]
        model.record_latest("overwrite", model.apply(loaded))
        shop.run(streamed)
        # The gap lets a server whose log grows at another pace get here before the checkpoint.
        shop.skip_log_to("0/4000000")
        shop.mirror_to(path)
        changes = [order(1, 2, note="streamed"), {"id": 2, DELETED: True}]
        model.record_latest("upsert", model.apply(changes))
        slot = shop.run("SELECT slot_name FROM pg_replication_slots")
    with Table.open(path) as table:
        table.configure(**FOREVER)
    model.details = {"slot": slot, "streamed": streamed, "later_lsn": "0/5000000"}
    return model


SOURCES = [files, dead_letters, receipts, kafka, debezium, postgres]
