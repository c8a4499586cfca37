"""The commands that look after a table."""

from typing import Annotated

import typer
from typer import Argument, Option

from hudilike.cli.commands.arguments import AsJson, Dask, DryRun, Lock, Uri
from hudilike.cli.options import names, settings

app = typer.Typer()


@app.command()
def configure(
    uri: Uri,
    assignments: Annotated[
        list[str] | None,
        Argument(metavar="[NAME=VALUE]...", help="Such as retain_for=7d retain_max_commits=none."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change settings, and print them all."""
    changed = settings(assignments)
    from hudilike.cli import upkeep

    upkeep.configure(uri, changed, as_json)


@app.command()
def compact(uri: Uri, dask: Dask = None, as_json: AsJson = False) -> None:
    """Merge log files into base files, so that reads are faster."""
    from hudilike.cli import upkeep

    upkeep.compact(uri, dask, as_json)


@app.command()
def cluster(
    uri: Uri,
    sort_by: Annotated[
        list[str] | None, Option(metavar="A,B", help="Rewrite every file group in this order.")
    ] = None,
    dask: Dask = None,
    as_json: AsJson = False,
) -> None:
    """Merge small file groups and split oversized ones."""
    from hudilike.cli import upkeep

    upkeep.cluster(uri, names(sort_by), dask, as_json)


@app.command()
def clean(uri: Uri, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Apply retention, and remove the files that nothing needs."""
    from hudilike.cli import upkeep

    upkeep.clean(uri, dry_run=dry_run, as_json=as_json)


@app.command()
def iceberg(uri: Uri, as_json: AsJson = False) -> None:
    """Refresh the Iceberg view, and print its metadata file."""
    from hudilike.cli.iceberg import refresh

    refresh(uri, as_json)


@app.command()
def verify(uri: Uri, as_json: AsJson = False) -> None:
    """Check the whole table, and exit with 1 if anything is wrong."""
    from hudilike.cli import upkeep

    upkeep.inspect(uri, repair=False, as_json=as_json)


@app.command()
def repair(uri: Uri, as_json: AsJson = False) -> None:
    """Rebuild what can be derived, and remove what was never committed."""
    from hudilike.cli import upkeep

    upkeep.inspect(uri, repair=True, as_json=as_json)


@app.command()
def adopt(uri: Uri, lock: Lock = None, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Take over a table that Spark wrote, in place."""
    from hudilike.cli import upkeep

    upkeep.adopt(uri, lock, dry_run=dry_run, as_json=as_json)


@app.command()
def release(uri: Uri, as_json: AsJson = False) -> None:
    """Hand the table over to Spark, until it is adopted again."""
    from hudilike.cli import upkeep

    upkeep.release(uri, as_json)


@app.command()
def upgrade(uri: Uri, as_json: AsJson = False) -> None:
    """Move the table to the newest format, which older releases refuse."""
    from hudilike.cli import upkeep

    upkeep.upgrade(uri, as_json)
