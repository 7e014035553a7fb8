"""Run irregular loops on a GPU, with a warp in the place of a thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuprox._backends.cuda import intrinsics
from gpuprox._backends.cuda.device import MAX_LAUNCH_WORK, Device
from gpuprox._backends.cuda.intrinsics import WARP
from gpuprox._backends.cuda.transpile import Call, device_rawkernel, jit_type, registers, source_of
from gpuprox._compiler import loops
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import blocks_by_work
from gpuprox._types import Array

# A block is one warp, and a multiprocessor holds at most 32 blocks. That leaves each thread 64 registers.
_WARPS_PER_MULTIPROCESSOR = 32
_CHUNK = 16  # it takes half of those registers, and must divide a warp
_INSTRUCTIONS_PER_WORK = 16  # with the waits for memory
_INSTRUCTIONS_PER_LISTED_WORK = 100  # a loop over a table of jobs may keep few lanes busy

_BALLOT = "__ballot_sync(~0u, condition)"
_BROADCAST = """
    __shared__ __align__(16) long long chunk[CHUNK];
    __syncthreads();
    if (threadIdx.x < CHUNK) chunk[threadIdx.x] = pointer[threadIdx.x];
    __syncthreads();
    return chunk;
"""
# The functions of the loop language: what each returns, its parameters and its body.
_FUNCTIONS = {
    "lane": ("int64", "", "return threadIdx.x;"),
    "first_job": ("int64", "", "return blockIdx.x;"),
    "job_step": ("int64", "", "return gridDim.x;"),
    "sync": (None, "", "__syncthreads();"),
    "as_int32": ("int32*", "long long* pointer", "return (int*)pointer;"),
    "as_float64": ("float64*", "long long* pointer", "return (double*)pointer;"),
    "count_bits": ("int64", "long long word", "return __popcll(word);"),
    "choose": ("int64", "bool condition, long long a, long long b", "return condition ? a : b;"),
    "abs": ("float64", "double value", "return fabs(value);"),
    "sqrt": ("float64", "double value", "return sqrt(value);"),
    "at_difference": ("int64", "long long* table, int a, int b", "return table[a - b];"),
    "increment": (None, "int* counters, long long place", "atomicAdd(counters + place, 1);"),
    "count_lanes": ("int64", "bool condition", f"return __popc({_BALLOT});"),
    "count_earlier_lanes": ("int64", "bool condition", f"return __popc({_BALLOT} & ((1u << threadIdx.x) - 1));"),
    "first_lane": ("int64", "bool condition", f"return __ffs({_BALLOT} | 1u << 31) - 1;"),
    "chunk_length": ("int64", "long long remaining", "return CHUNK;"),
    "broadcast_chunk": ("int64*", "long long* pointer", _BROADCAST),
}
_FOR_SEQUENTIAL_JOBS = {
    "first_job": ("int64", "", "return (long long)blockIdx.x * blockDim.x + threadIdx.x;"),
    "job_step": ("int64", "", "return (long long)gridDim.x * blockDim.x;"),
}


@cache
def _type_of(dtype: str) -> Any:
    """`cupyx.jit` compares the types of pointers by identity, when a variable is given another."""
    return jit_type(dtype)


class _EmptyChunk(Call):
    def call(self, env: Any, *arguments: Any) -> Any:
        return registers.call_const(env, "int64", _CHUNK)


@cache
def _source(loop: loops.Loop, types: tuple[str, ...], is_sequential: bool) -> str:
    """Transpile the loop and its helpers, with the names of the loop language bound to their meaning on a GPU."""
    helpers: dict[str, Any] = {"offset": loops.offset, **loops.helpers_of(loop)}
    names: dict[str, Any] = {
        "LANES": np.int64(WARP),
        "CHUNK": np.int64(_CHUNK),
        "empty_chunk": _EmptyChunk("empty_chunk"),
    }
    functions = [intrinsics.SOURCE, f"constexpr int CHUNK = {_CHUNK};"]
    language = _FUNCTIONS | _FOR_SEQUENTIAL_JOBS if is_sequential else _FUNCTIONS
    for name, (returns, parameters, body) in language.items():
        names[name] = Call(f"loop_{name}", returns and _type_of(returns))
        functions.append(f"__device__ inline {names[name].returns} loop_{name}({parameters}) {{ {body} }}")
    copies = {one: FunctionType(one.__code__, dict(one.__globals__)) for one in (*helpers.values(), loop)}
    names |= {name: device_rawkernel(copies[helper]) for name, helper in helpers.items()}
    for copy in copies.values():
        copy.__globals__.update(names)
    kernel = copies[loop]
    occupancy = WARP, _WARPS_PER_MULTIPROCESSOR
    source = source_of(kernel, list(map(_type_of, types)), "\n".join(functions), occupancy)
    return source.replace(f"void {loop.__name__}(", "void kernel(")


class _Launch(NamedTuple):
    which_jobs: tuple[Any, ...]  # the loop's first arguments
    job_count: int
    instructions: float


def _listed_launches(gpu: Device, jobs: np.ndarray, max_instructions: float) -> Iterator[_Launch]:
    table = gpu.upload(jobs)
    instructions = jobs[:, -1] * float(_INSTRUCTIONS_PER_LISTED_WORK)
    for start, stop in blocks_by_work(instructions, max_instructions):
        yield _Launch((table[start:stop], stop - start), stop - start, instructions[start:stop].sum())


def _numbered_launches(jobs: loops.NumberedJobs, workers: int, max_instructions: float) -> Iterator[_Launch]:
    """Each but the last of a stage gives all the workers the same number of jobs."""
    for stage, work in enumerate((jobs.counts @ jobs.work).tolist()):
        blocks = jobs.blocks(stage, max_instructions / _INSTRUCTIONS_PER_WORK, unit=workers)
        for start, stop in blocks:
            yield _Launch((stage, start, stop), stop - start, work * _INSTRUCTIONS_PER_WORK / len(blocks))


def run_loop(
    gpu: Device, loop: loops.Loop, jobs: loops.Jobs, scratch_size: int, arguments: Sequence[Any], limits: Limits
) -> Array:
    """See `LoopRunner`."""
    is_sequential = isinstance(jobs, loops.NumberedJobs) and jobs.are_sequential
    source = _source(loop, loops.argument_types(jobs, arguments), is_sequential)
    job_count = int(jobs.counts.sum(axis=1).max()) if isinstance(jobs, loops.NumberedJobs) else len(jobs)
    resident = _WARPS_PER_MULTIPROCESSOR * gpu.multiprocessors * (WARP if is_sequential else 1)
    workers = min(job_count, resident)
    if scratch_size:
        workers = max(1, int(gpu.workspace_bytes(limits, 8 * scratch_size * workers)) // (8 * scratch_size))
    max_instructions = MAX_LAUNCH_WORK * workers / min(job_count, resident)  # fewer workers take longer
    if isinstance(jobs, loops.NumberedJobs):
        launches = _numbered_launches(jobs, workers, max_instructions)
    else:
        launches = _listed_launches(gpu, jobs, max_instructions)

    space = cupy.zeros(workers * scratch_size + 1, "int64")
    stop_flag = space[-1:]
    queued = 0.0
    for launch in launches:
        # With no scratch to share out, each job has a worker, and the GPU balances them.
        blocks = min(workers, launch.job_count) if scratch_size else launch.job_count
        threads = WARP
        if is_sequential:  # a thread beyond the workers would have no scratch
            threads = min(WARP, blocks)
            blocks = min(workers // threads, -(-blocks // threads))
        gpu.launch(source, (blocks, 1, 1), threads, [*launch.which_jobs, space, scratch_size, stop_flag, *arguments])
        queued += launch.instructions
        if queued > max_instructions / 2:  # so that Ctrl-C is seen
            gpu.wait()
            queued = 0.0
    return space[:scratch_size]
