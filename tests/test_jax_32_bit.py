"""JAX as most people run it: with no 64-bit types."""

import numpy as np
import pytest
from backends import Backend, jax_32_bit, require
from public_calls import assert_like_numpy, every_call
from references import MEASURES, OPTIONS, close, expected, sample

import gpuprox as gp


@pytest.fixture
def jax():
    jax = require("jax")
    with jax_32_bit():
        yield jax


@pytest.fixture(params=["jax", "jit"])
def narrow(request, jax):
    return Backend(request.param, jax.numpy.asarray, jax.jit if request.param == "jit" else None)


@pytest.mark.parametrize("name", MEASURES)
def test_parity(narrow, name, rng):
    x, y, options = sample(rng, name, 7, real="float32"), sample(rng, name, 19, real="float32"), OPTIONS.get(name, {})
    got = narrow.cdist(x, y, name, **options)
    assert got.dtype == "float32"
    close(got, expected(name, x, y, **options), "float32")


@every_call
def test_every_function(jax, call):
    assert_like_numpy(call(jax.numpy.asarray), call)


def test_integers_give_the_widest_float(narrow):
    got = narrow.cdist(np.uint8([[10, 200]]), np.uint8([[40, 160]]))
    assert got.dtype == "float32" and got == 50
    assert narrow.knn(np.int32([[0], [1], [5]]), k=1)[1].tolist() == [[1], [0], [1]]


def test_float64_is_refused(jax):
    with pytest.raises(ValueError, match="does not have"):
        gp.cdist(jax.numpy.eye(2), dtype="float64")


def test_gradients(jax):
    slopes = jax.grad(lambda z: gp.cdist(z).sum())(jax.numpy.asarray([[0.0, 0], [3, 4]]))
    close(slopes, [[-1.2, -1.6], [1.2, 1.6]], "float32")
