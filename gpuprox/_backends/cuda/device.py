"""One GPU: its memory, its streams, and compiling and launching kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from gpuprox._backends import disk_cache
from gpuprox._backends.cuda import interop
from gpuprox._inputs.limits import Limits, Share
from gpuprox._types import Array

# Contraction would fuse a·w − b·w, which then is not 0 when a = b.
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")
MAX_LAUNCH_WORK = 2e12  # instructions: about a tenth of a second, so that Ctrl-C is seen
_FREE_SHARE = 1 / 2  # of the free memory, which stands in for `memory` if that is not given and a workspace needs it


def _machine_code(source: str) -> bytes:
    """For the current GPU. `cupy.RawKernel` would flush float32 subnormals to zero."""

    def compile_it() -> bytes:
        return cupy.cuda.compiler.compile_using_nvrtc(source, COMPILER_OPTIONS, cache_in_memory=True)[0]

    compiler = cupy.__version__, cupy.cuda.nvrtc.getVersion(), COMPILER_OPTIONS
    return disk_cache.load_or_compile(f"{compiler} {cupy.cuda.Device().compute_capability}\n{source}", compile_it)


@lru_cache(maxsize=512)
def _compiled(source: str, number: int, shared_bytes: int) -> Any:
    """For the current GPU, whose number this is."""
    module = cupy.cuda.Module()
    module.load(_machine_code(source))
    kernel = module.get_function("kernel")
    if shared_bytes:
        driver = cupy.cuda.driver
        driver.funcSetAttribute(kernel.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return kernel


def device_dtype(dtype: np.dtype) -> np.dtype:
    """The nearest dtype that a GPU has: in native byte order, and no wider than float64."""
    return np.dtype("float64") if dtype.itemsize > 8 else dtype.newbyteorder("=")


def checked_number(number: int | None) -> int:
    """The number of a GPU that exists. By default, the current one."""
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"CuPy finds no usable GPU: install NVIDIA's driver, or leave out device ({error})"
        ) from error
    if number is None:
        return cupy.cuda.runtime.getDevice()
    if number >= count:
        present = ", ".join(f"'cuda:{k}'" for k in range(count))
        raise ValueError(f"device is 'cuda:{number}', but this process has only {present}")
    return number


class Device:
    """One GPU. Call its other methods within `scope`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.multiprocessors = self.scope().attributes["MultiProcessorCount"]
        self.capability = int(self.scope().compute_capability)  # 90 for sm_90

    def scope(self) -> Any:
        return cupy.cuda.Device(self.number)

    def free_bytes(self) -> int:
        with self.scope():
            return cupy.cuda.runtime.memGetInfo()[0] + interop.pooled_bytes()

    def workspace_bytes(self, limits: Limits, wanted: float, share: float = Share.SCRATCH) -> float:
        """See `Backend.workspace_bytes`."""
        allowed = limits.bytes_for(share)
        if wanted > allowed and not limits.is_memory_given:
            allowed = max(allowed, _FREE_SHARE * self.free_bytes() * share)
        return min(wanted, allowed)

    def launch(
        self, source: str, grid: tuple[int, ...], threads: int, arguments: Sequence[Any], shared_bytes: int = 0
    ) -> None:
        """On the current stream. Arguments are CuPy arrays, 64-bit integers and packed structs."""
        kernel = _compiled(source, self.number, shared_bytes)
        kernel(grid, (threads,), tuple(np.int64(a) if isinstance(a, int) else a for a in arguments), shared_bytes)

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def upload(self, array: np.ndarray) -> Array:
        return cupy.asarray(np.ascontiguousarray(array, device_dtype(array.dtype)))

    def download(self, array: Array) -> np.ndarray:
        return cupy.asnumpy(array)
