"""The door for functions between columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.dispatch import choose_route
from gpuprox._backends.routes import Route
from gpuprox._inputs.arrays import detached, is_dask, is_sparse
from gpuprox._inputs.door import read_data
from gpuprox._inputs.limits import Limits, progress_bar
from gpuprox._inputs.options import NAN_POLICIES, Resources, read_limits, refuse_others
from gpuprox._messages import one_of
from gpuprox._types import Array, Namespace, bool_as_uint8, drop_axes, dtype_name, result_dtype, widest_float


class Columns(NamedTuple):
    """Samples along the last axis but one."""

    values: Array
    names: Sequence[Any]
    argument: str
    is_vector: bool = False
    table: Any = None
    is_categorical: Sequence[bool] | None = None

    def __call__(self, start: int, stop: int) -> Columns:
        stop = min(stop, self.count)
        flags = None if self.is_categorical is None else self.is_categorical[start:stop]
        return self._replace(values=self.values[..., start:stop], names=self.names[start:stop], is_categorical=flags)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.values.shape[-1]


class Setting(NamedTuple):
    """What a statistic needs besides its columns."""

    route: Route
    result_dtype: str
    omits_missing: bool
    limits: Limits
    names: Sequence[Any] = ()  # of the columns, for messages

    @property
    def backend(self) -> Backend:
        return self.route.backend

    @property
    def xp(self) -> Namespace:
        return self.route.backend.xp

    @property
    def widest_float(self) -> Any:
        return widest_float(self.xp, self.backend.device)


# Gives a matrix between the columns of x and y. They are the same object when there is no Y.
Statistic = Callable[[Setting, Columns, Columns], Array]


def read_columns(value: Any, argument: str, reads: str = "numbers") -> Columns:
    """With `reads` "labels", text and categories become codes. With that or "order", no gradient is kept."""
    if is_sparse(value):
        raise TypeError(
            f"{argument} is sparse: make it dense, or measure between the rows of {argument}.T with similarity"
        )
    data = read_data(value, argument, vector="column", reads=reads)
    array = data.array if reads == "numbers" else detached(data.array)
    return Columns(array, data.names, argument, data.is_vector, data.table, data.is_categorical)


def has_nan(xp: Namespace, values: Array) -> Array:
    """For each column."""
    return xp.any(xp.isnan(values), axis=-2)


class Variables:
    """The checked arguments of one call."""

    def __init__(
        self,
        X: Any,
        Y: Any,
        nan_policy: str,
        resources: Mapping[str, Any],
        reads: str = "numbers",
        batches: bool = False,
    ) -> None:
        one_of("nan_policy", nan_policy, NAN_POLICIES)
        refuse_others(resources, tuple(Resources.__annotations__), "this function")
        self.x = read_columns(X, "X", reads)
        self.y = self.x if Y is None else read_columns(Y, "Y", reads)
        self.nan_policy, self.limits = nan_policy, read_limits(resources, Limits())
        x, y = self.x.values, self.y.values
        if any(map(math.isnan, (*x.shape, *y.shape))):
            raise ValueError("Dask arrays must have a known shape: call compute_chunk_sizes first")
        if not x.shape[-1] * y.shape[-1]:
            raise ValueError(f"X and Y must have columns, got shapes {tuple(x.shape)} and {tuple(y.shape)}")
        if x.shape[-2] != y.shape[-2]:
            raise ValueError(f"X and Y must have the same number of rows, got {x.shape[-2]} and {y.shape[-2]}")
        self.is_dask, self.n = is_dask(x) or is_dask(y), x.shape[-2]
        if max(x.ndim, y.ndim) > 2 and (not batches or self.is_dask):
            raise ValueError(f"X and Y must be vectors or matrices, got shapes {tuple(x.shape)} and {tuple(y.shape)}")
        if any(1 != a != b != 1 for a, b in zip(x.shape[-3::-1], y.shape[-3::-1])):
            raise ValueError(
                f"the batch axes of X and Y must broadcast, got shapes {tuple(x.shape)} and {tuple(y.shape)}"
            )

    def need_rows(self, least: int, what: str) -> None:
        if self.n < least:
            raise ValueError(f"too few rows: {what} needs at least {least}, got {self.n}")

    def compute(self, statistic: Statistic) -> Array:
        """The statistic, in the input's library."""
        if self.is_dask:
            from gpuprox.association._dask import by_column_blocks

            return by_column_blocks(statistic, self)
        return computed(statistic, self.x, self.y, self.nan_policy, self.limits)

    def shaped(self, result: Array) -> Array:
        """Without the axes of vectors, and with the names of tables."""
        x, y = self.x, self.y
        result = drop_axes(result, x.is_vector, y.is_vector)
        table = x.table if x.table is not None else y.table
        if table is None or self.is_dask or max(x.values.ndim, y.values.ndim) > 2:
            return result
        from gpuprox._inputs.result_tables import labelled

        return labelled(table, result, x.names, x.names if y.is_vector else y.names)


def enter(x: Columns, y: Columns, nan_policy: str, limits: Limits) -> tuple[Setting, Columns, Columns]:
    """Move columns to the backend that suits them."""
    way = choose_route({"X": x.values, "Y": y.values})
    real, entered = result_dtype((x.values, y.values), way.widest_float_name), []
    for columns in [x] if y is x else [x, y]:
        entered.append(columns._replace(values=bool_as_uint8(way.backend.xp, way.to_backend(columns.values))))
        if nan_policy == "raise" and way.backend.can_read_values and "float" in dtype_name(columns.values):
            gaps = way.backend.xp.nonzero(has_nan(way.backend.xp, entered[-1].values))[-1]
            if gaps.shape[0]:
                name = columns.names[int(gaps[0])]
                raise ValueError(
                    f"{columns.argument} has NaN in column {name!r}, and nan_policy is 'raise': try 'omit'"
                )
    return Setting(way, real, nan_policy == "omit", limits), entered[0], entered[-1]


def computed(statistic: Statistic, x: Columns, y: Columns, nan_policy: str, limits: Limits) -> Array:
    setting, x, y = enter(x, y, nan_policy, limits)
    setting.backend.ensure_room(16 * x.count * y.count, (x.count, y.count), "use top_pairs, or fewer columns at a time")
    with (
        setting.backend.scope(setting.limits.threads),
        progress_bar(limits, x.count * y.count) as limits,
        np.errstate(all="ignore"),
    ):
        result = statistic(setting._replace(limits=limits), x, y)
        return setting.route.from_backend(
            setting.xp.astype(result, getattr(setting.xp, setting.result_dtype), copy=False)
        )
