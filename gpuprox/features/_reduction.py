"""Principal components, and the truncated singular value decomposition."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix
from gpuprox._compiler.trace import Symbol
from gpuprox._inputs.arrays import count_of, is_sparse
from gpuprox._numerics.blocks import map_rows
from gpuprox._types import Array, Namespace, require_extension, sign_of
from gpuprox.association._variables import Setting
from gpuprox.features._base import Transformer
from gpuprox.features._centre import Centre
from gpuprox.features._finite import refuse_nan_and_inf, too_large_error
from gpuprox.features._sparse_spectra import SparseSolver, centred_product
from gpuprox.features._spectra import DenseSolver, Goal, Solution

_TIE_TOLERANCE = 1e-4  # entries of a component that are this close in size could be ordered either way by rounding
_COLUMN_ROUNDING = 8  # epsilons of its standard deviation, by which a column's values may be off
_SOLVER_ROUNDING = 1e-14  # of the greatest standard deviation


@cache
def _projection_program(dtype: str) -> Program:
    """Σ (x − origin) · y, less the offset's own score.

    This centres each value as it is read, so that no centred copy is made. For up to 32 components on the CPU, that
    is 2 to 4 times as fast as centring and then calling BLAS.
    """
    centred = Symbol(X) - Symbol(node("column", value=0))
    total = Symbol(node("sum", (centred * Symbol(Y)).node))
    score = total - Symbol(node("y_stat", value=0))
    return Program((score.node,), dtype, dtype)


def _with_fixed_signs(xp: Namespace, components: Array) -> Array:
    """Make each row's largest entry positive. Of entries that tie, the first counts."""
    sizes = xp.abs(components)
    is_largest = sizes >= xp.max(sizes, axis=1, keepdims=True) * (1 - _TIE_TOLERANCE)
    first = xp.argmax(xp.astype(is_largest, xp.int8), axis=1, keepdims=True)
    return components * sign_of(xp, xp.take_along_axis(components, first, axis=1))


def _checked_product(setting: Setting, rows: Array, product: Array) -> Array:
    """NaN or inf in the rows always reaches their product, so the rows are searched only if that is not finite."""
    xp = setting.xp
    is_finite = xp.isfinite(product)
    if setting.backend.is_true(xp.all(is_finite)):
        return product
    if not setting.backend.can_read_values:
        return xp.where(is_finite, product, math.nan)
    refuse_nan_and_inf(setting, rows)
    raise too_large_error("the result", setting.result_dtype)


class _Decomposition(Transformer):
    """Owns the components, and their singular values and variances. A subclass says how rows are projected."""

    _takes_nan = False
    _takes_sparse = True
    _is_centred: bool
    n_components: int | float | None
    seed: int
    n_components_: int
    components_: Array

    def _project(self, setting: Setting, rows: Array) -> Array:
        raise NotImplementedError

    def _reconstruct(self, setting: Setting, scores: Array) -> Array:
        raise NotImplementedError

    def _centring_attributes(self, setting: Setting, solution: Solution, k: int, n: int) -> dict[str, Any]:
        return {}

    def _wants_a_share(self) -> bool:
        return isinstance(self.n_components, numbers.Real) and not isinstance(self.n_components, numbers.Integral)

    def _check_parameters(self) -> None:
        wanted = self.n_components
        if wanted is not None and not self._wants_a_share():
            count_of(wanted, "n_components")
        elif wanted is not None and not 0 < wanted <= 1:
            raise ValueError(f"n_components must be a count, or a share of the variance in (0, 1], got {wanted}")
        try:
            np.random.default_rng(self.seed)
        except (TypeError, ValueError) as error:
            raise type(error)(f"seed must be a whole number that is not negative, got {self.seed!r}") from None

    def _goal(self, max_count: int) -> Goal:
        wanted = max_count if self.n_components is None else self.n_components
        if self._wants_a_share():
            return Goal(None, float(wanted), self._is_centred, self.seed)
        if wanted > max_count:
            raise ValueError(
                f"n_components must be at most {max_count}, the smaller of the rows and columns, got {wanted}"
            )
        return Goal(int(wanted), 1.0, self._is_centred, self.seed)

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        xp = setting.xp
        require_extension(xp, "linalg", type(self).__name__)
        n, width = rows.shape
        if n < 2:
            raise ValueError(f"{type(self).__name__} needs at least 2 rows, got 1 sample")
        goal = self._goal(min(n, width))
        solver = SparseSolver if is_sparse(rows) else DenseSolver
        solution = solver(setting, rows, goal).solve()
        spectrum = solution.spectrum
        k = goal.count_in(xp, spectrum)
        variances = spectrum.variances[:k]
        arrays = {
            "components_": _with_fixed_signs(xp, spectrum.vectors[:, :k].mT),
            "singular_values_": spectrum.singular_values[:k] * spectrum.unit,
            "explained_variance_": variances * spectrum.unit * spectrum.unit,
            "explained_variance_ratio_": variances
            / xp.where(spectrum.total_variance > 0, spectrum.total_variance, 1.0),
        }
        arrays = {name: xp.astype(array, getattr(xp, setting.result_dtype)) for name, array in arrays.items()}
        if setting.backend.is_true(~xp.isfinite(arrays["singular_values_"][0])):
            raise too_large_error("the singular values of X", setting.result_dtype)
        return {"n_components_": k, **arrays, **self._centring_attributes(setting, solution, k, n)}

    def _components(self, setting: Setting) -> Array:
        return setting.xp.astype(setting.route.to_backend(self.components_), getattr(setting.xp, setting.result_dtype))

    def _transform(self, setting: Setting, rows: Array) -> Array:
        return _checked_product(setting, rows, self._project(setting, rows))

    def _inverse_transform(self, setting: Setting, scores: Array) -> Array:
        dtype = getattr(setting.xp, setting.result_dtype)
        if is_sparse(scores):
            scores = scores.toarray()  # no larger than the result
        return _checked_product(setting, scores, self._reconstruct(setting, setting.xp.astype(scores, dtype)))

    @on_data_device
    def inverse_transform(self, X: Array) -> Array:
        self._require_fit()
        return self._apply(self._inverse_transform, self._read(X), self.n_components_)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        self._require_fit()
        return np.array([f"{type(self).__name__.lower()}{k}" for k in range(self.n_components_)], object)


class PCA(_Decomposition):
    """Project centred rows onto their directions of greatest variance.

    `n_components` is a count, or a share of the variance to keep. `whiten` gives each score unit variance. The solver
    follows the shape, and `seed` starts the one that finds a few components of a large matrix. After `fit` it has
    `components_`, `explained_variance_`, `explained_variance_ratio_`, `singular_values_` and `mean_`.

    Sparse rows are centred implicitly, and stay sparse. NaN and inf are refused.

    >>> PCA(1).fit_transform([[0, 0], [3, 4], [6, 8]]).T.round(6) + 0
    array([[-5.,  0.,  5.]])
    """

    _is_centred = True
    mean_: Array
    _origin: Array
    _offset: Array
    _has_large_mean: Array  # for each column, whether its mean exceeds its standard deviation
    _score_deviations: Array  # a column, with 0 for a direction whose spread is only rounding

    def __init__(self, n_components: int | float | None = None, whiten: bool = False, seed: int = 0) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.seed = seed

    def _centring_attributes(self, setting: Setting, solution: Solution, k: int, n: int) -> dict[str, Any]:
        xp = setting.xp
        spectrum, centre, column_deviations = solution
        deviations = spectrum.singular_values[:k] * spectrum.unit / math.sqrt(n - 1)
        eps = float(xp.finfo(getattr(xp, setting.result_dtype)).eps)
        column_noise = xp.sum(xp.abs(spectrum.vectors[:, :k]) * (_COLUMN_ROUNDING * eps * column_deviations.mT), axis=0)
        noise = column_noise + _SOLVER_ROUNDING * deviations[0]
        mean = xp.astype(centre.origin, centre.offset.dtype) + centre.offset
        origin, offset = centre.normalized(xp)
        return {
            "mean_": mean[0, :],
            "_origin": origin,
            "_offset": offset,
            "_has_large_mean": (xp.abs(mean) > column_deviations)[0, :],
            "_score_deviations": xp.where(deviations > noise, deviations, 0.0)[:, None],
        }

    def _project(self, setting: Setting, rows: Array) -> Array:
        xp = setting.xp
        backend = setting.backend
        to_backend = setting.route.to_backend
        mean = Centre(to_backend(self._origin), to_backend(self._offset))
        axes = self._components(setting)
        if self.whiten:
            deviations = to_backend(self._score_deviations)
            reciprocals = sign_of(xp, deviations) / xp.where(deviations > 0, deviations, 1.0)
            axes = xp.astype(axes * reciprocals, axes.dtype)
        if is_sparse(rows):
            return centred_product(setting, rows, mean, to_backend(self._has_large_mean), axes)
        has_one_dtype = rows.dtype == mean.origin.dtype == axes.dtype
        if has_one_dtype and self.n_components_ <= backend.tuning.max_kernel_projection_axes:
            dtype = setting.result_dtype
            x = Rows(backend.contiguous(rows, dtype))
            y = Rows(backend.contiguous(axes, dtype), backend.contiguous(axes @ mean.offset.mT, dtype))
            return backend.run(Job(_projection_program(dtype), x, y, mean.origin), Matrix())

        def centred(block: Array) -> Array:
            return xp.astype(mean.subtract_from(xp, block), axes.dtype, copy=False)

        return map_rows(backend, centred, rows) @ axes.mT

    def _reconstruct(self, setting: Setting, scores: Array) -> Array:
        xp = setting.xp
        axes = self._components(setting)
        if self.whiten:
            axes = xp.astype(axes * setting.route.to_backend(self._score_deviations), axes.dtype)
        return xp.astype(scores @ axes + setting.route.to_backend(self.mean_), axes.dtype)


class TruncatedSVD(_Decomposition):
    """Like `PCA`, but rows are not centred.

    >>> TruncatedSVD(1).fit_transform([[3, 4], [6, 8]]).T.round(6)
    array([[ 5., 10.]])
    """

    _is_centred = False

    def __init__(self, n_components: int | float = 2, seed: int = 0) -> None:
        self.n_components = n_components
        self.seed = seed

    def _project(self, setting: Setting, rows: Array) -> Array:
        axes = self._components(setting)
        if is_sparse(rows):
            return rows.astype(axes.dtype) @ axes.mT
        return setting.xp.astype(rows, axes.dtype, copy=False) @ axes.mT

    def _reconstruct(self, setting: Setting, scores: Array) -> Array:
        return scores @ self._components(setting)
