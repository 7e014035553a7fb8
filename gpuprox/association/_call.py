"""The arguments of one call between columns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gpuprox._inputs.arrays import is_dask
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.options import NAN_POLICIES, Resources, read_limits, refuse_others
from gpuprox._messages import one_of
from gpuprox._types import Array, drop_axes
from gpuprox.association._variables import Statistic, computed, read_columns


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
