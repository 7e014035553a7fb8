"""What all statistics between columns share: tiles within `memory`, sparse input, and undefined pairs."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from references import close
from scipy import sparse

import gpuprox as gp

FUNCTIONS = {
    "covariance": gp.covariance,
    "pearson": gp.correlation,
    "spearman": partial(gp.correlation, method="spearman"),
    "distance": partial(gp.correlation, method="distance"),
    "xi": partial(gp.correlation, method="xi"),
    "neighbours": partial(gp.mutual_information, neighbors=2),
    "joint": gp.joint_entropy,
    "conditional": gp.conditional_entropy,
    "information": partial(gp.mutual_information, bins=3, normalize="levels"),
    "mic": partial(gp.mic, alpha=6),
    "mic_e": partial(gp.mic, alpha=6, estimator="e"),
    "tic": lambda *arrays, **options: gp.mine(*arrays, alpha=6, **options).tic,
}
OF_ONE_MATRIX = {
    **FUNCTIONS,
    "entropy": gp.entropy,
    "top": lambda x, **options: gp.top_pairs(x, None, "pearson", k=3, **options).score,
    "p": lambda x, **options: gp.top_pairs(x, None, "spearman", k=3, permutations=2, **options).p,
}


def table(rng, n, width, missing=0.0, density=1.0):
    x = rng.integers(1, 6, (n, width)) * (rng.random((n, width)) < density)
    return np.where(rng.random((n, width)) < missing, np.nan, x)


def peak_beyond_result(call):
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_tiles_give_the_whole_matrix(engine, name, nan_policy, rng):
    x = table(rng, 24, 13)
    x[:3, 1] = x[2:5, 11] = np.nan
    function = partial(FUNCTIONS[name], nan_policy=nan_policy)
    memory = 63_000 if name in ("mic", "mic_e", "tic") else 8000
    close(engine.call(function, x, memory=memory), function(x))
    close(engine.call(function, x[:, :5], x[:, 5:], memory=memory), function(x)[:5, 5:])


@pytest.mark.parametrize("name", ["pearson", "spearman", "conditional"])
def test_tiles_of_arrays_that_cannot_be_written_to(each, name, rng):
    x = table(rng, 24, 9)
    close(each.call(FUNCTIONS[name], x, memory=4000), FUNCTIONS[name](x))


@pytest.mark.parametrize("name", OF_ONE_MATRIX)
@pytest.mark.parametrize(
    ("n", "width", "missing"), [(20, 700, 0), (20, 700, 0.002), (30_000, 40, 0), (30_000, 10, 0.01)]
)
@pytest.mark.sampled(16)
def test_memory_holds(name, n, width, missing, rng):
    x, memory = table(rng, n, width, missing), 2**22
    function = partial(OF_ONE_MATRIX[name], nan_policy="omit", memory=memory, threads=1)
    function(x[:, :9])
    other_results = 4 * 8 * width**2 * (name == "tic")
    assert peak_beyond_result(lambda: function(x)) < 2 * memory + other_results


@pytest.mark.parametrize("name", OF_ONE_MATRIX)
@pytest.mark.parametrize(("n", "missing"), [(40, 0), (40, 0.05), (4200, 0), (4200, 0.05)])
def test_sparse_input_gives_the_dense_answer(name, n, missing, rng):
    x = table(rng, n, 5, missing, density=0.5)
    x[:, 0] += 1e9
    function = partial(OF_ONE_MATRIX[name], nan_policy="omit")
    for kind in (sparse.csr_array, sparse.coo_matrix):
        close(function(kind(x), memory=200 * n + 30_000), function(x))


@pytest.mark.parametrize("name", OF_ONE_MATRIX)
def test_sparse_input_on_a_gpu(gpu, name, rng):
    from cupyx.scipy.sparse import csr_matrix

    x = table(rng, 30, 3, density=0.5)
    close(gpu.home(OF_ONE_MATRIX[name](csr_matrix(sparse.csr_matrix(x)))), OF_ONE_MATRIX[name](x))


def test_sparse_input_of_other_shapes_and_kinds(rng):
    x = table(rng, 30, 4, density=0.5)
    close(gp.correlation(sparse.csc_array(x > 0), x[:, 1]), gp.correlation(x > 0, x[:, 1]))
    close(gp.mine(sparse.coo_array(x[:, 0]), x[:, 1]).matrix, gp.mine(x[:, 0], x[:, 1]).matrix)
    close(gp.inverse_covariance(sparse.coo_array(x)), gp.inverse_covariance(x))
    for function in (gp.entropy, gp.conditional_entropy):
        close(function(counts=sparse.csr_matrix(x)), function(counts=x))
    x[4, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in column 2"):
        gp.covariance(sparse.csr_array(x), nan_policy="raise")


@pytest.mark.parametrize("name", ["pearson", "spearman", "joint", "entropy", "top"])
def test_sparse_input_is_never_dense_as_a_whole(name, rng):
    x = sparse.random_array((20_000, 100), density=0.01, rng=rng, format="csr").ceil()
    function = partial(OF_ONE_MATRIX[name], memory=2**22, threads=1)
    function(x[:, :9])
    assert peak_beyond_result(lambda: function(x)) < 8 * np.prod(x.shape) / 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_pair_that_shares_no_rows_is_named(name):
    halves = np.tile([1.0, 2, 4, 3, 7, 5], (3, 2)).T
    halves[:6, 0] = halves[6:, 2] = np.nan
    with pytest.warns(RuntimeWarning, match=r"the pair \('a', 'c'\):") as seen:
        got = FUNCTIONS[name](pd.DataFrame(halves, columns=list("abc")), nan_policy="omit")
    assert len(seen) == 1 and seen[0].filename == __file__ and np.isnan(got.to_numpy()).sum() == 2


@pytest.mark.parametrize("name", ["pearson", "spearman", "distance", "xi", "information"])
def test_a_pair_that_is_constant_on_its_shared_rows_is_named(eager, name):
    with pytest.warns(RuntimeWarning, match=r"pair \(0, 0\).*constant on the shared rows") as seen:
        assert np.isnan(eager.call(FUNCTIONS[name], [1.0, 1, 1, 5], [1, 2, 3, np.nan], nan_policy="omit"))
    assert len(seen) == 1


def test_a_late_column_is_refused_before_any_tile_is_measured(spy, rng):
    from gpuprox.association import _entropies

    x, measured = table(rng, 50, 40), spy(_entropies, "joint_sums")
    x[0, 39] = 0.5
    with pytest.raises(ValueError, match="fractional values in column 39"):
        gp.joint_entropy(x, memory=8000)
    assert measured == []
