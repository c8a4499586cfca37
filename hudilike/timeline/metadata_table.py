"""The `files` partition of Hudi's metadata table, from which readers get their file listings.

It is one file group of HFiles. Each cell lists the files of one partition, and one more cell lists
the partitions.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain

from hudilike.errors import CorruptTableError
from hudilike.format import paths
from hudilike.format.hfile import HFile, decode_hfile, encode_hfile
from hudilike.format.hudi_records import METADATA_RECORD, Json, RecordType
from hudilike.format.log import Block, BlockType, Header, decode_blocks, encode_block
from hudilike.schema import TableMetadata, common_properties
from hudilike.storage import Storage, reading

PARTITION = "files"
FILE_ID = "files-0000-0"
FOLDER = f"{paths.METADATA_TABLE}/{PARTITION}"

# The size of each file, by partition and name.
Listing = dict[str, dict[str, int]]

_ALL_PARTITIONS = "__all_partitions__"
_ROOT = "."
_PARTITION_LIST, _FILE_LIST = 1, 2
# An encoded cell has so many fixed bytes (nulls, an empty key, a type) around its map's blocks.
_BEFORE_MAP, _AFTER_MAP = 8, 5


def properties(table: TableMetadata) -> dict[str, str]:
    return {
        **common_properties(f"{table.name}_metadata", table.table_version),
        "hoodie.archivelog.folder": "history",
        "hoodie.table.base.file.format": "HFILE",
        "hoodie.table.recordkey.fields": "key",
        "hoodie.table.keygenerator.type": "HOODIE_TABLE_METADATA",
        "hoodie.populate.meta.fields": "false",
        "hoodie.record.merge.mode": "CUSTOM",
        "hoodie.record.merge.strategy.id": "00000000-0000-0000-0000-000000000000",
        "hoodie.compaction.payload.class": "org.apache.hudi.metadata.HoodieMetadataPayload",
    }


def base_name(instant: str) -> str:
    return paths.base_file(FILE_ID, instant, "hfile", paths.FIRST_TOKEN)


def log_name(instant: str) -> str:
    return paths.log_file(FILE_ID, instant, token=paths.FIRST_TOKEN)


def cells_adding(sizes: Mapping[str, int]) -> dict[str, bytes]:
    records = {partition or _ROOT: names for partition, names in listing_of(sizes).items()}
    records[_ALL_PARTITIONS] = dict.fromkeys(records, 0)
    return {key: _encode(key, names) for key, names in records.items()}


def cells_removing(files: Iterable[str]) -> dict[str, bytes]:
    records = listing_of(dict.fromkeys(files, 0))
    cells = {p or _ROOT: _encode(p, names, deleted=True) for p, names in records.items()}
    return {**cells_adding({}), **cells}


def encode_base(cells: Mapping[str, bytes]) -> bytes:
    return encode_hfile(cells, METADATA_RECORD.json, compress=True)


def encode_log(instant: str, cells: Mapping[str, bytes]) -> bytes:
    header: dict[int, str] = {Header.INSTANT_TIME: instant, Header.SCHEMA: METADATA_RECORD.json}
    hfile = encode_hfile(cells, METADATA_RECORD.json)
    return encode_block(Block(BlockType.HFILE_DATA, header, hfile))


def merge_cells(storage: Storage, names: Sequence[str]) -> dict[str, bytes]:
    """Merge the cells of a base file and its logs, all of which hudilike wrote."""
    return {
        key: _merge_sizes_cell(key, hfiles)
        for key, hfiles in _versions(_read(storage, names)).items()
    }


def _merge_sizes_cell(key: str, hfiles: Sequence[HFile]) -> bytes:
    first, *later = (hfile.cells[key] for hfile in hfiles)
    entries = (METADATA_RECORD.from_datum(cell)["filesystemMetadata"].values() for cell in later)
    if key == _ALL_PARTITIONS or any(entry["isDeleted"] for found in entries for entry in found):
        return _encode(key, _merge_sizes(key, hfiles))
    # An Avro map is a run of blocks, so new names are appended without decoding the old ones.
    blocks = (cell[_BEFORE_MAP:-_AFTER_MAP] for cell in later)
    return b"".join([first[:-_AFTER_MAP], *blocks, first[-_AFTER_MAP:]])


def listing_of(sizes: Mapping[str, int]) -> Listing:
    listing: Listing = {}
    for path, size in sizes.items():
        partition, _, name = path.rpartition("/")
        listing.setdefault(partition, {})[name] = size
    return listing


def read_listing(storage: Storage, names: Sequence[str]) -> Listing:
    """Return the listing that a base file and its logs add up to."""
    hfiles = _read(storage, names)
    with reading(FOLDER):
        return _listing(hfiles)


def decode_listing(name: str, data: bytes) -> Listing:
    """Return the listing in one base file or log."""
    return {partition: names for partition, names in _listing(_decode(name, data)).items() if names}


def _read(storage: Storage, names: Sequence[str]) -> list[HFile]:
    def read(name: str) -> list[HFile]:
        with reading(f"{FOLDER}/{name}"):
            return _decode(name, storage.read(f"{FOLDER}/{name}"))

    return list(chain.from_iterable(storage.gather([partial(read, name) for name in names])))


def _decode(name: str, data: bytes) -> list[HFile]:
    if name.endswith(".hfile"):
        return [decode_hfile(data)]
    # Delete blocks are skipped: the partition that one drops also leaves the list of partitions.
    blocks = (block for block in decode_blocks(data) if block.type == BlockType.HFILE_DATA)
    return [decode_hfile(block.content) for block in blocks]


def _listing(hfiles: Sequence[HFile]) -> Listing:
    versions = _versions(hfiles)
    keys = _merge_sizes(_ALL_PARTITIONS, versions.get(_ALL_PARTITIONS, []))
    return {"" if key == _ROOT else key: _merge_sizes(key, versions.get(key, [])) for key in keys}


def _versions(hfiles: Sequence[HFile]) -> dict[str, list[HFile]]:
    """Return for each key the HFiles that have a cell of it, oldest first."""
    versions: dict[str, list[HFile]] = {}
    for hfile in hfiles:
        for key in hfile.cells:
            versions.setdefault(key, []).append(hfile)
    return versions


def _merge_sizes(key: str, hfiles: Iterable[HFile]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for hfile in hfiles:
        record = _record_type(hfile.schema_json).from_datum(hfile.cells[key])
        for name, entry in (record["filesystemMetadata"] or {}).items():
            if entry["isDeleted"]:
                sizes.pop(name, None)
            else:
                sizes[name] = max(entry["size"], sizes.get(name, 0))
    return sizes


@lru_cache(maxsize=4)
def _record_type(schema_json: str) -> RecordType:
    try:
        return RecordType(json.loads(schema_json))
    except ValueError as error:
        raise CorruptTableError("its schema is not JSON") from error


def _encode(key: str, sizes: Mapping[str, int], *, deleted: bool = False) -> bytes:
    entries: Json = {name: {"size": size, "isDeleted": deleted} for name, size in sizes.items()}
    kind = _PARTITION_LIST if key == _ALL_PARTITIONS else _FILE_LIST
    record = {"key": "", "type": kind, "filesystemMetadata": ("map", entries)}
    return METADATA_RECORD.to_datum(record)
