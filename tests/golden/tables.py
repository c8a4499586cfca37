"""The histories that the library wrote. Each function makes one table, and returns its model."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa

from hudilike import Checkpoint, Table
from tests.golden.clock import python_at
from tests.golden.recorder import DELETED, FOREVER, Model, Recorder
from tests.golden.upstream import hudilike
from tests.judges.spark import HudiSpark

ORDERS = pa.schema(
    {"id": pa.int64(), "seq": pa.int64(), "region": pa.string(), "note": pa.string()}
)
AT = datetime(2013, 1, 31, 23, 59, 59, 999_000, tzinfo=UTC)
NAN, INFINITY = float("nan"), float("inf")
POINT = pa.struct({"x": pa.float64(), "tags": pa.list_(pa.string())})

# Each column's type and two values.
FLAT = {
    "bool": (pa.bool_(), True, False),
    "int8": (pa.int8(), -128, 127),
    "int16": (pa.int16(), -(2**15), 2**15 - 1),
    "int32": (pa.int32(), -(2**31), 2**31 - 1),
    "int64": (pa.int64(), -(2**63), 2**63 - 1),
    "uint8": (pa.uint8(), 0, 255),
    "uint16": (pa.uint16(), 0, 2**16 - 1),
    "uint32": (pa.uint32(), 0, 2**32 - 1),
    "uint64": (pa.uint64(), 0, 2**64 - 1),
    "float16": (pa.float16(), -1.5, NAN),
    "float32": (pa.float32(), NAN, -INFINITY),
    "float64": (pa.float64(), 5e-324, NAN),
    "zero": (pa.float64(), -0.0, INFINITY),
    "text": (pa.string(), "", "größe\0 🙂" * 30),
    "large_text": (pa.large_string(), "a", "b"),
    "binary": (pa.binary(), b"", b"\xff\0"),
    "large_binary": (pa.large_binary(), b"a", b"b"),
    "binary3": (pa.binary(3), b"abc", bytes(3)),
    "binary16": (pa.binary(16), bytes(range(16)), b"\xff" * 16),
    "decimal64": (pa.decimal64(6, 2), Decimal("-9999.99"), Decimal("0.01")),
    "decimal128": (pa.decimal128(38, 10), Decimal(f"-{'9' * 28}.{'9' * 10}"), Decimal("1E-10")),
    "decimal256": (pa.decimal256(20, 2), Decimal("-1.25"), Decimal(7)),
    "date32": (pa.date32(), date.min, date.max),
    "date64": (pa.date64(), date(1969, 12, 31), date(2024, 2, 29)),
    "duration": (pa.duration("ms"), timedelta(days=-1), timedelta(milliseconds=5)),
    "timestamp_s": (pa.timestamp("s"), datetime.min, datetime(9999, 12, 31)),
    "timestamp_ms": (pa.timestamp("ms", "UTC"), AT, AT + timedelta(milliseconds=1)),
    "timestamp_us": (pa.timestamp("us", "Asia/Tokyo"), AT, AT + timedelta(microseconds=1)),
    "timestamp_ns": (pa.timestamp("ns"), datetime(1900, 1, 1), datetime(2200, 1, 1, 0, 0, 0, 1)),
}
NESTED = {
    "list": (pa.list_(pa.int8()), [], [1, None]),
    "lists": (pa.large_list(pa.list_(pa.string())), [None, []], [["a", None]]),
    "pair": (pa.list_(pa.float32(), 2), [1.0, NAN], [None, 3.0]),
    "map": (pa.map_(pa.string(), pa.decimal128(5, 1)), [], [("a", Decimal("1.5")), ("b", None)]),
    "int_map": (pa.map_(pa.int16(), POINT), [(1, None)], [(2, {"x": 1.0, "tags": ["t"]})]),
    "struct": (pa.struct({"a b": pa.uint8(), "é": POINT}), {"a b": 1}, {"é": {"x": 2.0}}),
    "ids": (pa.list_(pa.binary(16)), [bytes(16), None], []),
}
NAMES = {
    name: (pa.int64(), number, -number)
    for number, name in enumerate(["2fa", "unit price", "unit_x20price", "größe", "A", "a", "a.b"])
}
TIMES = {
    "time_s": (pa.time32("s"), time_of_day.min, time_of_day(23, 59, 59)),
    "time_us": (pa.time64("us"), time_of_day.min, time_of_day.max),
    "time_ns": (pa.time64("ns"), time_of_day.min, time_of_day.max),
    "time_list": (pa.list_(pa.time64("us")), [time_of_day.max, None], []),
    "time_struct": (pa.struct({"opens": pa.time32("ms")}), {"opens": time_of_day(9)}, {}),
    "time_map": (pa.map_(pa.string(), pa.time64("us")), [("a", time_of_day(1, 2, 3, 4))], []),
}
NESTED_TIMESTAMPS = {
    "at_struct": (pa.struct({"at": pa.timestamp("ms")}), {"at": datetime(2020, 1, 1)}, {}),
    "at_list": (pa.list_(pa.timestamp("us", "UTC")), [AT, None], []),
    "at_map": (pa.map_(pa.string(), pa.timestamp("ms", "UTC")), [("a", AT)], []),
}


def order(key, seq, region="east", **others):
    return {"id": key, "seq": seq, "region": region, "note": f"{key} at {seq}", **others}


def deletion(key, seq):
    return {"id": key, "seq": seq, DELETED: True}


def orders(path, **options):
    """Start a table with eight rows in two partitions."""
    recorder = Recorder(path, ORDERS, ordering="seq", partition_by=["region"], **options)
    recorder.upsert(*(order(key, 10, "west" if key > 4 else "east") for key in range(1, 9)))
    return recorder


def _typed(path, columns, **options):
    """Put both values of every column, and null, in the base file and in a log."""

    def row(key, seq):
        return order(key, seq, **{n: (None, *c[1:])[(key + seq) % 3] for n, c in columns.items()})

    schema = pa.schema([*ORDERS, *((name, column[0]) for name, column in columns.items())])
    recorder = Recorder(path, schema, ordering="seq", **options)
    recorder.upsert(*(row(key, 1) for key in range(1, 8)))
    recorder.upsert(*(row(key, 2) for key in (4, 5, 6, 8)))
    recorder.delete(7)
    return recorder


def types(path):
    """Every type that Avro logs hold, but for times of day."""
    return _typed(path, FLAT | NESTED | NAMES)


def times(path):
    """Times of day have a table of their own, since Spark has no such type."""
    return _typed(path, TIMES)


def parquet_logs(path):
    """A nested timestamp makes the logs Parquet."""
    return _typed(path, FLAT | NESTED | NAMES | TIMES | NESTED_TIMESTAMPS)


def copy_on_write(path):
    columns = FLAT | NESTED | NAMES | TIMES | NESTED_TIMESTAMPS
    return _typed(path, columns, table_type="copy_on_write", partition_by=["bool"])


def _ordered_by(path, type_, value):
    """Leave deletes and partition moves in logs. `value` makes an ordering value of a number."""
    schema = ORDERS.set(1, pa.field("seq", type_))
    recorder = Recorder(path, schema, ordering="seq", partition_by=["region"])
    recorder.upsert(*(order(k, value(10), "west" if k > 4 else "east") for k in range(1, 9)))
    recorder.upsert(order(1, value(20)), order(2, value(20), "west"), order(3, value(5)))
    recorder.upsert(deletion(4, value(20)), deletion(5, value(5)), deletion(9, value(20)))
    recorder.delete(6)
    recorder.upsert(order(7, value(30), "north"), order(6, value(5)), order(9, value(5)))
    recorder.upsert(order(2, value(30)), deletion(8, value(20)), order(8, value(30), "west"))
    return recorder


def timestamp_ordering(path):
    return _ordered_by(path, pa.timestamp("us", "UTC"), lambda n: AT + timedelta(microseconds=n))


def date_ordering(path):
    return _ordered_by(path, pa.date32(), lambda n: date(1969, 12, 20) + timedelta(days=n))


def decimal_ordering(path):
    return _ordered_by(path, pa.decimal128(12, 2), lambda n: Decimal(n - 15) / 4)


def float_ordering(path):
    return _ordered_by(path, pa.float64(), lambda n: (n - 15) / 4)


def text_ordering(path):
    return _ordered_by(path, pa.string(), lambda n: f"é{n:02}")


def partition_values(path):
    values = ["", None, "__HIVE_DEFAULT_PARTITION__", "x" * 300, "a/b=c %", "größe", ".."]
    recorder = Recorder(path, ORDERS, ordering="seq", partition_by=["region"])
    recorder.upsert(*(order(key, 1, value) for key, value in enumerate(3 * values)))
    recorder.upsert(*(order(key, 2, value) for key, value in enumerate(values)))
    recorder.upsert(*(order(7 + key, 2, values[key - 1]) for key in range(7)))
    return recorder


def partition_transforms(path):
    columns = {"day": pa.date32(), "at": pa.timestamp("ms", "UTC"), "n": pa.int32()}
    partition_by = ["year(day)", "month(at)", "day(at)", "hour(at)", "day", "n"]
    places = [
        {"day": date(2024, 2, 29), "at": AT, "n": 1},
        {"day": date.min, "at": datetime(1969, 12, 31, 23, tzinfo=UTC), "n": -1},
        {},
    ]
    schema = pa.schema([*ORDERS, *columns.items()])
    recorder = Recorder(path, schema, ordering="seq", partition_by=partition_by)
    recorder.upsert(*(order(key, 1, **places[key % 3]) for key in range(9)))
    recorder.upsert(*(order(key, 2, **places[key // 2]) for key in range(6)))
    return recorder


def composite_key(path):
    """There is no ordering column, and the first two keys are alike in Hudi's spelling."""
    key = {
        "a": pa.string(),
        "b": pa.string(),
        "at": pa.timestamp("ms", "UTC"),
        "day": pa.date32(),
        "raw": pa.binary(),
        "price": pa.decimal128(5, 2),
        "flag": pa.bool_(),
    }
    rest = {"at": AT, "day": date.min, "raw": b"\xff\0", "price": Decimal("-1.50"), "flag": True}
    texts = [("x,b:y", "z"), ("x", "y,b:z"), ("größe", "\\"), ("gone", "soon")]
    rows = [{"a": a, "b": b, **rest, "note": "first"} for a, b in texts]
    recorder = Recorder(path, pa.schema({**key, "note": pa.string()}), key=list(key))
    recorder.upsert(*rows)
    recorder.upsert(rows[0] | {"note": "second"}, rows[3] | {DELETED: True})
    return recorder


def tombstones(path):
    """Compaction has dropped the deletes from the logs, and merged their tombstone files."""
    recorder = orders(path)
    recorder.upsert(deletion(1, 20), deletion(99, 20))
    recorder.upsert(deletion(5, 20), order(99, 19))
    recorder.delete(2)
    recorder.compact()
    recorder.upsert(deletion(6, 20), order(2, 9), order(3, 20))
    return recorder


def evolution(path):
    def evolve(**columns):
        before = dict(zip(recorder.schema.names, recorder.schema.types, strict=True))
        recorder.schema = pa.schema(before | columns)

    recorder = orders(path)
    evolve(n=pa.int32(), ratio=pa.float32(), price=pa.decimal128(4, 2))
    recorder.upsert(order(1, 20, n=1, ratio=0.5, price=Decimal("1.25")))
    evolve(n=pa.int64(), ratio=pa.float64(), price=pa.decimal128(9, 2))
    recorder.upsert(order(2, 20, n=2**40, ratio=1 / 3, price=Decimal("1234567.25")))
    evolve(point=pa.struct({"x": pa.int64()}))
    recorder.upsert(order(3, 20, point={"x": 1}))
    evolve(point=pa.struct({"x": pa.int64(), "y": pa.string()}))
    recorder.upsert(order(5, 20, "west", point={"x": 2, "y": "new"}), order(9, 20))
    recorder.configure(schema_evolution="strict")
    return recorder


def rewrites(path):
    recorder = orders(path)
    recorder.overwrite(*(order(key, 5, "west" if key > 3 else "east") for key in range(1, 7)))
    recorder.overwrite(order(11, 5, "west"), order(12, 5, "west"), partition="region")
    saved = recorder.upsert(order(1, 20), deletion(2, 20))
    recorder.savepoint("before", saved)
    recorder.savepoint("dropped", saved)
    recorder.table.drop_savepoint("dropped")
    del recorder.savepoints["dropped"]
    expired = recorder.upsert(order(3, 20))
    recorder.upsert(order(2, 30), deletion(11, 30))
    recorder.expire(expired)
    recorder.restore(saved)
    recorder.upsert(order(13, 20))
    recorder.cluster("note")
    recorder.upsert(order(12, 20))
    return recorder


def archived(path):
    """Cleans have raised the floor, archived instants and expired one tombstone."""
    recorder = orders(path, settings={"reader_grace": "0s", "tombstone_retention": "0s"})
    recorder.delete(8)
    recorder.compact()
    recorder.table.clean()
    del recorder.newest[8,]
    recorder.configure(**FOREVER, retain_min_commits=2, retain_max_commits=4)
    saved = recorder.upsert(deletion(7, 20), checkpoint=("feed", 41))
    recorder.savepoint("early", saved)
    recorder.checkpoints["feed"] = 41
    for seq in range(20, 48):
        recorder.upsert(order(seq % 4 + 1, seq))
        if seq in (30, 42):
            recorder.compact()
    recorder.table.clean()
    recorder.give_up([c["instant"] for c in recorder.history[:-4] if c["instant"] != saved])
    recorder.upsert(order(5, 50))
    return recorder


def checkpoints(path):
    """The settings are the defaults. A snapshot holds two checkpoints, and a later commit one."""
    recorder = orders(path, settings={})
    offsets = {"0": 2**60, "é": [None, 1.5, True, "text"]}
    recorder.upsert(order(1, 11), checkpoint=[Checkpoint("offsets", offsets), Checkpoint("b", "x")])
    for number in range(1, 11):
        recorder.upsert(order(2, 10 + number), checkpoint=("feed", number))
    recorder.upsert(order(3, 1), checkpoint=("feed", 41))
    recorder.checkpoints = {"offsets": offsets, "b": "x", "feed": 41}
    return recorder


_PAUSING = """
import sys, time
from concurrent.futures import Executor
from hudilike import Table

def pause(*_):
    print("paused", flush=True)
    time.sleep(600)

class Pausing(Executor):
    submit = pause

def pause_before_creating(part):
    sys.addaudithook(lambda event, paths: event == "os.link" and part in paths[1] and pause())

table = Table.open(sys.argv[1])
"""


@contextmanager
def _killed(path, code):
    """Run code until it pauses, and kill its process on leaving."""
    command = python_at(time.time_ns(), _PAUSING + code, path)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"paused\n"
            yield
        finally:
            process.kill()


def _kill_writer(path, before_creating, *rows):
    with _killed(path, f"pause_before_creating({before_creating!r}); table.upsert({[*rows]})"):
        pass


def crashed(path):
    """One killed writer was rolled back. A second one and a compaction still wait for that."""
    recorder = orders(path)
    _kill_writer(path, "/slots/", order(1, 99), order(20, 99, "north"))
    recorder.upsert(order(1, 20), order(5, 20, "west"))
    with _killed(path, "table.compact(executor=Pausing())"):
        recorder.upsert(order(2, 20), deletion(6, 20))
        _kill_writer(path, "/slots/", order(2, 99), order(21, 99, "south"))
    return recorder


def unpublished(path):
    """A writer was killed after its commit point, so Hudi's readers lack its rows."""
    recorder = orders(path)
    rows = order(1, 20), order(20, 20, "north")
    _kill_writer(path, "/metadata/.hoodie/timeline/", *rows)
    recorder.record_latest("upsert", recorder.apply(rows))
    return recorder


def index_cache(path):
    """The cache is two commits behind the table."""
    recorder = orders(path)
    recorder.upsert(deletion(1, 20), order(2, 20, "west"))
    with Table.open(path, cache_dir=path.with_suffix(".cache")) as table:
        rows = [order(3, 20)]
        recorder.record(table.upsert(rows), "upsert", recorder.apply(rows))
    recorder.upsert(deletion(4, 20), order(9, 20))
    recorder.upsert(order(5, 20))
    # RocksDB's own diary describes the machine, and nothing reads it.
    for log in path.with_suffix(".cache").rglob("LOG*"):
        log.unlink()
    return recorder


def view(path):
    """The view has a snapshot of every commit but the second."""

    def refresh():
        hudilike("iceberg", path)
        recorder.details.setdefault("snapshots", []).append(recorder.history[-1]["instant"])

    recorder = orders(path)
    refresh()
    recorder.upsert(order(1, 20))
    recorder.upsert(order(2, 20, "west"), deletion(5, 20), order(9, 20, None))
    refresh()
    recorder.compact()
    refresh()
    recorder.schema = ORDERS.append(pa.field("unit price", pa.decimal128(6, 2)))
    recorder.upsert(order(3, 20, **{"unit price": Decimal("1.25")}), deletion(6, 20))
    refresh()
    return recorder


@contextmanager
def _spark_of_yesterday(release):
    """Set Java's clock back too, or its instants would be later than ours."""
    yesterday = datetime.fromtimestamp(time.time_ns() // 10**9, UTC) - timedelta(days=1)
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, JAVA_HOME=home):
        java = Path(home, "bin/java")
        java.parent.mkdir()
        fake = f"faketime -m --exclude-monotonic {yesterday:%F}"
        java.write_text(f'#!/bin/sh\nFAKETIME_FORCE_MONOTONIC_FIX=0 exec {fake} java "$@"\n')
        java.chmod(0o755)
        with HudiSpark(Path(home), release) as spark:
            yield spark


def _adopted(path, release, partition_by, table_type):
    model = Model(path, ORDERS, "id", "seq", partition_by, table_type=table_type, settings=FOREVER)
    options = {
        "hoodie.table.name": path.name,
        "hoodie.datasource.write.table.type": table_type.upper(),
        "hoodie.datasource.write.recordkey.field": "id",
        "hoodie.datasource.write.precombine.field": "seq",
        "hoodie.datasource.write.partitionpath.field": ",".join(partition_by),
    }
    batches = [
        [order(key, 10, "west" if key > 4 else "east", note="a") for key in range(1, 9)],
        [order(1, 20, note="a"), order(5, 20, "west", note="a")],
    ]
    with _spark_of_yesterday(release) as spark:
        for rows in batches:
            spark.write(path, pa.Table.from_pylist(rows, ORDERS), options=options)
            model.apply(rows)
    with Table.adopt(path) as table:
        model.record_latest("adopt", {"inserted": len(model.rows)})
        table.configure(**FOREVER)
        for rows in [order(2, 20), order(9, 20, "north")], [deletion(3, 20), order(4, 20, "north")]:
            model.record(table.upsert(rows), "upsert", model.apply(rows))
    return model


def adopted(path):
    """Hudi 1.1.1 wrote it, and one file group still has that release's log."""
    return _adopted(path, "1.1.1", ["region"], "merge_on_read")


def adopted_version_8(path):
    """Hudi 1.0.2 wrote it, with the complex key generator on a key of one column."""
    return _adopted(path, "1.0.2", ["region", "note"], "copy_on_write")


TABLES = [
    *(types, times, parquet_logs, copy_on_write, composite_key),
    *(timestamp_ordering, date_ordering, decimal_ordering, float_ordering, text_ordering),
    *(partition_values, partition_transforms, tombstones, evolution, rewrites, archived),
    *(checkpoints, crashed, unpublished, index_cache, view, adopted, adopted_version_8),
]
