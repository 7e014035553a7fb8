"""The leading singular vectors of a matrix: what the dense and sparse solvers share, and the dense one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuprox._numerics.blocks import map_rows, row_blocks, summarize_rows
from gpuprox._numerics.moments import Moments
from gpuprox._types import Array, Namespace
from gpuprox.association._variables import Setting
from gpuprox.features._centre import Centre
from gpuprox.features._finite import refuse_nan_and_inf, too_large_error

# Products of the matrix with itself square its condition. Each precision serves down to this ratio of singular values.
MIN_SINGULAR_RATIO = {"float32": 0.1, "float64": 1e-3}

_MAX_DIRECT_SIDE = 800  # the shorter side, up to which a whole decomposition is as quick as iterating
_MIN_SIDE_PER_COMPONENT = 10  # iterating pays only for a small share of the components
_TALL_RATIO = 10  # from this many rows for each column, the covariance matrix is a rival to iterating
_OVERSAMPLING = 2  # vectors beyond those wanted. More would save fewer steps than they cost
_BASIS_STEPS, _SPARE_BASIS_VECTORS = 6, 120  # the Krylov basis is restarted when it holds that many steps and vectors
_MAX_RESTARTS = 50
_RESIDUAL_TOLERANCE = {"float32": 1e-5, "float64": 1e-10}  # relative to the eigenvalue
_RESIDUAL_FLOOR = 1e-4  # of the largest eigenvalue, whose rounding is in every residual
_SHARE_SLACK = 1e-12  # so that rounding does not put a share of 1 out of reach
_SAMPLED_ROWS = 128
_QR_ROWS_PER_COLUMN = 8  # in a block, so that little of the work goes on the triangle that is carried along


class Spectrum(NamedTuple):
    """Singular values, and the variance along each vector and in total, all in a `unit` that keeps squares in range."""

    singular_values: Array
    vectors: Array  # as columns
    variances: Array
    total_variance: Array
    unit: Array


class Goal(NamedTuple):
    """What a solver is asked for: `k` components or, if that is None, a `share` of the variance."""

    k: int | None
    share: float
    is_centred: bool
    seed: int

    def count_in(self, xp: Namespace, spectrum: Spectrum) -> int:
        """How many of these components to keep."""
        if self.k is not None:
            return self.k
        is_short = xp.cumulative_sum(spectrum.variances) < (self.share - _SHARE_SLACK) * spectrum.total_variance
        return min(1 + int(xp.count_nonzero(is_short)), spectrum.variances.shape[0])


class Solution(NamedTuple):
    """A spectrum, with the mean and standard deviation of each column, as rows."""

    spectrum: Spectrum
    mean: Centre
    deviation: Array


def _descending_eigenpairs(xp: Namespace, symmetric: Array) -> tuple[Array, Array]:
    values, vectors = xp.linalg.eigh(symmetric)
    return xp.clip(xp.flip(values, axis=0), min=0), xp.flip(vectors, axis=1)


def _max_basis_size(k: int) -> int:
    return _BASIS_STEPS * (k + _OVERSAMPLING) + _SPARE_BASIS_VECTORS


def leading_eigenpairs(
    setting: Setting, multiply: Callable[[Array], Array], width: int, k: int, seed: int
) -> tuple[Array, Array]:
    """The k leading eigenpairs of a positive operator, by block Lanczos until their residuals are rounding."""
    xp = setting.xp
    size = min(width, k + _OVERSAMPLING)
    tolerance = _RESIDUAL_TOLERANCE[setting.result_dtype]
    start = np.random.default_rng(seed).normal(size=(width, size)).astype(setting.result_dtype)
    vectors = xp.linalg.qr(xp.asarray(start, dtype=setting.widest_float, device=setting.backend.device))[0]
    for _ in range(_MAX_RESTARTS):
        basis = vectors
        products = multiply(basis)
        while True:
            values, coordinates = _descending_eigenpairs(xp, basis.mT @ products)
            vectors = basis @ coordinates[:, :size]
            residuals = products @ coordinates[:, :size] - vectors * values[:size]
            allowed = tolerance * (values[:k] + _RESIDUAL_FLOOR * values[0])
            if basis.shape[1] == width or bool(xp.all(xp.linalg.vector_norm(residuals[:, :k], axis=0) <= allowed)):
                return values[:k], vectors[:, :k]
            if basis.shape[1] >= _max_basis_size(k):
                break
            directions = residuals[:, : min(size, width - basis.shape[1])]
            for _ in range(2):  # one pass of Gram-Schmidt leaves too much rounding
                directions = xp.linalg.qr(directions - basis @ (basis.mT @ directions))[0]
            basis = xp.concat([basis, directions], axis=1)
            products = xp.concat([products, multiply(directions)], axis=1)
    return values[:k], vectors[:, :k]


def svd_of_blocks(xp: Namespace, blocks: Iterable[Array]) -> tuple[Array, Array]:
    """The singular values and right singular vectors of stacked blocks of rows, holding one block at a time.

    The rows so far are reduced by QR to a triangle, which has the same singular values and right vectors.
    """
    reduced = None
    for block in blocks:
        reduced = block if reduced is None else xp.concat([reduced, block])
        if reduced.shape[0] > reduced.shape[1]:
            reduced = xp.linalg.qr(reduced)[1]
    _, singular_values, vectors = xp.linalg.svd(reduced, full_matrices=False)
    return singular_values, vectors.mT


class DenseSolver:
    """Finds the spectrum of dense rows by the quickest method that is exact enough. Owns their column moments."""

    moments: Moments
    unit: Array
    total_variance: Array

    def __init__(self, setting: Setting, rows: Array, goal: Goal) -> None:
        self.setting = setting
        self.xp = setting.xp
        self.rows = rows
        self.goal = goal
        self.n, self.width = rows.shape
        self.ddof = 1 if goal.is_centred else 0  # as scikit-learn's PCA and TruncatedSVD

    def solve(self) -> Solution:
        spectrum = self._spectrum()
        mean = Centre(self.moments.origin, self.moments.unit * self.moments.mean)
        return Solution(spectrum, mean, self.moments.deviation())

    def _spectrum(self) -> Spectrum:
        method = self._quickest_method()
        for precision in self._precisions_to_try():
            self._summarize(precision, with_covariance=method == self._by_covariance)
            spectrum = method(precision)
            last = spectrum.singular_values[self.goal.count_in(self.xp, spectrum) - 1]
            if bool(last > MIN_SINGULAR_RATIO[precision] * spectrum.singular_values[0]):
                return spectrum
        self._summarize("float64", with_covariance=False)
        return self._by_svd()

    def _precisions_to_try(self) -> tuple[str, ...]:
        if not self.setting.backend.can_read_values:  # no answer could be checked
            return ()
        if self.setting.result_dtype == "float32" and (self.goal.is_centred or self._has_small_mean()):
            return "float32", "float64"
        return ("float64",)

    def _has_small_mean(self) -> bool:
        """Judged on a sample. A large mean makes the first singular value too large beside the others for float32."""
        xp = self.xp
        sample = xp.astype(self.rows[:: 1 + self.n // _SAMPLED_ROWS, :], self.setting.widest_float)
        with np.errstate(all="ignore"):
            squared_mean = xp.sum(xp.mean(sample, axis=0) ** 2)
            return bool(squared_mean * MIN_SINGULAR_RATIO["float32"] ** 2 < xp.mean(xp.var(sample, axis=0)))

    def _iterating_pays(self) -> bool:
        k = self.goal.k
        if k is None or min(self.n, self.width) <= max(_MAX_DIRECT_SIDE, _MIN_SIDE_PER_COMPONENT * k):
            return False
        # It costs about eight columns of the covariance matrix for each vector of the basis.
        return self.n < _TALL_RATIO * self.width or 8 * _max_basis_size(k) < self.width

    def _quickest_method(self) -> Callable[[str], Spectrum]:
        if self._iterating_pays():
            return self._by_iteration
        return self._by_covariance if self.n >= self.width else self._by_gram

    def _summarize(self, precision: str, with_covariance: bool) -> None:
        xp = self.xp
        backend = self.setting.backend
        in_float32 = precision == "float32" and not backend.needs_gradients  # gradients would magnify its rounding
        summarize = partial(Moments.of, full=with_covariance, narrow=in_float32)
        self.moments = summarize_rows(self.setting.route, summarize, self.rows)
        spread = self.moments.deviation(self.ddof)
        unit = xp.max(spread if self.goal.is_centred else spread + xp.abs(self.moments.centre))
        is_finite = xp.all((self.moments.count == self.n) & xp.isfinite(self.moments.centre)) & xp.isfinite(unit)
        if backend.is_true(~is_finite):
            refuse_nan_and_inf(self.setting, self.rows)
            raise too_large_error("the range of X", self.setting.route.widest_float_name)
        self.unit = xp.where(unit > 0, unit, 1.0)
        self.total_variance = xp.sum((spread / self.unit) ** 2)

    def _in_units(self, block: Array) -> Array:
        if self.goal.is_centred:
            return self.moments.centred(block) / self.unit
        return self.xp.astype(block, self.setting.widest_float) / self.unit

    def _matrix_in_units(self, precision: str) -> Array:
        dtype = self.xp.float32 if precision == "float32" else self.setting.widest_float

        def convert(block: Array) -> Array:
            return self.xp.astype(self._in_units(block), dtype, copy=False)

        return map_rows(self.setting.backend, convert, self.rows)

    def _with_variances(self, singular_values: Array, vectors: Array) -> Spectrum:
        def centred_scores(block: Array) -> Array:
            return self.moments.centred(block) / self.unit @ vectors

        if self.goal.is_centred:
            variances = singular_values**2 / (self.n - 1)
        else:
            variances = self.xp.mean(map_rows(self.setting.backend, centred_scores, self.rows) ** 2, axis=0)
        return Spectrum(singular_values, vectors, variances, self.total_variance, self.unit)

    def _by_covariance(self, precision: str) -> Spectrum:
        xp = self.xp
        column_units = self.moments.unit / self.unit
        scatter = self.moments.scatter * (column_units.mT * column_units)
        products = scatter
        if not self.goal.is_centred:
            mean = self.moments.centre / self.unit
            products = scatter + self.n * (mean.mT * mean)
        squares, vectors = _descending_eigenpairs(xp, products)
        variances = xp.clip(xp.sum(vectors * (scatter @ vectors), axis=0), min=0) / (self.n - self.ddof)
        return Spectrum(xp.sqrt(squares), vectors, variances, self.total_variance, self.unit)

    def _by_gram(self, precision: str) -> Spectrum:
        xp = self.xp
        k = self.goal.k
        matrix = self._matrix_in_units(precision)
        squares, left_vectors = _descending_eigenpairs(xp, xp.astype(matrix @ matrix.mT, self.setting.widest_float))
        singular_values = xp.sqrt(squares[:k])
        vectors = xp.astype(matrix.mT @ xp.astype(left_vectors[:, :k], matrix.dtype), self.setting.widest_float)
        return self._with_variances(singular_values, vectors / xp.where(singular_values > 0, singular_values, 1.0))

    def _by_iteration(self, precision: str) -> Spectrum:
        xp = self.xp
        matrix = self._matrix_in_units(precision)

        def multiply(vectors: Array) -> Array:
            scores = matrix @ xp.astype(vectors, matrix.dtype)
            return xp.astype((scores.mT @ matrix).mT, self.setting.widest_float)

        assert self.goal.k is not None
        squares, vectors = leading_eigenpairs(self.setting, multiply, self.width, self.goal.k, self.goal.seed)
        return self._with_variances(xp.sqrt(squares), vectors)

    def _by_svd(self) -> Spectrum:
        k = self.goal.k
        blocks = row_blocks(self.setting.backend, self.rows, _QR_ROWS_PER_COLUMN * self.width)
        scaled_blocks = (self._in_units(self.rows[start:stop, :]) for start, stop in blocks)
        singular_values, vectors = svd_of_blocks(self.xp, scaled_blocks)
        return self._with_variances(singular_values[:k], vectors[:, :k])
