"""The arguments of one call between columns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gpuprox._inputs.ambiguity import check_index_order, row_labels_of
from gpuprox._inputs.arrays import is_dask, is_sparse
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.options import NAN_POLICIES, Resources, read_limits, refuse_others
from gpuprox._messages import one_of
from gpuprox._types import Array, drop_axes
from gpuprox.association._variables import Columns, MatrixFunction, Setting, compute_matrix, read_columns, to_backend


class ColumnCall:
    """Owns the checked arguments of one call, and gives its result the shape and labels that they ask for."""

    def __init__(
        self,
        X: Any,
        Y: Any,
        nan_policy: str,
        resources: Mapping[str, Any],
        reads: str = "numbers",
        allow_batches: bool = False,
    ) -> None:
        one_of("nan_policy", nan_policy, NAN_POLICIES)
        refuse_others(resources, tuple(Resources.__annotations__), "this function")
        self.x = read_columns(X, "X", reads)
        self.y = self.x if Y is None else read_columns(Y, "Y", reads)
        check_index_order(row_labels_of(X), row_labels_of(Y), "X", "Y")
        self.nan_policy = nan_policy
        self.limits = read_limits(resources, Limits())
        self.is_dask = is_dask(self.x.values) or is_dask(self.y.values)
        self._has_batches = max(self.x.values.ndim, self.y.values.ndim) > 2
        self._check_shapes(allow_batches and not self.is_dask)

    def _check_shapes(self, allow_batches: bool) -> None:
        x = tuple(self.x.values.shape)
        y = tuple(self.y.values.shape)
        if any(map(math.isnan, x + y)):
            raise ValueError("Dask arrays must have a known shape: call compute_chunk_sizes first")
        if not x[-1] * y[-1]:
            raise ValueError(f"X and Y must have columns, got shapes {x} and {y}")
        if x[-2] != y[-2]:
            raise ValueError(f"X and Y must have the same number of rows, got {x[-2]} and {y[-2]}")
        if self._has_batches and not allow_batches:
            raise ValueError(f"X and Y must be vectors or matrices, got shapes {x} and {y}")
        if any(1 != a != b != 1 for a, b in zip(x[-3::-1], y[-3::-1])):
            raise ValueError(f"the batch axes of X and Y must broadcast, got shapes {x} and {y}")

    def need_rows(self, least: int, what: str) -> None:
        if self.x.row_count < least:
            raise ValueError(f"too few rows: {what} needs at least {least}, got {self.x.row_count}")

    def against_one_vector(self) -> None:
        """For a statistic of each column alone: its result has one column, for a y that is never read."""
        values = self.x.values.tocsc() if is_sparse(self.x.values) else self.x.values
        self.x = self.x._replace(values=values)
        self.y = self.x(0, 1)._replace(is_vector=True)

    def to_backend(self) -> tuple[Setting, Columns, Columns]:
        return to_backend(self.x, self.y, self.nan_policy, self.limits)

    def compute(self, function: MatrixFunction, matrices: int = 1) -> Array:
        """The matrix, in the input's library. See `compute_matrix`."""
        if self.is_dask:
            from gpuprox.association._dask import by_column_blocks  # Dask is optional

            return by_column_blocks(function, self.x, self.y, self.nan_policy, self.limits)
        return compute_matrix(function, self.x, self.y, self.nan_policy, self.limits, matrices)

    def shaped(self, result: Array) -> Array:
        """Without the axes of vectors, and with the names of tables."""
        x, y = self.x, self.y
        result = drop_axes(result, x.is_vector, y.is_vector)
        table = x.table if x.table is not None else y.table
        if table is None or self.is_dask or self._has_batches:
            return result
        from gpuprox._inputs.result_tables import labelled

        return labelled(table, result, x.names, x.names if y.is_vector else y.names)
