"""Statistics that take a list of pairs of sorted columns: by a compiled loop, or else in array code."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.loops import Loop, NumberedJobs
from gpuprox._inputs.limits import Share
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace
from gpuprox.association._ordering_loops import ordering_size
from gpuprox.association._orderings import (
    ORDERING_BYTES_PER_VALUE,
    SORTING_BYTES_PER_VALUE,
    Ordered,
    Side,
    ordered,
    shared_sides,
)
from gpuprox.association._products import PEARSON
from gpuprox.association._statistic import Plan, Statistic, memory_for_one_tile
from gpuprox.association._undefined import Requirements
from gpuprox.association._variables import Columns, Setting

BYTES_PER_PAIR = 64  # its two variables, its place in the list, and its score
_BYTES_PER_LISTED_PAIR = 512  # its sums and the temporaries that finish them, with room left for a loop's scratch
_ARRAY_BYTES_PER_VALUE = 400  # of a pair in array code: two orderings, and the temporaries of one pass
_MAX_WANTED_BYTES = 2**32  # array code on this much fills any GPU
_THREADS_PER_WARP = 32
# Progress is reported after this much, for each worker that it takes to fill the device.
_WORK_PER_REPORT = 2**31
_MIN_PAIRS_PER_REPORT = 256


class PairList(NamedTuple):
    """Pairs of variables, on the host, and where each entry of a tile lies among them."""

    i: np.ndarray
    j: np.ndarray
    places: np.ndarray

    @staticmethod
    def of(x_shape: tuple[int, ...], y_shape: tuple[int, ...], is_mirrored: bool) -> PairList:
        """The shapes are those of `Ordered`. If the tile is its own mirror image, only its upper half is listed."""
        x_numbers = np.arange(math.prod(x_shape)).reshape(*x_shape, 1)
        y_numbers = np.arange(math.prod(y_shape)).reshape(*y_shape[:-1], 1, y_shape[-1])
        i, j = np.broadcast_arrays(x_numbers, y_numbers)
        if not is_mirrored:
            return PairList(i.ravel(), j.ravel(), np.arange(i.size).reshape(i.shape))
        is_upper = i <= j
        places = np.cumsum(is_upper).reshape(i.shape) - 1
        return PairList(i[is_upper], j[is_upper], np.where(is_upper, places, places.mT))

    def only(self, is_wanted: np.ndarray) -> PairList:
        """The entries of the other pairs get the value of any that is wanted."""
        new_places = (np.cumsum(is_wanted) - 1).clip(min=0)
        return PairList(self.i[is_wanted], self.j[is_wanted], new_places[self.places])

    def reordered(self, order: np.ndarray) -> PairList:
        new_places = np.empty_like(order)
        new_places[order] = np.arange(order.size)
        return PairList(self.i[order], self.j[order], new_places[self.places])

    def as_tile(self, setting: Setting, values: Array) -> Array:
        """From a value for each pair, along the last axis."""
        xp = setting.xp
        tile = xp.take(values, setting.indices(self.places.ravel()), axis=values.ndim - 1)
        return xp.reshape(tile, (*values.shape[:-1], *self.places.shape))


class PairLoop(NamedTuple):
    """A sequential loop whose jobs are pairs. It writes a line of sums for each.

    It takes the pairs' variables `i` and `j`, the orderings of x and of y, n and the sums. Then come the values of x
    and of y, if they were kept, and its own `arguments`.
    """

    loop: Loop
    sum_count: int
    scratch_size: int  # after the rooms for two orderings
    work: int  # of one pair
    arguments: Sequence[Any] = ()


def _is_worth_a_loop(setting: Setting, pair_count: int, work: int) -> bool:
    """A loop gives a pair one thread, so a GPU is quicker with array code for pairs that are few or very long."""
    tuning = setting.backend.tuning
    if setting.backend.run_loop is None or work > tuning.max_unspread_work:
        return False
    return pair_count >= tuning.loop_workers or _THREADS_PER_WARP * work <= tuning.min_spread_work


def _sums_by_loop(setting: Setting, loop: PairLoop, x: Ordered, y: Ordered, i: Array, j: Array) -> Sequence[Array]:
    xp, backend = setting.xp, setting.backend
    assert backend.run_loop
    n = x.row_count
    sums = xp.zeros((i.shape[0], loop.sum_count), dtype=xp.float64)
    jobs = NumberedJobs(np.array([[i.shape[0]]]), np.array([loop.work]), are_sequential=True)
    values = [side.values for side in (x, y) if side.values is not None]
    arguments = i, j, x.orderings, y.orderings, n, sums, *values, *loop.arguments
    backend.run_loop(loop.loop, jobs, ordering_size(n) + loop.scratch_size, arguments, setting.limits.unreported)
    return list(sums.T)


class PairSums(ABC):
    """A few sums for each pair of variables, which a loop and array code both give. The first counts its rows."""

    @abstractmethod
    def loop(self, setting: Setting, n: int) -> PairLoop: ...

    @abstractmethod
    def by_array_code(self, setting: Setting, x: Side, y: Side) -> Sequence[Array]:
        """The same sums, in the widest float."""

    @abstractmethod
    def finish(self, xp: Namespace, *sums: Array) -> Array:
        """The scores. For a test, they are stacked with the parameters of their null distributions."""

    def tile(self, setting: Setting, x: Ordered, y: Ordered, pairs: PairList) -> Array:
        xp, backend = setting.xp, setting.backend
        n = x.row_count
        count = pairs.i.size
        room = setting.bytes_for(Share.SCRATCH)
        loop = self.loop(setting, n) if backend.run_loop else None
        if loop and _is_worth_a_loop(setting, count, loop.work):
            pairs_per_report = max(_MIN_PAIRS_PER_REPORT, _WORK_PER_REPORT / loop.work) * backend.tuning.loop_workers
            max_pairs = min(room / _BYTES_PER_LISTED_PAIR, pairs_per_report)
        else:
            loop = None
            max_pairs = room / (_ARRAY_BYTES_PER_VALUE * n)
        results = []
        for start, stop in blocks_of(count, max_pairs):
            i = setting.indices(pairs.i[start:stop])
            j = setting.indices(pairs.j[start:stop])
            if loop:
                sums = _sums_by_loop(setting, loop, x, y, i, j)
            else:
                sums = self.by_array_code(setting, *shared_sides(backend, x, y, i, j))
            scores = self.finish(xp, *sums)
            results.append(scores if setting.omits_missing else xp.where(sums[0] < n, math.nan, scores))
            setting.limits.report(pairs.places.size * stop // count - pairs.places.size * start // count)
        return pairs.as_tile(setting, xp.concat(results, axis=-1))


class ListedCorrelation(Statistic):
    """A correlation that is made of `PairSums`."""

    requirements = Requirements("correlation", min_rows=2, needs_variation=True)
    sums: PairSums
    shuffles_ties = False

    def wanted_memory(self, setting: Setting, x: Columns, y: Columns) -> float:
        return memory_for_lists(x, y)

    def plan(self, setting: Setting, x: Columns, y: Columns) -> Plan:
        if not x.values_per_column * y.values_per_column:  # there are no batches, so any measure gives the result
            return PEARSON.plan(setting, x, y)
        return self._plan(self.sums, setting, x, y)

    def _plan(self, sums: PairSums, setting: Setting, x: Columns, y: Columns) -> Plan:
        keeps_values = not self.reads_only_order

        def measure(a: Ordered, b: Ordered, setting: Setting = setting) -> Array:
            return sums.tile(setting, a, b, PairList.of(a.shape, b.shape, is_mirrored=self.is_symmetric and b is a))

        def measure_both_ways(a: Ordered, b: Ordered) -> tuple[Array, Array]:
            return measure(a, b), measure(b, a, setting.unreported)

        return Plan(
            prepare=partial(ordered, setting, keeps_values=keeps_values, shuffles_ties=self.shuffles_ties),
            measure=measure,
            column_bytes=(ORDERING_BYTES_PER_VALUE + 8 * keeps_values) * max(x.values_per_column, y.values_per_column),
            pair_bytes=BYTES_PER_PAIR,
            measure_both_ways=None if self.is_symmetric else measure_both_ways,
            is_sorting=True,
        )


def memory_for_lists(x: Columns, y: Columns) -> float:
    """See `Statistic.wanted_memory`."""
    for_array_code = _ARRAY_BYTES_PER_VALUE * x.row_count * x.count * y.count / Share.SCRATCH
    for_one_tile = memory_for_one_tile(x, y, SORTING_BYTES_PER_VALUE, BYTES_PER_PAIR)
    return max(for_one_tile, min(for_array_code, _MAX_WANTED_BYTES))
