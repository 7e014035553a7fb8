"""Compile the fake driver and the translated kernels with gcc, and keep the results on disk.

Each file is written under a temporary name and then renamed, so several processes can share the cache.
"""

import hashlib
import os
import subprocess
import sys
import uuid
from functools import cache
from pathlib import Path

from .ptx import translate

_NATIVE = Path(__file__).parent / "native"
_TRANSLATOR = Path(__file__).parent / "ptx"

_COMMON_FLAGS = [
    "-shared",
    "-fPIC",
    "-pipe",
    "-march=native",
    # Multiply and add are fused only where the PTX says so.
    "-ffp-contract=off",
    # Fibers switch stacks, which these two kinds of hardening take for corruption.
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
]
_DRIVER_FLAGS = [
    "-O2",
    "-Wall",
    "-Wextra",
    # The signatures are CUDA's.
    "-Wno-unused-parameter",
    "-frounding-math",
    "-fno-semantic-interposition",
    "-Wl,-Bsymbolic",
    # Anything that asks for CUDA's driver by name gets this one, and so do the kernels.
    "-Wl,-soname,libcuda.so.1",
]
_KERNEL_FLAGS = [
    # PTX has untyped memory, integers that wrap, and no errno.
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-plt",
    # The driver brings the C libraries with it, and linking is much faster without them.
    "-nostdlib",
]


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuprox-gpusim").absolute()


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def _digest_files(directory: Path, pattern: str) -> str:
    return _digest(*(path.read_text(encoding="utf-8") for path in sorted(directory.glob(pattern))))


def _cpu_features() -> str:
    """Code built with -march=native may not run on another machine that restores this cache."""
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith("flags")), "")


@cache
def _build_directory() -> Path:
    key = _digest(_digest_files(_NATIVE, "*.[ch]"), _cpu_features(), *_COMMON_FLAGS, *_DRIVER_FLAGS, *_KERNEL_FLAGS)
    directory = root() / key
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@cache
def _translator_digest() -> str:
    return _digest_files(_TRANSLATOR, "*.py")


def _temporary_name(path: Path) -> Path:
    return path.with_suffix(f".{uuid.uuid4().hex}.tmp")


def _run_gcc(output: Path, arguments: list[str | Path], source: str = "") -> None:
    temporary = _temporary_name(output)
    command = ["gcc", *_COMMON_FLAGS, *arguments, "-o", temporary]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"gcc failed:\n{result.stderr}")
    sys.stderr.write(result.stderr)
    temporary.replace(output)


def driver_library() -> Path:
    path = _build_directory() / "driver.so"
    if not path.exists():
        _run_gcc(path, [*_DRIVER_FLAGS, *sorted(_NATIVE.glob("*.c")), "-lm", "-ldl", "-pthread"])
    return path


def _compile_kernels(source: str) -> Path:
    # gpuprox's own kernels run long loops. CuPy's are many and run briefly, so they take longer to compile than to run.
    optimization = "-O1" if "entry_kernel " in source else "-Og"
    path = _build_directory() / f"{_digest(source, optimization)}.so"
    if not path.exists():
        inputs = ["-xc", "-", "-xnone", driver_library(), "-lgcc"]
        _run_gcc(path, [optimization, *_KERNEL_FLAGS, f"-I{_NATIVE}", *inputs], source)
    return path


def kernel_library(ptx: str) -> Path:
    """Return the shared library for a PTX module.

    The library is named after its C, which is often the same for both devices.
    A link named after the PTX lets later runs skip the translation too.
    """
    link = _build_directory() / f"{_digest(ptx, _translator_digest())}.link"
    if not link.exists():
        library = _compile_kernels(translate(ptx))
        temporary = _temporary_name(link)
        temporary.symlink_to(library.name)
        temporary.replace(link)
    return link.resolve()
