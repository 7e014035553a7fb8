"""Run irregular loops on a GPU, with a warp in the place of a thread."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import FunctionType
from typing import Any

import cupy
import numpy as np

from gpuprox._backends.cuda.device import MAX_LAUNCH_WORK, Device
from gpuprox._backends.cuda.intrinsics import WARP
from gpuprox._backends.cuda.transpile import Call, device_function, jit_type, source_of
from gpuprox._compiler import loops
from gpuprox._inputs.limits import Limits, Share
from gpuprox._ranges import blocks_by_work
from gpuprox._types import Array

_MAX_WARPS = 8192
_INSTRUCTIONS_PER_WORK = 100  # a loop keeps few lanes busy, and waits for memory
_POSITIONS = {"lane": "threadIdx.x", "first_job": "blockIdx.x", "job_step": "gridDim.x"}


@cache
def _source(loop: loops.Loop, types: tuple[str, ...]) -> str:
    """Transpile the loop and its helpers, with the names of the loop language bound to their meaning on a GPU."""
    names: dict[str, Any] = {**loop.__globals__, "LANES": np.int64(WARP), "sync": Call("__syncthreads")}
    names |= {name: Call(name, "int64") for name in _POSITIONS}
    helpers: dict[str, Any] = {"offset": loops.offset, **loops.helpers_of(loop)}
    for name, helper in helpers.items():
        names[name] = device_function(FunctionType(helper.__code__, names))
    functions = (f"__device__ inline long long {name}() {{ return {value}; }}" for name, value in _POSITIONS.items())
    source = source_of(FunctionType(loop.__code__, names), list(map(jit_type, types)), "\n".join(functions))
    return source.replace(f"void {loop.__name__}(", "void kernel(")


def run_loop(
    gpu: Device, loop: loops.Loop, jobs: np.ndarray, scratch_size: int, arguments: Sequence[Any], limits: Limits
) -> Array:
    """See `LoopRunner`."""
    source = _source(loop, loops.argument_types(arguments))
    affordable = int(limits.bytes_for(Share.SCRATCH) // (8 * scratch_size))
    warps = max(1, min(len(jobs), _MAX_WARPS, affordable))
    job_table = gpu.upload(jobs)
    scratch = cupy.zeros(warps * scratch_size, "int64")
    stop_flag = cupy.zeros(1, "int64")
    for start, stop in blocks_by_work(jobs[:, -1], MAX_LAUNCH_WORK / _INSTRUCTIONS_PER_WORK):
        first_arguments = job_table[start:stop], stop - start, scratch, scratch_size, stop_flag
        gpu.launch(source, (min(warps, stop - start), 1, 1), WARP, [*first_arguments, *arguments])
        gpu.wait()
    return scratch[:scratch_size]
