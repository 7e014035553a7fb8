"""From the arguments of a public function to its result: read x, choose the route, and run a collector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuprox._backends.devices import data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._inputs.arrays import is_array, is_dask, is_sparse, library
from gpuprox._inputs.door import Data, read_data
from gpuprox._inputs.options import Request, Resources, read_limits, refuse_others
from gpuprox._messages import DtypeError
from gpuprox._pairwise import matrices
from gpuprox._pairwise.cache import ReferenceCache
from gpuprox._pairwise.comparison import Collector, Comparison
from gpuprox._pairwise.contributions import paired_contributions
from gpuprox._pairwise.dtypes import choose_dtypes
from gpuprox._pairwise.fitting import Fit
from gpuprox._pairwise.folds import Aggregation, FoldCollector
from gpuprox._pairwise.preparation import to_storage
from gpuprox._pairwise.spanning_tree import spanning_edges
from gpuprox._types import Array, drop_axes, dtype_name

_NOT_A_MATRIX = "X must be a matrix of rows, got a vector: for one attribute, pass X[:, None]"


def _dtype_of_out(out: Array, requested: str | None) -> str:
    name = dtype_name(out)
    if name not in ([requested] if requested else ["float32", "float64"]) or is_sparse(out):
        raise DtypeError(f"out must be a dense array of {requested or 'float32 or float64'}, got {name}")
    if library(out) == "jax":
        raise TypeError("out cannot be a JAX array, since those never change")
    if isinstance(out, np.ndarray) and not (out.flags.writeable and out.dtype.isnative):
        raise ValueError("out must be writable, and in the machine's byte order")
    return name


def _check_column_order(data: Data, like: Data, measure_name: str) -> None:
    """Beside a table whose columns the measure reorders, unnamed ones could be in either order."""
    for named, unnamed in ((data, like), (like, data)):
        found = named.found_columns
        if found and list(found) != sorted(found) and not unnamed.found_columns:
            raise ValueError(
                f"{named.argument} has its columns in another order than {measure_name} takes, and those of "
                f"{unnamed.argument} have no such names: name them too, or put both in the measure's order"
            )


def read_rows(value: Any, argument: str, request: Request, like: Data | None = None) -> Data:
    """Rows as a measure reads them. With `like`, their columns and categories are matched to that reference's."""
    measure = request.measure
    data = read_data(
        value,
        argument,
        reads=measure.reads,
        kinds=request.fit_options.get("kinds"),
        like=like.schema if like else None,
        column_names=measure.column_names,
        alternative=", or use metric='gower' or 'hamming', which take mixed columns",
    )
    if like and not like.schema and data.schema and not data.schema.holds_own_numbers:
        raise TypeError(
            f"{argument} has text, categories or dates, but the reference has only numbers: "
            "give both as tables with the same columns"
        )
    if measure.needs_booleans and dtype_name(data.array) != "bool":
        raise TypeError(
            f"the metric was traced on the reference's booleans, but {argument} holds {dtype_name(data.array)}: "
            "convert both to booleans, or both to numbers"
        )
    if like and measure.column_names:
        _check_column_order(data, like, measure.name)
    return data


class Call:
    """Owns the arguments of one call against a reference. `X` is None in a self-join.

    Its results are in the caller's library, and lack the axis of a row that was given as a vector.
    """

    def __init__(
        self, cache: ReferenceCache, X: Array | None, resources: Mapping[str, Any], out: Array | None = None
    ) -> None:
        request = cache.request
        self.cache = cache
        self.out = out
        self.is_self_join = X is None
        self.limits = request.limits
        if resources:
            refuse_others(resources, tuple(Resources.__annotations__), "a method of Reference")
            self.limits = read_limits(resources, request.limits)
        self.x = self.y = cache.data
        if X is not None:
            self.x = read_rows(X, "X", request, like=self.y)
        self.is_dask = is_dask(self.x.array) or is_dask(self.y.array)
        if out is not None and not is_array(out):
            raise DtypeError(f"out must be an array, got {type(out).__name__}")
        if self.is_dask and out is not None:
            raise TypeError("out does not apply to Dask arrays: store the lazy result")

    def _comparison(self, *operands: Any, unpacks: bool = False) -> Comparison:
        """`operands` are further arguments, which may need gradients. `unpacks` gives each bit its own column."""
        if self.is_dask:
            raise TypeError(
                "between rows, Dask arrays work in cdist, similarity, knn, radius_neighbors, aggregate and silhouette: "
                "compute them first"
            )
        request = self.cache.request
        arrays = {self.y.argument: self.y.array, self.x.argument: self.x.array}
        if self.cache.fitted_on:
            arrays["the fitted reference"] = self.cache.fitted_on.data.array
        with_out = arrays if self.out is None else arrays | {"out": self.out}
        route = choose_route(with_out, (*request.operands, *operands), request.device)
        if self.out is not None:
            request = request._replace(dtype=_dtype_of_out(self.out, request.dtype))
        fitted_rows = [self.cache.fitted_on.data.array] if self.cache.fitted_on else []
        dtypes = choose_dtypes(request, route, self.x.array, self.y.array, *fitted_rows)
        if unpacks and dtypes.packed:
            dtypes = dtypes._replace(storage=dtypes.compute, packed=False)
        reference = self.cache.get(route, dtypes)
        x = reference.array if self.x.array is self.y.array else to_storage(request, route, dtypes, self.x.array)
        return Comparison(reference, x, self.limits, self.is_self_join)

    def _dask_comparison(self) -> Any:
        from gpuprox._pairwise.dask import DaskComparison

        request = self.cache.request._replace(limits=self.limits)
        return DaskComparison(request, None if self.is_self_join else self.x.array, self.y, self.cache.fitted_on)

    def fit(self) -> Fit:
        return self._dask_comparison().compute_fit() if self.is_dask else self._comparison().fit

    def prepare_reference(self) -> None:
        """So that a kept reference raises and warns when it is made, and its first query is quick."""
        if not self.is_dask:
            comparison = self._comparison()
            if not comparison.y_is_read_in_blocks:
                with comparison.scope():
                    comparison.reference_rows()
                comparison.emit_warnings()

    def search(self, collector: Collector) -> list[Array]:
        if self.is_dask:
            return list(self._dask_comparison().run(collector))
        comparison = self._comparison()
        return [comparison.route.from_backend(array) for array in comparison.run(collector)]

    def spanning_tree(self, min_samples: int) -> list[Array]:
        if self.y.is_vector:
            raise ValueError(_NOT_A_MATRIX)
        comparison = self._comparison()
        return [comparison.route.from_backend(array) for array in spanning_edges(comparison, min_samples)]

    def fold(self, aggregation: Aggregation) -> Array:
        is_dropped = self.x.is_vector, *(False for _ in aggregation.result_shape)
        if self.is_dask:
            return drop_axes(self._dask_comparison().fold(aggregation), *is_dropped)
        comparison = self._comparison(*aggregation.operands)
        collector = FoldCollector(aggregation, comparison.fit.dtypes.result)
        return self._result(comparison, comparison.run(collector), *is_dropped)

    def _checked_out(self, comparison: Comparison, *sizes: int) -> Array | None:
        if self.out is None:
            return None
        return matrices.checked_out(comparison, self.out, (*comparison.batch_shape, *sizes))

    def _result(self, comparison: Comparison, values: Array, *is_dropped: bool) -> Array:
        matrices.warn_of_undefined_pairs(comparison, values)
        return drop_axes(comparison.route.from_backend(values), *is_dropped) if self.out is None else self.out

    def matrix(self, is_similarity: bool = False) -> Array:
        are_vectors = self.x.is_vector, self.y.is_vector
        if self.is_dask:
            return drop_axes(self._dask_comparison().run(matrices.MatrixCollector(is_similarity)), *are_vectors)
        comparison = self._comparison()
        collector = matrices.MatrixCollector(is_similarity, is_whole=True)
        if self.out is not None:
            sizes = [size for size, is_vector in zip((comparison.n, comparison.m), are_vectors) if not is_vector]
            collector.out = self._checked_out(comparison, *sizes)
        return self._result(comparison, comparison.run(collector), *are_vectors)

    def condensed(self) -> Array:
        comparison = self._comparison()
        if self.x.is_vector:
            raise ValueError(_NOT_A_MATRIX)
        out = self._checked_out(comparison, comparison.n * (comparison.n - 1) // 2)
        return self._result(comparison, comparison.run(matrices.CondensedCollector(out)))

    def paired(self) -> Array:
        self.x.check_pairs_with(self.y)
        comparison = self._comparison()
        is_one_pair = self.x.is_vector and self.y.is_vector
        sizes = [] if is_one_pair else [matrices.paired_count(comparison)]
        return self._result(comparison, matrices.paired(comparison, self._checked_out(comparison, *sizes)), is_one_pair)

    def contributions(self) -> Array:
        self.x.check_pairs_with(self.y)
        comparison = self._comparison(unpacks=True)
        return self._result(comparison, paired_contributions(comparison), self.x.is_vector and self.y.is_vector, False)

    def blocks(self) -> Iterator[tuple[slice, slice, Array]]:
        return self._each_block(self._comparison())  # made here, so that bad input raises before the first block

    def _each_block(self, comparison: Comparison) -> Iterator[tuple[slice, slice, Array]]:
        blocks = matrices.matrix_blocks(comparison)
        while True:
            with data_device(self.y.array), comparison.scope():  # not held while the caller's own code runs
                block = next(blocks, None)
                if block is None:
                    return
                x_rows, y_rows, values = block
                values = comparison.route.from_backend(values)
            yield x_rows, y_rows, values
