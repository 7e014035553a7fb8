"""Turn off PyTorch's autocast, which would round the operands of matrix products to half precision."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def is_autocast(value: Any) -> bool:
    """Whether this is a tensor on a kind of device for which autocast is on."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or value.is_meta:
        return False
    return torch.is_autocast_enabled(value.device.type)


def without_autocast(value: Any, scope: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
    """The scope, with autocast also turned off for the value's device."""
    return _with_autocast_off(value.device.type, scope) if is_autocast(value) else scope


@contextmanager
def _with_autocast_off(device_type: str, scope: AbstractContextManager[Any]) -> Iterator[None]:
    with scope, sys.modules["torch"].autocast(device_type, enabled=False):
        yield
