"""Gower's measure for mixed attributes. Every kind is the same term, with its own operands."""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from gpuprox._measures.shared import range_factors
from gpuprox._messages import columns_where
from gpuprox._numerics.exact import difference
from gpuprox._numerics.moments import Extremes
from gpuprox._pairwise.context import FitContext
from gpuprox._types import Array, Namespace, bool_as_uint8, sign_of
from gpuprox.measure import SEMIMETRIC, Measure

KINDS = ("numeric", "ordinal", "nominal", "binary", "asymmetric", "ignore")
_RANGED = ("numeric", "ordinal")
_SAMPLED_ROWS = 24  # of the reference and of the queries, to estimate how many terms are capped
_MAX_CAPPED_SHARE, _MIN_CAPPED_TERMS = 0.05, 10  # from both of which on that is worth a warning


def _term(xp: Namespace, a: Array, b: Array, *, _scale: Array, _floor: Array) -> tuple[Array, Array]:
    # False for a missing value, and for two absences of an asymmetric attribute.
    comparable = a + b > _floor
    apart = xp.abs(xp.where(comparable, a - b, 0)) * _scale
    return xp.where(apart < 1, apart, 1), comparable


def _share(xp: Namespace, part: Array, compared: Array, least: Array) -> Array:
    enough = compared >= least * (1 - 4 * float(xp.finfo(part.dtype).eps))
    return xp.where(enough, xp.clip(part / compared, 0, 1), math.nan)


def _is_overlap(*, min_overlap: float) -> bool:
    return (min_overlap >= 0) & (min_overlap <= 1)


def _check_overlap(*, min_overlap: float) -> None:
    if not _is_overlap(min_overlap=min_overlap):
        raise ValueError(f"min_overlap is a share of the weight, from 0 to 1, got {min_overlap}")


def _kinds(context: FitContext, given: Any) -> list[str]:
    kinds = context.by_column(given, "kinds", [column.kind for column in context.columns])
    for name, kind in zip(context.names, kinds):
        if kind not in KINDS:
            raise ValueError(f"kinds gives {kind!r} for column {name!r}: use one of {', '.join(map(repr, KINDS))}")
    return kinds


def _span(size: Any) -> float:
    """A range given as a number, a duration, or its two ends."""
    if isinstance(size, tuple | list) or getattr(size, "ndim", 0) == 1:
        if len(size) != 2 or any(isinstance(end, str) for end in size):
            raise TypeError(f"ranges takes a number, a duration, or two ends that are numbers or dates, got {size!r}")
        low, high = size
        size = high - low
    if type(size).__name__ == "timedelta64":
        return float(size / type(size)(1, "s"))
    return size.total_seconds() if isinstance(size, timedelta) else float(size)


def _row(context: FitContext, values: list[Any]) -> Array:
    dtype = context.xp.bool if type(values[0]) is bool else context.widest_float
    return context.xp.asarray([values], device=context.device, dtype=dtype)


def _fit(context: FitContext, *, kinds: Mapping[Any, str] | None = None, ranges: Any = None) -> dict[str, Any]:
    xp, names = context.xp, context.names
    column_kinds = _kinds(context, kinds)

    def is_of_kind(*wanted: str) -> Array:
        return _row(context, [kind in wanted for kind in column_kinds])

    is_counted = context.is_counted & ~is_of_kind("ignore")
    extremes = context.summary()
    is_fitted = is_counted
    if context.has_slopes_at_zero_weight:
        is_fitted = is_fitted | xp.isfinite(difference(xp, extremes.high, extremes.low))
    is_ranged = is_of_kind(*_RANGED) & is_fitted
    has_values = extremes.low <= extremes.high
    # Codes that are large integers are moved near 0 too, where a float holds them.
    is_shifted = is_ranged | is_of_kind("nominal") if xp.isdtype(extremes.low.dtype, "integral") else is_ranged
    origin = xp.where(is_shifted & has_values & xp.isfinite(extremes.low), extremes.low, xp.zeros_like(extremes.low))
    observed = xp.where(is_ranged & has_values, difference(xp, extremes.high, extremes.low), 0.0)
    given = context.by_column(ranges, "ranges", [column.declared_range for column in context.columns])
    stated = _row(context, [math.nan if size is None else _span(size) for size in given])
    is_stated = is_ranged & ~xp.isnan(stated)
    spans = xp.where(is_stated, stated, observed)
    is_bad = ~(xp.isfinite(spans) & (spans >= 0))

    def lacking_ranges() -> str:
        columns = columns_where(xp, is_bad, names)
        return f"gower needs a finite range, which is lacking for {columns}: give one in ranges"

    context.refuse(is_bad, lacking_ranges)

    largest = float(xp.finfo(context.compute_dtype).max)
    factors = range_factors(xp, spans, context.compute_dtype) / 2  # halved, so that no difference overflows
    sizes = spans * factors
    fitted = {
        "kinds": dict(zip(names, column_kinds)),
        "ranges": _ranges_by_name(context, spans, column_kinds) if context.has_names else spans[..., 0, :],
        "_origin": origin,
        "_factors": factors,
        "_infinity": largest / 4,
        "_presence": is_of_kind("asymmetric"),
        # With no range, any difference at all reaches the cap.
        "_scale": xp.where(sizes > 1 / largest, 1 / xp.where(sizes > 0, sizes, 1.0), largest),
        "_floor": _row(context, [0.0 if kind == "asymmetric" else -math.inf for kind in column_kinds]),
        "_counted": is_counted,
        "_fitted_ranges": xp.where(is_ranged & ~is_stated & has_values, spans, math.nan),
        "_sample": difference(xp, bool_as_uint8(xp, context.sample(_SAMPLED_ROWS)), origin),
    }
    if "ignore" in column_kinds:
        fitted["_weights"] = xp.astype(~is_of_kind("ignore"), context.widest_float)
    return fitted


def _ranges_by_name(context: FitContext, spans: Array, kinds: list[str]) -> dict[Any, float]:
    return {name: float(spans[0, k]) for k, name in enumerate(context.names) if kinds[k] in _RANGED}


def _encode(
    xp: Namespace, rows: Array, *, _origin: Array, _factors: Array, _infinity: float, _presence: Array
) -> Array:
    rows = difference(xp, rows, _origin)
    # A finite stand-in is beyond every range too, and is at 0 from itself.
    scaled = xp.where(xp.isinf(rows), sign_of(xp, rows) * _infinity, rows * _factors)
    return xp.where(_presence, xp.abs(sign_of(xp, rows)), scaled)


def _mostly_missing(xp: Namespace, rows: Array, is_counted: Array) -> tuple[str, Array]:
    missing = xp.count_nonzero(xp.isnan(rows) & is_counted, axis=-1)
    message = "rows that are mostly missing are near to everything, unless min_overlap is set"
    return message, 2 * missing > xp.count_nonzero(is_counted)


def _often_capped(xp: Namespace, rows: Array, origin: Array, ranges: Array, sample: Array) -> list[tuple[str, Array]]:
    """A reference of a few central rows, such as medoids, has ranges that are too narrow for the others."""
    some_rows = difference(xp, rows[..., :: 1 + rows.shape[-2] // _SAMPLED_ROWS, :], origin)
    apart = xp.abs(some_rows[..., :, None, :] - sample[..., None, :, :])
    limits = ranges[..., None, :]
    capped = int(xp.count_nonzero(apart > limits * (1 + 1e-9)))
    terms = int(xp.count_nonzero(~xp.isnan(apart + limits)))
    if capped < _MIN_CAPPED_TERMS or capped < _MAX_CAPPED_SHARE * terms:
        return []
    message = (
        "many Gower terms are capped at 1, since the ranges were fitted on a reference that is narrower than the "
        "queries: pass ranges, or fit Reference(all_rows, 'gower') and pass that as the metric. Beyond its ranges are"
    )
    shifted = difference(xp, rows, origin)
    return [(message, xp.any((shifted > ranges) | ((shifted < 0) & ~xp.isnan(ranges)), axis=-1))]


def _check_rows(
    xp: Namespace, rows: Array, argument: str, *, _counted: Array, _origin: Array, _fitted_ranges: Array, _sample: Array
) -> list[tuple[str, Array]]:
    rows = bool_as_uint8(xp, rows)
    return [_mostly_missing(xp, rows, _counted), *_often_capped(xp, rows, _origin, _fitted_ranges, _sample)]


gower = Measure(
    "gower",
    summarize=Extremes.of,
    fit=_fit,
    encode=_encode,
    check=_check_rows,
    term=_term,
    finish=lambda xp, apart, compared, *, min_overlap, width: _share(xp, apart, compared, min_overlap * width),
    similarity=lambda xp, apart, compared, *, min_overlap, width: _share(
        xp, compared - apart, compared, min_overlap * width
    ),
    parameters={"min_overlap": 0},
    variant=_check_overlap,
    allows=_is_overlap,
    grows=False,
    reflexive=True,
    reads="mixed",
    accepts=frozenset({"w", "omit", "gaps"}),
    formula="the mean over comparable attributes of |a − b| / range, or of a ≠ b",
    bounds=(0, 1),
    axioms=SEMIMETRIC,
    invariances=frozenset({"common_shift", "common_scale"}),
)
