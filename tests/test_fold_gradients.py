"""Gradients of `aggregate` and `silhouette`, against the frameworks' own of the whole matrix."""

import tracemalloc

import numpy as np
import pytest
from backends import jax_32_bit, require
from differentiable import SMOOTH, measure_case, rows
from references import OPTIONS, close
from test_torch import all_close, leaves, only_kernels, value_and_gradients  # noqa: F401

import gpuprox as gp
from gpuprox._backends.fused import kernels
from gpuprox._backends.native import cuda_backend

torch = require("torch")
REDUCERS = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax, "logsumexp": torch.logsumexp}
BANDWIDTH = np.float64(0.7)
LABELS = np.array(list("bababccbaac"))
pytestmark = pytest.mark.usefixtures("only_kernels")


def ours(x, y, values, bandwidth, **options):
    return gp.aggregate(x, y, transform=lambda xp, d: xp.exp(-d / bandwidth), values=values, **options)


def by_the_matrix(x, y, values, bandwidth, how="sum", by=None):
    others = x if y is None else y
    labels = np.zeros(len(others)) if by is None else by

    def reduced(i, label):
        counts = (labels == label) & ((np.arange(len(others)) != i) | (y is not None))
        terms = torch.exp(-torch.linalg.vector_norm(x[i] - others[counts], dim=1) / bandwidth)
        return REDUCERS[how](terms[:, None] * values[counts], 0)

    result = torch.stack([torch.stack([reduced(i, label) for label in np.unique(labels)]) for i in range(len(x))])
    return result[:, 0] if by is None else result


@pytest.mark.parametrize("how", REDUCERS)
@pytest.mark.parametrize("by", [None, LABELS], ids=["whole", "by label"])
def test_rows_values_and_bandwidth(how, by):
    x, y, values, bandwidth = leaves(*rows(5, 11, 11), BANDWIDTH)
    options = {"how": how, "by": by}
    all_close(
        value_and_gradients(lambda *tensors: ours(*tensors, memory=4000, **options), x, y, values, bandwidth),
        value_and_gradients(lambda *tensors: by_the_matrix(*tensors, **options), x, y, values, bandwidth),
    )
    all_close(
        value_and_gradients(lambda y, *others: ours(y, None, *others, memory=4000, **options), y, values, bandwidth),
        value_and_gradients(lambda y, *others: by_the_matrix(y, None, *others, **options), y, values, bandwidth),
    )


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sampled(8)
def test_every_measure(name, rng):
    matrix_of, arrays = measure_case(name, rng)

    def folded(x, y, w=None):
        return gp.aggregate(x, y, name, transform=lambda xp, d: xp.exp(-d), w=w, **OPTIONS.get(name, {}))

    tensors = leaves(*arrays)
    expected = value_and_gradients(lambda *tensors: (-matrix_of(*tensors)).exp().sum(1), *tensors)
    all_close(value_and_gradients(folded, *tensors), expected)


@pytest.mark.parametrize("columns", [1, 3])
def test_batches(columns):
    tensors = leaves(np.stack(rows(4, 4)), *rows(6), *rows(6, width=columns), BANDWIDTH)
    expected = value_and_gradients(lambda x, *others: torch.stack([by_the_matrix(a, *others) for a in x]), *tensors)
    all_close(value_and_gradients(ours, *tensors), expected)


@pytest.mark.parametrize("rows_dtype", [torch.float64, torch.int64])
def test_a_bandwidth_alone(rows_dtype):
    x, bandwidth = torch.tensor([[0, 1], [1, 1], [2, 0]], dtype=rows_dtype), torch.nn.Parameter(torch.ones(1).double())
    gp.aggregate(x, None, "hamming", transform=lambda xp, d: bandwidth * d + bandwidth**2).sum().backward()
    close(bandwidth.grad, [5 + 2 * 6])


def test_ties_equal_rows_and_nan():
    (y,) = leaves([[1], [1], [1], [4]], dtype=torch.float64)
    gp.aggregate(torch.zeros(1).double(), y, how="min").backward()
    close(y.grad[:, 0], [1 / 3, 1 / 3, 1 / 3, 0])
    (x,) = leaves([[0.0], [0], [np.nan], [2]])
    gp.aggregate(x, transform=lambda xp, d: xp.where(xp.isnan(d), 0, d)).sum().backward()
    close(x.grad[:, 0], [-2, -2, 0, 4])
    (x,) = leaves([[0.0], [2]])
    gp.aggregate(x, transform=lambda xp, d: 1 / d).sum().backward()
    close(x.grad[:, 0], [0.5, -0.5])


def test_silhouettes():
    assert torch.autograd.gradcheck(lambda x: gp.silhouette(x, [0, 1, 0, 1, 1, 2], memory=1000), leaves(*rows(6)))


def test_the_matrix_is_never_held(rng):
    x, y, values, bandwidth = leaves(*rng.random((3, 3000, 2), "float32"), np.float32(0.5))
    ours(x[:300], y, values, bandwidth).sum().backward()
    tracemalloc.start()
    ours(x, y, values, bandwidth, memory=2**22).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22  # the matrix would take 36 MB


def test_functional_transforms():
    x, y, values, bandwidths = map(torch.tensor, (*rows(5, 11), np.stack(rows(11, 11)), np.array([0.5, 2])))
    by = torch.arange(11) % 2

    def mapped_gradients(function, by):
        loss = lambda values, bandwidth: function(x, y, values, bandwidth, how="logsumexp", by=by).sum()  # noqa: E731
        return torch.func.vmap(torch.func.grad(loss, (0, 1)))(values, bandwidths)

    all_close(mapped_gradients(ours, by), mapped_gradients(by_the_matrix, by.numpy()))


@pytest.mark.parametrize("how", ["sum", "logsumexp"])
def test_forward_mode_and_second_derivatives(how, monkeypatch):
    monkeypatch.undo()

    def function(x, values, bandwidth):
        return ours(x, None, values, bandwidth, how=how, by=[1, 0, 1, 0, 1])

    tensors = leaves(*rows(5, 5), BANDWIDTH)
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # PyTorch's own, at any break in a graph
def test_labels_and_transforms_break_a_compiled_graph_and_still_run():
    def function(*tensors):
        return 2 * ours(*tensors) + gp.aggregate(*tensors[:2], by=torch.arange(11) % 3)

    torch.compiler.reset()
    tensors = leaves(*rows(5, 11, 11), BANDWIDTH)
    got = value_and_gradients(torch.compile(function, backend="aot_eager"), *tensors)
    all_close(got, value_and_gradients(function, *tensors))


@pytest.mark.parametrize("how", ["sum", "max"])
def test_jax(how):
    jax = require("jax")
    arrays = *rows(5, 11, 11), BANDWIDTH
    _, *expected = value_and_gradients(lambda *tensors: by_the_matrix(*tensors, how, LABELS), *leaves(*arrays))
    gradients = jax.grad(lambda *arrays: jax.numpy.sin(ours(*arrays, how=how, by=LABELS)).sum(), (0, 1, 2, 3))
    for got, answer in zip(gradients(*map(jax.numpy.asarray, arrays)), expected):
        close(got, answer)
    with jax_32_bit():
        for got, answer in zip(jax.jit(gradients)(*arrays), expected):
            close(got, answer, "float32")


def test_jax_plans_no_matrix():
    jax = require("jax")
    x = jax.ShapeDtypeStruct((20_000, 3), "float32")
    gradients = jax.jit(jax.grad(lambda *arrays: ours(*arrays, 0.5).sum(), (0, 1, 2)))
    assert gradients.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < 2**22


@pytest.mark.parametrize("options", [{}, {"how": "min", "by": LABELS}], ids=["product", "ties"])
def test_the_gpus_kernels_give_the_cpus_gradients(gpu, options, spy):
    calls = spy(require("gpuprox._backends.torch"), "run_kernel")
    x, values, bandwidth = leaves(*rows(11, 11), BANDWIDTH)
    ours(x, None, values, bandwidth, **options).sin().sum().backward()
    _, operation, arrays = calls[-1].arguments
    *operands, _, cotangent = map(gpu.asarray, arrays)
    (result,) = kernels.run_kernel(cuda_backend(0), operation.forward(), operands)
    got = kernels.run_kernel(cuda_backend(0), operation, [*operands, result, cotangent])
    for one, other in zip(got, calls[-1].result, strict=True):
        close(one.get(), other)
