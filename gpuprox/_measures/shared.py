"""Small formulas that several families use."""

from __future__ import annotations

from typing import Any

from gpuprox._types import Array, Namespace


def ratio(xp: Namespace, part: Array, whole: Array) -> Array:
    """part / whole, where a whole of 0 has a part of 0, and the answer is 0."""
    return part / xp.where(whole == 0, 1, whole)


def shrink(xp: Namespace, size: Array) -> Array:
    """A factor that brings a magnitude close to 1, and is itself a normal number."""
    tiny = float(xp.finfo(size.dtype).tiny)
    return 1 / xp.clip(size, tiny, 1 / tiny)


def by_largest_value(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    """A `rescale` for measures that a common factor leaves unchanged."""
    unit = xp.maximum(over.max(xp.abs(a)), over.max(xp.abs(b)))
    return a / unit, b / unit, unit, 1


def by_largest_difference(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    """A `rescale` for norms of the difference."""
    unit = over.max(xp.abs(a - b))
    return (a - b) / unit, xp.zeros_like(b), unit, unit
