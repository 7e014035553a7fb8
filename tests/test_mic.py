"""MIC and the screening of pairs."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from references import close, outside_file, stored_cases
from scipy.stats import false_discovery_control, kstest
from sklearn.metrics import mutual_info_score

import gpuprox as gp


def near(got, answer):
    np.testing.assert_allclose(got, answer, rtol=0, atol=1e-9)


@pytest.mark.parametrize("case", stored_cases("mic.json"))
@pytest.mark.second_gpu
def test_minepy(engine, case):
    x, y = (engine.asarray(np.array(case[name], float)) for name in "xy")
    for estimator in ("approx", "e"):
        got, answer = gp.mine(x, y, alpha=case["alpha"], c=case["c"], estimator=estimator), case[f"mic_{estimator}"]
        for name in ("mic", "mas", "mev", "mcn", "tic"):
            near(engine.home(getattr(got, name)), answer[name])
        matrix = engine.home(got.matrix)
        near(matrix[~np.isnan(matrix)], np.concatenate(answer["matrix"]))


def test_spellman_genes():
    series = pd.read_csv(outside_file("spellman.csv"), header=None, index_col=0)
    scores = pd.read_csv(outside_file("spellman_mic.csv"))
    time, genes = series.iloc[0].to_numpy(), series.iloc[1:].to_numpy().T
    got = gp.mine(time, genes)
    near([got.mic, got.mas], [scores.mic, scores.mas])
    near(gp.mic(time, genes, estimator="e"), scores.mic_e)
    near(gp.mic(time, genes, alpha=0.67), scores.mic_alpha067)
    np.testing.assert_allclose(got.mic, scores.minejar_mic, atol=1.1e-5)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.second_gpu
def test_brute_force_on_tiny_samples(engine, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 7, 12), rng.permutation(12)
    got = engine.home(gp.mine(engine.asarray(y), engine.asarray(x), alpha=9, c=99, estimator="e").matrix)
    for rows, columns in ((2, 2), (3, 2), (4, 2), (3, 3)):
        cuts = combinations(np.arange(6) + 0.5, columns - 1)
        near(
            got[columns - 2, rows - 2],
            max(mutual_info_score(y * rows // 12, np.digitize(x, own)) for own in cuts) / np.log(columns),
        )


@pytest.mark.parametrize("estimator", ["approx", "e"])
@pytest.mark.second_gpu
def test_all_pairs_equal_single_pairs(each, estimator, rng):
    x = rng.normal(size=(23, 5)).round(1)
    answer = [[gp.mic(a, b, estimator=estimator) for b in x.T] for a in x.T]
    close(each.mic(x, estimator=estimator, memory=None if each.name == "jit" else 60_000), answer)
    close(each.mic(x[:, 1], x, estimator=estimator), answer[1])


def test_the_best_grid_gives_the_score(engine, rng):
    for noise in (0.2, 3):
        x = rng.normal(size=200).round(2)
        y = (np.sin(3 * x) + noise * rng.normal(size=200)).round(1)
        got = gp.mine(engine.asarray(x), engine.asarray(y))
        edges = engine.home((got.x_edges, got.y_edges))
        shared = mutual_info_score(np.digitize(x, edges[0]), np.digitize(y, edges[1]))
        near(shared / np.log(1 + min(map(len, edges))), engine.home(got.mic))


def test_missing_values_whatever_the_order(engine, rng):
    x = rng.normal(size=(40, 4))
    x[:5, 0] = x[3:9, 2] = x[2:, 3] = np.nan
    got = engine.mic(x, nan_policy="omit")
    close(got[0, :3], [gp.mic(x[5:, 0], x[5:, 0]), gp.mic(x[5:, 0], x[5:, 1]), gp.mic(x[9:, 0], x[9:, 2])])
    close(engine.mic(rng.permutation(x), nan_policy="omit"), got)
    assert np.isnan(got[3]).all() and np.isnan(engine.mic(x)).sum() == 15


@pytest.mark.filterwarnings("ignore:MIC is NaN")
@pytest.mark.parametrize("estimator", ["approx", "e"])
def test_scattered_missing_values_equal_each_pair_alone(engine, estimator, rng):
    """The pairs have grids of several sizes, and some have too few rows for any."""
    x = rng.normal(size=(45, 5)).round(1)
    x[rng.random(x.shape) < [0, 0.05, 0.1, 0.4, 0.9]] = np.nan

    def alone(a, b):
        shared = ~np.isnan(a + b)
        return gp.mine(a[shared], b[shared], estimator=estimator).tic if shared.sum() >= 4 else np.nan

    def tic(*arrays):
        return gp.mine(*arrays, estimator=estimator, nan_policy="omit").tic

    answer = np.array([[alone(a, b) for b in x.T] for a in x.T])
    close(engine.call(tic, x), answer)
    close(engine.call(tic, x[:, 1:3], x), answer[1:3])


def test_bad_input():
    x = np.arange(9.0)
    for options, message in [
        ({"alpha": 2}, "alpha"),
        ({"alpha": 0}, "alpha"),
        ({"c": 0}, "c must"),
        ({"estimator": "f"}, "estimator"),
    ]:
        with pytest.raises(ValueError, match=message):
            gp.mic(x, x, **options)
    with pytest.raises(ValueError, match="too few rows"):
        gp.mic(x[:3], x[:3])
    with pytest.raises(MemoryError, match="alpha"):
        gp.mic(np.arange(10**6), np.arange(10**6), alpha=1)


@pytest.mark.parametrize("measure", ["mic", "tic", "mutual_information", "pearson", "spearman"])
def test_top_pairs_equal_the_sorted_matrix(engine, measure, rng):
    x = rng.integers(0, 9, (30, 12))
    functions = {"mic": gp.mic, "tic": lambda x: gp.mine(x).tic, "mutual_information": gp.mutual_information}
    matrix = functions[measure](x) if measure in functions else gp.correlation(x, method=measure)
    got = engine.top_pairs(x, None, measure, k=7, memory=25_000 if measure[-2:] != "ic" else None)
    close(abs(got.score), np.sort(abs(matrix[np.triu_indices(12, 1)]))[:-8:-1])
    close(matrix[got.first, got.second], got.score)
    assert (got.first < got.second).all() and (got.p is None) == (measure in functions)
    close(abs(engine.top_pairs(x[:, :3], x[:, 3:], measure, k=99).score), np.sort(abs(matrix[:3, 3:]), axis=None)[::-1])


@pytest.mark.parametrize("measure", ["mic", "pearson"])
def test_p_values_of_noise_are_uniform(measure, rng):
    x = rng.normal(size=(80, 40))
    every = gp.top_pairs(x, None, measure, k=780, permutations=10)
    assert kstest(every.p, "uniform").pvalue > 0.01
    close(every.q, false_discovery_control(every.p))
    close(gp.top_pairs(x, None, measure, k=3, permutations=10).q, every.q[:3])


def test_q_values_count_the_pairs_that_are_not_kept(engine, rng):
    x = rng.normal(size=(50, 30)) + 0.4 * rng.normal(size=(50, 1))
    exact, bounded = (
        engine.top_pairs(x, None, "pearson", k=5, permutations=3, memory=memory) for memory in (None, 50_000)
    )
    close(bounded.p, exact.p)
    assert (bounded.q >= exact.q - 1e-12).all() and (bounded.q <= 1.5 * exact.q).all()
