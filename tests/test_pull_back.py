"""The backward kernels, on plain arrays: against finite differences of the forward ones, and against formulas."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
from backends import require
from references import soergel

import gpuprox as gp
from gpuprox._backends.cpu.backend import Cpu
from gpuprox._backends.gradients import Gradients, Wanted, can_pull_back, pull_back
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.compose import Dtypes, Specialization, programs_of
from gpuprox._compiler.reductions import Condensed, Matrix, Paired
from gpuprox._inputs.arrays import to_host
from gpuprox._inputs.limits import Limits
from gpuprox.measure import keywords_of

CPU = Cpu()
ROWS = Wanted(True, True, False, ())
OWN_MEASURES = [
    soergel,
    gp.Measure(
        "sum_and_max",
        term=lambda xp, a, b: (xp.exp(a - b), xp.abs(a - 2 * b)),
        reduce=("sum", "max"),
        finish=lambda xp, total, largest: xp.log1p(total) * largest,
    ),
    gp.Measure("root_of_max", lambda xp, a, b: (a - b) ** 2, "max", finish=lambda xp, top: xp.sqrt(top)),
    gp.Measure("capped", lambda xp, a, b: (a - b) ** 2, finish=lambda xp, total: xp.sqrt(xp.clip(total, max=0.02))),
    gp.Measure("by_position", term=lambda xp, a, b: (a - b) ** 2 * a[..., 1] + b[..., 0] * a),
    gp.Measure("linear", term=lambda xp, a, b: a - 3 * b, finish=lambda xp, total: total**2),
    gp.Measure("soft", lambda xp, a, b, *, s: xp.tanh(s * (a - b) ** 2), parameters={"s": 0.7}),
]
MEASURES = {name: measure for name, measure in gp.measures().items() if measure.reads in ("numbers", "mixed")}
MEASURES |= {measure.name: measure for measure in OWN_MEASURES}


def job_of(name, x, y, w=None, *, omit=False, similarity=False, needs_gradients=False, compiled=False, **parameters):
    """A job on these rows as they are, as if they had been prepared."""
    measure, dtype = MEASURES[name], x.dtype.name
    operands = {} if w is None else {"w": w}
    fitted = {"_scale": np.linspace(0.5, 3, x.shape[-1]), "_floor": np.full(x.shape[-1], -np.inf)}
    operands |= {key: row for key, row in fitted.items() if key in keywords_of(measure.term)}
    parameters = {**measure.parameters, **parameters}
    known = tuple((key, value if compiled else None) for key, value in parameters.items())
    dtypes = Dtypes(dtype, dtype, dtype)
    programs = programs_of(Specialization(measure, dtypes, known, tuple(operands), omit, needs_gradients))
    columns = np.stack(list(operands.values()), axis=-2).astype(dtype) if operands else None
    scalars = {"width": float(x.shape[-1]), "underflow_from": 0.0}
    scalars["underflow_below"] = 1024 * float(np.finfo(dtype).tiny / np.finfo(dtype).eps)
    scalars |= {f"parameter {key}": value for key, value in parameters.items()}

    def rows(values):
        plain = Rows(values)
        return CPU.map_rows(Job(programs.row_stat, plain, plain)) if programs.row_stat else plain

    x_rows = rows(x)
    return Job(
        programs.similarity if similarity else programs.distance,
        x_rows,
        x_rows if y is x else rows(y),
        columns,
        scalars,
    )


class Engine(NamedTuple):
    backend: object
    asarray: object

    def gradients(self, job, cotangent, kind=Matrix, wanted=ROWS):
        def moved(array):
            return None if array is None else self.asarray(array)

        assert can_pull_back(job.program)
        result = CPU.run(job, kind())
        x = Rows(*map(moved, job.x))
        y = x if job.x is job.y else Rows(*map(moved, job.y))
        job = job._replace(x=x, y=y, column_operands=moved(job.column_operands))
        # The simulator is slow to compile, but a maximum is found again by equality, and so must be its own.
        has_max = any(reduction.op == "max" for reduction in job.program.reductions)
        result = self.backend.run(job, kind()) if has_max else moved(result)
        *arrays, scalars = pull_back(self.backend, job, kind, result, moved(np.asarray(cotangent)), wanted)
        arrays = [None if array is None else to_host(array) for array in arrays]
        return Gradients(*arrays, {name: to_host(value) for name, value in scalars.items()})


def engine_of(named):
    if named.name != "cupy":
        return Engine(CPU, np.asarray)
    from gpuprox._backends.cuda.backend import backend_on

    return Engine(backend_on(None), named.asarray)


@pytest.fixture
def kernels(fused):
    return engine_of(fused)


def check_by_differences(kernels, job, rng, kind=Matrix, rows_only=False):
    """Each gradient must give the slope of the loss along random directions."""
    cotangent = rng.normal(size=CPU.run(job, kind()).shape)
    names = [name for name in job.program.scalar_names if not name.startswith("underflow")]
    wanted = ROWS if rows_only else Wanted(True, True, job.column_operands is not None, tuple(names))
    got = kernels.gradients(job, cotangent, kind, wanted)

    def check(gradient, value, job_with):
        assert gradient.shape == np.shape(value) and gradient.dtype == job.program.compute_dtype
        for _ in range(2):
            direction = rng.normal(size=gradient.shape)
            above, below = (CPU.run(job_with(value + step * direction), kind()) for step in (1e-7, -1e-7))
            slope = np.nansum(cotangent * (above - below)) / 2e-7
            np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=1e-5, atol=1e-5)

    check(got.x, job.x.values, lambda x: job._replace(x=job.x._replace(values=x)))
    check(got.y, job.y.values, lambda y: job._replace(y=job.y._replace(values=y)))
    if wanted.column_operands:
        check(got.column_operands, job.column_operands, lambda columns: job._replace(column_operands=columns))
    for name in wanted.scalars:
        check(got.scalars[name], job.scalars[name], lambda s, name=name: job._replace(scalars=job.scalars | {name: s}))


def rows_for(rng, name, *shape):
    if name in ("haversine", "great_circle"):
        return rng.uniform(-1, 1, (*shape[:-1], 2)) * [1.5, 3]
    rows = rng.uniform(0.1, 1, shape)
    return rows / rows.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("name", MEASURES)
def test_every_measure(kernels, rng, name):
    x, y = rows_for(rng, name, 13, 19), rows_for(rng, name, 35, 19)
    options = {"p": 1.7} if name == "minkowski" else {}
    check_by_differences(kernels, job_of(name, x, y, **options), rng, rows_only=True)


WEIGHTED = [name for name, measure in MEASURES.items() if {"w", "omit"} <= measure.accepts]


@pytest.mark.parametrize(
    ("name", "omit", "needs_gradients"),
    [
        *((name, True, False) for name in WEIGHTED),
        *((name, omit, True) for name in ("euclidean", "chebyshev", "cosine", "gower") for omit in (False, True)),
    ],
)
@pytest.mark.sampled(8)
def test_every_operand_with_missing_values(rng, name, omit, needs_gradients):
    x, y = rows_for(rng, name, 7, 9), rows_for(rng, name, 18, 9)
    x[1, 4] = y[2, 5] = y[3] = np.nan
    options = {"p": 1.7} if name == "minkowski" else {}
    job = job_of(name, x, y, rng.uniform(0.5, 1, 9), omit=omit, needs_gradients=needs_gradients, **options)
    check_by_differences(Engine(CPU, np.asarray), job, rng)


@pytest.mark.parametrize("name", [name for name, measure in MEASURES.items() if measure.similarity])
def test_every_similarity(rng, name):
    x, y = rows_for(rng, name, 7, 9), rows_for(rng, name, 18, 9)
    check_by_differences(Engine(CPU, np.asarray), job_of(name, x, y, similarity=True), rng)


@pytest.mark.parametrize(("name", "options"), [("minkowski", {"p": 1.7}), ("cityblock", {"omit": True})])
def test_weights_and_scalars(kernels, rng, name, options):
    x, y = rng.normal(size=(5, 6)), rng.normal(size=(7, 6))
    x[1, 2] = np.nan if "omit" in options else 0
    check_by_differences(kernels, job_of(name, x, y, rng.uniform(0.5, 1, 6), **options), rng)


@pytest.mark.parametrize("memory", [2**12, 2**28])
@pytest.mark.parametrize(
    ("kind", "x_shape", "y_shape"),
    [
        (Matrix, (2, 1, 5), (3, 9)),
        (Matrix, (3, 11), (4,)),
        (Paired, (2, 21), (21,)),
        (Condensed, (2, 12), None),
    ],
)
def test_kinds_batches_and_blocks(kernels, rng, kind, x_shape, y_shape, memory):
    x = rng.normal(size=(*x_shape, 17))
    y = rng.normal(size=(*y_shape, 17)) if y_shape else x
    job = job_of("euclidean", x, y, rng.uniform(0.5, 1, (*x_shape[:-1], 17)))
    check_by_differences(kernels, job._replace(limits=Limits(memory)), rng, kind)


@pytest.mark.parametrize("kind", [Paired, Condensed])
def test_columns_picked_by_position(rng, kind):
    x, y = rows_for(rng, "haversine", 2, 2, 250, 2)
    job = job_of("haversine", x, y if kind is Paired else x)
    check_by_differences(Engine(CPU, np.asarray), job, rng, kind)


def by_torch(x, y, cotangent, p):
    torch = require("torch")
    x, y = (torch.tensor(rows, dtype=torch.float64, requires_grad=True) for rows in (x, y))
    distances = torch.linalg.vector_norm(x[:, None] - y, p, dim=-1)
    return [part.numpy() for part in torch.autograd.grad(distances, (x, y), torch.tensor(cotangent).double())]


def check_norm(kernels, x, y, cotangent, p, memory=2**28):
    name = {1: "cityblock", 2: "euclidean", np.inf: "chebyshev"}.get(p)
    job = job_of(name, x, y) if name else job_of("minkowski", x, y, p=p, compiled=True)
    got = kernels.gradients(job._replace(limits=Limits(memory)), cotangent)
    for gradient, expected in zip(got, by_torch(x, y, cotangent, p)):
        assert gradient.dtype == x.dtype
        np.testing.assert_allclose(gradient, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
def test_far_from_the_origin_with_equal_rows_and_ties(kernels, rng, p):
    x, y = (30000 + rng.integers(0, 9, (n, 37)).astype("float32") / 8 for n in (21, 300))
    y[:5] = x[:5]
    check_norm(kernels, x, y, rng.normal(size=(300, 21)).astype("float32").T, p)
    check_norm(kernels, x[:3], y, rng.normal(size=(3, 300)), p, memory=2**12)


@pytest.mark.parametrize("width", [1, 37, 4100])
def test_vector_widths(on_cpu, rng, width):
    x, y = (rng.normal(size=(n, width)).astype("float32") for n in (7, 131))
    check_norm(engine_of(on_cpu), x, y, rng.normal(size=(7, 131)).astype("float32"), 2)


@pytest.mark.parametrize(("p", "unit"), [(17, 100), (17, 40), (17, 1e-4), (2, 1e20), (2, 1e-25)])
@pytest.mark.parametrize("cotangent", [1, 1e-9])
def test_overflow_and_underflow(kernels, p, unit, cotangent):
    x, y = np.float32([[3 * unit, 4 * unit], [0, 0]]), np.float32([[0, 0]])
    check_norm(kernels, x, y, np.full((2, 1), cotangent, "float32"), p)


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("euclidean", (1e30, 1e-30)),
        ("sqeuclidean", (1e18, 1e-17)),
        ("tanimoto", (1e25, 1e-25)),
        ("braycurtis", (1e36, 1e-33)),
        ("seuclidean", (1e25, 1e-25)),
    ],
)
def test_repaired_pairs_agree_with_float64(rng, name, units):
    on_cpu, wanted = Engine(CPU, np.asarray), Wanted(True, True, True, ())
    cotangent, w = rng.normal(size=(4, 4)), rng.uniform(0.5, 1, 5)
    for unit in units:
        rows = (unit * rng.uniform(0, 1, (2, 4, 5))).astype("float32")
        got = on_cpu.gradients(job_of(name, *rows, w), cotangent, wanted=wanted)
        expected = on_cpu.gradients(job_of(name, *rows.astype("float64"), w), cotangent, wanted=wanted)
        for first, second in zip(got[:3], expected[:3]):
            np.testing.assert_allclose(first, second, atol=1e-5 * abs(second).max())


@pytest.mark.parametrize("name", [name for name, measure in MEASURES.items() if "zero_diagonal" in measure.axioms])
def test_zero_at_zero_distance(rng, name):
    x = rows_for(rng, name, 6, 5).astype("float32")
    options = {"p": 0.7} if name == "minkowski" else {}
    got = Engine(CPU, np.asarray).gradients(job_of(name, x, x, **options), np.eye(6))
    assert not np.any(got.x + got.y)


def test_cosine_of_rows_with_themselves(kernels, rng):
    x = rng.normal(size=(2, 9, 5))
    x[:, 1] = x[:, 0] + 1e-3
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    check_by_differences(kernels, job_of("cosine", x, x, similarity=True), rng)


def test_a_nan_pair_poisons_nothing(kernels, rng):
    x, y = rng.normal(size=(2, 5, 17))
    expected = by_torch(x[1:], y, np.ones((4, 5)), 2)
    x[0, 3] = np.nan
    got = kernels.gradients(job_of("euclidean", x, y), np.arange(5)[:, None] > 0)
    assert not got.x[0].any()
    np.testing.assert_allclose(got.x[1:], expected[0])
    np.testing.assert_allclose(got.y, expected[1])


def test_no_pairs_and_nothing_wanted(kernels):
    job = job_of("euclidean", np.ones((0, 3)), np.ones((4, 3)))
    got = kernels.gradients(job, 1.0, wanted=Wanted(False, True, False, ("width",)))
    assert got.x is None and got.y.tolist() == [[0] * 3] * 4 and got.scalars == {"width": 0}


def test_threads_change_no_bit_and_memory_is_kept(rng):
    x, y = rng.normal(size=(2, 1500, 40)).astype("float32")
    job = job_of("euclidean", x, y)
    result, one = CPU.run(job, Matrix()), np.ones((), "float32")

    def gradients(threads):
        return pull_back(CPU, job._replace(limits=Limits(2**22, threads)), Matrix, result, one, ROWS)[:2]

    alone = gradients(1)
    tracemalloc.start()
    together = gradients(3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(alone, together)
    assert peak < 2**22


def test_codes_have_no_gradient():
    programs = programs_of(Specialization(gp.measures()["hamming"], Dtypes("float64", "int64", "float64")))
    assert not can_pull_back(programs.distance)
