"""Every engine and array library, behind one interface."""

import importlib
import os
import subprocess
import sys
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import pytest

import gpuprox as gp
from gpuprox._backends.cpu import target
from gpuprox._inputs.arrays import library, to_host

ENGINES = ["numpy", "strict", "cupy"]
EAGER = [*ENGINES, "torch", "torch-grad", "jax"]
BACKENDS = [*EAGER, "jit", "32-byte", "16-byte"]
GPUS = ["cupy", "second-gpu"]


def require(name):
    """Import an optional package. CI installs them all, so there a missing one is a failure."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def jax_32_bit():
    """The scope in which JAX has no 64-bit types."""
    return require("jax").enable_x64(False)


class Backend:
    def __init__(self, name, asarray=np.asarray, compiler=None):
        self.name, self.asarray, self.compiler = name, asarray, compiler

    def __getattr__(self, function):
        return partial(self.call, getattr(gp, function))

    def call(self, function, *arguments, **options):
        """Positional lists and arrays move to the backend, and the result must come back from there."""
        places = [k for k, a in enumerate(arguments) if isinstance(a, list | np.ndarray)]
        arrays = [self.asarray(np.asarray(arguments[k])) for k in places]

        def run(*arrays):
            moved = dict(zip(places, arrays))
            result = function(*(moved.get(k, a) for k, a in enumerate(arguments)), **options)
            return tuple(result) if self.compiler and isinstance(result, tuple) else result

        return self.home((self.compiler(run) if self.compiler else run)(*arrays), arrays[0] if arrays else None)

    def home(self, result, like=None):
        if isinstance(result, tuple):
            parts = [self.home(part, like) for part in result]
            return type(result)(*parts) if hasattr(result, "_fields") else tuple(parts)
        if not hasattr(result, "dtype"):
            return result
        if like is not None:
            assert library(result) == library(like) and result.device == like.device
        return to_host(result)


def has_card():
    """Asked in another process, since the simulator must be in place before CuPy is imported."""
    count_devices = "import cupy; assert cupy.cuda.runtime.getDeviceCount()"
    if not find_spec("cupy"):
        return False
    return subprocess.run([sys.executable, "-c", count_devices], capture_output=True).returncode == 0


def _gpu(name, missing):
    """The data is on the first GPU or the second, while the first stays current."""
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no GPU, and no simulator: {missing}")
    import cupy

    number = int(name == "second-gpu")
    if number >= cupy.cuda.runtime.getDeviceCount():
        pytest.skip("this machine has one GPU")

    def asarray(array):
        with cupy.cuda.Device(number):
            return cupy.asarray(array)

    return Backend(name, asarray)


@cache
def _narrower_target(name):
    if name == "32-byte":
        return target.host().without(*target.BEYOND_AVX2)
    return target.host().without("avx", "fma", "f16c", "vaes", "vpclmul", "sha512", "dotprod")


def open_backend(name, monkeypatch, missing_gpu=None):
    """`missing_gpu` is the reason why CuPy cannot run, if there is one."""
    if name.endswith("byte"):
        narrower = _narrower_target(name)
        monkeypatch.setattr(target, "host", lambda: narrower)
    if name == "strict":
        xp = require("array_api_strict")
        return Backend(name, partial(xp.asarray, device=xp.Device("device1")))
    if name.startswith("torch"):
        torch = require("torch")
        return Backend(name, lambda a: torch.tensor(a.copy(), requires_grad="grad" in name and a.dtype.kind == "f"))
    if name in ("jax", "jit"):
        jax = require("jax")
        return Backend(name, jax.numpy.asarray, jax.jit if name == "jit" else None)
    if name in GPUS:
        return _gpu(name, missing_gpu)
    return Backend(name)
