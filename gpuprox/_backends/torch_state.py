"""What PyTorch is doing with a call, and with its tensors. Most of this has no public interface."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from gpuprox._inputs.arrays import is_torch_recording
from gpuprox._types import Array

_functorch = torch._C._functorch
_ORDINARY_TYPES = torch.Tensor, torch.nn.Parameter


def transforms() -> list[Any]:
    """The transforms of `torch.func` that the call is within."""
    return [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0 or forward_mode_depth() > 0


def has_leaves(tensors: Sequence[Array]) -> bool:
    # Inference mode records nothing, even within `enable_grad`.
    is_recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return is_recording and any(tensor.requires_grad for tensor in tensors)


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


def can_read_values(tensors: Sequence[Array]) -> bool:
    return not is_torch_recording() and all(map(_has_one_value, tensors))


def can_use_kernels(tensors: Sequence[Array]) -> bool:
    return _has_kernels(tensors[0].device) and not any(map(_is_opaque, tensors))


def is_plain_call(tensors: Sequence[Array]) -> bool:
    """Whether these are ordinary tensors, which at most autograd's reverse mode follows. Small calls skip the rest."""
    if _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0 or is_torch_recording():
        return False
    return _has_kernels(tensors[0].device) and all(map(_is_ordinary, tensors))


def _is_ordinary(tensor: Array) -> bool:
    return type(tensor) in _ORDINARY_TYPES and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def is_functionalizing() -> bool:
    return _functorch.TransformType.Functionalize in transforms()


def forward_mode_depth() -> int:
    return transforms().count(_functorch.TransformType.Jvp)
