"""A cache of what is built from a reference's rows, such as their quantized copies."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from gpuprox._backends.base import Backend


class Index:
    """Caches each item by name if the reference is kept for many calls. Otherwise it builds the item every time."""

    def __init__(self, backend: Backend, is_kept: bool) -> None:
        self.is_kept = is_kept
        self._backend = backend
        self._built: dict[Hashable, Any] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._built

    def get[Built](self, name: Hashable, build: Callable[[], Built]) -> Built:
        if name in self._built:
            return self._built[name]
        built = build()
        if not self.is_kept:
            return built
        self._backend.wait()  # the next call may be on another stream
        return self._built.setdefault(name, built)
