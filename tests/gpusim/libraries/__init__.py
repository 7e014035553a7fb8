"""NumPy and SciPy in place of NVIDIA's precompiled libraries, whose kernels never pass through NVRTC.

Only the routines that gpuprox reaches are here. Any other raises NotImplementedError.
"""

import sys
import zlib
from types import ModuleType
from typing import Any

from . import cublas, cufft, cusolver, cusparse, thrust

_HANDLE = 1
_VERSION = 13000
_WORKSPACE_BYTES = 8


class _Bindings(ModuleType):
    """Takes the place of CuPy's bindings to one library, and fills in the parts that do no computing."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        super().__init__(name)
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.isupper():
            # A constant that no stand-in reads only has to differ from the others.
            return zlib.crc32(name.encode()) >> 1
        if name.startswith(("create", "destroy")):
            return lambda *arguments: _HANDLE
        if name == "getVersion":
            return lambda *arguments: _VERSION
        if name.endswith("_bufferSize"):
            return lambda *arguments: _WORKSPACE_BYTES

        # CuPy looks up many routines that it never calls, so only a call may fail.
        def missing(*arguments: Any, **options: Any) -> None:
            raise NotImplementedError(f"the simulated GPU has no stand-in for {self.__name__}.{name}")

        return missing


def _replace_module(package: ModuleType, name: str, members: dict[str, Any]) -> None:
    module = _Bindings(f"{package.__name__}.{name}", members)
    sys.modules[module.__name__] = module
    setattr(package, name, module)


def install() -> None:
    """Import CuPy with the stand-ins in place."""
    from cupy_backends.cuda import libs

    # These come before the import of CuPy, which would load the real ones.
    _replace_module(libs, "cublas", cublas.BINDINGS)
    _replace_module(libs, "cusolver", cusolver.BINDINGS)
    _replace_module(libs, "cusparse", cusparse.BINDINGS)

    import cupy
    import cupyx
    import cupyx.cusparse

    _replace_module(cupyx, "cusolver", cusolver.CUPYX_FUNCTIONS)
    vars(cupyx.cusparse).update(cusparse.CUPYX_FUNCTIONS)
    vars(cupy.cuda.thrust).update(thrust.FUNCTIONS)
    vars(cupy.fft).update(cufft.FUNCTIONS)
