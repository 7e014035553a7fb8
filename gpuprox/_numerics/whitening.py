"""Factor a covariance so that Euclidean distances of the transformed rows are Mahalanobis distances."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._inputs.arrays import detached
from gpuprox._messages import columns_where
from gpuprox._numerics.moments import Moments
from gpuprox._numerics.standardization import nonzero_scale
from gpuprox._types import Array, diagonal_of, require_extension, widest_float

_MIN_PART_IN_DEPENDENCY = 1e-3  # for a column to be named


class Standardized(NamedTuple):
    """A symmetric matrix as `scale`·`correlation`·`scale`, so that units cannot make it look singular."""

    correlation: Array
    scale: Array  # one row
    noise: float  # eigenvalues of `correlation` up to this are rounding


class Whitener:
    """Each `of_` method gives a matrix W, with W·Wᵀ the inverse covariance. `names` are the columns', for messages."""

    def __init__(self, backend: Backend, names: Sequence[Any]) -> None:
        require_extension(backend.xp, "linalg", "inverting a covariance")
        self._backend = backend
        self._xp = backend.xp
        self._names = names
        self._dtype = widest_float(backend.xp, backend.device)
        self._eps = float(backend.xp.finfo(self._dtype).eps)

    def check_row_count(self, count: int, allow_singular: bool) -> None:
        """Call it before the covariance is computed, which takes the width squared."""
        width = len(self._names)
        min_rows = 2 if allow_singular else width + 1
        if count < min_rows:
            advice = "" if allow_singular else ": give more rows, or pass allow_singular=True"
            raise ValueError(
                f"too few rows: the covariance of {width} columns needs at least {min_rows} complete rows, "
                f"got {count}{advice}"
            )

    def of_precision(self, matrix: Array) -> Array:
        xp = self._xp
        precision = self._standardize(matrix, "VI")
        values, vectors = self._eigenpairs(precision, "VI")
        whitening = precision.scale.mT * vectors * xp.sqrt(xp.clip(values, min=0))
        if not self._backend.needs_gradients:
            return whitening
        # Nyström's factor, P·B·(Bᵀ·P·B)^−½, also has the derivatives of a singular P along changes that keep its rank.
        basis = vectors / xp.sqrt(xp.where(values > precision.noise, values, math.inf))
        change = self._change(precision) @ basis
        whitening = whitening + nonzero_scale(xp, precision.scale).mT * change
        return whitening @ self._inverse_root_near_identity(basis.mT @ change)

    def of_covariance(self, matrix: Array, allow_singular: bool) -> Array:
        return self._invert(self._standardize(matrix, "cov"), allow_singular)

    def of_moments(self, moments: Moments, allow_singular: bool) -> Array:
        xp, width = self._xp, len(self._names)
        if self._backend.can_read_values:
            self.check_row_count(int(xp.min(moments.count)), allow_singular)
        is_infinite = ~xp.isfinite(moments.mean)
        if self._backend.is_true(xp.any(is_infinite)):
            columns = columns_where(xp, is_infinite, self._names)
            raise ValueError(f"a covariance needs finite values, but inf is in {columns}")
        # A dependency among float32 columns holds only to their rounding, which enters a variance squared.
        noise = 4 * width * self._eps + (16 * self._eps_of(moments.origin)) ** 2
        return self._invert(Standardized(moments.correlation(), moments.deviation(), noise), allow_singular)

    def _eps_of(self, array: Array) -> float:
        is_float = self._xp.isdtype(array.dtype, "real floating")
        return max(self._eps, float(self._xp.finfo(array.dtype).eps)) if is_float else self._eps

    def _standardize(self, matrix: Array, argument: str) -> Standardized:
        xp, width, eps = self._xp, len(self._names), self._eps_of(matrix)
        if tuple(matrix.shape[-2:]) != (width, width):
            shape = tuple(matrix.shape)
            raise ValueError(f"{argument} must be {width} × {width} to match the columns, got shape {shape}")
        matrix = xp.astype(matrix, self._dtype)
        diagonal = diagonal_of(xp, matrix)[..., None, :]
        requirement = f"{argument} must be symmetric and positive definite"
        if self._backend.is_true(xp.any(~xp.isfinite(matrix)) | xp.any(diagonal < 0)):
            raise ValueError(f"{requirement}, but has a negative diagonal, NaN or inf")
        scale = xp.sqrt(detached(diagonal))  # any scale would do, and the root has no slope at 0
        divisor = nonzero_scale(xp, scale)
        correlation = matrix / divisor / divisor.mT
        # An inverse that was computed is symmetric only as far as its condition allowed.
        is_asymmetric = xp.any(xp.abs(correlation - correlation.mT) > math.sqrt(eps))
        if self._backend.is_true(is_asymmetric):
            raise ValueError(f"{requirement}, but it is not symmetric")
        correlation = self._nan_if_unchecked(is_asymmetric, correlation)
        return Standardized((correlation + correlation.mT) / 2, scale, 4 * width * eps)

    def _eigenpairs(self, matrix: Standardized, argument: str) -> tuple[Array, Array]:
        """As constants, since eigenvectors have no derivative where eigenvalues are equal."""
        values, vectors = self._xp.linalg.eigh(detached(matrix.correlation))
        is_indefinite = self._xp.any(values < -8 * matrix.noise)
        if self._backend.is_true(is_indefinite):
            raise ValueError(f"{argument} must be symmetric and positive definite, but it has a negative eigenvalue")
        return values[..., None, :], self._nan_if_unchecked(is_indefinite, vectors)

    def _nan_if_unchecked(self, is_bad: Array, values: Array) -> Array:
        """Under `jit`, where a check cannot raise."""
        return values if self._backend.can_read_values else self._xp.where(is_bad, math.nan, values)

    def _change(self, matrix: Standardized) -> Array:
        """Zeros that have the derivatives of the matrix."""
        return matrix.correlation - detached(matrix.correlation)

    def _inverse_root_near_identity(self, change: Array) -> Array:
        """R, with R·Rᵀ the inverse of I + change. It is I in value, and gives a constant factor its derivatives."""
        xp = self._xp
        identity = xp.eye(len(self._names), dtype=self._dtype, device=self._backend.device)
        change = xp.where(xp.isnan(change), 0.0, change)  # which a factorization may refuse
        return xp.linalg.inv(xp.linalg.cholesky(identity + (change + change.mT) / 2)).mT

    def _invert(self, covariance: Standardized, allow_singular: bool) -> Array:
        xp = self._xp
        values, vectors = self._eigenpairs(covariance, "cov")
        is_zero = values <= covariance.noise
        if not allow_singular and self._backend.is_true(xp.any(is_zero)):
            is_involved = xp.any(is_zero & (xp.abs(vectors) > _MIN_PART_IN_DEPENDENCY), axis=-1)
            columns = columns_where(xp, is_involved, self._names)
            raise ValueError(
                f"the covariance is singular, through constant or dependent {columns}: "
                "drop one, or pass allow_singular=True to measure within the data's subspace"
            )
        if not (allow_singular or self._backend.can_read_values):
            vectors = xp.where(xp.any(is_zero, axis=-1, keepdims=True), math.nan, vectors)
        # A direction with no variance is given a minute one, so that leaving it counts. That is far enough above the
        # noise that the rounding of rows within the subspace adds nothing.
        least_variance = max(covariance.noise**0.5 / 100, covariance.noise)
        scale = xp.where(covariance.scale == 0, covariance.noise**0.5, covariance.scale)
        factor = vectors / xp.sqrt(xp.where(is_zero, least_variance, values))
        if self._backend.needs_gradients:
            change = factor.mT @ self._change(covariance) @ factor
            change = xp.where(is_zero & is_zero.mT, 0.0, change)  # the minute variances are constants
            factor = factor @ self._inverse_root_near_identity(change)
        return factor / scale.mT
