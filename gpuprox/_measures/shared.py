"""Small formulas that several families use."""

from __future__ import annotations

from typing import Any

from gpuprox._types import Array, DType, Namespace


def ratio(xp: Namespace, part: Array, whole: Array) -> Array:
    """part / whole, where a whole of 0 has a part of 0, and the answer is 0."""
    return part / xp.where(whole == 0, 1, whole)


def shrink(xp: Namespace, size: Array) -> Array:
    """A factor that brings a magnitude close to 1, and is itself a normal number."""
    tiny = float(xp.finfo(size.dtype).tiny)
    return 1 / xp.clip(size, tiny, 1 / tiny)


def range_factors(xp: Namespace, sizes: Array, dtype: DType) -> Array:
    """Powers of two that move sizes away from the ends of the dtype's range, and 1 for the other sizes.

    The reciprocal of a size near the largest float is subnormal, and CuPy and JAX flush it to zero. That of a size
    near the smallest overflows.
    """
    limits = xp.finfo(dtype)
    step = float(limits.eps)
    ones = xp.ones_like(sizes)
    is_tiny = (sizes > 0) & (sizes < float(limits.smallest_normal) / step)
    factors = xp.where(is_tiny, ones / step, ones)
    return xp.where(sizes > float(limits.max) * step, ones * step, factors)


def by_largest_value(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    """A `rescale` for measures that a common factor leaves unchanged."""
    unit = xp.maximum(over.max(xp.abs(a)), over.max(xp.abs(b)))
    return a / unit, b / unit, unit


def by_largest_difference(xp: Namespace, a: Array, b: Array, over: Any) -> tuple[Array, ...]:
    """A `rescale` for norms of the difference."""
    half = 0.5 * a - 0.5 * b  # which cannot overflow
    unit = xp.minimum(2 * over.max(xp.abs(half)), float(xp.finfo(a.dtype).max))
    return 2 * (half / unit), xp.zeros_like(b), unit, unit
