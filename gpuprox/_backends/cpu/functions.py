"""Each traced operation on vectors. LLVM would make scalar calls of the elementary ones, so they are series here."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from gpuprox._backends.cpu.ir import Value, Variable
from gpuprox._compiler.ops import C_FUNCTIONS, OPS, Kind, UnsupportedOperationError

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525")
_LARGEST_UNREDUCED_ANGLE = 1.57  # just below π/2, so that reducing it would change no bit
_LARGEST_REDUCED_ANGLE = 1e5
_OTHER_C_NAMES = {"hypotf": "_hypotf"} if sys.platform == "win32" else {}


def _limits(x: Value) -> Any:
    return np.finfo("float32" if x.kind == "float" else "float64")


def _series(z: Value, coefficient: Callable[[int], float], largest: float) -> Value:
    """Σ coefficient(k)·z^k, as far as its terms matter for |z| up to `largest`."""
    terms = next(k for k in range(1, 99) if abs(coefficient(k)) * largest**k < _limits(z).eps / 8)
    total = z.like(coefficient(terms - 1))
    for k in reversed(range(terms - 1)):
        total = total.call("fmuladd", z, coefficient(k))
    return total


def _less_multiple(x: Value, n: Value, unit: Fraction, parts: int) -> Value:
    """x − n·unit, with `unit` to several times the precision."""
    for _ in range(parts):
        part = float(_limits(x).dtype.type(float(unit)))
        x, unit = n.call("fma", -part, x), unit - Fraction(part)
    return x


def _split_log(x: Value) -> tuple[Value, Value]:
    """A whole e and a small f with log x = e·log 2 + f, for finite positive x."""
    limits = _limits(x)
    subnormal = x < float(limits.tiny)
    bits = subnormal.select(x * 2.0**limits.nmant, x).view()
    exponent = (bits - x.like(math.sqrt(0.5)).view()) >> limits.nmant
    mantissa = (bits - (exponent << limits.nmant)).view(x.kind)
    s = (mantissa - 1) / (mantissa + 1)
    whole = exponent.to("i32").to(x.kind)
    return subnormal.select(whole - limits.nmant, whole), s * _series(s * s, lambda k: 2 / (2 * k + 1), 0.03)


def _join_exp(n: Value, f: Value) -> Value:
    """2^n·exp f for a whole n and a small f. Two steps reach both ends of the range, or one of AVX-512's."""
    limits = _limits(f)
    result = _series(f, lambda k: 1 / math.factorial(k), 0.35)
    if f.lanes * limits.bits == 512 and f.code.target.has("avx512f"):
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if f.kind == 'float' else 'pd'}.512"
        all_lanes, current_rounding = f"i{f.lanes} -1", "i32 4"
        return f.code.call(name, f.kind, f.lanes, result, n, result, all_lanes, current_rounding)
    reach = 2 * (limits.maxexp - 2)
    whole = (n > -reach).select(n, -reach).at_most(reach).to("i32").to(f.view().kind)
    for half in (whole >> 1, whole - (whole >> 1)):
        result *= ((half + (limits.maxexp - 1)) << limits.nmant).view(f.kind)
    return result


def _log(x: Value) -> Value:
    whole, rest = _split_log(x)
    special = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(whole.call("fmuladd", math.log(2), rest), special)


def _log1p(x: Value) -> Value:
    rounded = x + 1
    return ((rounded == 1) | (x == math.inf)).select(x, _log(rounded) * (x / (rounded - 1)))


def _exp(x: Value) -> Value:
    x = x.at_most(1000).at_least(-1000)
    n = (x * (1 / math.log(2))).call("rint")
    return _join_exp(n, _less_multiple(x, n, _LN2, 2))


def _pow(x: Value, p: Value) -> Value:
    size, p = abs(x), p.at_most(2.0**60).at_least(-(2.0**60))
    whole, rest = _split_log(size)
    rest *= p * (1 / math.log(2))
    n = p.call("fmuladd", whole, rest).call("rint")
    # One rounding for p·whole − n, so that the error does not grow with the exponent.
    fraction = (p.call("fma", whole, -n) + rest).at_most(1).at_least(-1)
    special = (p < 0).select(1 / size, size)
    result = ((size > 0) & (size < math.inf)).select(_join_exp(n, fraction * math.log(2)), special)
    whole_power = ((p * 0.5).call("rint") * 2 == p).select(result, -result)
    signed = (p.call("rint") == p).select(whole_power, (size == math.inf).select(result, math.nan))
    return (p == 0).select(1, (x < 0).select(signed, result))


def _reduced_angle(x: Value, phase: float) -> Value:
    """The angle within ±π/2 whose sine is that of x + phase·π."""
    n = x.call("fmuladd", 1 / math.pi, phase).call("rint")
    r = _less_multiple(x, n - phase, _PI, 3)
    return ((n * 0.5).call("rint") * 2 == n).select(r, -r)


def _sine(name: str, phase: float, x: Value) -> Value:
    """sin(x + phase·π)."""
    reduced = Variable(x)
    with x.code.when((abs(x) > _LARGEST_UNREDUCED_ANGLE).any() | (phase != 0)):
        reduced.set(_reduced_angle(x, phase))
    r = reduced.get()
    result = Variable(r * _series(r * r, lambda k: (-1) ** k / math.factorial(2 * k + 1), 2.5))
    large = abs(x) > _LARGEST_REDUCED_ANGLE
    with x.code.when(large.any(), rare=True):
        result.set(large.select(_library(name, x), result.get()))
    return result.get()


def _asin(x: Value) -> Value:
    steep = abs(x) > 0.5
    reduced = Variable(abs(x))
    with x.code.when(steep.any()):
        reduced.set(steep.select(((1 - abs(x)) * 0.5).call("sqrt"), abs(x)))
    r = reduced.get()
    value = r * _series(r * r, lambda k: math.comb(2 * k, k) / 4**k / (2 * k + 1), 0.25)
    return steep.select(math.pi / 2 - 2 * value, value).call("copysign", x)


def _library(name: str, *arguments: Value) -> Value:
    """The C library's function, lane by lane."""
    first = arguments[0]
    result, symbol = Variable(first), name + "f" * (first.kind == "float")
    symbol = _OTHER_C_NAMES.get(symbol, symbol)
    for lane in first.code.range(0, first.lanes):
        value = first.code.call(symbol, first.kind, 0, *(argument[lane] for argument in arguments))
        result.set(result.get().with_lane(lane, value))
    return result.get()


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.call(name, *others)


def apply(op: str, arguments: Sequence[Value]) -> Value:
    if op not in _FUNCTIONS:
        raise UnsupportedOperationError(op, "CPU")
    return _FUNCTIONS[op](*arguments)


def can_lower(op: str) -> bool:
    """Repairs, leaves and reductions are written by the layouts."""
    return op in _FUNCTIONS or op in ("repair", "sum", "max", "common_bits", "byte_dot") or OPS[op].kind is Kind.LEAF


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_library, name) for name in C_FUNCTIONS},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    "multiply_add": _intrinsic("fmuladd"),
    "round": _intrinsic("rint"),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "maximum": lambda a, b: (a != a).select(a, (a > b).select(a, b)),
    "minimum": lambda a, b: (a != a).select(a, (a < b).select(a, b)),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "isnan": lambda x: x != x,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
    "where": Value.select,
    "log": _log,
    "log1p": _log1p,
    "exp": _exp,
    "pow": _pow,
    "sin": partial(_sine, "sin", 0),
    "cos": partial(_sine, "cos", 0.5),
    "asin": _asin,
}
