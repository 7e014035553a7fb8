"""The host's side of a fold: it chooses a kernel, and shares out whole sections of the reference.

The kernel, the runs and the sections fix the order of a sum. So they follow from the reference, and never from the
queries, the threads or `memory`.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.cpu import kernels, threads
from gpuprox._backends.cpu.arguments import Step, address
from gpuprox._backends.cpu.fold_kernels import (
    FoldArguments,
    FoldSink,
    QueriesInLanes,
    ReferenceInLanes,
    ScatteredQueriesInLanes,
)
from gpuprox._backends.cpu.launch import Launch, tasks_of
from gpuprox._backends.cpu.schedule import Split, split_pairs
from gpuprox._backends.cpu.sparse import ScatteredPairs
from gpuprox._backends.job import Job
from gpuprox._backends.segments import MAX_RUNS_PER_SECTION, Segments, fold_by_segments, segments_of
from gpuprox._compiler.folds import Folded, traced, transformed
from gpuprox._compiler.graph import mirrored
from gpuprox._compiler.program import Program

_MIN_ROWS_IN_LANES = 512  # of the reference. With fewer, merging the lanes would take as long as filling them
_RUN_BYTES = 2**16  # of transposed rows: enough to pay for merging the lanes, and hardly past the first-level cache
_SECTION_BYTES = 2**21  # of rows: about the least that is worth waking a thread for one query


def fold(backend: Backend, launch: Launch, folded: Folded) -> np.ndarray:
    """`launch` is that of the distances."""
    job = launch.job._replace(program=transformed(launch.job.program, folded.transform))
    is_one_number = folded.sizes is None and folded.columns == 1
    if is_one_number and launch.m >= _MIN_ROWS_IN_LANES and not launch.layout_type.has_one_pair:
        run_kernel, run_rows = _with_reference_in_lanes, _rows_per_block(launch, job.program)
    else:
        run_kernel, run_rows = _with_queries_in_lanes, QueriesInLanes.RUN_ROWS
    runs = MAX_RUNS_PER_SECTION if job.y.is_sparse else _SECTION_BYTES // (run_rows * launch.row_bytes)
    section_rows = run_rows * min(max(1, runs), MAX_RUNS_PER_SECTION)
    segments = segments_of(folded.group_sizes(launch.m), run_rows, section_rows)
    return fold_by_segments(backend, job, folded, segments, partial(run_kernel, type(launch), folded, segments))


def _rows_per_block(launch: Launch, program: Program) -> int:
    vectors = kernels.largest_tile(program, launch.target).vectors
    tiles = min(_RUN_BYTES // (vectors * launch.lanes * launch.row_bytes), ReferenceInLanes.MAX_RUN_VECTORS // vectors)
    return vectors * launch.lanes * max(1, tiles)


def _with_reference_in_lanes(
    launch_type: type[Launch], folded: Folded, segments: Segments, job: Job, states: np.ndarray
) -> None:
    launch = launch_type(job)
    tile = launch.choose_tile()
    launch.set_y_block(segments.run_rows)
    _compile(launch, ReferenceInLanes, tile, folded)
    split = _split(launch, job, launch.pair_work, tile.rows, segments)
    _run(launch, tasks_of(split), folded, segments, states)


def _with_queries_in_lanes(
    launch_type: type[Launch], folded: Folded, segments: Segments, job: Job, states: np.ndarray
) -> None:
    diagonal = None if job.diagonal is None else -job.diagonal
    launch = launch_type(job._replace(program=_mirrored(job.program), x=job.y, y=job.x, diagonal=diagonal))
    tile = launch.choose_tile()
    _compile(launch, ScatteredQueriesInLanes if launch.writer is ScatteredPairs else QueriesInLanes, tile, folded)
    lanes = launch.pairs_per_cell
    pair_work = (launch.pair_work + folded.columns / lanes) * max(1, lanes / job.x.count)  # idle lanes cost as much
    split = _split(launch, job, pair_work, tile.vectors * lanes, segments)
    _run(launch, [list(map(_mirrored_step, task)) for task in tasks_of(split)], folded, segments, states)


@lru_cache(maxsize=kernels.KEPT_KERNELS)
def _mirrored(program: Program) -> Program:
    return program.with_outputs(mirrored(program.outputs[0]))


def _mirrored_step(step: Step) -> Step:
    return step._replace(x_start=step.y_start, x_stop=step.y_stop, y_start=step.x_start, y_stop=step.x_stop)


def _compile(launch: Launch, writer: Any, tile: kernels.Tile, folded: Folded) -> None:
    job = launch.job
    sink = FoldSink(traced(folded.fold, job.program.compute_dtype), folded.values is not None, job.diagonal is not None)
    launch.kernel = kernels.all_pairs(writer, job.program, sink, tile, launch.layout_type, launch.target)


def _split(launch: Launch, job: Job, pair_work: float, x_unit: int, segments: Segments) -> Split:
    thread_count = threads.thread_count(job.limits)
    return split_pairs(launch.batches, job.x.count, job.y.count, pair_work, x_unit, segments.section_rows, thread_count)


def _run(launch: Launch, tasks: list[list[Step]], folded: Folded, segments: Segments, states: np.ndarray) -> None:
    slots, columns, query_count = states.shape[-3:]
    arguments = FoldArguments(
        order=address(folded.order),
        values=address(folded.values),
        columns=columns,
        run_rows=segments.run_rows,
        segments=address(segments.table),
        segments_of_runs=address(segments.of_runs),
        part_stride=states[0].size,
    )
    table = np.array(arguments, np.int64)
    fields = {
        "fold": address(table),
        "out": address(states),
        "out_row_stride": query_count,
        "out_batch_stride": slots * columns * query_count,
    }
    launch.run([[step._replace(**fields) for step in task] for task in tasks])
