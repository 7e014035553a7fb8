"""Principal components, and the truncated singular value decomposition."""

from __future__ import annotations

import numbers
from functools import cache
from typing import Any

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import node
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix
from gpuprox._compiler.trace import Symbol
from gpuprox._inputs.arrays import count_of, is_sparse
from gpuprox._numerics.blocks import map_rows
from gpuprox._types import Array
from gpuprox.association._variables import Setting
from gpuprox.features import _spectra as spectra
from gpuprox.features._base import Transformer
from gpuprox.features._scaling import centre_of, centring

_MOST_FUSED_COMPONENTS = 32


@cache
def _projection(real: str) -> Program:
    centred = Symbol(node("x")) - Symbol(node("column", value=0))
    total = Symbol(node("sum", (centred * Symbol(node("y"))).node))
    return Program(((total - Symbol(node("y_stat", value=0))).node,), real, real)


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
    mean_: Array
    _origin: Array
    _offset: Array
    _spread: Array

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

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        xp, (n, width), fitted = setting.xp, rows.shape, {}
        if n < 2:
            raise ValueError(f"{type(self).__name__} needs at least 2 rows, got 1 sample")
        k, share = self._wanted(min(n, width))
        if is_sparse(rows):
            found = spectra.of_sparse(setting, rows, k, share, self.seed)
        else:
            found, moments = spectra.Dense(setting, rows, self._centres, k, share, self.seed).solve()
        k = found.wanted(xp, k, share)
        singular, vectors, variances = found.singular[:k] * found.unit, found.vectors[:, :k], found.variances[:k]
        if self._centres:
            # A direction has no real spread if the rounding of its columns, or of the solver, could give as much.
            spread, eps = singular / (n - 1) ** 0.5, float(xp.finfo(getattr(xp, setting.result_dtype)).eps)
            noise = 8 * eps * xp.sum(xp.abs(vectors) * moments.deviation().mT, axis=0) + 1e-14 * spread[0]
            fitted = centre_of(setting, moments.origin, moments.unit * moments.mean)
            fitted |= {"mean_": moments.centre[0, :], "_spread": xp.where(spread > noise, spread, 0.0)[:, None]}
        shown = {
            "components_": _signed(xp, vectors.mT),
            "singular_values_": singular,
            "explained_variance_": variances * found.unit**2,
            "explained_variance_ratio_": variances / xp.where(found.total > 0, found.total, 1.0),
        }
        return (
            fitted
            | {"n_components_": k}
            | {name: xp.astype(a, getattr(xp, setting.result_dtype)) for name, a in shown.items()}
        )

    def _axes(self, setting: Setting, inverse: bool) -> Array:
        return setting.xp.astype(setting.route.to_backend(self.components_), getattr(setting.xp, setting.result_dtype))

    def _transform(self, setting: Setting, rows: Array) -> Array:
        xp, backend, axes = setting.xp, setting.backend, self._axes(setting, False)
        if not self._centres:
            return (rows.astype(axes.dtype) if is_sparse(rows) else xp.astype(rows, axes.dtype, copy=False)) @ axes.mT
        origin, offset = map(setting.route.to_backend, (self._origin, self._offset))
        if (
            backend.run_loop is not None
            and rows.dtype == origin.dtype == axes.dtype
            and len(axes) <= _MOST_FUSED_COMPONENTS
        ):
            x, y, rest = (backend.contiguous(array, setting.result_dtype) for array in (rows, axes, axes @ offset.mT))
            return backend.run(
                Job(_projection(setting.result_dtype), Rows(x), Rows(y, rest), origin), Matrix()
            )  # centres as it reads
        centred = centring(setting, self, rows)
        return map_rows(backend, lambda part: xp.astype(centred(part), axes.dtype, copy=False), rows) @ axes.mT

    @on_data_device
    def inverse_transform(self, X: Array) -> Array:
        def restore(setting: Setting, scores: Array) -> Array:
            axes = self._axes(setting, True)
            rows = setting.xp.astype(scores, axes.dtype) @ axes
            return setting.xp.astype(rows + setting.route.to_backend(self.mean_), axes.dtype) if self._centres else rows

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
        spread = setting.route.to_backend(self._spread)
        return xp.astype(
            axes * (spread if inverse else xp.sign(spread) / xp.where(spread > 0, spread, 1.0)), axes.dtype
        )


class TruncatedSVD(_Reduction):
    """Like `PCA`, but rows are not centred, so they may be sparse.

    >>> TruncatedSVD(1).fit_transform([[3, 4], [6, 8]]).T.round(6)
    array([[ 5., 10.]])
    """

    _centres = False
    _takes_sparse = True

    def __init__(self, n_components: int | float = 2, seed: int = 0) -> None:
        self.n_components, self.seed = n_components, seed
