"""The systems compared. Each module is imported only in its own worker's environment."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Entry:
    name: str
    title: str
    adapter: str
    # An engine runs only in a workload of its own, and counts for no target.
    role: Literal["ours", "peer", "limit", "engine"]
    # The distribution whose version is reported.
    package: str
    # What an environment of its own needs. With none, it runs in ours.
    requirements: tuple[str, ...] = ()
    has_partitions: bool = True
    # An upsert that takes longer is stopped.
    cap_s: float | None = None
    # The Maven artifacts that join PySpark's own jars.
    jars: tuple[str, ...] = ()


_LANCE = ("pylance==15.*", "numpy")
_PAIMON = ("pypaimon==2.1.*", "pypaimon-rust==0.4.*")
_ICEBERG = ("pyiceberg[pyarrow,pyiceberg-core,sql-sqlite]==0.12.*", "numpy")
_SPARK = ("pyspark==3.5.7", "pyarrow", "numpy")
_HUDI = ("org.apache.hudi:hudi-spark3.5-bundle_2.12:1.1.1",)

OURS, COPY_ON_WRITE, DELTA, PARQUET = "hudilike", "hudilike-cow", "deltalake", "parquet"
SPARK = "spark"
SYSTEMS = {
    entry.name: entry
    for entry in (
        Entry(OURS, "hudilike", "hudi:MergeOnRead", "ours", "hudilike"),
        Entry(COPY_ON_WRITE, "hudilike, copy-on-write", "hudi:CopyOnWrite", "ours", "hudilike"),
        Entry("lance", "Lance", "lance:Lance", "peer", "pylance", _LANCE, False),
        Entry("lance-btree", "Lance, btree", "lance:Indexed", "peer", "pylance", _LANCE, False),
        Entry("paimon", "Paimon", "paimon:Paimon", "peer", "pypaimon", _PAIMON),
        Entry(DELTA, "deltalake", "delta:Delta", "peer", "deltalake"),
        Entry("iceberg", "PyIceberg", "iceberg:Iceberg", "peer", "pyiceberg", _ICEBERG, cap_s=10),
        Entry(PARQUET, "Plain Parquet", "parquet:Parquet", "limit", "pyarrow", (), False),
        Entry(SPARK, "Spark with Hudi", "spark:Spark", "engine", "pyspark", _SPARK, jars=_HUDI),
    )
}
