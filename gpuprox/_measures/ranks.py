"""Ranks along the last axis."""

from __future__ import annotations

import math

from array_api_compat import device

from gpuprox._types import Array, Namespace, widest_float


def unsorted(xp: Namespace, values: Array, order: Array) -> Array:
    """Put values that follow an `argsort` back in their first places."""
    return xp.take_along_axis(values, xp.argsort(order, axis=-1, stable=False), axis=-1)


def run_starts(xp: Namespace, ordered: Array) -> Array:
    """Whether each sorted value differs from the one before it."""
    return xp.concat([xp.ones_like(ordered[..., :1], dtype=xp.bool), ordered[..., 1:] != ordered[..., :-1]], axis=-1)


def average_ranks(xp: Namespace, rows: Array) -> Array:
    """Ranks from 0, with equal values sharing their mean. NaN stays NaN."""
    where, width = device(rows), rows.shape[-1]
    rows = xp.astype(rows, xp.uint8) if rows.dtype == xp.bool else rows
    order = xp.argsort(rows, axis=-1, stable=False)
    starts = xp.astype(run_starts(xp, xp.take_along_axis(rows, order, axis=-1)), order.dtype)
    # With the runs of all rows numbered in turn, one search finds where each begins and ends.
    runs = xp.cumulative_sum(xp.reshape(starts, (-1,)))
    edges = xp.searchsorted(runs, xp.arange(1, runs.shape[0] + 2, dtype=runs.dtype, device=where))
    twice = xp.take(edges, runs - 1) % width + (xp.take(edges, runs) - 1) % width
    ranks = xp.astype(unsorted(xp, xp.reshape(twice, rows.shape), order), widest_float(xp, where)) / 2
    return xp.where(xp.isnan(rows), math.nan, ranks)
