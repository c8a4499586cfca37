"""One Spark and one Trino, which both have these catalogs.

`lake` and `cloud` are ours, over a folder and over MinIO. `own` is the engine's own, in which it
can commit. Spark also has `paths`, which opens a view's folder as a path table.
"""

import pytest

from tests.judges.iceberg.lakes import Lake
from tests.judges.spark import Spark
from tests.judges.trino import Trino
from tests.services.catalog.catalogs import running
from tests.storage.minio import KEY_ID, SECRET, aws_environment

pytest.register_assert_rewrite("tests.judges.iceberg.values")

ARTIFACTS = (
    "org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.10.1",
    "org.apache.iceberg:iceberg-aws-bundle:1.10.1",
    "org.xerial:sqlite-jdbc:3.50.3.0",
)
EXTENSIONS = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"


@pytest.fixture(scope="package")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    with running(folder) as catalog:
        yield Lake("lake", str(folder), catalog.url)


@pytest.fixture(scope="package")
def cloud(minio):
    uri = minio.new_uri()
    with aws_environment(minio.endpoint), running(uri, vending={}) as catalog:
        yield Lake("cloud", uri, catalog.url)


@pytest.fixture(scope="package")
def spark(tmp_path_factory, minio, lake, cloud):
    folder = tmp_path_factory.mktemp("spark")
    s3 = {
        "s3.endpoint": minio.endpoint,
        "s3.path-style-access": "true",
        "client.region": "us-east-1",
        "s3.access-key-id": KEY_ID,
        "s3.secret-access-key": SECRET,
    }
    catalogs = {
        "lake": {"type": "rest", "uri": lake.url},
        "cloud": {"type": "rest", "uri": cloud.url, **s3},
        "vended": {
            "type": "rest",
            "uri": cloud.url,
            "header.X-Iceberg-Access-Delegation": "vended-credentials",
            **s3,
            "s3.secret-access-key": "wrong",
        },
        "own": {
            "type": "jdbc",
            "uri": f"jdbc:sqlite:{folder}/own.db",
            "warehouse": str(folder / "own"),
            "io-impl": "org.apache.iceberg.io.ResolvingFileIO",
            **s3,
        },
        "paths": {"type": "hadoop", "warehouse": f"file://{lake.uri}"},
    }
    settings = {"spark.sql.extensions": EXTENSIONS}
    for name, options in catalogs.items():
        prefix = f"spark.sql.catalog.{name}"
        settings |= {prefix: "org.apache.iceberg.spark.SparkCatalog"}
        settings |= {f"{prefix}.{k}": v for k, v in {**options, "cache-enabled": "false"}.items()}
    with Spark(folder, ARTIFACTS, settings) as spark:
        yield spark


@pytest.fixture(scope="package")
def trino(tmp_path_factory, minio, lake, cloud):
    folder = tmp_path_factory.mktemp("trino")
    disk = {"fs.local.enabled": "true", "local.location": "/"}
    s3 = {
        "fs.s3.enabled": "true",
        "s3.endpoint": minio.endpoint,
        "s3.path-style-access": "true",
        "s3.region": "us-east-1",
        "s3.aws-access-key": KEY_ID,
        "s3.aws-secret-key": SECRET,
    }

    def rest(url):
        return {"iceberg.catalog.type": "rest", "iceberg.rest-catalog.uri": url}

    catalogs = {
        "lake": rest(lake.url) | disk,
        "cloud": rest(cloud.url) | s3,
        "vended": {
            **rest(cloud.url),
            "iceberg.rest-catalog.vended-credentials-enabled": "true",
            "iceberg.register-table-procedure.enabled": "false",
            **s3,
            "s3.aws-secret-key": "wrong",
        },
        "own": {
            "iceberg.catalog.type": "testing_file_metastore",
            "hive.metastore.catalog.dir": f"file://{folder}/own",
            **disk,
            **s3,
        },
    }
    unguarded = {
        "iceberg.register-table-procedure.enabled": "true",
        "iceberg.add-files-procedure.enabled": "true",
        "iceberg.expire-snapshots.min-retention": "0s",
        "iceberg.remove-orphan-files.min-retention": "0s",
    }
    with Trino(folder) as trino:
        for name, options in catalogs.items():
            listed = ", ".join(f"\"{k}\" = '{v}'" for k, v in (unguarded | options).items())
            trino.sql(f"CREATE CATALOG {name} USING iceberg WITH ({listed})")
        trino.sql("CREATE SCHEMA own.db")
        yield trino
