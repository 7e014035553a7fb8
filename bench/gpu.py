"""On a GPU, against PyTorch and cuVS on the same card, in float32. Matrices are 16,384 by 16,384."""

from contextlib import contextmanager

import numpy as np

import gpuprox as gp
from bench.gradients import torch_case
from bench.harness import Case, Clock, Part, Timed, agree, cupy, distance, peer, torch
from bench.information import minepy, same_corner
from bench.tables import mixed_table

N = 16_384
CLOCK = Clock(lambda: cupy.cuda.Device().synchronize(), pause=0, budget=0.05, turns=2)
brute_force = peer("cuvs.neighbors.brute_force")


def rows(*shape, seed, normal=False):
    """The same memory, as CuPy and PyTorch see it."""
    generator = torch.Generator("cuda").manual_seed(seed)
    tensor = (torch.randn if normal else torch.rand)(shape, generator=generator, device="cuda")
    return cupy.from_dlpack(tensor), tensor


def at_rate(work, per_second):
    """A stand-in peer that does this work at a given rate."""
    return lambda: Timed(None, work / per_second)


def instruction_rate():
    """Of float32 instructions, at the card's highest clock."""
    card = cupy.cuda.Device().attributes
    lanes = 64 if cupy.cuda.Device().compute_capability in ("70", "75", "80") else 128
    return card["MultiProcessorCount"] * lanes * card["ClockRate"] * 1e3


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def matrix_case(x, y, name, peers, target, label="", **options):
    def check(got):
        answer = distance.cdist(x[::4000].get(), y[::8].get(), name, **options)
        np.testing.assert_allclose(got[::4000, ::8].get(), answer, rtol=1e-5)

    def same_rows(ours, theirs):
        agree(ours[:64], theirs[:64])

    label = f"{name}, {x.shape[1]} wide{label}"
    return Case(label, lambda: gp.cdist(x, y, name, **options), peers, target, check, same_rows)


def cosine_distances(a, b):
    unit = torch.nn.functional.normalize
    return torch.addmm(a.new_ones(()), unit(a), unit(b).T, alpha=-1)


def matrix_cases():
    for width, target in ((16, None), (128, 1), (768, 2)):
        (x, a), (y, b) = rows(N, width, seed=0), rows(N, width, seed=1)
        for name, theirs in (("euclidean", torch.cdist), ("cosine", cosine_distances)):
            yield matrix_case(x, y, name, {"PyTorch": lambda: theirs(a, b)}, target)
            if target:
                inexact = {"PyTorch in TF32": tf32()(lambda: theirs(a, b))}
                yield matrix_case(x, y, name, inexact, None, ", against less precision")

    (x, a), (y, b) = rows(N, 128, seed=0), rows(N, 128, seed=1)
    for p in (1, 1.5, 2.7, 3, np.inf):
        theirs = {"PyTorch": Part(lambda: torch.cdist(a[:512], b, p), 512 / N)}
        yield matrix_case(x, y, "minkowski", theirs, 10, f", p = {p}", p=p)
    yield matrix_case(x, y, "cityblock", {"the instruction rate": at_rate(2 * N * N * 128, instruction_rate())}, 0.7)


def whitened_cdist(x, y):
    whitening = torch.linalg.inv(torch.linalg.cholesky(torch.cov(y.T))).T
    return torch.cdist(x @ whitening, y @ whitening)


def table_cases():
    (x, a), (y, b) = rows(N, 64, seed=0), rows(N, 64, seed=1)
    theirs = {"PyTorch": lambda: whitened_cdist(a, b)}
    yield Case("Mahalanobis", lambda: gp.cdist(x, y, "mahalanobis"), theirs, agree=lambda p, q: agree(p[:64], q[:64]))

    frame = mixed_table(np.random.default_rng(0), N)
    codes = np.column_stack([frame.iloc[:, :12], frame.iloc[:, 12:].map(ord)]).astype("float32")
    on_card, options = cupy.asarray(codes), {"metric": "gower", "kinds": dict.fromkeys(range(12, 20), "nominal")}
    theirs = {"our CPU kernel": lambda: gp.cdist(codes, **options)}
    yield Case("Gower", lambda: gp.cdist(on_card, **options), theirs, agree=lambda p, q: agree(p[:64], q[:64]))

    noise = np.random.default_rng(0).random((1000, 200))
    on_card = cupy.asarray(noise)
    theirs = {"minepy": minepy(noise, 6)}
    yield Case("MIC, all pairs, n = 1,000", lambda: gp.mic(on_card), theirs, 2000, agree=same_corner(6))


def product_and_topk(a, b, norms):
    """The usual search: ‖y‖² − 2 x·y for blocks of queries, with the norms of y already known."""
    blocks = [torch.addmm(norms, part, b.T, alpha=-2).topk(10, largest=False).values for part in a.split(1000)]
    return (torch.cat(blocks).float() + a.float().square().sum(1, keepdim=True)).sqrt()


def cuvs_search(x, y):
    return cupy.asarray(brute_force.search(brute_force.build(y, metric="euclidean"), x, 10)[0])


def search_case(label, x, y, search, peers, target, name="euclidean", tolerance=2e-3):
    def check(got):
        some = slice(None, None, -(-len(x) // 8))
        answer = gp.cdist(x[some].astype("float64"), y, name)
        np.testing.assert_allclose(got[some].get(), cupy.sort(answer, axis=1)[:, :10].get(), rtol=1e-5)

    return Case(label, lambda: search().distances, peers, target, check, lambda p, q: agree(p, q, tolerance))


def search_cases():
    for width, rate in ((128, 40), (768, 100)):
        (x, a), (y, b) = rows(10_000, width, seed=0, normal=True), rows(1_000_000, width, seed=1, normal=True)
        norms, halves = b.square().sum(1), (a.half(), b.half(), b.square().sum(1).half())
        label = f"10 nearest, 10,000 in 1M × {width}"

        def case(suffix, peers, target, **options):
            return search_case(label + suffix, x, y, lambda: gp.knn(x, y, k=10), peers, target, **options)

        yield case("", {"PyTorch": lambda: product_and_topk(a, b, norms)}, 5)
        inexact = {
            "PyTorch in TF32": tf32()(lambda: product_and_topk(a, b, norms)),
            "PyTorch in float16": lambda: product_and_topk(*halves),
        }
        yield case(", against less precision", inexact, None, tolerance=1e-2)
        yield case(", against cuVS", {"cuVS": lambda: cuvs_search(x, y)}, 2)
        yield case(", as a rate", {f"{rate} T terms/s": at_rate(len(x) * y.size, rate * 1e12)}, 1)

        if width == 128:
            kept, theirs = gp.Reference(y), {"PyTorch": lambda: product_and_topk(a[:1], b, norms)}
            yield search_case("one query in 1M × 128", x[:1], y, lambda: kept.knn(x[:1], k=10), theirs, 1)
            theirs = {"PyTorch": Part(lambda: torch.cdist(a[:20], b, 1).topk(10, largest=False).values, 20 / len(x))}
            yield search_case(
                f"{label}, cityblock", x, y, lambda: gp.knn(x, y, "cityblock", k=10), theirs, 10, "cityblock"
            )


def gradient_cases():
    (_, a), (_, b) = rows(1500, 64, seed=0), rows(1500, 64, seed=1)
    yield torch_case(
        "p = 1", (a, b), lambda x, y: gp.cdist(x, y, "cityblock"), "torch.cdist", lambda x, y: torch.cdist(x, y, 1), 10
    )


def cases():
    yield from matrix_cases()
    yield from table_cases()
    yield from search_cases()
    yield from gradient_cases()
