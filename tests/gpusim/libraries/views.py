"""Checked NumPy views of device memory.

Device memory is really host memory, so a stand-in works on it in place and adds no copies to the counts.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import driver

# Values of cudaDataType.
CUDA_DTYPES = {0: "float32", 1: "float64", 2: "float16", 3: "int8", 10: "int32"}


def routine(function: Callable) -> Callable:
    """Make a stand-in act as a kernel does: it counts as a launch, never warns, and is named in its faults."""

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        driver.count_library_launch()
        try:
            with np.errstate(all="ignore"):
                return function(*arguments, **options)
        except RuntimeError as error:
            library = function.__module__.rpartition(".")[2]
            raise RuntimeError(f"{error}, in {library}.{function.__name__}") from None

    return run


def _strided(pointer: int, dtype: DTypeLike, shape: tuple, strides: tuple, writes: bool) -> np.ndarray:
    import cupy

    if 0 in shape:
        return np.empty(shape, dtype)
    extents = [(length - 1) * stride for length, stride in zip(shape, strides)]
    bytes_before = -sum(extent for extent in extents if extent < 0)
    size = sum(map(abs, extents)) + np.dtype(dtype).itemsize
    start = pointer - bytes_before
    driver.check_library_access(start, size, writes, cupy.cuda.get_current_stream().ptr)

    view = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(start), bytes_before, strides)
    view.flags.writeable = writes
    return view


def vector(pointer: int, dtype: DTypeLike, length: int, *, writes: bool = False) -> np.ndarray:
    return _strided(pointer, dtype, (length,), (np.dtype(dtype).itemsize,), writes)


def matrix(pointer: int, dtype: DTypeLike, rows: int, columns: int, ld: int, *, writes: bool = False) -> np.ndarray:
    """A column-major matrix, whose columns start `ld` elements apart (the leading dimension, in BLAS's terms)."""
    if ld < max(1, rows):
        raise RuntimeError(f"invalid value: the leading dimension is {ld} for {rows} rows")
    itemsize = np.dtype(dtype).itemsize
    return _strided(pointer, dtype, (rows, columns), (itemsize, ld * itemsize), writes)


def view_of(array: Any, *, writes: bool = False) -> np.ndarray:
    """The memory of a CuPy array."""
    return _strided(array.data.ptr, array.dtype, array.shape, array.strides, writes)


def to_device(values: np.ndarray, order: str = "C") -> Any:
    """A new CuPy array with these values."""
    import cupy

    array = cupy.empty(values.shape, values.dtype, order)
    view_of(array, writes=True)[...] = values
    return array
