"""Two kinds of whole numbers that need care: those that no float holds, and those that only number the rows."""

from __future__ import annotations

import math

from gpuprox._inputs.arrays import is_traced
from gpuprox._types import Array, DType, Namespace, dtype_name

LARGEST_EXACT_INTEGER = 2**53  # in float64
# For each float, the dtypes that it cannot hold. This is `may_be_rounded` by name, which is quicker.
ROUNDED_INTEGERS = {"float32": ("int32", "uint32", "int64", "uint64"), "float64": ("int64", "uint64")}
_MIN_ID_ROWS = 10  # fewer distinct, consecutive values could be chance


def exceeds_float64(xp: Namespace, values: Array) -> bool:
    """Whether these are integers that float64 would round. Under `jit` that cannot be told."""
    if dtype_name(values) not in ("int64", "uint64") or not math.prod(values.shape) or is_traced(values):
        return False
    return max(-int(xp.min(values)), int(xp.max(values))) > LARGEST_EXACT_INTEGER


def may_be_rounded(xp: Namespace, values: Array, float_dtype: DType) -> bool:
    """Whether these are integers of as many bits as the float, which then cannot hold them all."""
    return xp.isdtype(values.dtype, "integral") and xp.iinfo(values.dtype).bits >= xp.finfo(float_dtype).bits


def _halves(xp: Namespace, integers: Array, float_dtype: DType) -> tuple[Array, Array]:
    """Two exact floats that add up to each integer: its high bits and its low bits."""
    shift = xp.finfo(float_dtype).bits // 2
    high = xp.astype(integers >> shift, float_dtype) * 2.0**shift
    return high, xp.astype(integers & (2**shift - 1), float_dtype)


def integer_difference(xp: Namespace, first: Array, second: Array, float_dtype: DType) -> Array:
    """first − second, which is rounded only once and cannot wrap. The halves of their bits are subtracted apart."""
    first_high, first_low = _halves(xp, first, float_dtype)
    second_high, second_low = _halves(xp, second, float_dtype)
    return (first_high - second_high) + (first_low - second_low)


def rounding_loss(xp: Namespace, integers: Array, float_dtype: DType) -> Array:
    """What each integer loses when it is converted to the float."""
    high, low = _halves(xp, integers, float_dtype)
    return (high - xp.astype(integers, float_dtype)) + low


def _span(xp: Namespace, values: Array) -> float:
    number = float if "float" in dtype_name(values) else int  # in Python, where no integer wraps
    return number(xp.max(values)) - number(xp.min(values))


def numbers_the_rows(xp: Namespace, values: Array) -> bool:
    """Whether a vector holds consecutive numbers, each once. So do the codes of text that never repeats."""
    count = values.shape[0]
    if count < _MIN_ID_ROWS or _span(xp, values) != count - 1:
        return False
    ordered = xp.sort(values, stable=False)
    return bool(xp.all(ordered[1:] - ordered[:-1] == 1))
