"""An operation as the framework's own array code, which it can differentiate in any mode and to any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpuprox._backends.base import Backend
from gpuprox._backends.fused.operation import Operation
from gpuprox._types import Array

Function = Callable[..., list[Array]]
Vjp = Callable[..., tuple[Any, Callable[[Any], Sequence[Array]]]]  # as `jax.vjp` and `torch.func.vjp`


def of_places(function: Function, arrays: Sequence[Array], places: Sequence[int]) -> Function:
    """The function of the arrays at these places, with the others held fixed."""

    def restricted(*moving: Array) -> list[Array]:
        moved = dict(zip(places, moving))
        return function(*(moved.get(place, array) for place, array in enumerate(arrays)))

    return restricted


def pulled_back(function: Function, array_count: int, places: Sequence[int], vjp: Vjp) -> Function:
    """From a function's arrays and then the cotangents of its outputs, gives the gradients of those at `places`."""

    def gradients(*arguments: Array) -> list[Array]:
        arrays, cotangents = arguments[:array_count], arguments[array_count:]
        _, pull = vjp(of_places(function, arrays, places), *(arrays[place] for place in places))
        return list(pull(list(cotangents)))

    return gradients


def as_array_code(operation: Operation, portable: Backend, vjp: Vjp) -> Function:
    def forward(*arrays: Array) -> list[Array]:
        return operation.run(portable, operation.job(portable.xp, arrays))

    def backward(*arrays: Array) -> list[Array]:
        *operands, _result, cotangent = arrays
        return pulled_back(forward, len(operands), operation.wanted_places, vjp)(*operands, cotangent)

    return backward if operation.wanted else forward
