"""Dask arrays, on a real cluster of two processes."""

import time

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from references import close, sample, soergel
from scipy import sparse
from test_neighbors import same

import gpuprox as gp

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("name", ["cosine", "seuclidean", "mahalanobis", "gower", "jaccard", soergel], ids=str)
def test_between_rows(client, name, rng):
    x, y = (sample(rng, name if isinstance(name, str) else "braycurtis", n) for n in (30, 70))
    lazy_x, lazy_y = da.from_array(x, (17, 4)), da.from_array(y, (12, 11))
    close(gp.cdist(lazy_x, lazy_y, name).compute(), gp.cdist(x, y, name))
    got, answer = dask.compute(*gp.knn(lazy_y, None, name, k=15)), gp.knn(y, None, name, k=15)
    close(got[0], answer.distances)
    assert (got[1] == answer.indices).all()
    radius = np.quantile(answer.distances, 0.8) + 1e-9
    for most in (None, 4):
        got, answer = (gp.radius_neighbors(x, own, name, radius=radius, max_neighbors=most) for own in (lazy_y, y))
        same(got[1:], answer[1:])


def test_similarity_and_what_was_fitted(client, rng):
    y = rng.random((50, 3), "float32")
    got = gp.similarity(da.from_array(y, 20))
    assert got.dtype == "float32"
    same([got.compute()], [gp.similarity(y)])
    close(gp.Reference(da.from_array(y, 20), "mahalanobis").covariance, np.cov(y.T))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (gp.covariance, {}),
        (gp.correlation, {}),
        (gp.correlation, {"method": "spearman"}),
        (gp.correlation, {"nan_policy": "omit"}),
        (gp.mutual_information, {"bins": 3}),
        (gp.mutual_information, {}),
        (gp.correlation, {"method": "kendall"}),
        (gp.correlation, {"method": "distance"}),
        (gp.correlation, {"method": "xi"}),
        (gp.mic, {}),
    ],
)
def test_between_columns(client, function, options, rng):
    x = rng.normal(size=(60, 7)) + 1e6
    x[5, 2] = np.nan
    lazy = da.from_array(x, (25, 3))
    close(function(lazy, **options).compute(), function(x, **options))
    close(function(lazy, x[:, 0], **options).compute(), function(x, x[:, 0], **options))


@pytest.mark.parametrize("function", [gp.covariance, gp.correlation, gp.mutual_information, gp.entropy, gp.mic])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array])
def test_sparse_chunks_between_columns(function, kind, rng):
    x = rng.integers(1, 4, (40, 5)) * (rng.random((40, 5)) < 0.4)
    lazy = da.from_array(x, (15, 3)).map_blocks(kind, meta=kind((0, 0), dtype=x.dtype))
    got = function(lazy).compute(scheduler="synchronous")
    assert type(got) is np.ndarray
    close(got, function(x))


def test_nothing_is_computed_until_asked():
    never = da.from_delayed(dask.delayed(pytest.fail)(), (9, 2), float)
    results = gp.cdist(never, None, "mahalanobis"), *gp.knn(never, k=2), gp.covariance(never), gp.mic(never)
    assert [result.shape for result in results] == [(9, 9), (9, 2), (9, 2), (2, 2), (2, 2)]
    with pytest.raises(ValueError, match="w needs"):
        gp.cdist(never, w=[1])
    with pytest.raises(TypeError, match="compute them first"):
        gp.pdist(never)


def test_a_worker_stops_midway(client, rng):
    def slowly(block):
        time.sleep(0.1)
        return block

    y = rng.random((400, 5))
    found = gp.knn(da.from_array(y, 25).map_blocks(slowly, meta=y[:0]), k=3)
    futures, victim = client.compute(list(found)), next(iter(client.cluster.workers.values()))
    while not any(client.has_what().values()):
        time.sleep(0.01)
    assert not futures[0].done()
    victim.process.process._process.kill()
    same(client.gather(futures), gp.knn(y, k=3))
