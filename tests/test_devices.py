"""Data on a GPU that is not the current one, and the GPU arrays of PyTorch and JAX."""

import numpy as np
import pytest
from backends import require
from public_calls import CALLS, ROWS, assert_like_numpy, every_call, leaves
from references import close

import gpuprox as gp
from gpuprox._inputs.arrays import library


def test_the_calls_cover_the_public_names():
    take_no_arrays = {"features", "measures", "plot", "NotFittedError"}
    assert {name.split()[0] for name in CALLS} == {*gp.__all__, *gp.features.__all__} - take_no_arrays


@pytest.mark.second_gpu
@every_call
def test_every_function_works_on_its_datas_device(gpu, call):
    result = call(gpu.asarray)
    assert require("cupy").cuda.Device().id == 0
    assert_like_numpy(result, call)
    assert {leaf.device.id for leaf in leaves(result) if library(leaf) == "cupy"} <= {gpu.asarray(ROWS).device.id}


@pytest.mark.second_gpu
def test_dask_blocks_on_a_gpu(gpu):
    """The chunks need no joining, which Dask itself would do on the current device."""
    for function, chunks in ((gp.cdist, (9, 5)), (gp.covariance, (9, 5)), (gp.mic, (24, 2))):
        lazy = require("dask.array").from_array(ROWS, chunks).map_blocks(gpu.asarray, meta=gpu.asarray(ROWS[:0]))
        blocks = function(lazy).to_delayed()
        got = np.block([[block.compute(scheduler="synchronous").get() for block in row] for row in blocks])
        close(got, function(ROWS), "float32")


def test_the_device_option(gpu):
    rows = gpu.asarray(ROWS)
    for device in ("cuda", "cuda:0"):
        close(gp.cdist(rows, device=device).get(), gp.cdist(ROWS, device="cpu"), "float32")
    for device in ("cpu", "cuda:1"):
        with pytest.raises(ValueError, match="cupy array on 'cuda:0'"):
            gp.cdist(rows, device=device)
    with pytest.raises(ValueError, match="'cuda:77', but this process has only 'cuda:0'"):
        gp.cdist(ROWS, device="cuda:77")


def test_a_list_that_mixes_arrays(gpu):
    with pytest.raises(TypeError, match="one library and device"):
        gp.cdist([gpu.asarray(ROWS[0]), ROWS[1]])
    with pytest.raises(ValueError, match="equal length"):
        gp.cdist([gpu.asarray(ROWS[0]), gpu.asarray(ROWS[1, :2])])


@pytest.fixture
def torch_on_gpu(simulator, monkeypatch):
    require("torch")
    from simulated_torch import SimulatedTorch

    return SimulatedTorch(monkeypatch)


@pytest.mark.parametrize("name", ["cdist", "knn", "blocks", "Reference", "entropy", "Mine", "Standardizer", "select"])
def test_results_for_torch_are_in_its_own_memory(torch_on_gpu, name):
    result = CALLS[name](torch_on_gpu.asarray)
    assert all(map(torch_on_gpu.owns, leaves(result)))
    assert_like_numpy(result, CALLS[name], torch_on_gpu.download)


def test_torchs_side_stream_is_ordered_after_a_kernel_that_writes_to_out(torch_on_gpu):
    """The simulator raises if the download is not."""
    out = torch_on_gpu.asarray(np.zeros((24, 24), "float32"))
    assert gp.cdist(torch_on_gpu.asarray(ROWS), out=out) is out
    close(torch_on_gpu.download(out), gp.cdist(ROWS), "float32")


def test_results_for_jax_are_copied_to_its_own_memory(simulator, monkeypatch):
    """A simulated GPU's memory is the host's, so JAX for the CPU can borrow it."""
    cupy, jnp, torch = require("cupy"), require("jax.numpy"), require("torch")
    from simulated_torch import host_view

    from gpuprox._backends.cuda import interop

    from_dlpack = jnp.from_dlpack
    monkeypatch.setattr(jnp, "from_dlpack", lambda array: from_dlpack(torch.asarray(host_view(array))))
    rows = cupy.asarray(ROWS)
    assert jnp.from_dlpack(rows).unsafe_buffer_pointer() == rows.data.ptr
    got = interop.to_jax(rows)
    rows.fill(0)
    assert (got == ROWS).all()


@every_call
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_frameworks_on_a_card(gpu, card, name, call):
    framework = require(name)
    if name == "jax":
        if framework.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
        assert_like_numpy(call(framework.numpy.asarray), call)
        return
    if not framework.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with framework.cuda.stream(framework.cuda.Stream()):
        assert_like_numpy(call(lambda array: framework.asarray(array, device="cuda")), call)
