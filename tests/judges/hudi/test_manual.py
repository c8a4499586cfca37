"""The manual's Spark examples and remedies work as they are written."""

import re

import pyarrow as pa

from hudilike import Table
from tests.checks import check, create, rows_of, up
from tests.judges.hudi.checks import releases
from tests.test_docs import ROOT

MANUAL = (ROOT / "docs/spark.md").read_text()


@releases("1.1.1")
def test_the_examples_read_a_table_and_write_to_a_released_one(spark, path):
    rows = [{"id": n, "status": "shipped", "version": 1} for n in (1, 2)]
    table = Table.create(path, rows, key="id", ordering="version", partition_by="status")
    reading, writing = re.findall(r"```python\n(.*?)```", MANUAL, re.S)
    spark.run(reading, path=str(path), instant=table.upsert(rows).instant)
    table.release()
    spark.run(writing, path=str(path))
    assert rows_of(Table.adopt(path).scan()) == [{"id": 1, "status": "returned", "version": 9}]


@releases("1.1.1")
def test_the_settings_for_a_version_8_table_keep_its_version_and_its_keys(spark, path):
    table = create(path, partition_by=["region", "v"], table_version=8)
    table.upsert([up(1, 1, "a")])
    table.release()
    options = dict(re.findall(r"`(hoodie\.write\.[\w.]+)=(\w+)`", MANUAL))
    spark.write(path, pa.Table.from_pylist([up(1, 2, "a")]), options=options)
    table = Table.adopt(path)
    assert table.table_version == 8
    check(table, [up(1, 2, "a")])
