"""A simulated GPU, on which the unmodified CuPy wheel runs with no card.

Call `install()` before CuPy is imported, or run `python -m gpusim some.module`.

Real: CuPy's Python and Cython code, the kernels that it generates, and NVRTC, which compiles every kernel to PTX.
The PTX is translated to C (`ptx/`) and keeps a card's rounding modes, flush-to-zero, NaN rules and fused multiply-adds.

Faked: the CUDA driver and runtime (`native/`), and cuBLAS, cuSOLVER, cuSPARSE, cuFFT and Thrust (`libraries/`).
There are two devices of 8 GiB, without peer access. Device 0 is sm_90 and runs threads and blocks in ascending order.
Device 1 is sm_75 and runs them in reverse, so code that depends on the order gives different results on the two.

Checked, with an exception that names the problem and the kernel:

- the bounds, alignment and device of each access to global memory, and host pointers given to a kernel
- launch limits, and a function or stream used on another device
- barrier deadlocks, and shared-memory races in kernels named `kernel` (only a block barrier separates two accesses)
- accesses to one allocation from two streams, if either writes and nothing orders them
- PTX that the translator does not know

An asynchronous copy to shared memory arrives only when its thread waits for it.
Fresh memory is filled with 0xFF bytes, which read as NaN or -1.

Not modelled: time, SASS, the error of approximate instructions, races in global memory between blocks, the host's
accesses to pinned memory, CuPy's memory pool, CUB, and PyTorch and JAX on CUDA.
"""

import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys

from . import cache, driver, libraries
from .driver import Counts, counts

__all__ = ["Counts", "counts", "install", "installed", "unavailable"]

# Older CuPy links to CUDA directly, so its calls cannot be redirected.
_MIN_CUPY = (14, 3)
# Older gcc has no _Float16 on x86-64.
_MIN_GCC = 12

_installed = False


def _cupy_version() -> tuple[int, int] | None:
    if importlib.util.find_spec("cupy") is None:
        return None
    for name in ("cupy-cuda13x", "cupy-cuda12x", "cupy"):
        for distribution in importlib.metadata.distributions(name=name):
            major, minor = re.findall(r"\d+", distribution.version)[:2]
            return int(major), int(minor)
    return None


def _gcc_version() -> int:
    version = subprocess.run(["gcc", "-dumpversion"], capture_output=True, text=True, check=True).stdout
    return int(version.partition(".")[0])


def unavailable() -> str | None:
    """Say why the simulator cannot run here, or return None if it can. This does not import CuPy."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the simulated GPU needs x86-64 Linux"
    if shutil.which("gcc") is None or _gcc_version() < _MIN_GCC:
        return f"the simulated GPU needs gcc {_MIN_GCC} or later"
    version = _cupy_version()
    if version is None:
        return "the simulated GPU needs CuPy"
    if version < _MIN_CUPY:
        return "the simulated GPU needs CuPy {}.{} or later".format(*_MIN_CUPY)
    return None


def installed() -> bool:
    return _installed


def install() -> None:
    """Build the simulator if need be, and import CuPy on top of it. A second call does nothing."""
    global _installed
    if _installed:
        return
    if reason := unavailable():
        raise RuntimeError(reason)
    if "cupy" in sys.modules:
        raise RuntimeError("gpusim.install() must be called before CuPy is imported")

    os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
    os.environ["CUPY_CACHE_DIR"] = str(cache.root() / "cupy")
    # CUB's kernels come precompiled, with no PTX to translate.
    os.environ["CUPY_ACCELERATORS"] = ""
    # Precompiled headers shorten each NVRTC compilation.
    os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")

    driver.redirect_cuda()
    libraries.install()

    import cupy

    # The pool rounds sizes up and packs arrays together, which would hide overruns.
    cupy.cuda.set_allocator(None)
    _installed = True
