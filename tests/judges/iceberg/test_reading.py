"""What Spark and Trino read through the view."""

import os
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from hudilike import Table
from tests import golden, shared
from tests.checks import create, down, up
from tests.judges.iceberg.values import assert_rows, ids_by, rows_by
from tests.judges.spark import SparkError
from tests.judges.trino import TrinoError
from tests.services.catalog.catalogs import ROWS, make_table
from tests.test_flights import KEY, run
from tests.views.test_bundles import compact_some, with_groups
from tests.views.test_values import adopted_from_pyarrow, with_every_type

pytestmark = pytest.mark.xdist_group("iceberg")

NAN = float("nan")
TABLE_TYPES = ["merge_on_read", "copy_on_write"]


@pytest.fixture
def engines(spark, trino):
    return spark, trino


def check(engines, name, table):
    for engine in engines:
        assert_rows(rows_by(engine, f"SELECT * FROM {name}"), table.scan().to_arrow())


@pytest.fixture(scope="module")
def flights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flights")
    run(shared.require("flights/make_changes.py"), folder)
    return folder


@pytest.mark.parametrize("store", ["lake", "cloud"])
def test_a_year_of_flights(request, spark, trino, flights, store):
    place, order = request.getfixturevalue(store).new_place(), [(c, "ascending") for c in KEY]
    expected = pq.read_table(flights / "expected.parquet").sort_by(order)
    assert len(expected) > 320_000
    query = f"SELECT {', '.join(expected.column_names)} FROM {place.name}"
    layout = ["--key", ",".join(KEY), "--ordering", "event_time"]
    layout += ["--partition-by", "month(flight_date)"]
    upsert = ["upsert", place.uri, *sorted(flights.glob("changes/*.csv")), *layout]
    for command, has_deletes in ((upsert, True), (["compact", place.uri], False)):
        run("-m", "hudilike", *command)
        assert bool(len(spark.sql(f"SELECT * FROM {place.name}.delete_files"))) == has_deletes
        for found in (spark.sql(query), pa.Table.from_pylist(trino.sql(query))):
            assert found.cast(expected.schema).sort_by(order) == expected


def test_every_type_has_its_values_in_base_files_and_in_logs(engines, spark, lake):
    place = lake.new_place()
    table = with_every_type(place.uri)
    flat = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    for _ in ("with logs", "compacted"):
        check(engines, place.name, table)
        # Spark's reads are vectorized only if no nested column is asked for.
        query = f"SELECT `{'`, `'.join(flat)}` FROM {place.name}"
        assert "ColumnarToRow" in spark.sql(f"EXPLAIN {query}")[0][0].as_py()
        assert_rows(rows_by(spark, query), table.scan(columns=flat).to_arrow())
        table.compact()


def test_a_key_widens_and_untyped_columns_take_their_first_values(engines, lake):
    place, large = lake.new_place(), 3_000_000_000
    schema = pa.schema(
        {"id": pa.int32(), "p": pa.int32(), "n": pa.null(), "l": pa.list_(pa.null())}
    )
    table = Table.create(place.uri, schema, key="id", partition_by="p")
    for rows in (
        [{"id": n, "p": n % 2, "l": []} for n in range(4)],
        [{"id": large, "p": large}],
        [{"id": 1, "p": 1, "n": 2.5, "l": [3]}],
    ):
        table.upsert(rows)
        check(engines, place.name, table)


@pytest.mark.parametrize("table_type", TABLE_TYPES)
def test_every_encoding_is_read_right_before_and_after_columns_widen(engines, lake, table_type):
    def rows(ids, wide=False):
        columns = {
            "n": (pa.int64() if wide else pa.int32(), lambda n: n - 2**31),
            "x": (pa.float64() if wide else pa.float32(), lambda n: float(n % 4096)),
            "d": (pa.decimal128(20 if wide else 9, 2), lambda n: Decimal(n % 10**9).scaleb(-2)),
            "l": (pa.int64(), lambda n: (n - 2**31) << 32),
            "at": (pa.timestamp("us", "UTC"), lambda n: n * 10**6 + 1),
            "day": (pa.date32(), lambda n: n % 10**6),
            "b": (pa.bool_(), lambda n: n % 3 == 0),
            "s": (pa.string(), str),
        }
        found = {"id": ids}
        # Few values get a dictionary, and many are stored as they are or as deltas.
        for suffix, step in (("few", 2**29 + 1), ("many", 1)):
            for name, (type_, value) in columns.items():
                numbers = (chance.randrange(0, 2**32, step) for _ in ids)
                values = [value(n) if chance.random() < 0.9 else None for n in numbers]
                found[f"{name}_{suffix}"] = pa.array(values, type_)
        return pa.table(found)

    place, chance = lake.new_place(), random.Random(0)
    first = rows(range(9000))
    table = Table.create(place.uri, first, key="id", table_type=table_type)
    table.upsert(first)
    table.upsert(rows(range(0, 9500, 7)))
    check(engines, place.name, table)
    wide = rows([10_000], wide=True).to_pylist()[0]
    for suffix in ("few", "many"):
        wide |= {f"n_{suffix}": 2**40, f"x_{suffix}": 1e300, f"d_{suffix}": Decimal(10**15)}
    table.upsert(pa.Table.from_pylist([wide]))
    assert table.schema.field("n_few").type == pa.int64()
    check(engines, place.name, table)


@pytest.mark.parametrize("table_type", TABLE_TYPES)
def test_filters_find_nan_and_old_dates(spark, trino, lake, table_type):
    def rows(start):
        floats, days = [NAN, 1.0], [date.min, date(1582, 10, 10)]
        columns = {
            "id": [start, start + 1],
            "x": floats,
            "f": pa.array(floats, pa.float32()),
            "s": [{"x": x} for x in floats],
            "day": days,
            "moment": [datetime.combine(day, time(), UTC) for day in days],
        }
        return pa.table(columns)

    place = lake.new_place()
    table = Table.create(place.uri, rows(0), key="id", table_type=table_type)
    table.upsert(rows(0))
    table.upsert(rows(2))
    for _ in range(2 if table_type == "merge_on_read" else 1):
        check([spark, trino], place.name, table)
        for engine, is_nan in ((spark, "isnan"), (trino, "is_nan")):
            filters = ["day < DATE '1000-01-01'", "moment < TIMESTAMP '1000-01-01 00:00:00'"]
            filters += [f"{c} != 1" for c in ("x", "f", "s.x")] + [f"{is_nan}(x)"]
            # Spark sorts NaN above every number, and in Trino no comparison with it holds.
            filters += ["x > 5", "f > 5", "s.x > 5"] if engine is spark else ["NOT x <= 1"]
            for where in filters:
                assert ids_by(engine, place.name, where) == [0, 2], (engine, where)
        table.compact()


@pytest.mark.parametrize("name", ["copy_on_write", "types", "times", "view", "adopted"])
def test_tables_of_the_first_release(spark, trino, lake, name):
    unpacked = golden.unpack(name, Path(lake.uri, "golden"))
    table, whole = Table.open(unpacked.path), f"lake.golden.{name}"
    flat = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    for _ in ("as it was", "compacted"):
        assert_rows(rows_by(spark, f"SELECT * FROM {whole}"), unpacked.rows)
        if {"A", "a"} <= {*flat}:
            with pytest.raises(TrinoError, match="Multiple entries with same key"):
                trino.sql(f"SELECT * FROM {whole}")
        else:
            assert_rows(trino.sql(f"SELECT * FROM {whole}"), unpacked.rows)
        distinct = [column for column in flat if column.lower() != "a"]
        found = rows_by(spark, f"SELECT `{'`, `'.join(distinct)}` FROM {whole}")
        assert_rows(found, unpacked.rows.select(distinct))
        if "float64" in flat:
            nans = unpacked.rows.filter(pc.is_nan(unpacked.rows["float64"]))["id"].to_pylist()
            assert ids_by(spark, whole, "float64 > 1") == sorted(nans) != []
        table.compact()


@pytest.mark.parametrize(
    "options", [{}, {"data_page_version": "2.0"}, {"use_byte_stream_split": ["x"]}], ids=str
)
def test_base_files_of_other_writers(spark, trino, lake, options):
    place = lake.new_place()
    rows = pa.table({"id": [0, 1], "b": [True, False], "x": [2.0 if options else NAN, 1.0]})
    table = adopted_from_pyarrow(Path(place.uri), rows, use_dictionary=False, **options)
    table.delete([1])
    check([spark, trino], place.name, table)
    assert ids_by(spark, place.name, "x > 1.5") == [0]


@pytest.mark.parametrize("name", ["cow/v8_simplekeygen_nonhivestyle", "mor/v9_txns_simple_meta"])
def test_adopted_tables_that_spark_wrote(engines, lake, unpack, name):
    place = lake.new_place()
    os.renames(unpack(name), place.uri)
    table = Table.adopt(place.uri)
    check(engines, place.name, table)
    table.delete(table.scan().to_arrow()[:1])
    check(engines, place.name, table)


@pytest.mark.parametrize("partition_by", [(), "region"])
def test_one_file_of_deletes_serves_many_file_groups(engines, lake, partition_by):
    place = lake.new_place()
    table = with_groups(place.uri, 20, partition_by=partition_by)
    for seq in (1, 2, 3):
        table.upsert([up(key, seq) for key in range(0, 230, seq + 2)] + [down(seq * 41, seq + 1)])
        if seq == 3:
            compact_some(table, lambda slices: slices[:3])
        summary = table.engine.refresh_view("iceberg").metadata["snapshots"][-1]["summary"]
        assert summary["total-delete-files"] == "1"
        check(engines, place.name, table)
        expected = sorted(table.scan(where="id < 35").to_arrow()["id"].to_pylist())
        assert [ids_by(engine, place.name, "id < 35") for engine in engines] == [expected] * 2


def test_aggregates_are_those_of_the_rows(engines, lake):
    place, long = lake.new_place(), "y" * 100
    rows = {"id": [1, 2], "zero": [0.0, 2.5], "minus": [-0.0, 1.0], "s": [f"{long}a", f"{long}b"]}
    rows = pa.table(rows | {"f": pa.array([0.0, 2.5], pa.float32())})
    table = Table.create(place.uri, rows, key="id")
    table.upsert(rows)
    for engine in engines:
        for column in rows.column_names:
            for function, value in zip(("min", "max"), rows[column].to_pylist(), strict=True):
                found = rows_by(engine, f"SELECT {function}({column}) v FROM {place.name}")
                assert repr(found[0]["v"]) == repr(value)


def test_awkward_partition_values_are_read_and_found(engines, lake):
    # The first release also took the values that Spark with Hudi reads as null.
    path = golden.unpack("partition_values", Path(lake.uri, "golden")).path
    table, name = Table.open(path), "lake.golden.partition_values"
    values = ["a/b c+%20#?*é", " ", "null"]
    table.upsert([{"id": 100 + key, "seq": 1, "region": value} for key, value in enumerate(values)])
    rows = table.scan().to_arrow().to_pylist()
    assert {"", "__HIVE_DEFAULT_PARTITION__", "x" * 300, None} < {row["region"] for row in rows}
    for _ in ("with logs", "compacted"):
        check(engines, name, table)
        for value, engine in product({row["region"] for row in rows}, engines):
            where = "region IS NULL" if value is None else f"region = '{value}'"
            expected = sorted(row["id"] for row in rows if row["region"] == value)
            assert ids_by(engine, name, where) == expected
        table.compact()


@pytest.mark.parametrize("partition_by", [["day", "b"], ["month(day)", "hour(moment)"]], ids=str)
def test_partitions_of_old_dates_are_read_and_found(engines, lake, partition_by):
    place, days = lake.new_place(), [date.min, date(1969, 12, 31), date(2024, 2, 29), None]
    moments = [day and datetime.combine(day, time(23), UTC) for day in days]
    rows = pa.table({"id": range(4), "day": days, "moment": moments, "b": [True, False] * 2})
    table = Table.create(place.uri, rows, key="id", partition_by=partition_by)
    table.upsert(rows)
    table.upsert(rows)
    check(engines, place.name, table)
    for engine in engines:
        for key, day in enumerate(days[:3]):
            for where in (f"day = DATE '{day}'", f"moment = TIMESTAMP '{day} 23:00:00'"):
                assert ids_by(engine, place.name, where) == [key]


def test_names_with_a_space_or_a_plus(spark, trino, lake):
    names = ["a b", "a+b", "c d+e"]
    for key, name in enumerate(names):
        make_table(f"{lake.uri}/{name}/{name}", [{"id": key}])
    for engine, quote, listing in ((spark, "`", "IN"), (trino, '"', "FROM")):
        for key, name in enumerate(names):
            quoted = f"{quote}{name}{quote}"
            assert ids_by(engine, f"lake.{quoted}.{quoted}") == [key]
            (listed,) = rows_by(engine, f"SHOW TABLES {listing} lake.{quoted}")
            assert name in listed.values()


def test_vended_keys_are_all_that_an_engine_needs(engines, cloud):
    place = cloud.new_place()
    table = make_table(place.uri, ROWS)
    table.delete([1])
    check(engines, f"vended.db.{place.table}", table)


@pytest.mark.parametrize("store", ["lake", "cloud"])
def test_a_registered_view_its_past_and_its_metadata_tables(request, spark, trino, store):
    place = request.getfixturevalue(store).new_place()
    table = create(place.uri, partition_by="region")
    first = table.upsert([up(key, 1, region=["east", None][key % 2]) for key in range(4)])
    for seq in (2, 3):
        table.engine.refresh_view("iceberg")
        table.upsert([up(0, seq), down(1, seq)])
    view, name = table.engine.refresh_view("iceberg"), f"own.db.{place.table}"
    spark.sql(f"CALL own.system.register_table('db.{place.table}', '{view.metadata_location}')")
    location = view.metadata["location"]
    trino.sql(f"CALL own.system.register_table('db', '{place.table}', '{location}')")
    check([spark, trino], name, table)
    for engine in (spark, trino):
        found = rows_by(engine, f"SELECT * FROM {name} FOR VERSION AS OF {first.instant}")
        assert_rows(found, table.scan(as_of=first.instant).to_arrow())
    for kind in [
        "entries",
        "all_entries",
        "files",
        "manifests",
        "all_manifests",
        "partitions",
        "history",
        "refs",
    ]:
        assert len(spark.sql(f"SELECT 1 FROM {place.name}.{kind}"))
        assert trino.sql(f'SELECT * FROM {place.lake.name}.db."{place.table}${kind}"')


def test_spark_reads_the_folder_by_path(spark, lake):
    place = lake.new_place()
    table = make_table(place.uri, ROWS)
    table.delete([1])
    folder = table.engine.refresh_view("iceberg").metadata["location"]
    spark.sql(f"CREATE TEMPORARY VIEW by_path USING iceberg OPTIONS (path '{folder}')")
    check([spark], "by_path", table)


def between(spark, place, start, end):
    """Return a temporary view of Spark's incremental read."""
    options = f"path '{place.name}', `start-snapshot-id` '{start}', `end-snapshot-id` '{end}'"
    spark.sql(f"CREATE OR REPLACE TEMPORARY VIEW increment USING iceberg OPTIONS ({options})")
    return "increment"


def changes(spark, place):
    rows = rows_by(spark, f"SELECT id, _change_type FROM {place.name}.changes")
    return sorted(tuple(row.values()) for row in rows)


@pytest.mark.parametrize("table_type", TABLE_TYPES)
def test_each_insert_is_one_change(spark, trino, lake, table_type):
    place, ids = lake.new_place(), []
    table = create(place.uri, table_type=table_type)
    for keys in ([1, 2], [3], [4], [5]):
        table.upsert([up(key, 1) for key in keys])
        if keys == [5]:
            table.compact()
        ids.append(table.engine.refresh_view("iceberg").metadata["current-snapshot-id"])
    assert changes(spark, place) == [(key, "INSERT") for key in range(1, 6)]
    assert ids_by(spark, between(spark, place, ids[0], ids[3])) == [3, 4, 5]
    assert ids_by(spark, between(spark, place, ids[1], ids[2])) == [4]
    arguments = f"'db', '{place.table}', {ids[0]}, {ids[3]}"
    assert ids_by(trino, f"TABLE(lake.system.table_changes({arguments}))") == [3, 4, 5]


@pytest.mark.parametrize("table_type", TABLE_TYPES)
def test_updates_and_deletes_are_each_one_change_or_an_error(spark, lake, table_type):
    place = lake.new_place()
    table = create(place.uri, table_type=table_type)
    first = table.upsert([up(key, 1) for key in (1, 2, 3)])
    table.engine.refresh_view("iceberg")
    table.upsert([up(1, 2), down(2, 2)])
    options = f"options => map('start-snapshot-id', '{first.instant}'), changelog_view => 'log'"
    query = "SELECT id, seq, _change_type FROM log ORDER BY id, seq"
    spark.sql(f"CALL lake.system.create_changelog_view(table => 'db.{place.table}', {options})")
    if table_type == "merge_on_read":
        with pytest.raises(SparkError, match="Delete files are currently not supported"):
            spark.sql(query)
    else:
        found = [tuple(row.values()) for row in rows_by(spark, query)]
        assert found == [(1, 1, "DELETE"), (1, 2, "INSERT"), (2, 1, "DELETE")]
