"""XLA flushes subnormal numbers to zero on its threads. Our kernels must not, nor any thread that they start."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_ENVIRONMENT_BYTES = 64  # more than `fenv_t` takes on any platform


def _environment() -> ctypes.Array[ctypes.c_char]:
    """This thread's floating-point settings."""
    environment = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _C_LIBRARY.fegetenv(environment)
    return environment


_CALLERS_ENVIRONMENT = _environment()  # this module is imported on a thread of the caller's, while it traces


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    before = _environment()
    _C_LIBRARY.fesetenv(_CALLERS_ENVIRONMENT)
    try:
        yield
    finally:
        _C_LIBRARY.fesetenv(before)
