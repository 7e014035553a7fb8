"""Dask arrays: each task is a `Comparison` of two blocks, with one fit for the whole reference."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._inputs.conversion import as_array
from gpuprox._inputs.door import Data
from gpuprox._inputs.limits import Share
from gpuprox._inputs.options import Request
from gpuprox._numerics.dask import (
    as_lazy_array,
    as_matrix,
    delayed_blocks,
    delayed_summary,
    in_a_tree,
    limits_per_task,
    task,
)
from gpuprox._pairwise.cache import FittedReference, ReferenceCache
from gpuprox._pairwise.comparison import Collector, Comparison, Part, batch_shape_of
from gpuprox._pairwise.dtypes import choose_dtypes
from gpuprox._pairwise.fitting import Fit
from gpuprox._pairwise.folds import Aggregation, FoldCollector
from gpuprox._pairwise.matrices import MatrixCollector
from gpuprox._pairwise.preparation import to_storage
from gpuprox._pairwise.searches import NearestCollector
from gpuprox._ranges import Block
from gpuprox._types import Array, result_dtype

_BYTES_PER_FOLD = 8  # in the result of a task


class _Setup:
    """What every task needs. It is no tuple, so that Dask leaves it whole."""

    def __init__(
        self, request: Request, reference: Data, is_self_join: bool, fitted_on: ReferenceCache | None, summary: Any
    ) -> None:
        self.fitted_on = fitted_on
        self.request = request
        self.reference = reference  # with no array
        self.is_self_join = is_self_join
        self.summary = summary

    def comparison(self, x: Array, y: Array, offsets: tuple[int, int] = (0, 0)) -> Comparison:
        request = self.request
        x, y = as_array(x, "X"), as_array(y, "Y")
        route = choose_route({"X": x, "Y": y}, device=request.device)
        dtypes = choose_dtypes(request, route, x, y)
        fit = self.fitted_on.get(route, dtypes).fit if self.fitted_on else None
        data = self.reference._replace(array=y)
        reference = FittedReference(request, route, dtypes, data, fit=fit, summary=self.summary)
        is_same_block = self.is_self_join and offsets[0] == offsets[1] and x.shape == y.shape
        x = reference.array if is_same_block else to_storage(request, route, dtypes, x)
        return Comparison(reference, x, request.limits, self.is_self_join, offsets)


# The tasks. Each has its own copy of the collector, which it may change.


@on_data_device
def _run(collector: Collector, offsets: tuple[int, int], setup: _Setup, x: Array, y: Array) -> Any:
    return setup.comparison(x, y, offsets).run(copy.copy(collector))


@on_data_device
def _collect(collector: Collector, offsets: tuple[int, int], setup: _Setup, x: Array, y: Array) -> Part:
    comparison = setup.comparison(x, y, offsets)
    with comparison.scope():
        return comparison.collect(copy.copy(collector))


@on_data_device
def _merge(collector: Collector, row_count: int, parts: list[Part]) -> Part:
    return collector.merge(choose_route({"X": parts[0][0]}).backend, parts, (0, row_count))


@on_data_device
def _finish(collector: Collector, x_block: Block, part: Part) -> Any:
    backend = choose_route({"X": part[0]}).backend
    return collector.finish(backend, collector.complete(backend, part, x_block), x_block[1] - x_block[0])


class DaskComparison:
    """Owns the graph of one call. `x` is None in a self-join."""

    def __init__(self, request: Request, x: Array | None, reference: Data, fitted_on: ReferenceCache | None) -> None:
        y = as_matrix(reference.array, "Y", 1)
        self.x = y if x is None else as_matrix(x, "X", 1)
        batch_shape_of(self.x, y)  # refuses different widths
        self.x_blocks = delayed_blocks(self.x, 0)
        self.y_blocks = delayed_blocks(y, 0)
        fitted_rows = [fitted_on.data.array] if fitted_on else []
        self.dtype = request.dtype or result_dtype((self.x, y, *fitted_rows))
        self._limits = limits = limits_per_task(request.limits, len(self.x_blocks) * len(self.y_blocks))
        w, fit_options = dask.compute(request.w, request.fit_options)  # these are small, and every task needs them
        request = request._replace(dtype=self.dtype, limits=limits, w=w, fit_options=fit_options)
        setup = partial(_Setup, request, reference._replace(array=None, table=None), x is None, fitted_on)

        summary = None
        if request.measure.summarize and not fitted_on:
            summary = delayed_summary(request.measure.summarize, self.y_blocks, request.device)
        elif isinstance(y._meta, np.ndarray):  # try it on no rows, so that bad options raise now
            empty = np.empty((0, y.shape[1]), y.dtype)
            setup(None).comparison(empty, empty).run(MatrixCollector())
        self.setup = task(setup)(summary)

    def compute_fit(self) -> Fit:
        setup, first_block = dask.compute(self.setup, self.y_blocks[0].value)
        return setup.comparison(first_block, first_block).fit

    def _tasks(self, function: Any, collector: Collector) -> list[list[Any]]:
        """A task for each block of x with each block of y."""
        return [
            [
                task(partial(function, collector, (x.start, y.start)))(self.setup, x.value, y.value)
                for y in self.y_blocks
            ]
            for x in self.x_blocks
        ]

    def run(self, collector: Collector) -> Any:
        """As `Comparison.run`. The result is lazy, unless its size depends on the values."""
        heights = [block.stop - block.start for block in self.x_blocks]
        if isinstance(collector, MatrixCollector):
            return self._matrix(collector, heights)
        results = []
        for x, parts in zip(self.x_blocks, self._tasks(_collect, collector)):
            merged = in_a_tree(partial(_merge, collector, x.stop - x.start), parts)
            results.append(task(partial(_finish, collector, (x.start, x.stop)))(merged))

        if isinstance(collector, NearestCollector):
            distances = self._stacked([result[0] for result in results], (collector.k,), self.dtype)
            return distances, self._stacked([result[1] for result in results], (collector.k,), "int64")
        return _joined_csr(dask.compute(*results))

    def fold(self, aggregation: Aggregation) -> Array:
        """Each task is given only the values and labels of its own block of y."""
        max_rows = self._limits.bytes_for(Share.SCRATCH) / (_BYTES_PER_FOLD * max(1, aggregation.fold_count))
        if max(self.x.chunks[0]) > max_rows:
            self.x_blocks = delayed_blocks(self.x.rechunk({0: max(1, int(max_rows))}), 0)

        def collector_of(start: int, stop: int) -> Any:
            return task(FoldCollector(aggregation.of_y_rows(slice(start, stop)), self.dtype), traverse=False)

        of_y_blocks = [collector_of(y.start, y.stop) for y in self.y_blocks]
        merging = FoldCollector(aggregation.of_y_rows(slice(0)), self.dtype)
        whole = task(FoldCollector(aggregation, self.dtype), traverse=False)
        results = []
        for x in self.x_blocks:
            parts = [
                task(_collect)(collector, (x.start, y.start), self.setup, x.value, y.value)
                for collector, y in zip(of_y_blocks, self.y_blocks)
            ]
            merged = in_a_tree(partial(_merge, merging, x.stop - x.start), parts)
            results.append(task(_finish)(whole, (x.start, x.stop), merged))
        return self._stacked(results, aggregation.result_shape, self.dtype)

    def _stacked(self, results: list[Any], row_shape: tuple[int, ...], dtype: str) -> Array:
        """From an array for each block of x."""
        shapes = [(x.stop - x.start, *row_shape) for x in self.x_blocks]
        return da.concatenate([as_lazy_array(value, shape, dtype, self.x) for value, shape in zip(results, shapes)])

    def _matrix(self, collector: Collector, heights: list[int]) -> Array:
        lengths = [block.stop - block.start for block in self.y_blocks]
        return da.block(
            [
                [as_lazy_array(value, (n, m), self.dtype, self.x) for value, m in zip(values, lengths)]
                for values, n in zip(self._tasks(_run, collector), heights)
            ]
        )


@on_data_device
def _joined_csr(blocks: tuple[Part, ...]) -> Part:
    xp = choose_route({"X": blocks[0][0]}).backend.xp
    values, indices, starts = zip(*blocks)
    counts = xp.concat([xp.diff(of_block) for of_block in starts])
    return xp.concat(values), xp.concat(indices), xp.cumulative_sum(counts, include_initial=True)
