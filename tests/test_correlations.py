"""Kendall's tau, distance correlation and Chatterjee's xi, by loops and by array code."""

import numpy as np
import pandas as pd
import pytest
from backends import jax_32_bit, require
from references import close
from scipy import stats

import gpuprox as gp
from gpuprox.association import _listed
from gpuprox.association._orderings import TIE_SEED


def plain_distance_correlation(x, y):
    def centred(values):
        apart = abs(values[:, None] - values)
        return apart - apart.mean(0) - apart.mean(1)[:, None] + apart.mean()

    a, b = centred(x), centred(y)
    return np.sqrt(max(0, np.mean(a * b)) / np.sqrt(np.mean(a * a) * np.mean(b * b)))


PEERS = {
    "kendall": lambda x, y: stats.kendalltau(x, y).statistic,
    "distance": plain_distance_correlation,
    "xi": lambda x, y: stats.chatterjeexi(x, y).statistic,
}
every_method = pytest.mark.parametrize("method", PEERS)


def by_peer(method, x, y=None):
    """SciPy's xi keeps ties in the order of their rows, so the rows are shuffled as ours are."""
    rows = np.argsort(np.random.RandomState(TIE_SEED).permutation(len(x)))

    def one(a, b):
        shared = ~np.isnan(a + b)
        a, b = a[shared], b[shared]
        return PEERS[method](a, b) if a.size and np.ptp(a) and np.ptp(b) else np.nan

    return np.array([[one(a, b) for b in (x if y is None else y)[rows].T] for a in x[rows].T])


def table(rng, n, missing=0.0):
    """Related columns with no ties, with a few, with many and with two values."""
    x = rng.normal(size=(n, 5)) + rng.normal(size=(n, 1))
    x[:, 1] = x[:, 0] ** 2
    x[:, 2], x[:, 3], x[:, 4] = x[:, 2].round(1), x[:, 3].round(), x[:, 4] > 0
    x[:, 1:][rng.random((n, 4)) < missing] = np.nan
    return x


@pytest.fixture
def in_array_code(monkeypatch):
    monkeypatch.setattr(_listed, "_is_worth_a_loop", lambda *_: False)


@every_method
def test_against_the_peer(each, method, rng):
    x = table(rng, 70, missing=0.15)
    close(each.correlation(x, None, method, nan_policy="omit"), by_peer(method, x))


@every_method
@pytest.mark.second_gpu
def test_two_tables_with_a_missing_value(engine, method, rng):
    x = table(rng, 40)
    answer = by_peer(method, x[:, :2], x[:, 1:])
    x[7, 3] = answer[:, 2] = np.nan
    close(engine.correlation(x[:, :2], x[:, 1:], method), answer)


@every_method
def test_array_code_on_a_gpu(gpu, in_array_code, method, rng):
    x = table(rng, 14, missing=0.1)[:, 1:4]
    close(gpu.correlation(x, None, method, nan_policy="omit"), by_peer(method, x))


@every_method
@pytest.mark.filterwarnings("ignore:correlation is NaN")
@pytest.mark.parametrize("by_loop", [True, False])
def test_random_tables(method, by_loop, rng, monkeypatch):
    """The lengths lie on both sides of a word of marks, and of a level of the trees."""
    monkeypatch.setattr(_listed, "_is_worth_a_loop", lambda *_: by_loop)
    for n in (2, 3, 5, 8, 63, 64, 65, 128, 129, 300):
        x = table(rng, n, missing=rng.choice([0, 0.1, 0.7]))
        power = 2 if method == "distance" else 1  # a root magnifies rounding near 0
        close(gp.correlation(x, None, method, nan_policy="omit") ** power, by_peer(method, x) ** power)


def test_against_dcor(rng):
    dcor = pytest.importorskip("dcor")
    x = table(rng, 500)
    answer = [[dcor.distance_correlation(a, b, method="naive") for b in x.T] for a in x.T]
    close(gp.correlation(x, method="distance"), answer)


@pytest.mark.parametrize("method", ["kendall", "xi"])
def test_long_columns(method, rng):
    x = table(rng, 100_000)[:, [0, 2]]
    answer = by_peer(method, x)
    close(gp.correlation(x, method=method), answer)
    close(gp.correlation(*x.T, method), answer[0, 1])


def test_kendall_counts_beyond_the_fields_of_its_tree():
    """Moving the first m of n rows to the end makes m·(n − m) pairs discordant."""
    n, m = 5_000_000, 1_234_567
    x = np.arange(n, dtype="int32")
    close(gp.correlation(x, np.roll(x, -m), "kendall"), 1 - 4 * m * (n - m) / (n * (n - 1)))


def test_xi_breaks_ties_alike_with_only_32_bits(rng):
    """The square of the number of rows is beyond the integers."""
    x, y = np.float32(table(rng, 50_000)[:, [2, 0]].T)
    with jax_32_bit():
        got = require("jax").jit(lambda x, y: gp.correlation(x, y, "xi"))(x, y)
    close(got, gp.correlation(x, y, "xi"), "float32")


def test_distance_correlation_of_long_normal_columns(rng):
    x, noise = rng.normal(size=(2, 300_000))
    rho = 0.6
    covariance = rho * np.arcsin(rho) + np.sqrt(1 - rho**2) - rho * np.arcsin(rho / 2) - np.sqrt(4 - rho**2) + 1
    answer = np.sqrt(covariance / (1 + np.pi / 3 - np.sqrt(3)))
    assert gp.correlation(x, rho * x + 0.8 * noise, "distance") == pytest.approx(answer, abs=0.005)


@every_method
def test_origin_and_units_do_not_matter(engine, method, rng):
    x = rng.integers(0, 50, (30, 3))
    answer = by_peer(method, x * 1.0)
    for moved in (2**62 + x, 2.0**52 + x, (x - 25) * [1e-200, 1e200, 7e306]):
        close(engine.correlation(moved, None, method), answer)
    got = engine.correlation(np.float32(x), None, method)
    close(got, answer, "float32")
    assert got.dtype == "float32"


@every_method
def test_progress_counts_each_pair_once(method, spy, rng):
    from gpuprox._inputs.limits import Limits

    reports = spy(Limits, "report")
    gp.correlation(rng.random((20, 15)), method=method, memory=12_000, progress=True)
    done = [report.arguments[1] for report in reports if report.arguments[0].on_progress]
    assert sum(done) == 15**2 and len(done) > 3


@every_method
def test_a_constant_column_is_named(engine, method):
    with pytest.warns(RuntimeWarning, match="constant: column 1 of X") as seen:
        got = engine.correlation([[1, 0.1], [3, 0.1], [2, 0.1]], None, method)
    assert len(seen) == 1 and np.isnan(got).tolist() == [[False, True], [True, True]]


@every_method
def test_infinity(engine, method):
    """It has a rank, but no distance. In a row that is left out it has no effect."""
    x, y = np.array([1, 4, 2, 3, np.inf]), np.array([2.0, 5, 1, 3, 4])
    answer = np.nan if method == "distance" else PEERS[method](np.minimum(x, 9), y)
    close(engine.correlation(x, y, method), answer)
    y[4] = np.nan
    close(engine.correlation(x, y, method, nan_policy="omit"), PEERS[method](x[:4], y[:4]))


@every_method
def test_batches(engine, method, rng):
    x, y = rng.normal(size=(2, 1, 12, 3)), rng.normal(size=(2, 12, 2))
    close(engine.correlation(x, y, method), [[by_peer(method, a[0], b) for b in y] for a in x])
    close(engine.correlation(y, None, method, memory=2000), [by_peer(method, b) for b in y])
    assert gp.correlation(y[:0], None, method).shape == (0, 2, 2)


def test_a_table_keeps_its_names(rng):
    frame = pd.DataFrame(table(rng, 30, missing=0.1), columns=list("abcde"))
    pd.testing.assert_frame_equal(gp.correlation(frame, method="kendall", nan_policy="omit"), frame.corr("kendall"))


def test_xi_ignores_that_a_table_is_sorted_by_y(rng):
    x, y = rng.integers(0, 2, 5000), np.sort(rng.random(5000))
    assert stats.chatterjeexi(x, y).statistic > 0.9
    assert abs(gp.correlation(x, y, "xi")) < 0.03
    assert gp.correlation(x, y, "xi") == gp.correlation(x, y, "xi")


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_xi_ignores_that_a_sorted_table_was_shuffled_with_a_usual_seed(seed, rng):
    ordered = pd.DataFrame({"x": rng.integers(0, 2, 5000), "y": np.sort(rng.random(5000))})
    shuffled = ordered.sample(frac=1, random_state=seed)
    assert abs(gp.correlation(shuffled.x, shuffled.y, "xi")) < 0.03


@every_method
def test_threads_change_no_bit(method, rng):
    x = rng.normal(size=(2000, 12)).round(2)
    assert (gp.correlation(x, method=method, threads=1) == gp.correlation(x, method=method)).all()


def test_the_gradient_of_distance_correlation(rng):
    torch = require("torch")
    x = torch.tensor(rng.normal(size=(9, 2)), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: gp.correlation(x, method="distance"), x, fast_mode=True)
