"""The host's side of each reduction: it makes the result's arrays, and gives them to the kernel's steps."""

from __future__ import annotations

import math

import numpy as np

from gpuprox._backends.cpu import sinks
from gpuprox._backends.cpu.arguments import Step, address
from gpuprox._backends.cpu.heaps import HeapTopK
from gpuprox._backends.cpu.launch import Launch, RunStep, tasks_of
from gpuprox._compiler.reductions import Pairs, Within
from gpuprox._inputs.limits import Share

_MIN_MIRRORED_COST = 96  # below this, measuring a pair again is quicker than copying it
_MATRIX_SINK = sinks.MatrixSink()
# A step's first list of pairs.
_MIN_CAPACITY, _CAPACITY_PER_ROW, _BYTES_PER_PLACE = 2**12, 256, 128


def matrix(launch: Launch, out: np.ndarray | None) -> np.ndarray:
    """`out` may have any strides but the last."""
    if out is None:
        out = np.empty((*launch.batch_shape, launch.n, launch.m), launch.job.program.result_dtype)
    if out.size:
        tasks = tasks_of(
            launch.prepare_all_pairs(_MATRIX_SINK),
            out=address(out),
            out_row_stride=out.strides[-2] // out.itemsize,
            out_batch_stride=out.strides[-3] // out.itemsize if launch.batch_shape else 0,
            mirrors=launch.job.is_symmetric and launch.pair_cost >= _MIN_MIRRORED_COST,
        )
        launch.run(tasks)
    return out


def condensed(launch: Launch, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        out = np.empty((*launch.batch_shape, math.comb(launch.n, 2)), launch.job.program.result_dtype)
    if out.size:
        split = launch.prepare_all_pairs(sinks.CondensedSink())
        launch.run(tasks_of(split, out=address(out), out_batch_stride=out.shape[-1]))
    return out


def nearest(launch: Launch, best: HeapTopK) -> None:
    if not launch.batches * launch.n * launch.m:
        return
    split = launch.prepare_all_pairs(sinks.NearestSink())
    # No two threads may share a heap, so each further group of blocks of y gets its own.
    others = [HeapTopK(best.rows_shape, best.k, launch.job.program.result_dtype) for _ in split.y_groups[1:]]
    tasks = []
    for y_group, heaps in zip(split.y_groups, [best, *others]):
        of_group = split._replace(y_groups=[y_group])
        tasks += tasks_of(of_group, out=address(heaps.distances), out_j=address(heaps.indices), k=best.k)
    launch.run(tasks)
    for heaps in others:
        best.add_lists(heaps.distances.reshape(-1, best.k), heaps.indices)


def _empty_pairs(count: int, dtype: str) -> Pairs:
    return Pairs(np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, dtype))


def within(launch: Launch, reduction: Within) -> Pairs:
    found = [_empty_pairs(0, launch.job.program.result_dtype)]
    if not launch.batches * launch.n * launch.m:
        return found[0]
    split = launch.prepare_all_pairs(sinks.WithinSink())
    affordable = int(launch.job.limits.bytes_for(Share.SCRATCH) // _BYTES_PER_PLACE)
    expected = max(_MIN_CAPACITY, min(affordable, split.x_blocks[0][1] * _CAPACITY_PER_ROW))

    def list_pairs(run_step: RunStep, step: Step, capacity: int) -> tuple[Pairs, int]:
        pairs, count = _empty_pairs(capacity, launch.job.program.result_dtype), np.zeros(1, np.int64)
        i, j, values = map(address, pairs)
        run_step(step._replace(out_i=i, out_j=j, out=values, pair_count=address(count), capacity=capacity))
        return pairs, int(count[0])

    def perform(run_step: RunStep, step: Step) -> None:
        nonlocal expected
        spare = 2 * launch.lanes  # the kernel wants room for a whole vector
        pairs, count = list_pairs(run_step, step, expected + spare)
        while count > len(pairs.i):
            reduction.counter.check(count)
            pairs, count = list_pairs(run_step, step, count + spare)
        reduction.counter.add(count)
        expected = max(expected, count + count // 2)
        found.append(Pairs(*(array[:count].copy() for array in pairs)))

    launch.run(tasks_of(split, bounds=address(reduction.bounds)), perform)
    return Pairs.joined(np, found)
