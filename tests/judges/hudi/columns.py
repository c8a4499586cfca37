"""A column of each type, with ordinary and extreme values."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa

NAN, INFINITY = float("nan"), float("inf")
DAYS = [dt.date(1, 1, 1), dt.date(1582, 10, 10), dt.date(1970, 1, 1), dt.date(9999, 12, 31)]
MOMENTS = [dt.datetime(1, 1, 1, 12), dt.datetime(1899, 12, 31), dt.datetime(2025, 3, 9, 2, 30)]
ZONED = [moment.replace(tzinfo=dt.UTC) for moment in MOMENTS]
TIMES = [dt.time(0), dt.time(12, 30), dt.time(23, 59, 59)]

FLAT = {
    "flag": (pa.bool_(), [False, True]),
    "int8": (pa.int8(), [-128, 0, 127]),
    "uint16": (pa.uint16(), [0, 65535]),
    "int32": (pa.int32(), [-(2**31), 0, 2**31 - 1]),
    "uint32": (pa.uint32(), [0, 2**32 - 1]),
    "int64": (pa.int64(), [-(2**63), 0, 2**63 - 1]),
    "uint64": (pa.uint64(), [0, 2**64 - 1]),
    "float32": (pa.float32(), [-INFINITY, 0.10000000149011612, 1.0, NAN]),
    "float64": (pa.float64(), [-0.0, 0.1, 1.0, INFINITY, NAN]),
    "price": (pa.decimal128(5, 2), [Decimal("-999.99"), Decimal("0.01")]),
    "wide": (pa.decimal128(38, 10), [Decimal("-1e27"), Decimal("1e-10")]),
    "unit price": (pa.string(), ["", "a", "é🙂\0"]),
    "blob": (pa.binary(), [b"", b"\0\xff"]),
    "uuid": (pa.binary(16), [bytes(16), bytes(range(240, 256))]),
    "day": (pa.date32(), DAYS),
    "naive": (pa.timestamp("ms"), MOMENTS),
    "zoned": (pa.timestamp("us", "Asia/Tokyo"), ZONED[1:]),
    "time32": (pa.time32("s"), TIMES),
    "time64": (pa.time64("us"), [*TIMES, dt.time(1, 2, 3, 4)]),
    "duration": (pa.duration("us"), [dt.timedelta(-1), dt.timedelta(0, 1, 1)]),
}
NESTED = {
    "days": (pa.list_(pa.date32()), [[], [None, *DAYS]]),
    "times": (pa.map_(pa.string(), pa.time64("us")), [[], [("a", TIMES[1])], [("b", None)]]),
    "point": (
        pa.struct({"x y": pa.float64(), "id": pa.binary(2), "at": pa.time32("s")}),
        [{"x y": NAN, "id": b"ab", "at": TIMES[2]}, {"x y": None, "id": None, "at": None}],
    ),
    "grid": (pa.list_(pa.list_(pa.struct({"n": pa.int16()}))), [[[{"n": 1}, None], [], None]]),
}
# A timestamp inside a nested column gives a table Parquet log blocks in place of Avro ones.
VISITS = {"visits": (pa.list_(pa.struct({"at": pa.timestamp("us", "UTC")})), [[{"at": ZONED[0]}]])}

# Each type of ordering column, and its value for a whole number.
ORDERINGS = {
    pa.int64(): lambda n: n - 5,
    pa.timestamp("us", "UTC"): lambda n: ZONED[2] + dt.timedelta(n),
    pa.date32(): lambda n: DAYS[2] + dt.timedelta(n - 5),
    pa.string(): lambda n: f"{n:04}",
    pa.int32(): lambda n: n - 5,
    pa.decimal128(20, 2): lambda n: Decimal(n - 5) / 4,
    pa.float64(): lambda n: (n - 5) / 4,
    pa.float32(): lambda n: (n - 5) / 4,
    pa.timestamp("s"): lambda n: MOMENTS[2] + dt.timedelta(n),
    pa.uint64(): lambda n: n,
    pa.time64("us"): lambda n: dt.time(n // 60, n % 60),
}


def schema_of(columns, **first):
    return pa.schema(first | {name: type_ for name, (type_, _) in columns.items()})


def values_of(columns, number):
    """The values of a row. Successive numbers go through each column's values and null."""
    return {
        name: [*values, None][number % (len(values) + 1)] for name, (_, values) in columns.items()
    }
