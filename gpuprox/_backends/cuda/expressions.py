"""Trace an elementwise function of arrays into statements of CUDA C.

A measure's program has one float dtype. Here each value has its own dtype, which is the one that NumPy would give it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.cuda import lower
from gpuprox._backends.cuda.intrinsics import C_TYPES

# Those of a measure's program, with these for integers and for values of any dtype.
_EXPRESSIONS = lower.EXPRESSIONS | {
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_right_shift": "{0} >> {1}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "round": "rint({0})",
    "sqrt": "sqrt({0})",
    "log": "log({0})",
}
_CONSTANTS_OF_NUMPY = {*C_TYPES, "isdtype", "iinfo", "finfo", "__array_namespace_info__"}


def c_type(dtype: Any) -> str:
    return C_TYPES[np.dtype(dtype).name]


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        operands = (*others, self) if is_reflected else (self, *others)
        return self.tracer.apply(name, *operands)

    return method


class Value:
    """One element of an array, as a variable of the kernel."""

    device = "cpu"  # which makes NumPy's dtypes the ones that a function may use

    def __init__(self, tracer: Tracer, name: str, dtype: np.dtype) -> None:
        self.tracer = tracer
        self.name = name
        self.dtype = dtype

    def __bool__(self) -> bool:
        raise TypeError("an elementwise function cannot branch on a value: use xp.where")

    __add__ = _operator("add")
    __radd__ = _operator("add", is_reflected=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", is_reflected=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", is_reflected=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", is_reflected=True)
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("less", is_reflected=True)
    __ge__ = _operator("less_equal", is_reflected=True)
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __and__ = _operator("bitwise_and")
    __or__ = _operator("bitwise_or")
    __rshift__ = _operator("bitwise_right_shift")
    __invert__ = _operator("logical_not")  # it is for masks only


class Row(NamedTuple):
    """A row of a `Lookup`. `element` is the code that reads it, with {0} for the place."""

    element: str
    dtype: np.dtype


def _sample(operand: Any) -> Any:
    """What stands for an operand when NumPy is asked for a dtype."""
    return np.empty(0, operand.dtype) if isinstance(operand, Value) else operand


def _code(operand: Any, dtype: np.dtype) -> str:
    if isinstance(operand, Value):
        text = operand.name
    elif isinstance(operand, int):
        text = f"{int(operand)}ll"
    elif math.isfinite(operand):
        text = repr(float(operand))
    else:
        text = f"__longlong_as_double({np.float64(operand).view(np.int64)}ll)"
    return f"(({c_type(dtype)}){text})"


class Tracer:
    """The namespace of a function that is being traced. It owns the statements written so far."""

    def __init__(self) -> None:
        self.statements: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if name in _EXPRESSIONS:
            return partial(self.apply, name)
        if name in _CONSTANTS_OF_NUMPY:
            return getattr(np, name)
        raise AttributeError(f"an elementwise function cannot use xp.{name}")

    def define(self, expression: str, dtype: Any) -> Value:
        name = f"v{len(self.statements)}"
        self.statements.append(f"const {c_type(dtype)} {name} = {expression};")
        return Value(self, name, np.dtype(dtype))

    def apply(self, name: str, *operands: Any) -> Value:
        samples = [_sample(operand) for operand in operands]
        dtype = getattr(np, name)(*samples).dtype
        operand_dtype = np.result_type(*samples, dtype)
        return self.define(_EXPRESSIONS[name].format(*(_code(operand, operand_dtype) for operand in operands)), dtype)

    def where(self, condition: Value, chosen: Any, other: Any) -> Value:
        dtype = np.result_type(_sample(chosen), _sample(other))
        codes = condition.name, _code(chosen, dtype), _code(other, dtype)
        return self.define(_EXPRESSIONS["where"].format(*codes), dtype)

    def clip(self, value: Value, min: Any = None, max: Any = None) -> Value:
        if min is not None:
            value = self.apply("maximum", value, min)
        if max is not None:
            value = self.apply("minimum", value, max)
        return value

    def astype(self, value: Value, dtype: Any, copy: bool = True) -> Value:
        return self.define(_code(value, dtype), dtype)

    def take_along_axis(self, row: Row, place: Value, axis: int) -> Value:
        assert axis == -1
        return self.define(row.element.format(place.name), row.dtype)
