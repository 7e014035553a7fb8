"""Operations under PyTorch's autograd, `torch.func` and compilers. Imported only for a caller who has PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from array_api_compat import torch as xp

from gpuprox._backends import torch_state as state
from gpuprox._backends.base import Backend
from gpuprox._backends.fused.backend import Fused
from gpuprox._backends.fused.derivatives import Function, as_array_code, places_of, pulled_back, spread
from gpuprox._backends.fused.kernels import has_backward_kernel, has_kernel, run_kernel
from gpuprox._backends.fused.operation import Operation, from_text, to_text
from gpuprox._backends.native import cpu_backend, cuda_backend
from gpuprox._backends.portable.backend import Portable
from gpuprox._backends.torch_recompute import recompute
from gpuprox._inputs.arrays import is_torch_recording, is_traced
from gpuprox._types import Array


def backend_for(tensors: Sequence[Array]) -> Backend | None:
    """None if the tensors are plain and nothing follows their operations, so that their memory can be borrowed."""
    device = tensors[0].device
    if state.is_plain_call(tensors):
        return _fused(device, True) if state.has_leaves(tensors) else None
    can_read_values = state.can_read_values(tensors) and not any(map(is_traced, tensors))
    is_followed = (
        state.has_leaves(tensors) or not can_read_values or state.is_forward_mode() or bool(state.transforms())
    )
    if not state.can_use_kernels(tensors):
        return _portable(device, can_read_values, needs_gradients=is_followed)
    return _fused(device, can_read_values) if is_followed else None


@cache
def _fused(device: Any, can_read_values: bool) -> Backend:
    return Fused(xp, device, apply, on_host=device.type == "cpu", can_read_values=can_read_values)


@cache
def _portable(device: Any, can_read_values: bool, needs_gradients: bool) -> Backend:
    return Portable(
        xp,
        device,
        on_host=device.type == "cpu",
        can_read_values=can_read_values,
        needs_gradients=needs_gradients,
        recompute=recompute if needs_gradients else None,
    )


# Operations.


def apply(operation: Operation, tensors: Sequence[Array]) -> Sequence[Array]:
    if state.is_plain_call(tensors) and has_kernel(operation.program):
        return _apply_eagerly(operation, tensors)
    if _needs_array_code(operation, tensors):
        return _array_code(operation, tensors)(*tensors)
    if state.transforms():
        return _writable(_TransformedKernel.apply(to_text(operation), *tensors))
    if is_torch_recording():
        return _writable(torch.ops.gpuprox.run(tensors, to_text(operation)))
    return _apply_eagerly(operation, tensors)


def _writable(outputs: Sequence[Array]) -> list[Array]:
    """The caller may write to a result, so it gets a copy of one that is saved for the backward pass."""
    return [output.clone() if output.requires_grad else output for output in outputs]


def _apply_eagerly(operation: Operation, tensors: Sequence[Array]) -> Sequence[Array]:
    return _Kernel.apply(operation, *tensors) if state.has_leaves(tensors) else _run(operation, tensors)


def _needs_array_code(operation: Operation, tensors: Sequence[Array]) -> bool:
    if not (has_kernel(operation.program) and state.can_use_kernels(tensors)) or state.is_functionalizing():
        return True
    if any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):  # as `is_grads_batched` makes
        return True
    if torch.compiler.is_exporting():
        # PyTorch's own operations run anywhere, but their blocks can be cut only for known sizes.
        return all(isinstance(size, int) for tensor in tensors for size in tensor.shape)
    return state.is_forward_mode() and operation.kind not in ("nearest", "stats")


def _array_code(operation: Operation, tensors: Sequence[Array]) -> Function:
    can_read_values = state.can_read_values(tensors[: len(operation.operands)])
    portable = _portable(tensors[0].device, can_read_values, needs_gradients=True)
    return as_array_code(operation, portable, torch.func.vjp)


def _run(operation: Operation, tensors: Sequence[Array]) -> list[Array]:
    """On tensors that have memory."""
    if not tensors[0].is_cuda:
        results = run_kernel(cpu_backend(), operation, [tensor.numpy(force=True) for tensor in tensors])
        return list(map(torch.from_numpy, results))
    from gpuprox._backends.cuda import interop

    number = tensors[0].device.index
    with interop.scope("torch", number):
        backend = cuda_backend(number)
        arrays = [backend.xp.from_dlpack(tensor.detach().resolve_neg()) for tensor in tensors]
        return list(map(interop.to_torch, run_kernel(backend, operation, arrays)))


def _save(context: Any, operation: Operation, tensors: Sequence[Array], outputs: Sequence[Array]) -> None:
    context.operation = operation
    context.has_kernel = has_backward_kernel(operation)
    savable = [tensor.clone() if _is_frozen(tensor) else tensor for tensor in tensors]
    context.save_for_backward(*savable, *(outputs if context.has_kernel else ()))


def _is_frozen(tensor: Array) -> bool:
    """Autograd refuses to save a constant that was made in inference mode, such as a fixed model's embeddings."""
    return tensor.is_inference() and not tensor.requires_grad


def _gradients(
    context: Any, saved: Sequence[Array], cotangents: Sequence[Array], is_wanted: Sequence[bool]
) -> list[Array | None]:
    operation = context.operation
    if context.has_kernel:
        *tensors, result = saved
        gradients = apply(operation.backward(is_wanted), [*tensors, result.detach(), *cotangents])
    else:
        pull_back = pulled_back(_array_code(operation, saved), len(saved), places_of(is_wanted), torch.func.vjp)
        gradients = pull_back(*saved, *cotangents)
    return spread(gradients, is_wanted)


class _Kernel(torch.autograd.Function):
    """An operation for plain autograd. With no `setup_context` and no operator, a call takes less time."""

    @staticmethod
    def forward(context: Any, operation: Operation, *tensors: Array) -> tuple[Array, ...]:
        outputs = _run(operation, tensors)
        # The caller may write to the result, as `fill_diagonal_` does. `data` hides that from autograd, which would
        # raise, and an empty tensor that shares the result's version counter shows it to the backward pass.
        _save(context, operation, tensors, [output.data for output in outputs])
        context.watch = outputs[0].detach()
        context.watch.data = outputs[0].new_empty(0)
        context.version = context.watch._version
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Array) -> tuple[Array | None, ...]:
        saved = context.saved_tensors
        if context.has_kernel and context.watch._version != context.version:
            saved = *saved[:-1], *_run(context.operation, saved[:-1])
        return None, *_gradients(context, saved, cotangents, context.needs_input_grad[1:])


class _TransformedKernel(torch.autograd.Function):
    """An operation for `torch.func`, which needs `setup_context` and cannot use an operator's backward formula."""

    @staticmethod
    def forward(text: str, *tensors: Array) -> tuple[Array, ...]:
        return tuple(torch.ops.gpuprox.run(tensors, text))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Sequence[Array]) -> None:
        _save(context, from_text(inputs[0]), inputs[1:], output)

    @staticmethod
    def backward(context: Any, *cotangents: Array) -> tuple[Array | None, ...]:
        return None, *_gradients(context, context.saved_tensors, cotangents, context.needs_input_grad[1:])

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], text: str, *tensors: Array) -> tuple[Any, Any]:
        operation = from_text(text)
        outputs = tuple(apply(operation, operation.batched(xp, tensors, axes[1:])))
        return outputs, (0,) * len(outputs)


# The operator that stands for an operation in a recorded graph.

torch.library.define("gpuprox::run", "(Tensor[] tensors, str operation) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)


@torch.library.impl("gpuprox::run", ("cpu", "cuda"))
def _run_operator(tensors: list[Array], text: str) -> list[Array]:
    return _run(from_text(text), tensors)


@torch.library.register_fake("gpuprox::run")
def _empty_outputs(tensors: list[Array], text: str) -> list[Array]:
    outputs = from_text(text).outputs(tensors)
    return [tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in outputs]


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: list[Array]) -> None:
    _save(ctx, from_text(inputs[1]), inputs[0], output)


def _operator_gradients(context: Any, cotangents: list[Array]) -> tuple[list[Array | None], None]:
    return _gradients(context, context.saved_tensors, cotangents, context.needs_input_grad[0]), None


torch.library.register_autograd("gpuprox::run", _operator_gradients, setup_context=_save_for_operator)
