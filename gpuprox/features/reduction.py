"""Principal components, and the truncated singular value decomposition."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuprox._engine.chunks import mapped, summarized
from gpuprox._inputs.arrays import count_of, is_sparse
from gpuprox._measures.moments import Moments
from gpuprox._measures.whitening import columns_where
from gpuprox._types import Array
from gpuprox.association.variables import Setting
from gpuprox.features.base import Transformer
from gpuprox.features.scaling import centre_of, centring

_LARGEST_EXACT = 800  # the shorter side, up to which a whole decomposition is as quick as iterating
_EXTRA_VECTORS, _BLOCKS_PER_RESTART, _MOST_RESTARTS = 10, 10, 50


def _descending(xp: Any, symmetric: Array) -> tuple[Array, Array]:
    values, vectors = xp.linalg.eigh(symmetric)
    return xp.clip(xp.flip(values, axis=0), min=0), xp.flip(vectors, axis=1)


def _leading(setting: Setting, apply: Callable[[Array], Array], width: int, k: int, seed: int) -> tuple[Array, Array]:
    """The k leading eigenpairs of a positive operator, by block Lanczos until their residuals are rounding."""
    xp, size = setting.xp, min(width, k + _EXTRA_VECTORS)
    start = np.random.default_rng(seed).normal(size=(width, size)).astype(setting.real)
    block = xp.linalg.qr(xp.asarray(start, dtype=setting.wide, device=setting.engine.device))[0]
    for _ in range(_MOST_RESTARTS):
        basis, images = block, apply(block)
        while True:
            values, vectors = _descending(xp, basis.mT @ images)
            block = basis @ vectors[:, :size]
            fresh = images @ vectors[:, :size] - block * values[:size]
            tolerance = 1e-5 if setting.real == "float32" else 1e-10
            errors = xp.linalg.vector_norm(fresh[:, :k], axis=0) - tolerance * (values[:k] + values[0] / 10)
            if basis.shape[1] == width or bool(xp.all(errors <= 0)):
                return values[:k], block[:, :k]
            if basis.shape[1] >= _BLOCKS_PER_RESTART * size:
                break
            fresh = fresh[:, : min(size, width - basis.shape[1])]
            for _ in range(2):
                fresh = xp.linalg.qr(fresh - basis @ (basis.mT @ fresh))[0]
            basis, images = xp.concat([basis, fresh], axis=1), xp.concat([images, apply(fresh)], axis=1)
    return values[:k], block[:, :k]


def _signed(xp: Any, components: Array) -> Array:
    """Make each row's largest entry positive. Of entries that rounding could order either way, the first counts."""
    sizes = xp.abs(components)
    first = xp.argmax(
        xp.astype(sizes >= xp.max(sizes, axis=1, keepdims=True) * (1 - 1e-4), xp.int8), axis=1, keepdims=True
    )
    return components * xp.sign(xp.take_along_axis(components, first, axis=1))


class _Reduction(Transformer):
    _takes_nan = False
    _centres: bool
    n_components: int | float | None
    seed: int
    components_: Array

    def _wanted(self, most: int) -> tuple[int | None, float | None]:
        """A number of components, or else a share of the variance."""
        wanted = most if self.n_components is None else self.n_components
        if isinstance(wanted, numbers.Real) and not isinstance(wanted, numbers.Integral):
            if not 0 < wanted <= 1:
                raise ValueError(f"n_components must be a count, or a share of the variance in (0, 1], got {wanted}")
            return None, float(wanted)
        if count_of(wanted, "n_components") > most:
            raise ValueError(f"n_components must be at most {most}, the smaller of the rows and columns, got {wanted}")
        return int(wanted), None

    def _of_sparse(self, setting: Setting, rows: Any, k: int | None, share: float | None) -> tuple[Array, ...]:
        xp, (n, width), rows = setting.xp, rows.shape, rows.astype(setting.wide)
        if not bool(xp.all(xp.isfinite(rows.data))):
            raise ValueError("X must be finite, with no NaN")
        means = rows.T @ xp.ones(n) / n
        counts, deviations = xp.bincount(rows.indices, minlength=width), rows.data - means[rows.indices]
        total, size = (deviations @ deviations + (n - counts) @ means**2) / n, k or 8
        while True:
            size = min(size, n, width)
            squares, vectors = _leading(setting, lambda block: rows.T @ (rows @ block), width, size, self.seed)
            variances = xp.var(rows @ vectors, axis=0)
            if k or size == min(n, width) or float(xp.sum(variances) / total) >= (share or 0):
                return squares, vectors, variances, total
            size *= 2

    def _of_dense(self, setting: Setting, rows: Array, moments: Moments, k: int | None) -> tuple[Array, ...]:
        """The squared singular values, their right vectors, the variance along each, and the total variance."""
        xp, (n, width), ddof = setting.xp, rows.shape, int(self._centres)
        total = xp.sum(moments.deviation(ddof) ** 2)
        if moments.full:
            scatter = moments.covariance(0) * n
            squares, vectors = _descending(
                xp, scatter if self._centres else scatter + n * (moments.centre.mT * moments.centre)
            )
            return (
                squares,
                vectors,
                squares / (n - 1) if self._centres else xp.sum(vectors * (scatter @ vectors), axis=0) / n,
                total,
            )
        if self._iterates(setting, rows, k):
            matrix, real = rows, getattr(xp, setting.real)
            if self._centres:
                matrix = mapped(setting.engine, lambda part: xp.astype(moments.centred(part), real), rows)
            matrix = xp.astype(matrix, real if self._centres else setting.wide, copy=False)

            def apply(block: Array) -> Array:
                return xp.astype(((matrix @ xp.astype(block, matrix.dtype)).mT @ matrix).mT, setting.wide)

            squares, vectors = _leading(setting, apply, width, k or 0, self.seed)
        else:
            matrix = moments.centred(rows) if self._centres else xp.astype(rows, setting.wide)
            vectors, singular, _ = xp.linalg.svd(matrix.mT, full_matrices=False)
            squares = singular**2
        return squares, vectors, squares / (n - 1) if self._centres else xp.var(matrix @ vectors, axis=0), total

    def _iterates(self, setting: Setting, rows: Array, k: int | None) -> bool:
        (n, width), blocks = rows.shape, 4 * _BLOCKS_PER_RESTART * ((k or 0) + _EXTRA_VECTORS)
        if not (k and setting.engine.eager and min(n, width) > _LARGEST_EXACT and 10 * k < min(n, width)):
            return False
        return n < 10 * width or blocks < width / 2  # else one product of the tall matrix is cheaper

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        xp, (n, width), fitted = setting.xp, rows.shape, {}
        if n < 2:
            raise ValueError(f"{type(self).__name__} needs at least 2 rows, got 1 sample")
        k, share = self._wanted(min(n, width))
        if is_sparse(rows):
            squares, vectors, variances, total = self._of_sparse(setting, rows, k, share)
        else:
            moments = summarized(
                setting.route, partial(Moments.of, full=n >= width and not self._iterates(setting, rows, k)), rows
            )
            if setting.engine.eager and not bool(xp.all((moments.count == n) & xp.isfinite(moments.mean))):
                named = columns_where(xp, ~xp.isfinite(rows), setting.names)
                raise ValueError(f"X has NaN or inf in {named}: drop or fill those values first")
            squares, vectors, variances, total = self._of_dense(setting, rows, moments, k)
            if self._centres:
                fitted = centre_of(setting, moments.origin, moments.unit * moments.mean) | {
                    "mean_": moments.centre[0, :]
                }
        shares = variances / xp.where(total > 0, total, 1.0)
        k = k or min(1 + int(xp.count_nonzero(xp.cumulative_sum(shares) < (share or 0) - 1e-12)), shares.shape[0])
        shown = {
            "components_": _signed(xp, vectors[:, :k].mT),
            "singular_values_": xp.sqrt(squares[:k]),
            "explained_variance_": variances[:k],
            "explained_variance_ratio_": shares[:k],
        }
        return (
            fitted | {name: xp.astype(a, getattr(xp, setting.real)) for name, a in shown.items()} | {"n_components_": k}
        )

    def _axes(self, setting: Setting, inverse: bool) -> Array:
        return setting.xp.astype(setting.route.enter(self.components_), getattr(setting.xp, setting.real))

    def _transform(self, setting: Setting, rows: Array) -> Array:
        xp, axes = setting.xp, self._axes(setting, False).mT
        if is_sparse(rows):
            return rows.astype(axes.dtype) @ axes
        centred = centring(setting, self, rows) if self._centres else lambda part: part
        return mapped(setting.engine, lambda part: xp.astype(centred(part), axes.dtype, copy=False), rows) @ axes

    def inverse_transform(self, X: Array) -> Array:
        def restore(setting: Setting, scores: Array) -> Array:
            axes = self._axes(setting, True)
            rows = setting.xp.astype(scores, axes.dtype) @ axes
            return (
                setting.xp.astype(rows + setting.route.enter(vars(self)["mean_"]), axes.dtype)
                if self._centres
                else rows
            )

        return self._apply(restore, X, inverse=True)


class PCA(_Reduction):
    """Project centred rows onto their directions of greatest variance.

    `n_components` is a count, or a share of the variance to keep. `whiten` gives each score unit variance. The solver
    follows the shape, and `seed` starts the one that finds a few components of a large matrix. After `fit` it has
    `components_`, `explained_variance_`, `explained_variance_ratio_`, `singular_values_` and `mean_`.

    >>> PCA(1).fit_transform([[0, 0], [3, 4], [6, 8]]).T.round(6) + 0
    array([[-5.,  0.,  5.]])
    """

    _centres = True

    def __init__(self, n_components: int | float | None = None, whiten: bool = False, seed: int = 0) -> None:
        self.n_components, self.whiten, self.seed = n_components, whiten, seed

    def _axes(self, setting: Setting, inverse: bool) -> Array:
        xp, axes = setting.xp, super()._axes(setting, inverse)
        if not self.whiten:
            return axes
        spread = xp.sqrt(setting.route.enter(vars(self)["explained_variance_"]))[:, None]
        real = spread > spread[0, 0] * max(1e-7, 4 * float(xp.finfo(spread.dtype).eps))  # the rest is rounding
        return xp.astype(axes * (spread if inverse else xp.where(real, 1 / spread, 0.0)), axes.dtype)


class TruncatedSVD(_Reduction):
    """Like `PCA`, but rows are not centred, so they may be sparse.

    >>> TruncatedSVD(1).fit_transform([[3, 4], [6, 8]]).T.round(6)
    array([[ 5., 10.]])
    """

    _centres = False
    _takes_sparse = True

    def __init__(self, n_components: int | float = 2, seed: int = 0) -> None:
        self.n_components, self.seed = n_components, seed
