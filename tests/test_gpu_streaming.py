"""A matrix that is streamed through a GPU comes back through pinned memory, while the next block runs."""

import gc

import numpy as np
import pytest
from backends import require
from references import close
from scipy.spatial import distance

import gpuprox as gp

MEMORY = 64_000


def assembled(x, **options):
    matrix = np.full((len(x), len(x)), np.nan)
    for x_rows, y_rows, values in list(gp.blocks(x, x.copy(), **options)):  # later blocks must not change earlier ones
        matrix[x_rows, y_rows] = values
    return matrix


CALLS = {
    "cdist": (gp.cdist, lambda x: distance.cdist(x, x)),
    "similarity": (gp.similarity, lambda x: 1 - distance.cdist(x, x, "cosine")),
    "pdist": (gp.pdist, distance.pdist),
    "blocks": (assembled, lambda x: distance.cdist(x, x)),
}


@pytest.fixture
def options(gpu):
    return {"device": f"cuda:{gpu.asarray(np.zeros(1)).device.id}", "memory": MEMORY}


@pytest.fixture
def transfers(gpu):
    return require("gpuprox._backends.cuda.transfers")


@pytest.mark.second_gpu
@pytest.mark.parametrize("name", CALLS)
def test_the_matrix_comes_through_pinned_memory(gpu, simulator, options, name, rng, monkeypatch):
    """The simulator also raises if a copy is not ordered after the kernel that writes its block."""
    monkeypatch.setattr("gpuprox._pairwise.matrices._BYTES_PER_COPY", 1000)
    call, answer = CALLS[name]
    x = rng.random((75, 30))
    before = simulator.counts()
    result = call(x, **options)
    change = simulator.counts() - before
    close(result, answer(x))
    assert change.pinned_downloads >= result.nbytes / (MEMORY / 16)
    assert change.downloads - change.pinned_downloads < 20


def test_batches_and_a_memory_mapped_result(options, rng, tmp_path):
    x, y = rng.random((3, 40, 5), "float32"), rng.random((33, 5), "float32")
    out = np.memmap(tmp_path / "out", "float32", "w+", shape=(3, 40, 33))
    gp.cdist(x, y, out=out, **options)
    close(np.asarray(out), [distance.cdist(rows, y) for rows in x], "float32")
    close(gp.pdist(x, **options), [distance.pdist(rows) for rows in x], "float32")
    assert gp.cdist(x[:0], y, **options).shape == (0, 40, 33)
    assert gp.cdist(y[:0], y, **options).shape == (0, 33)


@pytest.mark.parametrize("progress", [False, True])
def test_a_block_is_stored_while_the_next_is_under_way(simulator, options, progress, rng, monkeypatch):
    """Each block of these wide rows is a job of its own."""
    from gpuprox._pairwise.matrices import MatrixCollector

    downloads_started, copy = [], MatrixCollector._copy_to_out

    def recorded(*arguments):
        downloads_started.append((simulator.counts() - before).pinned_downloads)
        copy(*arguments)

    monkeypatch.setattr(MatrixCollector, "_copy_to_out", recorded)
    monkeypatch.setattr("gpuprox._backends.cuda.device.Device.wait", lambda _: pytest.fail("a kernel was waited for"))
    before = simulator.counts()
    gp.cdist(rng.random((10, 100)), rng.random((50, 100)), "cityblock", progress=progress, **options)
    assert downloads_started == [2, 3, 4, 5, 5]


def test_blocks_and_buffers_keep_to_memory(simulator, options, transfers, rng, monkeypatch, spy):
    buffers, live_bytes, push = spy(require("cupyx"), "empty_pinned"), [], transfers.PinnedDownloads.push

    def recorded(*arguments):
        live_bytes.append((simulator.counts() - before).live_bytes)
        return push(*arguments)

    monkeypatch.setattr(transfers.PinnedDownloads, "push", recorded)
    x = rng.random((100, 1))
    gc.collect()
    before = simulator.counts()
    gp.cdist(x, None, "cityblock", **options)
    assert len(live_bytes) > 20 and max(live_bytes) <= x.nbytes + MEMORY / 8
    assert len(buffers) == 2 and sum(call.result.nbytes for call in buffers) <= MEMORY / 8


def test_a_copy_under_way_is_waited_for_when_its_buffer_is_dropped(simulator, options, rng):
    blocks = gp.blocks(rng.random((100, 1)), None, "cityblock", **options)
    next(blocks)
    before = simulator.counts()
    del blocks
    assert (simulator.counts() - before).synchronizations == 1
