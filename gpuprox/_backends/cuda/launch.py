"""Bind a job's arrays to a kernel, and launch it in parts that are short enough for Ctrl-C."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import cupy

from gpuprox._backends.cuda import arguments, kernels, sparse, stores, sums, tensor_cores, tiles, tiling, tuning
from gpuprox._backends.cuda.device import MAX_LAUNCH_WORK, Device
from gpuprox._backends.cuda.elementwise import sum_of_parts
from gpuprox._backends.cuda.intrinsics import VECTOR_BYTES
from gpuprox._backends.job import NO_DIAGONAL, Job, Rows
from gpuprox._compiler.program import PLAIN_SUM_TERMS
from gpuprox._inputs.limits import Share
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_MAX_GRID_SIDE = 65535  # along its second and third axes
_MAX_PLAIN_SUM_TERMS = {"float32": PLAIN_SUM_TERMS, "float64": 4096}
_DENSE_COLUMNS_PER_ENTRY = 64  # that take as long as one step of a merge of sparse rows


def _stat_arguments(name: str, rows: Rows) -> dict[str, Any]:
    stats = None if rows.stats is None else cupy.ascontiguousarray(rows.stats)
    return {f"{name}_stats": stats, f"{name}_stat_count": rows.stat_count}


def _dense_arguments(job: Job) -> dict[str, Any]:
    x, y = cupy.ascontiguousarray(job.x.values), cupy.ascontiguousarray(job.y.values)
    fields = {"x": x, "y": y, "x_index": job.x_index, "y_index": job.y_index, "n": job.x.count, "m": job.y.count}
    fields["is_aligned"] = _is_aligned(x, job.x.width) and _is_aligned(y, job.x.width)
    if job.estimate:  # its rows have statistics, and the exact ones have none
        job = job.estimate
        x, y = job.x.values, job.y.values
    if job.program.slice_count:
        fields |= {"x_bytes": x, "y_bytes": y, "byte_words": job.x.width}
    return fields | _stat_arguments("x", job.x) | _stat_arguments("y", job.y)


def _is_aligned(array: Array, row_length: int) -> bool:
    """Whether each row can be read or written as whole vectors."""
    return (array.data.ptr | row_length * array.itemsize) % VECTOR_BYTES == 0


class Launch:
    """Owns one job's arguments as kernels read them, and the choice of kernel and grids for it."""

    def __init__(self, gpu: Device, job: Job) -> None:
        self.gpu = gpu
        self.job = job
        self.batch_shape = job.batch_shape
        self.batches = math.prod(self.batch_shape)
        self.compensates = job.x.width > _MAX_PLAIN_SUM_TERMS[job.program.compute_dtype]
        self._pair_fields = [field for array, steps in job.pair_operands_read() for field in (array.data.ptr, *steps)]
        self._arguments = {
            "x_count": job.x_count,
            "y_count": job.y_count,
            "y_labels": job.y_index,
            "width": job.x.width,
            "column_operands": job.column_operands,
            "column_operand_count": 0 if job.column_operands is None else job.column_operands.shape[-2],
            "batch_table": gpu.upload(job.batch_table()) if self.batches > 1 else None,
            "diagonal": NO_DIAGONAL if job.diagonal is None else job.diagonal,
        }
        self._arguments |= sparse.row_arguments(gpu, job, self._arguments) if job.x.is_sparse else _dense_arguments(job)

    def _empty(self, *shape: int) -> Array:
        """A result, with the job's batch axes."""
        return cupy.empty((*self.batch_shape, *shape), self.job.program.result_dtype)

    def launch(self, kernel: kernels.Kernel, grid: tuple[int, int, int], **fields: Any) -> None:
        packed = arguments.pack(self.job.program, self._arguments | fields, self.job.scalars, self._pair_fields)
        self.gpu.launch(kernel.source, grid, kernel.threads, [packed], kernel.shared_bytes)

    # All pairs.

    def matrix(self, out: Array | None = None) -> Array:
        job = self.job
        if out is None:
            out = self._empty(job.x_count, job.y_count)
        is_costly = job.x.width * job.program.term_cost >= tuning.MIN_MIRRORED_COST
        mirrors = job.is_symmetric and job.y_index is None and is_costly
        self.all_pairs(stores.store_in_matrix, out=out, mirrors=mirrors)
        return out

    def condensed(self, out: Array | None = None) -> Array:
        if out is None:
            out = self._empty(math.comb(self.job.x.count, 2))
        self.all_pairs(stores.store_condensed, out=out)
        return out

    def _dense_kernel(self, store: stores.Store, out: Array) -> kernels.Kernel:
        job, program = self.job, self.job.program
        stores_vectors = store is stores.store_in_matrix and _is_aligned(out, job.y_count)
        if job.estimate:
            tile = tiling.tensor_tile(job.estimate.program, stores_vectors)
            return tensor_cores.tensor_kernel(job.estimate.program, program, tile, store, self.compensates)
        if program.slice_count:
            return tensor_cores.tensor_kernel(program, None, tiling.tensor_tile(program, stores_vectors), store, False)
        sizes = job.x_count, job.y_count, self.batches, self.gpu.multiprocessors
        return tiles.plain_kernel(program, tiling.plain_tile(program, *sizes, stores_vectors), store, self.compensates)

    def all_pairs(self, store: stores.Store, **fields: Any) -> None:
        job = self.job
        n, m = job.x_count, job.y_count
        if not n * m * self.batches:
            return
        if fields.get("tiles") is not None:
            self._listed_tiles(store, **fields)
            return
        if job.x.is_sparse and (plan := sparse.plan_index(self.gpu, job, self._arguments)):
            sparse.all_pairs(self.gpu, job, plan, store, self._arguments | fields)
            return
        if job.x.is_sparse:
            kernel = kernels.all_sparse_pairs(job.program, store)
            columns = _DENSE_COLUMNS_PER_ENTRY * job.y.values.data.size / job.y.count
        else:
            kernel = self._dense_kernel(store, fields["out"])
            columns = job.x.width

        for rows, batches, part in self.parts(kernel, columns * job.program.term_cost):
            x_tiles = -(-rows // kernel.x_rows)
            groups = -(-x_tiles // tuning.TILES_PER_GROUP) if kernel.goes_by_groups else x_tiles
            group = -(-x_tiles // groups)
            grid = group * -(-m // kernel.y_rows), groups, batches
            self.launch(kernel, grid, tiles_per_group=group, **part, **fields)

    def parts(self, kernel: kernels.Kernel, pair_work: float) -> Iterator[tuple[int, int, dict[str, int]]]:
        """For each launch over all pairs: its counts of rows of x and of batches, and the fields that place it."""
        job = self.job
        n, m = job.x_count, job.y_count
        rows_per_launch = MAX_LAUNCH_WORK / (m * (pair_work + 1))
        tiles_per_launch = max(1, int(min(rows_per_launch / kernel.x_rows, _MAX_GRID_SIDE)))
        x_blocks = blocks_of(n, tiles_per_launch * kernel.x_rows)
        batch_blocks = blocks_of(self.batches, min(rows_per_launch / max(n, kernel.x_rows), _MAX_GRID_SIDE))
        must_wait = len(x_blocks) * len(batch_blocks) > 1 or job.limits.on_progress
        for first_batch, batch_stop in batch_blocks:
            for first_row, row_stop in x_blocks:
                rows, batches = row_stop - first_row, batch_stop - first_batch
                yield rows, batches, {"first_batch": first_batch, "first_row": first_row, "row_stop": row_stop}
                if must_wait:
                    self.gpu.wait()
                job.limits.report(batches * rows * m)

    def _listed_tiles(self, store: stores.Store, **fields: Any) -> None:
        job, listed = self.job, fields.pop("tiles")
        tile = tiling.leaf_tile(job.program)
        kernel = tiles.listed_kernel(job.program, tile, store, self.compensates)
        tile_work = tuning.LEAF_ROWS**2 * (job.x.width * job.program.term_cost + job.program.finish_cost)
        blocks = blocks_of(len(listed), MAX_LAUNCH_WORK / tile_work)
        parts = tuning.LEAF_ROWS // tile.x.rows
        for start, stop in blocks:
            self.launch(kernel, (stop - start, parts, parts), tiles=listed[start:stop], **fields)
            if len(blocks) > 1:
                self.gpu.wait()

    def sum_over_y(self, is_paired: bool) -> Array:
        job, program = self.job, self.job.program
        n, m, width = job.x.count, job.y.count, job.x.width
        if not n * m * self.batches:
            return cupy.zeros((*self.batch_shape, n, width), program.result_dtype)
        tile = sums.summing_tile(program, width, is_paired)
        tile_count = self.batches * tile.needed_for(n, width)
        result_bytes = self.batches * n * width * job.x.values.itemsize
        max_blocks = 1 if is_paired else job.limits.bytes_for(Share.OUTPUT) / result_bytes
        block_rows = sums.y_block_rows(tile_count, m, max_blocks)
        parts = self._empty(-(-m // block_rows), n, width)
        items = tile_count * parts.shape[-3]
        kernel = sums.sum_over_y(program, tile, is_paired)
        self.launch(kernel, (-(-items // kernel.threads), 1, 1), total_items=items, y_block_rows=block_rows, out=parts)
        return sum_of_parts(self.gpu, parts, program.result_dtype)

    # Lists.

    def _run_list(self, kernel: kernels.Kernel, **fields: Any) -> None:
        total = self.job.x_count * self.batches
        if total:
            self.launch(kernel, (-(-total // kernel.x_rows), 1, 1), total_items=total, **fields)

    def listed_pairs(self) -> Array:
        job, program = self.job, self.job.program
        out = self._empty(job.x_count)
        is_wide = not job.x.is_sparse and job.x.width * job.x.values.itemsize >= tuning.MIN_PAIRED_TILE_BYTES
        if is_wide and not self.batch_shape:
            kernel = tiles.plain_kernel(program, tiling.paired_tile(program), stores.store_paired, self.compensates)
            self._run_list(kernel, out=out, tiles_per_group=1, row_stop=job.x_count)
        else:
            self._run_list(kernels.listed_pairs(program, job.x.is_sparse, self.compensates), out=out)
        return out

    def _stats(self) -> Array | None:
        stat_count = sum(not output.per_column for output in self.job.program.outputs)
        return self._empty(self.job.x_count, stat_count) if stat_count else None

    def map_rows(self, nan_flag: Array | None = None) -> Rows:
        job = self.job
        gives_values = job.program.outputs[0].per_column
        out = self._empty(job.x_count, job.x.width) if gives_values else None
        stats = self._stats()
        self._run_list(kernels.single_rows(job.program, False), out=out, out_stats=stats, nan_flag=nan_flag)
        return Rows(out if gives_values else job.x.values, stats)

    def map_to_bytes(self) -> Rows:
        job = self.job
        slices = sum(output.per_column for output in job.program.outputs)
        padded_width = -(-job.x.width // tiling.BYTE_COLUMNS) * tiling.BYTE_COLUMNS
        words = cupy.empty((job.x_count, slices * padded_width // 4), "int32")
        stats = self._stats()
        kernel = kernels.single_rows(job.program, True)
        self._run_list(kernel, out_bytes=words, padded_width=padded_width, out_stats=stats)
        return Rows(words, stats)
