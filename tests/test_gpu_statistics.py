"""Statistics between columns, and `squareform`, on a GPU: few launches, float32 products, and the same answers."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from backends import require
from references import close
from scipy import stats
from scipy.spatial import distance
from sklearn.metrics import mutual_info_score
from test_cuda import check_compiles, launched  # noqa: F401

import gpuprox as gp

# With the most launches and blocking reads of a second call.
STATISTICS = {
    "pearson": (gp.correlation, 25, 1),
    "covariance": (gp.covariance, 25, 0),
    "spearman": (partial(gp.correlation, method="spearman"), 35, 1),
    "2 bins": (partial(gp.mutual_information, bins=2), 60, 6),
    "10 bins": (partial(gp.mutual_information, bins=10), 60, 6),
    "64 bins": (partial(gp.mutual_information, bins=64), 60, 6),
    "100 bins": (partial(gp.mutual_information, bins=100), 60, 6),
}


def second_call(simulator, function, *arrays):
    function(*arrays)
    before = simulator.counts()
    function(*arrays)
    return simulator.counts() - before


def correlated(rng, n, width):
    return rng.normal(size=(n, width)) + rng.normal(size=(n, 1))


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("shape", [(1000, 12), (40_000, 3), (20, 130)])
def test_launches_and_blocking_reads(gpu, simulator, name, shape, real, rng):
    function, max_launches, max_reads = STATISTICS[name]
    x = gpu.asarray(correlated(rng, *shape).astype(real))
    for arrays in ([x], [x, x[:, 1:]]):
        counts = second_call(simulator, function, *arrays)
        assert counts.launches <= max_launches
        assert counts.synchronizations <= max_reads


@pytest.mark.parametrize("n", [3, 400])
def test_launches_of_squareform(gpu, simulator, n, rng):
    condensed = gpu.asarray(rng.random(n * (n - 1) // 2))
    for D in (condensed, gp.squareform(condensed)):
        counts = second_call(simulator, gp.squareform, D)
        assert counts.launches <= 12
        assert counts.synchronizations <= 1


@pytest.mark.second_gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint8", "bool"])
def test_squareform_keeps_values_and_dtype(gpu, dtype, rng):
    condensed = rng.integers(0, 9, (2, 3, 70 * 69 // 2)).astype(dtype)
    square = gpu.squareform(condensed)
    assert square.dtype == dtype
    np.testing.assert_array_equal(square[1, 2], distance.squareform(condensed[1, 2]))
    np.testing.assert_array_equal(gpu.squareform(square), condensed, strict=True)
    np.testing.assert_array_equal(gpu.squareform(np.asfortranarray(square[0, 1])), condensed[0, 1], strict=True)


@pytest.mark.parametrize(
    ("place", "value", "message"), [((39, 39), 1, "zero diagonal"), ((38, 2), 7, "symmetric"), ((1, 5), np.nan, "symm")]
)
def test_squareform_refuses_to_lose_a_value(gpu, place, value, message, rng):
    square = distance.squareform(rng.random(40 * 39 // 2))
    square[0, 0] = square[3, 4] = square[4, 3] = np.nan
    assert np.isnan(gpu.squareform(square)).sum() == 1
    square[place] = value
    with pytest.raises(ValueError, match=message):
        gpu.squareform(square)


def test_subnormal_values_are_not_taken_for_zero(gpu, rng):
    """CuPy's own comparisons would do so."""
    with pytest.raises(ValueError, match="zero diagonal"):
        gpu.squareform(np.float32([[1e-41, 1], [1, 0]]))
    with pytest.raises(ValueError, match="symmetric"):
        gpu.squareform(np.float32([[0, 1e-41], [2e-41, 0]]))
    with pytest.raises(ValueError, match="fractional values in column 1"):
        gpu.joint_entropy(np.float32([[0, 0], [1, 1e-41], [2, 1]]))
    plain = correlated(rng, 40, 3).round(1)
    plain[3, 0] = np.nan
    x = np.float32(plain * 1e-41)
    close(gpu.mic(x, nan_policy="omit"), gp.mic(plain, nan_policy="omit"), "float32")
    close(gpu.correlation(x, None, "spearman", nan_policy="omit"), pd.DataFrame(plain).corr("spearman"), "float32")


@pytest.mark.parametrize("name", ["pearson", "covariance", "spearman"])
@pytest.mark.parametrize("memory", [{}, {"memory": 20_000}])
def test_float32_is_multiplied_in_float32(gpu, name, memory, rng, spy):
    products = spy(require("gpuprox._backends.cuda.backend"), "column_products")
    x = correlated(rng, 300, 6).astype("float32")
    function = partial(gpu.call, STATISTICS[name][0], **memory)
    function(x)
    function(x[:, :2], x[:, 2:])
    if name != "spearman":  # which ranks each pair anew, with no matrix product
        x[::7, 1] = np.nan
        function(x, nan_policy="omit")
    assert {array.dtype.name for product in products for array in product.arguments[1:]} == {"float32"}


@pytest.fixture
def layout(gpu, monkeypatch):
    """`layout(side, rows)` fixes the tiles of the float32 product, and the rows that one block sums."""
    module = require("gpuprox._backends.cuda.column_products")
    return lambda side, rows: monkeypatch.setattr(module, "_layout", lambda *_: module._Layout(0, side, rows))


@pytest.mark.second_gpu
@pytest.mark.parametrize("side", [1, 2, 4, 8])
def test_each_tile_of_the_float32_product(gpu, layout, side, rng):
    layout(side, 128)
    x = correlated(rng, 150, 16 * side + 3).astype("float32")
    expected = np.corrcoef(x.astype(float).T)
    close(gpu.correlation(x), expected, "float32")
    close(gpu.correlation(x[:, :5], x), expected[:5], "float32")


@pytest.mark.parametrize("side", [1, 2, 4, 8])
def test_the_float32_kernel_has_no_other_precision(gpu, layout, launched, side, rng):  # noqa: F811
    """It is our own, so no setting of cuBLAS can turn it into TF32."""
    layout(side, 64)
    x = gpu.asarray(rng.random((20, 3), "float32"))
    require("gpuprox._backends.cuda.backend").backend_on(0).column_products(x, x)
    assert len(launched) == 1
    check_compiles(launched, doubles=False)


@pytest.mark.second_gpu
@pytest.mark.parametrize("shape", [(2, 3), (700, 17), (300, 70), (90, 250), (9000, 2)])
def test_against_numpy(gpu, shape, real, rng):
    x = correlated(rng, *shape).astype(real)
    expected = np.corrcoef(x.astype(float).T)
    got = gpu.correlation(x)
    close(got, expected, real)
    assert got.dtype == real and (got == got.T).all() and (got.diagonal() == 1).all()
    close(gpu.correlation(np.asfortranarray(x), x[:, 1:]), expected[:, 1:], real)
    covariance = gpu.covariance(x)
    close(covariance, np.cov(x.astype(float).T), real, 4)
    assert (covariance == covariance.T).all()


def test_batches_broadcast(gpu, real, rng):
    x, y = rng.normal(size=(2, 1, 300, 3)).astype(real), rng.normal(size=(3, 300, 2)).astype(real)
    expected = [[np.corrcoef(a[0].T.astype(float), b.T)[:3, 3:] for b in y] for a in x]
    close(gpu.correlation(x, y), expected, real)


def test_long_sums_of_equal_terms_do_not_drift(gpu, layout, rng):
    """Rounding errors all have one sign here. A single block takes all the rows, as it does among many columns."""
    layout(1, 2**16)
    x = np.float32(rng.random((60_000, 1)) < 0.3) * np.float32([1, 0.7, -3.3])
    np.testing.assert_allclose(gpu.covariance(x), np.cov(x.astype(float).T), rtol=1e-5)


@pytest.mark.parametrize(
    ("real", "origin", "scale"),
    [
        ("float32", 2**24, 2),
        ("float32", 0, 1e35),
        ("float32", 1e-33, 1e-36),
        ("float64", 2**52, 1),
        ("float64", 0, 1e305),
        ("float64", 0, 1e-300),
    ],
)
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_any_origin_and_scale(gpu, real, origin, scale, nan_policy, rng):
    plain = rng.integers(0, 5, (3000, 3)) + rng.integers(0, 5, (3000, 1)) + 0.0
    plain[0, 0] = 100  # the first row is the origin of the sums
    plain[5::9, 2] = np.nan
    x = (origin + scale * plain).astype(real)
    expected = pd.DataFrame((x.astype(float) - origin) / scale).corr().to_numpy(copy=True)
    if nan_policy == "propagate":
        expected[2] = expected[:, 2] = np.nan
    close(gpu.correlation(x, nan_policy=nan_policy), expected, real)


def test_float32_gaps_that_depend_on_the_values(gpu, rng):
    """The shared rows are then far from a column's mean, and its sums cancel."""
    x = correlated(rng, 2000, 4).astype("float32")
    x[:1000, 0] += 1e4
    x[1000:, 1] = np.nan
    x[x[:, 3] < 0.5, 2] = np.nan
    frame = pd.DataFrame(x.astype(float))
    got = gpu.correlation(x, nan_policy="omit")
    close(got, frame.corr(), "float32")
    assert (got == got.T).all()
    close(gpu.covariance(x, nan_policy="omit"), frame.cov(), "float32")


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_constant_and_unusable_columns(gpu, nan_policy, real, rng):
    x = correlated(rng, 500, 6).astype(real)
    x[:, 1] = 0.1
    x[7, 3] = np.inf
    x[:, 5] = np.nan
    assert (gpu.covariance(x, nan_policy=nan_policy)[1, :3] == 0).all()
    with pytest.warns(RuntimeWarning, match="constant: columns? 1 "):
        got = gpu.correlation(x, nan_policy=nan_policy)
    assert np.isnan(got[1::2]).all()
    close(got[::2, ::2], np.corrcoef(x[:, ::2].astype(float).T), real)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "uint8", "bool"])
def test_spearman_with_ties(gpu, dtype, rng):
    x = (rng.integers(0, 3, (256, 4)) * rng.integers(0, 9, (256, 1))).astype(dtype)
    close(gpu.correlation(x, None, "spearman"), stats.spearmanr(x.astype(float)).statistic, "float32")


@pytest.mark.parametrize("bins", [2, 5, 32, 200])
@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8"])
def test_bins_are_those_of_the_cpu(gpu, bins, dtype, rng):
    x = np.abs(correlated(rng, 150, 6) * [30, 3, 1, 0.4, 0, 10]).clip(max=[255, 255, 255, 255, 255, 9]).round()
    if dtype != "uint8":
        x[rng.random(x.shape) < 0.1] = np.nan
        x[::3, 0] = np.inf
    x = x.astype(dtype)
    options = {"bins": bins, "nan_policy": "omit"}
    close(gpu.mutual_information(x, **options), gp.mutual_information(x, **options), "float32")


def test_many_columns_of_few_labels_are_counted_as_bits(gpu, rng, spy):
    x = np.where(rng.random((70, 130)) < 0.05, np.nan, rng.integers(0, 3, (70, 130)))
    expected = gp.mutual_information(x, nan_policy="omit")
    counted = spy(require("gpuprox.association._counting"), "_by_popcount")
    close(gpu.mutual_information(x, nan_policy="omit"), expected)
    assert counted


@pytest.mark.second_gpu
@pytest.mark.parametrize(("n", "levels"), [(301, 4), (301, 50), (2000, 110), (40_001, 7)])
def test_joint_tables(gpu, n, levels, rng):
    x = rng.integers(0, levels, (n, 3))
    x[::2, 1] = x[::2, 0]
    expected = np.array([[mutual_info_score(a, b) for b in x.T] for a in x.T])
    close(gpu.mutual_information(x, base=np.e), expected)
    close(gpu.mutual_information(x, x[:, 1:], base=np.e), expected[:, 1:])


def test_joint_tables_keep_to_a_given_memory(gpu, simulator, rng, monkeypatch):
    """Few pairs of long columns would split their samples, with a table in global memory for each split."""
    device = require("gpuprox._backends.cuda.device").Device
    live_bytes, launch = [], device.launch

    def record(*arguments):
        live_bytes.append(simulator.counts().live_bytes)
        launch(*arguments)

    monkeypatch.setattr(device, "launch", record)
    x = gpu.asarray(rng.integers(0, 45, (34_000, 16)).astype("int8"))
    memory = 10_000_000
    before = simulator.counts().live_bytes
    got = gpu.home(gp.mutual_information(x, memory=memory))
    assert max(live_bytes) - before <= memory
    close(got, gp.mutual_information(gpu.home(x)))


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_integer_columns_with_distant_origins(fused, nan_policy, rng):
    """Each column is exact about its own origin, so there is nothing to warn of."""
    plain = rng.integers(0, 6, (70, 3)) + rng.integers(0, 4, (70, 1))
    x = plain + np.array([2**60, 0, -(2**55)])
    close(fused.correlation(x, nan_policy=nan_policy), np.corrcoef(plain.T))
    close(fused.covariance(x, x[:, 1:], nan_policy=nan_policy), np.cov(plain.T)[:, 1:])
