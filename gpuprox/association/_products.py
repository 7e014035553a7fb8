"""Covariance and Pearson's correlation: by our kernels for short columns, and by matrix products for long ones."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._backends.operands import Positions
from gpuprox._backends.routes import Route
from gpuprox._compiler.compose import Dtypes
from gpuprox._compiler.reductions import Paired
from gpuprox._inputs.arrays import is_sparse, library
from gpuprox._inputs.door import Data
from gpuprox._inputs.limits import Limits, Share
from gpuprox._inputs.options import read_request
from gpuprox._measures import inner
from gpuprox._numerics.blocks import map_fitting_rows, row_blocks, summarize_rows
from gpuprox._numerics.exact import difference, distant_origin
from gpuprox._numerics.moments import column_moments
from gpuprox._numerics.standardization import Standardization, nonzero_scale, standard_scores
from gpuprox._pairwise.cache import FittedReference
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.matrices import MatrixCollector
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array, Namespace, bool_as_uint8, widest_float
from gpuprox.association._shared_rows import t_test
from gpuprox.association._statistic import AnalyticTest, Plan, Statistic, memory_for_one_tile
from gpuprox.association._undefined import Requirements
from gpuprox.association._variables import Columns, Setting, distinct, has_rows_to_omit, loaded_blocks
from gpuprox.measure import Measure

_MIN_PRODUCT_ROWS = 1024  # at a time, to pay for adding up the products
_KERNEL_BYTES_PER_VALUE = 24  # transposed, converted and prepared
_PRODUCT_BYTES_PER_VALUE = 16  # dense and standardized
_PRODUCT_BYTES_PER_PAIR = 24
_UNSHARED_OUTPUT = Share.OUTPUT / (Share.OUTPUT + Share.INPUT)  # scales a tile that may take the input's share too
_OMIT_BYTES_PER_VALUE = 48  # also squared, and marked as present
_OMIT_BYTES_PER_PAIR = 112  # six sums, and what is derived from them
# By the dtype of the products: the ratio of a sum of squares to its scatter, beyond which too many digits are lost,
_MAX_CANCELLATION = {"float32": 1.25, "float64": 16}
# and the scatter below which its terms, or a product of two scatters, could underflow.
_MIN_SCATTER = {"float32": 1e-15, "float64": 1e-100}


def _centred(xp: Namespace, a: Array, over: Any) -> Array:
    a = a - over.max(a)
    return (a - over.sum(a) / over.width) * (1 / xp.sqrt(over.width - 1))  # so that the sum cannot overflow


_COVARIANCE = Measure(
    "covariance",
    prepare=_centred,
    term=lambda xp, a, b: a * b,
    similarity=lambda xp, total: total,
    grows=False,
    invariances=frozenset({"shift"}),
)
_CORRELATION = replace(inner.correlation, undefined="")


# By the kernels, with variables as rows.


def _comparison(setting: Setting, is_correlation: bool, omit: bool, x: Array, y: Array) -> Comparison:
    measure = _CORRELATION if is_correlation else _COVARIANCE
    request = read_request(measure, {"nan_policy": "omit"} if omit else {})
    route = Route(setting.backend, setting.route.library)
    dtype = setting.result_dtype
    reference = FittedReference(request, route, Dtypes(dtype, dtype, dtype), Data(y, "Y"))
    return Comparison(reference, x, setting.limits._replace(progress=False))


def _kernel_plan(setting: Setting, is_correlation: bool, omit: bool, values_per_column: int) -> Plan:
    def prepare(columns: Columns) -> Array:
        values = columns.loaded(setting.xp).values
        if (origin := distant_origin(setting.xp, values)) is not None:
            values = difference(setting.xp, values, origin)
        return setting.backend.transposed(values)

    def measure(x: Array, y: Array) -> Array:
        return _comparison(setting, is_correlation, omit, x, y).run(MatrixCollector(is_similarity=True))

    return Plan(prepare, measure, _KERNEL_BYTES_PER_VALUE * values_per_column, pair_bytes=0)


# By matrix products.


class Summarized(NamedTuple):
    """A block of columns. Sparse values are in CSR form, and made dense a block of rows at a time."""

    values: Array
    standardization: Standardization


def _summarized(setting: Setting, omit: bool, columns: Columns) -> Summarized:
    values = columns.values
    if columns.shuffle:
        shuffled = (block.values for block in loaded_blocks(setting, columns, bytes_per_value=0))
        values = setting.backend.concat_blocks(shuffled, columns.count, -1)
    elif is_sparse(values):
        values = values.tocsr()
    if setting.backend.tuning.fuses_elementwise and not is_sparse(values):
        summarize = Standardization.rough if omit else Standardization.of
        return Summarized(values, summarize(setting.backend, values))
    return Summarized(values, Standardization.of_moments(summarize_rows(setting.route, column_moments, values)))


def _dense_rows(xp: Namespace, values: Array, block: Block) -> Array:
    rows = slice(*block)
    return bool_as_uint8(xp, values[rows].toarray()) if is_sparse(values) else values[..., rows, :]


def _row_blocks(room: float, x: Array, y: Array, bytes_per_value: int) -> list[Block]:
    values_per_row = sum(math.prod(side.shape) // side.shape[-2] for side in ([x] if y is x else [x, y]))
    return blocks_of(x.shape[-2], room / (bytes_per_value * max(1, values_per_row)))


def _total(backend: Backend, terms: Iterable[Array]) -> Array:
    """Added in the widest float, and in place where the library can."""
    xp = backend.xp
    terms = iter(terms)
    total = next(terms)
    for term in terms:
        total = xp.astype(total, widest_float(xp, backend.device), copy=False)
        total += term
    return total


def _product_dtype(backend: Backend, result_dtype: str) -> str:
    """float32 where that is accurate enough, since most GPUs multiply float64 at 1/32 of its speed or less."""
    if result_dtype == "float32" and backend.tuning.has_float32_column_products:
        return "float32"
    return "float32" if widest_float(backend.xp, backend.device) == backend.xp.float32 else "float64"


def _scores(xp: Namespace, values: Array, *standardization: Array, dtype: str) -> Array:
    return xp.astype(standard_scores(xp, values, *standardization), getattr(xp, dtype), copy=False)


def standardized_product(backend: Backend, x: Summarized, y: Summarized, result_dtype: str, room: float) -> Array:
    """The sums of the products of standard scores over these rows, in about `room` bytes."""
    xp = backend.xp
    dtype = _product_dtype(backend, result_dtype)
    blocks = _row_blocks(room, x.values, y.values, _PRODUCT_BYTES_PER_VALUE)

    def standardized(side: Summarized, block: Block) -> Array:
        def scores(rows: Array) -> Array:
            return backend.elementwise(_scores, rows, *side.standardization, dtype=dtype)

        return map_fitting_rows(backend, scores, _dense_rows(xp, side.values, block))

    def product(block: Block) -> Array:
        left = standardized(x, block)
        return backend.column_products(left, left if y is x else standardized(y, block))

    if max(x.values.shape[-1], y.values.shape[-1]) > backend.tuning.max_cached_product_columns:
        return _total(backend, map(product, blocks))
    cached_blocks = max(blocks, row_blocks(backend, x.values), row_blocks(backend, y.values), key=len)
    return _total(backend, backend.map(product, cached_blocks, Limits()))


def _finished(
    xp: Namespace,
    products: Array,
    mirror_image: Array,
    share: float,
    x_deviation: Array,
    y_deviation: Array,
    i: Array,
    j: Array,
    *,
    is_correlation: bool,
    is_diagonal: bool,
    symmetrizes: bool,
    dtype: str,
) -> Array:
    result = (products + mirror_image) * (share * 0.5) if symmetrizes else products * share
    if is_correlation:
        result = xp.clip(result, min=-1, max=1)
        if is_diagonal:
            result = xp.where((i == j) & ~xp.isnan(result), 1.0, result)
        result = xp.where((x_deviation == 0) | (y_deviation == 0), math.nan, result)
    else:
        result = result * (nonzero_scale(xp, x_deviation) * nonzero_scale(xp, y_deviation))
    return xp.astype(result, getattr(xp, dtype), copy=False)


def from_products(
    backend: Backend, products: Array, n: int, x: Standardization, y: Standardization, is_correlation: bool, dtype: str
) -> Array:
    """Correlations or covariances, from the sum of `standardized_product` over all n rows."""
    symmetrizes = y is x and library(products) != "numpy"  # NumPy's product with a transpose is symmetric already
    return backend.elementwise(
        _finished,
        products,
        products.mT if symmetrizes else products,
        1 / (n - 1),
        x.deviation.mT,
        y.deviation,
        Positions(products.shape[-2], axis=-2),
        Positions(products.shape[-1], axis=-1),
        is_correlation=is_correlation,
        is_diagonal=y is x,
        symmetrizes=symmetrizes,
        dtype=dtype,
    )


def _by_products(setting: Setting, is_correlation: bool, x: Summarized, y: Summarized) -> Array:
    backend, dtype = setting.backend, setting.result_dtype
    products = standardized_product(backend, x, y, dtype, setting.bytes_for(Share.SCRATCH))
    setting.limits.report(math.prod(products.shape))
    n = x.values.shape[-2]
    return from_products(backend, products, n, x.standardization, y.standardization, is_correlation, dtype)


# By matrix products, on the rows that each pair shares.


def _present_scores(xp: Namespace, values: Array, *standardization: Array, dtype: str) -> tuple[Array, Array, Array]:
    """The scores, their squares and ones, each with 0 for a missing value."""
    is_present = ~xp.isnan(values)
    scores = xp.where(is_present, _scores(xp, values, *standardization, dtype=dtype), 0.0)
    return scores, scores * scores, xp.astype(is_present, scores.dtype)


def _shared_sums(backend: Backend, x: Summarized, y: Summarized, dtype: str, block: Block) -> Array:
    """Over each pair's shared rows in a block, the stacked sums of 1, a·b, a, a², b and b²."""
    xp = backend.xp
    product = backend.column_products

    def standardized(side: Summarized) -> tuple[Array, Array, Array]:
        rows = _dense_rows(xp, side.values, block)
        return backend.elementwise(_present_scores, rows, *side.standardization, dtype=dtype)

    a, a_squared, has_a = standardized(x)
    b, b_squared, has_b = (a, a_squared, has_a) if y is x else standardized(y)
    a_sums = [product(a, has_b), product(a_squared, has_b)]
    b_sums = [sums.T for sums in a_sums] if y is x else [product(has_a, b), product(has_a, b_squared)]
    sums = xp.stack([product(has_a, has_b), product(a, b), *a_sums, *b_sums])
    return xp.astype(sums, widest_float(xp, backend.device), copy=False)


def _listed_pairs(setting: Setting, is_correlation: bool, x: Array, y: Array, i: Array, j: Array) -> Array:
    """Column i[p] of x with column j[p] of y, for each p, by the kernels."""
    xp, backend = setting.xp, setting.backend

    def as_rows(values: Array, index: Array) -> tuple[Array, Array]:
        """The columns that an index lists, and the index into those."""
        unique = xp.unique_inverse(index)
        if is_sparse(values):
            chosen = bool_as_uint8(xp, values[:, unique.values].toarray())
        else:
            chosen = xp.take(values, unique.values, axis=1)
        return backend.transposed(chosen), backend.contiguous(unique.inverse_indices, "int64")

    def measure(block: Block) -> Array:
        x_rows, x_index = as_rows(x, i[slice(*block)])
        y_rows, y_index = as_rows(y, j[slice(*block)])
        comparison = _comparison(setting, is_correlation, True, x_rows, y_rows)
        fit = comparison.fit
        prepared = comparison.prepare(x_rows, "X", 0)
        job = fit.job(fit.programs.similarity, prepared, comparison.reference_rows(), setting.limits.unreported)
        return backend.run(job._replace(x_index=x_index, y_index=y_index), Paired())

    max_columns = setting.bytes_for(Share.SCRATCH) / (_KERNEL_BYTES_PER_VALUE * x.shape[0])
    max_pairs = math.inf if x.shape[1] + y.shape[1] <= max_columns else max_columns / 2
    return xp.concat([measure(block) for block in blocks_of(i.shape[0], max_pairs)])


def _on_shared_rows(setting: Setting, is_correlation: bool, x: Summarized, y: Summarized) -> Array:
    """Pairs whose sums cancel are measured again exactly."""
    xp, backend = setting.xp, setting.backend
    blocks = _row_blocks(backend.block_bytes(setting.limits), x.values, y.values, _OMIT_BYTES_PER_VALUE)
    dtype = _product_dtype(backend, setting.result_dtype)
    sums = _total(backend, (_shared_sums(backend, x, y, dtype, block) for block in blocks))
    n, products, a_sums, a_squares, b_sums, b_squares = xp.unstack(sums)
    scatter = products - a_sums * b_sums / n
    a_scatter = a_squares - a_sums**2 / n
    b_scatter = b_squares - b_sums**2 / n
    if is_correlation:
        result = xp.clip(scatter / xp.sqrt(a_scatter * b_scatter), min=-1, max=1)
        if y is x:
            result = backend.fill_diagonal(result, 0, 1.0)
    else:
        x_scales = nonzero_scale(xp, x.standardization.deviation)
        y_scales = nonzero_scale(xp, y.standardization.deviation)
        result = scatter / (n - 1) * (x_scales.T * y_scales)
    setting.limits.report(math.prod(result.shape))
    max_cancellation = _MAX_CANCELLATION[dtype]
    is_accurate = (a_scatter > a_squares / max_cancellation) & (b_scatter > b_squares / max_cancellation)
    needs_fallback = ~(is_accurate & (xp.minimum(a_scatter, b_scatter) > _MIN_SCATTER[dtype])) & (n > 1)
    result = xp.where(n > 1, result, math.nan)
    if not backend.is_true(xp.any(needs_fallback)):
        return result
    exact = _listed_pairs(setting, is_correlation, x.values, y.values, *xp.nonzero(needs_fallback))
    places = xp.cumulative_sum(xp.astype(xp.reshape(needs_fallback, (-1,)), backend.index_dtype)) - 1
    scattered = xp.reshape(xp.take(exact, xp.clip(places, min=0)), result.shape)
    return xp.where(needs_fallback, xp.astype(scattered, result.dtype), result)


class Linear(Statistic):
    """Pearson's correlation, or the covariance."""

    reads_only_order = False

    def __init__(self, is_correlation: bool) -> None:
        self.is_correlation = is_correlation
        name = "correlation" if is_correlation else "covariance"
        self.requirements = Requirements(name, min_rows=2, needs_variation=is_correlation, needs_finite=True)

    def wanted_memory(self, setting: Setting, x: Columns, y: Columns) -> float:
        if setting.omits_missing:
            return memory_for_one_tile(x, y, _OMIT_BYTES_PER_VALUE, _OMIT_BYTES_PER_PAIR)
        return memory_for_one_tile(x, y, _PRODUCT_BYTES_PER_VALUE, _PRODUCT_BYTES_PER_PAIR * _UNSHARED_OUTPUT)

    def analytic_test(self, setting: Setting, x: Columns, y: Columns) -> AnalyticTest:
        return t_test(self, setting, x, y)

    def plan(self, setting: Setting, x: Columns, y: Columns) -> Plan:
        omit = has_rows_to_omit(setting, x, y)
        values_per_column = max(x.values_per_column, y.values_per_column)
        if omit:
            # The fallback's list of pairs has no batch axes, and a length that depends on the values.
            uses_kernel = setting.backend.needs_gradients or max(x.values.ndim, y.values.ndim) > 2
        else:
            uses_kernel = x.row_count <= setting.backend.tuning.max_kernel_product_width
        if uses_kernel:
            plan = _kernel_plan(setting, self.is_correlation, omit, values_per_column)
            loading_bytes = max(x.loading_bytes, y.loading_bytes) * values_per_column
            return plan._replace(column_bytes=max(plan.column_bytes, loading_bytes))
        # The columns are read where they lie, unless they are shuffled. There must be room for some of their rows.
        column_bytes = (
            _PRODUCT_BYTES_PER_VALUE * _MIN_PRODUCT_ROWS * values_per_column / max(_MIN_PRODUCT_ROWS, x.row_count)
        )
        pair_bytes: float = _OMIT_BYTES_PER_PAIR if omit else _PRODUCT_BYTES_PER_PAIR
        if any(side.shuffle for side in distinct(x, y)):
            column_bytes = max(column_bytes, 8 * values_per_column)
        else:  # no prepared column is held, so a tile may take their share too
            pair_bytes *= _UNSHARED_OUTPUT
        measure = partial(_on_shared_rows if omit else _by_products, setting, self.is_correlation)
        return Plan(partial(_summarized, setting, omit), measure, column_bytes, pair_bytes)


COVARIANCE = Linear(is_correlation=False)
PEARSON = Linear(is_correlation=True)
