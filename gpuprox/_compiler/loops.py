"""The small language of irregular loops, each written once for Numba and for `cupyx.jit`.

A loop is a Python function of flat pointers and 64-bit integers, and may call other such functions of its module.
Its first arguments are a table of jobs, their count, scratch space, the size of one worker's scratch, and a flag that
asks it to stop. Its own arguments follow.

A worker is a thread on the CPU, and a warp on a GPU. The names below stand as they are on the CPU, where a worker has
one lane. For a GPU they are replaced, so that the lanes of a warp share each loop that steps by `LANES`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

Loop = Callable[..., None]

_FIRST_ARGUMENT_TYPES = ("int64*", "int64", "int64*", "int64", "int64*")
# Plain 0 and 1 would be 32-bit in a CUDA kernel.
ZERO = np.int64(0)
ONE = np.int64(1)
LANES = np.int64(1)


def lane() -> Any:
    return ZERO


def first_job() -> Any:
    return ZERO


def job_step() -> Any:
    return ONE


def sync() -> None:
    """Wait for the worker's other lanes, so that what each has written can be read."""


def offset(pointer: Any, places: Any) -> Any:
    return pointer + places


def argument_types(own_arguments: Sequence[Any]) -> tuple[str, ...]:
    """The types that a loop is compiled for: dtypes, with a "*" for a pointer."""
    own = ("int64" if isinstance(argument, int) else f"{argument.dtype.name}*" for argument in own_arguments)
    return *_FIRST_ARGUMENT_TYPES, *own


def helpers_of(loop: Loop) -> dict[str, FunctionType]:
    """The functions of its own module that a loop calls, directly or through others."""
    helpers: dict[str, FunctionType] = {}
    for name in loop.__code__.co_names:
        value = loop.__globals__.get(name)
        if isinstance(value, FunctionType) and value.__module__ == loop.__module__:
            helpers |= {name: value, **helpers_of(value)}
    return helpers
