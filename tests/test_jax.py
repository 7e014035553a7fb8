"""JAX's `jit`, `grad` and `vmap` reach the kernels, and give the answers of plain calls."""

import subprocess
import sys

import numpy as np
import pytest
from backends import require
from differentiable import EXTREMES, FUNCTIONS, SMOOTH, measure_case, norm_and_slope, rows
from references import MEASURES, close

import gpuprox as gp
from gpuprox._backends.fused import kernels
from gpuprox._backends.portable.evaluate import Evaluation

jax, jnp = require("jax"), require("jax.numpy")
check_grads = require("jax.test_util").check_grads
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def gradient_of(function):
    return jax.grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), argnums=(0, 1))


def all_close(got, expected):
    for one, other in zip(got, expected, strict=True):
        close(one, other, scale=100)


def plain_minkowski(x, y, p=2):
    return (abs(x[:, None] - y) ** p).sum(-1) ** (1 / p)


@pytest.fixture
def only_kernels(monkeypatch):
    monkeypatch.setattr(Evaluation, "output", lambda _: pytest.fail("array code ran in place of a kernel"))


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sampled(6)
def test_derivatives_of_every_measure(name, rng):
    function, arrays = measure_case(name, rng)
    check_grads(jax.jit(function), arrays, order=1, eps=1e-6)


@pytest.mark.parametrize("name", [name for name in MEASURES if name not in SMOOTH])
def test_flat_measures_have_gradients_for_their_weights(name, rng):
    function, (x, y, w) = measure_case(name, rng)
    x, y = (jnp.asarray(array if name == "spearman" else array.round()) for array in (x, y))
    check_grads(jax.jit(lambda w: function(x, y, w)), [w], order=1, eps=1e-6)


@each_function
def test_jit_and_grad_use_kernels_and_values_keep_their_bits(function, only_kernels, spy):
    arrays, pulls = rows(4, 5), spy(kernels, "_backward")
    np.testing.assert_allclose(jax.jit(function)(*arrays), function(*arrays), rtol=1e-15)
    check_grads(jax.jit(function), arrays, order=1, modes=["rev"], eps=1e-6)
    assert pulls


@pytest.mark.parametrize("name", ["pdist", "knn"])
@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=str)
def test_vmap_inside_and_outside_grad(name, axes, only_kernels):
    function = FUNCTIONS[name]
    arrays = [a if axis is None else np.stack([a, a**2]) for a, axis in zip(rows(4, 5), axes)]
    batches = [[a if axis is None else a[k] for a, axis in zip(arrays, axes)] for k in (0, 1)]
    close(jax.vmap(function, axes)(*map(jnp.asarray, arrays)), np.stack([function(*batch) for batch in batches]))
    each = list(map(np.stack, zip(*(jax.jit(gradient_of(function))(*batch) for batch in batches))))
    all_close(jax.jit(jax.vmap(gradient_of(function), axes))(*arrays), each)
    summed = [gradient.sum(0) if axis is None else gradient for gradient, axis in zip(each, axes)]
    all_close(jax.jit(gradient_of(jax.vmap(function, axes)))(*arrays), summed)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_hessians_in_every_mode_and_in_blocks(outer, inner):
    x, y = map(jnp.asarray, rows(5, 3))
    functions = lambda x, y: gp.cdist(x, y, memory=2000), plain_minkowski
    close(*(jax.jit(outer(inner(lambda x, f=f: jnp.sin(f(x, y)).sum())))(x) for f in functions), scale=100)


def test_a_parameter_has_a_gradient_and_can_be_mapped():
    x, y = map(jnp.asarray, rows(4, 5))
    functions = lambda p: gp.cdist(x, y, "minkowski", p=p).sum(), lambda p: plain_minkowski(x, y, p).sum()
    all_close(*(jax.vmap(jax.value_and_grad(function))(jnp.asarray([2, 2.7])) for function in functions))


@pytest.mark.parametrize(("extreme", "options"), EXTREMES)
def test_overflow_is_repaired_in_every_mode(extreme, options):
    def function(x):
        return gp.pdist(x, **options)[0]

    x, (norm, slope) = jnp.float32(extreme), norm_and_slope(extreme, options)
    np.testing.assert_allclose(jax.jit(function)(x), norm, rtol=1e-5)
    close(jax.jit(jax.grad(function))(x)[0], slope, "float32")
    close(jax.jit(jax.jacfwd(function))(x)[0], slope, "float32")


def loss(x):
    return gp.cdist(x, x + 1, memory=2**24).sum()


@pytest.mark.parametrize(
    "function",
    [jax.grad(loss), lambda x: jax.jvp(loss, (x,), (x,)), jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())],
    ids=["grad", "jvp", "second"],
)
def test_planned_memory_follows_the_result(function):
    plan = jax.jit(function).lower(jax.ShapeDtypeStruct((2000, 128), "float32")).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 8 * 4 * 2000**2


def test_a_differentiable_search_plans_no_matrix():
    gradient = jax.jit(jax.grad(lambda x: gp.knn(x, k=3).distances.sum()))
    plan = gradient.lower(jax.ShapeDtypeStruct((20_000, 8), "float32")).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 20_000**2 / 10


def test_inside_scan_and_checkpoint():
    def repeated(distances):
        step = jax.checkpoint(lambda x, y: x + 0.1 * distances(x, y)[:, :3])
        return lambda x, y: jax.lax.scan(lambda x, _: (step(x, y), None), x, length=2)[0]

    all_close(*(gradient_of(repeated(function))(*rows(4, 5)) for function in (gp.cdist, plain_minkowski)))


def test_an_exported_program_needs_only_jax():
    arrays = rows(4, 5)
    exported = jax.export.export(jax.jit(gradient_of(gp.cdist)))(*arrays)
    assert "callback" not in exported.mlir_module()
    all_close(exported.call(*arrays), gradient_of(plain_minkowski)(*arrays))


def test_jit_neither_flushes_subnormals_nor_leaves_threads_that_do():
    script = """
import jax, numpy as np, gpuprox as gp
x = np.float32(np.arange(2000)[:, None] % 2 * np.full(64, 1e-39))
assert np.asarray(jax.jit(lambda x: gp.cdist(x, "cityblock", threads=2))(x))[::2, 1].all()
assert gp.cdist(x, "cityblock", threads=2)[::2, 1].all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_the_gpu_callback_writes_to_jaxs_buffers_on_its_stream(simulator, spy):
    from types import SimpleNamespace

    from gpuprox._backends import jax as backend

    cupy, runs = require("cupy"), spy(backend, "_run_into")
    jax.block_until_ready(jax.jit(gradient_of(gp.cdist))(*rows(4, 5)))
    forward, backward = (run.arguments[1] for run in runs)
    x, y = rows(4, 5)
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [cupy.asarray(array) for array in (x, y, np.zeros((4, 5)), np.cos(gp.cdist(x, y)))]
        gradients = [cupy.zeros(array.shape) for array in (x, y)]
    context = SimpleNamespace(stream=stream.ptr)
    backend._run_on_gpu(forward, context, arrays[2:3], *arrays[:2])
    backend._run_on_gpu(backward, context, gradients, *arrays)
    with cupy.cuda.Device(1), stream:
        all_close([gradient.get() for gradient in gradients], gradient_of(plain_minkowski)(x, y))
