"""Makes an unpacked Iceberg view look as if the release had written it in its new place."""

import json
from io import BytesIO
from pathlib import Path

import fastavro
import pyarrow.compute as pc
import pyarrow.parquet as pq

# The fields that name a file of the view, and those that hold its size.
_SIZES = {"file_path": "file_size_in_bytes", "manifest_path": "manifest_length"}


def relocate_view(table: Path, old: str):
    """Replace the table's old path in position deletes, manifests, their lists and metadata."""
    view, new = table / ".hoodie/hudilike/iceberg", str(table)
    for file in view.glob("data/*.parquet"):
        rows = pq.read_table(file)
        if rows.column_names == ["file_path", "pos"]:
            paths = pc.replace_substring(rows["file_path"], old, new)
            pq.write_table(rows.set_column(0, rows.field(0), paths), file)
    # A list holds the sizes of its manifests, which are only right after the first pass.
    for file in 2 * [*view.glob("manifests/*.avro")]:
        reader = fastavro.reader(BytesIO(file.read_bytes()))
        records = [_moved(record, old, new) for record in reader]
        schema = json.loads(reader.metadata["avro.schema"])
        with file.open("wb") as sink:
            fastavro.writer(sink, schema, records, reader.codec, metadata=reader.metadata)
    for file in view.glob("metadata/*.json"):
        file.write_text(file.read_text().replace(old, new))


def _moved(value, old, new):
    match value:
        case str():
            return value.replace(old, new)
        case bytes():
            return value.replace(old.encode(), new.encode())
        case list():
            return [_moved(item, old, new) for item in value]
        case dict():
            moved = {name: _moved(item, old, new) for name, item in value.items()}
            named = _SIZES.keys() & moved.keys()
            return moved | {_SIZES[name]: Path(moved[name]).stat().st_size for name in named}
    return value
