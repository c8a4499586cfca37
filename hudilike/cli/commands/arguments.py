"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hudilike.cli.options import Format, TableType

WHEN = "An instant, a savepoint's name or an ISO time."

Uri = Annotated[str, Argument(metavar="TABLE", help="The table's folder.")]
Key = Annotated[
    list[str] | None, Option(metavar="A,B", help="The column or columns that identify a row.")
]
Ordering = Annotated[
    str | None, Option(metavar="COLUMN", help="The column whose highest value wins for a key.")
]
PartitionBy = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="Columns, or year(), month(), day() or hour() of one."),
]
Lock = Annotated[
    str | None, Option(metavar="URL", help="zk://HOST:PORT/PATH. The default is a file lock.")
]
Schema = Annotated[
    str | None, Option(metavar="TYPES", help="Column types: 'id int64, price decimal(10,2)'.")
]
Keys = Annotated[
    list[str] | None,
    Argument(metavar="[KEY]...", help="Keys. Join the parts of a composite key with commas."),
]
KeysFile = Annotated[
    str | None, Option("--keys", metavar="FILE", help="A file that has the key columns.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]
OutputFormat = Annotated[
    Format | None,
    Option("--format", help="By default FILE's extension, table on a terminal, or else csv."),
]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write to a file.")]
Type = Annotated[TableType | None, Option("--table-type", help="The default is merge_on_read.")]
Version = Annotated[
    int | None,
    Option("--table-version", metavar="8|9", min=8, max=9, help="9 by default, or 8 for Hudi 1.0."),
]
Where = Annotated[str | None, Option(metavar="SQL", help="Only rows that match.")]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would happen, and change nothing.")]
Dask = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
]
