"""Dask arrays: the same plans and kernels on each block, with one fit for the whole reference."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import is_dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, NoReturn

import dask
import dask.array as da
import numpy as np

from gpuprox._backends import dispatch as route
from gpuprox._backends.base import Found, Limits
from gpuprox._backends.devices import data_device, on_data_device
from gpuprox._inputs.arrays import Source, as_array
from gpuprox._inputs.options import Request
from gpuprox._numerics.blocks import summarized
from gpuprox._pairwise.collectors import Best, Lists, Search, joined_lists, merged
from gpuprox._pairwise.comparison import Query, batch_of
from gpuprox._pairwise.fitting import Plan, choose_types
from gpuprox._types import Array, real_name

_FAN_IN = 4
task = partial(dask.delayed, pure=False)


def as_blocks(array: Array, argument: str, whole_axis: int) -> Any:
    array = da.asarray(array)
    if array.ndim != 2 or any(map(math.isnan, array.shape)):
        raise ValueError(
            f"with Dask, {argument} must be a matrix of known shape, got {array.shape}: see compute_chunk_sizes"
        )
    return array.rechunk({whole_axis: -1})


def pieces(array: Any, axis: int) -> list[tuple[int, int, Any]]:
    """The range and the delayed value of each block that is not empty."""
    stops = np.cumsum(array.chunks[axis]).tolist()
    ranges = list(zip([0, *stops], stops, array.to_delayed().ravel()))
    return [piece for piece in ranges if piece[0] < piece[1]] or ranges[:1]


def in_a_tree(combine: Callable[[Sequence[Any]], Any], parts: Sequence[Any]) -> Any:
    while len(parts) > 1:
        parts = [task(combine)(parts[k : k + _FAN_IN]) for k in range(0, len(parts), _FAN_IN)]
    return parts[0]


def _added(parts: Sequence[Any]) -> Any:
    """The sum of arrays, or of summaries that hold arrays."""
    arrays = vars(parts[0]).values() if is_dataclass(parts[0]) else parts
    with data_device(*arrays):
        return reduce(operator.add, parts)


def total(parts: Sequence[Any]) -> Any:
    return in_a_tree(_added, parts)


def lazy(value: Any, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
    return da.from_delayed(value, shape, dtype, meta=da.utils.meta_from_array(like, len(shape), dtype))


def per_task(limits: Limits, tasks: int) -> Limits:
    """Dask runs tasks side by side, so each takes its share of the cores."""
    return limits._replace(threads=limits.threads or max(1, (os.cpu_count() or 1) // tasks), progress=False)


def summary_of(summarize: Callable[..., Any], device: str | None, block: Array) -> Any:
    way = route.choose({"Y": (block := as_array(block, "Y"))}, (), device)
    with way.engine.scope():
        return summarized(way, summarize, block)


class _Setup:
    """What every task needs. It is no tuple, so that Dask leaves it whole."""

    def __init__(self, request: Request, schema: Any, own: bool, summary: Any) -> None:
        self.request, self.schema, self.own, self.summary = request, schema, own, summary

    def query(self, x: Array, y: Array, i: int, j: int) -> Query:
        x, y = as_array(x, "X"), as_array(y, "Y")
        way = route.choose({"X": x, "Y": y}, (), self.request.device)
        types = choose_types(self.request, way, (x, y))
        plan = Plan.of(self.request, way, types, Source(y, False, self.schema), summary=self.summary)
        query = Query(plan, None if self.own and i == j else plan.enter(x), self.request.limits)
        query.firsts = {"X": i, "Y": j}
        return query


@on_data_device
def _matrix(similarity: bool, setup: _Setup, *block: Any) -> Array:
    return setup.query(*block).matrix(similarity)


class DaskQuery:
    def __init__(self, request: Request, x: Array | None, y: Source, out: Array | None) -> None:
        if out is not None:
            raise TypeError("out does not apply to Dask arrays: store the lazy result")
        self.y = as_blocks(y.array, "Y", 1)
        self.x = self.y if x is None else as_blocks(x, "X", 1)
        self.batch, self.n, self.m = batch_of(self.x, self.y), self.x.shape[0], self.y.shape[0]
        self.real = request.real or real_name((self.x, self.y))
        self.xs = pieces(self.x, 0)
        self.ys = pieces(self.y, 0)
        request = request._replace(real=self.real, limits=per_task(request.limits, len(self.xs) * len(self.ys)))
        w, fit_options = dask.compute(request.w, request.fit_options)  # these are small, and every task needs them
        request = request._replace(w=w, fit_options=fit_options)
        summarize, summary = request.measure.summarize, None
        if summarize:
            summary = total([task(partial(summary_of, summarize, request.device))(block) for _, _, block in self.ys])
        else:  # so that bad options raise now
            empty = np.empty((0, self.y.shape[1]), self.y.dtype)
            if isinstance(self.y._meta, np.ndarray):
                _Setup(request, y.schema, True, None).query(empty, empty, 0, 0).matrix()
        self.setup = task(partial(_Setup, request, y.schema, x is None))(summary)

    @property
    def plan(self) -> Plan:
        setup, first = dask.compute(self.setup, self.ys[0][2])
        return setup.query(first, first, 0, 0).plan

    scope = nullcontext

    def leave(self, array: Array) -> Array:
        return array

    def tasks(self, function: Callable[..., Any]) -> Iterator[tuple[int, list[Any]]]:
        """For each block of x, its number of rows and a task for each block of y."""
        for i, stop, x in self.xs:
            yield stop - i, [task(function)(self.setup, x, y, i, j) for j, _, y in self.ys]

    def matrix(self, similarity: bool = False) -> Array:
        widths, bands = [stop - j for j, stop, _ in self.ys], self.tasks(partial(_matrix, similarity))
        return da.block([[lazy(part, (n, m), self.real, self.x) for part, m in zip(band, widths)] for n, band in bands])

    def search(self, radius: float, min_similarity: float | None) -> DaskSearch:
        return DaskSearch(self, radius, min_similarity)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            "between rows, Dask arrays work in cdist, similarity, knn and radius_neighbors: compute them first"
        )

    condensed = paired = from_origin = blocks = _refuse


def _engine_of(array: Array) -> Any:
    return route.choose({"X": array}).engine


@on_data_device
def _searched(
    method: str, thresholds: tuple[Any, ...], size: int | None, setup: _Setup, *block: Any
) -> tuple[Array, ...]:
    query, (i, j) = setup.query(*block), block[2:]
    search = Search(query, *thresholds, offset=i - j if setup.own else None)  # type: ignore[misc]
    distances, indices, *starts = search.within(size) if method == "within" else search.nearest(min(size or 0, query.m))
    return distances, indices + j, *starts


@on_data_device
def _nearest_of(k: int, parts: Sequence[Best]) -> Best:
    return merged(_engine_of(parts[0][0]).xp, parts, k)


@on_data_device
def _lists_of(most: int | None, parts: Sequence[Lists]) -> Lists:
    engine, count = _engine_of(parts[0][0]), parts[0][2].shape[0] - 1

    def rows_of(starts: Array) -> Array:
        return engine.xp.searchsorted(starts, engine.arange(int(starts[-1])), side="right") - 1

    found = Found(
        *map(engine.xp.concat, zip(*((rows_of(starts), indices, values) for values, indices, starts in parts)))
    )
    values, indices, starts = engine.ordered(found, count, Limits(threads=1))
    if most is None:
        return values, indices, starts
    kept = engine.arange(len(values)) - starts[rows_of(starts)] < most
    counts = (starts[1:] - starts[:-1]).clip(0, most)
    return values[kept], indices[kept], engine.xp.cumulative_sum(counts, include_initial=True)


class DaskSearch(NamedTuple):
    query: DaskQuery
    radius: float
    min_similarity: float | None

    @property
    def home(self) -> Any:
        return da

    def nearest(self, k: int) -> Best:
        query = self.query
        bands = [
            (n, in_a_tree(partial(_nearest_of, k), band))
            for n, band in query.tasks(partial(_searched, "nearest", self[1:], k))
        ]
        distances, indices = (
            da.concatenate([lazy(best[part], (n, k), dtype, query.x) for n, best in bands])
            for part, dtype in enumerate((query.real, "int64"))
        )
        return distances, indices

    def within(self, most: int | None) -> Lists:
        """Computed at once, since the size of the result is not known."""
        bands = self.query.tasks(partial(_searched, "within", self[1:], most))
        parts = dask.compute(*(in_a_tree(partial(_lists_of, most), band) for _, band in bands))
        return joined_lists(_engine_of(parts[0][0]).xp, parts)
