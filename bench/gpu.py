"""On a GPU, against PyTorch on the same card. Matrices are 16,384 by 16,384 in float32."""

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, Timed, agree, cupy, distance, torch
from bench.information import minepy, same_corner
from bench.tables import mixed_table

N = 16_384


def wait():
    cupy.cuda.Device().synchronize()


def at_full_rate(instructions):
    """A stand-in peer that takes as long as these float32 instructions would at the card's clock."""
    card = cupy.cuda.Device().attributes
    lanes = 64 if cupy.cuda.Device().compute_capability in ("70", "75", "80") else 128
    return lambda: Timed(None, instructions / (card["MultiProcessorCount"] * lanes * card["ClockRate"] * 1e3))


def matrix_case(x, y, name, peers, target, label="", **options):
    def check(got):
        answer = distance.cdist(x[::2000].get(), y.get(), name, **options)
        np.testing.assert_allclose(got[::2000].get(), answer, rtol=1e-5, atol=1e-6)

    def same_rows(ours, theirs):
        agree(ours[:64], theirs[:64])

    label = f"{name}{label}, {x.shape[1]} wide"
    return Case(label, lambda: gp.cdist(x, y, name, **options), peers, target, check, same_rows)


def blocked_topk(x, y, p):
    return torch.cat([torch.cdist(part, y, p).topk(10, largest=False).values for part in x.split(1000)])


def whitened_cdist(x, y):
    whitening = torch.linalg.inv(torch.linalg.cholesky(torch.cov(y.T))).T
    return torch.cdist(x @ whitening, y @ whitening)


def cases():
    rng = np.random.default_rng(0)

    def rows(*shape):
        array = cupy.asarray(rng.random(shape, "float32"))
        return array, torch.from_dlpack(array)

    for width in (16, 128, 768):
        (x, a), (y, b), unit = rows(N, width), rows(N, width), torch.nn.functional.normalize
        yield matrix_case(x, y, "euclidean", {"PyTorch": lambda: torch.cdist(a, b)}, 2)
        yield matrix_case(x, y, "cosine", {"PyTorch": lambda: (unit(a) @ unit(b).T).neg_().add_(1)}, 2)
        if width == 128:
            for p in (1, 1.5, 3, np.inf):
                theirs = {"PyTorch": Part(lambda: torch.cdist(a[:2048], b, p), 2048 / N)}
                yield matrix_case(x, y, "minkowski", theirs, 10, f" p = {p}", p=p)
            yield matrix_case(x, y, "cityblock", {"the instruction rate": at_full_rate(2 * N * N * width)}, 0.7)

    (x, a), (y, b) = rows(N, 64), rows(N, 64)
    theirs = {"PyTorch": lambda: whitened_cdist(a, b)}
    yield Case(
        "Mahalanobis", lambda: gp.cdist(x, y, "mahalanobis"), theirs, 2, agree=lambda p, q: agree(p[:64], q[:64])
    )

    frame = mixed_table(rng, N)
    codes = np.column_stack([frame.iloc[:, :12], frame.iloc[:, 12:].map(ord)]).astype("float32")
    on_card, options = cupy.asarray(codes), {"metric": "gower", "kinds": dict.fromkeys(range(12, 20), "nominal")}
    yield Case(
        "Gower", lambda: gp.cdist(on_card, **options), {"our CPU kernel": lambda: gp.cdist(codes, **options)}, 50
    )

    noise = rng.random((1000, 200))
    on_card = cupy.asarray(noise)
    yield Case(
        "MIC, all pairs, n = 1,000", lambda: gp.mic(on_card), {"minepy": minepy(noise, 6)}, 2000, agree=same_corner(6)
    )

    (x, a), (y, b) = rows(10_000, 128), rows(1_000_000, 128)
    for name, p, some, target in (("euclidean", 2, 10_000, 2), ("cityblock", 1, 200, 10)):
        theirs = {"PyTorch": Part(lambda: blocked_topk(a[:some], b, p), some / len(x))}
        yield Case(f"knn {name} in a million", lambda: gp.knn(x, y, name, k=10).distances, theirs, target)
