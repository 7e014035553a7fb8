"""Read whatever a user holds as an array of real numbers in its own library."""

from __future__ import annotations

import copy
import mmap
import numbers
import sys
from typing import Any

import numpy as np

from gpuprox._types import Array, dtype_name, result_dtype

_LIBRARY_OF_PACKAGE = {
    "numpy": "numpy",
    "scipy": "numpy",
    "cupy": "cupy",
    "cupyx": "cupy",
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "dask": "dask",
}


def library(value: Any) -> str:
    """The library that an array comes from. A subclass counts as its base."""
    if isinstance(value, np.ndarray):
        return "numpy"
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    return next((_LIBRARY_OF_PACKAGE[name] for name in packages if name in _LIBRARY_OF_PACKAGE), packages[0])


def is_sparse(value: Any) -> bool:
    return hasattr(type(value), "tocsr")


def is_dask(value: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(value, sys.modules["dask.array"].Array)


def is_array(value: Any) -> bool:
    return hasattr(value, "__array_namespace__") or library(value) in ("numpy", "torch", "cupy", "dask")


def is_traced(array: Array) -> bool:
    """Whether an array stands for values that cannot be read."""
    name = library(array)
    if name == "jax":
        return isinstance(array, sys.modules["jax"].core.Tracer)
    if name != "torch":
        return False
    torch = sys.modules["torch"]
    return array.is_meta or torch.compiler.is_compiling() or torch.func.debug_unwrap(array) is not array


def is_table(value: Any) -> bool:
    """Whether this is a frame of pandas, Polars, Arrow or the like, without importing anything for an array."""
    return not isinstance(value, np.ndarray) and hasattr(type(value), "columns")


def is_series(value: Any) -> bool:
    return hasattr(value, "to_frame") and not is_table(value)


def is_mapped(array: Array) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def as_numpy(value: Any, argument: str) -> np.ndarray:
    """Lists, series and NumPy's subclasses as a plain array, with NaN for what is masked or null."""
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biuf" and np.ma.is_masked(value):
        return np.asarray(np.ma.filled(value.astype(value.dtype if value.dtype.kind == "f" else float), np.nan))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{argument} must have rows of equal length") from error
    if (
        array.dtype == object
        and array.ndim
        and all(v is None or isinstance(v, numbers.Real | np.bool_) for v in array.flat)
    ):
        return array.astype(float)
    return array if array.dtype.isnative or is_mapped(array) else array.astype(array.dtype.newbyteorder("="))


def stacked(value: Any, argument: str) -> Any:
    """A list of another library's arrays as one array of that library. Anything else is returned as it is."""
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if first is value or library(first) == "numpy" or not is_array(first) or is_sparse(first):
        return value
    from array_api_compat import array_namespace, device

    items = [stacked(item, argument) for item in value]
    if any(library(item) != library(first) or device(item) != device(first) for item in items):
        raise TypeError(f"{argument} is a list of arrays, which must all have one library and device")
    if len({tuple(item.shape) for item in items}) > 1:
        raise ValueError(f"{argument} must have rows of equal length")
    return array_namespace(first).stack(items)


def as_array(value: Any, argument: str) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    value = stacked(value, argument)
    array = value if is_array(value) and not isinstance(value, np.ndarray | np.generic) else as_numpy(value, argument)
    name = dtype_name(array)
    if library(array) == "torch" and "sparse" in str(getattr(array, "layout", "")):
        raise TypeError(f"{argument} is a sparse tensor: make it dense, or pass a SciPy or CuPy sparse matrix")
    if name.startswith("complex"):
        raise TypeError(f"{argument} is complex, but measures take real numbers: pass its real part or its magnitude")
    if not name.startswith(("bool", "int", "uint", "float", "bfloat")):
        what = f"{name} values" if array.ndim else repr(value)
        if name.lower().startswith(("str", "bytes")):
            what = "text"
        raise TypeError(
            f"{argument} must hold numbers, got {what}: for text, categories or dates, "
            "pass a pandas, Polars or Arrow table with metric='gower' or 'hamming'"
        )
    return array


def as_csr(array: Array) -> Any:
    """A matrix in CSR form, with no column stored twice or out of order."""
    if array.ndim != 2:
        raise ValueError(f"sparse rows take no batch axes, got shape {array.shape}")
    if not is_sparse(array):
        if library(array) == "cupy":
            from cupyx.scipy.sparse import csr_matrix as csr
        else:
            from scipy.sparse import csr_array as csr
        return csr(array.astype(result_dtype((array,)), copy=False))
    matrix = array.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def detached(array: Array) -> Array:
    """For results that have no gradient."""
    return array.detach() if getattr(array, "requires_grad", False) else array


def snapshot(value: Any) -> Any:
    """A copy of an array in memory that its owner could change. Anything else is returned as it is."""
    if library(value) == "cupy":
        return value.copy()
    if is_sparse(value) or (isinstance(value, np.ndarray) and not is_mapped(value)):
        return value.copy()
    if library(value) == "torch" and not value.requires_grad:
        return value.clone()
    return value if library(value) in ("numpy", "jax", "torch", "dask") else copy.deepcopy(value)


def count_of(value: Any, argument: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least}, got {value}")
    return int(value)


def number_of(value: Any, argument: str) -> float:
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise TypeError(f"{argument} must be a number, got {value!r}")
    if value != value:
        raise ValueError(f"{argument} must be a number, got NaN")
    return float(value)
