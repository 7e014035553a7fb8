"""Inputs on which other tools go wrong."""

import numpy as np
import pytest
from backends import require
from references import MEASURES, OPTIONS, TOLERANCE, close, expected, sample

import gpuprox as gp

single = np.float32
POINTS = np.array([[0.0, 0], [2, 1], [1, 3], [4, 2], [3, 5]])


def relative(got, answer, tolerance=1e-5):
    np.testing.assert_allclose(got, answer, rtol=tolerance, atol=0)


def test_far_from_the_origin(each, rng):
    x = single(np.vstack([[30000, 30000], [30003, 30004], rng.random((40, 2))]))
    assert each.cdist(x)[0, 1] == 5
    assert each.cdist([1.8e9], [1.8e9 + 9]) == 9


def test_integers_that_no_float_holds(eager):
    x = 2**62 + np.array([[0, 1, 1], [3, 5, 1]])
    assert eager.pdist(x) == 5
    assert eager.pdist(x, "hamming") == 2 / 3
    close(eager.cdist(x[0], [1, 2, 2], "correlation"), 0)


@pytest.mark.parametrize("width", [4000, 300_001])
@pytest.mark.parametrize("name", ["cityblock", "euclidean"])
def test_wide_rows_do_not_drift(engine, name, width):
    width = min(width, 20_001) if engine.name == "cupy" else width
    step = float(single(0.1))
    got = engine.cdist(np.full((2, width), step, single), np.zeros((3, width), single), name)
    relative(got, step * width ** (1 if name == "cityblock" else 0.5), 2e-6)


@pytest.mark.second_gpu
def test_no_overflow_or_underflow(eager):
    relative(eager.cdist([300.0, 400], [0.0, 0], "minkowski", p=150), 400, 1e-12)
    for size in (1e20, 1e-25, 1e37, 1e-37):
        x, y = single([3, 4]) * single(size), single([4, 3]) * single(size)
        relative(eager.cdist(x, 0 * x), 5 * size)
        relative(eager.cdist(x, 0 * x, "minkowski", p=3), 91 ** (1 / 3) * size)
        relative(eager.cdist(x, 0 * x, "seuclidean", V=[4, 4]), 2.5 * size)
        relative(eager.similarity(x, y), 0.96)
        relative(eager.similarity(x, y, "tanimoto"), 24 / 26)
        relative(eager.similarity(x, y, "correlation"), -1)
        relative(eager.cdist(x, y, "braycurtis"), 1 / 7)
        relative(eager.cdist(x, y, "hellinger"), expected("hellinger", [[3, 4]], [[4, 3]])[0, 0])
    relative(eager.cdist(single([3e38]), single([1e38]), "canberra"), 0.5)
    relative(eager.cdist(single([3e38, 3e38]), single([1e38, 3e38]), "braycurtis"), 0.2)


@pytest.mark.parametrize(
    ("real", "size"), [("float32", 3e38), ("float32", 1e38), ("float32", 2e-38), ("float64", 8e307)]
)
def test_ranges_at_the_ends_of_the_dtype(eager, real, size):
    """The reciprocal of such a range is subnormal, or close to overflow."""
    x = np.array([[-size, 0], [size, 1], [0, 2]], real)
    relative(eager.pdist(x, "gower"), [0.75, 0.75, 0.5])
    relative(eager.pdist(x, "seuclidean"), np.sqrt([5, 5, 2]))


@pytest.mark.parametrize("name", ["canberra", "braycurtis", "cosine", "correlation", "kl_divergence", "hellinger"])
def test_rows_whose_differences_are_subnormal(fused, name, rng):
    x = single(rng.uniform(4e-38, 6e-38, (5, 9)))
    close(fused.cdist(x, None, name), expected(name, x * 2.0**100, x * 2.0**100), "float32", 10)


def test_underflow_is_repaired_among_many_duplicates(engine):
    x = np.zeros((260, 2), single)
    assert not engine.cdist(x).any()
    x[77] = 3e-25, 4e-25
    relative(engine.cdist(x)[77, :77], 5e-25)


@pytest.mark.parametrize("name", MEASURES)
def test_a_pair_does_not_depend_on_its_company(name, rng):
    x, y, options = sample(rng, name, 1100, 37, "float32"), sample(rng, name, 150, 37, "float32"), OPTIONS.get(name, {})
    among = gp.cdist(x, y, name, **options)
    assert (gp.cdist(x[700], y, name, **options) == among[700]).all()
    assert (gp.cdist(np.asfortranarray(x), y, name, threads=1, **options) == among).all()
    assert (gp.cdist(x, y, name, threads=3, memory=40_000, **options) == among).all()
    assert (gp.paired_distances(x[:150], y, name, **options) == among.diagonal()).all()


@pytest.mark.parametrize("width", [37, 300])
@pytest.mark.parametrize("name", ["euclidean", "canberra", "cosine", "jensenshannon", "jaccard"])
def test_paired_distances_are_the_diagonal(fused, name, width, rng):
    x, y = (sample(rng, name, 20, width, "float32") for _ in range(2))
    assert (fused.paired_distances(x, y, name) == fused.cdist(x, y, name).diagonal()).all()


def test_products_are_rounded_before_they_are_subtracted(eager, real, rng):
    """A compiler that fused a·c − b·c would leave the rounding of one product, where a = b."""
    scaled = gp.Measure("scaled", lambda xp, a, b: xp.abs(a * 0.1 - b * 0.1))
    x = rng.random((5, 9)).astype(real)
    assert not eager.cdist(x, x.copy(), scaled).diagonal().any()
    assert not eager.paired_distances(x, x.copy(), scaled).any()


def test_dtypes(each):
    assert each.cdist(np.uint8([10, 200]), np.uint8([40, 160])) == 50
    for given, result in [("float16", "float32"), ("float32", "float32"), ("int32", "float64"), ("bool", "float64")]:
        if (each.name, given) != ("strict", "float16"):
            assert each.cdist(np.eye(2, dtype=given)).dtype == result
    assert each.cdist(np.eye(2), dtype="float32").dtype == "float32"
    assert each.cdist([1.0], [1 + 1e-12], "hamming", dtype="float32") == 1


def test_a_device_with_no_float64():
    xp = require("array_api_strict")
    x = xp.asarray(POINTS.astype("int32"), device=xp.Device("no_float64"))
    for name in ("euclidean", "hamming", "mahalanobis", "spearman", "gower"):
        got = gp.cdist(x[1:, :], None, name, w=None if name == "mahalanobis" else [1.0, 2.0])
        assert got.dtype == xp.float32 and got.device == x.device


@pytest.mark.parametrize("name", ["euclidean", "cosine", "jaccard", "hamming", "gower", "mahalanobis"])
def test_layouts(name, rng, tmp_path):
    x = sample(rng, name, 30)
    np.save(tmp_path / "x.npy", x)
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"." + x.tobytes(), offset=1).reshape(x.shape)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    answer = gp.cdist(x.copy(), None, name)
    for held in (np.asfortranarray(x), x[::-1, ::-1].copy()[::-1, ::-1], frozen, x.astype(">f8"), mapped, unaligned):
        assert (gp.cdist(held, None, name) == answer).all()
        assert (held == x).all()


@pytest.mark.second_gpu
def test_nan(each):
    assert np.isnan(each.cdist([np.nan, 2], [7.0, 5], "chebyshev"))
    assert each.cdist([np.nan, 2], [7.0, 5], "chebyshev", nan_policy="omit") == 3
    close(each.similarity([1.0, 2, 100], [1, 2, np.nan], nan_policy="omit"), 1)
    assert np.isnan(each.cdist([np.nan, 2], [7, np.nan], nan_policy="omit"))


def test_masked_values_are_missing():
    x = np.ma.masked_equal([[9, 2], [7, 5]], 9)
    assert np.isnan(gp.pdist(x, "chebyshev")) and gp.pdist(x, "chebyshev", nan_policy="omit") == 3


def test_a_column_without_weight_is_ignored(each):
    assert each.cdist([np.nan, np.inf, 2], [1.0, 1, 5], w=[0, 0, 1]) == 3


@pytest.mark.parametrize("policy", ["propagate", "omit"])
@pytest.mark.parametrize(("name", "value"), [("cosine", 0), ("correlation", 0.1), ("jensenshannon", 0)])
def test_undefined_rows_warn_once(eager, name, value, policy):
    x = np.array([[1, 2, 4], [value] * 3, [3, 1, 2], [value] * 3], float)
    with pytest.warns(RuntimeWarning, match="rows 1 and 3 of X; row 1 of Y") as caught:
        got = eager.cdist(x, x[:3], name, nan_policy=policy)
    assert len(caught) == 1
    assert (np.isnan(got) == np.logical_or.outer([0, 1, 0, 1], [0, 1, 0])).all()


@pytest.mark.parametrize("name", ["jaccard", "dice", "tanimoto", "braycurtis", "canberra", "sokalsneath", "tversky"])
def test_empty_sets_are_equal(each, name):
    assert each.cdist([0.0, 0], [0.0, 0], name) == 0


def test_centring_loses_nothing(each):
    x = np.array([0.0, 1, 1, 0, 1])
    close(each.similarity(x, 2**52 + x, "correlation"), 1)


def test_fits_use_the_reference_alone(each):
    for queries in ([[1.0, 1]], [[1.0, 1], [90, -70]]):
        assert each.cdist(queries, POINTS, "mahalanobis")[0, 0] == pytest.approx(0.676123, abs=1e-6)


def test_units_and_singular_covariances(eager, real):
    dependent = np.column_stack([POINTS, POINTS @ [0.1, 0.7]]).astype(real)
    assert eager.pdist((POINTS * [1e-6, 1e6]).astype(real), "mahalanobis")[0] == pytest.approx(1.27055, abs=1e-5)
    assert eager.pdist(dependent, "mahalanobis", allow_singular=True)[0] == pytest.approx(1.27055, abs=1e-5)
    with pytest.raises(ValueError, match=r"singular.*columns 0, 1 and 2"):
        eager.pdist(dependent, "mahalanobis")
    steady = np.column_stack([POINTS, np.full(5, 7.1)]).astype(real)
    usual, jump = eager.mahalanobis(np.array([[2, 2, 7.1], [2, 2, 7.2]], real), steady, allow_singular=True)
    assert usual < 1 and jump > 1000


def test_divergences_are_never_negative(each):
    p = np.array([0.1, 0.2, 0.7])
    near = p + np.arange(1, 101)[:, None] * 1e-11 * np.array([1, -1, 0])
    for name in ("jensenshannon", "hellinger", "kl_divergence"):
        got = each.cdist(p, near, name)
        assert got.min() >= 0 and got.max() < 1e-6
    assert each.cdist([0.5, 0.5], [1.0, 0], "kl_divergence") == np.inf


def test_negative_mass_raises(eager):
    with pytest.raises(ValueError, match="negative mass"):
        eager.cdist([[0.5, -0.1]], metric="jensenshannon")


def test_great_circle_at_the_poles_and_across_the_date_line(eager, real):
    kilometres_per_degree = 6371.0088 * np.pi / 180
    step = 2.0**-16  # the least that float32 holds near 180
    x = np.array([[90, 10], [0, 180 - step], [0, 180], [0, 360 - 2 * step], [-90 + step, 0], [90, 0]], real)
    y = np.array([[90, -170], [0, 2 * step - 180], [0, -180], [0, step], [-90 + step, 180], [-90, 33]], real)
    degrees = np.array([0, 3 * step, 0, 3 * step, 2 * step, 180])
    relative(eager.paired_distances(x, y, "great_circle"), kilometres_per_degree * degrees, TOLERANCE[real])


def test_great_circle_names_the_cause_of_a_bad_latitude():
    with pytest.raises(ValueError, match=r"latitude beyond ±90.*Swap the columns"):
        gp.cdist([[151.2, -33.9], [2.35, 48.86]], "great_circle")
    with pytest.warns(UserWarning, match="longitudes beyond ±360"):
        gp.cdist([[0, 9999], [0, 0]], "great_circle")


def test_haversine_near_the_antipode(eager):
    relative(eager.cdist(single([0.5, 0]), single([-0.5003, np.pi]), "haversine"), np.pi - 0.0003, 1e-6)


DIFFERENTIABLE = [name for name in MEASURES if gp.measures()[name].reads in ("numbers", "mixed") and name != "spearman"]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name, rng):
    torch, jax = require("torch"), require("jax")
    x, options = sample(rng, name, 7, 3) + 0.01, OPTIONS.get(name, {})
    z = torch.tensor(x, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: gp.pdist(z, name, **options), z, fast_mode=True)
    z.data[1] = z.data[0]
    gp.cdist(z, None, name, **options).sum().backward()
    assert torch.isfinite(z.grad).all()
    close(jax.jit(jax.grad(lambda z: gp.cdist(z, None, name, **options).sum()))(z.detach().numpy()), z.grad, scale=1e4)


@pytest.mark.parametrize("name", ["euclidean", "cityblock", "chebyshev", "minkowski", "canberra"])
def test_gradient_is_zero_at_zero_distance(name):
    torch, jax = require("torch"), require("jax")
    x = np.array([[1.0, 0, 2]])
    z = torch.tensor(x, requires_grad=True)
    gp.cdist(z, z.detach(), name, **OPTIONS.get(name, {})).sum().backward()
    assert not z.grad.any()
    assert not jax.grad(lambda z: gp.cdist(z, jax.numpy.asarray(x), name, **OPTIONS.get(name, {})).sum())(x).any()


def test_gradients_reach_weights_and_pass_gaps():
    torch = require("torch")
    w, z = torch.tensor([1.0, 2], requires_grad=True), torch.tensor([[0.0, 1], [3, 5], [np.nan, 2]], requires_grad=True)
    gp.pdist(z[:2].detach(), "cityblock", w=w).sum().backward()
    assert w.grad.tolist() == [3, 4]
    gp.pdist(z, nan_policy="omit").sum().backward()
    assert torch.isfinite(z.grad).all()


def test_a_result_that_cannot_fit_is_refused():
    x = np.zeros((10_000_000, 1), single)
    for function in (gp.cdist, gp.pdist):
        with pytest.raises(MemoryError, match=r"GiB.*knn"):
            function(x)


@pytest.mark.filterwarnings("ignore:cosine is NaN")
@pytest.mark.parametrize(("name", "odd"), [("gower", np.nan), ("euclidean", np.nan), ("cosine", 0)])
def test_an_unusable_row_spoils_no_gradient(name, odd):
    z = require("torch").tensor([[1.0, 2], [2, 1], [odd, 0], [3, 5]], requires_grad=True)
    gp.cdist(z, None, name)[0, 1].backward()
    assert z.grad.isfinite().all() and z.grad.any()


@pytest.mark.parametrize("option", ["VI", "cov"])
def test_an_identity_matrix_can_be_learnt(option):
    torch = require("torch")
    matrix = torch.eye(2, requires_grad=True)
    gp.pdist(torch.tensor([[0.0, 0], [1, 2]]), "sqmahalanobis", **{option: matrix}).sum().backward()
    close(matrix.grad, np.outer([1, 2], [1, 2]) * (1 if option == "VI" else -1), "float32")


@pytest.mark.parametrize("name", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("offset", [0, 3, 30000])
def test_float32_gradients_far_from_the_origin(name, offset, rng):
    torch, x = require("torch"), single(rng.normal(size=(2, 150, 9)) + offset * (name != "cosine"))
    x[:, 1], x[:, 2] = x[:, 0], x[:, 0] * (1 + 1e-5 * (name != "cosine"))
    narrow, wide = (torch.tensor(x, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64))
    got, answer = gp.cdist(narrow, None, name), gp.cdist(wide, None, name)
    np.testing.assert_allclose(got.detach(), answer.detach(), rtol=1e-5, atol=1e-6 * (name != "euclidean"))
    assert (got == got.mT).all()
    got.mean().backward(), answer.mean().backward()
    np.testing.assert_allclose(narrow.grad, wide.grad, rtol=1e-3, atol=1e-6)


def test_bad_values_give_nan_under_jit():
    jax, x = require("jax"), np.array([[0.5, 0.5], [1.5, 1.5], [4, 4]])
    calls = [
        lambda x: gp.pdist(x, w=x[0] - 1),
        lambda x: gp.pdist(x, "mahalanobis"),
        lambda x: gp.pdist(-x, "jensenshannon"),
        lambda x: gp.entropy(counts=-x),
        lambda x: gp.squash(-x),
        gp.joint_entropy,
    ]
    assert [bool(np.isnan(jax.jit(call)(x)).all()) for call in calls] == [True] * len(calls)
