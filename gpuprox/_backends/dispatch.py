"""Choose the route, and so the backend, for the arrays of a call. No other module makes that choice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.devices import gpu_number
from gpuprox._backends.native import cpu_backend, cuda_backend
from gpuprox._backends.routes import JaxRoute, Route, StreamingRoute, TorchRoute
from gpuprox._inputs.arrays import is_sparse, is_traced, library
from gpuprox._inputs.sharding import is_sharded
from gpuprox._types import Array, Namespace, widest_float

if TYPE_CHECKING:
    from gpuprox._backends.cuda.backend import Cuda

_DLPACK_HOST = 1


def choose_route(arrays: Mapping[str, Array], options: Iterable[Any] = (), device: str | None = None) -> Route:
    """`arrays` are named for messages. `options` may hold arrays too, which matter if they need gradients."""
    if device is None and all(type(array) is np.ndarray for array in arrays.values()):
        return _cpu_route()
    _check_shared(arrays, library, "library", TypeError)
    first = next(iter(arrays.values()))
    name = library(first)
    if name == "numpy":
        return _host_route(arrays, device)
    if device is not None:
        _check_already_on(device, first)
    if name == "cupy":
        _check_shared(arrays, gpu_number, "device", ValueError)
        return _cupy_route(cuda_backend(gpu_number(first)))
    return _other_library_route(arrays, options, name)


def _check_shared(
    arrays: Mapping[str, Array], property_of: Callable[[Array], Any], what: str, error: type[Exception]
) -> None:
    (first, expected), *others = ((argument, property_of(array)) for argument, array in arrays.items())
    for argument, got in others:
        if got != expected:
            raise error(
                f"{argument} and {first} must share a {what}, got {got} and {expected}: move one to the other's"
            )


def _check_already_on(device: str, array: Array) -> None:
    """Only host data is moved. Other arrays are measured where they are."""
    number = gpu_number(array)
    if device not in (["cpu"] if number is None else ["cuda", f"cuda:{number}"]):
        place = "" if number is None else f" on 'cuda:{number}'"
        raise ValueError(
            f"device={device!r} moves only NumPy arrays and tables, but the data is a {library(array)} array{place}: "
            "leave out device, or move the data first"
        )


@cache
def _cpu_route() -> Route:
    return Route(cpu_backend(), "numpy")


@cache
def _cupy_route(backend: Cuda) -> Route:
    return Route(backend, "cupy")


@cache
def _streaming_route(backend: Cuda) -> Route:
    return StreamingRoute(backend, _cpu_route().backend)


def _host_route(arrays: Mapping[str, Array], device: str | None) -> Route:
    if device is None or device == "cpu":
        return _cpu_route()
    if any(map(is_sparse, arrays.values())):
        raise ValueError("device='cuda' streams dense rows: for sparse ones, pass CuPy sparse matrices")
    number = None if device == "cuda" else int(device.removeprefix("cuda:"))
    return _streaming_route(cuda_backend(number))


def _other_library_route(arrays: Mapping[str, Array], options: Iterable[Any], name: str) -> Route:
    from array_api_compat import array_namespace, device

    with_options = [*arrays.values(), *(option for option in options if library(option) == name)]
    if name == "torch":
        return _torch_route(arrays, with_options)
    first = next(iter(arrays.values()))
    xp = array_namespace(first)
    if any(map(is_traced, with_options)):
        return _traced_jax_route(with_options) if name == "jax" else _traced_route(xp, name)
    if any(map(is_sharded, with_options)):  # JAX places new arrays itself, and checks that devices agree
        return _portable_route(xp, None, name, on_host=False)
    _check_shared(arrays, device, "device", ValueError)
    number = gpu_number(first)
    on_host = number is None and _is_on_host(first)
    if name == "jax" and (on_host or number is not None):
        return _borrowing_route(JaxRoute, number, name, _widest_float_name(xp, device(first)), xp, device(first))
    return _portable_route(xp, device(first), name, on_host)


def _torch_route(arrays: Mapping[str, Array], with_options: list[Array]) -> Route:
    from gpuprox._backends.torch import backend_for, xp

    _check_shared(arrays, attrgetter("device"), "device", ValueError)
    if backend := backend_for(with_options):
        return _torch_route_to(backend)
    first = with_options[0]
    return _borrowing_route(TorchRoute, gpu_number(first), "torch", "float64", xp, first.device)


@cache
def _torch_route_to(backend: Backend) -> Route:
    return Route(backend, "torch", _widest_float_name(backend.xp, backend.device))


def _traced_jax_route(arrays: list[Array]) -> Route:
    from gpuprox._backends.jax import traced_backend

    backend = traced_backend(arrays)
    return Route(backend, "jax", _widest_float_name(backend.xp, None))


def _traced_route(xp: Namespace, name: str) -> Route:
    """For a library that builds a graph, such as ndonnx."""
    from gpuprox._backends.portable.backend import Portable

    backend = Portable(xp, None, can_read_values=False, needs_gradients=True, in_one_block=True)
    return Route(backend, name, _widest_float_name(xp, None))


def _is_on_host(array: Array) -> bool:
    try:
        return array.__dlpack_device__()[0] == _DLPACK_HOST
    except (AttributeError, BufferError, ValueError):  # a library that cannot lend its memory need not say where it is
        return False


def _widest_float_name(xp: Namespace, device: Any) -> str:
    return "float32" if widest_float(xp, device) == xp.float32 else "float64"


@cache
def _borrowing_route(
    kind: type[TorchRoute | JaxRoute], gpu: int | None, name: str, widest_float_name: str, xp: Namespace, device: Any
) -> Route:
    return kind(cpu_backend() if gpu is None else cuda_backend(gpu), name, widest_float_name, xp, device)


@cache
def _portable_route(xp: Namespace, device: Any, name: str, on_host: bool) -> Route:
    from gpuprox._backends.portable.backend import Portable

    return Route(Portable(xp, device, on_host=on_host), name, _widest_float_name(xp, device))
