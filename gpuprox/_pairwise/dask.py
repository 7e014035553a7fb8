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
from gpuprox._pairwise.folds import FoldCollector
from gpuprox._pairwise.matrices import MatrixCollector
from gpuprox._pairwise.preparation import to_storage
from gpuprox._pairwise.searches import NearestCollector
from gpuprox._types import Array, result_dtype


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
        is_same_block = self.is_self_join and offsets[0] == offsets[1]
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
def _finish(collector: Collector, row_count: int, part: Part) -> Any:
    return collector.finish(choose_route({"X": part[0]}).backend, part, row_count)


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
        limits = limits_per_task(request.limits, len(self.x_blocks) * len(self.y_blocks))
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
        for height, parts in zip(heights, self._tasks(_collect, collector)):
            merged = in_a_tree(partial(_merge, collector, height), parts)
            results.append(task(partial(_finish, collector, height))(merged))

        def stacked(values: list[Any], row_shape: tuple[int, ...], dtype: str) -> Array:
            blocks = zip(values, heights)
            return da.concatenate([as_lazy_array(value, (n, *row_shape), dtype, self.x) for value, n in blocks])

        if isinstance(collector, FoldCollector):
            return stacked(results, (), self.dtype)
        if isinstance(collector, NearestCollector):
            distances = stacked([result[0] for result in results], (collector.k,), self.dtype)
            return distances, stacked([result[1] for result in results], (collector.k,), "int64")
        return _joined_csr(dask.compute(*results))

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
