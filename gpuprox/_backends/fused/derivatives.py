"""An operation as the framework's own array code, which it can differentiate in any mode and to any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from gpuprox._backends.base import Backend
from gpuprox._backends.fused.operation import Operation
from gpuprox._compiler.graph import Node, X, Y, rewrite, walk, with_args
from gpuprox._compiler.over import X_STAT, Over
from gpuprox._compiler.program import Program
from gpuprox._compiler.proofs import spreads_nan
from gpuprox._compiler.trace import Symbol, Symbolic
from gpuprox._types import Array

Function = Callable[..., list[Array]]
Vjp = Callable[..., tuple[Any, Callable[[Any], Sequence[Array]]]]  # as `jax.vjp` and `torch.func.vjp`


def spread(gradients: Sequence[Array], is_wanted: Sequence[bool]) -> list[Array | None]:
    """With None in the places that were not wanted, as autograd expects."""
    remaining = iter(gradients)
    return [next(remaining) if wanted else None for wanted in is_wanted]


def places_of(is_wanted: Sequence[bool]) -> list[int]:
    return [place for place, wanted in enumerate(is_wanted) if wanted]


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


@lru_cache(maxsize=256)
def _skipping_nan_pairs(program: Program) -> Program:
    """The same values, but a row with NaN spoils no other row's derivatives, as in the backward kernels."""
    xp, output = Symbolic(program.compute_dtype), program.outputs[0]
    has_marks = X_STAT.node in walk([output])
    is_nan_if_missing = has_marks or (spreads_nan(output, X) and spreads_nan(output, Y))
    if program.storage_dtype != program.compute_dtype or not is_nan_if_missing:
        return program

    def without_nan(old: Node, args: list[Node]) -> Node:
        if old.op in ("x", "y", "x_at", "y_at"):
            return xp.where(xp.isnan(Symbol(old)), 0, Symbol(old)).node
        return with_args(old, args)

    guarded = Symbol(rewrite(output, without_nan))
    if has_marks:
        return program.with_outputs(guarded.node)
    x_missing, y_missing = (Over(xp).max(xp.where(xp.isnan(Symbol(row)), 1, 0)) for row in (X, Y))
    return program.with_outputs(xp.where(x_missing + y_missing > 0, math.nan, guarded).node)


def as_array_code(operation: Operation, portable: Backend, vjp: Vjp) -> Function:
    def forward(*arrays: Array) -> list[Array]:
        job = operation.job(portable.xp, arrays)
        job = job._replace(program=_skipping_nan_pairs(job.program))
        return operation.run(portable, job, operation.folded(portable.xp, arrays))

    def backward(*arrays: Array) -> list[Array]:
        *operands, _result, cotangent = arrays
        return pulled_back(forward, len(operands), operation.wanted_places, vjp)(*operands, cotangent)

    return backward if operation.wanted else forward
