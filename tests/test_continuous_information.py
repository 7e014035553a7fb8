"""Mutual information from nearest neighbours, by the loop and by array code."""

import numpy as np
import pandas as pd
import pytest
from references import close
from scipy.special import digamma
from scipy.stats import entropy
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.metrics import mutual_info_score

import gpuprox as gp
from gpuprox.association import _listed


def nats(*arrays, **options):
    return gp.mutual_information(*arrays, base=np.e, **options)


def plain_ross(x, labels, k):
    """In a small class scikit-learn measures by dot products, whose rounding moves points across the edge."""
    sizes = (labels[:, None] == labels).sum(1)
    x, labels, sizes = x[sizes > 1], labels[sizes > 1], sizes[sizes > 1]
    terms = []
    for value, label, size in zip(x, labels, sizes):
        neighbors = min(k, size - 1)
        radius = np.sort(abs(x[labels == label] - value))[neighbors]
        terms.append(digamma(len(x)) + digamma(neighbors) - digamma(size) - digamma(np.sum(abs(x - value) < radius)))
    return max(0, np.mean(terms))


def by_scikit_learn(x, k=3):
    def one(a, b):
        shared = ~np.isnan(a + b)
        a_is_labels, b_is_labels = (np.nanmax(column % 1) == 0 for column in (a, b))
        a, b = a[shared], b[shared]
        if a_is_labels and b_is_labels:
            return mutual_info_score(a, b)
        if a_is_labels:
            a, b = b, a
        if not (a_is_labels or b_is_labels):
            return mutual_info_regression(a[:, None], b, n_neighbors=k, random_state=0)[0]
        if np.unique(b, return_counts=True)[1].min() <= 2 * k + 1:
            return plain_ross(a, b, k)
        return mutual_info_classif(a[:, None], b, n_neighbors=k, random_state=0)[0]

    return np.array([[one(a, b) for b in x.T] for a in x.T])


def mixed_table(rng, n, missing=0.0):
    """Three continuous columns, and two of labels. The last has labels of one row and of two."""
    x = rng.normal(size=(n, 1)) + 0.5 * rng.normal(size=(n, 5))
    x[:, 0] = x[:, 0] > 0
    x[:, 2] = 1e3 * np.exp(2 * x[:, 2])
    x[:, 4] = x[:, 4].round().clip(-1, 1)
    x[:3, 4] = 7, 8, 8
    x[3:][rng.random((n - 3, 5)) < missing] = np.nan
    return x


def tied_table(rng, n):
    x = rng.normal(size=(n, 1)) + rng.normal(size=(n, 6))
    ties = [x[:, 0].round(1), x[:, 1].round() + 0.5, x[:, 2].clip(min=0), x[:, 3] > 0, x[:, 4], np.full(n, 0.1)]
    return np.column_stack(ties)


def test_against_scikit_learn(each, rng):
    x = mixed_table(rng, 60, missing=0.1)
    got = each.mutual_information(x, base=np.e, nan_policy="omit")
    close(got, by_scikit_learn(x))
    assert (got == got.T).all()


@pytest.mark.parametrize(("n", "k"), [(30, 1), (200, 2), (200, 25), (400, 64), (400, 71), (3000, 3)])
def test_any_number_of_neighbours(n, k, rng):
    x = mixed_table(rng, n)[:, 1:4]
    close(nats(x, neighbors=k), by_scikit_learn(x, k))


@pytest.mark.second_gpu
def test_two_tables_with_a_missing_value(engine, rng):
    x = mixed_table(rng, 40)
    answer = by_scikit_learn(x)[:2, 2:]
    x[5, 3] = answer[:, 1] = np.nan
    close(engine.mutual_information(x[:, :2], x[:, 2:], base=np.e), answer)


@pytest.mark.parametrize("rho", [0, 0.5, 0.9])
@pytest.mark.parametrize("step", [1e-9, 0.01, 0.1])
def test_correlated_gaussians_whatever_their_rounding(rho, step, rng):
    x, y = (rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], 50_000).T / step).round() * step
    assert nats(x, y) == pytest.approx(-np.log(1 - rho**2) / 2, abs=0.02)


@pytest.mark.parametrize(("n", "k", "limit"), [(200, 3, 0.05), (5000, 1, 0.02), (5000, 3, 0.012)])
def test_independent_columns_with_ties_score_about_zero(n, k, limit, rng):
    scores = np.mean([nats(tied_table(rng, n), tied_table(rng, n), neighbors=k) for _ in range(10)], axis=0)
    assert scores.max() < limit
    close(scores[5], np.zeros(6))


def test_ties_do_not_hide_dependence(rng):
    levels = rng.integers(0, 6, 5000)
    assert nats(levels / 7, np.cos(levels)) == pytest.approx(entropy(np.bincount(levels)), abs=0.002)


def test_values_far_below_the_others_stay_distinct(engine, rng):
    """As p-values do. Scaling the smallest by a power of two scales all their neighbours alike."""
    x = rng.random((50, 2))
    close(*(engine.mutual_information(np.vstack([x[:20] * 2.0**power, x[20:]]))[0, 1] for power in (-30, -99)))


def test_ties_need_no_order_of_rows_or_columns_and_no_units(rng):
    x = tied_table(rng, 400)
    answer = nats(x, neighbors=3)
    close(nats(rng.permutation(x)[:, ::-1], neighbors=3), answer[::-1, ::-1])
    close(nats(x * [1e-200, 3, 1e200, 1, -1, 1], neighbors=3), answer)
    assert (nats(x, neighbors=3, threads=1) == answer).all()


def test_ties_give_the_same_on_every_backend(engine, rng):
    x = tied_table(rng, 50)
    close(engine.mutual_information(x), gp.mutual_information(x))


@pytest.mark.filterwarnings("ignore:mutual information is NaN")
def test_array_code_equals_the_loop_on_random_tables(rng, monkeypatch):
    cases = []
    for n in (5, 12, 13, 25, 49, 200):
        x = np.hstack([tied_table(rng, n), mixed_table(rng, n)])
        x[rng.random(x.shape) < rng.choice([0, 0.1, 0.6])] = np.nan
        cases += [(x, {"neighbors": k, "nan_policy": "omit"}) for k in (None, 1, 4)]
    by_loop = [nats(x, **options) for x, options in cases]
    monkeypatch.setattr(_listed, "_is_worth_a_loop", lambda *_: False)
    for (x, options), answer in zip(cases, by_loop):
        close(nats(x, **options), answer)


def test_array_code_on_a_gpu(gpu, rng, monkeypatch):
    x = tied_table(rng, 14)[:, 2:4]
    answer = gp.mutual_information(x)
    monkeypatch.setattr(_listed, "_is_worth_a_loop", lambda *_: False)
    close(gpu.mutual_information(x), answer)


def test_neighbors_makes_whole_numbers_continuous(engine, rng):
    x = rng.integers(0, 10**9, (60, 2))
    x[:, 1] += 2 * x[:, 0]
    close(engine.mutual_information(2**62 + x, base=np.e, neighbors=3), by_scikit_learn(x + 0.5))


def test_text_stays_labels_in_a_table(rng):
    x = mixed_table(rng, 80)
    frame = pd.DataFrame({"kind": x[:, 4].astype(int).astype(str), "size": x[:, 1], "flag": pd.Categorical(x[:, 0])})
    frame["kind"] = "kind " + frame["kind"]
    for neighbors in (None, 3):
        got = nats(frame, neighbors=neighbors)
        close(got.to_numpy(), by_scikit_learn(x[:, [4, 1, 0]]))
        assert list(got) == list(frame)


def test_counts_beside_continuous_columns_get_the_warning(rng):
    x = np.column_stack([rng.random(200), rng.permutation(200)])
    with pytest.warns(RuntimeWarning, match="distinct in column 1 of X.*neighbors"):
        assert nats(x)[0, 1] == 0


def test_infinity_and_too_few_shared_rows_give_nan(engine, rng):
    x = rng.random((12, 3))
    x[3, 1] = np.inf
    x[:7, 0] = x[9:, 2] = np.nan
    with pytest.warns(RuntimeWarning, match=r"pair \(0, 2\).*fewer than 4 rows"):
        got = engine.mutual_information(x, nan_policy="omit")
    assert np.isnan(got).astype(int).tolist() == [[0, 0, 1], [0, 1, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbors": 0}, "neighbors must"),
        ({"neighbors": 9}, "too few rows.*9 neighbors"),
        ({"neighbors": 2, "bins": 3}, "bins or neighbors"),
        ({"neighbors": 2, "normalize": "min"}, "give bins"),
        ({"normalize": "min"}, "give bins"),
    ],
)
def test_bad_input(options, message, rng):
    with pytest.raises(ValueError, match=message):
        gp.mutual_information(rng.random((9, 2)), **options)
