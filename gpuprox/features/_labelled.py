"""A table and its target, as selection and weighting see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gpuprox._inputs.arrays import detached, to_host
from gpuprox._inputs.door import read_data
from gpuprox._inputs.integers import numbers_the_rows
from gpuprox._numerics.blocks import map_rows
from gpuprox._numerics.exact import difference
from gpuprox._numerics.moments import Extremes
from gpuprox._types import Array
from gpuprox.features._base import move_to_backend, refuse_sparse
from gpuprox.features._targets import check_target_order, read_target

_MIN_ROWS = 4  # the fewest on which every score is defined


class Labelled:
    """Owns the columns of X and the target y on their backend, and the facts about them that are found once."""

    def __init__(self, X: Array, y: Array, function_name: str) -> None:
        data = read_data(X, "X", vector="column", reads="labels")
        refuse_sparse(data, function_name)
        shape = tuple(data.array.shape[:1] if data.is_vector else data.array.shape)
        if len(shape) != 2 or shape[0] < _MIN_ROWS or not shape[1]:
            raise ValueError(f"X must be a matrix of at least {_MIN_ROWS} rows and one column, got shape {shape}")
        self.setting, self.values = move_to_backend(detached(data.array))
        self.backend = self.setting.backend
        self.xp = self.backend.xp
        if not self.backend.can_read_values:
            raise TypeError(f"{function_name} cannot run under jit, since it depends on the values: call it outside")
        self.n, self.width = shape
        self.names = data.names
        self.table = data.table
        self.is_categorical = list(data.is_categorical or [False] * self.width)
        check_target_order(data, y)
        self.target = read_target(self.setting, y, self.n)

    def as_vector(self, items: Sequence[Any]) -> Array:
        return self.xp.asarray(items, device=self.backend.device)

    @cached_property
    def _extremes(self) -> Extremes:
        return Extremes.of(self.xp, self.values)

    @cached_property
    def _ranges(self) -> Array:
        return difference(self.xp, self._extremes.high, self._extremes.low)[0, :]

    @cached_property
    def has_infinity(self) -> Array:
        """A mask of the columns."""
        return (self.xp.isinf(self._extremes.low) | self.xp.isinf(self._extremes.high))[0, :]

    @cached_property
    def is_identifier(self) -> Array:
        """A mask of columns that only number the rows: consecutive whole numbers, or text that never repeats."""
        has_right_range = to_host(self._ranges == self.n - 1).tolist()  # spares a look at each of the other columns
        return self.as_vector(
            [is_likely and numbers_the_rows(self.xp, self.values[:, k]) for k, is_likely in enumerate(has_right_range)]
        )

    @cached_property
    def scaled(self) -> Array:
        """Each column from 0 to 1. Categories keep their codes."""
        xp = self.xp
        values = self.values
        low = self._extremes.low
        ranges = self._ranges
        is_scaled = (ranges > 0) & ~self.as_vector(self.is_categorical)
        divisor_of_others = 1.0
        if bool(xp.any(ranges == math.inf)):  # the range of halves cannot overflow
            values = values / 2
            low = low / 2
            ranges = difference(xp, self._extremes.high / 2, low)[0, :]
            divisor_of_others = 0.5
        divisor = xp.where(is_scaled, ranges, divisor_of_others)

        def scale(block: Array) -> Array:
            return xp.astype(difference(xp, block, low) / divisor, getattr(xp, self.setting.result_dtype))

        return map_rows(self.backend, scale, values)

    @cached_property
    def _has_missing(self) -> bool:
        return bool(self.xp.any(self.xp.isnan(self.scaled)))

    def search_options(self, columns: Sequence[int]) -> dict[str, Any]:
        """The options of `knn` for rows made of these columns of `scaled`."""
        kinds = ["nominal" if self.is_categorical[k] else "numeric" for k in columns]
        if "nominal" in kinds or self._has_missing:
            return {"metric": "gower", "kinds": kinds, "ranges": [1] * len(kinds)}
        return {"metric": "cityblock"}
