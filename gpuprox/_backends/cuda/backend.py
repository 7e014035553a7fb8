"""The CUDA backend: jobs on CuPy arrays, as kernels that NVRTC compiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

from gpuprox._backends import from_matrix
from gpuprox._backends.base import GPU_TUNING, Backend, Tuning
from gpuprox._backends.cuda import kernels, loops, lower, namespace, search
from gpuprox._backends.cuda.column_products import column_products
from gpuprox._backends.cuda.device import Device, checked_number
from gpuprox._backends.cuda.elementwise import column_sums, elementwise
from gpuprox._backends.cuda.joint_counts import TABLE_SIZES, joint_count_sums
from gpuprox._backends.cuda.launch import Launch
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.reductions import Condensed, Fold, Matrix, Nearest, Paired, Reduction, TopK, Within
from gpuprox._inputs.limits import Limits, Share
from gpuprox._types import Array

_MIN_MIRRORED_COST = 128  # below this, scattered stores cost more than measuring a pair again
_TUNING = GPU_TUNING._replace(
    fuses_elementwise=True,
    has_float32_column_products=True,
    ranks_by_table=True,
    max_popcount_cells=25,  # bits cost more with each cell, and a table's atomic additions collide less
    min_popcount_pairs=2**14,  # fewer leave most of the card idle, since only tables split the samples
    max_joint_table_cells=max(TABLE_SIZES),
)


class Cuda(Backend):
    """Runs on one GPU, on its current stream."""

    def __init__(self, gpu: Device) -> None:
        self.gpu = gpu
        self.xp = namespace
        self.device = gpu.scope()
        self.index_dtype = namespace.int64
        self.run_loop = partial(loops.run_loop, gpu)
        self.joint_count_sums = partial(joint_count_sums, gpu)

    @property
    def tuning(self) -> Tuning:
        return _TUNING

    def supports(self, op: str) -> bool:
        return lower.can_lower(op)

    def run(self, job: Job, reduction: Reduction[Any]) -> Any:
        match reduction:
            case Matrix(out):
                return self._matrix(Launch(self.gpu, job), out)
            case Condensed(out):
                return self._condensed(Launch(self.gpu, job), out)
            case Paired():
                return Launch(self.gpu, job).listed_pairs()
            case Nearest(best):
                return search.nearest(self, self.gpu, job, best)
            case Within():
                return search.within(self.gpu, job, reduction)
            case Fold():
                return from_matrix.fold(self, job, reduction)
        raise NotImplementedError(f"the CUDA backend has no reduction {reduction!r}")

    def _matrix(self, launch: Launch, out: Array | None) -> Array:
        job = launch.job
        if out is None:
            out = launch.empty(job.x.count, job.y.count)
        mirrors = job.is_symmetric and job.x.width * job.program.term_cost >= _MIN_MIRRORED_COST
        launch.all_pairs(kernels.store_in_matrix, out=out, mirrors=mirrors)
        return out

    def _condensed(self, launch: Launch, out: Array | None) -> Array:
        if out is None:
            out = launch.empty(math.comb(launch.job.x.count, 2))
        launch.all_pairs(kernels.store_condensed, out=out)
        return out

    def map_rows(self, job: Job, out: Array | None = None) -> Rows:
        return Launch(self.gpu, job).map_rows()

    def top_k(self, rows_shape: tuple[int, ...], k: int, dtype: str) -> TopK:
        return from_matrix.SortedTopK(self, rows_shape, k, dtype)

    def free_bytes(self) -> float:
        return self.gpu.free_bytes()

    def workspace_bytes(self, limits: Limits, wanted: float, share: float = Share.SCRATCH) -> float:
        return self.gpu.workspace_bytes(limits, wanted, share)

    def scope(self, threads: int | None = None) -> AbstractContextManager[Any]:
        return self.gpu.scope()

    def contiguous(self, array: Array, dtype: str) -> Array:
        array = self.xp.ascontiguousarray(array, dtype=dtype)
        if array.data.ptr % array.itemsize:  # it is misaligned, as packed bytes may be when viewed as words
            return array.view("uint8").copy().view(dtype)
        return array

    def elementwise(self, function: Callable[..., Any], *operands: Any, **constants: Any) -> Any:
        return elementwise(self.gpu, function, operands, constants)

    def column_sums(self, function: Callable[..., Any], *operands: Any, **constants: Any) -> tuple[Array, ...]:
        return column_sums(self.gpu, function, operands, constants)

    def column_products(self, x: Array, y: Array) -> Array:
        return column_products(self.gpu, x, y)


@cache
def _backend(number: int) -> Cuda:
    return Cuda(Device(number))


def backend_on(number: int | None) -> Cuda:
    """By default, on the current GPU."""
    return _backend(checked_number(number))
