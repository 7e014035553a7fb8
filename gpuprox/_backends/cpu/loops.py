"""Compile the shared loops with Numba, as C functions of pointers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from numba.extending import intrinsic, overload, register_jitable

from gpuprox._backends.cpu.target import once
from gpuprox._compiler import loops


@intrinsic
def _advanced(_: Any, pointer: Any, places: Any) -> Any:
    return pointer(pointer, numba.int64), lambda context, builder, signature, given: builder.gep(given[0], [given[1]])


@overload(loops.offset)
def _offset(pointer, places):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
    return lambda pointer, places: _advanced(pointer, places)


for _name in ("lane", "first_job", "job_step", "sync", *loops.HELPERS):
    register_jitable(forceinline=True)(getattr(loops, _name))


@once
def _function(body: Callable[..., None], kinds: tuple[str, ...]) -> Any:
    types = (numba.types.CPointer(getattr(numba, kind[:-1])) if kind[-1] == "*" else numba.int64 for kind in kinds)
    signature = numba.void(*types)
    try:
        return numba.cfunc(signature, cache=True)(body)
    except (RuntimeError, OSError):  # nowhere to write the cache
        return numba.cfunc(signature)(body)


@cache
def compiled(body: Callable[..., None], kinds: tuple[str, ...]) -> Any:
    kinds = (*loops.FIRST_ARGUMENTS, *kinds)
    signature = ctypes.CFUNCTYPE(None, *(ctypes.c_void_p if kind[-1] == "*" else ctypes.c_int64 for kind in kinds))
    return signature(_function(body, kinds).address)
