"""Run irregular loops on the threads. Numba compiles each as a C function of pointers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, overload, register_jitable

from gpuprox._backends.cpu import threads
from gpuprox._backends.cpu.arguments import AlignedSpace, address
from gpuprox._backends.cpu.compiled import compiled_once
from gpuprox._backends.cpu.schedule import MAX_STEP_WORK, step_work
from gpuprox._compiler import loops
from gpuprox._inputs.forking import no_fork
from gpuprox._inputs.limits import Limits, Share
from gpuprox._ranges import Block, blocks_by_work

_CACHE_LINE = 64


@intrinsic
def _advanced(_: Any, pointer: Any, places: Any) -> Any:
    return pointer(pointer, numba.int64), lambda context, builder, signature, given: builder.gep(given[0], [given[1]])


@overload(loops.offset)
def _offset(pointer, places):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
    return lambda pointer, places: _advanced(pointer, places)


def _cast_pointer(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    return builder.bitcast(given[0], context.get_value_type(signature.return_type))


@intrinsic
def _int32_pointer(_: Any, pointer: Any) -> Any:
    return _numba_type("int32*")(pointer), _cast_pointer


@overload(loops.as_int32)
def _as_int32(pointer):  # type: ignore[no-untyped-def]
    return lambda pointer: _int32_pointer(pointer)


@intrinsic
def _float64_pointer(_: Any, pointer: Any) -> Any:
    return _numba_type("float64*")(pointer), _cast_pointer


@overload(loops.as_float64)
def _as_float64(pointer):  # type: ignore[no-untyped-def]
    return lambda pointer: _float64_pointer(pointer)


@intrinsic
def _popcount(_: Any, word: Any) -> Any:
    return numba.int64(numba.int64), lambda context, builder, signature, given: builder.ctpop(given[0])


@overload(loops.count_bits)
def _count_bits(word):  # type: ignore[no-untyped-def]
    return lambda word: _popcount(word)


def _opaque(builder: Any, value: Any) -> Any:
    """The same value, through empty assembly that hides from LLVM where it came from."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


@intrinsic
def _masked_choice(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        holds, first, second = given
        mask = _opaque(builder, builder.sext(holds, first.type))  # LLVM would make a branch of a mask that it knew
        return builder.add(second, builder.and_(builder.sub(first, second), mask))

    return numba.int64(numba.boolean, numba.int64, numba.int64), generate


@overload(loops.choose)
def _choose(condition, if_true, if_false):  # type: ignore[no-untyped-def]
    return lambda condition, if_true, if_false: _masked_choice(condition, if_true, if_false)


@intrinsic
def _chunk_on_stack(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        chunk = cgutils.alloca_once(builder, context.get_value_type(numba.int64), int(loops.CHUNK))
        chunk.align = _CACHE_LINE
        return _opaque(builder, chunk)  # or LLVM fills it by vector gathers, which are slower than loads

    return _numba_type("int64*")(), generate


@overload(loops.empty_chunk, inline="always")  # so that the chunk is in the caller's frame
def _empty_chunk():  # type: ignore[no-untyped-def]
    return lambda: _chunk_on_stack()


@cache
def _make_callable_from_loops(function: Callable[..., Any]) -> None:
    register_jitable(forceinline=True, error_model="numpy")(function)  # as on a GPU, a division by 0 does not raise


def _numba_type(name: str) -> Any:
    scalar = getattr(numba, name.removesuffix("*"))
    return numba.types.CPointer(scalar) if name.endswith("*") else scalar


@compiled_once
def _compiled(loop: loops.Loop, types: tuple[str, ...]) -> Any:
    with no_fork:
        for helper in (*loops.PLAIN_FUNCTIONS, *loops.helpers_of(loop).values()):
            _make_callable_from_loops(helper)
        signature = numba.void(*map(_numba_type, types))
        try:
            return numba.cfunc(signature, cache=True)(loop)
        except Exception:  # unpickling a damaged cache can raise anything, and there may be nowhere to write one
            with suppress(OSError, RuntimeError):
                FunctionCache(loop).flush()  # so that the next process writes it anew
            return numba.cfunc(signature)(loop)


@cache
def _callable(loop: loops.Loop, types: tuple[str, ...]) -> Any:
    """It takes addresses as integers, and releases the GIL."""
    signature = ctypes.CFUNCTYPE(None, *(ctypes.c_void_p if name.endswith("*") else ctypes.c_int64 for name in types))
    return signature(_compiled(loop, types).address)


def _steps(jobs: loops.Jobs, thread_count: int) -> list[list[Block]]:
    """For each stage, the blocks of jobs that the threads take in turn."""
    if isinstance(jobs, loops.NumberedJobs):
        stage_work = (jobs.counts @ jobs.work).tolist()
        return [jobs.blocks(stage, step_work(work, thread_count)) for stage, work in enumerate(stage_work)]
    job_work = jobs[:, -1]
    return [blocks_by_work(job_work, step_work(float(job_work.sum()), thread_count))]


def run_loop(
    loop: loops.Loop, jobs: loops.Jobs, scratch_size: int, arguments: Sequence[Any], limits: Limits
) -> np.ndarray:
    """See `LoopRunner`."""
    run = _callable(loop, loops.argument_types(jobs, arguments))
    own_arguments = [argument if isinstance(argument, int) else address(argument) for argument in arguments]
    scratch_bytes = 8 * max(1, scratch_size)
    scratch_spaces: dict[int, AlignedSpace] = {}
    stop_flag = np.zeros(1, np.int64)

    def work(stage: int, worker: int, block: Block) -> None:
        if worker not in scratch_spaces:
            scratch_spaces[worker] = AlignedSpace(scratch_bytes)
        start, stop = block
        which = (stage, start, stop) if isinstance(jobs, loops.NumberedJobs) else (address(jobs[start:]), stop - start)
        run(*which, scratch_spaces[worker].address, scratch_size, address(stop_flag), *own_arguments)

    affordable = max(1, int(limits.bytes_for(Share.SCRATCH) // scratch_bytes))
    thread_count = min(threads.thread_count(limits), affordable)
    job_work = jobs.work if isinstance(jobs, loops.NumberedJobs) else jobs[:, -1]
    interrupt = (lambda: stop_flag.fill(1)) if job_work.max() > MAX_STEP_WORK else None
    for stage, steps in enumerate(_steps(jobs, thread_count)):
        threads.run(partial(work, stage), [[step] for step in steps], limits._replace(threads=thread_count), interrupt)
    return scratch_spaces.popitem()[1].view(np.int64)
