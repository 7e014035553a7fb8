"""The generated kernels compile for real cards, and inputs that trouble a GPU alone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backends import require
from references import MEASURES, OPTIONS, close, sample
from test_neighbors import by_sorting, same

import gpuprox as gp


@pytest.fixture
def launched(gpu, monkeypatch):
    """The sources of the kernels that a test launches."""
    from gpuprox._backends.cuda.device import Device

    sources, launch = set(), Device.launch
    monkeypatch.setattr(Device, "launch", lambda gpu, source, *rest: sources.add(source) or launch(gpu, source, *rest))
    return sources


def compiled(source, card):
    """The assembler's report, and the PTX."""
    nvrtc, options = require("cupy_backends.cuda.libs.nvrtc"), require("gpuprox._backends.cuda.device").COMPILER_OPTIONS
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    nvrtc.compileProgram(program, [*options, f"-arch={card}", "--ptxas-options=-v", "--no-cache"])
    return nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()


def check_compiles(sources, doubles=True):
    assert sources
    for source in sources:
        for card in ("sm_80", "sm_90"):
            report, ptx = compiled(source, card)
            assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
            assert doubles or not re.search(r"\.f64", ptx)
            assert not re.search(r"\bmul\.f(32|64)\b", ptx), "with no rounding mode, it may be fused with an addition"


@pytest.mark.parametrize("name", MEASURES)
def test_every_measure_compiles(gpu, launched, name, real, rng):
    x = gpu.asarray(sample(rng, name, 14, real=real))
    reference = gp.Reference(x, name, **OPTIONS.get(name, {}))
    reference.cdist()
    # CUDA's own sine reduces very large angles in double precision, and whitened rows are always in float64.
    check_compiles(
        launched, doubles=real == "float64" or name in ("haversine", "great_circle", "mahalanobis", "sqmahalanobis")
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: gp.cdist(x.repeat(20, axis=1)),
        lambda x: gp.pdist(x, w=np.arange(11)),
        lambda x: gp.paired_distances(x, x),
        lambda x: gp.radius_neighbors(x, None, "cosine", min_similarity=0.5),
        lambda x: gp.cdist(x, None, "correlation", nan_policy="omit"),
        lambda x: gp.cdist(x > 0, None, "hamming", dtype=x.dtype),
        lambda x: gp.cdist(require("cupyx.scipy.sparse").csr_matrix(x), None, "cosine"),
    ],
)
def test_other_kernels_compile(gpu, launched, call, real, rng):
    call(gpu.asarray(sample(rng, "cosine", 5, real=real)))
    check_compiles(launched, doubles=real == "float64")


@pytest.mark.parametrize("width", [128, 772])
@pytest.mark.parametrize("name", ["euclidean", "cityblock"])
def test_the_large_tile_fits_twice_and_moves_vectors(gpu, gpu_tuning, launched, name, width, rng):
    gpu_tuning(LARGE_TILES_PER_MULTIPROCESSOR=0)
    gpu.cdist(rng.random((68, width), "float32"), None, name)
    (source,) = launched
    report, ptx = compiled(source, "sm_90")
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 128
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert "cp.async.cg" in ptx
    assert ptx.count("ld.shared.v4") == 16 and ptx.count("st.global.cs.v4") == 32


def test_statistics_compile(gpu, launched, rng):
    gpu.mic(rng.random((20, 2))), gpu.mutual_information(rng.integers(0, 3, (20, 2)))
    check_compiles(launched)


def test_a_matrix_past_two_billion_entries(gpu, card):
    x = gpu.asarray(np.arange(65_537, dtype="float32")[:, None])
    assert gp.cdist(x[:46_341], None, "cityblock")[-1, -3:].get().tolist() == [2, 1, 0]
    assert gp.pdist(x, "cityblock")[-3:].get().tolist() == [1, 2, 1]


def test_another_stream_and_fortran_order(gpu, rng):
    cupy, x = require("cupy"), rng.random((300, 70), "float32")
    with cupy.cuda.Stream(non_blocking=True):
        rows = cupy.asfortranarray(cupy.asarray(x)) * 2
        close(gp.cdist(rows).get(), 2 * gp.cdist(x), "float32")


@pytest.mark.parametrize("offset", [1, 4])
def test_packed_bits_at_any_byte_offset(gpu, offset, real, rng):
    packed = rng.integers(0, 256, offset + 9 * 16, dtype="uint8")
    rows, options = gpu.asarray(packed)[offset:].reshape(9, 16), {"bits": 128, "dtype": real}
    close(gp.pdist(rows, "jaccard", **options).get(), gp.pdist(rows.get(), "jaccard", **options), real)


@pytest.mark.filterwarnings("ignore:cosine is NaN")
@pytest.mark.parametrize(("name", "undefined"), [("cosine", 0), ("euclidean", -np.nan), ("cityblock", -np.nan)])
def test_many_undefined_rows_hide_no_neighbour(gpu, name, undefined, real, rng):
    """They leave NaN among the best of the first columns. With its sign bit set, CuPy 14.2 would sort it first."""
    x, y = (rng.normal(size=(n, 3)).astype(real) for n in (4, 700))
    y[2:600] = undefined
    same(gpu.knn(x, y, name, k=5), by_sorting(gpu.cdist(x, y, name), 5))


def test_searches_agree_with_a_matrix_of_subnormal_size(gpu, rng):
    x, y = (np.float32(1e-19 * rng.normal(size=(n, 2))) for n in (4, 700))
    same(gpu.knn(x, y, "sqeuclidean", k=5), by_sorting(gpu.cdist(x, y, "sqeuclidean"), 5))


@pytest.mark.second_gpu
def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)


def test_the_self_check(gpu):
    simulator = ["-m", "gpusim", "gpuprox"] if require("gpusim").installed() else ["-m", "gpuprox"]
    assert re.search(r"CuPy +agrees", run_python(*simulator).stdout)


def test_the_extra_brings_cudas_libraries(gpu):
    """A machine may have a driver and nothing else."""
    if not os.environ.get("CI"):
        pytest.skip("outside CI, CuPy may rely on a toolkit of the system")
    script = """
from cuda.pathfinder import load_nvidia_dynamic_lib
for name in ("nvrtc", "cublas", "cusolver", "cusparse", "cufft"):
    print(load_nvidia_dynamic_lib(name).abs_path)"""
    paths = run_python("-c", script).stdout.split()
    assert len(paths) == 5 and all(Path(path).is_relative_to(sys.prefix) for path in paths)


@pytest.mark.parametrize("p", [0.05, 0.9, 1.1, 2.7, 7.9, 9.3, -1.3])
def test_powers_in_terms_are_accurate_at_every_size(gpu, p, rng):
    power = gp.Measure("power", term=lambda xp, a, b, *, p: a**p + b, parameters={"p": 1})
    special = [0, 1, -2, np.inf, np.nan, 1e-42, 3e38, -1e-42, -np.inf]
    bases = np.float32([*special, *2 ** rng.uniform(-126, 127, 2000), *rng.uniform(0.5, 2, 2000)])[:, None]
    with np.errstate(all="ignore"):
        answer = np.float32(bases.astype(float) ** float(np.float32(p)))
    np.testing.assert_allclose(gpu.cdist(bases, np.float32([[0]]), power, p=p), answer, rtol=2e-6, atol=2e-38)
