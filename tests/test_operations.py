"""The table of operations, against NumPy and against each backend."""

import inspect

import numpy as np
import pytest

from gpuprox._backends.dispatch import choose_route
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.ops import C_FUNCTIONS, OPS, Kind, Nan, UnsupportedOperationError
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix

FUNCTIONS = {name: getattr(np, name) for name, op in OPS.items() if op.kind is Kind.ELEMENTWISE and hasattr(np, name)}
del FUNCTIONS["where"]  # the fuzzer covers choices
FUNCTIONS["multiply_add"] = lambda a, b, c: a * b + c
NUMERIC = [name for name in FUNCTIONS if not OPS[name].is_boolean]


def arguments_of(name):
    """Values in the function's domain, away from its kinks and steps."""
    function = FUNCTIONS[name]
    count = 1 if name == "round" else getattr(function, "nin", None) or len(inspect.signature(function).parameters)
    values = np.array([[0.3, 0.7], [0.9, 0.2], [0.4, 0.6]]) + (name == "acosh")
    return list(values[:count])


@pytest.mark.parametrize("name", NUMERIC)
def test_derivatives(name):
    function, arguments, derivative = FUNCTIONS[name], arguments_of(name), OPS[name].derivative
    partials = derivative(np, function(*arguments), *arguments) if derivative else [0] * len(arguments)
    assert len(partials) == len(arguments)
    for k, partial in enumerate(partials):
        above, below = ([a + step * (j == k) for j, a in enumerate(arguments)] for step in (1e-6, -1e-6))
        np.testing.assert_allclose((function(*above) - function(*below)) / 2e-6, partial, rtol=1e-6, atol=1e-9)


def test_derivatives_of_choices_and_reductions():
    terms = np.array([1.0, 3, 2])
    assert OPS["sum"].derivative(np, 6, terms) == (1,)
    assert OPS["max"].derivative(np, 3, terms)[0].tolist() == [0, 1, 0]
    for name in ("where", "repair"):
        assert OPS[name].derivative(np, 5, True, 5, 7) == (0, 1, 0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_rules_and_commutativity(name):
    function, op, count = FUNCTIONS[name], OPS[name], len(arguments_of(name))
    grids = np.meshgrid(*[[-np.inf, -1, 0, 0.5, 1, np.inf, np.nan]] * count)
    with np.errstate(all="ignore"):
        results, exchanged = function(*grids), function(*grids[::-1])
    with_nan = results[np.isnan(grids).any(axis=0)]
    assert op.is_boolean == (results.dtype == bool)
    assert op.nan is not Nan.SPREADS or np.isnan(with_nan).all()
    assert op.nan is not Nan.GIVES_FALSE or not with_nan.any()
    assert not op.is_commutative or np.array_equal(results, exchanged, equal_nan=True)


def matrix_of(engine, program, x, y):
    x, y = engine.asarray(x), engine.asarray(y)
    backend = choose_route({"X": x}).backend
    return engine.home(backend.run(Job(program, Rows(x), Rows(y)), Matrix()))


@pytest.mark.parametrize("name", NUMERIC)
def test_a_backend_computes_an_operation_or_raises(engine, name):
    first, *others = arguments_of(name)
    program = Program([node("sum", node(name, X, *[Y] * len(others)))], "float64", "float64")
    x, y = first[:, None], np.array([[0.9], [0.2]])
    if choose_route({"X": engine.asarray(x)}).backend.supports(name):
        answer = FUNCTIONS[name](x, *[y.T] * len(others)) + 0 * y.T
        np.testing.assert_allclose(matrix_of(engine, program, x, y), answer, rtol=1e-14)
    else:
        assert OPS[name].kind is Kind.INTERNAL
        with pytest.raises(UnsupportedOperationError, match=name):
            matrix_of(engine, program, x, y)


@pytest.mark.parametrize("name", sorted(C_FUNCTIONS))
def test_the_c_library_has_each_function_in_float32(on_cpu, name):
    first, *others = arguments_of(name)
    program = Program([node("sum", node(name, X, *[Y] * len(others)))], "float32", "float32")
    x, y = np.float32(first[:, None]), np.float32([[0.9]])
    np.testing.assert_allclose(matrix_of(on_cpu, program, x, y), FUNCTIONS[name](x, *[y] * len(others)), rtol=1e-6)


@pytest.mark.parametrize(("name", "answer"), [("common_bits", 2), ("byte_dot", 7 * 13)])
def test_reductions_of_integers(engine, name, answer):
    order = 0 if name == "byte_dot" else None
    program, x, y = Program([node(name, X, Y, value=order)], "float32", "int32"), *np.zeros((2, 1, 16), "int32")
    x[0, 0], y[0, 0] = 7, 13
    if choose_route({"X": engine.asarray(x)}).backend.supports(name):
        assert matrix_of(engine, program, x, y) == answer
    else:
        with pytest.raises(UnsupportedOperationError, match=name):
            matrix_of(engine, program, x, y)
