"""Cut variables, held as rows, into bins of about equal frequency."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpuprox._backends.base import Backend
from gpuprox._numerics.ranks import run_starts
from gpuprox._types import Array, widest_float

_MAX_COMPARED_CUTS = 24  # beyond this, a binary search is quicker


def equipartition(backend: Backend, run_at: Callable[[Array], tuple[Array, Array]], n: Array, bins: int) -> Array:
    """The inner edges of at most `bins` runs of sorted places. Those not needed are `n`, which has one column.

    `run_at(places)` gives the bounds of the groups that must stay whole. Each run aims at an equal share of what is
    left, and takes a group unless that leaves it at least as far from its aim.
    """
    xp = backend.xp
    opened = n * 0
    edges = []
    for bins_left in range(bins, 1, -1):
        first, end = run_at(xp.clip(xp.minimum(opened + (n - opened) // bins_left, n - 1), min=0))
        before = (first > opened) & ((first + end - 2 * opened) * bins_left >= 2 * (n - opened))
        opened = xp.minimum(xp.where(before, first, end), n)
        edges.append(opened)
    return xp.concat(edges or [n[..., :0]], axis=-1)


def between(backend: Backend, below: Array, above: Array) -> Array:
    """A cut with below ≤ cut < above: the midpoint, if one exists."""
    xp = backend.xp
    dtype = widest_float(xp, backend.device)
    below = xp.astype(below, dtype)
    above = xp.astype(above, dtype)
    middle = below / 2 + above / 2
    return xp.where((middle >= below) & (middle < above), middle, below)


def cuts_at(backend: Backend, ordered: Array, edges: Array, n: Array) -> Array:
    """The values that part sorted rows at these edges, with inf for an edge that parts nothing."""
    xp = backend.xp
    last = ordered.shape[-1] - 1
    below = xp.take_along_axis(ordered, xp.clip(edges - 1, min=0, max=last), axis=-1)
    above = xp.take_along_axis(ordered, xp.clip(edges, min=0, max=last), axis=-1)
    return xp.where((edges > 0) & (edges < n), between(backend, below, above), math.inf)


def sorted_present(backend: Backend, rows: Array) -> tuple[Array, Array]:
    """Each row in order, with NaN last, and its number of other values."""
    xp = backend.xp
    ordered = xp.sort(rows, axis=-1, stable=False)
    is_missing = xp.isnan(ordered[:, -1:])
    if backend.may_be_true(xp.any(is_missing)):
        is_missing = xp.isnan(ordered)
    return ordered, rows.shape[-1] - xp.sum(xp.astype(is_missing, backend.index_dtype), axis=-1, keepdims=True)


def frequency_cuts(backend: Backend, rows: Array, bins: int) -> Array:
    """`bins` − 1 ascending cuts for each row, padded with inf. A row of few distinct values is cut between them all."""
    xp = backend.xp
    ordered, n = sorted_present(backend, rows)

    def count(flags: Array) -> Array:
        return xp.astype(xp.count_nonzero(flags, axis=-1, keepdims=True), backend.index_dtype, copy=False)

    def run_at(places: Array) -> tuple[Array, Array]:
        steps = xp.asarray([-1, 0, 1], dtype=backend.index_dtype, device=backend.device)
        near = xp.take_along_axis(ordered, xp.clip(places + steps, min=0, max=rows.shape[-1] - 1), axis=-1)
        if backend.is_true(xp.all(near[:, 1:] != near[:, :-1])):
            return places, places + 1
        return count(ordered < near[:, 1:2]), count(ordered <= near[:, 1:2])

    edges = equipartition(backend, run_at, n, min(bins, rows.shape[-1]))
    has_few_values = count(run_starts(xp, ordered)) - (rows.shape[-1] - n) <= bins
    if backend.may_be_true(xp.any(has_few_values)):
        ends = [n * 0]
        for _ in range(edges.shape[-1]):
            ends.append(run_at(xp.clip(ends[-1], max=rows.shape[-1] - 1))[1])
            ends[-1] = xp.maximum(ends[-1], ends[-2])
        edges = xp.where(has_few_values, xp.concat(ends, axis=-1)[:, 1:], edges)
    return cuts_at(backend, ordered, edges, n)


def bin_numbers(backend: Backend, columns: Array, cuts: Array) -> Array:
    """How many of its column's cuts lie below each value. `cuts` has a row for each column."""
    xp = backend.xp
    if xp.isdtype(columns.dtype, "real floating") and columns.dtype != cuts.dtype:  # round down, to compare as they are
        narrow = xp.astype(cuts, columns.dtype)
        cuts = xp.where(narrow > cuts, xp.nextafter(narrow, xp.full_like(narrow, -math.inf)), narrow)
    columns = xp.astype(columns, cuts.dtype, copy=False)
    if cuts.shape[-1] > _MAX_COMPARED_CUTS:
        found = [xp.searchsorted(cuts[k, :], columns[:, k] * 1) for k in range(cuts.shape[0])]
        return xp.astype(xp.stack(found, axis=-1), xp.int32)
    numbers = xp.zeros(columns.shape, dtype=xp.int8, device=backend.device)
    for k in range(cuts.shape[-1]):
        numbers += xp.astype(columns > cuts[:, k] * 1, xp.int8)
    return numbers
