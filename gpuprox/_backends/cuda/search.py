"""Searches on a GPU. Both list the pairs that are within a bound, and never store the others."""

from __future__ import annotations

import math
from typing import Any

import cupy

from gpuprox._backends.cuda import stores, tuning
from gpuprox._backends.cuda.device import Device
from gpuprox._backends.cuda.launch import Launch
from gpuprox._backends.cuda.top_k import GpuTopK
from gpuprox._backends.job import Job
from gpuprox._compiler.reductions import Pairs, Within
from gpuprox._inputs.limits import Share
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array

_SPARE_PAIRS = 1024  # in a list, since with few queries a round finds far more or fewer than it does on average
_LARGEST_PRODUCT = 2**62
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


def _list_pairs(gpu: Device, job: Job, capacity: int, max_counted: float, **fields: Any) -> tuple[int, Pairs]:
    """How many pairs are within the bounds, and a list of them, which is whole if they are at most `capacity`.

    Counting may stop after `max_counted`.
    """
    i, j = cupy.empty((2, capacity), "int64")
    values = cupy.empty(capacity, job.program.result_dtype)
    pair_count = cupy.zeros(1, "int64")
    fields |= {"capacity": capacity, "max_counted": int(max_counted)}
    Launch(gpu, job).all_pairs(stores.store_if_within, out=values, out_i=i, out_j=j, pair_count=pair_count, **fields)
    count = int(pair_count[0])
    return count, Pairs(i[:count], j[:count], values[:count])


def within(gpu: Device, job: Job, reduction: Within, tiles: Array | None = None) -> Pairs:
    most = job.x.count * job.y_count
    room = min(most, reduction.counter.room_for(most))
    affordable = job.limits.bytes_for(Share.SCRATCH) // tuning.BYTES_PER_LISTED_PAIR
    capacity = max(1, int(min(max(affordable, reduction.expected), room)))
    count, pairs = _list_pairs(gpu, job, capacity, room, bounds=reduction.bounds, tiles=tiles)
    reduction.counter.add(count)
    if count > capacity:
        return _list_pairs(gpu, job, count, count, bounds=reduction.bounds, tiles=tiles)[1]
    return Pairs(*(array.copy() for array in pairs))  # so that the unused room is freed


def add_nearer(gpu: Device, job: Job, best: GpuTopK, capacity: int, bounds: Array, tiles: Array | None = None) -> bool:
    """Add the pairs that come before their query's bound, unless they are more than `capacity`. Says if it did."""
    fields = {"bounds": bounds, "bound_labels": best.bound_labels(), "breaks_ties": True, "tiles": tiles}
    count, pairs = _list_pairs(gpu, job, capacity, capacity, **fields)
    if count <= capacity:
        best.add(pairs)
    return count <= capacity


def _spread_order(job: Job) -> Array:
    """A permutation of the rows of y in which every prefix is an evenly spread sample: the golden-ratio sequence."""
    count = job.y_count
    step = int(count * _GOLDEN_SECTION) % (_LARGEST_PRODUCT // count)
    while math.gcd(step, count) != 1:
        step += 1
    order = cupy.arange(0, count * step, step) % count
    return order if job.y_index is None else job.y_index[order]


class _Rounds:
    """One search for the k nearest. The first rows of y give each query a bound, and later ones are tested against it.

    Each round takes several times the rows before it. As those are spread over y, its order does not matter.
    """

    def __init__(self, gpu: Device, job: Job, best: GpuTopK) -> None:
        self.gpu = gpu
        self.job = job
        self.best = best
        column_bytes = best.row_count * best.bytes_per_pair
        first_rows = max(tuning.ROUND_GROWTH * best.k, tuning.FIRST_ROUND_PAIRS // best.row_count)
        self.matrix_rows = max(1, int(gpu.workspace_bytes(job.limits, first_rows * column_bytes) // column_bytes))

    def _job_for(self, order: Array, block: Block) -> Job:
        return self.job._replace(y_index=order[slice(*block)], is_symmetric=False)

    def _add_all(self, order: Array, start: int, stop: int) -> None:
        for first, last in blocks_of(stop - start, self.matrix_rows):
            block = start + first, start + last
            matrix = Launch(self.gpu, self._job_for(order, block)).matrix()
            self.best.add_matrix(matrix, order[slice(*block)], self.job.diagonal)

    def _add_nearer(self, order: Array, start: int, stop: int) -> None:
        best = self.best
        capacity = tuning.LISTED_PER_NEIGHBOUR * best.k * best.row_count + _SPARE_PAIRS
        if not add_nearer(self.gpu, self._job_for(order, (start, stop)), best, capacity, best.bounds()):
            self._add_all(order, start, stop)  # by bad luck in the rows seen so far

    def run(self) -> None:
        job, count = self.job, self.job.y_count
        if count <= self.matrix_rows:
            self.best.add_matrix(Launch(self.gpu, job).matrix(), job.y_index, job.diagonal)
            return
        order = _spread_order(job)
        seen = min(count, max(self.matrix_rows, self.best.k))
        self._add_all(order, 0, seen)
        while seen < count:
            stop = min(count, tuning.ROUND_GROWTH * seen)
            self._add_nearer(order, seen, stop)
            seen = stop


def nearest(gpu: Device, job: Job, best: GpuTopK) -> None:
    if best.row_count and job.y_count:
        _Rounds(gpu, job, best).run()
