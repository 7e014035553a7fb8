"""The CUDA backend: jobs on CuPy arrays, as kernels that NVRTC compiles."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, cast

import cupy

from gpuprox._backends import from_matrix
from gpuprox._backends.base import Backend, NanWatch, Tuning
from gpuprox._backends.cuda import folds, loops, lower, namespace, search, tree_search, tuning
from gpuprox._backends.cuda.column_products import column_products
from gpuprox._backends.cuda.device import Device, checked_number
from gpuprox._backends.cuda.elementwise import column_sums, elementwise
from gpuprox._backends.cuda.joint_counts import joint_count_sums
from gpuprox._backends.cuda.launch import Launch
from gpuprox._backends.cuda.top_k import GpuTopK, LongTopK, SelectedTopK
from gpuprox._backends.job import Job, Rows
from gpuprox._backends.tree import NearestInTree, WithinInTree
from gpuprox._compiler.folds import Folded
from gpuprox._compiler.reductions import Condensed, Matrix, Nearest, Paired, Reduction, SumOverY, Within
from gpuprox._inputs.limits import Limits, Share
from gpuprox._types import Array


class _FlaggingWatch(NanWatch):
    """The kernels set a flag on the card, so the host waits once, and only when it asks."""

    def __init__(self, backend: Cuda) -> None:
        self._gpu = backend.gpu
        self._flag = cupy.zeros((), "int32")

    def map_rows(self, job: Job) -> Rows:
        return Launch(self._gpu, job).map_rows(self._flag)

    def saw_nan(self) -> bool:
        return bool(self._flag)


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
        return tuning.tuning_of(self.gpu.capability)

    def supports(self, op: str) -> bool:
        return lower.can_lower(op)

    def run(self, job: Job, reduction: Reduction[Any]) -> Any:
        match reduction:
            case Matrix(out):
                return Launch(self.gpu, job).matrix(out)
            case Condensed(out):
                return Launch(self.gpu, job).condensed(out)
            case Paired():
                return Launch(self.gpu, job).listed_pairs()
            case SumOverY(is_paired):
                return Launch(self.gpu, job).sum_over_y(is_paired)
            case Nearest(best):
                return search.nearest(self.gpu, job, cast(GpuTopK, best))
            case Within():
                return search.within(self.gpu, job, reduction)
            case NearestInTree():
                return tree_search.nearest(self, self.gpu, job, reduction)
            case WithinInTree():
                return tree_search.within(self, self.gpu, job, reduction)
            case Folded() if job.x.is_sparse:
                return from_matrix.fold(self, job, reduction)
            case Folded():
                return folds.fold(self, self.gpu, job, reduction)
        raise NotImplementedError(f"the CUDA backend has no reduction {reduction!r}")

    def map_rows(self, job: Job) -> Rows:
        return Launch(self.gpu, job).map_rows()

    def map_to_bytes(self, job: Job) -> Rows:
        return Launch(self.gpu, job).map_to_bytes()

    def nan_watch(self) -> NanWatch:
        return _FlaggingWatch(self)

    def top_k(self, rows_shape: tuple[int, ...], k: int, dtype: str) -> GpuTopK:
        if k <= tuning.MAX_SELECTED:
            return SelectedTopK(self.gpu, rows_shape, k, dtype)
        return LongTopK(self, rows_shape, k, dtype)

    def free_bytes(self) -> float:
        return self.gpu.free_bytes()

    def workspace_bytes(self, limits: Limits, wanted: float, share: float = Share.SCRATCH) -> float:
        return self.gpu.workspace_bytes(limits, wanted, share)

    def scope(self, threads: int | None = None) -> AbstractContextManager[Any]:
        return self.gpu.scope()

    def wait(self) -> None:
        self.gpu.wait()

    def contiguous(self, array: Array, dtype: str) -> Array:
        array = self.xp.ascontiguousarray(array, dtype=dtype)
        if array.data.ptr % array.itemsize:  # it is misaligned, as packed bytes may be when viewed as words
            return array.view("uint8").copy().view(dtype)
        return array

    def elementwise(self, function: Callable[..., Any], *operands: Any, **constants: Any) -> Any:
        return elementwise(self.gpu, function, operands, constants)

    def column_sums(
        self, function: Callable[..., Any], *operands: Any, dtype: str | None = None, **constants: Any
    ) -> tuple[Array, ...]:
        return column_sums(self.gpu, function, operands, constants, dtype or "float64")

    def column_products(self, x: Array, y: Array) -> Array:
        return column_products(self.gpu, x, y)


@cache
def _backend(number: int) -> Cuda:
    return Cuda(Device(number))


def backend_on(number: int | None) -> Cuda:
    """By default, on the current GPU."""
    return _backend(checked_number(number))
