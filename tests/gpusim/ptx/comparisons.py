"""Comparisons, tests of a float's class, and selection."""

from .operands import FLOAT_TYPES, INTEGER_TYPES, Operation
from .table import translates

_CONDITIONS = {
    "eq": "{a} == {b}",
    "ne": "{a} != {b}",
    "lt": "{a} < {b}",
    "le": "{a} <= {b}",
    "gt": "{a} > {b}",
    "ge": "{a} >= {b}",
}
_INTEGER_CONDITIONS = {
    **_CONDITIONS,
    "lo": "{a} < {b}",
    "ls": "{a} <= {b}",
    "hi": "{a} > {b}",
    "hs": "{a} >= {b}",
}
# With a NaN, the plain conditions are all false (even `ne`), and those that end in u are all true.
_FLOAT_CONDITIONS = {
    **_CONDITIONS,
    "ne": "__builtin_islessgreater({a}, {b})",
    "equ": "!__builtin_islessgreater({a}, {b})",
    "neu": "{a} != {b}",
    "ltu": "!({a} >= {b})",
    "leu": "!({a} > {b})",
    "gtu": "!({a} <= {b})",
    "geu": "!({a} < {b})",
    "num": "!__builtin_isunordered({a}, {b})",
    "nan": "__builtin_isunordered({a}, {b})",
}
_COMBINATIONS = {"and": "&", "or": "|", "xor": "^"}

_INTEGER_MODIFIERS = " ".join([*_INTEGER_CONDITIONS, *_COMBINATIONS])
_FLOAT_MODIFIERS = " ".join([*_FLOAT_CONDITIONS, *_COMBINATIONS, "ftz"])

_FLOAT_CLASSES = {
    "finite": "__builtin_isfinite({})",
    "infinite": "__builtin_isinf({}) != 0",
    "number": "!__builtin_isnan({})",
    "notanumber": "__builtin_isnan({}) != 0",
    # PTX counts zero as normal, and C does not.
    "normal": "__builtin_isnormal({0}) || {0} == 0",
}


def _condition(op: Operation) -> str:
    conditions = _FLOAT_CONDITIONS if op.type in FLOAT_TYPES else _INTEGER_CONDITIONS
    return "(" + op.choose(conditions).format(a=op.read(1), b=op.read(2)) + ")"


def _combined(op: Operation, condition: str) -> str:
    """Join a condition with the predicate that an instruction may have as its last operand."""
    operator = op.choose(_COMBINATIONS)
    if operator is None:
        return condition
    return f"({condition} {operator} {op.read(3, 'pred')})"


@translates("setp", INTEGER_TYPES, _INTEGER_MODIFIERS)
@translates("setp", FLOAT_TYPES, _FLOAT_MODIFIERS)
def set_predicate(op: Operation) -> str:
    result = _combined(op, _condition(op))
    if "|" not in op.operands[0]:
        return op.write_bits(result)
    first, second = op.destination_pair()
    opposite = _combined(op, f"(!{_condition(op)})")
    return f"{{ int result = {result}, opposite = {opposite}; {first} = result; {second} = opposite; }}"


@translates("set", INTEGER_TYPES, _INTEGER_MODIFIERS)
@translates("set", FLOAT_TYPES, _FLOAT_MODIFIERS)
def set_value(op: Operation) -> str:
    """True is 1.0 in a float, and all ones in an integer."""
    result_type = op.types[0]
    result = _combined(op, _condition(op))
    return op.write(result if result_type in FLOAT_TYPES else f"-{result}", result_type)


@translates("testp", ["f32", "f64"], " ".join(_FLOAT_CLASSES))
def classify_float(op: Operation) -> str:
    return op.write(op.choose(_FLOAT_CLASSES).format(op.read(1)), "pred")


@translates("selp", INTEGER_TYPES | FLOAT_TYPES)
def select(op: Operation) -> str:
    return op.write_bits(f"{op.bits(3)} ? {op.bits(1)} : {op.bits(2)}")
