"""The kernel of a fold. A block of threads owns a tile's rows of x in one section of y, and loops over its tiles.

A tile is a run, in the words of `segments.py`. Its transformed distances go to shared memory. Then one thread folds
them for each row of x, column and segment. No other thread writes to that state, so there are no atomics.
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np
from cupyx import jit

from gpuprox._backends.base import Backend
from gpuprox._backends.cuda import intrinsics, tiling, tuning
from gpuprox._backends.cuda.arguments import fields_of
from gpuprox._backends.cuda.device import Device
from gpuprox._backends.cuda.intrinsics import row_at
from gpuprox._backends.cuda.kernels import KEPT_KERNELS, Kernel
from gpuprox._backends.cuda.launch import Launch
from gpuprox._backends.cuda.lower import Known, TileWriter
from gpuprox._backends.cuda.tile_steps import thread
from gpuprox._backends.cuda.tiles import tile_measurer
from gpuprox._backends.cuda.tiling import Tile
from gpuprox._backends.cuda.transpile import (
    ArgumentsType,
    Call,
    Range,
    device_rawkernel,
    not_unrolled,
    registers,
    source_of,
    unrolled,
)
from gpuprox._backends.job import Job
from gpuprox._backends.segments import MAX_RUNS_PER_SECTION, Segments, fold_by_segments, segments_of
from gpuprox._compiler.folds import TERM, Folded, TracedFold, traced, transformed
from gpuprox._compiler.graph import Node, constant
from gpuprox._compiler.program import Program
from gpuprox._types import Array

init_state = Call("init_state")
update_state = Call("update_state")
merge_states = Call("merge_states")
four_at_a_time = Range(4)  # so that the loads of later terms are under way


class _FoldWriter(TileWriter):
    """Also writes the steps of a fold, each of which changes an array `state` in place."""

    def __init__(self, program: Program, compensates: bool, fold: TracedFold) -> None:
        super().__init__(program, compensates)
        self.fold = fold

    def _write_change(self, name: str, parameters: str, new_state: tuple[Node, ...], given: Known) -> None:
        self.write(f"__device__ inline void {name}(compute_t *state{parameters}) {{")
        known = given | {leaf: f"state[{k}]" for k, leaf in enumerate(self.fold.state)}
        parts = [self.define("compute_t", self.value(part, known)) for part in new_state]
        for k, part in enumerate(parts):
            self.write(f"state[{k}] = {part};")
        self.write("}")

    def write_functions(self) -> None:
        super().write_functions()
        fold = self.fold
        other = {leaf: f"other[{k}]" for k, leaf in enumerate(fold.other)}
        self._write_change("init_state", "", tuple(map(constant, fold.init)), {})
        self._write_change("update_state", ", compute_t term", fold.update, {TERM: "term"})
        self._write_change("merge_states", ", const compute_t *other", fold.merge, other)


def _buffer_pitch(tile: Tile) -> int:
    """The buffer has a line for each row of x. An odd length puts the threads that read them on different banks."""
    return tile.y.rows + 1


def _buffer_folder(tile: Tile, buffer: Any, dtype: str, parts: int, has_values: bool) -> Any:
    """`fold_buffer(o, batch, top, left)` merges the terms of a tile into `out`."""
    compute_type, pitch = np.dtype(dtype).type, _buffer_pitch(tile)

    @device_rawkernel
    def fold_rows(o: Any, state: Any, i: Any, column: Any, start: Any, stop: Any) -> None:
        line = buffer(tile.shared_bytes) + i % tile.x.rows * pitch
        init_state(state)
        for j in four_at_a_time(start, stop):
            term = line[j % tile.y.rows]
            if has_values:
                term *= o.fold_values[j * o.fold_columns + column]
            if row_at(o.y_index, j) != i + o.diagonal:
                update_state(state, term)

    @device_rawkernel
    def merge_into_out(o: Any, state: Any, place: Any, is_first: Any) -> None:
        stored = registers(compute_type, parts)
        if not is_first:
            for k in unrolled(parts):
                stored[k] = o.out[k * o.fold_part_stride + place]
            merge_states(state, stored)
        for k in unrolled(parts):
            o.out[k * o.fold_part_stride + place] = state[k]

    @device_rawkernel
    def fold_buffer(o: Any, batch: Any, top: Any, left: Any) -> None:
        state = registers(compute_type, parts)
        bounds = o.segments_of_runs + 2 * (left // tile.y.rows)
        columns = o.fold_columns
        for item in not_unrolled(np.int64(thread()), (bounds[1] - bounds[0]) * columns * tile.x.rows, tile.threads):
            i = top + item % tile.x.rows
            column = item // tile.x.rows % columns
            segment = o.segments + 3 * (bounds[0] + item // tile.x.rows // columns)
            if i < o.x_count:
                fold_rows(o, state, i, column, max(segment[0], left), min(segment[1], left + tile.y.rows))
                slot = batch * o.segment_count + segment[2]
                merge_into_out(o, state, (slot * columns + column) * o.x_count + i, segment[0] >= left)

    return fold_buffer


@lru_cache(maxsize=KEPT_KERNELS)
def fold_kernel(program: Program, tile: Tile, fold: TracedFold, has_values: bool, compensates: bool) -> Kernel:
    """Its grid is (section, tile of x, batch)."""
    writer = _FoldWriter(program, compensates, fold)
    arguments_type = ArgumentsType(fields_of(program))
    in_batch = Call("in_batch", arguments_type)
    buffer, pitch = intrinsics.shared_at(program.compute_dtype), _buffer_pitch(tile)

    def store_in_buffer(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
        buffer(tile.shared_bytes)[np.int32(i % tile.x.rows) * pitch + np.int32(j % tile.y.rows)] = value

    measure_tile = tile_measurer(writer, tile, store_in_buffer)
    fold_buffer = _buffer_folder(tile, buffer, program.compute_dtype, len(fold.init), has_values)

    def kernel(all_batches: Any) -> None:
        batch = all_batches.first_batch + np.int64(jit.blockIdx.z)
        o = in_batch(all_batches, batch)
        top = o.first_row + np.int64(jit.blockIdx.y) * tile.x.rows
        start = np.int64(jit.blockIdx.x) * o.y_block_rows
        for left in not_unrolled(start, min(start + o.y_block_rows, o.y_count), tile.y.rows):
            measure_tile(o, batch, top, left)
            jit.syncthreads()  # the next tile passes a barrier of its own before it writes to the buffer
            fold_buffer(o, batch, top, left)

    source = source_of(kernel, [arguments_type], writer.source(), (tile.threads, tile.blocks))
    buffer_bytes = tile.x.rows * pitch * np.dtype(program.compute_dtype).itemsize
    return Kernel(source, tile.x.rows, tile.y.rows, tile.threads, tile.shared_bytes + buffer_bytes)


def fold(backend: Backend, gpu: Device, job: Job, folded: Folded) -> Array:
    """For dense rows."""
    job = job._replace(program=transformed(job.program, folded.transform), y_index=folded.order)
    n, m, batches = job.x.count, job.y.count, math.prod(job.batch_shape)
    tile = tiling.small_tile(job.program, n, m)
    tile_count = batches * -(-n // tile.x.rows) * -(-m // tile.y.rows)
    runs = min(max(1, tile_count // tuning.FOLDING_BLOCKS), MAX_RUNS_PER_SECTION)
    segments = segments_of(folded.group_sizes(m), tile.y.rows, runs * tile.y.rows)
    return fold_by_segments(backend, job, folded, segments, partial(_run_kernel, gpu, tile, folded, segments))


def _run_kernel(gpu: Device, tile: Tile, folded: Folded, segments: Segments, job: Job, states: Array) -> None:
    launch, program = Launch(gpu, job), job.program
    fold = traced(folded.fold, program.compute_dtype)
    kernel = fold_kernel(program, tile, fold, folded.values is not None, launch.compensates)
    fields = {
        "out": states,
        "fold_values": folded.values,
        "fold_columns": folded.columns,
        "fold_part_stride": states[0].size,
        "segments": gpu.upload(segments.table),
        "segment_count": len(segments.table),
        "segments_of_runs": gpu.upload(segments.of_runs),
        "y_block_rows": segments.section_rows,
    }
    sections = -(-job.y.count // segments.section_rows)
    for rows, batches, part in launch.parts(kernel, job.x.width * program.term_cost + folded.columns):
        launch.launch(kernel, (sections, -(-rows // kernel.x_rows), batches), **part, **fields)
