"""`TableMetadata`, which holds a table's columns, key, ordering, partitioning and settings."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

import pyarrow as pa
from pyarrow import types

from hudilike.compat import cached_property
from hudilike.errors import InvalidInputError, UnsupportedError, keyless_error
from hudilike.format import private
from hudilike.format.avro import to_avro
from hudilike.format.meta_columns import can_be_key
from hudilike.schema.erased import ErasedKeys
from hudilike.schema.evolution import with_stand_ins
from hudilike.schema.partitioning import FolderStyle, PartitionField
from hudilike.schema.physical import PhysicalSchema, avro_names, stored_schema
from hudilike.schema.types import is_moment, is_number

TableType = Literal["merge_on_read", "copy_on_write"]


class Settings(TypedDict, total=False):
    retain_min_commits: int
    retain_max_commits: int | None
    retain_for: str
    reader_grace: str
    tombstone_retention: str
    schema_evolution: Literal["additive", "strict"]
    nanoseconds: Literal["refuse", "truncate"]


DEFAULTS: Mapping[str, Any] = {
    "retain_min_commits": 10,
    "retain_max_commits": None,
    "retain_for": "24h",
    "reader_grace": "15m",
    "tombstone_retention": "30d",
    "schema_evolution": "additive",
    "nanoseconds": "refuse",
}
_CHOICES = {"schema_evolution": ("additive", "strict"), "nanoseconds": ("refuse", "truncate")}

_DURATION = re.compile(r"([0-9]{1,9})(s|m|h|d)")
_UNIT_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_ORDERED_KINDS = (is_number, types.is_string, is_moment)

MERGE_ON_READ, COPY_ON_WRITE = "merge_on_read", "copy_on_write"
# Hudi 1.0 writes table version 8, and Hudi 1.1 writes 9.
TABLE_VERSIONS, DEFAULT_TABLE_VERSION = (8, 9), 9

# In table version 8, a payload class and a strategy's id restate the merge mode.
_MERGE_RULES = {
    "EVENT_TIME_ORDERING": ("DefaultHoodieRecord", "eeb8d96f-b1e4-49fd-bbf8-28ac514178e5"),
    "COMMIT_TIME_ORDERING": ("OverwriteWithLatestAvro", "ce9acb64-bde0-424c-9b91-f6ebba25356d"),
}


def duration_ms(text: str) -> int:
    return int(text[:-1]) * _UNIT_MS[text[-1]]


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name not in DEFAULTS:
            raise InvalidInputError(f"unknown setting {name!r}; there are {', '.join(DEFAULTS)}")
        if name in _CHOICES:
            valid, wanted = value in _CHOICES[name], " or ".join(map(repr, _CHOICES[name]))
        elif name.endswith("_commits"):
            valid = (type(value) is int and value >= 1) or value is DEFAULTS[name]
            wanted = "a whole number from 1"
        else:
            valid = isinstance(value, str) and _DURATION.fullmatch(value) is not None
            wanted = "a duration such as '90s', '15m', '24h' or '30d'"
        if not valid:
            raise InvalidInputError(f"the setting {name} must be {wanted}, not {value!r}")
    # Compare only a minimum that the user set. The default minimum yields to the maximum.
    least, most = settings.get("retain_min_commits"), settings.get("retain_max_commits")
    if least and most and least > most:
        raise InvalidInputError(
            f"retain_min_commits ({least}) is above retain_max_commits ({most})"
        )


@dataclass(frozen=True)
class TableMetadata:
    id: str  # It is empty for a table that another program made.
    name: str
    # A part that has never held a value is of the null type, or a struct with no fields. Readers
    # see `physical.schema`, which has text in those places.
    schema: pa.Schema
    # With no key, each row gets a record key that no other has.
    key: tuple[str, ...]
    ordering: str | None = None
    partition_by: tuple[PartitionField, ...] = ()
    table_type: str = MERGE_ON_READ
    lock: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    # An adopted table's own Hudi properties, and the instants on its timeline at adoption.
    adopted_properties: Mapping[str, str] = field(default_factory=dict)
    adopted_commits: tuple[str, ...] = ()
    # Whether Hudi's complex key generator writes a one-column key without the column's name.
    plain_key: bool = False
    # The format of hudilike's own files, and the version of Hudi's.
    format_version: int = private.VERSION
    table_version: int = DEFAULT_TABLE_VERSION
    # How an adopted table's files differ from ours; see `PhysicalSchema` and `stored_schema`.
    local_columns: tuple[str, ...] = ()
    exact_columns: tuple[str, ...] = ()
    has_delete_column: bool = False
    # Whether the table was handed over to another program.
    is_released: bool = False
    # The stored names of the key, ordering and partition columns, once an `alter` has fixed them.
    # Hudi's properties, folders and record keys have those names, and so a rename must keep them.
    fixed_names: Mapping[str, str] = field(default_factory=dict)
    erased: ErasedKeys = field(default_factory=ErasedKeys)

    @property
    def is_adopted(self) -> bool:
        return bool(self.adopted_properties)

    @property
    def is_external(self) -> bool:
        return not self.id

    def validates_like(self, other: "TableMetadata") -> bool:
        """Return whether rows that were validated under the other metadata need no new check."""
        same_rules = replace(other, id=self.id, settings=self.settings)
        same_choices = all(self.setting(name) == other.setting(name) for name in _CHOICES)
        return self is other or (self == same_rules and same_choices)

    def with_columns_of(self, other: "TableMetadata") -> "TableMetadata":
        """Return this metadata with the columns of another state of the same table."""
        return replace(
            self,
            schema=other.schema,
            key=other.key,
            ordering=other.ordering,
            partition_by=other.partition_by,
            local_columns=other.local_columns,
            exact_columns=other.exact_columns,
            fixed_names=other.fixed_names,
        )

    def require_key(self) -> None:
        if not self.key:
            raise keyless_error("an upsert", "use append")

    def require_no_key(self) -> None:
        if self.key:
            raise InvalidInputError("the table has a key, so it takes no append; use upsert")

    def require_format_2(self, feature: str) -> None:
        if self.format_version == 1:
            raise UnsupportedError(f"{feature} needs the newest format; run: hudilike upgrade")

    def setting(self, name: str) -> Any:
        return self.settings.get(name, DEFAULTS[name])

    @property
    def may_evolve(self) -> bool:
        return bool(self.setting("schema_evolution") == "additive")

    @property
    def holds_untyped(self) -> bool:
        """Whether a column may exist before it has a type, which format 1 cannot record."""
        return self.format_version > 1

    @cached_property
    def physical(self) -> PhysicalSchema:
        if self.is_external and not self.is_released:
            return PhysicalSchema(self.schema, self.schema)
        derived, local = list(self._derived_names.values()), self.local_columns
        exact = self.exact_columns if self.format_version > 1 else self.schema.names
        fields = (field.with_type(with_stand_ins(field.type)) for field in self.schema)
        schema = pa.schema(fields, self.schema.metadata)
        stored = stored_schema(schema, derived, local, exact, self.fixed_names)
        return PhysicalSchema(schema, stored, local, self.has_delete_column)

    @cached_property
    def _derived_names(self) -> dict[PartitionField, str]:
        """The stored columns that hold the results of transforms."""
        derived = [field for field in self.partition_by if field.transform]
        names = avro_names(f.stored_name or f"{f.column}_{f.transform}" for f in derived)
        return dict(zip(derived, names, strict=True))

    @cached_property
    def stored_ordering(self) -> pa.Field | None:
        return None if self.ordering is None else self.physical.stored_fields([self.ordering])[0]

    @property
    def orders_deletes(self) -> bool:
        """Whether a delete in a log file carries its ordering value.

        Late deletes never reach a log, so a delete with no ordering value would be correct. But
        Hudi 1.0 fails on a key that is inserted again after such a delete.
        """
        return self.ordering is not None and self.table_version == 8

    @cached_property
    def partition_names(self) -> list[str]:
        """The stored columns that name the partition folders."""
        stored_name = self.physical.stored_name
        return [self._derived_names.get(f) or stored_name(f.column) for f in self.partition_by]

    @property
    def key_generator(self) -> str:
        if stated := self.adopted_properties.get("hoodie.table.keygenerator.type"):
            return stated.removesuffix("_AVRO")
        if not self.partition_by:
            return "NON_PARTITION"
        return "SIMPLE" if len(self.key) <= 1 and len(self.partition_by) == 1 else "COMPLEX"

    @property
    def has_named_keys(self) -> bool:
        return len(self.key) > 1 or (self.key_generator == "COMPLEX" and not self.plain_key)

    @cached_property
    def folder_style(self) -> FolderStyle:
        return FolderStyle.of(self.adopted_properties) if self.is_adopted else FolderStyle()

    @cached_property
    def avro_json(self) -> str:
        return self._avro_json(self.physical.without_meta)

    @cached_property
    def avro_json_with_meta(self) -> str:
        return self._avro_json(self.physical.with_meta)

    def _avro_json(self, schema: pa.Schema) -> str:
        avro = to_avro(schema, f"{self.name}_record", f"hoodie.{self.name}")
        return json.dumps(avro, separators=(",", ":"))

    def check(self) -> None:
        """Refuse a key, ordering, partitioning or setting that no table can have."""
        self._check_columns("key", self.key)
        self._check_columns("ordering", [] if self.ordering is None else [self.ordering])
        self._check_columns("partition", [field.column for field in self.partition_by])
        for kind, parts in (("key", self.key), ("partition_by", self.partition_by)):
            if len(set(parts)) < len(parts):
                raise InvalidInputError(f"{kind} names a column twice")
        for partition in self.partition_by:
            partition.check(self.physical.schema.field(partition.column).type)
        for column, stored in zip(self.key, self.physical.stored_fields(self.key), strict=True):
            if not can_be_key(stored.type):
                raise InvalidInputError(
                    f"column {column!r}, of type {self.schema.field(column).type}, cannot be a "
                    "key; use integers, decimals, text, binary, dates or timestamps"
                )
        ordering = self.stored_ordering
        if ordering is not None and not any(is_kind(ordering.type) for is_kind in _ORDERED_KINDS):
            raise InvalidInputError(
                f"column {self.ordering!r}, of type {self.schema.field(self.ordering).type}, "
                "cannot order events; use numbers, text, dates or timestamps"
            )
        check_settings(self.settings)

    def _check_columns(self, role: str, columns: Sequence[str]) -> None:
        for column in columns:
            if column not in self.schema.names:
                known = ", ".join(self.schema.names)
                raise InvalidInputError(f"the {role} column {column!r} is not among: {known}")

    def hudi_properties(self) -> dict[str, str]:
        if self.is_adopted:
            return {
                **self.adopted_properties,
                "hoodie.table.timeline.timezone": "UTC",
                "hoodie.table.metadata.partitions": "files",
            }
        ordering = self.stored_ordering
        mode = f"{'EVENT' if ordering else 'COMMIT'}_TIME_ORDERING"
        properties = {
            **common_properties(self.name, self.table_version, database="default"),
            "hoodie.table.type": self.table_type.upper(),
            "hoodie.database.name": "default",
            "hoodie.archivelog.folder": "archived",
            "hoodie.table.format": "native",
            "hoodie.table.recordkey.fields": ",".join(map(self.physical.stored_name, self.key)),
            "hoodie.table.partition.fields": ",".join(self.partition_names),
            "hoodie.table.ordering.fields": ordering.name if ordering else "",
            "hoodie.record.merge.mode": mode,
            "hoodie.table.keygenerator.type": self.key_generator,
            "hoodie.datasource.write.hive_style_partitioning": "true",
            "hoodie.datasource.write.partitionpath.urlencode": "true",
            "hoodie.table.create.schema": self.avro_json,
            "hoodie.table.metadata.partitions": "files",
        }
        if self.table_version == 8:
            payload, strategy = _MERGE_RULES[mode]
            properties |= {
                "hoodie.table.precombine.field": properties.pop("hoodie.table.ordering.fields"),
                "hoodie.compaction.payload.class": f"org.apache.hudi.common.model.{payload}Payload",
                "hoodie.record.merge.strategy.id": strategy,
            }
        return {name: value for name, value in properties.items() if value}


def common_properties(name: str, table_version: int, database: str = "") -> dict[str, str]:
    """Return the Hudi properties that a table and its metadata table both have."""
    return {
        "hoodie.table.name": name,
        "hoodie.table.checksum": str(zlib.crc32(f"{database}.{name}".encode())),
        "hoodie.table.type": "MERGE_ON_READ",
        "hoodie.table.version": str(table_version),
        "hoodie.table.initial.version": str(table_version),
        "hoodie.table.timeline.timezone": "UTC",
        "hoodie.timeline.layout.version": "2",
        "hoodie.timeline.path": "timeline",
        "hoodie.timeline.history.path": "history",
        "hoodie.datasource.write.drop.partition.columns": "false",
    }
