"""Spark with Hudi: a merge-on-read table with the record index, in one JVM on all cores."""

import os
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks.orders import ORDERING
from benchmarks.systems.base import BATCH_ROWS, Query, System

_CORES = os.cpu_count() or 1
_HALF_OF_MEMORY_MIB = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 21

_SESSION = {
    "spark.master": f"local[{_CORES}]",
    "spark.driver.memory": f"{_HALF_OF_MEMORY_MIB}m",
    "spark.driver.maxResultSize": "0",
    # This collector has the best throughput, and leaves the cores alone during our turns.
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.shuffle.partitions": str(_CORES),
    "spark.sql.execution.arrow.maxRecordsPerBatch": str(BATCH_ROWS),
}
_WRITE = {
    "hoodie.table.name": "orders",
    "hoodie.datasource.write.table.type": "MERGE_ON_READ",
    "hoodie.table.ordering.fields": ORDERING,
    "hoodie.parquet.compression.codec": "snappy",
    "hoodie.index.type": "GLOBAL_RECORD_LEVEL_INDEX",
    "hoodie.metadata.global.record.level.index.enable": "true",
    # The default of ten suits a cluster. Each one costs every upsert a task and a log.
    "hoodie.metadata.global.record.level.index.min.filegroup.count": str(_CORES),
    # New keys go to a new file. By default, each upsert would rewrite a base file to add them.
    "hoodie.parquet.small.file.limit": "0",
    # Our upserts run no table services either.
    "hoodie.compact.inline": "false",
    "hoodie.clean.automatic": "false",
    "hoodie.archive.automatic": "false",
    # The timeline server would listen beyond loopback, and serves executors on other hosts.
    "hoodie.embed.timeline.server": "false",
    "hoodie.write.markers.type": "DIRECT",
}


@cache
def _session() -> SparkSession:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    return SparkSession.builder.config(map=_SESSION).getOrCreate()


class Spark(System):
    @classmethod
    def libraries(cls) -> list[str]:
        return [f"Java {_session()._jvm.System.getProperty('java.version')}"]

    def prepare(self, rows: pa.Table) -> DataFrame:
        """Cache the rows in the JVM, with a partition for each core."""
        _session().catalog.clearCache()
        share = -(-len(rows) // _CORES)
        files = [str(self.folder / f"input-{core}.parquet") for core in range(_CORES)]
        for core, file in enumerate(files):
            pq.write_table(rows.slice(core * share, share), file)
        frame = _session().read.parquet(*files).cache()
        frame.count()
        return frame

    def load(self, rows: DataFrame) -> None:
        self._write(rows, "bulk_insert")

    def open(self) -> None:
        self._table: DataFrame | None = None

    def upsert(self, rows: DataFrame) -> None:
        self._write(rows, "upsert")
        self.open()

    def read(self, query: Query) -> pa.Table:
        # Spark 3.5 has no public call that returns Arrow without a detour through pandas.
        return pa.Table.from_batches(self._select(query)._collect_as_arrow())

    def sums(self, query: Query) -> list[float]:
        return list(self._select(query).agg(*map(functions.sum, query.columns)).first())

    def _write(self, rows: DataFrame, operation: str) -> None:
        options = {
            "hoodie.datasource.write.operation": operation,
            "hoodie.datasource.write.recordkey.field": self.shape.key,
        }
        table = self.folder / "table"
        rows.write.format("hudi").options(**_WRITE, **options).mode("append").save(str(table))
        # Unless the table lists the index as complete, Hudi only warns and joins on all keys.
        properties = (table / ".hoodie/hoodie.properties").read_text().splitlines()
        listed = (
            line for line in properties if line.startswith("hoodie.table.metadata.partitions=")
        )
        if "record_index" not in next(listed, ""):
            raise RuntimeError("Hudi has not built its record index")

    def _select(self, query: Query) -> DataFrame:
        # A frame keeps its listing of files, so reads share one until the next write.
        if self._table is None:
            self._table = _session().read.format("hudi").load(str(self.folder / "table"))
        rows = self._table.where(query.sql_filter) if query.where else self._table
        return rows.select(query.names or [c for c in rows.columns if not c.startswith("_hoodie_")])
