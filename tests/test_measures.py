"""Every declared measure against an independent answer, and against what it declares of itself."""

import numpy as np
import pytest
from references import MEASURES, OPTIONS, accepting, close, expected, sample, soergel
from scipy.spatial import distance
from sklearn import datasets

import gpuprox as gp


@pytest.mark.parametrize("name", MEASURES)
@pytest.mark.second_gpu
@pytest.mark.on_every_engine
def test_parity(each, name, real, rng):
    x, y = sample(rng, name, 7, real=real), sample(rng, name, 19, real=real)
    got = each.cdist(x, y, name, **OPTIONS.get(name, {}))
    assert got.dtype == real
    close(got, expected(name, x, y, **OPTIONS.get(name, {})), real)


@pytest.mark.parametrize("name", accepting("w"))
def test_weights(engine, name, rng):
    x, y, w = sample(rng, name, 5), sample(rng, name, 9), rng.random(11) * 3
    w[3] = 0
    close(engine.cdist(x, y, name, w=w, **OPTIONS.get(name, {})), expected(name, x, y, w, **OPTIONS.get(name, {})))


@pytest.mark.parametrize("policy", ["propagate", "omit"])
@pytest.mark.parametrize("name", accepting("omit"))
def test_missing_values(engine, name, policy, rng):
    x, y = sample(rng, name, 6, 17), sample(rng, name, 9, 17)
    x[1, 2] = x[1, 16] = x[4, 0] = y[3, 2] = y[8, 9] = np.nan
    options = OPTIONS.get(name, {})
    close(
        engine.cdist(x, y, name, nan_policy=policy, **options), expected(name, x, y, omit=policy == "omit", **options)
    )


@pytest.mark.parametrize("name", [name for name, measure in gp.measures().items() if measure.similarity])
def test_similarity_complements_distance(engine, name, rng):
    x, options = sample(rng, name, 9), OPTIONS.get(name, {})
    got = engine.similarity(x, x.copy(), name, **options)
    close(got, (name != "dot") - expected(name, x, x, **options))
    assert name in ("dot", "russellrao") or (got.diagonal() == 1).all()


@pytest.mark.parametrize("name", MEASURES)
def test_declared_axioms_and_bounds(engine, name, real, rng):
    measure, x = gp.measures()[name], sample(rng, name, 19, real=real)
    x[5] = x[2]
    got = engine.cdist(x, x.copy(), name, **OPTIONS.get(name, {}))
    assert measure.bounds[0] <= got.min() and got.max() <= measure.bounds[1] * (1 + 1e-7)
    if "zero_diagonal" in measure.axioms:
        assert not got.diagonal().any() and got[2, 5] == 0
    if "identity" in measure.axioms:
        assert np.count_nonzero(got == 0) == 19 + 2 or measure.reads == "presence"
    if "symmetric" in measure.axioms:
        assert (got == got.T).all()
    if "triangle" in measure.axioms:
        assert (got[:, None] <= got[:, :, None] + got + 1e-5).all()


CHANGES = {
    "scale": lambda x, y: (3 * x, y),
    "shift": lambda x, y: (x + 5, y),
    "common_scale": lambda x, y: (3 * x, 3 * y),
    "common_shift": lambda x, y: (x + 5, y + 5),
}


@pytest.mark.parametrize("name", sorted(set(MEASURES) - {"haversine", "great_circle"}))
@pytest.mark.filterwarnings("ignore:many Gower terms are capped")
def test_declared_invariances_hold_and_no_others(name, rng):
    x, y, options = sample(rng, name, 6), sample(rng, name, 19), OPTIONS.get(name, {})
    before = gp.cdist(x, y, name, **options)
    holding = {key for key, change in CHANGES.items() if np.allclose(gp.cdist(*change(x, y), name, **options), before)}
    assert holding == gp.measures()[name].invariances


@pytest.mark.parametrize("load", [datasets.load_digits, datasets.load_breast_cancer])
@pytest.mark.parametrize(
    "name", ["euclidean", "cityblock", "chebyshev", "cosine", "correlation", "canberra", "braycurtis", "jensenshannon"]
)
def test_real_data_against_scipy(engine, load, name):
    x = load().data[:70]
    close(engine.pdist(x, name), distance.pdist(x, name))


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, 7, 2.2, 100.3, np.inf])
def test_minkowski_orders(engine, p, real, rng):
    x = rng.normal(size=(9, 5)).astype(real)
    close(engine.cdist(x, x[:4], "minkowski", p=p), distance.cdist(x, x[:4], "minkowski", p=p), real)


@pytest.mark.parametrize("name", accepting("bits"))
def test_bits_and_booleans(engine, name, real, rng):
    x, options = rng.random((9, 77)) < 0.4, {"dtype": real, **OPTIONS.get(name, {})}
    packed, answer = np.packbits(x, axis=1), expected(name, x, x[:5], **OPTIONS.get(name, {}))
    close(engine.cdist(packed, packed[:5], name, bits=77, **options), answer, real)
    packed[::2, -1] |= 7
    with pytest.warns(UserWarning, match="set bits past the first 77 are ignored"):
        close(engine.cdist(packed, packed[:5], name, bits=77, **options), answer, real)
    close(engine.cdist(x, x[:5], name, **options), answer, real)


def test_bits_with_weights(engine, rng):
    x, w = rng.random((6, 20)) < 0.5, rng.random(20)
    close(engine.cdist(np.packbits(x, axis=1), None, "jaccard", bits=20, w=w), expected("jaccard", x, x, w))


def test_own_measure(each, rng):
    x = rng.random((8, 6))
    close(each.cdist(x, None, soergel), abs(x[:, None] - x).sum(-1) / np.maximum(x[:, None], x).sum(-1))


def test_own_measure_with_parameters_and_no_symmetry(engine, rng):
    excess = gp.Measure("excess", lambda xp, a, b, *, slack: a - b - slack, "max", parameters={"slack": 0.25})
    x = rng.random((60, 130))
    close(engine.cdist(x, None, excess, slack=3.3), (x[:, None] - x - 3.3).max(-1))


FUNCTIONS = "exp expm1 log log1p log2 sqrt sin cos tan asin acos atan tanh floor round sign"


@pytest.mark.parametrize("function", [*FUNCTIONS.split(), "pow"])
def test_elementary_functions(fused, function, real, rng):
    x = np.concatenate([rng.normal(size=300), 10 ** rng.uniform(-30, 30, 300), rng.uniform(-85, 85, 300)])
    x = np.concatenate([x, [0, 1, -1, np.inf, -np.inf, np.nan]]).astype(real)[:, None]
    y = np.array([[-1.25], [0], [0.3], [3]], real)
    apply = lambda xp, a, b: getattr(xp, function)(*(a, b)[: 1 + (function == "pow")]) + 0 * b  # noqa: E731
    with np.errstate(all="ignore"):
        answer = np.where(np.isnan(x), np.nan, apply(np, x.astype(float), y.T.astype(float)).astype(real))
    got = fused.cdist(x, y, gp.Measure(function, apply))
    np.testing.assert_allclose(got, answer, rtol=8 * np.finfo(real).eps, atol=np.finfo(real).tiny)


@pytest.mark.parametrize(
    ("term", "named"),
    [
        (lambda xp, a, b: xp.sort(a) - b, "xp.sort"),
        (lambda xp, a, b: a if a > b else b, "`if`"),
        (lambda xp, a, b: np.cumsum(a), "numpy.cumsum"),
        (lambda xp, a, b: (a - b).mean(), r"\.mean"),
    ],
)
def test_untraceable_term_is_named(term, named):
    with pytest.raises(TypeError, match=f"'mine'.*{named}"):
        gp.cdist([[1.0]], metric=gp.Measure("mine", term))


def test_textbook_examples(each):
    points = [[0.0, 2], [2, 0], [3, 1], [5, 1]]
    close(each.pdist(points, "manhattan"), [4, 4, 6, 2, 4, 2])
    close(each.pdist(points, "l2"), np.sqrt([8, 10, 26, 2, 10, 4]))
    close(each.pdist(points, "chebyshev"), [2, 3, 5, 1, 3, 2])
    close(each.cdist([0.5, 0.5], [[0, 1], [1.5, 1.5]], "sqmahalanobis", cov=[[0.3, 0.2], [0.2, 0.3]]), [5, 4])
    x, y = [1, 0, 0, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 1, 0, 0, 1]
    close([each.similarity(x, y, "smc"), each.similarity(x, y, "jaccard")], [0.7, 0])
    x, y = [3, 2, 0, 5, 0, 0, 0, 2, 0, 0], [1, 0, 0, 0, 0, 0, 0, 1, 0, 2]
    close([each.similarity(x, y), each.similarity(x, y, "tanimoto")], [5 / np.sqrt(42 * 6), 5 / 43])
    x, y = [[-3, 6, 0, 3, -6], [3, 6, 0, 3, 6], [1, 1, 0, 0, 0]], [[1, -2, 0, -1, 2], [1, 2, 0, 1, 2], [0, 0, 0, 1, 1]]
    close(each.similarity(x, y, "correlation").diagonal(), [-1, 1, -2 / 3])
