"""The p-values and q-values of `top_pairs`, in tables whose columns are not alike."""

import numpy as np
import pytest
from references import close
from scipy.stats import false_discovery_control

import gpuprox as gp

WIDTH = 16  # columns of each kind


def mixed_table(rng, n=120):
    shape = (n, WIDTH)
    kinds = [
        rng.normal(size=shape),
        rng.standard_cauchy(shape),
        rng.integers(0, 3, shape),
        rng.integers(0, 15, shape),
        np.where(rng.random(shape) < 0.6, np.nan, rng.normal(size=shape)),
    ]
    return np.hstack(kinds)


@pytest.mark.parametrize(
    ("measure", "options"),
    [
        ("pearson", {}),
        ("spearman", {}),
        ("distance", {}),
        ("xi", {}),
        ("mutual_information", {"bins": 8}),
        ("mic", {"alpha": 8}),
    ],
)
def test_p_is_uniform_for_each_kind_of_pair(measure, options, rng):
    found = gp.top_pairs(mixed_table(rng), None, measure, k=10**4, permutations=19, nan_policy="omit", **options)
    kinds = found.first // WIDTH * 5 + found.second // WIDTH
    for kind in np.unique(kinds):
        p = found.p[kinds == kind]
        for level in (0.1, 0.5):
            assert abs(np.mean(p <= level) - level) < 4 * np.sqrt(level * (1 - level) / p.size)
    close(found.q, false_discovery_control(found.p))
    assert (np.diff(found.score if measure == "xi" else abs(found.score)) <= 0).all()


def test_equal_binary_columns_beside_many_levels(engine, rng):
    flag = rng.integers(0, 2, 200)
    x = np.column_stack([flag, flag, rng.integers(0, 20, (200, 3))])
    found = engine.top_pairs(x, None, "mutual_information", k=10, permutations=9)
    close(found.p[(found.first == 0) & (found.second == 1)], [1 / 10])


def test_pairs_that_are_alike_are_pooled(rng):
    x = rng.random((50, 10))
    x[:, 1] = x[:, 0]
    with_ties = np.column_stack([x, rng.integers(0, 3, (50, 2))])
    for measure in ("pearson", "spearman", "mic"):
        close(gp.top_pairs(with_ties, None, measure, k=1, permutations=4).p, [1 / (1 + 4 * 45)])


def test_columns_whose_shared_rows_are_unlike_their_others(rng):
    """Each column has many levels on the shared rows, and one on the rest."""
    x, y = rng.integers(0, 12, (2, 200, 10)).astype(float)
    x[40:120], y[40:120] = 0, np.nan
    x[120:], y[120:] = np.nan, 0
    found = gp.top_pairs(x, y, "mutual_information", k=100, permutations=19, nan_policy="omit")
    assert 0.4 < found.p.mean() < 0.7


def test_memory_changes_no_p_and_lowers_no_q(engine, rng):
    x = rng.normal(size=(40, 14)) + rng.normal(size=(40, 1))
    x[:, ::3] = x[:, ::3] > 0
    exact, bounded = (engine.top_pairs(x, None, "spearman", k=9, permutations=3, memory=m) for m in (None, 20_000))
    close(bounded.p, exact.p)
    assert (bounded.q >= exact.q - 1e-12).all()


def test_ties_in_size_go_by_place_and_keep_their_signs(engine):
    x = np.outer([1.0, 2, 3, 4], [1, -1, 1])
    found = engine.top_pairs(x, None, "spearman", k=5)
    close(np.stack(found[:3]), [[0, 0, 1], [1, 2, 2], [-1, 1, -1]])
    assert engine.top_pairs(x[:, :1], None, "pearson", k=1, permutations=2).p.size == 0
