"""Bind a job's arrays to a kernel, and launch it in parts that are short enough for Ctrl-C."""

from __future__ import annotations

import math
from typing import Any

import cupy

from gpuprox._backends.cuda import arguments, kernels, sparse
from gpuprox._backends.cuda.device import MAX_LAUNCH_WORK, Device
from gpuprox._backends.job import NO_DIAGONAL, Job, Rows
from gpuprox._compiler.program import PLAIN_SUM_TERMS
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_MAX_GRID_SIDE = 65535  # along its second and third axes
_MAX_PLAIN_SUM_TERMS = {"float32": PLAIN_SUM_TERMS, "float64": 4096}
_DENSE_COLUMNS_PER_ENTRY = 64  # that take as long as one step of a merge of sparse rows


def _row_arguments(name: str, rows: Rows) -> dict[str, Array]:
    if rows.is_sparse:
        csr = rows.values
        return {name: csr.data, f"{name}_indices": csr.indices, f"{name}_indptr": csr.indptr}
    values, stats = rows.contiguous(cupy)
    return {name: values, f"{name}_stats": stats}


class Launch:
    """Owns one job's arguments as kernels read them, and the choice of kernel and grids for it."""

    def __init__(self, gpu: Device, job: Job) -> None:
        self.gpu = gpu
        self.job = job
        self.batch_shape = job.batch_shape
        self.batches = math.prod(self.batch_shape)
        self.compensates = job.x.width > _MAX_PLAIN_SUM_TERMS[job.program.compute_dtype]
        self._arguments = {
            **_row_arguments("x", job.x),
            **_row_arguments("y", job.y),
            "x_index": job.x_index,
            "y_index": job.y_index,
            "n": job.x.count,
            "m": job.y.count,
            "width": job.x.width,
            "column_operands": job.column_operands,
            "column_operand_count": 0 if job.column_operands is None else job.column_operands.shape[-2],
            "batch_table": gpu.upload(job.batch_table()) if self.batch_shape else None,
            "diagonal": NO_DIAGONAL if job.diagonal is None else job.diagonal,
            **{
                arguments.scalar_field(job.program, name): float(job.scalars[name]) for name in job.program.scalar_names
            },
        }
        if job.x.is_sparse:
            self._arguments |= sparse.row_stats(gpu, job, self._arguments)

    def empty(self, *shape: int) -> Array:
        """A result, with the job's batch axes."""
        return cupy.empty((*self.batch_shape, *shape), self.job.program.result_dtype)

    def _launch(self, kernel: kernels.Kernel, grid: tuple[int, int, int], **fields: Any) -> None:
        packed = arguments.pack(self.job.program, self._arguments | fields)
        self.gpu.launch(kernel.source, grid, kernels.THREADS, [packed])

    def all_pairs(self, store: kernels.Store, **fields: Any) -> None:
        job = self.job
        n, m = job.x.count, job.y.count
        if not n * m * self.batches:
            return
        assert job.y_index is None, "this backend's tuning allows no pruning"
        if job.x.is_sparse and (plan := sparse.plan_index(self.gpu, job)):
            sparse.all_pairs(self.gpu, job, plan, store, self._arguments | fields)
            return
        if job.x.is_sparse:
            kernel = kernels.all_sparse_pairs(job.program, store)
            columns = _DENSE_COLUMNS_PER_ENTRY * job.y.values.data.size / m
        else:
            kernel = kernels.all_pairs(job.program, store, self.compensates)
            columns = job.x.width

        rows_per_launch = MAX_LAUNCH_WORK / (m * (columns * job.program.term_cost + 1))
        tiles_per_launch = max(1, int(min(rows_per_launch / kernel.x_rows, _MAX_GRID_SIDE)))
        x_blocks = blocks_of(n, tiles_per_launch * kernel.x_rows)
        batch_blocks = blocks_of(self.batches, min(rows_per_launch / max(n, kernel.x_rows), _MAX_GRID_SIDE))
        must_wait = len(x_blocks) * len(batch_blocks) > 1 or job.limits.on_progress
        for first_batch, batch_stop in batch_blocks:
            for first_row, row_stop in x_blocks:
                rows, batches = row_stop - first_row, batch_stop - first_batch
                grid = -(-m // kernel.y_rows), -(-rows // kernel.x_rows), batches
                self._launch(kernel, grid, first_batch=first_batch, first_row=first_row, **fields)
                if must_wait:
                    self.gpu.wait()
                job.limits.report(batches * rows * m)

    def _run_list(self, kernel: kernels.Kernel, out: Array, count: int) -> Array:
        total = count * self.batches
        if total:
            self._launch(kernel, (-(-total // kernel.x_rows), 1, 1), out=out, batch_items=count, total_items=total)
        return out

    def listed_pairs(self) -> Array:
        job = self.job
        count = job.x.count if job.x_index is None else len(job.x_index)
        kernel = kernels.listed_pairs(job.program, job.x.is_sparse, self.compensates, job.x_index is not None)
        return self._run_list(kernel, self.empty(count), count)

    def map_rows(self) -> Rows:
        x, program = self.job.x, self.job.program
        gives_values = program.outputs[0].per_column
        out = self._run_list(kernels.single_rows(program), self.empty(x.count, x.width if gives_values else 1), x.count)
        return Rows(out) if gives_values else Rows(x.values, out)
