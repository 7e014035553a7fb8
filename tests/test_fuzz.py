"""Random users' measures against plain NumPy. This tests the graph's simplifications, and what it claims to prove."""

import random

import numpy as np
import pytest
from scipy import sparse

import gpuprox as gp
from gpuprox._compiler import graph, proofs
from gpuprox._compiler.trace import Symbol, Symbolic, number_node

# On small multiples of 1/2 these are exact in float64, so that no rounding can turn a comparison.
EXACT = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "(-{})",
    "({} * 0.5)",
    "({} * 0)",
    "({} ** 2)",
    "xp.abs({})",
    "xp.abs({} - {})",
    "xp.floor({})",
    "xp.sign({})",
    "xp.maximum({}, {})",
    "xp.minimum({}, {})",
    "xp.clip({}, -1, 2)",
    "xp.where({} < {}, {}, {})",
    "xp.where({} >= 1, {}, {})",
    "xp.where({} == {}, {}, {})",
    "xp.where({} != 0, {}, {})",
    "xp.where(({} > 0) & ~({} > 1), {}, {})",
    "xp.where(xp.isnan({}), {}, {})",
]
# These round, so they come last. Several give a number for NaN, or NaN for a number.
ROUNDED = [
    "{}",
    "{}",
    "xp.sqrt(xp.abs({}))",
    "({} / (1 + xp.abs({})))",
    "xp.log1p(xp.abs({}))",
    "xp.exp(-xp.abs({}))",
    "xp.sin({})",
    "xp.hypot({}, {})",
    "xp.abs({}) ** xp.sign({})",
    "xp.abs({}) ** 1.5",
]
LEAVES = ["a", "b", "a", "b", "(a - b)", "(b - a)", "(a + 1)", "(2 * b)"]


def filled(form, draw):
    return form.format(*(draw() for _ in range(form.count("{}"))))


def exact_expression(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(LEAVES)
    return filled(rng.choice(EXACT), lambda: exact_expression(rng, depth - 1))


def random_term(seed):
    """The text of a term. A third are combined with their mirror image, which may or may not make them symmetric."""
    rng = random.Random(seed)
    text = filled(rng.choice(ROUNDED), lambda: exact_expression(rng, rng.choice([1, 2])))
    if rng.random() < 1 / 3:
        form = rng.choice(["{} + {}", "{} - {}", "xp.abs({} - {})", "xp.maximum({}, {})", "xp.hypot({}, {})"])
        text = form.format(f"({text})", f"(lambda b, a: {text})(a, b)")
    return text


def function_of(text):
    return eval(f"lambda xp, a, b: {text}")


def plain_terms(text, x, y):
    with np.errstate(all="ignore"):
        return function_of(text)(np, *np.broadcast_arrays(x[:, None], y))


def rows(seed, count, width):
    """Multiples of 1/2, with many zeros and ties, and NaN in two rows."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-4, 5, (count, width)) / 2 * (rng.random((count, width)) < 0.7)
    x[1, 0] = x[4, -1] = np.nan
    return x


def random_measure(seed, x, omit=False):
    """The measure, and its matrix. A missing value makes its row NaN, even where the term would hide it."""
    text, reduction = random_term(seed), ("sum", "max")[seed % 3 == 0]
    terms, present = plain_terms(text, x, x), ~np.isnan(x[:, None] + x)
    with np.errstate(all="ignore"):
        if reduction == "max":
            answer = terms.max(axis=-1, where=present, initial=-np.inf)
        else:
            answer = terms.sum(axis=-1, where=present) * (x.shape[1] / present.sum(axis=-1))
    return gp.Measure(text, function_of(text), reduction), np.where(omit | present.all(axis=-1), answer, np.nan)


def assert_close(got, answer, measure):
    np.testing.assert_allclose(got, answer, rtol=1e-11, atol=1e-9, err_msg=measure.name)


@pytest.mark.parametrize("seed", range(24))
def test_random_measures(each, seed):
    """The rows are many and wide enough that a matrix which was proved symmetric is mirrored."""
    x = rows(seed, 70, 130)
    measure, answer = random_measure(seed, x)
    assert_close(each.cdist(x, None, measure), answer, measure)


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_measures_that_omit_gaps(engine, seed):
    x = rows(seed, 9, 7)
    measure, answer = random_measure(seed, x, omit=True)
    assert_close(engine.cdist(x, None, measure, nan_policy="omit"), answer, measure)


@pytest.mark.parametrize("seed", range(200, 240))
def test_random_measures_on_sparse_rows(seed):
    x = rows(seed, 9, 7)
    measure, answer = random_measure(seed, x)
    assert_close(gp.cdist(sparse.csr_array(x), None, measure), answer, measure)


def test_what_is_proved_of_random_terms():
    values = np.array([-2, -1, -0.5, -0.0, 0, 0.5, 1, 3, np.nan])[:, None]
    proved = {"symmetric": 0, "spreads": 0}
    for seed in range(3000):
        text = random_term(seed)
        traced = function_of(text)(Symbolic("float64"), Symbol(graph.X), Symbol(graph.Y))
        root, terms = number_node(traced), plain_terms(text, values, values)[..., 0]
        if proofs.is_symmetric(root):
            proved["symmetric"] += 1
            np.testing.assert_array_equal(terms, terms.T, text)
        for leaf, with_nan in ((graph.X, terms[-1]), (graph.Y, terms[:, -1])):
            if proofs.spreads_nan(root, leaf):
                proved["spreads"] += 1
                assert np.isnan(with_nan).all(), text
    assert min(proved.values()) > 300
