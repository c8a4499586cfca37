import pytest

from tests.judges.spark import HudiSpark

# One release runs west of UTC, where an instant in local time would be behind ours.
ZONES = {"1.2.0": "America/New_York"}


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory, minio):
    """Spark with the release of Hudi that `releases` gives the test."""
    folder, version = tmp_path_factory.mktemp("spark"), request.param
    with HudiSpark(folder, version, minio=minio, zone=ZONES.get(version, "UTC")) as session:
        yield session
