"""Aggregates and silhouettes, in float32. Times of `cdist` include making its matrix, as a caller's would."""

import time
import tracemalloc
from functools import cache, partial

import numpy as np
from scipy import special

import gpuprox as gp
from bench.harness import Case, Part, Timed, distance, metrics, pandas, peer, torch

keops = peer("pykeops.numpy")
CHECKED_ROWS = 3
REDUCERS = {"sum": np.sum, "mean": np.mean, "min": np.min, "logsumexp": special.logsumexp}


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def first_silhouettes(matrix, labels):
    """From the first rows of the matrix."""
    sizes, scores = np.bincount(labels), []
    for row, label in zip(matrix, labels):
        sums = np.bincount(labels, row)
        own, nearest = sums[label] / (sizes[label] - 1), np.delete(sums / sizes, label).min()
        scores.append((nearest - own) / max(own, nearest))
    return scores


def silhouette_case(rng, metric, n, width, clusters, target):
    x, labels = rng.standard_normal((n, width), "float32"), rng.permutation(n) % clusters

    def check(got):
        close(got[:CHECKED_ROWS], first_silhouettes(distance.cdist(x[:CHECKED_ROWS], x, metric), labels))

    peers = {"scikit-learn": lambda: metrics.silhouette_samples(x, labels, metric=metric)}
    name = f"silhouette {metric}, {n:,} × {width}, {clusters:,} clusters"
    return Case(name, partial(gp.silhouette, x, labels, metric), peers, target, check)


def gaussian_cases(rng, n, width, columns, targets):
    x, y, values = (rng.random((n, k), "float32") for k in (width, width, columns))
    scale = -2 / width

    def ours():
        return gp.aggregate(x, y, "sqeuclidean", transform=lambda xp, d: xp.exp(scale * d), values=values)

    def check(got):
        close(got[:CHECKED_ROWS], np.exp(scale * distance.cdist(x[:CHECKED_ROWS], y, "sqeuclidean")) @ values)

    def in_chunks():
        a, b, v = map(torch.asarray, (x, y, values))
        return torch.cat([torch.cdist(chunk, b).square_().mul_(scale).exp_() @ v for chunk in a.split(256)])

    def lazily():
        a, b = keops.LazyTensor(x[: n // 4, None]), keops.LazyTensor(y[None])
        return (scale * a.sqdist(b)).exp() @ values

    name = f"Gaussian kernel times {'a vector' if columns == 1 else f'{columns} vectors'}, {n:,}² × {width}"
    yield Case(name, ours, {"chunked PyTorch": in_chunks}, targets[0], check)
    yield Case(name, ours, {"KeOps": Part(lazily, 1 / 4)}, targets[1], check)


def beside_cdist(rng, n, m, width, how="sum", metric="euclidean", labels=0, columns=0):
    x, y = (rng.random((count, width), "float32") for count in (n, m))
    by = rng.permutation(m) % labels if labels else None
    values = rng.random((m, columns), "float32") if columns else None

    def check(got):
        row = distance.cdist(x[:1], y, metric)[0] * (values[:, 0] if columns else 1)
        close(got.flat[0], REDUCERS[how](row[by == 0] if labels else row))

    def matrix():
        gp.cdist(x, y, metric)

    extras = [f"{labels:,} labels"] * bool(labels) + [f"values of width {columns}"] * bool(columns)
    name = ", ".join([f"{how} of {metric}", f"{n:,} × {m:,} × {width}", *extras])
    ours = partial(gp.aggregate, x, y, metric, how=how, by=by, values=values)
    return Case(name, ours, {"our cdist": matrix}, 0.8, check)


def gower_case(rng, n):
    numbers = {f"number {k}": rng.normal(size=n) for k in range(6)}
    table = pandas.DataFrame(numbers | {f"text {k}": rng.choice(list("abcde"), n) for k in range(4)})
    table.loc[rng.random(n) < 0.05, "number 0"] = None
    labels = rng.integers(0, 8, n)
    name = f"silhouette gower, a table of {n:,} × 10, in float64"

    @cache
    def only_once():
        tracemalloc.start()
        start = time.perf_counter()
        scores = gp.silhouette(table, labels, "gower")
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| peak memory of {name} | {peak / 2**20:.0f} MiB | | | |")
        return Timed(scores, seconds)

    def check(got):
        close(got[:CHECKED_ROWS], first_silhouettes(gp.cdist(table[:CHECKED_ROWS], table, "gower"), labels))

    return Case(name, only_once, check=check)


def cases():
    rng = np.random.default_rng(0)
    yield silhouette_case(rng, "euclidean", 10_000, 32, 10, 10)
    yield silhouette_case(rng, "cityblock", 10_000, 32, 10, 20)
    yield silhouette_case(rng, "euclidean", 10_000, 32, 5000, None)
    for width in (3, 16):
        yield from gaussian_cases(rng, 10_000, width, 1, (5, 2))
    yield from gaussian_cases(rng, 10_000, 8, 32, (None, None))
    for how in REDUCERS:
        yield beside_cdist(rng, 5000, 5000, 32, how)
    for shape in (5000, 5000, 3), (2000, 2000, 768), (1, 1_000_000, 32), (8, 1_000_000, 3), (1_000_000, 8, 16):
        yield beside_cdist(rng, *shape)
    for labels in (5, 2500):
        yield beside_cdist(rng, 5000, 5000, 32, "mean", labels=labels)
    for n, m in (64, 200_000), (4, 1_000_000):
        yield beside_cdist(rng, n, m, 32, labels=10)
    for columns in (1, 8, 64):
        yield beside_cdist(rng, 5000, 5000, 32, columns=columns)
    yield gower_case(rng, 100_000)
