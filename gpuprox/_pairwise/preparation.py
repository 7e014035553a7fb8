"""SciPy and CuPy sparse matrices as the rows of a plan."""

from __future__ import annotations

from typing import Any

from gpuprox._backends.base import Csr, Limits
from gpuprox._compiler.graph import walk
from gpuprox._inputs.arrays import as_csr
from gpuprox._inputs.options import OptionError
from gpuprox._numerics.exact import distant_origin
from gpuprox._pairwise.fitting import Plan
from gpuprox._pairwise.row_warnings import Notices
from gpuprox._types import Array
from gpuprox.measure import call


class SparsePlan(Plan):
    def enter(self, array: Array) -> Array:
        if "sparse" not in self.measure.accepts:
            raise OptionError(
                f"{self.measure.name} does not take sparse rows: make them dense, or choose another metric"
            )
        if self.request.bits:
            raise OptionError("bits describes packed dense rows: leave it out for sparse ones")
        matrix = as_csr(array)
        if self.measure.reads != "presence" and distant_origin(self.xp, matrix.data[:, None]) is not None:
            raise ValueError("sparse rows are read as floats, which cannot hold these integers: make them dense")
        return matrix

    def is_streamed(self, array: Array) -> bool:
        return False

    def _rows_with(self, array: Any, entries: Array) -> Array:
        """A mask of the rows that store a marked entry."""
        xp = self.xp
        before = xp.cumulative_sum(xp.astype(entries, self.engine.index), include_initial=True)[array.indptr]
        return before[1:] > before[:-1]

    def has_nan(self, array: Array, limits: Limits) -> Array:
        return self._rows_with(array, self.xp.isnan(array.data))

    def check(self, array: Array, argument: str, first: int, limits: Limits, notices: Notices) -> None:
        if self.request.nan_policy == "raise":
            self.refuse_nan(self.has_nan(array, limits), argument, first)
        if self.measure.check:
            call(self.measure.check, self.fitted, self.xp, array.data[None, :], argument)

    def converted(self, array: Array, limits: Limits) -> Array:
        xp, dense = self.xp, self.engine.dense
        if any(n.op in ("x_at", "y_at") for n in walk(self.formula.distance.outputs)):
            raise OptionError(f"{self.measure.name} picks attributes by position, so it does not take sparse rows")
        data = self.convert(array.data[None, :], limits)[0]
        if self.weights is not None:
            data = xp.where(self.weights[0, :][array.indices] > 0, data, xp.zeros_like(data))
        return Csr(data, dense(array.indices, "int64"), dense(array.indptr, "int64"), self.width)
