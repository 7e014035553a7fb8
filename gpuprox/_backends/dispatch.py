"""Choose the engine for some arrays, and carry arrays to it and back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.devices import gpu_number
from gpuprox._inputs.arrays import as_array, is_array, is_sparse, is_table, is_traced, library, read_rows
from gpuprox._types import Array, Namespace, dtype_name, widest_float

_DLPACK_HOST = 1


def _same(array: Array) -> Array:
    return array


class Route(NamedTuple):
    engine: Any
    enter: Callable[[Array], Array] = _same
    leave: Callable[[Array], Array] = _same
    widest: str = "float64"
    library: str = "numpy"
    streams: bool = False  # host arrays go through the engine's device in pieces

    def operand(self, value: Any, argument: str) -> Array:
        """An option such as `w`, given in the data's library or on the host, as one of the engine's arrays."""
        array = read_rows(value, argument).array if is_table(value) else as_array(value, argument)
        xp, device = self.engine.xp, self.engine.device
        if library(array) == self.library != "numpy":
            return self.enter(array)
        if library(array) not in ("numpy", "cupy" if self.streams else "numpy"):
            raise TypeError(f"{argument} is a {library(array)} array, but the data is from {self.library}: convert one")
        narrow = array.dtype.itemsize == 8 and widest_float(xp, device) == xp.float32
        return xp.asarray(array.astype("float32") if narrow else array.copy(), device=device)


@cache
def cpu_route() -> Route:
    from gpuprox._backends.cpu.backend import Cpu

    return Route(Cpu())


def cuda_engine(device: int | None) -> Any:
    if not find_spec("cupy"):
        raise ImportError("the GPU needs CuPy: install gpuprox with the extra cuda12 or cuda13, to match the driver")
    from gpuprox._backends.cuda.backend import engine_on

    return engine_on(device)


@cache
def _portable_route(xp: Namespace, device: Any, name: str, on_host: bool, eager: bool, gradients: bool) -> Route:
    from gpuprox._backends.portable.backend import Portable

    recompute = None
    if name == "torch" and gradients and eager:
        from torch.utils.checkpoint import checkpoint

        recompute = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    engine = Portable(xp, device, on_host=on_host, eager=eager, gradients=gradients, recompute=recompute)
    return Route(engine, widest=_widest(xp, device), library=name)


def _widest(xp: Namespace, device: Any) -> str:
    return "float32" if widest_float(xp, device) == xp.float32 else "float64"


@cache
def _borrowed_route(xp: Namespace, device: Any, name: str, widest: str, engine: Any) -> Route:
    """Eager PyTorch and JAX arrays lend their memory to a fused engine."""

    def enter(array: Array) -> Array:
        array = array.detach().resolve_neg() if name == "torch" else array
        return engine.xp.from_dlpack(xp.astype(array, xp.float32) if dtype_name(array) == "bfloat16" else array)

    def leave(array: Array) -> Array:
        if not engine.on_host:
            from gpuprox._backends.cuda import interop

            return interop.to_torch(array) if name == "torch" else interop.to_jax(array)
        return xp.asarray(array if array.flags.writeable else array.copy(), device=device)

    return Route(engine, enter, leave, widest, name)


def _check_together(arrays: Mapping[str, Array], property_of: Callable[[Array], Any], what: str) -> None:
    (first, one), *others = ((argument, property_of(array)) for argument, array in arrays.items())
    for argument, other in others:
        if other != one:
            error = TypeError if what == "library" else ValueError
            raise error(f"{argument} and {first} must share a {what}, got {other} and {one}: move one to the other's")


def choose(arrays: Mapping[str, Array], options: Iterable[Any] = (), device: str | None = None) -> Route:
    """`options` may hold arrays too, which matter if they need gradients."""
    if device is None and all(type(array) is np.ndarray for array in arrays.values()):
        return cpu_route()
    _check_together(arrays, library, "library")
    first = next(iter(arrays.values()))
    name = library(first)
    if name == "numpy":
        if device in (None, "cpu"):
            return cpu_route()
        if any(map(is_sparse, arrays.values())):
            raise ValueError("device='cuda' streams dense rows: for sparse ones, pass CuPy sparse matrices")
        return Route(cuda_engine(int(device[5:]) if device != "cuda" and device else None), streams=True)
    if device is not None:
        _check_already_on(device, first)
    if name == "cupy":
        _check_together(arrays, gpu_number, "device")
        return Route(cuda_engine(gpu_number(first)), library=name)
    return _foreign_route(arrays, [*arrays.values(), *filter(is_array, options)], name)


def _check_already_on(device: str, array: Array) -> None:
    """Only host data is moved. Other arrays are measured where they are."""
    number = gpu_number(array)
    if device not in (["cpu"] if number is None else ["cuda", f"cuda:{number}"]):
        place = "" if number is None else f" on 'cuda:{number}'"
        raise ValueError(
            f"device={device!r} moves only NumPy arrays and tables, but the data is a {library(array)} array{place}: "
            "leave out device, or move the data first"
        )


def _foreign_route(arrays: Mapping[str, Array], everything: list[Array], name: str) -> Route:
    from array_api_compat import array_namespace, device

    first = next(iter(arrays.values()))
    xp = array_namespace(first)
    if any(map(is_traced, everything)):
        return _portable_route.__wrapped__(xp, device(first) if name == "torch" else None, name, False, False, True)
    _check_together(arrays, device, "device")
    where = device(first)
    gradients = any(getattr(array, "requires_grad", False) for array in everything)
    gradients = gradients and sys.modules["torch"].is_grad_enabled()
    number = gpu_number(first)
    is_sharded = name == "jax" and len(first.devices()) > 1
    on_host = number is None and not is_sharded and first.__dlpack_device__()[0] == _DLPACK_HOST
    if name in ("torch", "jax") and not gradients and (on_host or number is not None):
        engine = cpu_route().engine if on_host else cuda_engine(number)
        return _borrowed_route(xp, where, name, _widest(xp, where), engine)
    return _portable_route(xp, where, name, on_host, True, gradients)
