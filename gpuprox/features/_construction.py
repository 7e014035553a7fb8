"""New attributes from old."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import is_table, is_unreadable, number_of
from gpuprox._inputs.door import read_data
from gpuprox._inputs.forking import no_fork
from gpuprox._messages import listed, one_of
from gpuprox._types import Array, Namespace
from gpuprox.features._base import refuse_sparse
from gpuprox.transforms import as_floats


class _Operation(NamedTuple):
    column_count: int
    name_format: str
    apply: Callable[..., Array]
    domain: str = "values whose result is finite"


_POWER_DOMAIN = "a result that does not overflow, no negative value for a fraction, and no 0 for a negative power"
_OPERATIONS = {
    "power": _Operation(1, "{}^{:g}", lambda xp, a, p: a**p, _POWER_DOMAIN),
    "log": _Operation(1, "log({})", lambda xp, a: xp.log(a), "values above 0"),
    "exp": _Operation(1, "exp({})", lambda xp, a: xp.exp(a)),
    "abs": _Operation(1, "abs({})", lambda xp, a: xp.abs(a)),
    "product": _Operation(2, "{}*{}", lambda xp, a, b: a * b),
    "ratio": _Operation(2, "{}/{}", lambda xp, a, b: a / b, "a divisor that is never 0"),
}


class _NewColumn(NamedTuple):
    """An operation with the names of the columns that it reads, and its power if it has one."""

    operation: str
    inputs: Sequence[Any]
    constants: list[float]

    @property
    def name(self) -> str:
        return _OPERATIONS[self.operation].name_format.format(*self.inputs, *self.constants)


def _column_names(given: Sequence[Any], names: Sequence[Any]) -> list[Any]:
    """Columns are given by name or, failing that, by position."""
    unknown = [column for column in given if column not in names and column not in range(len(names))]
    if unknown:
        raise ValueError(f"operations name {listed('column', unknown)}, but X has {listed('column', names)}")
    return [column if column in names else names[int(column)] for column in given]


def _parse_step(step: Any, names: Sequence[Any]) -> list[_NewColumn]:
    operation, *arguments = [step] if isinstance(step, str) else step
    one_of("an operation", operation, _OPERATIONS)
    count = _OPERATIONS[operation].column_count
    takes_power = operation == "power"
    if len(arguments) - takes_power not in (0, count):
        wanted = "1 column" if count == 1 else f"{count} columns"
        raise ValueError(f"{operation!r} takes {wanted}{' and a power' if takes_power else ''}, got {step!r}")
    constants = [number_of(arguments.pop(), "a power")] if takes_power else []
    if arguments:
        return [_NewColumn(operation, _column_names(arguments, names), constants)]
    return [_NewColumn(operation, inputs, constants) for inputs in combinations(names, count)]


def _parse(operations: Any, names: Sequence[Any]) -> list[_NewColumn]:
    steps = [operations] if isinstance(operations, str) else operations
    return [new_column for step in steps for new_column in _parse_step(step, names)]


def _compute(xp: Namespace, new_column: _NewColumn, inputs: list[Array]) -> Array:
    operation = _OPERATIONS[new_column.operation]
    with np.errstate(all="ignore"):
        result = operation.apply(xp, *inputs, *new_column.constants)
    is_outside_domain = ~xp.isfinite(result)
    for column in inputs:
        is_outside_domain = is_outside_domain & xp.isfinite(column)
    if is_unreadable(result):
        return xp.where(is_outside_domain, math.nan, result)
    if bool(xp.any(is_outside_domain)):
        row = int(xp.nonzero(is_outside_domain)[-1][0])
        raise ValueError(
            f"{new_column.operation!r} of {listed('column', new_column.inputs)} is not finite in row {row}: "
            f"it needs {operation.domain}"
        )
    return result


@on_data_device
def construct(X: Array, operations: Sequence[str | tuple[Any, ...]]) -> Array:
    """`X` with a new column for each operation. A table stays a table, and its new columns are named.

    An operation is `("log", a)`, `("exp", a)`, `("abs", a)`, `("power", a, p)`, `("product", a, b)` or
    `("ratio", a, b)`, with columns by name or position. With no columns, as in `"log"` or `("power", 2)`, it applies
    to every column or pair of columns.

    >>> import pandas as pd
    >>> construct(pd.DataFrame({"mass": [8, 3], "size": [2, 3]}), [("ratio", "mass", "size"), ("power", "size", 2)])
       mass  size  mass/size  size^2
    0     8     2        4.0     4.0
    1     3     3        1.0     9.0
    """
    if is_table(X):
        return _construct_in_table(X, operations)
    data = read_data(X, "X")
    refuse_sparse(data, "construct")
    new_columns = _parse(operations, data.names)
    xp, rows = as_floats(data.array)

    def column(name: Any) -> Array:
        return rows[..., data.names.index(name)]

    computed = [_compute(xp, new, [column(name) for name in new.inputs])[..., None] for new in new_columns]
    result = xp.concat([rows, *computed], axis=-1)
    return result[0, :] if data.is_vector else result


def _construct_in_table(table: Any, operations: Any) -> Any:
    """Only the columns that an operation names are read, so the others may hold anything."""
    with no_fork:  # narwhals is slow to import, and arrays never need it
        import narwhals.stable.v2 as nw

        from gpuprox._inputs.tables import as_frame

    frame = as_frame(table, "X")
    names = frame.columns
    new_columns = {new.name: new for new in _parse(operations, names)}
    for name in new_columns:
        if name in names:
            raise ValueError(f"X already has a column {name!r}: drop or rename it, or leave out that operation")

    @cache
    def read_column(name: Any) -> Array:
        data = read_data(frame[:, [names.index(name)]].to_native(), "X")
        return as_floats(data.array[:, 0])[1]

    series = []
    for name, new in new_columns.items():
        values = _compute(np, new, [read_column(input_name) for input_name in new.inputs])
        series.append(nw.new_series(name, values, backend=frame.implementation))
    return frame.with_columns(*series).to_native()
