"""Searches on a GPU. Both list the pairs that are within a bound, and never store the others."""

from __future__ import annotations

import math

import cupy

from gpuprox._backends import from_matrix
from gpuprox._backends.base import Backend
from gpuprox._backends.cuda import kernels
from gpuprox._backends.cuda.device import Device
from gpuprox._backends.cuda.launch import Launch
from gpuprox._backends.job import Job
from gpuprox._compiler.reductions import Pairs, TopK, Within
from gpuprox._inputs.limits import Share
from gpuprox._ranges import blocks_or_empty
from gpuprox._types import Array

_BYTES_PER_LISTED_PAIR = 32
_BYTES_PER_SORTED_PAIR = 64
_MIN_FIRST_ROWS = 512  # of y, which are sorted to give each query its first bound
_GROWTH = 4  # each round takes this many times the rows of y before it, and so lists about as many times k


def _list_pairs(gpu: Device, job: Job, bounds: Array, capacity: int) -> tuple[int, Pairs]:
    """How many pairs are within the bounds, and a list of them, which is whole if they are at most `capacity`."""
    i, j = cupy.empty((2, capacity), "int64")
    values = cupy.empty(capacity, job.program.result_dtype)
    pair_count = cupy.zeros(1, "int64")
    Launch(gpu, job).all_pairs(
        kernels.store_if_within, out=values, out_i=i, out_j=j, bounds=bounds, pair_count=pair_count, capacity=capacity
    )
    count = int(pair_count[0])
    return count, Pairs(i[:count], j[:count], values[:count])


def within(gpu: Device, job: Job, reduction: Within) -> Pairs:
    affordable = int(job.limits.bytes_for(Share.SCRATCH) // _BYTES_PER_LISTED_PAIR)
    capacity = max(1, min(job.x.count * job.y.count, affordable))
    count, pairs = _list_pairs(gpu, job, reduction.bounds, capacity)
    reduction.counter.add(count)
    if count > capacity:
        return _list_pairs(gpu, job, reduction.bounds, count)[1]
    return Pairs(*(array.copy() for array in pairs))  # so that the unused room is freed


def nearest(backend: Backend, gpu: Device, job: Job, best: TopK) -> None:
    row_bytes = _BYTES_PER_SORTED_PAIR * 2 * _GROWTH * best.k * max(1, math.prod(job.batch_shape))
    x_blocks = blocks_or_empty(job.x.count, job.limits.bytes_for(Share.SCRATCH) / row_bytes)
    lists = [_nearest_in_rounds(backend, gpu, job.block(block), best.k) for block in x_blocks]
    best.add_lists(*(cupy.concatenate(arrays, axis=-2) for arrays in zip(*lists)))


def _nearest_in_rounds(backend: Backend, gpu: Device, job: Job, k: int) -> tuple[Array, Array]:
    """Sort the first rows of y. Then list only what beats each query's k-th best, in ever larger blocks."""
    query_count = math.prod(job.batch_shape) * job.x.count
    best = backend.top_k((*job.batch_shape, job.x.count), k, job.program.result_dtype)
    start = max(_MIN_FIRST_ROWS, _GROWTH * k)
    best.add_lists(*from_matrix.nearest(backend, job.block(None, (0, start)), k))
    size = _GROWTH * start
    capacity = 2 * _GROWTH * k * query_count + 1024
    while query_count and start < job.y.count:
        # A later row must be strictly nearer, unless there is an empty place.
        worst = best.result()[0][..., -1].ravel()
        bounds = cupy.where(cupy.isnan(worst), math.inf, cupy.nextafter(worst, cupy.full_like(worst, -math.inf)))
        count, pairs = _list_pairs(gpu, job.block(None, (start, start + size)), bounds, capacity)
        if count > capacity:  # as when the rows of y come from far to near
            size = max(1, size * capacity // count // 2)
            continue
        best.add(pairs._replace(j=pairs.j + start))
        start += size
        size *= _GROWTH
    return best.result()
