"""These are the Avro records of Hudi's timeline and metadata table.

Names, field order and union order are Hudi's, since Java resolves its classes by them.
"""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import fastavro

from hudilike.compat import cached_property
from hudilike.errors import CorruptTableError
from hudilike.format.meta_columns import META_COLUMNS

Json = Any

_STRING = {"type": "string", "avro.java.string": "String"}
# The sync marker is fixed, so that every process that publishes a commit writes the same bytes.
_SYNC_MARKER = b"hudilike.avro.01"


@dataclass(frozen=True)
class RecordType:
    schema: Json

    @cached_property
    def json(self) -> str:
        return json.dumps(self.schema, separators=(",", ":"))

    @cached_property
    def _parsed(self) -> Json:
        return fastavro.parse_schema(self.schema)

    @cached_property
    def _file_header(self) -> bytes:
        sink = io.BytesIO()
        fastavro.writer(sink, self._parsed, [], sync_marker=_SYNC_MARKER)
        return sink.getvalue()

    def to_file(self, record: Mapping[str, Json]) -> bytes:
        """Encode an Avro container file with this one record."""
        sink = io.BytesIO()
        # A block is its number of records, and then their bytes with their length.
        fastavro.schemaless_writer(sink, "long", 1)
        fastavro.schemaless_writer(sink, "bytes", self.to_datum(record))
        return self._file_header + sink.getvalue() + _SYNC_MARKER

    def to_datum(self, record: Mapping[str, Json]) -> bytes:
        sink = io.BytesIO()
        fastavro.schemaless_writer(sink, self._parsed, record)
        return sink.getvalue()

    def from_datum(self, data: bytes) -> Json:
        try:
            return fastavro.schemaless_reader(io.BytesIO(data), self._parsed)
        except Exception as error:  # fastavro has no error type of its own for bad bytes.
            raise CorruptTableError(f"bad Avro record ({error!r})") from error


def is_own_file(data: bytes) -> bool:
    """Return whether hudilike wrote an Avro container. Other writers use a random sync marker."""
    return data.endswith(_SYNC_MARKER)


def read_file(data: bytes) -> Json:
    """Decode the one record of an Avro container file."""
    try:
        return next(iter(fastavro.reader(io.BytesIO(data))))
    except Exception as error:
        raise CorruptTableError(f"bad Avro file ({error!r})") from error


def _record(name: str, /, **fields: Json) -> Json:
    return {
        "type": "record",
        "name": name,
        "namespace": "org.apache.hudi.avro.model",
        "fields": [
            {
                "name": field,
                **(spec if "default" in spec and isinstance(spec, dict) else {"type": spec}),
            }
            for field, spec in fields.items()
        ],
    }


def _optional(*branches: Json) -> Json:
    return {"type": ["null", *branches], "default": None}


def _array(items: Json) -> Json:
    return {"type": "array", "items": items}


def _map(values: Json) -> Json:
    return {"type": "map", "values": values, "avro.java.string": "String"}


def _longs(names: str) -> dict[str, Json]:
    return dict.fromkeys(names.split(), _optional("long"))


_TEXT = _optional(_STRING)
_VERSION = {"type": ["int", "null"], "default": 1}

_WRITE_STAT = _record(
    "HoodieWriteStat",
    fileId=_TEXT,
    path=_TEXT,
    prevCommit=_TEXT,
    **_longs("numWrites numDeletes numUpdateWrites totalWriteBytes totalWriteErrors"),
    partitionPath=_TEXT,
    **_longs("totalLogRecords totalLogFiles totalUpdatedRecordsCompacted numInserts"),
    **_longs("totalLogBlocks totalCorruptLogBlock totalRollbackBlocks fileSizeInBytes"),
    logVersion=_optional("int"),
    logOffset=_optional("long"),
    baseFile=_TEXT,
    logFiles=_optional(_array(_STRING)),
    cdcStats=_optional(_map("long")),
    prevBaseFile=_TEXT,
    **_longs("minEventTime maxEventTime"),
    runtimeStats=_optional(
        _record("HoodieRuntimeStats", **_longs("totalScanTime totalCreateTime totalUpsertTime"))
    ),
    **_longs("totalLogFilesCompacted totalLogReadTimeMs totalLogSizeCompacted"),
    tempPath=_TEXT,
    numUpdates=_optional("long"),
)

_COMMIT_FIELDS = {
    "partitionToWriteStats": _optional(_map(_array(_WRITE_STAT))),
    "compacted": _optional("boolean"),
    "extraMetadata": _optional(_map(_STRING)),
    "version": _VERSION,
    "operationType": _TEXT,
}

COMMIT_METADATA = RecordType(_record("HoodieCommitMetadata", **_COMMIT_FIELDS))

REPLACE_METADATA = RecordType(
    _record(
        "HoodieReplaceCommitMetadata",
        **_COMMIT_FIELDS,
        partitionToReplaceFileIds=_optional(_map(_array(_STRING))),
    )
)

_CLEAN_FILE = _record(
    "HoodieCleanFileInfo", filePath=_TEXT, isBootstrapBaseFile=_optional("boolean")
)

CLEANER_PLAN = RecordType(
    _record(
        "HoodieCleanerPlan",
        earliestInstantToRetain=_optional(
            _record("HoodieActionInstant", timestamp=_STRING, action=_STRING, state=_STRING)
        ),
        lastCompletedCommitTimestamp={"type": _STRING, "default": ""},
        policy=_STRING,
        filesToBeDeletedPerPartition=_optional(_map(_array(_STRING))),
        version=_VERSION,
        filePathsToBeDeletedPerPartition=_optional(_map(_array(_CLEAN_FILE))),
        partitionsToBeDeleted=_optional(_array(_STRING)),
        extraMetadata=_optional(_map(_STRING)),
    )
)

_CLEAN_PARTITION = _record(
    "HoodieCleanPartitionMetadata",
    partitionPath=_STRING,
    policy=_STRING,
    deletePathPatterns=_array(_STRING),
    successDeleteFiles=_array(_STRING),
    failedDeleteFiles=_array(_STRING),
    isPartitionDeleted=_optional("boolean"),
)

CLEAN_METADATA = RecordType(
    _record(
        "HoodieCleanMetadata",
        startCleanTime=_STRING,
        timeTakenInMillis="long",
        totalFilesDeleted="int",
        earliestCommitToRetain=_STRING,
        lastCompletedCommitTimestamp={"type": _STRING, "default": ""},
        partitionMetadata=_map(_CLEAN_PARTITION),
        version=_VERSION,
        bootstrapPartitionMetadata=_optional(_map("HoodieCleanPartitionMetadata")),
        extraMetadata=_optional(_map(_STRING)),
    )
)

_COMPACTION_OPERATION = _record(
    "HoodieCompactionOperation",
    baseInstantTime=["null", _STRING],
    deltaFilePaths=_optional(_array(_STRING)),
    dataFilePath=_TEXT,
    fileId=["null", _STRING],
    partitionPath=_TEXT,
    metrics=_optional(_map("double")),
    bootstrapFilePath=_TEXT,
)

COMPACTION_PLAN = RecordType(
    _record(
        "HoodieCompactionPlan",
        operations=_optional(_array(_COMPACTION_OPERATION)),
        extraMetadata=_optional(_map(_STRING)),
        version=_VERSION,
        strategy=_optional(
            _record(
                "HoodieCompactionStrategy",
                compactorClassName=_TEXT,
                strategyParams=_optional(_map(_STRING)),
                version=_VERSION,
            )
        ),
        preserveHoodieMetadata={"type": ["boolean", "null"], "default": False},
        missingSchedulePartitions=_optional(_array(_STRING)),
    )
)

_INSTANT_INFO = _record("HoodieInstantInfo", commitTime=_STRING, action=_STRING)

_ROLLBACK_REQUEST = _record(
    "HoodieRollbackRequest",
    partitionPath=_STRING,
    fileId=_TEXT,
    latestBaseInstant=_TEXT,
    filesToBeDeleted={"type": _array(_STRING), "default": []},
    logBlocksToBeDeleted=_optional(_map("long")),
)

ROLLBACK_PLAN = RecordType(
    _record(
        "HoodieRollbackPlan",
        instantToRollback=_optional(_INSTANT_INFO),
        RollbackRequests=_optional(_array(_ROLLBACK_REQUEST)),
        version=_VERSION,
    )
)

_ROLLBACK_PARTITION = _record(
    "HoodieRollbackPartitionMetadata",
    partitionPath=_STRING,
    successDeleteFiles=_array(_STRING),
    failedDeleteFiles=_array(_STRING),
    rollbackLogFiles=_optional(_map("long")),
    logFilesFromFailedCommit=_optional(_map("long")),
)

ROLLBACK_METADATA = RecordType(
    _record(
        "HoodieRollbackMetadata",
        startRollbackTime=_STRING,
        timeTakenInMillis="long",
        totalFilesDeleted="int",
        commitsRollback=_array(_STRING),
        partitionMetadata=_map(_ROLLBACK_PARTITION),
        version=_VERSION,
        instantsRollback={"type": _array(_INSTANT_INFO), "default": []},
    )
)

_WRAPPED = {
    "BooleanWrapper": "boolean",
    "IntWrapper": "int",
    "LongWrapper": "long",
    "FloatWrapper": "float",
    "DoubleWrapper": "double",
    "BytesWrapper": "bytes",
    "StringWrapper": _STRING,
    "DateWrapper": "int",
    "DecimalWrapper": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15},
    "TimeMicrosWrapper": {"type": "long", "logicalType": "time-micros"},
    "TimestampMicrosWrapper": "long",
    "LocalDateWrapper": "int",
}

_COLUMN_STATS = _record(
    "HoodieMetadataColumnStats",
    fileName=_TEXT,
    columnName=_TEXT,
    minValue=_optional(
        *(_record(name, value=value) for name, value in _WRAPPED.items()),
        _record("ArrayWrapper", wrappedValues=_optional(_array(["null", *_WRAPPED]))),
    ),
    maxValue=_optional(*_WRAPPED, "ArrayWrapper"),
    **_longs("valueCount nullCount totalSize totalUncompressedSize"),
    isDeleted="boolean",
    isTightBound={"type": "boolean", "default": False},
    valueType=_optional(_record("HoodieValueTypeInfo", typeOrdinal="int", additionalInfo=_TEXT)),
)

_RECORD_INDEX_INFO = _record(
    "HoodieRecordIndexInfo",
    partitionName=_TEXT,
    **_longs("fileIdHighBits fileIdLowBits"),
    fileIndex=_optional("int"),
    fileId=_TEXT,
    instantTime=_optional("long"),
    fileIdEncoding={"type": "int", "default": 0},
    position=_optional("long"),
)

METADATA_RECORD = RecordType(
    _record(
        "HoodieMetadataRecord",
        **dict.fromkeys(META_COLUMNS, _optional("string")),
        key=_STRING,
        type="int",
        filesystemMetadata=[
            "null",
            _map(_record("HoodieMetadataFileInfo", size="long", isDeleted="boolean")),
        ],
        BloomFilterMetadata=_optional(
            _record(
                "HoodieMetadataBloomFilter",
                type=_STRING,
                timestamp=_STRING,
                bloomFilter="bytes",
                isDeleted="boolean",
            )
        ),
        ColumnStatsMetadata=_optional(_COLUMN_STATS),
        recordIndexMetadata=_optional(_RECORD_INDEX_INFO),
        SecondaryIndexMetadata=_optional(_record("HoodieSecondaryIndexInfo", isDeleted="boolean")),
    )
)

METADATA_RECORD_JSON_WITHOUT_META = RecordType(
    {**METADATA_RECORD.schema, "fields": METADATA_RECORD.schema["fields"][len(META_COLUMNS) :]}
).json
