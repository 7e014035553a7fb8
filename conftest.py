"""The backends that tests run on. `each` gives the public functions on one of them, with NumPy arrays in and out."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuprox as gp

sys.path.insert(0, str(Path(__file__).parent / "tests"))
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_ENABLE_X64", "1")

from backends import BACKENDS, EAGER, ENGINES, open_backend


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail rather than skip when there is no GPU")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(gp=gp, np=np)


def _backend_fixture(names):
    @pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * (name == "cupy")) for name in names])
    def fixture(request, monkeypatch):
        return open_backend(request.param, monkeypatch, request.config.getoption("--require-gpu"))

    return fixture


each = _backend_fixture(BACKENDS)
eager = _backend_fixture(EAGER)
engine = _backend_fixture(ENGINES)
fused = _backend_fixture(["numpy", "emulated", "cupy"])
on_cuda = _backend_fixture(["emulated", "cupy"])
on_cpu = _backend_fixture(["numpy", "32-byte", "16-byte"])
gpu = _backend_fixture(["cupy"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["float32", "float64"])
def real(request):
    return request.param
