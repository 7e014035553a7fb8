"""New attributes from old."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_lazy_array

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import is_table, number_of
from gpuprox._inputs.door import read_data
from gpuprox._messages import listed, one_of
from gpuprox._types import Array
from gpuprox.transforms import as_reals


class _Operation(NamedTuple):
    columns: int
    name: str
    apply: Callable[..., Array]
    needs: str = "values whose result is finite"


_OPERATIONS = {
    "power": _Operation(1, "{}^{:g}", lambda xp, a, p: a**p, "no negative value for a fraction, and no 0 below 0"),
    "log": _Operation(1, "log({})", lambda xp, a: xp.log(a), "values above 0"),
    "exp": _Operation(1, "exp({})", lambda xp, a: xp.exp(a)),
    "abs": _Operation(1, "abs({})", lambda xp, a: xp.abs(a)),
    "product": _Operation(2, "{}*{}", lambda xp, a, b: a * b),
    "ratio": _Operation(2, "{}/{}", lambda xp, a, b: a / b, "a divisor that is never 0"),
}


def _steps(operations: Any, names: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any], list[float]]]:
    """Each operation with its columns and its numbers."""
    for step in [operations] if isinstance(operations, str) else operations:
        kind, *given = [step] if isinstance(step, str) else step
        one_of("an operation", kind, _OPERATIONS)
        count = _OPERATIONS[kind].columns
        numbers = [number_of(given.pop(), "a power")] if kind == "power" and given else []
        if len(given) not in (0, count) or (kind == "power") != bool(numbers):
            raise ValueError(
                f"{kind!r} takes {count} column{'s' * (count > 1)}{' and a power' * (kind == 'power')}, got {step!r}"
            )
        if unknown := [name for name in given if name not in names and name not in range(len(names))]:
            raise ValueError(f"operations name {listed('column', unknown)}, but X has {listed('column', names)}")
        for columns in (
            [[name if name in names else names[int(name)] for name in given]] if given else combinations(names, count)
        ):
            yield kind, columns, numbers


def _made(kind: str, names: Sequence[Any], columns: list[Array], numbers: list[float]) -> Array:
    operation = _OPERATIONS[kind]
    xp = as_reals(columns[0], "X")[0]
    columns = [as_reals(a, "X")[1] for a in columns]
    with np.errstate(all="ignore"):
        result = operation.apply(xp, *columns, *numbers)
    outside = ~xp.isfinite(result) & xp.isfinite(columns[0]) & xp.isfinite(columns[-1])
    if not is_lazy_array(result) and bool(xp.any(outside)):
        row = int(xp.nonzero(outside)[-1][0])
        raise ValueError(
            f"{kind!r} of {listed('column', names)} is not finite in row {row}: it needs {operation.needs}"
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
        return _of_table(X, operations)
    source = read_data(X, "X")
    xp, rows = as_reals(source.array, "X")
    made = [
        _made(kind, at, [rows[..., k] for k in at], numbers)
        for kind, at, numbers in _steps(operations, range(rows.shape[-1]))
    ]
    result = xp.concat([rows, *(column[..., None] for column in made)], axis=-1)
    return result[0, :] if source.is_vector else result


def _of_table(table: Any, operations: Any) -> Any:
    import narwhals as nw

    from gpuprox._inputs.tables import as_frame

    frame, made = as_frame(table, "X"), {}
    for kind, names, numbers in _steps(operations, frame.columns):
        columns = [read_data(frame[:, [frame.columns.index(name)]].to_native(), "X").array[:, 0] for name in names]
        if (name := _OPERATIONS[kind].name.format(*names, *numbers)) in frame.columns:
            raise ValueError(f"X already has a column {name!r}")
        made[name] = nw.new_series(name, _made(kind, names, columns, numbers), backend=frame.implementation)
    return frame.with_columns(*made.values()).to_native()
