"""Order, ties and ranks along the last axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._backends.operands import Lookup
from gpuprox._types import Array, DType, Namespace, bool_as_uint8, widest_float

MAX_FLOAT32_RANK = 2**23  # up to here, float32 holds every half


def run_starts(xp: Namespace, ordered: Array, differ: Callable[[Array, Array], Array] = operator.ne) -> Array:
    """Whether each sorted value differs from the one before it."""
    first = xp.ones_like(ordered[..., :1], dtype=xp.bool)
    return xp.concat([first, differ(ordered[..., 1:], ordered[..., :-1])], axis=-1)


def _differ(_: Namespace, a: Array, b: Array) -> Array:
    return a != b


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
        places = xp.zeros_like(run_numbers) + backend.arange(flat.shape[0])  # `vmap` warns if only one side is mapped
        starts = xp.searchsorted(run_numbers, places)
    starts = xp.astype(starts, backend.index_dtype, copy=False) % width
    next_starts = xp.roll(starts, -1)
    ends = xp.where(next_starts == 0, width, next_starts)
    first, end = (xp.reshape(xp.take(of_runs, run_numbers), is_start.shape) for of_runs in (starts, ends))
    return first, end


def count_before(
    xp: Namespace, ordered: Array, length: int, values: Array, steps: int, or_equal: bool, count: Array = 0
) -> Array:
    """How many of a sorted row lie below each value, by a binary search of `length.bit_length()` steps.

    This is for `Backend.elementwise`, with `ordered` as a `Lookup`. Other array code gives integer zeros as `count`.
    Nothing lies below NaN.
    """
    for bit in reversed(range(steps)):
        longer = count + (1 << bit)
        last = xp.take_along_axis(ordered, xp.minimum(longer, length) - 1, axis=-1)
        is_before = last <= values if or_equal else last < values
        count = xp.where(is_before & (longer <= length), longer, count)
    return count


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
        differ = partial(backend.elementwise, _differ)  # CuPy's own comparison takes float32 subnormals for 0
        is_start = run_starts(xp, xp.sort(rows, axis=-1, stable=False), differ)
        return Sorted(order, *run_bounds(backend, is_start))


def _rank_by_search(xp: Namespace, ordered: Array, length: int, values: Array, *, steps: int, dtype: DType) -> Array:
    first = count_before(xp, ordered, length, values, steps, or_equal=False)
    end = count_before(xp, ordered, length, values, steps, or_equal=True)
    return xp.where(xp.isnan(values), math.nan, xp.astype(first + end, dtype) / 2)


def average_ranks(backend: Backend, rows: Array, weights: Array | None = None, dtype: DType = None) -> Array:
    """Ranks from 1/2, with equal values sharing their mean. NaN stays NaN.

    With `weights`, one for each column, a value ranks as if it were repeated that often.
    The default `dtype` is float32 for float32 rows whose ranks it holds exactly, and otherwise the widest float.
    """
    xp = backend.xp
    if dtype is None:
        fits_float32 = rows.dtype == xp.float32 and weights is None and rows.shape[-1] <= MAX_FLOAT32_RANK
        dtype = xp.float32 if fits_float32 else widest_float(xp, backend.device)
    if weights is None and backend.tuning.fuses_elementwise:  # one sort and one pass, in place of three sorts
        rows = bool_as_uint8(xp, rows)
        ordered = Lookup(xp.sort(rows, axis=-1, stable=False))
        width = rows.shape[-1]
        return backend.elementwise(_rank_by_search, ordered, width, rows, steps=width.bit_length(), dtype=dtype)
    order, first, end = Sorted.of(backend, rows)
    if weights is not None:
        in_order = xp.reshape(xp.take(weights[0, :], xp.reshape(order, (-1,))), order.shape)
        weight_before = xp.cumulative_sum(in_order, axis=-1, include_initial=True)
        first, end = (xp.take_along_axis(weight_before, places, axis=-1) for places in (first, end))
    ranks = xp.astype(backend.unsort(first + end, order), dtype) / 2
    return xp.where(xp.isnan(rows), math.nan, ranks) if xp.isdtype(rows.dtype, "real floating") else ranks


def sums_below(
    xp: Namespace, ranks: Array, start: Array, stop: Array, bound: Array, *weights: Array
) -> tuple[Array, ...]:
    """For each query, how many places from `start` to before `stop` have ranks below `bound`, and their `weights`.

    Each row of `ranks` is a permutation, and has a row of queries. It takes one pass for each bit of a rank, as in a
    wavelet matrix: between `start` and `stop` there stay only the ranks that agree with the bound in the higher bits.
    """

    def at(values: Array, places: Array) -> Array:
        return xp.take_along_axis(values, places, axis=-1)

    totals: list[Array] = [0] * (1 + len(weights))
    for bit in reversed(range(ranks.shape[-1].bit_length())):
        is_low = (ranks >> bit) & 1 == 0
        is_bound_high = (bound >> bit) & 1 == 1
        terms = [xp.astype(is_low, ranks.dtype), *(xp.where(is_low, line, 0.0) for line in weights)]
        running = [xp.cumulative_sum(line, axis=-1, dtype=line.dtype, include_initial=True) for line in terms]
        ends = [(at(sums, start), at(sums, stop)) for sums in running]
        totals = [total + xp.where(is_bound_high, last - first, 0) for total, (first, last) in zip(totals, ends)]
        low_count = running[0][..., -1:]
        low_start, low_stop = ends[0]
        start = xp.where(is_bound_high, low_count + start - low_start, low_start)
        stop = xp.where(is_bound_high, low_count + stop - low_stop, low_stop)
        low_first = marked_first(xp, is_low)
        ranks = at(ranks, low_first)
        weights = tuple(at(line, low_first) for line in weights)
    return tuple(totals)


def marked_first(xp: Namespace, marks: Array) -> Array:
    """The order that puts the marked places before the others, and moves them no more than that."""
    return xp.argsort(xp.astype(~marks, xp.int8), axis=-1, stable=True)
