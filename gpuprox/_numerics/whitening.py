"""Factor a covariance so that Euclidean distances of the transformed rows are Mahalanobis distances."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuprox._messages import listed
from gpuprox._numerics.moments import Moments
from gpuprox._pairwise.context import Context
from gpuprox._types import Array, Namespace

_INVOLVED = 1e-3  # a column's least part in a dependency, for it to be named


class Standardized(NamedTuple):
    """A symmetric matrix as `scale`·`correlation`·`scale`, so that units cannot make it look singular."""

    correlation: Array
    scale: Array  # one row
    noise: float  # eigenvalues of `correlation` up to this are rounding


def columns_where(xp: Namespace, flags: Array, names: Sequence[Any]) -> str:
    """The columns that are flagged in any batch, in words."""
    flagged = xp.any(xp.reshape(flags, (-1, flags.shape[-1])), axis=0)
    return listed("column", [names[int(k)] for k in xp.nonzero(flagged)[0]])


def standardize_given(context: Context, given: Any, argument: str) -> Standardized:
    xp, width = context.xp, len(context.names)
    matrix = context.operand(given, argument)
    eps = float(xp.finfo(matrix.dtype).eps) if xp.isdtype(matrix.dtype, "real floating") else 0.0
    matrix = xp.astype(matrix, context.wide)
    if tuple(matrix.shape[-2:]) != (width, width):
        raise ValueError(f"{argument} must be {width} × {width} to match the columns, got shape {tuple(matrix.shape)}")
    diagonal = xp.linalg.diagonal(matrix)[..., None, :]
    if context.holds(xp.any(~xp.isfinite(matrix)) | xp.any(diagonal < 0)):
        raise ValueError(f"{argument} must be symmetric and positive definite, but has a negative diagonal, NaN or inf")
    scale = xp.sqrt(diagonal)
    divisor = xp.where(scale == 0, 1.0, scale)
    correlation, eps = matrix / divisor / divisor.mT, max(eps, float(xp.finfo(context.wide).eps))
    # An inverse that was computed is symmetric only as far as its condition allowed.
    if context.holds(xp.any(xp.abs(correlation - correlation.mT) > math.sqrt(eps))):
        raise ValueError(f"{argument} must be symmetric and positive definite, but it is not symmetric")
    return Standardized((correlation + correlation.mT) / 2, scale, 4 * width * eps)


def standardize_moments(context: Context, moments: Moments, allow_singular: bool) -> Standardized:
    xp, width = context.xp, len(context.names)
    least = 2 if allow_singular else width + 1
    if context.holds(xp.any(moments.count < least)):
        advice = "" if allow_singular else ": give more rows, or pass allow_singular=True"
        raise ValueError(
            f"too few rows: the covariance of {width} columns needs at least {least} complete rows, "
            f"got {int(xp.min(moments.count))}{advice}"
        )
    if context.holds(xp.any(infinite := ~xp.isfinite(moments.mean))):
        raise ValueError(
            f"a covariance needs finite values, but inf is in {columns_where(xp, infinite, context.names)}"
        )
    # A dependency among float32 columns holds only to their rounding, which enters a variance squared.
    given = moments.origin.dtype if xp.isdtype(moments.origin.dtype, "real floating") else context.wide
    noise = 4 * width * float(xp.finfo(context.wide).eps) + (16 * float(xp.finfo(given).eps)) ** 2
    return Standardized(moments.correlation(), moments.deviation(), noise)


def _spectrum(context: Context, matrix: Standardized, argument: str) -> tuple[Array, Array]:
    values, vectors = context.xp.linalg.eigh(matrix.correlation)
    if context.holds(context.xp.any(values < -8 * matrix.noise)):
        raise ValueError(f"{argument} must be symmetric and positive definite, but it has a negative eigenvalue")
    return values[..., None, :], vectors


def _wants_cholesky(context: Context, positive: Array) -> bool:
    """Eigenvectors have no gradient where eigenvalues are equal, as they are in an identity matrix."""
    return context.route.engine.gradients and not context.holds(context.xp.any(~positive))


def from_precision(context: Context, precision: Standardized) -> Array:
    values, vectors = _spectrum(context, precision, "VI")
    if _wants_cholesky(context, values > precision.noise):
        return precision.scale.mT * context.xp.linalg.cholesky(precision.correlation)
    return precision.scale.mT * vectors * context.xp.sqrt(context.xp.clip(values, min=0))


def from_covariance(context: Context, covariance: Standardized, allow_singular: bool) -> Array:
    """W with W·Wᵀ the inverse. A direction with no variance is given a minute one, so that leaving it counts."""
    xp = context.xp
    values, vectors = _spectrum(context, covariance, "cov")
    flat = values <= covariance.noise
    if not allow_singular and context.holds(xp.any(flat)):
        involved = xp.any(flat & (xp.abs(vectors) > _INVOLVED), axis=-1)
        raise ValueError(
            f"the covariance is singular, through constant or dependent {columns_where(xp, involved, context.names)}: "
            "drop one, or pass allow_singular=True to measure within the data's subspace"
        )
    if _wants_cholesky(context, ~flat) and (context.route.engine.eager or not allow_singular):
        factor = xp.linalg.inv(xp.linalg.cholesky(covariance.correlation)).mT / covariance.scale.mT
        return xp.where(xp.any(flat, axis=-1, keepdims=True), math.nan, factor)
    # Far enough above the noise that rounding of rows within the subspace adds nothing.
    floor = max(covariance.noise**0.5 / 100, covariance.noise)
    scale = xp.where(covariance.scale == 0, covariance.noise**0.5, covariance.scale)
    return vectors / xp.sqrt(xp.where(flat, floor, values)) / scale.mT
