"""The backend for a framework's arrays when they are traced, or need gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gpuprox._backends.fused.operation import Kind, Operation
from gpuprox._backends.job import Job, Rows
from gpuprox._backends.portable.backend import Portable
from gpuprox._compiler.folds import Folded
from gpuprox._compiler.reductions import Condensed, Matrix, Nearest, Paired, Reduction
from gpuprox._inputs.arrays import detached
from gpuprox._types import Array, Namespace

Apply = Callable[[Operation, Sequence[Array]], Sequence[Array]]


class Fused(Portable):
    """Array code is the framework's own, and each job is one differentiable operation, which `apply` runs."""

    skips_nan_pairs = True

    def __init__(self, xp: Namespace, device: Any, apply: Apply, *, on_host: bool, can_read_values: bool) -> None:
        super().__init__(
            xp,
            device,
            on_host=on_host,
            can_read_values=can_read_values,
            needs_gradients=True,
            in_one_block=not can_read_values,
        )
        self._apply = apply

    def run(self, job: Job, reduction: Reduction[Any]) -> Any:
        match reduction:
            case Matrix(out):
                return self._all_pairs(job, "matrix", out)
            case Condensed(out):
                return self._all_pairs(job, "condensed", out)
            case Paired() if job.x_index is None:
                return self._differentiable(job, "paired")
            case Nearest(best):
                return best.add_lists(*self._nearest(job, min(best.k, job.y.count)))
            case Folded():
                return self._fold(job, reduction)
        return super().run(job, reduction)

    def map_rows(self, job: Job) -> Rows:
        job = job._replace(y=job.x)
        if job.program.outputs[0].per_column:
            return Rows(self._differentiable(job, "rows"))
        (stats,) = self._constant(job, "stats")  # they only mark rows that have missing values
        return Rows(job.x.values, stats)

    def _differentiable(self, job: Job, kind: Kind) -> Array:
        return self._apply(*Operation.of(self.xp, job, kind))[0]

    def _constant(self, job: Job, kind: Kind, k: int = 0) -> Sequence[Array]:
        operation, arrays = Operation.of(self.xp, job, kind, k)
        return self._apply(operation, [detached(array) for array in arrays])

    def _all_pairs(self, job: Job, kind: Kind, out: Array | None) -> Array:
        values = self._differentiable(job, kind)
        job.limits.report(math.prod(values.shape))
        if out is None:
            return values
        out[...] = values
        return out

    def _fold(self, job: Job, folded: Folded) -> Array:
        (folds,) = self._apply(*Operation.of(self.xp, job, "fold", folded=folded))
        job.limits.report(math.prod(job.batch_shape) * job.x.count * job.y.count)
        return folds

    def _nearest(self, job: Job, k: int) -> tuple[Array, Array]:
        """Search with no gradients, and then measure the winners again as pairs."""
        xp = self.xp
        found, indices = self._constant(job, "nearest", k)
        is_empty = xp.isnan(found)
        indices = xp.where(is_empty, 0, indices)
        queries = xp.broadcast_to(self.arange(job.x.count)[:, None], indices.shape)
        winners = job._replace(x=self._listed(job.x, queries), y=self._listed(job.y, indices), is_symmetric=False)
        distances = xp.reshape(self._differentiable(winners._replace(diagonal=None), "paired"), found.shape)
        job.limits.report(math.prod(found.shape[:-1]) * job.y.count)
        return xp.where(is_empty, math.nan, distances), indices

    def _listed(self, rows: Rows, indices: Array) -> Rows:
        """The rows that lists of shape (..., n, k) name, each from its own batch, as n·k rows."""
        xp = self.xp
        *batch_shape, n, k = indices.shape

        def taken(array: Array) -> Array:
            *own_batch_shape, count, width = array.shape
            batch_count = math.prod(own_batch_shape)
            places = indices + count * xp.reshape(self.arange(batch_count), (*own_batch_shape, 1, 1))
            flat = xp.take(xp.reshape(array, (batch_count * count, width)), xp.reshape(places, (-1,)), axis=0)
            return xp.reshape(flat, (*batch_shape, n * k, width))

        return Rows(*(None if array is None else taken(array) for array in rows))
