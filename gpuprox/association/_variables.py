"""The door for functions between columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.dispatch import choose_route
from gpuprox._backends.routes import Route
from gpuprox._inputs.arrays import detached, is_sparse
from gpuprox._inputs.door import read_data
from gpuprox._inputs.limits import Limits, progress_bar
from gpuprox._types import Array, Namespace, bool_as_uint8, dtype_name, result_dtype, widest_float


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
