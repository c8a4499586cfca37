"""Spark, in a process of its own, since one Python process can start only one JVM."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.judges.jars import jar
from tests.storage.minio import KEY_ID, SECRET

HUDI_VERSIONS = ("1.0.2", "1.1.1", "1.2.0")
_HUDI_DEFAULTS = {
    # Without these two, each write starts a server that listens beyond loopback.
    "hoodie.embed.timeline.server": "false",
    "hoodie.write.markers.type": "DIRECT",
    # Tests have a few rows and one core.
    "hoodie.global.index.reconcile.parallelism": "1",
    "hoodie.metadata.record.index.min.filegroup.count": "1",
}
S3A = ("org.apache.hadoop:hadoop-aws:3.3.4", "com.amazonaws:aws-java-sdk-bundle:1.12.262")

_SETTINGS = {
    "spark.master": "local[1]",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "3g",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.session.timeZone": "UTC",
}
_HUDI_SETTINGS = {
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
    **_HUDI_DEFAULTS,
}


class SparkError(Exception):
    pass


class Spark:
    """One session, with these Maven artifacts on its class path."""

    def __init__(self, folder: Path, artifacts, settings, zone="UTC"):
        self._folder = folder
        settings = {
            **_SETTINGS,
            "spark.driver.extraClassPath": ":".join(str(jar(name)) for name in artifacts),
            "spark.local.dir": str(folder),
            **settings,
        }
        environment = {
            # None of the user's keys, proxies or settings.
            **{name: os.environ[name] for name in ("PATH", "JAVA_HOME") if name in os.environ},
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "TZ": zone,
            "HUDI_CONF_DIR": str(folder),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "PYSPARK_PYTHON": sys.executable,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        worker = Path(__file__).with_name("spark_worker.py")
        with (folder / "spark.log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", worker, json.dumps(settings)],
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def sql(self, text) -> pa.Table:
        return self._call("sql", text)

    def run(self, code, **names):
        """Run Python code that has `spark` and these names."""
        self._call("run", code, names)

    def _call(self, name, *arguments):
        pickle.dump((name, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            result, error = pickle.load(self._process.stdout)
        except EOFError:
            log = (self._folder / "spark.log").read_text()
            raise SparkError(f"Spark has ended:\n{log[-5000:]}") from None
        if error:
            raise SparkError(error)
        return result


class HudiSpark(Spark):
    """Spark with one release of Hudi. With a MinIO server, it also opens `s3://` tables there."""

    def __init__(self, folder: Path, version, *, minio=None, settings=None, zone="UTC"):
        self.version = version
        artifacts = [f"org.apache.hudi:hudi-spark3.5-bundle_2.12:{version}"]
        settings = {**_HUDI_SETTINGS, **(settings or {})}
        if minio:
            artifacts += S3A
            settings |= _s3a_settings(minio)
        # A DataFrame's write takes its defaults from this file, and SQL from the session.
        defaults = (f"{name}={value}\n" for name, value in _HUDI_DEFAULTS.items())
        (folder / "hudi-defaults.conf").write_text("".join(defaults))
        super().__init__(folder, artifacts, settings, zone)

    def read(self, uri, query="SELECT * FROM t", options=None) -> pa.Table:
        """Run a query on the table `t`, and leave Hudi's own columns out of the result."""
        rows = self._call("read", str(uri), query, options or {})
        return rows.select([name for name in rows.column_names if not name.startswith("_hoodie_")])

    def write(self, uri, rows: pa.Table, operation="upsert", options=None):
        source = self._folder / "input.parquet"
        pq.write_table(rows, source)
        options = {"hoodie.datasource.write.operation": operation, **(options or {})}
        self._call("write", str(uri), str(source), options)


def _s3a_settings(minio):
    settings = {
        "s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem",
        "s3a.endpoint": minio.endpoint,
        "s3a.endpoint.region": "us-east-1",
        "s3a.path.style.access": "true",
        "s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "s3a.access.key": KEY_ID,
        "s3a.secret.key": SECRET,
    }
    return {f"spark.hadoop.fs.{name}": value for name, value in settings.items()}
