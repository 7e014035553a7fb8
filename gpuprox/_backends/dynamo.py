"""Keep `torch.compile` out of our Python. It records a public function as one call, and then traces its tensors.

Dynamo imports this module for real when it meets the import, and traces only `call`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from gpuprox.measure import Measure

_TRACEABLE = ("cdist", "pdist", "similarity", "paired_distances", "mahalanobis", "knn", "aggregate", "contributions")
_LITERALS = (torch.Tensor, str, int, float, bool, type(None), torch.dtype, torch.device)
_SEQUENCES = list, tuple  # older versions of Dynamo cannot trace a union of types
_HANDLE = "gpuprox object"

# A call in Dynamo's graph takes only tensors and literals, so measures go by number. The numbers are
# read while that graph is traced, and are not in the compiled or exported program.
_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()


@torch.compiler.assume_constant_result
def _remember(value: Any) -> None:
    _objects[id(value)] = value


def _encoded(value: Any) -> Any:
    if not isinstance(value, Measure):
        return value
    _remember(value)
    return _HANDLE, id(value)  # Dynamo guards the identity of an object whose `id` is read


def _decoded(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return int(value)
    if isinstance(value, torch.SymFloat):
        return float(value)
    if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == _HANDLE:
        return _objects[value[1]]
    if isinstance(value, _SEQUENCES):
        return [_decoded(item) for item in value]
    if isinstance(value, dict):
        return {key: _decoded(item) for key, item in value.items()}
    return value


def _is_literal(value: Any) -> bool:
    if isinstance(value, _SEQUENCES):
        return all(_is_literal(item) for item in value)
    if isinstance(value, dict):
        return all(_is_literal(item) for item in value.values())
    return isinstance(value, _LITERALS)


@torch.compiler.allow_in_graph
def _call_in_graph(name: str, /, *arguments: Any, **options: Any) -> Any:
    return getattr(sys.modules["gpuprox"], name)(*_decoded(arguments), **_decoded(options))


@torch.compiler.disable
def _call_outside_graph(function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return function(*arguments, **options)


def call(function: Callable[..., Any], name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Any call that cannot be recorded breaks the graph, and runs as it does with no compiler."""
    values = [value for value in (*arguments, *options.values()) if not isinstance(value, Measure)]
    has_tensors = any(isinstance(value, torch.Tensor) for value in values)
    has_labels = options.get("by") is not None  # they decide the shape of the result
    if has_labels or not (name in _TRACEABLE and has_tensors and _is_literal(values)):
        return _call_outside_graph(function, arguments, options)
    encoded_options = {name: _encoded(value) for name, value in options.items()}
    return _call_in_graph(name, *[_encoded(value) for value in arguments], **encoded_options)
