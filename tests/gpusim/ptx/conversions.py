"""Conversions between types."""

from .operands import DIRECTED_ROUNDINGS, FLOAT_TYPES, INTEGER_TYPES, Operation, is_signed, width
from .parser import UnsupportedPTXError
from .table import translates

_ROUND_TO_INTEGER = {
    "rni": "__builtin_rint",
    "rzi": "__builtin_trunc",
    "rmi": "__builtin_floor",
    "rpi": "__builtin_ceil",
}


def _to_float(op: Operation, value: str, target: str) -> str:
    rounding = op.choose(DIRECTED_ROUNDINGS)
    if rounding is None:
        return op.write(f"({target}){value}", target)
    if target == "f16":
        raise UnsupportedPTXError("half precision is only rounded to nearest")
    return op.write(f"convert_to_{target}({rounding}, {value})", target)


def _to_clamped_integer(op: Operation, value: str, target: str) -> str:
    bits = width(target)
    # A card turns NaN into 0, unless the source is f64 or the target has 64 bits. Then it sets only the top bit.
    nan_result = 1 << (bits - 1) if op.type == "f64" or bits == 64 else 0
    return op.write(f"clamp_to_integer({value}, {bits}, {int(is_signed(target))}, {nan_result:#x})", target)


@translates("cvt", INTEGER_TYPES | FLOAT_TYPES, "rn rz rm rp rni rzi rmi rpi ftz sat")
def convert(op: Operation) -> str:
    target = op.types[0]
    value = op.read(1)
    round_to_integer = op.choose(_ROUND_TO_INTEGER)
    if round_to_integer:
        value = f"{round_to_integer}({value})"

    if target in FLOAT_TYPES:
        return _to_float(op, value, target)
    if op.type in FLOAT_TYPES or op.has("sat"):
        return _to_clamped_integer(op, value, target)
    return op.write(value, target)
