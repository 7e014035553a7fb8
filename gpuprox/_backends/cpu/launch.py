"""Bind a job's arrays to a kernel, and run it on the threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuprox._backends.cpu import kernels, sums, target, threads
from gpuprox._backends.cpu.arguments import AlignedSpace, JobArguments, Step, address, pack_job, pack_step
from gpuprox._backends.cpu.compiled import Compiled
from gpuprox._backends.cpu.kernels import Tile
from gpuprox._backends.cpu.lower import ColumnsInLanes, Layout
from gpuprox._backends.cpu.schedule import MIN_STEP_WORK, X_BLOCK_ROWS, Split, split_list, split_pairs
from gpuprox._backends.cpu.sinks import Sink
from gpuprox._backends.job import NO_DIAGONAL, Job, Rows
from gpuprox._inputs.limits import Share
from gpuprox._types import Array, dtype_name

_Y_BLOCK_BYTES = 384 * 1024  # of transposed rows: well within the second-level cache
_IN_PLACE_Y_BLOCK_BYTES = 2**22  # of rows that are read in place, from the last-level cache
MAX_PANEL_WIDTH = 4096  # wider rows would not leave one panel in the cache
_FINISH_COST = 24  # of a pair, in instructions
_ONE_BATCH = np.zeros(3, np.int64)  # the batch table of a job with no batch axes
_ONE_BATCH_ADDRESS = address(_ONE_BATCH)

RunStep = Callable[[Step], None]


class Launch:
    """Owns one job's arguments as kernels read them, and the choice of kernel, tile and steps for it."""

    writer = kernels.AllPairs

    def __init__(self, job: Job) -> None:
        self.target = target.host()
        self.dtype = np.dtype(job.program.compute_dtype)
        self.batch_shape = job.batch_shape
        self.batches = math.prod(self.batch_shape)
        if self.batch_shape and not job.pair_operands:  # with those, the rows come contiguous
            job = job._replace(x=job.x.contiguous(np), y=job.y.contiguous(np))
        x, y = job.x, job.y
        self.n = job.x_count
        self.m = job.y_count
        self.width = x.width
        self.row_bytes = self.width * x.values.itemsize + max(x.stat_count, y.stat_count) * self.dtype.itemsize
        self.lanes = self.target.vector_bytes // max(self.dtype.itemsize, x.values.itemsize)
        self.layout_type = ColumnsInLanes if self.width > MAX_PANEL_WIDTH else Layout
        self.pair_cost: float = self.width * job.program.term_cost  # in instructions on one lane
        self.pair_work = (self.pair_cost + _FINISH_COST) / self.lanes
        self.y_block_rows = 0
        self.scratch_bytes = 0
        self.bind(job)

    @property
    def pairs_per_cell(self) -> int:
        return 1 if self.layout_type.has_one_pair else self.lanes

    @property
    def is_tiny(self) -> bool:
        return self.batches * self.n * self.m * self.pair_work <= MIN_STEP_WORK / 16

    def rows_address(self, values: Array) -> int:
        return address(values)

    def bind(self, job: Job) -> None:
        self.job = job
        self._batch_table = job.batch_table() if self.batches > 1 else None
        x, y, operands = job.x, job.y, job.column_operands
        self._pair_table = None
        if job.pair_operands:
            self._pair_table = np.array(
                [[address(array), *steps] for array, steps in job.pair_operands_read()], np.int64
            )
        arguments = JobArguments(
            x=self.rows_address(x.values),
            x_stats=address(x.stats),
            x_stat_count=x.stat_count,
            x_count=x.count,
            x_index=address(job.x_index),
            y=self.rows_address(y.values),
            y_stats=address(y.stats),
            y_stat_count=y.stat_count,
            y_count=y.count,
            y_index=address(job.y_index),
            width=self.width,
            column_operands=address(operands),
            column_operand_count=0 if operands is None else operands.shape[-2],
            batch_table=address(self._batch_table) or _ONE_BATCH_ADDRESS,
            diagonal=NO_DIAGONAL if job.diagonal is None else job.diagonal,
            pair_table=address(self._pair_table),
        )
        self._packed_job = pack_job(arguments, [job.scalars[name] for name in job.program.scalar_names])

    def choose_tile(self) -> Tile:
        """Also sets the size of a block of y, and of the scratch space that holds it."""
        tile = kernels.largest_tile(self.job.program, self.target)
        if self.is_tiny:  # it pays neither for a kernel of its own, nor for any planning
            self.set_y_block(tile.vectors * self.pairs_per_cell)
            return tile
        if self.n < min(tile.rows, 3):
            tile = Tile(1, tile.vectors)
        elif self.m <= self.pairs_per_cell:
            tile = Tile(tile.rows, 1)

        if self.layout_type.has_one_pair:
            block_bytes: float = _IN_PLACE_Y_BLOCK_BYTES
        else:
            # One row of x reads the block only once, so it had better stay in the first-level cache.
            block_bytes = _Y_BLOCK_BYTES if tile.rows > 1 else _Y_BLOCK_BYTES // 16
            block_bytes = min(block_bytes, self.job.limits.bytes_for(Share.SCRATCH) / 4)
        tile_width = tile.vectors * self.pairs_per_cell
        tiles = min(int(block_bytes // (tile_width * self.row_bytes)), -(-self.m // tile_width))
        self.set_y_block(tile_width * max(1, tiles))
        return tile

    def set_y_block(self, rows: int) -> None:
        self.y_block_rows = rows
        self.scratch_bytes = 0 if self.layout_type.has_one_pair else rows * self.row_bytes

    def prepare_all_pairs(self, sink: Sink) -> Split:
        """Compile the kernel whose tile suits the shape, and split the work for it."""
        tile = self.choose_tile()
        self.kernel = kernels.all_pairs(self.writer, self.job.program, sink, tile, self.layout_type, self.target)
        if self.is_tiny:
            return Split([(0, self.batches)], [(0, self.n)], [[(0, self.m)]])
        x_unit = X_BLOCK_ROWS if self.job.is_symmetric else tile.rows
        thread_count = threads.thread_count(self.job.limits)
        return split_pairs(
            self.batches, self.n, self.m, self.pair_work, x_unit, tile.vectors * self.lanes, thread_count
        )

    def run(self, tasks: list[list[Step]], perform: Callable[[RunStep, Step], None] | None = None) -> None:
        """Run each step with its thread's scratch space: directly, or through `perform(run_step, step)`."""
        scratch_spaces: dict[int, AlignedSpace] = {}

        def run_step(scratch: AlignedSpace, step: Step) -> None:
            self.kernel.run(self._packed_job, pack_step(*step), scratch.address, self.y_block_rows)

        def work(worker: int, step: Step) -> int:
            if worker not in scratch_spaces:
                scratch_spaces[worker] = AlignedSpace(self.scratch_bytes, zeroed=self.layout_type.is_sparse)
            if perform:
                perform(partial(run_step, scratch_spaces[worker]), step)
            else:
                run_step(scratch_spaces[worker], step)
            rows = (step.batch_stop - step.batch_start) * (step.x_stop - step.x_start)
            return rows * max(1, step.y_stop - step.y_start)

        limits = self.job.limits
        if len(tasks) > 1 and self.scratch_bytes:
            affordable = max(1, int(limits.bytes_for(Share.SCRATCH) // self.scratch_bytes))
            limits = limits._replace(threads=min(threads.thread_count(limits), affordable))
        threads.run(work, tasks, limits)

    def _run_list(self, kernel: Compiled, pairs_per_item: int = 1, **fields: int) -> None:
        self.kernel = kernel
        item_work = (pairs_per_item + 7) * self.pair_work + 32  # reading a row from memory takes as long as a few pairs
        if self.batches * self.n * item_work <= MIN_STEP_WORK:
            steps = [((0, self.batches), (0, self.n))]
        else:
            steps = split_list(self.batches, self.n, item_work, threads.thread_count(self.job.limits))
        self.run([[Step(*batches, *items, out_batch_stride=self.n, **fields)] for batches, items in steps])

    def listed_pairs(self) -> np.ndarray:
        out = np.empty((*self.batch_shape, self.n), self.job.program.result_dtype)
        if not self.layout_type.has_one_pair:
            self.scratch_bytes = 2 * self.lanes * self.row_bytes
        self._run_list(kernels.listed_pairs(self.job.program, self.layout_type, self.target), out=address(out))
        return out

    def sum_over_y(self, is_paired: bool) -> np.ndarray:
        program = self.job.program
        out = np.zeros((*self.batch_shape, self.n, self.width), self.dtype)
        tile = sums.summing_tile(program, -(-self.width // self.lanes), is_paired, self.target)
        kernel = sums.sum_over_y(program, tile, is_paired, self.target)
        self._run_list(kernel, 1 if is_paired else self.m, out=address(out))
        return out

    def map_rows(self, out: np.ndarray | None = None) -> Rows:
        outputs = self.job.program.outputs
        stat_count = sum(not output.per_column for output in outputs)
        gives_values = stat_count < len(outputs)
        stats = np.empty((*self.batch_shape, self.n, stat_count), self.dtype)
        if out is None:
            out = np.empty((*self.batch_shape, self.n, self.width if gives_values else 0), self.dtype)
        layout_type = self.layout_type if self.layout_type.is_sparse else ColumnsInLanes
        kernel = kernels.single_rows(self.job.program, dtype_name(out), layout_type, self.target)
        self._run_list(kernel, out=address(out), out_row_stride=out.shape[-1], out_stats=address(stats))
        values = out if gives_values else self.job.x.values
        return Rows(values, stats if stat_count else None)


def tasks_of(split: Split, **fields: Any) -> list[list[Step]]:
    return [
        [Step(*batches, *x_block, *y_block, **fields) for y_block in y_group]
        for batches in split.batch_blocks
        for x_block in split.x_blocks
        for y_group in split.y_groups
    ]
