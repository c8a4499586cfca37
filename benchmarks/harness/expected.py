"""The rows that a table must hold, worked out from its inputs alone."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.systems.base import Between, Query, sums

Answer = pa.Table | int | list[float]


class WrongRowsError(Exception):
    pass


class Expected:
    """Each input's first column is a number that identifies the row. The last input wins."""

    def __init__(self, inputs: Sequence[pa.Table], *, merges: bool = True) -> None:
        self._rows = pa.concat_tables(inputs).combine_chunks()
        numbers = self._rows[0].to_numpy()
        order = np.argsort(numbers, kind="stable")
        self._live = order[np.diff(numbers[order], append=-1) != 0] if merges else order

    def check(self, query: Query, found: Answer) -> None:
        live = self._matching(query.where)
        wanted = self._rows.select(query.columns) if query.columns else self._rows
        if isinstance(found, pa.Table):
            _check_rows(found, wanted, live)
        elif isinstance(found, int):
            if found != len(live):
                raise WrongRowsError(f"counted {found:,} rows of {len(live):,}")
        else:
            # Floats differ in their last digits with the order of adding.
            right = sums(wanted.take(live))
            if not all(math.isclose(*pair) for pair in zip(found, right, strict=True)):
                raise WrongRowsError(f"the sums are {found}, not {right}")

    def _matching(self, where: Between | None) -> np.ndarray:
        if where is None:
            return self._live
        values = self._rows[where.column]
        inside = pc.and_(pc.greater_equal(values, where.low), pc.less_equal(values, where.high))
        return self._live[inside.to_numpy()[self._live]]


def _check_rows(found: pa.Table, wanted: pa.Table, live: np.ndarray) -> None:
    if len(found) != len(live):
        raise WrongRowsError(f"returned {len(found):,} rows of {len(live):,}")
    if sorted(found.column_names) != sorted(wanted.column_names):
        raise WrongRowsError(f"returned the columns {found.column_names}")
    # The expected rows are put in the order found, which spares sorting the others.
    positions = np.empty_like(live)
    positions[np.argsort(found[wanted.column_names[0]].to_numpy(), kind="stable")] = live
    for field in wanted.schema:
        if not found[field.name].cast(field.type).equals(wanted[field.name].take(positions)):
            raise WrongRowsError(f"returned wrong values of {field.name}")
