"""`top_pairs` with p-values from a formula, and with `q` in place of `k`."""

from itertools import combinations, permutations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from references import close
from scipy import special, stats
from test_columns import peak_beyond_result

import gpuprox as gp
from gpuprox._numerics.tails import correlation_tail
from gpuprox.association._orderings import TIE_SEED
from gpuprox.association._pair_search import PairSearch

PEERS = {"pearson": stats.pearsonr, "spearman": stats.spearmanr, "kendall": stats.kendalltau, "xi": stats.chatterjeexi}
every_measure = pytest.mark.parametrize("measure", PEERS)


def related(rng, n, width, strength=0.5, missing=0.0):
    x = rng.normal(size=(n, width)) + strength * rng.normal(size=(n, 1)) * rng.normal(size=width)
    x[:, 1::3] = x[:, 1::3].round()
    x[rng.random(x.shape) < missing] = np.nan
    return x


def by_scipy(measure, x):
    """Every pair, by its columns. The rows are shuffled as xi shuffles its ties."""
    x = x[np.argsort(np.random.RandomState(TIE_SEED).permutation(len(x)))]
    rows = []
    for i, j in (permutations if measure == "xi" else combinations)(range(x.shape[1]), 2):
        shared = ~np.isnan(x[:, i] + x[:, j])
        rows.append((i, j, *PEERS[measure](x[shared, i], x[shared, j])))
    frame = pd.DataFrame(rows, columns=["first", "second", "score", "p"])
    return frame.assign(q=stats.false_discovery_control(frame.p))


def by_columns(found):
    return pd.DataFrame(found.pairs()).sort_values(["first", "second"], ignore_index=True)


def assert_same(found, answer):
    np.testing.assert_allclose(by_columns(found), answer, rtol=1e-9, atol=0)


@every_measure
@pytest.mark.parametrize("missing", [0, 0.3])
def test_against_scipy(engine, measure, missing, rng):
    """With gaps, some pairs have few enough rows for Kendall's exact test."""
    x = related(rng, 67, 5, strength=1, missing=missing)
    found = engine.top_pairs(x, None, measure, k=99, nan_policy="omit")
    assert_same(found, by_scipy(measure, x))
    assert (np.diff(found.score if measure == "xi" else abs(found.score)) <= 0).all()


@pytest.mark.parametrize("n", [3, 10, 33, 34, 60, 400])
def test_kendall_is_exact_where_scipy_is(n, rng):
    x = np.column_stack([np.arange(n), -np.arange(n), [1, 0, *range(2, n)], rng.permutation(n)]) * 1.0
    close(by_columns(gp.top_pairs(x, None, "kendall", q=1)).score, by_scipy("kendall", x).score)
    np.testing.assert_allclose(by_columns(gp.top_pairs(x, None, "kendall", q=1)).p, by_scipy("kendall", x).p, rtol=1e-9)


@pytest.mark.parametrize("n", [3, 4, 11, 200, 203, 10_000, 10**7])
def test_the_t_tail_keeps_its_digits(n):
    r = np.tanh(np.linspace(0, 30, 3001) / np.sqrt(n))
    r = r[r < 0.999]
    np.testing.assert_allclose(correlation_tail(r, n), special.betaincc(0.5, n / 2 - 1, r**2), rtol=1e-11 + 1e-15 * n)
    assert correlation_tail(np.array([1.0, -1, 1]), np.array([n, n, 2])).tolist() == [0, 0, 1]


@every_measure
def test_q_gives_every_significant_pair(eager, measure, rng):
    x = related(rng, 40, 6, strength=2)
    answer = by_scipy(measure, x).query("q <= 0.05")
    found = eager.top_pairs(x, None, measure, q=0.05)
    assert 2 < len(answer) < len(by_scipy(measure, x))
    assert_same(found, answer)
    close(eager.top_pairs(x, None, measure, q=0.05, k=2).score, found.score[:2])


@every_measure
@pytest.mark.parametrize("missing", [0, 0.3])
def test_little_memory_loses_no_significant_pair(measure, missing, rng):
    """It has room for 40 pairs."""
    x = related(rng, 80, 40, strength=1, missing=missing)
    options = {"measure": measure, "nan_policy": "omit"}
    every = gp.top_pairs(x, q=1, **options)
    for level, k in ((1e-9, None), (0.05, None), (0.5, None), (0.05, 30), (1e-3, 500)):
        found = gp.top_pairs(x, q=level, k=k, memory=40 * 2**10, **options)
        wanted = np.flatnonzero(every.q <= level)[:k]
        close(found.score, every.score[wanted])
        np.testing.assert_allclose(found.q, every.q[wanted], rtol=0.05 if k else 1e-9)
    bounded = gp.top_pairs(x, k=100, memory=40 * 2**10, **options)
    assert (bounded.q >= every.q[:100] * (1 - 1e-9)).all() and (bounded.q <= every.q[:100] * 1.05).all()


def test_one_walk_serves_when_few_pairs_are_significant(engine, spy, rng):
    x = rng.normal(size=(50, 20))
    x[:, 9] += 3 * x[:, 4]
    walks = spy(PairSearch, "scores")
    found = engine.top_pairs(x, None, "pearson", q=0.01, memory=40 * 2**10)
    assert (found.first.tolist(), found.second.tolist(), len(walks)) == ([4], [9], 1)


@pytest.mark.parametrize("measure", ["pearson", "kendall"])
def test_memory_holds_when_few_pairs_are_significant(measure, rng):
    """The pairs with a p-value below q would take more than this alone."""
    x = rng.normal(size=(12, 1200))
    gp.top_pairs(x[:, :9], None, measure, k=1)
    assert peak_beyond_result(lambda: gp.top_pairs(x, None, measure, q=0.2, memory=2**21, threads=1).p) < 2**22


def test_q_is_inclusive_in_float32(rng):
    x = np.float32(related(rng, 50, 9))
    every = gp.top_pairs(x, None, "spearman", q=1)
    assert every.q.dtype == "float32"
    for level in every.q[:9]:
        assert gp.top_pairs(x, None, "spearman", q=float(level)).q.size == np.sum(every.q <= level)


def test_xi_finds_a_function_in_either_order(rng):
    x = rng.normal(size=(200, 4))
    x[:, 0] = np.cos(4 * x[:, 3])
    x[:, 2] = np.argsort(np.argsort(x[:, 1])) % 2  # it alternates, which gives a xi near −1
    for options in ({}, {"permutations": 99}):
        found = gp.top_pairs(x, None, "xi", k=99, **options)
        assert (found.first[0], found.second[0], found.first[-1], found.second[-1]) == (3, 0, 1, 2)
        assert found.p[0] <= 0.01 and found.p[-1] > 0.99 and found.p.size == 12


@pytest.mark.parametrize("measure", ["kendall", "distance", "mutual_information"])
def test_q_with_permutations(measure, rng):
    x = rng.normal(size=(60, 16)) + np.outer(rng.normal(size=60), np.arange(16) < 10) * 2
    every = gp.top_pairs(x, None, measure, k=999, permutations=30)
    wanted = every.q <= 0.1
    assert 30 < wanted.sum() < 70
    close(gp.top_pairs(x, None, measure, q=0.1, permutations=30).score, every.score[wanted])
    close(gp.top_pairs(x, None, measure, q=0.1, k=4, permutations=30).p, every.p[wanted][:4])


def test_permutations_keep_more_pairs_when_more_are_significant(rng):
    x = rng.normal(size=(30, 14)) + 3 * rng.normal(size=(30, 1))
    assert gp.top_pairs(x, None, "spearman", q=0.05, permutations=2, memory=20 * 2**10).score.size == 91


def test_pairs_make_a_table(rng):
    frame = pd.DataFrame(related(rng, 30, 3, strength=9), columns=list("abc"))
    found = gp.top_pairs(frame, measure="kendall", k=2)
    assert pl.DataFrame(found.pairs()).row(0) == tuple(field[0] for field in found)
    assert list(pd.DataFrame(gp.top_pairs(frame, measure="distance", k=2).pairs())) == ["first", "second", "score"]
    assert pd.DataFrame(gp.top_pairs(frame, measure="xi", q=1e-300).pairs()).shape == (0, 5)
    assert gp.top_pairs(frame[["a"]], measure="pearson", q=1).p.size == 0


@pytest.mark.parametrize(("names", "q", "dtype"), [("abc", 1e-300, pl.String), ([7, 8, 9], 1, pl.Int64)])
def test_names_are_not_objects_in_polars(names, q, dtype, rng):
    found = gp.top_pairs(pd.DataFrame(rng.random((9, 3)), columns=list(names)), measure="pearson", q=q)
    assert pl.DataFrame(found.pairs()).schema["first"] == dtype


def test_bad_input(rng):
    x = rng.random((9, 3))
    with pytest.raises(TypeError, match=r"give k.*or q"):
        gp.top_pairs(x)
    with pytest.raises(ValueError, match=r"'mic' has no formula.*permutations"):
        gp.top_pairs(x, q=0.05)
    for level in (0, 5, np.nan):
        with pytest.raises(ValueError, match="q must be"):
            gp.top_pairs(x, measure="xi", q=level)
