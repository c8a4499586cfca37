"""Runs a Spark session, and answers each pickled call with its result or its error."""

import json
import os
import pickle
import sys

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.pandas.types import to_arrow_schema


def sql(spark, text):
    frame = spark.sql(text)
    # Arrow keeps every value exact, where `collect` would pass it through Python's types.
    batches = frame._collect_as_arrow() if frame.columns else []
    return (
        pa.Table.from_batches(batches) if batches else to_arrow_schema(frame.schema).empty_table()
    )


def read(spark, uri, query, options):
    spark.read.format("hudi").options(**options).load(uri).createOrReplaceTempView("t")
    return sql(spark, query)


def write(spark, uri, source, options):
    spark.read.parquet(source).write.format("hudi").options(**options).mode("append").save(uri)


def run(spark, code, names):
    exec(code, {"spark": spark, **names})


def serve(settings):
    # The JVM inherits this process's output, and must not write among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    calls = {call.__name__: call for call in (sql, read, write, run)}
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = calls[name](spark, *arguments), None
        except Exception as error:
            answer = None, f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
