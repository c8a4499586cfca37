"""Schema evolution: a table grows new columns and wider types only as its input needs them."""

from dataclasses import replace

import pyarrow as pa

from hudilike.errors import InvalidInputError
from hudilike.format.layout import leaf_types, plain_type, table_schema
from hudilike.inputs.conform import conform
from hudilike.inputs.growth import has_type, widened, with_new_columns
from hudilike.inputs.names import is_reserved, resolve
from hudilike.inputs.shape import check_shape
from hudilike.metadata.definition import Definition
from hudilike.read.changes import CHANGE_TYPE


def evolve(table: pa.Table, definition: Definition, first_row: int) -> tuple[Definition, pa.Table]:
    """The definition that can hold this input, and the input conformed to it."""
    schema = definition.schema
    if not definition.may_grow:
        return definition, conform(table, schema, first_row)

    meanings = resolve(table.column_names, schema.names)
    # A new column of only nulls has no type yet, and no value is lost by waiting for one.
    kept = [n for n, name in enumerate(meanings) if name is not None or table[n].type != pa.null()]
    table = table.select(kept)
    check_shape(pa.schema(field for field in table.schema if not is_reserved(field.name)))
    grown = with_new_columns(schema, table.schema)
    if not grown.equals(schema):
        check_shape(grown)
        schema = table_schema(grown)
        _check_growth(definition.schema, schema)

    try:
        rows = conform(table, schema, first_row)
    except InvalidInputError:
        fixed = {*definition.key, *(field.column for field in definition.partition_by)}
        names = resolve(table.column_names, schema.names)
        given = {n: c for n, c in zip(names, table.columns, strict=True) if n not in fixed}
        schema = pa.schema(_holding(f, given[f.name]) if f.name in given else f for f in schema)
        rows = conform(table, schema, first_row)
    return definition if schema is definition.schema else replace(definition, schema=schema), rows


def _holding(field: pa.Field, values: pa.ChunkedArray) -> pa.Field:
    """The field, widened if these values need it."""
    incoming = plain_type(values.type)
    # No integer type grows into uint64, but most of its values fit one that it does grow into.
    wider = widened(field.type, pa.int64() if incoming == pa.uint64() else incoming)
    if wider != field.type:
        try:
            conform(pa.table([values], [field.name]), pa.schema([field]))
        except InvalidInputError:
            return field.with_type(wider)
    return field


def _check_growth(old: pa.Schema, new: pa.Schema) -> None:
    if CHANGE_TYPE in new.names[len(old) :]:
        raise InvalidInputError(
            f"the column name {CHANGE_TYPE!r} is reserved for the change feed; drop or rename it",
            column=CHANGE_TYPE,
        )
    if untyped := [field.name for field in new if not has_type(field.type)]:
        raise InvalidInputError(
            f"column {untyped[0]!r} is new or has a new field, and only nulls, empty lists or "
            "empty dicts do not show its type; leave it out until it has a value, or pass an "
            "Arrow table that declares the type",
            column=untyped[0],
        )


def widens_floats(old: Definition, new: Definition) -> bool:
    """Whether a float becomes a double. Spark converts through text, and so gets other digits."""

    def floats(type_: pa.DataType) -> int:
        return leaf_types(type_).count(pa.float32())

    after = new.layout.stored
    return any(floats(f.type) > floats(after.field(f.name).type) for f in old.layout.stored)


def retypes(old: Definition, new: Definition) -> bool:
    """Whether the `hudi` package cannot merge older logs under the new schema.

    That is so if a stored column changes. It also takes a record that lacks a new column for a
    partial update, and then rejects the record's nested values as being of another type.
    """
    if new is old:
        return False
    before, after = old.layout.stored, new.layout.stored
    if len(after) > len(before) and any(pa.types.is_nested(field.type) for field in before):
        return True
    return any(after.field(field.name).type != field.type for field in before)
