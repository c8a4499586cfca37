"""The config file, which `serve` and `compactor` share."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pyarrow as pa
from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from hudilike import HudilikeError, InvalidInputError
from hudilike.format.partitions import PartitionField
from hudilike.inputs.schemas import parse_schema
from hudilike.locks import open_lock
from hudilike.metadata.settings import check_settings
from hudilike.storage import open_storage
from hudilike_services.compactor.config import CompactorConfig, UpkeepConfig
from hudilike_services.ingest.sources.files.config import FilesConfig
from hudilike_services.ingest.sources.kafka.config import KafkaConfig
from hudilike_services.ingest.sources.postgres.config import PostgresConfig
from hudilike_services.options import Columns, Location, Section
from hudilike_services.web.config import ServerConfig

AnySource = FilesConfig | KafkaConfig | PostgresConfig

_SOURCES = {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in get_args(AnySource)}
_VARIABLE = re.compile(r"\$(\$(?=\{))|\$\{(?:(\w+)\})?")
_TABLE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


class TableConfig(UpkeepConfig):
    uri: Location
    key: Columns = Field(default_factory=list)
    ordering: str | None = None
    partition_by: Columns = Field(default_factory=list)
    columns: str | None = Field(default=None, alias="schema")
    table_type: Literal["merge_on_read", "copy_on_write"] = "merge_on_read"
    table_version: Literal[8, 9] | None = None
    lock: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    storage_options: dict[str, str] = Field(default_factory=dict, repr=False)
    sources: list[Annotated[AnySource, Field(discriminator="type")]] = Field(default_factory=list)

    @property
    def declared(self) -> pa.Schema:
        return parse_schema(self.columns) if self.columns else pa.schema([])

    @property
    def is_mirror(self) -> bool:
        return any(isinstance(source, PostgresConfig) for source in self.sources)

    @field_validator("partition_by")
    @classmethod
    def _check_transforms(cls, fields: list[str]) -> list[str]:
        for text in fields:
            is_call = re.fullmatch(r"\w+\(.*\)", text)
            if is_call and not PartitionField.parse(text, pa.schema([])).transform:
                raise ValueError(f"{text} is no transform; use year(), month(), day() or hour()")
        return fields

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, text: str | None) -> str | None:
        with _as_fault():
            return text if text is None or parse_schema(text) else None

    @field_validator("settings")
    @classmethod
    def _check_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        with _as_fault():
            check_settings(settings)
        return settings

    @field_validator("lock")
    @classmethod
    def _check_lock(cls, lock: str | None) -> str | None:
        with _as_fault():
            open_lock(lock, folder=None, name="table")
        return lock

    @field_validator("sources")
    @classmethod
    def _check_sources(cls, sources: list[AnySource]) -> list[AnySource]:
        for label, count in Counter(source.label for source in sources).items():
            if count > 1:
                raise ValueError(f"two sources are called {label!r}; give each its own name")
        if len(sources) > 1 and any(isinstance(source, PostgresConfig) for source in sources):
            raise ValueError(
                "a postgres source replaces all rows when it loads; give it its own table"
            )
        return sources

    @model_validator(mode="after")
    def _check_uri(self) -> Self:
        with _as_fault("uri: "):
            open_storage(self.uri, self.storage_options)
        return self


class Config(Section):
    server: ServerConfig = Field(default_factory=ServerConfig)
    compactor: CompactorConfig = Field(default_factory=CompactorConfig)
    tables: dict[str, TableConfig]

    @field_validator("tables")
    @classmethod
    def _check_tables(cls, tables: dict[str, TableConfig]) -> dict[str, TableConfig]:
        if not tables:
            raise ValueError("add a section such as [tables.orders]")
        owners: dict[str, str] = {}
        for name, table in tables.items():
            if not _TABLE_NAME.fullmatch(name):
                raise ValueError(f"rename {name!r} with letters, digits, '_', '-' and '.' only")
            uri = open_storage(table.uri, table.storage_options).uri
            if owners.setdefault(uri, name) != name:
                raise ValueError(f"{owners[uri]} and {name} have the same uri; merge them")
        for name, table in tables.items():
            for source, uri in product(table.sources, owners):
                if isinstance(source, FilesConfig) and source.reaches(uri):
                    raise ValueError(
                        f"the path of {name}'s source {source.label} matches the files of the "
                        f"table {owners[uri]}; narrow it, or move the table"
                    )
        return tables


def load_config(path: Path) -> Config:
    with explaining(Config, f"{path}: "):
        return Config.model_validate(read_toml(path), context={"folder": path.absolute().parent})


def read_toml(path: Path) -> Any:
    return _expanded(tomllib.loads(path.read_text("utf-8-sig")), ())


@contextmanager
def explaining(root: type[Section], prefix: str) -> Iterator[None]:
    """Turn what is wrong with a config into advice."""
    try:
        yield
    except ValidationError as error:
        first, *others = (_explained(details, root) for details in error.errors())
        fault = InvalidInputError(f"{prefix}{first}")
        for other in others:
            fault.add_note(f"error: {prefix}{other}")
        raise fault from None
    except ValueError as error:
        raise InvalidInputError(f"{prefix}{error}") from None


@contextmanager
def _as_fault(prefix: str = "") -> Iterator[None]:
    """pydantic adds the key's name only to a `ValueError`."""
    try:
        yield
    except HudilikeError as error:
        raise ValueError(f"{prefix}{error}") from None


def _expanded(value: Any, place: tuple[str | int, ...]) -> Any:
    """With `${NAME}` taken from the environment, after parsing, so that a value stays text."""
    if isinstance(value, dict):
        return {key: _expanded(part, (*place, key)) for key, part in value.items()}
    if isinstance(value, list):
        return [_expanded(part, (*place, n)) for n, part in enumerate(value)]
    try:
        if isinstance(value, str):
            if any(found[0] == "${" for found in _VARIABLE.finditer(value)):
                raise ValueError(
                    f"{_key(place)}: write a variable as ${{NAME}}, and a plain ${{ as $${{"
                )
            return _VARIABLE.sub(lambda found: found[1] or os.environ[found[2]], value)
    except KeyError as error:
        raise ValueError(f"{_key(place)}: set the environment variable {error.args[0]}") from None
    return value


def _explained(error: ErrorDetails, root: type[Section]) -> str:
    place, kind = error["loc"], error["type"]
    advice = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if kind == "extra_forbidden":
        fields = _section_at(place, root).model_fields
        known = [field.alias or name for name, field in fields.items()]
        close = get_close_matches(str(place[-1]), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
        advice = f"unknown key; {hint}"
    elif kind == "missing":
        advice = "this key is required; add it"
    elif kind.startswith("union_tag"):
        place, advice = (*place, "type"), f"it must be one of {', '.join(_SOURCES)}"
    elif kind in ("model_type", "model_attributes_type", "dict_type"):
        advice = "it must be a section of keys and values"
    elif kind == "list_type" and place[-1] == "sources":
        advice = f"begin each source with [[{_key(place)}]]"
    # pydantic names the kind of a source after its number.
    shown = [part for n, part in enumerate(place) if not (n == 4 and part in _SOURCES)]
    return f"{_key(shown)}: {advice}" if shown else advice


def _section_at(place: Sequence[str | int], root: type[Section]) -> Any:
    match place:
        case ("tables", _, "sources", _, str() as kind, *_):
            return _SOURCES[kind]
        case ("tables", _, _, *_):
            return TableConfig
        case (str() as name, _, *_):
            held = root.model_fields[name].annotation
            return next((part for part in get_args(held) if hasattr(part, "model_fields")), held)
    return root


def _key(place: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
