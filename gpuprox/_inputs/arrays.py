"""Tell what kind of value a caller gave, without importing any library for it."""

from __future__ import annotations

import copy
import mmap
import numbers
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from gpuprox._types import Array

_LIBRARY_OF_PACKAGE = {
    "numpy": "numpy",
    "scipy": "numpy",
    "cupy": "cupy",
    "cupyx": "cupy",
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "dask": "dask",
    "sparse": "sparse",  # pydata's, whose arrays inherit from a class of NumPy's
}


def library(value: Any) -> str:
    """The library that an array comes from. A subclass counts as its base."""
    own_type: type = type(value)
    return _library_of_type(own_type)


@lru_cache(maxsize=256)
def _library_of_type(own_type: type) -> str:
    if issubclass(own_type, np.ndarray):
        return "numpy"
    packages = [kind.__module__.partition(".")[0] for kind in own_type.__mro__]
    return next((_LIBRARY_OF_PACKAGE[name] for name in packages if name in _LIBRARY_OF_PACKAGE), packages[0])


def is_sparse(value: Any) -> bool:
    """Whether this is one of SciPy's or CuPy's sparse matrices."""
    return hasattr(type(value), "tocsr") and library(value) in ("numpy", "cupy")


def is_dask(value: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(value, sys.modules["dask.array"].Array)


def is_array(value: Any) -> bool:
    return hasattr(value, "__array_namespace__") or library(value) in ("numpy", "torch", "cupy", "dask")


def is_float_tensor(value: Any) -> bool:
    """Whether this is one of PyTorch's ordinary dense tensors of floats."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    return value.layout is torch.strided and value.is_floating_point()


def is_torch_recording() -> bool:
    """Whether PyTorch is writing operations to a graph, or only following their shapes."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = torch._C._TorchDispatchModeKey
    return any(map(torch._C._get_dispatch_mode, (modes.PROXY, modes.FAKE, modes.FUNCTIONAL)))


def is_traced(array: Array) -> bool:
    """Whether an array stands for values that cannot be read."""
    name = library(array)
    if name == "jax":
        return isinstance(array, sys.modules["jax"].core.Tracer)
    if name == "ndonnx":
        return _is_onnx_input(array)
    if name != "torch":
        return False
    torch = sys.modules["torch"]
    if array.is_meta or is_torch_recording():
        return True
    return torch.func.debug_unwrap(array, recurse=False) is not array


def is_unreadable(array: Array) -> bool:
    """Whether no check may read an array's values: it is traced, or Dask would have to compute it."""
    return is_dask(array) or is_traced(array)


def _is_onnx_input(array: Array) -> bool:
    """Whether one of ndonnx's arrays depends on an input of the model that is being built."""
    try:
        array.unwrap_numpy()
    except ValueError:
        return True
    return False


def requires_grad(value: Any) -> bool:
    return getattr(type(value), "requires_grad", None) is not None and value.requires_grad


def may_have_derivatives(value: Any) -> bool:
    """Whether a framework may be differentiating by this array, in either mode."""
    if is_traced(value) or requires_grad(value):
        return True
    return library(value) == "torch" and sys.modules["torch"].autograd.forward_ad.unpack_dual(value).tangent is not None


def is_table(value: Any) -> bool:
    """Whether this is a frame of pandas, Polars, Arrow or the like, without importing anything for an array."""
    return not isinstance(value, np.ndarray) and hasattr(type(value), "columns")


def is_series(value: Any) -> bool:
    return hasattr(value, "to_frame") and not is_table(value)


def is_mapped(array: Array) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def detached(array: Array) -> Array:
    """The same values, as a constant for any derivative."""
    name = library(array)
    if name == "jax" and is_traced(array):
        return sys.modules["jax"].lax.stop_gradient(array)
    return array.detach() if name == "torch" else array


def to_host(array: Array) -> np.ndarray:
    """A NumPy copy or view of an array from any library and device."""
    name = library(array)
    if name == "dask":
        return np.asarray(array.compute())
    if name in ("numpy", "jax") or not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    if name == "cupy":
        return array.get()
    if name == "torch":
        with sys.modules["torch"]._C._DisableFuncTorch():  # whose transforms would wrap even a constant
            return array.detach().cpu().numpy()
    if name == "ndonnx":  # which has no DLPack
        return array.unwrap_numpy()
    return np.from_dlpack(array)


def snapshot(value: Any) -> Any:
    """A copy of an array in memory that its owner could change. A tensor that is being learnt is not copied."""
    if library(value) == "cupy":
        return value.copy()
    if is_sparse(value) or (isinstance(value, np.ndarray) and not is_mapped(value)):
        return value.copy()
    if library(value) == "torch" and not value.requires_grad:
        return value.clone()
    if library(value) in ("numpy", "jax", "torch", "dask"):
        return value
    if is_array(value):
        return value.__array_namespace__().asarray(value, copy=True)
    return copy.deepcopy(value)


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
