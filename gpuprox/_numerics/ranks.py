"""Order, ties and ranks along the last axis."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gpuprox._types import Array, Namespace, countable, widest_float


def run_starts(xp: Namespace, ordered: Array) -> Array:
    """Whether each sorted value differs from the one before it."""
    return xp.concat([xp.ones_like(ordered[..., :1], dtype=xp.bool), ordered[..., 1:] != ordered[..., :-1]], axis=-1)


def run_bounds(engine: Any, starts: Array) -> tuple[Array, Array]:
    """For each place, where its run begins and where it ends."""
    xp, width = engine.xp, starts.shape[-1]
    if engine.eager and bool(xp.all(starts)):
        first = xp.zeros(starts.shape, dtype=engine.index, device=engine.device) + engine.arange(width)
        return first, first + 1
    flat = xp.reshape(starts, (-1,))
    runs = xp.cumulative_sum(xp.astype(flat, engine.index))
    edges = xp.nonzero(flat)[0] if engine.eager else xp.searchsorted(runs, 1 + engine.arange(flat.shape[0]))
    edges = xp.astype(edges, engine.index, copy=False) % width
    following = xp.roll(edges, -1)
    first, end = (
        xp.reshape(xp.take(a, runs - 1), starts.shape) for a in (edges, xp.where(following == 0, width, following))
    )
    return first, end


class Sorted(NamedTuple):
    """The order of some rows and, for each place in that order, the bounds of its run of equal values."""

    order: Array
    first: Array
    end: Array

    @staticmethod
    def of(engine: Any, rows: Array) -> Sorted:
        xp = engine.xp
        rows = countable(xp, rows)
        order = xp.argsort(rows, axis=-1, stable=False)
        return Sorted(order, *run_bounds(engine, run_starts(xp, xp.sort(rows, axis=-1, stable=False))))


def average_ranks(xp: Namespace, rows: Array, *, engine: Any) -> Array:
    """Ranks from 1/2, with equal values sharing their mean. NaN stays NaN."""
    order, first, end = Sorted.of(engine, rows)
    ranks = xp.astype(engine.unsorted(first + end, order), widest_float(xp, engine.device)) / 2
    return xp.where(xp.isnan(rows), math.nan, ranks) if xp.isdtype(rows.dtype, "real floating") else ranks
