"""Training steps in PyTorch, and calls under `jax.jit`: float32, 1,500 by 1,500 rows, 64 wide, unless the name says."""

from functools import partial
from importlib.util import find_spec

import numpy as np

import gpuprox as gp
from bench.harness import Case, jax, torch
from gpuprox._inputs.arrays import to_host

N, WIDTH = 1500, 64


def all_agree(ours, theirs, tolerance=2e-3):
    """Each array to within a share of its largest value, since the terms of a gradient cancel."""
    for one, other in zip(map(to_host, ours), map(to_host, theirs), strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance * abs(other).max())


def training_step(function, tensors, cotangent):
    """The result, and the gradient of each tensor."""
    result = function(*tensors)
    return result.detach(), *torch.autograd.grad(result, tensors, cotangent)


def torch_case(name, rows, ours, peer_name, theirs, target):
    tensors = [torch.asarray(array).clone().requires_grad_() for array in rows]
    cotangent = torch.rand(len(rows[0]), len(rows[-1]), device=tensors[0].device)

    def check(got):
        wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
        all_agree(got, training_step(theirs, wide, cotangent.double()), 2e-5)

    peers = {peer_name: partial(training_step, theirs, tensors, cotangent)}
    step = partial(training_step, ours, tensors, cotangent)
    return Case(f"{name}, forward and backward", step, peers, target, check, all_agree)


def normalised_product(x, y):
    unit = torch.nn.functional.normalize
    return unit(x) @ unit(y).T


def torch_cases(rows, batch):
    for p, target in ((1, 5), (3, 30)):
        ours, theirs = partial(gp.cdist, metric="minkowski", p=p), partial(torch.cdist, p=p)
        yield torch_case(f"p = {p}", rows, ours, "torch.cdist", theirs, target)
    yield torch_case("Euclidean", rows, gp.cdist, "torch.cdist", torch.cdist, 1.5)
    yield torch_case("Euclidean, a batch of 256 × 32", batch, gp.cdist, "torch.cdist", torch.cdist, 1)
    yield torch_case("cosine similarity", rows, gp.similarity, "normalise and multiply", normalised_product, 1)


def broadcast_manhattan(x, y):
    return abs(x[:, None] - y).sum(-1)


def product_formula(x, y):
    squares = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T
    return squares.clip(0) ** 0.5


def jax_case(name, arrays, ours, peer_name, theirs, target, expected):
    """Both functions give a tuple of arrays. `expected` gives the first rows of the first of them, in float64."""
    on_device = list(map(jax.numpy.asarray, arrays))

    def compiled(function):
        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(*on_device))

    def check(got):
        x, *others = (array.astype(float) for array in arrays)
        all_agree([got[0][:20]], [expected(x[:20], *others)], 2e-5)

    return Case(f"{name}, under jax.jit", compiled(ours), {peer_name: compiled(theirs)}, target, check, all_agree)


def jax_cases(rows, cotangent):
    def value(function):
        return lambda x, y: (function(x, y),)

    def gradients(function):
        return jax.grad(lambda x, y, cotangent: (function(x, y) * cotangent).sum(), argnums=(0, 1))

    def manhattan_gradient(x, y, cotangent):
        return np.einsum("ij,ijk->ik", cotangent[: len(x)], np.sign(x[:, None] - y))

    ours, theirs = partial(gp.cdist, metric="cityblock"), broadcast_manhattan
    yield jax_case("Manhattan", rows, value(ours), "broadcasting", value(theirs), 4, theirs)
    arrays = *rows, cotangent
    yield jax_case(
        "Manhattan's gradient", arrays, gradients(ours), "broadcasting", gradients(theirs), 30, manhattan_gradient
    )
    yield jax_case(
        "Euclidean", rows, value(gp.cdist), "the product formula", value(product_formula), 1, product_formula
    )


def cases():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((2, N, WIDTH), "float32")
    if find_spec("torch"):
        yield from torch_cases(rows, rng.standard_normal((2, 256, 32), "float32"))
    if find_spec("jax"):
        yield from jax_cases(rows, rng.random((N, N), "float32"))
