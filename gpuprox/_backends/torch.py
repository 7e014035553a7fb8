"""Operations under PyTorch's autograd, `torch.func` and compilers. Imported only for a caller who has PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from array_api_compat import torch as xp
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from gpuprox._backends.base import Backend
from gpuprox._backends.fused.backend import Fused
from gpuprox._backends.fused.derivatives import Function, as_array_code, pulled_back
from gpuprox._backends.fused.kernels import has_backward_kernel, has_kernel, run_kernel
from gpuprox._backends.fused.operation import Operation, from_text, to_text
from gpuprox._backends.native import cpu_backend, cuda_backend
from gpuprox._backends.portable.backend import Portable
from gpuprox._inputs.arrays import is_torch_recording, is_traced
from gpuprox._types import Array

_functorch = torch._C._functorch
_ORDINARY_TYPES = torch.Tensor, torch.nn.Parameter

# What PyTorch is doing with a call.


def _transforms() -> list[Any]:
    """The transforms of `torch.func` that the call is within."""
    return [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]


def _is_forward_mode() -> bool:
    return forward_ad._current_level >= 0 or _functorch.TransformType.Jvp in _transforms()


def _has_leaves(tensors: Sequence[Array]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _layers(tensor: Array) -> list[Array]:
    """The tensor, and each that it wraps for a transform."""
    layers = [tensor]
    while _functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(_functorch.get_unwrapped(layers[-1]))
    return layers


def _is_opaque(tensor: Array) -> bool:
    """Whether a tensor has its own idea of each operation, as `DTensor` has, and perhaps no memory."""
    tensor = _layers(tensor)[-1]
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (has_own_dispatch and not isinstance(tensor, FakeTensor | FunctionalTensor)) or tensor._is_zerotensor()


@cache
def _has_kernels(device: Any) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and find_spec("cupy") is not None)


def _has_one_value(tensor: Array) -> bool:
    layers = _layers(tensor)
    return not (isinstance(layers[-1], FakeTensor) or tensor.is_meta or any(map(_functorch.is_batchedtensor, layers)))


def _can_read_values(tensors: Sequence[Array]) -> bool:
    return not is_torch_recording() and all(map(_has_one_value, tensors))


def _can_use_kernels(tensors: Sequence[Array]) -> bool:
    return _has_kernels(tensors[0].device) and not any(map(_is_opaque, tensors))


def _is_plain_call(tensors: Sequence[Array]) -> bool:
    """Whether these are ordinary tensors, which at most autograd's reverse mode follows. Small calls skip the rest."""
    if _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0 or is_torch_recording():
        return False
    return _has_kernels(tensors[0].device) and all(map(_is_ordinary, tensors))


def _is_ordinary(tensor: Array) -> bool:
    return type(tensor) in _ORDINARY_TYPES and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def backend_for(tensors: Sequence[Array]) -> Backend | None:
    """None if the tensors are plain and nothing follows their operations, so that their memory can be borrowed."""
    device = tensors[0].device
    if _is_plain_call(tensors):
        return _fused(device, True) if _has_leaves(tensors) else None
    can_read_values = _can_read_values(tensors) and not any(map(is_traced, tensors))
    is_followed = _has_leaves(tensors) or not can_read_values or _is_forward_mode() or bool(_transforms())
    if not _can_use_kernels(tensors):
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
        recompute=_recompute if needs_gradients else None,
    )


# Operations.


def apply(operation: Operation, tensors: Sequence[Array]) -> Sequence[Array]:
    if _is_plain_call(tensors) and has_kernel(operation.program):
        return _apply_eagerly(operation, tensors)
    if _needs_array_code(operation, tensors):
        return _array_code(operation, tensors)(*tensors)
    if _transforms():
        outputs = _TransformedKernel.apply(to_text(operation), *tensors)
        return [output.clone() if output.requires_grad else output for output in outputs]  # the caller may write to it
    if is_torch_recording():
        return torch.ops.gpuprox.run(tensors, to_text(operation))
    return _apply_eagerly(operation, tensors)


def _apply_eagerly(operation: Operation, tensors: Sequence[Array]) -> Sequence[Array]:
    return _Kernel.apply(operation, *tensors) if _has_leaves(tensors) else _run(operation, tensors)


def _needs_array_code(operation: Operation, tensors: Sequence[Array]) -> bool:
    if not (has_kernel(operation.program) and _can_use_kernels(tensors)):
        return True
    if _functorch.TransformType.Functionalize in _transforms():
        return True
    if any(map(_functorch.is_legacy_batchedtensor, tensors)):  # as `is_grads_batched` makes
        return True
    if torch.compiler.is_exporting():
        # PyTorch's own operations run anywhere, but their blocks can be cut only for known sizes.
        return all(isinstance(size, int) for tensor in tensors for size in tensor.shape)
    return _is_forward_mode() and operation.kind not in ("nearest", "stats")


def _array_code(operation: Operation, tensors: Sequence[Array]) -> Function:
    can_read_values = _can_read_values(tensors[: len(operation.operands)])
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


def _spread(gradients: Sequence[Array], is_wanted: Sequence[bool]) -> list[Array | None]:
    remaining = iter(gradients)
    return [next(remaining) if wanted else None for wanted in is_wanted]


def _places(is_wanted: Sequence[bool]) -> list[int]:
    return [place for place, wanted in enumerate(is_wanted) if wanted]


def _save(context: Any, operation: Operation, tensors: Sequence[Array], outputs: Sequence[Array]) -> None:
    context.operation = operation
    context.has_kernel = has_backward_kernel(operation)
    context.save_for_backward(*tensors, *(outputs if context.has_kernel else ()))


def _gradients(
    context: Any, saved: Sequence[Array], cotangents: Sequence[Array], is_wanted: Sequence[bool]
) -> list[Array | None]:
    operation = context.operation
    if context.has_kernel:
        *tensors, result = saved
        gradients = apply(operation.backward(is_wanted), [*tensors, result.detach(), *cotangents])
    else:
        pull_back = pulled_back(_array_code(operation, saved), len(saved), _places(is_wanted), torch.func.vjp)
        gradients = pull_back(*saved, *cotangents)
    return _spread(gradients, is_wanted)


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

# Array code that keeps to `memory`.


def _recompute(function: Callable[..., Array], *tensors: Array) -> Array:
    """Call a function on one block, and save only its arguments for the backward pass."""
    transforms = _transforms()
    # PyTorch does not differentiate a custom forward derivative in forward mode again, and would give 0.
    is_nested = transforms.count(_functorch.TransformType.Jvp) > 1
    if is_nested or _functorch.TransformType.Functionalize in transforms or is_torch_recording():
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
        pull_back = pulled_back(context.function, len(tensors), _places(is_wanted), torch.func.vjp)
        return None, *_spread(_Recomputed.apply(pull_back, *tensors, *cotangents), is_wanted)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Array) -> tuple[Array, ...]:
        """Forward mode cannot be entered again here, so this transposes the backward pass, which is linear."""
        tensors = context.saved_tensors
        places = _places([tensor.is_floating_point() for tensor in tensors])
        zeros = [torch.zeros(shape, dtype=dtype, device=tensors[0].device) for shape, dtype in context.outputs]
        count = len(tensors) + len(zeros)
        pull_back = pulled_back(context.function, len(tensors), places, torch.func.vjp)
        push_forward = pulled_back(pull_back, count, range(len(tensors), count), torch.func.vjp)
        return tuple(push_forward(*tensors, *zeros, *(tangents[place] for place in places)))
