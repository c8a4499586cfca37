"""What refreshing the views costs beside an upsert, and how fast deltalake scans the Delta view.

python -m benchmarks.views [--rows 3000000] [--batch 10000] [--upserts 12] [--no-scans]
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from benchmarks import orders
from benchmarks.timing import Timings
from hudilike import Table

_SCANS = 5


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--batch", type=int, default=10_000)
    parser.add_argument("--upserts", type=int, default=12, help="with no compaction in between")
    parser.add_argument("--no-scans", action="store_true", help="which hold the table in memory")
    options = parser.parse_args(arguments)
    timed, ratios = Timings(), [("refresh both views", "upsert")]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = orders.generate(options.rows, folder)
        batches = orders.changes(rows, options.batch, options.upserts)
        with Table.create(
            folder / "ours", rows.schema, key=orders.KEY, ordering=orders.ORDERING
        ) as table:
            table.upsert(rows)
            table.view("iceberg")
            view = table.view("delta")
            for batch in batches:
                with timed("upsert"):
                    table.upsert(batch)
                with timed("refresh both views"):
                    table.view("iceberg")
                    table.view("delta")

        if not options.no_scans:
            expected = orders.applied(rows, batches)
            write_deltalake(folder / "theirs", expected)
            scans = {"deltalake scans our view": view, "deltalake scans its own": folder / "theirs"}
            ratios.append(tuple(scans))
            for who, location in scans.items():
                orders.check(pa.table(DeltaTable(location).scan()), expected, who)
            for _ in range(_SCANS):
                for who, location in scans.items():
                    with timed(who):
                        pa.table(DeltaTable(location).scan())

    timed.report(f"{options.rows:,} orders, upserts of {options.batch:,}", ratios)


if __name__ == "__main__":
    main()
