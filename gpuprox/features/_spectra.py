"""The leading singular vectors of a matrix, by the quickest solver that is exact enough for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._messages import columns_where
from gpuprox._numerics.blocks import map_rows, row_blocks, summarize_rows
from gpuprox._numerics.moments import Moments
from gpuprox._types import Array
from gpuprox.association._variables import Setting

_LARGEST_EXACT = 800  # the shorter side, up to which a whole decomposition is as quick as iterating
_EXTRA_VECTORS, _BLOCKS_PER_RESTART, _MOST_RESTARTS = 10, 10, 50
# Products of the matrix with itself square its condition. Each precision serves down to this ratio of singular values.
_LEAST_RATIO = {"float32": 0.1, "float64": 1e-3}


class Spectrum(NamedTuple):
    """In a `unit` that keeps squares in range: singular values, the variance along their vectors, and in total."""

    singular: Array
    vectors: Array
    variances: Array
    total: Array
    unit: Array

    def wanted(self, xp: Any, k: int | None, share: float | None) -> int:
        """The number of components that is wanted, or that holds a share of the variance."""
        if k:
            return k
        enough = xp.cumulative_sum(self.variances) >= ((share or 0) - 1e-12) * self.total
        return min(1 + int(xp.count_nonzero(~enough)), self.variances.shape[0])


def _descending(xp: Any, symmetric: Array) -> tuple[Array, Array]:
    values, vectors = xp.linalg.eigh(symmetric)
    return xp.clip(xp.flip(values, axis=0), min=0), xp.flip(vectors, axis=1)


def _leading(setting: Setting, apply: Callable[[Array], Array], width: int, k: int, seed: int) -> tuple[Array, Array]:
    """The k leading eigenpairs of a positive operator, by block Lanczos until their residuals are rounding."""
    xp, size = setting.xp, min(width, k + _EXTRA_VECTORS)
    start = np.random.default_rng(seed).normal(size=(width, size)).astype(setting.result_dtype)
    block = xp.linalg.qr(xp.asarray(start, dtype=setting.widest_float, device=setting.backend.device))[0]
    for _ in range(_MOST_RESTARTS):
        basis, images = block, apply(block)
        while True:
            values, vectors = _descending(xp, basis.mT @ images)
            block = basis @ vectors[:, :size]
            fresh = images @ vectors[:, :size] - block * values[:size]
            tolerance = 1e-5 if setting.result_dtype == "float32" else 1e-10
            errors = xp.linalg.vector_norm(fresh[:, :k], axis=0) - tolerance * (values[:k] + values[0] / 1e4)
            if basis.shape[1] == width or bool(xp.all(errors <= 0)):
                return values[:k], block[:, :k]
            if basis.shape[1] >= _BLOCKS_PER_RESTART * size:
                break
            fresh = fresh[:, : min(size, width - basis.shape[1])]
            for _ in range(2):
                fresh = xp.linalg.qr(fresh - basis @ (basis.mT @ fresh))[0]
            basis = xp.concat([basis, fresh], axis=1)
            images = xp.concat([images, apply(fresh)], axis=1)
    return values[:k], block[:, :k]


def of_sparse(setting: Setting, rows: Any, k: int | None, share: float | None, seed: int) -> Spectrum:
    xp, (n, width), rows = setting.xp, rows.shape, rows.astype(setting.widest_float)
    if not bool(xp.all(xp.isfinite(rows.data))):
        raise ValueError("X must be finite, with no NaN")
    means = rows.T @ xp.ones(n) / n
    counts, deviations = xp.bincount(rows.indices, minlength=width), rows.data - means[rows.indices]
    total, size = (deviations @ deviations + (n - counts) @ means**2) / n, k or 8
    while True:
        size = min(size, n, width)
        squares, vectors = _leading(setting, lambda block: rows.T @ (rows @ block), width, size, seed)
        found = Spectrum(xp.sqrt(squares), vectors, xp.var(rows @ vectors, axis=0), total, xp.ones(()))
        if k or size == min(n, width) or found.wanted(xp, k, share) < size:
            return found
        size *= 2


class Dense:
    """The spectrum of dense rows, less their mean if `centres`."""

    def __init__(self, setting: Setting, rows: Array, centres: bool, k: int | None, share: float | None, seed: int):
        self.setting, self.xp, self.rows, self.centres = setting, setting.xp, rows, centres
        self.k, self.share, self.seed, (self.n, self.width) = k, share, seed, rows.shape

    def solve(self) -> tuple[Spectrum, Moments]:
        n, width, k, eager = self.n, self.width, self.k or math.inf, self.setting.backend.can_read_values
        few = eager and min(n, width) > max(_LARGEST_EXACT, 10 * k)
        solver: Callable[[str], Spectrum]
        if few and (n < 10 * width or 8 * _BLOCKS_PER_RESTART * (k + _EXTRA_VECTORS) < width):
            solver = self._by_iteration
        else:
            solver = self._by_covariance if n >= width else self._by_gram
        for precision in (
            ("float32", "float64")[self.setting.result_dtype == "float64" or not self.centres :] if eager else ()
        ):
            self._summarize(solver == self._by_covariance, precision)
            found = solver(precision)
            last = found.singular[found.wanted(self.xp, self.k, self.share) - 1]
            if bool(last > _LEAST_RATIO[precision] * found.singular[0]):
                return found, self.moments
        self._summarize(False, "float64")
        return self._by_svd(), self.moments

    def _summarize(self, full: bool, precision: str) -> None:
        xp = self.xp
        summarize = partial(
            Moments.of, full=full, narrow=precision == "float32" and self.setting.backend.run_loop is not None
        )
        self.moments = moments = summarize_rows(self.setting.route, summarize, self.rows)
        if self.setting.backend.can_read_values and not bool(
            xp.all((moments.count == self.n) & xp.isfinite(moments.mean))
        ):
            named = columns_where(xp, ~xp.isfinite(self.rows), self.setting.names)
            raise ValueError(f"X has NaN or inf in {named}: drop or fill those values first")
        spread = moments.deviation(int(self.centres))
        unit = xp.max(spread if self.centres else spread + xp.abs(moments.centre))
        self.unit = xp.where(unit > 0, unit, 1.0)
        self.total = xp.sum((spread / self.unit) ** 2)

    def _scaled(self, rows: Array) -> Array:
        return (
            self.moments.centred(rows) if self.centres else self.xp.astype(rows, self.setting.widest_float)
        ) / self.unit

    def _matrix(self, precision: str) -> Array:
        dtype = self.xp.float32 if precision == "float32" else self.setting.widest_float
        return map_rows(
            self.setting.backend, lambda part: self.xp.astype(self._scaled(part), dtype, copy=False), self.rows
        )

    def _spectrum(self, singular: Array, vectors: Array) -> Spectrum:
        xp, variances = self.xp, singular**2 / (self.n - 1)
        if not self.centres:
            scores = map_rows(
                self.setting.backend, lambda part: self.moments.centred(part) / self.unit @ vectors, self.rows
            )
            variances = xp.mean(scores**2, axis=0)
        return Spectrum(singular, vectors, variances, self.total, self.unit)

    def _by_covariance(self, _: str) -> Spectrum:
        xp, units, centre = self.xp, self.moments.unit / self.unit, self.moments.centre / self.unit
        scatter = self.moments.scatter * (units.mT * units)
        squares, vectors = _descending(xp, scatter if self.centres else scatter + self.n * (centre.mT * centre))
        variances = xp.clip(xp.sum(vectors * (scatter @ vectors), axis=0), min=0) / (self.n - self.centres)
        return Spectrum(xp.sqrt(squares), vectors, variances, self.total, self.unit)

    def _by_gram(self, precision: str) -> Spectrum:
        xp, matrix = self.xp, self._matrix(precision)
        squares, left = _descending(xp, xp.astype(matrix @ matrix.mT, self.setting.widest_float))
        singular = xp.sqrt(squares[: self.k])
        vectors = xp.astype(matrix.mT @ xp.astype(left[:, : self.k], matrix.dtype), self.setting.widest_float)
        return self._spectrum(singular, vectors / xp.where(singular > 0, singular, 1.0))

    def _by_iteration(self, precision: str) -> Spectrum:
        xp, matrix = self.xp, self._matrix(precision)

        def apply(block: Array) -> Array:
            return xp.astype(((matrix @ xp.astype(block, matrix.dtype)).mT @ matrix).mT, self.setting.widest_float)

        squares, vectors = _leading(self.setting, apply, self.width, self.k or 0, self.seed)
        return self._spectrum(xp.sqrt(squares), vectors)

    def _by_svd(self) -> Spectrum:
        """Tall rows are first reduced, a chunk at a time, to the triangle that has their singular values."""
        xp, kept = self.xp, self._scaled(self.rows[:0, :])
        for start, stop in row_blocks(self.setting.backend, self.rows, 8 * self.width):
            kept = xp.concat([kept, self._scaled(self.rows[start:stop, :])])
            kept = xp.linalg.qr(kept)[1] if kept.shape[0] > self.width else kept
        _, singular, vectors = xp.linalg.svd(kept, full_matrices=False)
        return self._spectrum(singular[: self.k], vectors.mT[:, : self.k])
