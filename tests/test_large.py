"""Memory maps, streaming through a GPU, workspace limits, threads, fork and Ctrl-C."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends import require
from references import OPTIONS, close, sample
from test_neighbors import same

import gpuprox as gp
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.compose import Dtypes, Specialization, programs_of
from gpuprox._pairwise.comparison import Comparison

NAMES = ["euclidean", "cosine", "jaccard", "mahalanobis", "gower"]


def mapped(folder, array):
    np.save(folder / "rows.npy", array)
    return np.load(folder / "rows.npy", mmap_mode="r")


@pytest.mark.parametrize("name", NAMES)
def test_memory_mapped_input_and_output(name, rng, tmp_path, spy):
    splits = spy(Comparison, "input_blocks")
    x, y = sample(rng, name, 90), sample(rng, name, 200)
    disk, small = mapped(tmp_path, y), {"memory": 16_000}
    out = np.memmap(tmp_path / "out", float, "w+", shape=(90, 200))
    same([gp.cdist(x, disk, name, out=out, **small)], [gp.cdist(x, y, name)])
    assert len(splits[0].result) > 1
    same([gp.pdist(disk, name, **small)], [gp.pdist(y, name)])
    same([gp.paired_distances(y[::-1], disk, name, **small)], [gp.paired_distances(y[::-1], y, name)])
    same(gp.knn(disk, None, name, k=50, **small), gp.knn(y, None, name, k=50))
    radius = np.quantile(out, 0.1)
    same(
        gp.Reference(disk, name, **small).radius_neighbors(radius=radius),
        gp.radius_neighbors(y, None, name, radius=radius),
    )


@pytest.mark.parametrize("memory", [16_000, None])
@pytest.mark.parametrize("name", NAMES)
def test_streaming_through_the_gpu(gpu, name, memory, rng):
    x, y, options = sample(rng, name, 50), sample(rng, name, 70), {"device": "cuda", "memory": memory}
    matrix = gp.cdist(x, y, name, **options)
    assert isinstance(matrix, np.ndarray)
    close(matrix, gp.cdist(x, y, name))
    close(gp.pdist(y, name, **options), gp.pdist(y, name))
    close(gp.paired_distances(x, y[:50], name, **options), gp.paired_distances(x, y[:50], name))
    close(gp.Reference(y, name, **options).knn(x, k=3).distances, np.sort(matrix)[:, :3])
    radius = np.median(matrix)
    assert gp.radius_neighbors(x, y, name, radius=radius, **options).indptr[-1] == (matrix <= radius).sum()


@pytest.mark.second_gpu
@pytest.mark.parametrize("dtype", ["float32", ">f8", ">i4", "longdouble"])
def test_pieces_are_copied_ahead_through_pinned_memory(gpu, dtype, rng, tmp_path, monkeypatch):
    cupyx, pinned = require("cupyx"), []
    empty_pinned = cupyx.empty_pinned
    monkeypatch.setattr(cupyx, "empty_pinned", lambda shape, dtype: pinned.append(shape) or empty_pinned(shape, dtype))
    y = (99 * rng.random((900, 7))).astype(dtype)
    disk, device = mapped(tmp_path, y), f"cuda:{gpu.asarray(np.zeros(1)).device.id}"
    found = gp.knn(y[:5], disk, "seuclidean", k=3, device=device, memory=80_000)
    assert len(pinned) >= 4 and sum(rows for rows, _ in pinned) == 900
    answer = gp.knn(y[:5], y, "seuclidean", k=3)
    close(found.distances, answer.distances, found.distances.dtype.name)
    assert (found.indices == answer.indices).all()
    close(gp.cdist(y[:5], disk, device=device), gp.cdist(y[:5], y), found.distances.dtype.name)


def test_without_cupy_the_message_names_the_extra(monkeypatch):
    monkeypatch.setattr("gpuprox._backends.native.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="cuda12"):
        gp.cdist([[1.0]], device="cuda")


@pytest.mark.parametrize(("name", "dtype"), [("cosine", "float32"), ("cityblock", "uint8"), ("mahalanobis", "float32")])
def test_a_search_stays_within_memory(name, dtype, rng, tmp_path):
    y = mapped(tmp_path, (rng.random((200_000, 64), "float32") * 99).astype(dtype))
    x, memory = np.array(y[:100]), 2**24
    gp.knn(x, y, name, k=5, memory=memory, threads=2)  # compiles
    tracemalloc.start()
    found = gp.knn(x, y, name, k=5, memory=memory, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < memory and (found.indices[:, 0] == np.arange(100)).all()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows would write all 17 GB of the file")
def test_offsets_are_64_bit(tmp_path):
    """Only the last rows of a matrix past 2^31 entries are computed, so the rest of the file is never made."""
    from gpuprox._backends.cpu import sinks
    from gpuprox._backends.cpu.launch import Launch, tasks_of

    n = 65_537
    rows = Rows(np.arange(n, dtype="float32")[:, None])
    program = programs_of(Specialization(gp.measures()["cityblock"], Dtypes("float32", "float32", "float32"))).distance
    for sink, size, last in (
        (sinks.MatrixSink(), n * n, [2, 1, 0]),
        (sinks.CondensedSink(), n * (n - 1) // 2, [1, 2, 1]),
    ):
        out = np.memmap(tmp_path / "out", "float32", "w+", shape=size)
        launch = Launch(Job(program, rows, rows))
        last_rows = launch.prepare_all_pairs(sink)._replace(x_blocks=[(n - 3, n)])
        launch.run(tasks_of(last_rows, out=out.ctypes.data, out_row_stride=n))
        assert out[-3:].tolist() == last


def test_several_threads_at_once(rng):
    x = rng.random((400, 30))
    reference, names = gp.Reference(x), ["cityblock", "canberra", "cosine", "minkowski"] * 3

    def work(name):
        return gp.cdist(x, None, name, **OPTIONS.get(name, {})), *reference.knn(x, k=3)

    with ThreadPoolExecutor(6) as pool:
        for name, result in zip(names, pool.map(work, names)):
            same(result, work(name))


def run(script):
    return subprocess.run(
        [sys.executable, "-c", f"import numpy as np, gpuprox as gp\n{script}"],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_after_fork():
    script = """
import multiprocessing
x = np.random.default_rng(0).random((900, 50))
def work(name): return gp.cdist(x, None, name).sum()
first = work("cityblock")
with multiprocessing.get_context("fork").Pool(2) as pool: results = pool.map(work, ["cityblock", "chebyshev"])
print(results == [first, work("chebyshev")])"""
    assert run(script) == "True\n"


@pytest.mark.parametrize(
    "call",
    [
        "gp.knn(x[:n], None, 'canberra', k=1)",
        "gp.mic(x[:n, 0], x[:n, 1])",
        "gp.mutual_information(x[:n, 0], x[:n, 1], neighbors=n // 100)",
    ],
)
def test_ctrl_c(call):
    script = f"""
import os, signal, sys, threading, time
press = signal.raise_signal if sys.platform == "win32" else lambda number: os.kill(os.getpid(), number)
signal.signal(signal.SIGINT, signal.default_int_handler)
x, n = np.random.default_rng(0).random((200_000, 64)), 300
{call}
n, start = len(x), time.monotonic()
threading.Timer(1, press, (signal.SIGINT,)).start()
try: {call}
except KeyboardInterrupt: print(time.monotonic() - start - 1)"""
    assert float(run(script)) < 3  # a second is promised; the rest allows for a busy machine


def test_cdist_imports_little_and_changes_nothing():
    script = """
import os, sys
before = dict(os.environ), np.geterr()
gp.knn(np.eye(3), k=1), gp.cdist(np.eye(3))
unneeded = {"numba", "narwhals", "scipy", "cupy", "tqdm", "gpuprox.association", "gpuprox.features"}
print(before == (dict(os.environ), np.geterr()), unneeded & set(sys.modules))"""
    assert run(script) == "True set()\n"


def test_what_is_imported_late_can_be_reached_in_any_way():
    script = """
print("mic" in dir(gp), hasattr(gp, "mica"), gp.features.PCA.__name__)
from gpuprox import *
print(correlation is gp.correlation)"""
    assert run(script) == "True False PCA\nTrue\n"


def test_threads_that_compile_at_once():
    script = """
from concurrent.futures import ThreadPoolExecutor
x = np.random.default_rng(0).random((100, 40))
results = list(ThreadPoolExecutor(4).map(lambda name: gp.knn(x, None, name, k=2), ["euclidean", "cityblock"] * 2))
print((results[0].indices == gp.knn(x, k=2).indices).all())"""
    assert run(script) == "True\n"
