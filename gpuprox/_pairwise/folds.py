"""Collect a `Fold` over the rows of the reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._compiler.folds import Fold, Folded
from gpuprox._compiler.transform import Transform
from gpuprox._inputs.arrays import library
from gpuprox._inputs.limits import Share
from gpuprox._pairwise.comparison import BlockPair, Collector, Comparison, Part
from gpuprox._ranges import Block
from gpuprox._types import Array, widest_float

_MERGING_COPIES = 8  # of a block's results, in float64, while those for two blocks of y are merged
_SUMMARY_COPIES = 2  # and while they are summarized

# Maps the folds of some rows of x, of shape (..., labels, columns, rows), to their results, of shape (..., a, b, rows).
Summarize = Callable[[Backend, Array, slice], Array]


class Aggregation(NamedTuple):
    """What is done with the distances of a row of x. It folds a term for each label and column, and may summarize."""

    fold: Fold
    transform: Transform = Transform()
    values: Array | None = None  # (m, columns), on the host or in the data's library
    codes: np.ndarray | None = None  # of the label of each row of y
    label_count: int = 1
    summarize: Summarize | None = None
    result_shape: tuple[int, ...] = ()  # for each row of x

    @property
    def operands(self) -> tuple[Array, ...]:
        """Those that may be arrays."""
        return self.values, *self.transform.scalars.values()

    @property
    def fold_count(self) -> int:
        """For each row of x."""
        return self.label_count * (1 if self.values is None else self.values.shape[1])

    def of_y_rows(self, rows: slice) -> Aggregation:
        """The folds over some rows of y, which are not ready to be summarized."""
        values = None if self.values is None else self.values[rows, :]
        codes = None if self.codes is None else self.codes[rows]
        return self._replace(values=values, codes=codes, summarize=None)


class FoldCollector(Collector):
    """A part is one array, with the rows of x last. The result has the shape (..., n, *result_shape), in `dtype`."""

    def __init__(self, aggregation: Aggregation, dtype: str) -> None:
        self.aggregation = aggregation
        self.dtype = dtype
        self._latest: tuple[slice, Folded] | None = None  # for the block of y, which every block of x may meet

    def start(self, comparison: Comparison) -> None:
        shape = (*comparison.batch_shape, comparison.n, *self.aggregation.result_shape)
        advice = "use fewer labels in by or fewer columns in values, or pass fewer rows of X at a time"
        comparison.route.storage.ensure_room(math.prod(shape) * comparison.itemsize, shape, advice)
        scalars = self.aggregation.transform.scalars
        self._scalars = {name: comparison.fit.scalar(value, "a number in transform") for name, value in scalars.items()}

    def max_x_rows(self, comparison: Comparison) -> float:
        if not comparison.is_one_job:
            fold_bytes = _MERGING_COPIES * 8
        elif math.prod(self.aggregation.result_shape) < self.aggregation.fold_count:
            fold_bytes = _SUMMARY_COPIES * comparison.itemsize
        else:
            return math.inf
        row_bytes = fold_bytes * self.aggregation.fold_count * math.prod(comparison.batch_shape)
        return comparison.limits.bytes_for(Share.OUTPUT) / max(1, row_bytes)

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        if self._latest is None or self._latest[0] != blocks.y_rows:
            self._latest = blocks.y_rows, _folded(comparison, self.aggregation.of_y_rows(blocks.y_rows))
        job = blocks.job._replace(scalars={**blocks.job.scalars, **self._scalars})
        return (comparison.backend.run(job, self._latest[1]),)

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        """In the widest float, since there may be many blocks."""
        xp, fold = backend.xp, self.aggregation.fold
        first, *others = (xp.astype(folds, widest_float(xp, backend.device), copy=False) for (folds,) in parts)
        with np.errstate(all="ignore"):
            state = reduce(lambda state, folds: fold.update(xp, state, folds), others, fold.state_of(xp, first))
            return (fold.finish(xp, state),)

    def complete(self, backend: Backend, part: Part, x_block: Block) -> Part:
        if self.aggregation.summarize is None:
            return part
        with np.errstate(all="ignore"):
            return (self.aggregation.summarize(backend, part[0], slice(*x_block)),)

    def join(self, backend: Backend, parts: list[Part]) -> Part:
        return (backend.xp.concat([results for (results,) in parts], axis=-1),)

    def finish(self, backend: Backend, part: Part, row_count: int) -> Array:
        """The rows of x stay adjacent in memory. With many labels, transposing would take as long as measuring."""
        xp, result_shape = backend.xp, self.aggregation.result_shape
        (results,) = part
        batch_shape = results.shape[:-3]
        by_row = xp.reshape(results, (*batch_shape, math.prod(result_shape), row_count)).mT
        by_row = xp.astype(by_row, getattr(xp, self.dtype), copy=False)
        return xp.reshape(by_row, (*batch_shape, row_count, *result_shape))


def _folded(comparison: Comparison, aggregation: Aggregation) -> Folded:
    """The reduction for a block of y, with its arrays on the backend."""
    backend, route = comparison.backend, comparison.route
    folded = Folded(aggregation.fold, aggregation.transform.graph)
    if (codes := aggregation.codes) is not None:
        folded.sizes = tuple(np.bincount(codes, minlength=aggregation.label_count).tolist())
        order = np.argsort(codes.astype(np.min_scalar_type(aggregation.label_count)), stable=True)  # by radix if small
        folded.order = backend.xp.asarray(order, dtype=backend.index_dtype, device=backend.device)
    if (values := aggregation.values) is not None:
        is_on_host = library(values) == route.library == "numpy"
        values = route.upload(values) if is_on_host else route.operand(values, "values")
        if folded.order is not None:
            values = backend.xp.take(values, folded.order, axis=0)
        folded.values = backend.contiguous(values, comparison.fit.dtypes.compute)
    return folded
