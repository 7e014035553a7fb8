"""Columns that are sorted once, and then restricted to the rows of each pair with no further sort of their values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._numerics.exact import difference, distant_origin
from gpuprox._numerics.missing import may_have_nan
from gpuprox._numerics.ranks import Sorted, marked_first
from gpuprox._numerics.standardization import nonzero_scale
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array, Namespace, dtype_name
from gpuprox.association import _ordering_loops as layout
from gpuprox.association._variables import Columns, Setting, loaded_blocks

ORDERING_BYTES_PER_VALUE = 16
SORTING_BYTES_PER_VALUE = 72  # a sort's order, its inverse and the bounds of its runs
_MAX_ROWS = 2**31 - 1
# It must be a seed that nobody would choose. For rows that were shuffled with it, it would bring back their old order.
TIE_SEED = 0x9E3779B9


class Ordered(NamedTuple):
    """Variables as rows, one batch after another. See `_ordering_loops.py` for an ordering."""

    orderings: Array
    values: Array | None  # in the widest float
    shape: tuple[int, ...]  # the batch axes, and then the number of variables

    @property
    def row_count(self) -> int:
        return (self.orderings.shape[1] - layout.HEADER) // 4

    def line(self, which: int) -> Array:
        start = layout.HEADER + which * self.row_count
        return self.orderings[:, start : start + self.row_count]

    @property
    def is_present(self) -> Array:
        return self.line(layout.PLACES) < self.orderings[:, layout.PRESENT : layout.PRESENT + 1]


def _orderings_of(backend: Backend, rows: Array, tie_breaker: Callable[[], Array] | None) -> Array:
    xp = backend.xp
    count, n = rows.shape
    present = xp.full((count, 1), n, dtype=xp.int32, device=backend.device)
    if may_have_nan(backend, rows):
        is_missing = xp.isnan(rows)
        present = n - xp.count_nonzero(is_missing, axis=1, keepdims=True)
        if not backend.may_be_true(xp.any(rows == math.inf)):  # NumPy sorts five times as quickly with no NaN
            rows = xp.where(is_missing, math.inf, rows)
    order, first, end = Sorted.of(backend, rows)
    places = xp.broadcast_to(xp.astype(backend.arange(n), xp.int32), rows.shape)
    has_ties = xp.any((first != places) & (places < present), axis=1, keepdims=True)
    if tie_breaker and backend.may_be_true(xp.any(has_ties)):
        order = _with_ties_broken(backend, order, first, tie_breaker())
    parts = present, has_ties, order, first, end, backend.unsort(places, order)
    return xp.concat([xp.astype(part, xp.int32, copy=False) for part in parts], axis=1)


def _fixed_shuffle(setting: Setting, n: int) -> Array:
    """`RandomState` gives the same in every release of NumPy."""
    return setting.indices(np.random.RandomState(TIE_SEED).permutation(n))


def _with_ties_broken(backend: Backend, order: Array, first: Array, priorities: Array) -> Array:
    """The order in which tied rows follow their priorities, which are a permutation."""
    xp = backend.xp
    n = order.shape[1]
    keys = xp.reshape(xp.take(priorities, xp.reshape(order, (-1,))), order.shape)
    if n * n <= xp.iinfo(backend.index_dtype).max:
        return gather(xp, order, xp.argsort(first * n + keys, axis=1, stable=False))
    by_key = xp.argsort(keys, axis=1, stable=False)
    return gather(xp, gather(xp, order, by_key), xp.argsort(gather(xp, first, by_key), axis=1, stable=True))


def _as_floats(setting: Setting, rows: Array) -> Array:
    xp = setting.xp
    if (origin := distant_origin(xp, rows.mT)) is not None:
        rows = difference(xp, rows, origin.mT)
    return xp.astype(rows, setting.widest_float, copy=False)


def ordered(setting: Setting, columns: Columns, keeps_values: bool = False, shuffles_ties: bool = False) -> Ordered:
    xp, backend = setting.xp, setting.backend
    n = columns.row_count
    if n > _MAX_ROWS:
        raise ValueError(f"{columns.argument} must have at most {_MAX_ROWS:,} rows, got {n:,}: take a sample")
    batch_shape = tuple(columns.values.shape[:-2])
    tie_breaker = cache(partial(_fixed_shuffle, setting, n)) if shuffles_ties else None
    orderings = []
    values = []
    for block in loaded_blocks(setting, columns, SORTING_BYTES_PER_VALUE):
        shape = (math.prod(batch_shape), block.count)
        rows = xp.reshape(backend.transposed(block.values), (-1, n))
        orderings.append(xp.reshape(_sorted_in_blocks(setting, rows, tie_breaker), (*shape, -1)))
        if keeps_values:
            values.append(xp.reshape(_as_floats(setting, rows), (*shape, n)))

    def joined(blocks: list[Array]) -> Array:
        whole = blocks[0] if len(blocks) == 1 else xp.concat(blocks, axis=1)
        return backend.contiguous(xp.reshape(whole, (-1, whole.shape[-1])), dtype_name(whole))

    return Ordered(joined(orderings), joined(values) if keeps_values else None, (*batch_shape, columns.count))


def _sorted_in_blocks(setting: Setting, rows: Array, tie_breaker: Callable[[], Array] | None) -> Array:
    """Side by side, if the backend has threads."""
    backend = setting.backend
    count, n = rows.shape

    def of_block(block: Block) -> Array:
        return _orderings_of(backend, rows[slice(*block), :], tie_breaker)

    blocks = blocks_of(count, backend.tuning.block_numbers / (4 * n))
    return backend.concat_blocks(backend.map(of_block, blocks, setting.limits.unreported), count, -2)


class Side(NamedTuple):
    """One variable of each of a list of pairs, for array code. The rows that are left out have the last places."""

    order: Array
    first: Array
    end: Array
    place: Array
    count: Array  # of the rows that are kept, as one column
    values: Array | None  # by row
    variable: Array  # its number

    @staticmethod
    def of(backend: Backend, variables: Ordered, index: Array) -> Side:
        xp = backend.xp
        chosen = variables._replace(orderings=xp.astype(xp.take(variables.orderings, index, axis=0), index.dtype))
        order, first, end, place = map(chosen.line, (layout.ORDER, layout.FIRST, layout.END, layout.PLACES))
        values = None if variables.values is None else xp.take(variables.values, index, axis=0)
        return Side(order, first, end, place, chosen.orderings[:, layout.PRESENT : layout.PRESENT + 1], values, index)

    def restricted(self, backend: Backend, is_kept: Array) -> Side:
        """To the rows that a mask marks."""
        xp = backend.xp
        if backend.is_true(xp.all(is_kept)):
            return self
        marks = gather(xp, is_kept, self.order)
        before = xp.cumulative_sum(xp.astype(marks, self.order.dtype), axis=1, include_initial=True)
        count = before[:, -1:]
        old_places = marked_first(xp, marks)
        first, end = (gather(xp, before, gather(xp, bounds, old_places)) for bounds in (self.first, self.end))
        kept_before = gather(xp, before, self.place)
        place = xp.where(is_kept, kept_before, count + self.place - kept_before)
        return Side(gather(xp, self.order, old_places), first, end, place, count, self.values, self.variable)

    def kept_places(self, backend: Backend) -> Array:
        return backend.arange(self.order.shape[1]) < self.count

    def row_count(self, setting: Setting) -> Array:
        """As the first of `PairSums`."""
        return setting.xp.astype(self.count[:, 0], setting.widest_float)

    def sorted_values(self, backend: Backend, around_median: bool) -> Array:
        """As in the loops, centred on the median or on 0. They are 0 at the places of rows that are left out."""
        xp = backend.xp
        is_kept = self.kept_places(backend)
        halves = xp.where(is_kept, gather(xp, self.values, self.order), 0.0) / 2
        low = halves[:, :1]
        high = gather(xp, halves, xp.clip(self.count - 1, min=0))
        origin = gather(xp, halves, self.count // 2) if around_median else xp.minimum(xp.clip(low, min=0), high)
        return xp.where(is_kept, (halves - origin) / nonzero_scale(xp, high - low), 0.0)


def sum_of_kept(setting: Setting, side: Side, terms: Array) -> Array:
    """Of a term for each place."""
    xp = setting.xp
    return xp.sum(xp.where(side.kept_places(setting.backend), xp.astype(terms, setting.widest_float), 0.0), axis=1)


def gather(xp: Namespace, values: Array, index: Array) -> Array:
    return xp.take_along_axis(values, index, axis=1)


def shared_sides(backend: Backend, x: Ordered, y: Ordered, i: Array, j: Array) -> tuple[Side, Side]:
    """Variable i[p] of x and j[p] of y, for each p, on the rows that both have."""
    a = Side.of(backend, x, i)
    b = Side.of(backend, y, j)
    is_shared = (a.place < a.count) & (b.place < b.count)
    return a.restricted(backend, is_shared), b.restricted(backend, is_shared)
