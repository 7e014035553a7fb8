"""`aggregate` and `silhouette` against reductions of SciPy's matrix and against scikit-learn."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from backends import require
from references import MEASURES, OPTIONS, close, sample, soergel
from scipy import sparse, special
from scipy.spatial import distance
from sklearn.metrics import silhouette_samples
from test_large import mapped

import gpuprox as gp
from gpuprox._backends.cpu import compiled
from gpuprox._compiler.folds import FOLDS, Fold

REDUCERS = {
    "sum": np.sum,
    "mean": np.mean,
    "min": lambda terms, axis: np.min(terms, axis, initial=np.inf),
    "max": lambda terms, axis: np.max(terms, axis, initial=-np.inf),
    "logsumexp": special.logsumexp,
}


def gaussian(bandwidth):
    return lambda xp, d: xp.exp(-(d**2) / (2 * bandwidth**2))


def plainly(matrix, how="sum", transform=None, values=None, by=None, self_join=False):
    """One row and one label at a time."""
    terms = matrix if transform is None else transform(np, matrix)
    weights = np.ones(matrix.shape[1]) if values is None else np.asarray(values, float)
    labels = np.zeros(matrix.shape[1]) if by is None else np.asarray(by)

    def reduced(i, label):
        counts = (labels == label) & ((np.arange(len(labels)) != i) | (not self_join))
        return REDUCERS[how](terms[i, counts] * weights[counts].T, axis=-1)

    result = np.array([[reduced(i, label) for label in np.unique(labels)] for i in range(len(matrix))])
    return result[:, 0] if by is None else result


@pytest.mark.parametrize("how", REDUCERS)
def test_each_reduction(engine, how, real, rng):
    x, y = (900 * rng.random((n, 5)).astype(real) for n in (9, 71))
    got = engine.aggregate(x, y, "cityblock", how=how)
    assert got.dtype == real
    close(got, plainly(distance.cdist(x, y, "cityblock"), how), real)


@pytest.mark.parametrize("how", ["mean", "logsumexp"])
def test_everything_at_once_on_every_backend(each, how, rng):
    x = rng.random((70, 3))
    options = {"how": how, "transform": gaussian(0.4), "values": rng.normal(size=(70, 2))}
    options["by"] = rng.choice(["b", "a", "c"], 70)
    close(each.aggregate(x, **options), plainly(distance.cdist(x, x), self_join=True, **options))


@pytest.mark.parametrize("how", ["sum", "min", "logsumexp"])
@pytest.mark.parametrize("self_join", [False, True])
def test_a_long_reference(on_cpu, how, self_join, rng):
    y = rng.random((1111, 70), "float32")
    x = y if self_join else rng.random((13, 70), "float32")
    options = {"how": how, "values": rng.random(len(y))}
    answer = plainly(distance.cdist(x, y), self_join=self_join, **options)
    close(on_cpu.aggregate(x, None if self_join else y, **options), answer, "float32")


@pytest.mark.second_gpu
def test_sections_and_thin_tiles_on_a_gpu(gpu, gpu_tuning, rng):
    gpu_tuning(FOLDING_BLOCKS=4, MIN_THIN_LENGTH=100)
    y = rng.random((700, 3))
    by = np.where(rng.random(700) < 0.8, 5, rng.integers(0, 40, 700))
    options = {"how": "logsumexp", "by": by, "values": rng.random((700, 3))}
    for x in (y[:3], y[:70]):
        close(gpu.aggregate(x, y, **options), plainly(distance.cdist(x, y), **options))
    close(gpu.aggregate(y, y[:5], how="max"), distance.cdist(y, y[:5]).max(axis=1))


@pytest.mark.parametrize("name", [*MEASURES, soergel])
def test_every_measure(name, rng):
    x, y = (sample(rng, name, n) if name in MEASURES else rng.random((n, 4)) for n in (19, 30))
    options, by = OPTIONS.get(name, {}), np.arange(30) % 4
    close(gp.aggregate(x, y, name, by=by, **options), plainly(gp.cdist(x, y, name, **options), by=by))


def test_batches_vectors_and_no_rows(eager, rng):
    x, y, values = rng.random((2, 4, 3)), rng.random((20, 3)), rng.random((20, 2))
    close(eager.aggregate(x, y, values=values), gp.cdist(x, y) @ values)
    close(eager.aggregate(y, x), gp.cdist(y, x).sum(axis=-1))
    close(eager.aggregate(x[0, 0], y), gp.cdist(x[0, 0], y).sum())
    close(eager.aggregate(x[0, 0], y, values=values), gp.cdist(x[0, 0], y) @ values)
    assert eager.aggregate(x[0, :0], y, values=values).shape == (0, 2)
    assert eager.aggregate(x[0], y[:0], how="logsumexp").tolist() == [-np.inf] * 4
    assert eager.aggregate(x[0], y[:0], by=[]).shape == (4, 0)


def test_a_mean_of_nothing_warns():
    with pytest.warns(RuntimeWarning, match="no other row shares the label of row 2"):
        close(gp.aggregate([[0], [1], [5]], how="mean", by=[0, 0, 1]), np.array([[1, 5], [1, 4], [4.5, np.nan]]))
    with pytest.warns(RuntimeWarning, match="X has no other rows"):
        assert np.isnan(gp.aggregate([[3]], how="mean")).all()


@pytest.mark.parametrize("how", REDUCERS)
@pytest.mark.parametrize("m", [20, 600])
def test_nan_and_infinity(how, m, rng):
    x, y = rng.random((3, 2)), rng.random((m, 2))
    x[0, 0], y[7, 0] = np.nan, np.inf
    for sign in (1, -1):
        options = {"how": how, "transform": lambda xp, d: sign * d}  # noqa: B023
        close(gp.aggregate(x, y, **options), plainly(distance.cdist(x, y), **options))
    y[3, 1] = np.nan
    assert np.isnan(gp.aggregate(x, y, how=how)).all()


def test_the_row_itself_is_left_out_by_index(engine):
    x = np.array([[4.0], [4], [8]])
    assert engine.aggregate(x, how="min").tolist() == [0, 0, 4]
    assert engine.aggregate(x, transform=lambda xp, d: 1 / d, values=[1, 1, 0]).tolist() == [np.inf, np.inf, 0.5]


def test_logsumexp_is_stable(engine, rng):
    x, y = (rng.random((n, 2), "float32") for n in (5, 90))
    for scale in (1e6, -1e6):
        options = {"how": "logsumexp", "transform": lambda xp, d: scale * d}  # noqa: B023
        close(engine.aggregate(x, y, **options), plainly(distance.cdist(x, y), **options), "float32")


def test_overflow_is_repaired(fused):
    y = np.array([[3e20, 4e20], [3e-25, 4e-25]], "float32")
    np.testing.assert_allclose(fused.aggregate(y * 0, y, by=[0, 1])[0], [5e20, 5e-25], rtol=1e-5)


@pytest.mark.parametrize("columns", [(), (2,)])
def test_sums_keep_the_tolerance_over_millions_of_rows(real, columns):
    """Equal terms round the same way each time."""
    m = 3_000_000
    y, values = np.full((m, 1), 0.1, real), np.ones((m, *columns), real)
    close(gp.aggregate(y[:1] * 0, y, values=values) / (m * float(y[0, 0])), np.ones((1, *columns)), real)
    rising = np.linspace(0, 0.05, m, dtype=real)[:, None]
    answer = np.full((1, *columns), special.logsumexp(rising.astype(float)))
    close(gp.aggregate(y[:1] * 0, rising, values=values, how="logsumexp"), answer, real)


@pytest.mark.parametrize("how", ["sum", "logsumexp"])
@pytest.mark.parametrize("grouped", [False, True])
def test_threads_memory_and_other_queries_change_no_bit(how, grouped, rng):
    x, y = rng.random((300, 40), "float32"), rng.random((60_000, 40), "float32")
    options = {"how": how, "by": rng.integers(0, 3, len(y)) if grouped else None}
    got = gp.aggregate(x, y, threads=1, **options)
    assert (gp.aggregate(x, y, threads=5, **options) == got).all()
    assert (gp.aggregate(x[:40], y, memory=2000, **options) == got[:40]).all()
    assert (gp.aggregate(x[7], y, threads=3, **options) == got[7]).all()


def test_a_new_constant_does_not_compile_again(spy, rng):
    x = rng.random((30, 2))
    gp.aggregate(x, x, transform=gaussian(0.3))
    kernels = spy(compiled, "_cached_object_code")
    for bandwidth in (0.7, 1, 0.5**0.5, np.float32(2), np.array(3.0)):
        close(gp.aggregate(x, x, transform=gaussian(bandwidth)), gaussian(bandwidth)(np, distance.cdist(x, x)).sum(1))
    assert kernels == []


@pytest.mark.parametrize(
    "transform", [lambda xp, d: d < 0.5, lambda xp, d: np.exp(-d) * d**1.3, lambda xp, d: xp.clip(1 - d, min=0) ** 3]
)
def test_transforms(transform, rng):
    x = rng.random((30, 2))
    close(gp.aggregate(x, x, transform=transform), transform(np, distance.cdist(x, x)).sum(axis=1))


@pytest.mark.parametrize("metric", ["cityblock", "correlation", "jaccard"])
def test_any_way_of_holding_rows(metric, rng, tmp_path):
    x = rng.normal(size=(90, 12)).clip(0)
    x[:, 0] = 1
    options = {"how": "mean", "transform": gaussian(2), "values": rng.random((90, 2)), "by": np.arange(90) // 25}
    answer = plainly(gp.cdist(x, None, metric), self_join=True, **options)
    close(gp.aggregate(sparse.csr_array(x), None, metric, **options), answer)
    close(gp.aggregate(mapped(tmp_path, x), None, metric, memory=20_000, **options), answer)
    lazy = require("dask.array").from_array(x, (37, 12))
    close(gp.aggregate(lazy, None, metric, **options).compute(scheduler="synchronous"), answer)


def test_packed_rows(fused, rng):
    flags = rng.random((600, 70)) < 0.4
    got = fused.aggregate(np.packbits(flags[:5], axis=1), np.packbits(flags, axis=1), "jaccard", bits=70)
    close(got, distance.cdist(flags[:5], flags, "jaccard").sum(axis=1))


def test_very_wide_rows(rng):
    x = rng.random((130, 5000))
    close(gp.aggregate(x), distance.squareform(distance.pdist(x)).sum(axis=1))


def test_streamed_and_sparse_rows_on_a_gpu(gpu, rng):
    x = rng.normal(size=(70, 9)).clip(0)
    options = {"how": "max", "transform": gaussian(2), "values": rng.random(70), "by": np.arange(70) // 25}
    answer = plainly(distance.cdist(x, x), self_join=True, **options)
    close(gp.aggregate(x, device="cuda", memory=20_000, **options), answer)
    on_gpu = require("cupyx.scipy.sparse").csr_matrix(sparse.csr_matrix(x))
    close(gp.aggregate(on_gpu, **options).get(), answer)


def test_a_reference_has_the_same_methods(rng):
    x, y, labels = rng.random((5, 3)), rng.random((40, 3)), np.arange(40) % 3
    reference, matrix = gp.Reference(y, "mahalanobis"), gp.cdist(y, metric="mahalanobis")
    close(reference.aggregate(x, how="min", by=labels), plainly(reference.cdist(x), "min", by=labels))
    close(reference.aggregate(how="mean"), matrix.sum(axis=1) / 39)
    close(reference.silhouette(labels), silhouette_samples(matrix, labels, metric="precomputed"))


def test_a_new_fold_is_one_declaration(engine, monkeypatch, rng):
    def update(xp, state, term):
        return (xp.hypot(state[0], term),)

    monkeypatch.setitem(FOLDS, "norm", Fold("norm", (0.0,), update, lambda xp, a, b: update(xp, a, b[0])))
    x = rng.random((9, 2))
    close(engine.aggregate(x, how="norm"), np.linalg.norm(distance.cdist(x, x), axis=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"how": "median"}, "how must be one of 'mean', 'sum', .* got 'median'"),
        ({"values": np.ones(3)}, r"values must have shape \(4,\) or \(4, columns\), for the rows of Y, got \(3,\)"),
        ({"values": np.ones((4, 2, 2))}, r"values must have shape .* got \(4, 2, 2\)"),
        ({"values": sparse.eye_array(4)}, "values must be dense"),
        ({"values": list("abab")}, "values"),
        ({"by": [0, 1, 0]}, "by must have one label for each of the 4 rows of Y, got 3"),
        ({"by": [0, 1, None, 0]}, "by has no label in row 2"),
        ({"transform": np.exp}, r"transform must be a function of \(xp, distance\)"),
        ({"transform": lambda d: d}, "transform must take two arguments"),
        ({"transform": lambda xp, d: d if d < 1 else 0}, "in transform, cannot trace `if`"),
        ({"transform": lambda xp, d: d * np.ones(4)}, r"in transform, cannot trace an array of shape \(4,\)"),
        ({"transform": lambda xp, d: None}, "in transform, cannot trace a value of type NoneType"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gp.aggregate(np.ones((3, 2)), np.ones((4, 2)), **options)


def test_a_result_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="use fewer labels in by"):
        gp.aggregate(np.zeros((2_000_000, 1), "float32"), by=np.arange(2_000_000))


# Silhouettes.


def test_silhouettes_on_every_backend(each, real, rng):
    x = rng.normal(size=(70, 4)).astype(real)
    labels = rng.choice(["pear", "fig", "lime"], 70)
    labels[5] = "alone"
    got = each.call(lambda x: gp.silhouette(x, labels, "cityblock"), x)
    assert got.dtype == real and got[5] == 0
    close(got, silhouette_samples(x.astype(float), labels, metric="cityblock"), real)


def test_silhouettes_of_equal_rows_and_of_gaps():
    assert gp.silhouette(np.ones((4, 2)), [0, 0, 1, 1]).tolist() == [0] * 4
    assert gp.silhouette([[0], [1], [5]], [0, 1, 2]).tolist() == [0] * 3
    assert np.isnan(gp.silhouette([[0], [1], [5], [np.nan]], [0, 0, 1, 1])).all()


def test_silhouettes_of_any_way_of_holding_rows(rng, tmp_path):
    x, labels = rng.normal(size=(90, 12)).clip(0), rng.integers(0, 30, 90)
    answer = silhouette_samples(x, labels, metric="cityblock")
    close(gp.silhouette(sparse.csr_array(x), labels, "cityblock"), answer)
    close(gp.silhouette(np.stack([x, 2 * x]), labels, "cityblock", memory=50_000), np.stack([answer, answer]))
    close(gp.silhouette(mapped(tmp_path, x), labels, "cityblock", memory=60_000), answer)
    lazy = require("dask.array").from_array(x, (37, 12))
    scores = gp.silhouette(lazy, labels, "cityblock", memory=10_000)
    assert max(scores.chunks[0]) * 30 * 8 < 10_000
    close(scores.compute(scheduler="synchronous"), answer)


def test_silhouettes_of_a_mixed_table(rng):
    table = pd.DataFrame({"age": rng.normal(40, 9, 50), "plan": rng.choice(["a", "b"], 50), "town": "x"})
    table.loc[3, "age"] = None
    answer = silhouette_samples(gp.cdist(table, "gower"), table["plan"], metric="precomputed")
    close(gp.silhouette(table, table["plan"], "gower"), answer)


def test_many_small_clusters_keep_to_memory(rng):
    x, labels = rng.random((7000, 3), "float32"), rng.permutation(7000) // 2
    gp.silhouette(x, labels, memory=2**23)
    tracemalloc.start()
    got = gp.silhouette(x, labels, memory=2**23)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23  # rows × clusters would take 98 MB
    sums = distance.cdist(x[:50], x[np.argsort(labels)]).reshape(50, -1, 2).sum(axis=2)
    is_own = labels[:50, None] == np.arange(3500)
    own, nearest = sums[is_own], np.where(is_own, np.inf, sums / 2).min(axis=1)
    close(got[:50], (nearest - own) / np.maximum(own, nearest), "float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(3), [7, 7, 7]), "labels must name at least 2 clusters, got 1"),
        ((np.eye(3), [0, 1]), "labels must have one label for each of the 3 rows of X, got 2"),
        ((np.ones(3), [0, 1, 1]), "X must be a matrix of rows"),
        ((np.eye(3), [0, 1, 1], "dot"), "never negative"),
    ],
)
def test_bad_silhouettes(arguments, message):
    with pytest.raises(ValueError, match=message):
        gp.silhouette(*arguments)
