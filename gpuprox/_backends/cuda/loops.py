"""Transpile the shared loops, with a warp in the place of the one thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from gpuprox._backends.cuda.transpile import Call, device_function, source_of
from gpuprox._compiler import loops

LANES = 32
_PLACES = {"lane": "threadIdx.x", "first_job": "blockIdx.x", "job_step": "gridDim.x"}


@cache
def source(body: Callable[..., None], kinds: tuple[str, ...]) -> str:
    names: dict[str, Any] = {**vars(loops), "LANES": np.int64(LANES), "sync": Call("__syncthreads")}
    names |= {name: Call(name, "int64") for name in _PLACES}
    for name in ("offset", *loops.HELPERS):
        names[name] = device_function(FunctionType(names[name].__code__, names))
    places = "\n".join(f"__device__ inline long long {name}() {{ return {value}; }}" for name, value in _PLACES.items())
    code = source_of(FunctionType(body.__code__, names), (*loops.FIRST_ARGUMENTS, *kinds), places)
    return code.replace(f"void {body.__name__}(", "void kernel(")
