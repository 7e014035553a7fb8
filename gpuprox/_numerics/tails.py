"""Tails of the distributions that give p-values, on the host. Each keeps its relative accuracy however small it is."""

from __future__ import annotations

import math

import numpy as np

from gpuprox._ranges import blocks_of

_BLOCK = 2**14  # values at a time, so that the many passes over them stay in the cache
_CONVERGED = 1e-15
_MAX_STEPS = 500
_MAX_SERIES_SQUARE = 6  # of a t-statistic, about. Beyond it the tail is small, and one less the series loses digits
_MIN_ASYMPTOTIC_HALF = 100  # from here a series gives a ratio of gammas more exactly than their logarithms do


def normal_tail(z: np.ndarray) -> np.ndarray:
    """The chance that a standard normal value exceeds each of these."""
    return np.fromiter(map(math.erfc, (z / math.sqrt(2)).data), float, z.size) / 2


def correlation_tail(r: np.ndarray, n: np.ndarray | int) -> np.ndarray:
    """The chance that Pearson's correlation of n independent normal pairs is at least this large in size.

    It is that of Student's t with n − 2 degrees of freedom: the incomplete beta function I(1 − r²; n/2 − 1, 1/2).
    """
    sizes = np.abs(r).astype(float)
    halves = np.broadcast_to(np.maximum(n / 2 - 1, 0.5), r.shape)
    p = np.empty(r.shape)
    for start, stop in blocks_of(r.size, _BLOCK):
        p[start:stop] = _beta_tail(sizes[start:stop], halves[start:stop])
    return np.where(np.less(n, 3), 1.0, p)  # two points always lie on a line


def _log_gamma_ratio(a: float) -> float:
    """log Γ(a + 1/2) − log Γ(a)."""
    if a < _MIN_ASYMPTOTIC_HALF:
        return math.lgamma(a + 0.5) - math.lgamma(a)
    return math.log(a) / 2 - 1 / (8 * a) + 1 / (192 * a**3) - 1 / (640 * a**5)


def _beta_tail(r: np.ndarray, a: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(a, return_inverse=True)
    log_ratios = np.array(list(map(_log_gamma_ratio, distinct)))[places]
    with np.errstate(divide="ignore"):
        factor = r * np.exp(log_ratios + a * (np.log1p(-r) + np.log1p(r))) / math.sqrt(math.pi)
    square = r * r
    is_small = (2 * a * square < _MAX_SERIES_SQUARE) & (square < 0.25)
    is_large = ~is_small
    p = np.empty_like(r)
    p[is_small] = 1 - 2 * factor[is_small] * _series(square[is_small], a[is_small])
    p[is_large] = factor[is_large] / a[is_large] * _continued_fraction(1 - square[is_large], a[is_large])
    return p


def _series(square: np.ndarray, a: np.ndarray) -> np.ndarray:
    """The hypergeometric function F(a + 1/2, 1; 3/2; r²)."""
    term = np.ones_like(square)
    total = np.ones_like(square)
    for k in range(_MAX_STEPS):
        term *= (a + (k + 0.5)) * square / (k + 1.5)
        total += term
        if term.max(initial=0) < _CONVERGED:
            break
    return total


def _continued_fraction(x: np.ndarray, a: np.ndarray) -> np.ndarray:
    """That of I(x; a, 1/2), by Lentz's method."""
    numerator = np.ones_like(x)
    denominator = 1 / (1 - (a + 0.5) * x / (a + 1))
    value = denominator.copy()
    for m in range(1, _MAX_STEPS):
        even = m * (0.5 - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + m + 0.5) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for coefficient in (even, odd):
            denominator = 1 / (1 + coefficient * denominator)
            numerator = 1 + coefficient / numerator
            change = numerator * denominator
            value *= change
        # Near x = 1 the terms cancel, which limits how near to 1 the change can come.
        if not np.any(np.abs(change - 1) * (1 - x) > _CONVERGED):
            break
    return value
