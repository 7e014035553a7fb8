"""Order, ties and ranks along the last axis."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._types import Array, Namespace, bool_as_uint8, widest_float


def run_starts(xp: Namespace, ordered: Array) -> Array:
    """Whether each sorted value differs from the one before it."""
    return xp.concat([xp.ones_like(ordered[..., :1], dtype=xp.bool), ordered[..., 1:] != ordered[..., :-1]], axis=-1)


def run_bounds(backend: Backend, is_start: Array) -> tuple[Array, Array]:
    """For each place, where its run begins and where it ends."""
    xp, width = backend.xp, is_start.shape[-1]
    if backend.is_true(xp.all(is_start)):
        first = xp.zeros(is_start.shape, dtype=backend.index_dtype, device=backend.device) + backend.arange(width)
        return first, first + 1
    flat = xp.reshape(is_start, (-1,))
    run_numbers = xp.cumulative_sum(xp.astype(flat, backend.index_dtype)) - 1
    if backend.can_read_values:
        starts = xp.nonzero(flat)[0]
    else:  # a shape cannot depend on values, so the list of runs is padded to the number of places
        starts = xp.searchsorted(run_numbers, backend.arange(flat.shape[0]))
    starts = xp.astype(starts, backend.index_dtype, copy=False) % width
    next_starts = xp.roll(starts, -1)
    ends = xp.where(next_starts == 0, width, next_starts)
    first, end = (xp.reshape(xp.take(of_runs, run_numbers), is_start.shape) for of_runs in (starts, ends))
    return first, end


class Sorted(NamedTuple):
    """The order of some rows and, for each place in that order, the bounds of its run of equal values."""

    order: Array
    first: Array
    end: Array

    @staticmethod
    def of(backend: Backend, rows: Array) -> Sorted:
        xp = backend.xp
        rows = bool_as_uint8(xp, rows)
        order = xp.argsort(rows, axis=-1, stable=False)
        return Sorted(order, *run_bounds(backend, run_starts(xp, xp.sort(rows, axis=-1, stable=False))))


def average_ranks(backend: Backend, rows: Array, weights: Array | None = None) -> Array:
    """Ranks from 1/2, with equal values sharing their mean. NaN stays NaN.

    With `weights`, one for each column, a value ranks as if it were repeated that often.
    """
    xp = backend.xp
    order, first, end = Sorted.of(backend, rows)
    if weights is not None:
        in_order = xp.reshape(xp.take(weights[0, :], xp.reshape(order, (-1,))), order.shape)
        weight_before = xp.cumulative_sum(in_order, axis=-1, include_initial=True)
        first, end = (xp.take_along_axis(weight_before, places, axis=-1) for places in (first, end))
    ranks = xp.astype(backend.unsort(first + end, order), widest_float(xp, backend.device)) / 2
    return xp.where(xp.isnan(rows), math.nan, ranks) if xp.isdtype(rows.dtype, "real floating") else ranks
