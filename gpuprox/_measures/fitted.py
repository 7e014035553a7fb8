"""Euclidean distances in units that are fitted to the reference set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gpuprox._measures.minkowski import euclidean, sqeuclidean
from gpuprox._measures.shared import range_factors
from gpuprox._messages import columns_where
from gpuprox._numerics.exact import difference
from gpuprox._numerics.moments import Moments
from gpuprox._pairwise.context import FitContext
from gpuprox._types import Array, Namespace, bool_as_uint8
from gpuprox.measure import Measure

_SAMPLED_ROWS = 63
_SHIFTS_AND_SCALES = frozenset({"common_shift", "common_scale"})


def _is_usable(xp: Namespace, deviation: Array) -> Array:
    return (deviation > 0) & xp.isfinite(deviation)


def _fit_variances(context: FitContext, *, V: Any = None) -> dict[str, Any]:
    xp, names = context.xp, context.names
    if V is None:
        moments = context.summary()
        context.refuse(
            (moments.count < 2) & context.is_counted,
            lambda: "too few rows: seuclidean needs at least 2 values in each reference column, or else V",
        )
        variance, deviation = moments.covariance(), moments.deviation()
    else:
        variance = xp.astype(context.per_column(V, "V"), context.widest_float)[None, :]
        deviation = xp.sqrt(xp.clip(variance, min=0))
    is_fitted = context.is_counted
    if context.has_slopes_at_zero_weight:
        is_fitted = is_fitted | _is_usable(xp, deviation)
    deviation = xp.where(is_fitted, deviation, 1.0)
    is_bad = ~_is_usable(xp, deviation)
    context.refuse(
        is_bad,
        lambda: (
            f"seuclidean needs a positive, finite variance, which {'V' if V is not None else 'the reference'} "
            f"lacks for {columns_where(xp, is_bad, names)}: drop constant columns, or give V"
        ),
    )
    factors = range_factors(xp, deviation, context.compute_dtype)
    fitted = {"variance": variance[..., 0, :], "_scale": 1 / (deviation * factors)}
    # The factors cost a multiplication for each term, so they are left out where they are all 1.
    is_ordinary = context.is_true(xp.all(factors == 1))
    return fitted if is_ordinary else fitted | {"_factors": factors}


def _standardized_square(xp: Namespace, a: Array, b: Array, *, _scale: Array, _factors: Array = 1) -> Array:
    return ((a - b) * _factors * _scale) ** 2


def _by_largest_standardized(
    xp: Namespace, a: Array, b: Array, over: Any, *, _scale: Array, _factors: Array = 1
) -> tuple[Array, ...]:
    half = 0.5 * a - 0.5 * b  # which cannot overflow
    unit = over.max(xp.abs(half * _factors * _scale))
    return half / unit, xp.zeros_like(b), unit, unit, 2


seuclidean = Measure(
    "seuclidean",
    summarize=partial(Moments.of, full=False),
    fit=_fit_variances,
    term=_standardized_square,
    finish=euclidean.finish,
    rescale=_by_largest_standardized,
    formula="√Σ (a − b)² / variance",
    axioms=euclidean.axioms,
    invariances=_SHIFTS_AND_SCALES,
)


def _finite_or_zero(xp: Namespace, values: Array) -> Array:
    return xp.where(xp.isfinite(values), values, xp.zeros_like(values))


def _fit_covariance(
    context: FitContext, *, VI: Any = None, cov: Any = None, allow_singular: bool = False
) -> dict[str, Any]:
    if VI is not None and cov is not None:
        raise ValueError("give VI or cov, not both")
    xp, whitener = context.xp, context.whitener()
    if VI is None and cov is None and context.row_count:
        whitener.check_row_count(context.row_count, allow_singular)
    moments = context.summary()
    fitted = {
        "mean": moments.centre[..., 0, :],
        "_mean_origin": _finite_or_zero(xp, moments.origin),
        "_mean_offset": _finite_or_zero(xp, moments.unit * moments.mean),
        "_origin": _finite_or_zero(xp, _median_row(context)),
    }
    if VI is not None:
        return fitted | {"_whitening": whitener.of_precision(context.operand(VI, "VI"))}
    if cov is None:
        return fitted | {"covariance": moments.covariance(), "_whitening": whitener.of_moments(moments, allow_singular)}
    covariance = context.operand(cov, "cov")
    return fitted | {"covariance": covariance, "_whitening": whitener.of_covariance(covariance, allow_singular)}


def _median_row(context: FitContext) -> Array:
    """Any origin gives the same distances, but one among the rows is most exact. No outlier moves this one."""
    xp = context.xp
    sample = bool_as_uint8(xp, context.sample(_SAMPLED_ROWS))
    if not sample.shape[-2]:
        return xp.zeros((1, sample.shape[-1]), dtype=sample.dtype, device=context.device)
    middle = (sample.shape[-2] - 1) // 2
    return xp.sort(sample, axis=-2)[..., middle : middle + 1, :]


def _whiten(xp: Namespace, rows: Array, *, _origin: Array, _whitening: Array, product: Callable[..., Array]) -> Array:
    return product(difference(xp, rows, _origin), _whitening.mT)


_WHITENED: dict[str, Any] = {
    "summarize": partial(Moments.of, full=True),
    "fit": _fit_covariance,
    "encode": _whiten,
    "needs_float64": True,
    "accepts": frozenset(),
    "aliases": (),
    "invariances": _SHIFTS_AND_SCALES,
}
mahalanobis = replace(euclidean, name="mahalanobis", formula="√((a − b)ᵀ Σ⁻¹ (a − b))", **_WHITENED)
sqmahalanobis = replace(sqeuclidean, name="sqmahalanobis", formula="(a − b)ᵀ Σ⁻¹ (a − b)", **_WHITENED)
