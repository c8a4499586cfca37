import pytest

from tests.judges.spark import HudiSpark

# One release runs west of UTC, where an instant in local time would be behind ours. It also has
# the setting that the manual gives for lists that hold a null.
OPTIONS = {
    "1.2.0": {
        "zone": "America/New_York",
        "settings": {"spark.hadoop.parquet.avro.write-old-list-structure": "false"},
    }
}


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory, minio):
    """Spark with the release of Hudi that `releases` gives the test."""
    folder, version = tmp_path_factory.mktemp("spark"), request.param
    with HudiSpark(folder, version, minio=minio, **OPTIONS.get(version, {})) as session:
        yield session
