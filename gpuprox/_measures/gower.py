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
from gpuprox._types import Array, Namespace
from gpuprox.measure import SEMIMETRIC, Measure

KINDS = ("numeric", "ordinal", "nominal", "binary", "asymmetric", "ignore")
_RANGED = ("numeric", "ordinal")


def _term(xp: Namespace, a: Array, b: Array, *, _scale: Array, _floor: Array) -> tuple[Array, Array]:
    # False for a missing value, and for two absences of an asymmetric attribute.
    comparable = a + b > _floor
    apart = xp.abs(xp.where(comparable, a - b, 0)) * _scale
    return xp.where(apart < 1, apart, 1), comparable


def _share(xp: Namespace, part: Array, compared: Array, least: Array) -> Array:
    enough = compared >= least * (1 - 4 * float(xp.finfo(part.dtype).eps))
    return xp.where(enough, xp.clip(part / compared, 0, 1), math.nan)


def _check_overlap(*, min_overlap: float) -> None:
    if not 0 <= min_overlap <= 1:
        raise ValueError(f"min_overlap is a share of the weight, from 0 to 1, got {min_overlap}")


def _kinds(context: FitContext, given: Any) -> list[str]:
    kinds = context.by_column(given, "kinds", [column.kind for column in context.columns])
    for name, kind in zip(context.names, kinds):
        if kind not in KINDS:
            raise ValueError(f"kinds gives {kind!r} for column {name!r}: use one of {', '.join(map(repr, KINDS))}")
    return kinds


def _span(size: Any) -> float:
    """A range given as a number, a duration, or its two ends."""
    size = size[1] - size[0] if isinstance(size, tuple | list) else size
    if type(size).__name__ == "timedelta64":
        return float(size / type(size)(1, "s"))
    return size.total_seconds() if isinstance(size, timedelta) else float(size)


def _fit(context: FitContext, *, kinds: Mapping[Any, str] | None = None, ranges: Any = None) -> dict[str, Any]:
    xp, names, declared = context.xp, context.names, _kinds(context, kinds)

    def row(values: list[Any]) -> Array:
        return xp.asarray(
            [values], device=context.device, dtype=xp.bool if type(values[0]) is bool else context.widest_float
        )

    extremes, ranged = context.summary(), row([kind in _RANGED for kind in declared])
    empty = extremes.low > extremes.high
    whole = xp.isdtype(extremes.low.dtype, "integral")
    shifted = row([kind in _RANGED or (whole and kind == "nominal") for kind in declared])
    origin = xp.where(shifted & ~empty, extremes.low, xp.zeros_like(extremes.low))
    observed = xp.where(empty | ~ranged, 0.0, difference(xp, extremes.high, origin))
    given = context.by_column(ranges, "ranges", [column.declared_range for column in context.columns])
    stated = row([math.nan if size is None else _span(size) for size in given])
    spans = xp.where(xp.isnan(stated) | ~ranged, observed, stated)
    if context.is_true(xp.any(bad := ~(xp.isfinite(spans) & (spans >= 0)))):
        raise ValueError(f"gower needs a finite range, which is lacking for {columns_where(xp, bad, names)}")
    largest = float(xp.finfo(context.compute_dtype).max)
    factors = range_factors(xp, spans, context.compute_dtype) / 2  # halved, so that no difference overflows
    sizes = spans * factors
    fitted = {
        "kinds": dict(zip(names, declared)),
        "ranges": spans[..., 0, :],
        "_origin": origin,
        "_factors": factors,
        "_presence": row([kind == "asymmetric" for kind in declared]),
        # With no range, any difference at all reaches the cap.
        "_scale": xp.where(sizes > 1 / largest, 1 / xp.where(sizes > 0, sizes, 1.0), largest),
        "_floor": row([0.0 if kind == "asymmetric" else -math.inf for kind in declared]),
        "_counted": row([kind != "ignore" for kind in declared]),
    }
    return fitted | ({"_weights": row([float(kind != "ignore") for kind in declared])} if "ignore" in declared else {})


def _encode(xp: Namespace, rows: Array, *, _origin: Array, _factors: Array, _presence: Array) -> Array:
    rows = difference(xp, rows, _origin)
    return xp.where(_presence, xp.abs(xp.sign(rows)), rows * _factors)


def _mostly_missing(xp: Namespace, rows: Array, argument: str, *, _counted: Array) -> tuple[str, Array]:
    gaps = xp.count_nonzero(xp.isnan(rows) & _counted, axis=-1)
    message = "rows that are mostly missing are near to everything, unless min_overlap is set"
    return message, 2 * gaps > xp.count_nonzero(_counted)


gower = Measure(
    "gower",
    summarize=Extremes.of,
    fit=_fit,
    encode=_encode,
    check=_mostly_missing,
    term=_term,
    finish=lambda xp, apart, compared, *, min_overlap, width: _share(xp, apart, compared, min_overlap * width),
    similarity=lambda xp, apart, compared, *, min_overlap, width: _share(
        xp, compared - apart, compared, min_overlap * width
    ),
    parameters={"min_overlap": 0},
    variant=_check_overlap,
    grows=False,
    reflexive=True,
    reads="mixed",
    accepts=frozenset({"w", "omit", "gaps"}),
    formula="the mean over comparable attributes of |a − b| / range, or of a ≠ b",
    bounds=(0, 1),
    axioms=SEMIMETRIC,
    invariances=frozenset({"common_shift", "common_scale"}),
)
