"""The two backends that have kernels. Each is imported when it is first needed."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpuprox._backends.base import Backend
from gpuprox._inputs.forking import no_fork

if TYPE_CHECKING:
    from gpuprox._backends.cuda.backend import Cuda


@cache
def cpu_backend() -> Backend:
    with no_fork:
        from gpuprox._backends.cpu.backend import Cpu

    return Cpu()


def cuda_backend(number: int | None) -> Cuda:
    """By default, on the current GPU."""
    if not find_spec("cupy"):
        raise ImportError("the GPU needs CuPy: install gpuprox with the extra cuda12 or cuda13, to match the driver")
    from gpuprox._backends.cuda.backend import backend_on

    return backend_on(number)
