"""Keep the derivatives of PyTorch's array code to `memory`, by computing each block again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuprox._backends import torch_state as state
from gpuprox._backends.fused.derivatives import Function, places_of, pulled_back, spread
from gpuprox._inputs.arrays import is_torch_recording
from gpuprox._types import Array


def recompute(function: Callable[..., Array], *tensors: Array) -> Array:
    """Call a function on one block, and save only its arguments for the backward pass."""
    # PyTorch does not differentiate a custom forward derivative in forward mode again, and would give 0.
    is_nested = state.forward_mode_depth() > 1
    if is_nested or state.is_functionalizing() or is_torch_recording():
        return function(*tensors)
    return _Recomputed.apply(lambda *arguments: [function(*arguments)], *tensors)[0]


class _Recomputed(torch.autograd.Function):
    """As `torch.utils.checkpoint`, but for derivatives of any order, and under `torch.func` too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Function, *tensors: Array) -> tuple[Array, ...]:
        return tuple(output.clone() for output in function(*tensors))  # autograd refuses an argument as an output

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Sequence[Array]) -> None:
        context.function, *tensors = inputs
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)
        context.outputs = [(tensor.shape, tensor.dtype) for tensor in output]

    @staticmethod
    def backward(context: Any, *cotangents: Array) -> tuple[Array | None, ...]:
        tensors, is_wanted = context.saved_tensors, context.needs_input_grad[1:]
        pull_back = pulled_back(context.function, len(tensors), places_of(is_wanted), torch.func.vjp)
        return None, *spread(_Recomputed.apply(pull_back, *tensors, *cotangents), is_wanted)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Array) -> tuple[Array, ...]:
        """Forward mode cannot be entered again here, so this transposes the backward pass, which is linear."""
        tensors = context.saved_tensors
        places = places_of([tensor.is_floating_point() for tensor in tensors])
        zeros = [torch.zeros(shape, dtype=dtype, device=tensors[0].device) for shape, dtype in context.outputs]
        count = len(tensors) + len(zeros)
        pull_back = pulled_back(context.function, len(tensors), places, torch.func.vjp)
        push_forward = pulled_back(pull_back, count, range(len(tensors), count), torch.func.vjp)
        return tuple(push_forward(*tensors, *zeros, *(tangents[place] for place in places)))
