"""The generated kernels compile for real cards, and what only a real card can show."""

import re

import numpy as np
import pytest
from backends import emulated_engine, open_backend, require
from references import MEASURES, OPTIONS, close, sample
from scipy import sparse

import gpuprox as gp


@pytest.fixture
def launched(monkeypatch):
    """The sources of the kernels that a test launches."""
    open_backend("emulated", monkeypatch, False)
    emulated_engine().card.sources.clear()
    return emulated_engine().card.sources


def check_compiles(sources, doubles=True):
    nvrtc, options = require("cupy_backends.cuda.libs.nvrtc"), require("gpuprox._engine.cuda.card").COMPILER_OPTIONS
    assert sources
    for source in sources:
        for card in ("sm_80", "sm_90"):
            program = nvrtc.createProgram(source, "kernel.cu", [], [])
            nvrtc.compileProgram(program, [*options, "-ftz=true", f"-arch={card}", "--ptxas-options=-v", "--no-cache"])
            assert set(re.findall(r"(\d+) bytes spill", nvrtc.getProgramLog(program))) == {"0"}
            assert doubles or not re.search(r"\.f64", nvrtc.getPTX(program).decode())


@pytest.mark.parametrize("name", MEASURES)
def test_every_measure_compiles(launched, name, real, rng):
    x = sample(rng, name, 14, real=real)
    reference = gp.Reference(x, name, **OPTIONS.get(name, {}))
    launched.clear()  # whitening is in float64 by design
    reference.cdist()
    # CUDA's own sine reduces very large angles in double precision.
    check_compiles(launched, doubles=real == "float64" or name == "haversine")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: gp.cdist(np.tile(x, 20)),
        lambda x: gp.pdist(x, w=np.arange(11)),
        lambda x: gp.radius_neighbors(x, None, "cosine", min_similarity=0.5),
        lambda x: gp.cdist(x, None, "correlation", nan_policy="omit"),
        lambda x: gp.cdist(x > 0, None, "hamming", dtype=x.dtype),
        lambda x: gp.cdist(sparse.csr_array(x), None, "cosine"),
    ],
)
def test_other_kernels_compile(launched, call, real, rng):
    call(sample(rng, "cosine", 5, real=real))
    check_compiles(launched, doubles=real == "float64")


def test_statistics_compile(launched, rng):
    gp.mic(rng.random((20, 2))), gp.mutual_information(rng.integers(0, 3, (20, 2)))
    check_compiles(launched)


def test_a_matrix_past_two_billion_entries(gpu):
    x = gpu.asarray(np.arange(65_537, dtype="float32")[:, None])
    assert gp.cdist(x[:46_341], None, "cityblock")[-1, -3:].get().tolist() == [2, 1, 0]
    assert gp.pdist(x, "cityblock")[-3:].get().tolist() == [1, 2, 1]


def test_another_stream_and_fortran_order(gpu, rng):
    cupy, x = require("cupy"), rng.random((3000, 70), "float32")
    with cupy.cuda.Stream(non_blocking=True):
        rows = cupy.asfortranarray(cupy.asarray(x)) * 2
        close(gp.cdist(rows).get(), 2 * gp.cdist(x), "float32")


def test_torch_tensors_on_the_card(gpu, rng):
    torch, x = require("torch"), rng.random((300, 70), "float32")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    got = gp.cdist(torch.asarray(x, device="cuda"))
    assert got.is_cuda
    close(got.cpu().numpy(), gp.cdist(x), "float32")
