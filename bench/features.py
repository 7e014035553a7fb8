"""200,000 rows of 64 float32 attributes, against scikit-learn's defaults."""

import numpy as np

from bench.harness import Case, Part, agree, peer
from gpuprox.features import PCA, Discretizer, Standardizer, select

preprocessing, decomposition, selection = (
    peer(f"sklearn.{name}") for name in ("preprocessing", "decomposition", "feature_selection")
)


def cases():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200_000, 64), "float32") * np.linspace(1, 8, 64, dtype="float32")
    theirs = {"scikit-learn": lambda: preprocessing.StandardScaler().fit_transform(x)}
    yield Case("standardizing", lambda: Standardizer().fit_transform(x), theirs, 2)

    theirs = {"scikit-learn": lambda: preprocessing.KBinsDiscretizer(encode="ordinal").fit_transform(x)}
    yield Case(
        "equal-frequency bins",
        lambda: Discretizer().fit_transform(x),
        theirs,
        2,
        agree=lambda a, b: agree((a != b).mean(), 0.0),
    )

    far = x + 10_000
    variances = np.linalg.eigvalsh(np.cov(far.T))[:-11:-1]
    yield Case(
        "PCA to 10, far from the origin",
        lambda: PCA(10).fit_transform(far),
        {"scikit-learn": lambda: (decomposition.PCA(10).fit_transform(far), None)[1]},  # its answer is wrong here
        1,
        lambda got: agree(got.var(0, ddof=1, dtype=float), variances, 1e-5),
    )

    y = x[:, 1] + x[:, 2] > 0
    theirs = {"scikit-learn": Part(lambda: np.argsort(-selection.mutual_info_classif(x[:, :4], y))[:2], 4 / 64)}
    yield Case(
        "a mutual-information filter, k = 10",
        lambda: select(x, y, 10),
        theirs,
        20,
        agree=lambda a, b: agree(np.sort(a[:2]), np.sort(b)),
    )
