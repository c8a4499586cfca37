"""A year of real flights, upserted by the command line, equals the expected table in Spark."""

import pyarrow.parquet as pq
import pytest

from tests import shared
from tests.judges.hudi.checks import newest_version, releases
from tests.storage.minio import aws_environment
from tests.test_flights import KEY, run


@pytest.fixture(scope="session")
def flights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flights")
    run(shared.require("flights/make_changes.py"), folder)
    return folder


def check_flights(spark, flights, uri):
    order = [(column, "ascending") for column in KEY]
    expected = pq.read_table(flights / "expected.parquet").sort_by(order)
    assert len(expected) == 328_521
    layout = ["--key", ",".join(KEY), "--ordering", "event_time"]
    layout += ["--partition-by", "month(flight_date)", "--table-version", newest_version(spark)]
    files = sorted(flights.glob("changes/*.csv"))
    for command in (["upsert", uri, *files, *layout], ["compact", uri]):
        run("-m", "hudilike", *command)
        found = spark.read(uri).select(expected.column_names)
        assert found.cast(expected.schema).sort_by(order) == expected


@releases()
def test_the_flights_on_a_disk(spark, flights, path):
    check_flights(spark, flights, path)


@releases("1.2.0")
def test_the_flights_in_a_bucket(spark, flights, minio):
    with aws_environment(minio.endpoint):
        check_flights(spark, flights, minio.new_uri())
