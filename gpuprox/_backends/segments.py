"""What every fold of a job shares: how the rows of y are cut, and how the states of the pieces are merged.

A kernel takes the rows of y in the order of their groups, a *run* at a time. It folds a run's terms in registers, and
merges that state into the one of their *segment*. A segment ends where its group or its *section* of runs does. Only
whole sections are shared among threads, and the segments of a group are then merged by halves. So the threads change no
bit, and no state is updated often enough for rounding to add up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job
from gpuprox._compiler.folds import Fold, Folded, State
from gpuprox._inputs.limits import Share
from gpuprox._ranges import Block, blocks_or_empty
from gpuprox._types import Array, Namespace

MAX_RUNS_PER_SECTION = 128
_COPIES = 4  # of a state, while it is merged


class Segments(NamedTuple):
    """Each segment keeps its state in a slot. The first segment of group g has slot g, and the others follow."""

    run_rows: int
    section_rows: int
    table: np.ndarray  # for each segment in order: its start, its stop and its slot
    of_runs: np.ndarray  # for each run: the start and stop of the segments that it meets
    empty_slots: np.ndarray
    split_groups: np.ndarray  # those with several segments
    split_sizes: np.ndarray  # how many each of them has
    split_slots: np.ndarray  # of those segments, in order


@lru_cache(maxsize=8)
def segments_of(sizes: tuple[int, ...], run_rows: int, section_rows: int) -> Segments:
    group_starts = np.cumulative_sum(np.array(sizes, np.int64), include_initial=True)
    row_count = group_starts[-1]
    cuts = np.setdiff1d(np.arange(0, row_count, section_rows), group_starts)
    cut_groups = np.searchsorted(group_starts, cuts, "right") - 1
    starts_by_slot = np.concat([group_starts[:-1], cuts])
    slots = np.argsort(starts_by_slot, stable=True)
    starts = starts_by_slot[slots]
    stops = np.append(starts, row_count)[1:]

    run_starts = np.arange(0, row_count, run_rows)
    of_runs = np.searchsorted(stops, run_starts, "right"), np.searchsorted(starts, run_starts + run_rows)
    counts = 1 + np.bincount(cut_groups, minlength=len(sizes))
    is_split = counts > 1
    return Segments(
        run_rows,
        section_rows,
        table=np.stack([starts, stops, slots], axis=1),
        of_runs=np.stack(of_runs, axis=1),
        empty_slots=slots[starts == stops],
        split_groups=np.flatnonzero(is_split),
        split_sizes=counts[is_split],
        split_slots=slots[np.repeat(is_split, counts)],
    )


def _merge_all(xp: Namespace, fold: Fold, state: State) -> State:
    """As `merge_groups` for one group that is not empty, by slices."""
    left_over = []
    while (length := state[0].shape[-3]) > 1:
        half = length // 2
        if length % 2:
            left_over.append(tuple(part[..., length - 1 :, :, :] for part in state))
        lower = tuple(part[..., :half, :, :] for part in state)
        upper = tuple(part[..., half : 2 * half, :, :] for part in state)
        state = fold.merge(xp, lower, upper)
    return reduce(partial(fold.merge, xp), left_over, state)


def merge_groups(backend: Backend, fold: Fold, state: State, sizes: np.ndarray) -> State:
    """Merge each group of consecutive states along axis −3, by halves."""
    xp = backend.xp
    if len(sizes) == 1 and sizes[0]:
        return _merge_all(xp, fold, state)

    def picked(array: Array, places: np.ndarray, is_there: np.ndarray, init: float) -> Array:
        if not array.shape[-3]:
            return xp.full(
                (*array.shape[:-3], len(places), *array.shape[-2:]), init, dtype=array.dtype, device=backend.device
            )
        index = xp.asarray(np.where(is_there, places, 0), dtype=backend.index_dtype, device=backend.device)
        taken = xp.take(array, index, axis=array.ndim - 3)
        if is_there.all():
            return taken
        return xp.where(xp.asarray(is_there[:, None, None], device=backend.device), taken, init)

    while (sizes != 1).any():
        halves = np.maximum(1, (sizes + 1) // 2)
        stops = np.repeat(np.cumsum(sizes), halves)
        place_in_group = np.arange(halves.sum()) - np.repeat(np.cumsum(halves) - halves, halves)
        even = stops - np.repeat(sizes, halves) + 2 * place_in_group
        first, second = (
            tuple(picked(array, places, places < stops, init) for array, init in zip(state, fold.init))
            for places in (even, even + 1)
        )
        state, sizes = fold.merge(xp, first, second), halves
    return state


def _state_of_each_group(backend: Backend, fold: Fold, segments: Segments, states: Array, group_count: int) -> State:
    """With many groups, few are split. So those are merged into their first slots, and the rest are not copied."""
    xp = backend.xp
    if group_count == 1:
        return _merge_all(xp, fold, tuple(states))
    if len(segments.split_groups):
        split = tuple(states[..., xp.asarray(segments.split_slots), :, :])
        for part, merged in zip(states, merge_groups(backend, fold, split, segments.split_sizes)):
            part[..., xp.asarray(segments.split_groups), :, :] = merged
    return tuple(states[..., :group_count, :, :])


def fold_by_segments(
    backend: Backend, job: Job, folded: Folded, segments: Segments, run_kernel: Callable[[Job, Array], None]
) -> Array:
    """For NumPy and CuPy. `run_kernel(job, states)` fills in states of shape (parts, ..., slots, columns, n)."""
    xp, fold, dtype = backend.xp, folded.fold, job.program.compute_dtype
    group_count = len(folded.group_sizes(job.y.count))
    shape = (len(fold.init), *job.batch_shape, len(segments.table), folded.columns)

    def of_block(x_block: Block) -> Array:
        states = xp.empty((*shape, x_block[1] - x_block[0]), dtype=dtype)
        if len(segments.empty_slots):
            for part, init in zip(states, fold.init):
                part[..., xp.asarray(segments.empty_slots), :, :] = init
        if states.size and job.y.count:
            run_kernel(job.block(x_block), states)
        results = fold.finish(xp, _state_of_each_group(backend, fold, segments, states, group_count))
        return results if 2 * results.size > states.size else results.copy()  # a view would keep all the states alive

    numbers_beyond_result = math.prod(shape) - math.prod(job.batch_shape) * group_count * folded.columns
    row_bytes = _COPIES * np.dtype(dtype).itemsize * max(1, numbers_beyond_result)
    x_blocks = blocks_or_empty(job.x.count, job.limits.bytes_for(Share.OUTPUT) / row_bytes)
    with np.errstate(all="ignore"):
        return backend.concat_blocks(map(of_block, x_blocks), job.x.count, -1)
