"""Cut variables, held as rows, into bins of about equal frequency."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpuprox._numerics.ranks import run_starts
from gpuprox._types import Array, widest_float

_MOST_COMPARED_CUTS = 24  # beyond this, a binary search is quicker


def equipartition(engine: Any, run_at: Callable[[Array], tuple[Array, Array]], n: Array, bins: int) -> Array:
    """The inner edges of at most `bins` runs of sorted places. Those not needed are `n`, which has one column.

    `run_at(places)` gives the bounds of the groups that must stay whole. Each run aims at an equal share of what is
    left, and takes a group unless that leaves it at least as far from its aim.
    """
    xp, opened, edges = engine.xp, n * 0, []
    for left in range(bins, 1, -1):
        first, end = run_at(xp.clip(xp.minimum(opened + (n - opened) // left, n - 1), min=0))
        before = (first > opened) & ((first + end - 2 * opened) * left >= 2 * (n - opened))
        opened = xp.minimum(xp.where(before, first, end), n)
        edges.append(opened)
    return xp.concat(edges or [n[..., :0]], axis=-1)


def between(engine: Any, below: Array, above: Array) -> Array:
    """A cut with below ≤ cut < above: the midpoint, if one exists."""
    xp, wide = engine.xp, widest_float(engine.xp, engine.device)
    below, above = xp.astype(below, wide), xp.astype(above, wide)
    middle = below / 2 + above / 2
    return xp.where((middle >= below) & (middle < above), middle, below)


def cuts_at(engine: Any, ordered: Array, edges: Array, n: Array) -> Array:
    """The values that part sorted rows at these edges, with inf for an edge that parts nothing."""
    xp = engine.xp
    below, above = (
        xp.take_along_axis(ordered, xp.clip(edges - k, min=0, max=ordered.shape[-1] - 1), axis=-1) for k in (1, 0)
    )
    return xp.where((edges > 0) & (edges < n), between(engine, below, above), math.inf)


def sorted_present(engine: Any, rows: Array) -> tuple[Array, Array]:
    """Each row in order, with NaN last, and its number of other values."""
    xp = engine.xp
    ordered = xp.sort(rows, axis=-1, stable=False)
    gaps = xp.isnan(ordered[:, -1:] if engine.eager and not bool(xp.any(xp.isnan(ordered[:, -1]))) else ordered)
    return ordered, rows.shape[-1] - xp.sum(xp.astype(gaps, engine.index), axis=-1, keepdims=True)


def frequency_cuts(engine: Any, rows: Array, bins: int) -> Array:
    """`bins` − 1 ascending cuts for each row, padded with inf. A row of few distinct values is cut between them all."""
    xp, (ordered, n) = engine.xp, sorted_present(engine, rows)

    def count(flags: Array) -> Array:
        return xp.astype(xp.count_nonzero(flags, axis=-1, keepdims=True), engine.index, copy=False)

    def run_at(places: Array) -> tuple[Array, Array]:
        steps = xp.asarray([-1, 0, 1], dtype=engine.index, device=engine.device)
        near = xp.take_along_axis(ordered, xp.clip(places + steps, min=0, max=rows.shape[-1] - 1), axis=-1)
        if engine.eager and bool(xp.all(near[:, 1:] != near[:, :-1])):
            return places, places + 1
        return count(ordered < near[:, 1:2]), count(ordered <= near[:, 1:2])

    edges = equipartition(engine, run_at, n, min(bins, rows.shape[-1]))
    few = count(run_starts(xp, ordered)) - (rows.shape[-1] - n) <= bins
    if not engine.eager or bool(xp.any(few)):
        ends = [n * 0]
        for _ in range(edges.shape[-1]):
            ends.append(run_at(xp.clip(ends[-1], max=rows.shape[-1] - 1))[1])
            ends[-1] = xp.maximum(ends[-1], ends[-2])
        edges = xp.where(few, xp.concat(ends, axis=-1)[:, 1:], edges)
    return cuts_at(engine, ordered, edges, n)


def bin_numbers(engine: Any, columns: Array, cuts: Array) -> Array:
    """How many of its column's cuts lie below each value. `cuts` has a row for each column."""
    xp = engine.xp
    if xp.isdtype(columns.dtype, "real floating") and columns.dtype != cuts.dtype:  # round down, to compare as they are
        narrow = xp.astype(cuts, columns.dtype)
        cuts = xp.where(narrow > cuts, xp.nextafter(narrow, xp.full_like(narrow, -math.inf)), narrow)
    columns = xp.astype(columns, cuts.dtype, copy=False)
    if cuts.shape[-1] > _MOST_COMPARED_CUTS:
        found = [xp.searchsorted(cuts[k, :], columns[:, k] * 1) for k in range(cuts.shape[0])]
        return xp.astype(xp.stack(found, axis=-1), xp.int32)
    numbers = xp.zeros(columns.shape, dtype=xp.int8, device=engine.device)
    for k in range(cuts.shape[-1]):
        numbers += xp.astype(columns > cuts[:, k] * 1, xp.int8)
    return numbers
