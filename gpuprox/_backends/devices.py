"""Make the GPU that holds a call's data the current one, for the whole call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpuprox._backends.autocast import is_autocast, without_autocast
from gpuprox._inputs.arrays import is_dask, is_sparse, is_traced, library

_DLPACK_CUDA = 2
_NEVER_ON_A_GPU = frozenset({np.ndarray, str, int, float, bool, type(None)})


def gpu_number(value: Any) -> int | None:
    """The GPU that holds an array whose memory CuPy can use, or None for any other value."""
    name = library(value)
    if name == "cupy":
        array = value.data if is_sparse(value) else value
        return array.device.id if isinstance(array, sys.modules["cupy"].ndarray) else None
    if name not in ("torch", "jax") or not hasattr(value, "__dlpack__") or is_traced(value):
        return None
    if name == "torch":
        return value.device.index if value.is_cuda and find_spec("cupy") else None
    if len(value.devices()) > 1:
        return None
    kind, number = value.__dlpack_device__()
    return number if kind == _DLPACK_CUDA and find_spec("cupy") else None


def _array_of(value: Any) -> Any:
    """A sequence stands for its first item, a `Reference` for its rows, and a Dask array for its blocks."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if hasattr(type(value), "_device_array"):
        value = value._device_array
    return value._meta if is_dask(value) else value


def data_device(*values: Any) -> AbstractContextManager[Any]:
    """The scope of the first value that is on a GPU. In it PyTorch's autocast is off."""
    for value in map(_array_of, values):
        number = gpu_number(value)
        if number is not None:
            from gpuprox._backends.cuda import interop

            return without_autocast(value, interop.scope(library(value), number))
        if is_autocast(value):
            return without_autocast(value, nullcontext())
    return nullcontext()


def on_data_device[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Every public function and method has this, since CuPy only computes on its current device."""

    name = function.__qualname__

    @wraps(function)
    def scoped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from gpuprox._backends import dynamo

            return dynamo.call(scoped, name, arguments, options)
        if _NEVER_ON_A_GPU.issuperset(map(type, (*arguments, *options.values()))):  # spares small calls a scope
            return function(*arguments, **options)
        with data_device(*arguments, *options.values()):
            return function(*arguments, **options)

    return scoped
