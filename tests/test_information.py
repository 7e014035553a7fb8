"""Entropy and mutual information."""

import numpy as np
import pandas as pd
import pytest
from references import close
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score, normalized_mutual_info_score

import gpuprox as gp


def by_loop(x, y, score=mutual_info_score):
    def one(a, b):
        kept = ~np.isnan(a + b)
        return score(a[kept].astype(int), b[kept].astype(int))

    return np.array([[one(a, b) for b in y.T] for a in x.T])


@pytest.mark.filterwarnings("ignore:most values are distinct")
@pytest.mark.parametrize("levels", [2, 9, 60, 10**9])
def test_against_scikit_learn(each, levels, rng):
    x = rng.integers(0, levels, (150, 9)) - 3
    x[:, 1] = x[:, 0] // 2
    got = each.mutual_information(x, base=np.e)
    close(got, by_loop(x, x))
    assert (got == got.T).all()
    close(each.mutual_information(x[:, :8], x[:, 1:], base=np.e), got[:8, 1:])
    close(each.entropy(x, base=np.e), got.diagonal())


@pytest.mark.parametrize("levels", [4, 50])
def test_missing_values(eager, levels, rng):
    x = rng.integers(0, levels, (120, 9)).astype(float)
    x[:, 1:][rng.random((120, 8)) < 0.2] = np.nan
    close(eager.mutual_information(x, base=np.e, nan_policy="omit"), by_loop(x, x))
    close(eager.entropy(x, base=np.e, nan_policy="omit"), by_loop(x, x).diagonal())
    assert np.isnan(eager.mutual_information(x)).sum() == 80


@pytest.mark.second_gpu
def test_small_workspace(fused, rng):
    x = rng.integers(0, 5, (70, 12))
    close(fused.mutual_information(x, base=np.e, memory=9000), by_loop(x, x))


def test_normalization(each, rng):
    x = np.column_stack([rng.integers(0, 3, 99), 5 * rng.integers(0, 6, 99)])
    for name, theirs in (("min", "min"), ("mean", "arithmetic")):
        answer = normalized_mutual_info_score(*x.T, average_method=theirs)
        close(each.mutual_information(x, normalize=name), [[1, answer], [answer, 1]])
    close(each.mutual_information(*x.T, normalize="levels"), mutual_info_score(*x.T) / np.log(3))


def test_textbook_examples(each):
    close([each.entropy([0, 1]), each.entropy([1, 1]), each.entropy([1, 2, 3, 4])], [1, 0, 2])
    x = np.arange(-3, 4)
    h, shared = np.log2(7), entropy([1, 2, 2, 2], base=2)
    close([each.joint_entropy(x, x**2), each.mutual_information(x, x**2)], [h, shared])
    close([each.conditional_entropy(x, x**2), each.conditional_entropy(x**2, x)], [h - shared, 0])

    def of_counts(function, counts):
        return each.call(lambda counts: function(counts=counts), counts)

    table = [[5, 30, 10], [30, 20, 5]]
    close(of_counts(gp.entropy, [75, 15, 5, 0, 5]), entropy([75, 15, 5, 0, 5], base=2))
    got = [of_counts(function, table) for function in (gp.joint_entropy, gp.mutual_information, gp.conditional_entropy)]
    np.testing.assert_allclose(got, [2.2710, 0.1625, 2.2710 - 1.4406], atol=1e-4)


def test_labels_of_any_kind():
    pattern = np.array([0, 1, 1, 0, 1, 1])
    for labels in (
        pattern * 1.0,
        pattern == 1,
        np.array(["a", "b"])[pattern],
        pd.Series(pattern).astype("category"),
        2**62 + pattern,
    ):
        close(gp.mutual_information(labels, pattern), entropy([1, 2], base=2))
    close(gp.entropy(["a", None, "b"], nan_policy="omit"), 1)
    frame = pd.DataFrame({"text": list("aabbcc"), "size": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]})
    close(gp.entropy(frame, bins=2), [np.log2(3), 1])


def test_fractional_values_need_bins(eager, rng):
    x = rng.random(100)
    with pytest.raises(ValueError, match="give bins"):
        eager.entropy(x)
    close(eager.mutual_information(x, np.exp(x), bins=4), 2)


@pytest.mark.filterwarnings("ignore:most values are distinct")
def test_many_levels_take_little_memory(rng):
    x = rng.permuted(np.tile(np.arange(200_000), (9, 1)), axis=1).T
    close(gp.mutual_information(x), np.full((9, 9), np.log2(200_000)))


def test_a_constant_cannot_be_normalized():
    with pytest.warns(RuntimeWarning, match="column 0 of Y"):
        assert np.isnan(gp.mutual_information([1, 2], [3, 3], normalize="min"))
    close(gp.mutual_information([[1, 1], [1, np.nan]], [1, 2], normalize="mean"), [0, np.nan])


def test_bad_input():
    for options in (
        {"counts": [1, -1]},
        {"counts": [0, 0]},
        {"X": [1], "base": 1},
        {"X": [1], "bins": 1},
        {"X": []},
        {},
    ):
        with pytest.raises((TypeError, ValueError)):
            gp.entropy(**options)


def test_objects_keep_their_own_kinds():
    close(gp.entropy([0.1, 0.2, 0.3, 0.4, None], bins=2, nan_policy="omit"), 1)
    close(gp.entropy([*np.arange(4), None], nan_policy="omit"), 2)
    close(gp.entropy(np.array([[k / 9, str(k)] for k in range(4)], object), bins=2), [1, 2])
    close(gp.entropy(np.arange(4).astype("datetime64[D]"), bins=2), 1)
    with pytest.raises(ValueError, match="give bins"):
        gp.entropy(np.array([0.1, 0.2], object))


def test_integers_that_no_float_holds():
    close(gp.entropy(pd.Series([0, 2**60, 2**60 + 1, 2**60 + 2])), 2)
    close(gp.entropy(2**60 + np.arange(40), bins=4), 2)


def test_levels_are_counted_on_the_shared_rows(engine):
    close(
        engine.mutual_information(
            [0, 0, 1, 1, 2, np.nan], [0, 0, 1, 1, np.nan, 2], normalize="levels", nan_policy="omit"
        ),
        1,
    )


@pytest.mark.parametrize(("n", "levels"), [(300, 5000), (100, 120)])
def test_counts_taken_for_labels_get_one_warning(engine, n, levels, rng):
    x = np.column_stack([rng.integers(0, 4, n), rng.integers(0, levels, n), rng.integers(0, 4, n)])
    for call in (
        lambda: engine.entropy(x),
        lambda: engine.mutual_information(x * 1.0, memory=4000),
        lambda: engine.top_pairs(x, None, "mutual_information", k=1, permutations=2),
    ):
        with pytest.warns(RuntimeWarning, match="distinct in column 1 of X.*bins") as seen:
            call()
        assert len(seen) == 1 and "tests" in seen[0].filename
    engine.mutual_information(x, bins=4), engine.mutual_information(x[:30])


def test_declared_labels_may_be_distinct():
    frame = pd.DataFrame({"code": pd.Categorical(range(200)), "text": list(map(str, range(200)))})
    close(gp.mutual_information(frame), np.full((2, 2), np.log2(200)))
