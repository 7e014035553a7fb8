"""A reference set, fitted and prepared once for many queries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from gpuprox._backends import dispatch as route
from gpuprox._backends.devices import data_device, on_data_device
from gpuprox._inputs.arrays import Source, count_of, is_dask, is_sparse, library, number_of, read_rows, snapshot
from gpuprox._inputs.options import Options, Resources, read_limits, read_request, refuse_others
from gpuprox._measures import CATALOGUE, find_measure
from gpuprox._pairwise.collectors import Search, marked_empty
from gpuprox._pairwise.comparison import Query
from gpuprox._pairwise.fitting import Plan, choose_types
from gpuprox._results import Neighbors, RadiusNeighbors
from gpuprox._types import Array, dtype_name, picked
from gpuprox.measure import Measure


class Reference:
    """The rows `Y` under one measure, to which other rows are compared.

    It takes the options of `cdist`, and keeps its own copy of `Y` unless that is memory-mapped. Each method takes
    `memory`, `threads` and `progress`, and with no `X` compares the reference with itself. What was fitted is
    in `fitted`, and also stands as attributes: `kinds` and `ranges`, `variance`, or `mean` and `covariance`.

    >>> reference = gp.Reference([[0, 0], [2, 1], [1, 3], [4, 2], [3, 5]], "mahalanobis")
    >>> reference.covariance
    array([[2.5, 1.5],
           [1.5, 3.7]])
    >>> reference.knn([1, 1], k=2).indices
    array([0, 1])
    """

    _source: Source

    @on_data_device
    def __init__(self, Y: Array, metric: str | Measure = "euclidean", **options: Unpack[Options]) -> None:
        self._read(Y, metric, {name: snapshot(value) for name, value in options.items()}, "Y")
        self._source = self._source._replace(array=snapshot(self._source.array))
        self._prepare()

    def _read(self, Y: Array, metric: str | Measure, options: Mapping[str, Any], name: str) -> None:
        self._metric, self._options, self._name = metric, options, name
        self._request = request = read_request(find_measure(metric), options)
        self._source = read_rows(Y, name, request.measure.reads, options.get("kinds"))
        self._plans: dict[Any, Plan] = {}
        self._kept = False

    def _prepare(self) -> None:
        self._kept = True
        if not is_dask(self._source.array):
            query = self._query(None, {})[0]
            with query.running(0):
                if not query.plan.is_streamed(query.y):
                    query.held()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._source, self._metric, self._options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        source, metric, options = state
        self._read(source.array, metric, options, "Y")
        self._source, self._kept = source, True

    def __repr__(self) -> str:
        return f"<Reference of shape {tuple(self._source.array.shape)} under {self.measure.name}>"

    @property
    def _device_array(self) -> Array | None:
        """For `data_device`. There are none yet while `__init__` is entered."""
        return self._source.array if "_source" in vars(self) else None

    @property
    def measure(self) -> Measure:
        return self._request.measure

    @property
    @on_data_device
    def fitted(self) -> dict[str, Any]:
        plan = self._query(None, {})[0].plan
        leave = plan.engine.download if plan.route.streams else plan.route.leave
        shown = {name: value for name, value in plan.fitted.items() if not name.startswith("_")}
        return {name: dict(value) if isinstance(value, dict) else leave(value) for name, value in shown.items()}

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "fitted" and name in (fitted := self.fitted):
            return fitted[name]
        raise AttributeError(f"this Reference has no attribute {name!r}")

    def _query(self, X: Array | None, resources: Mapping[str, Any], out: Array | None = None) -> tuple[Any, Source]:
        request, y = self._request, self._source
        if resources:
            refuse_others(resources, tuple(Resources.__annotations__), "a method of Reference")
        limits = read_limits(resources, request.limits) if resources else request.limits
        x = y if X is None else read_rows(X, "X", request.measure.reads, self._options.get("kinds"), y.schema)
        if x.schema and not y.schema and not x.schema.plain:
            raise TypeError("Y must be a table, because X has categories or dates to match by value")
        if is_dask(x.array) or is_dask(y.array):
            from gpuprox._pairwise.dask import DaskQuery

            return DaskQuery(request._replace(limits=limits), None if X is None else x.array, y, out), x
        arrays = {self._name: y.array} if X is None else {"Y": y.array, "X": x.array}
        way = route.choose(arrays if out is None else arrays | {"out": out}, self._options.values(), request.device)
        if out is not None:
            request = request._replace(real=_dtype_of_out(out, request.real, arrays))
        types = choose_types(request, way, tuple(arrays.values()))
        # A graph of gradients or a trace belongs to one call.
        plan = None if way.engine.gradients else self._plans.get((way.engine, types))
        if plan is None:
            plan = Plan.of(request, way, types, y, self._kept)
            self._plans |= {} if way.engine.gradients else {(way.engine, types): plan}
        entered = None if X is None else plan.reference if x.array is y.array else plan.enter(x.array)
        return Query(plan, entered, limits, self._name), x

    def _matrix(self, X: Array | None, similarity: bool, out: Array | None, resources: Mapping[str, Any]) -> Array:
        if similarity and self.measure.similarity is None:
            others = ", ".join(name for name, measure in CATALOGUE.items() if measure.similarity)
            raise ValueError(
                f"{self.measure.name} has no similarity: apply to_similarity to its distances, or use {others}"
            )
        query, x = self._query(X, resources, out)
        singles = x.single, self._source.single
        if out is not None:
            sizes = [size for size, single in zip((query.n, query.m), singles) if not single]
            query.matrix(similarity, query.entered_out(out, (*query.batch, *sizes)))
            return out
        return picked(query.leave(query.matrix(similarity)), *singles)

    @on_data_device
    def cdist(self, X: Array | None = None, *, out: Array | None = None, **resources: Unpack[Resources]) -> Array:
        """The dissimilarity of each row of `X` to each row of the reference. See `gpuprox.cdist`."""
        return self._matrix(X, False, out, resources)

    @on_data_device
    def similarity(self, X: Array | None = None, *, out: Array | None = None, **resources: Unpack[Resources]) -> Array:
        """The similarity of each row of `X` to each row of the reference. See `gpuprox.similarity`."""
        return self._matrix(X, True, out, resources)

    @on_data_device
    def blocks(self, X: Array | None = None, **resources: Unpack[Resources]) -> Iterator[tuple[slice, slice, Array]]:
        """The matrix of `cdist`, a block at a time. See `gpuprox.blocks`."""
        query = self._query(X, resources)[0]
        return self._each_on_device((rows, columns, query.leave(block)) for rows, columns, block in query.blocks())

    def _each_on_device(self, steps: Iterator[Any]) -> Iterator[Any]:
        """The device is not kept current while the caller's own code runs."""
        while True:
            with data_device(self):
                step = next(steps, None)
            if step is None:
                return
            yield step

    @on_data_device
    def knn(self, X: Array | None = None, *, k: int, **resources: Unpack[Resources]) -> Neighbors:
        """The `k` nearest rows of the reference. See `gpuprox.knn`."""
        if count_of(k, "k") > (size := self._source.array.shape[-2]):
            raise ValueError(f"k must be at most the reference's {size} rows, got {k}")
        query, x = self._query(X, resources)
        search = _search(query, math.inf, None)
        with query.scope():
            parts = [query.leave(part) for part in marked_empty(search.home, *search.nearest(int(k)))]
        return Neighbors(*(part[..., 0, :] if x.single else part for part in parts))._of(size, X is None)

    @on_data_device
    def radius_neighbors(
        self,
        X: Array | None = None,
        *,
        radius: float | None = None,
        min_similarity: float | None = None,
        max_neighbors: int | None = None,
        **resources: Unpack[Resources],
    ) -> RadiusNeighbors:
        """The rows of the reference that are within a threshold. See `gpuprox.radius_neighbors`."""
        if (radius is None) == (min_similarity is None):
            raise ValueError("give exactly one of radius and min_similarity")
        if radius is None and self.measure.similarity is None:
            raise ValueError(f"{self.measure.name} has no similarity to compare with min_similarity: give a radius")
        reach = math.inf if radius is None else number_of(radius, "radius")
        if reach < 0 and "nonnegative" in self.measure.axioms:
            raise ValueError(f"radius must be at least 0, got {radius}")
        least = None if min_similarity is None else number_of(min_similarity, "min_similarity")
        most = None if max_neighbors is None else count_of(max_neighbors, "max_neighbors")
        query = self._query(X, resources)[0]
        with query.scope():
            return RadiusNeighbors(*map(query.leave, _search(query, reach, least).within(most)))._of(query.m, X is None)


def _search(query: Any, radius: float, min_similarity: float | None) -> Any:
    return Search(query, radius, min_similarity) if isinstance(query, Query) else query.search(radius, min_similarity)


def _dtype_of_out(out: Array, real: str | None, inputs: Mapping[str, Array]) -> str:
    name = dtype_name(out)
    if name not in ([real] if real else ["float32", "float64"]) or is_sparse(out):
        raise TypeError(f"out must be a dense array of {real or 'float32 or float64'}, got {name}")
    if library(out) == "jax":
        raise TypeError("out cannot be a JAX array, since those never change")
    if isinstance(out, np.ndarray) and not (out.flags.writeable and out.dtype.isnative):
        raise ValueError("out must be writable, and in the machine's byte order")
    return name


def borrowed(
    X: Array, Y: Array | None, metric: str | Measure, options: Mapping[str, Any]
) -> tuple[Reference, Array | None]:
    """A reference for one call, which copies nothing, and the rows to compare with it."""
    reference = Reference.__new__(Reference)
    reference._read(X if Y is None else Y, metric, options, "X" if Y is None else "Y")
    if X is None:
        raise TypeError("X must be an array or a table, got None")
    return reference, None if Y is None else X
