"""The backends that tests run on. `each` gives the public functions on one of them, with NumPy arrays in and out."""

import os
import sys
import tempfile
import zlib
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpuprox as gp

sys.path.insert(0, str(Path(__file__).parent / "tests"))
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_ENABLE_X64", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or the first test process takes most of the card

import gpusim
from backends import BACKENDS, EAGER, ENGINES, GPUS, has_card, open_backend

# Each of these fixtures runs a test once on each of its backends.
FIXTURES = {
    "each": BACKENDS,
    "eager": EAGER,
    "engine": ENGINES,
    "fused": ["numpy", "cupy"],
    "on_cpu": ["numpy", "32-byte", "16-byte"],
    "gpu": ["cupy"],
}
# A case can take seconds on these backends, so a test runs only so many of its cases on them.
SAMPLED_CASES = {"cupy": 5, "second-gpu": 1, "jit": 3, "strict": 10}
MISSING_GPU = pytest.StashKey()
# These import a framework as soon as their examples are collected.
FRAMEWORK_FILES = {
    "torch": ["gpuprox/*torch*.py", "gpuprox/_backends/dynamo.py", "docs/gradients.md"],
    "jax": ["gpuprox/_backends/jax.py"],
}
collect_ignore_glob = [path for name, paths in FRAMEWORK_FILES.items() if not find_spec(name) for path in paths]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="stop if there is no card, rather than simulate one")
    parser.addoption("--every-case", action="store_true", help="run all the cases of slow tests, not a sample")


def pytest_configure(config):
    if "GPUPROX_CACHE_DIR" not in os.environ:  # keep the tests' kernels out of the user's own cache
        folder = tempfile.TemporaryDirectory(prefix="gpuprox-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["GPUPROX_CACHE_DIR"] = folder.name
    config.stash[MISSING_GPU] = None
    if has_card():
        return
    if config.getoption("--require-gpu"):
        raise pytest.UsageError("--require-gpu: CuPy finds no GPU")
    config.stash[MISSING_GPU] = gpusim.unavailable()
    if not config.stash[MISSING_GPU]:
        gpusim.install()


def pytest_terminal_summary(terminalreporter, config):
    missing = config.stash[MISSING_GPU]
    place = "in the simulator" if gpusim.installed() else "on a card"
    terminalreporter.line(f"GPU tests cannot run: {missing}" if missing else f"GPU tests run {place}")


def pytest_generate_tests(metafunc):
    for fixture in FIXTURES.keys() & metafunc.fixturenames:
        names = FIXTURES[fixture]
        if metafunc.definition.get_closest_marker("second_gpu"):
            names = [*names, "second-gpu"]
        parameters = [pytest.param(name, marks=[pytest.mark.gpu] * (name in GPUS)) for name in names]
        metafunc.parametrize(fixture, parameters, indirect=True)


def sample_of(item):
    """The name of the sample that a case is drawn for, and its size. None if the case always runs."""
    if marker := item.get_closest_marker("sampled"):
        return "marked", marker.args[0]
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for backend, size in SAMPLED_CASES.items():
        if not any(parameters.get(fixture) == backend for fixture in FIXTURES):
            continue
        is_on_a_card = backend in GPUS and not gpusim.installed()
        is_required = backend in ENGINES and item.get_closest_marker("on_every_engine")
        return None if is_on_a_card or is_required else (backend, size)
    return None


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the sample is drawn from the cases that were asked for
def pytest_collection_modifyitems(config, items):
    if config.getoption("--every-case"):
        return
    candidates = defaultdict(list)
    for item in items:
        if sample := sample_of(item):
            candidates[item.path, item.originalname, *sample].append(item)
    left_out = set()
    for (*_, size), cases in candidates.items():
        cases.sort(key=lambda case: zlib.crc32(case.name.encode()))  # the same on every run
        left_out.update(cases[size:])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _backend_fixture():
    @pytest.fixture
    def fixture(request, monkeypatch):
        return open_backend(request.param, monkeypatch, request.config.stash[MISSING_GPU])

    return fixture


each, eager, engine, fused, on_cpu, gpu = (_backend_fixture() for _ in FIXTURES)


@pytest.fixture
def simulator():
    """For what only the simulator can show."""
    if not gpusim.installed():
        pytest.skip("the simulator is not in use")
    return gpusim


@pytest.fixture
def card():
    """For what only a real card can show."""
    if gpusim.installed():
        pytest.skip("this needs a real card")


@pytest.fixture
def gpu_tuning(gpu, monkeypatch):
    """`gpu_tuning(NAME=value, field=value)` sets the GPU's thresholds, so that small inputs take any route."""
    from gpuprox._backends.cuda import tuning

    def change(**values):
        fields = {name: values.pop(name) for name in list(values) if name.islower()}
        original = tuning.tuning_of
        monkeypatch.setattr(tuning, "tuning_of", lambda capability: original(capability)._replace(**fields))
        for name, value in values.items():
            monkeypatch.setattr(tuning, name, value)

    return change


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name)` gives a list of the calls of that function from then on, each with arguments and result."""

    def watch(owner, name):
        calls, original = [], getattr(owner, name)

        def recorded(*arguments, **options):
            result = original(*arguments, **options)
            calls.append(SimpleNamespace(arguments=arguments, result=result))
            return result

        monkeypatch.setattr(owner, name, recorded)
        return calls

    return watch


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(gp=gp, np=np)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["float32", "float64"])
def real(request):
    return request.param
