"""Matrices of 3,000 by 3,000 rows, 128 wide unless the name says otherwise."""

import subprocess
import sys

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, distance, faiss, metrics, numkong, torch

N, PART = 3000, 200
FAISS = {"cityblock": "L1", "chebyshev": "Linf", "canberra": "Canberra", "braycurtis": "BrayCurtis", "minkowski": "Lp"}
TORCH = {"cityblock": 1, "chebyshev": np.inf, "hamming": 0}


def exact(x, y, name, **options):
    def check(got):
        tolerance = 1e-5 if x.dtype == "float32" else 1e-12
        answer = distance.cdist(x[::301].astype(float), y.astype(float), name, **options)
        np.testing.assert_allclose(got[::301], answer, rtol=tolerance, atol=tolerance * (name == "cosine"))

    return check


def peers(x, y, name, **options):
    """The slow ones take the first rows of x."""
    part, p = x[:PART], options.get("p", TORCH.get(name))
    found = {
        "SciPy": lambda: distance.cdist(part, y, name, **options),
        "scikit-learn": lambda: metrics.pairwise_distances(part, y, name, n_jobs=-1, **options),
    }
    if p is not None:
        found["PyTorch"] = lambda: torch.cdist(torch.asarray(part), torch.asarray(y), p) / (1 if p else x.shape[1])
    if name in FAISS and x.dtype == "float32":
        root = 1 / options.get("p", 1)
        found["faiss"] = lambda: (
            faiss.pairwise_distances(part, y, getattr(faiss, f"METRIC_{FAISS[name]}"), options.get("p", 0)) ** root
        )
    if name == "jensenshannon":
        del found["scikit-learn"]
        if x.dtype == "float32":
            found["faiss"] = lambda: faiss.pairwise_distances(part, y, faiss.METRIC_JensenShannon) ** 0.5
    return {peer: Part(run, PART / N) for peer, run in found.items()}


def by_differences(rng, real):
    x, y = rng.random((2, N, 128), real)
    targets = {"float32": (4, 8), "float64": (None, None)}[real]
    yield Case(
        f"cityblock, {real}",
        lambda: gp.cdist(x, y, "cityblock"),
        peers(x, y, "cityblock"),
        targets[0],
        exact(x, y, "cityblock"),
    )
    yield Case(
        f"pdist cityblock, {real}",
        lambda: gp.pdist(x, "cityblock"),
        {"SciPy": lambda: distance.pdist(x, "cityblock")},
        targets[1],
    )
    inputs = {
        "hamming": (np.floor(3 * x), np.floor(3 * y)),
        "jensenshannon": [a / a.sum(1, keepdims=True) for a in (x, y)],
    }
    named = [(name, {}) for name in ("chebyshev", "canberra", "braycurtis", "hamming", "jensenshannon")]
    for name, options in [*named, ("minkowski", {"p": 3}), ("minkowski", {"p": 1.5})]:
        a, b = inputs.get(name, (x, y))
        label = f"{name}{''.join(f' p = {p}' for p in options.values())}, {real}"
        yield Case(
            label,
            lambda: gp.cdist(a, b, name, **options),
            peers(a, b, name, **options),
            targets[1],
            exact(a, b, name, **options),
        )


def torch_cosine(x, y):
    x, y = (torch.nn.functional.normalize(torch.asarray(a)) for a in (x, y))
    return torch.mm(x, y.T).neg_().add_(1)


def by_products(rng, real):
    for width, target in ((8, 3), (128, 2), (768, 1)):
        x, y = rng.random((2, N, width), real)
        rivals = {
            "euclidean": lambda: torch.cdist(torch.asarray(x), torch.asarray(y)),
            "cosine": lambda: torch_cosine(x, y),
        }
        for name, rival in rivals.items():
            others = {"scikit-learn": lambda: metrics.pairwise_distances(x, y, name), "PyTorch": rival}
            label = f"{name}, {width} wide, {real}"
            yield Case(
                label, lambda: gp.cdist(x, y, name), others, target if real == "float32" else None, exact(x, y, name)
            )
            if real == "float32":
                bare = {"X @ Y.T": lambda: (x @ y.T, None)[1]}
                yield Case(
                    f"{name}, {width} wide, against the limit",
                    lambda: gp.cdist(x, y, name),
                    bare,
                    0.7,
                    exact(x, y, name),
                )


def jaccard_by_product(x, y):
    both = x @ y.T
    return 1 - both / (x.sum(1)[:, None] + y.sum(1) - both)


def new_process(script):
    return lambda: np.array(
        float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    )


def cases():
    rng = np.random.default_rng(0)
    for real in ("float32", "float64"):
        yield from by_differences(rng, real)
        yield from by_products(rng, real)

    flags = rng.random((2, N, 2048)) < 0.2
    (a, b), (x, y) = np.packbits(flags, axis=-1), flags.astype("float32")
    others = {
        "NumKong": lambda: np.asarray(numkong.cdist(a, b, "jaccard", dtype="uint1", threads=0)),
        "NumKong packed": lambda: np.asarray(
            numkong.jaccards_packed(a, numkong.hammings_pack(b, dtype="uint1"), threads=0)
        ),
        "a matrix product": lambda: jaccard_by_product(x, y),
    }
    yield Case("jaccard, 2,048 bits", lambda: gp.cdist(a, b, "jaccard", bits=2048), others, 4)
    yield Case(
        "jaccard, 2,048 bits, to float32", lambda: gp.cdist(a, b, "jaccard", bits=2048, dtype="float32"), others, 4
    )

    x, y = rng.random((2, N, 128), "float32")
    own = gp.Measure("own", lambda xp, a, b: xp.abs(a - b))
    yield Case("a user's measure", lambda: gp.cdist(x, y, own), {"built in": lambda: gp.cdist(x, y, "cityblock")}, 0.8)
    a, b = rng.random((2, 10, 10))
    yield Case("10 × 10", lambda: gp.cdist(a, b), {"scikit-learn": lambda: metrics.pairwise_distances(a, b)}, 4)
    call = "; print(f([[0.0, 0]], [[3.0, 4]])[0, 0])"
    theirs = {"scikit-learn": new_process("from sklearn.metrics import pairwise_distances as f" + call)}
    yield Case("import and first call", new_process("from gpuprox import cdist as f" + call), theirs, 1.5)
