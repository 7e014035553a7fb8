"""Floating-point arithmetic. Instructions that a card only approximates are computed to full accuracy."""

from .operands import DIRECTED_ROUNDINGS, FLOAT_TYPES, Operation
from .parser import UnsupportedPTXError
from .table import translates

# For each opcode: its name in Operation (kernel.h), and the C that rounds to nearest.
# {f} is the suffix of C's single-precision functions.
_ARITHMETIC = {
    "add": ("ADD", "{0} + {1}"),
    "sub": ("SUBTRACT", "{0} - {1}"),
    "mul": ("MULTIPLY", "{0} * {1}"),
    "fma": ("FUSED_MULTIPLY_ADD", "__builtin_fma{f}({0}, {1}, {2})"),
    "mad": ("FUSED_MULTIPLY_ADD", "__builtin_fma{f}({0}, {1}, {2})"),
    "div": ("DIVIDE", "{0} / {1}"),
    "sqrt": ("SQUARE_ROOT", "__builtin_sqrt{f}({0})"),
}

_UNARY = {
    "neg": "-{}",
    "abs": "__builtin_fabs({})",
    "ex2": "__builtin_exp2({})",
    "lg2": "__builtin_log2({})",
    "sin": "__builtin_sin({})",
    "cos": "__builtin_cos({})",
    "tanh": "__builtin_tanh({})",
}


@translates("add sub mul fma", ["f16"], "rn sat")
@translates(" ".join(_ARITHMETIC), ["f32", "f64"], "rn rz rm rp ftz sat approx full")
def arithmetic(op: Operation) -> str:
    name, expression = _ARITHMETIC[op.opcode]
    sources = op.sources()
    rounding = op.choose(DIRECTED_ROUNDINGS)
    if rounding:
        three_sources = [*sources, "0", "0"][:3]
        return op.write(f"rounded_{op.type}({name}, {rounding}, {', '.join(three_sources)})")
    return op.write(expression.format(*sources, f="f" if op.type == "f32" else ""))


@translates(" ".join(_UNARY), ["f16"], "approx")
@translates(" ".join(_UNARY), ["f32", "f64"], "approx ftz")
def unary(op: Operation) -> str:
    return op.write(_UNARY[op.opcode].format(op.read(1)))


@translates("rcp rsqrt", ["f32", "f64"], "rn rz rm rp approx ftz")
def reciprocal(op: Operation) -> str:
    divisor = op.read(1)
    if op.opcode == "rsqrt":
        divisor = f"__builtin_sqrt({divisor})"
    if op.type == "f64" and op.has("ftz"):
        # These forms return only the high 32 bits, as the first guess for an iteration.
        return op.write_bits(f"f64_bits(1 / {divisor}) >> 32 << 32")
    rounding = op.choose(DIRECTED_ROUNDINGS)
    if rounding:
        return op.write(f"rounded_{op.type}(DIVIDE, {rounding}, 1, {divisor}, 0)")
    return op.write(f"1 / {divisor}")


@translates("min max", ["f16"], "NaN")
@translates("min max", ["f32", "f64"], "NaN ftz")
def minimum_or_maximum(op: Operation) -> str:
    a, b = op.sources()
    result = f"float_{op.opcode}({a}, {b})"
    if op.has("NaN"):
        # NVRTC copies inline assembly into PTX unchecked, so on a card it is the assembler that would refuse this.
        if op.scope.module.architecture < 80:
            raise UnsupportedPTXError(".NaN needs sm_80 or later")
        result = f'__builtin_isunordered({a}, {b}) ? __builtin_nan("") : {result}'
    return op.write(result)


@translates("copysign", FLOAT_TYPES)
def copy_sign(op: Operation) -> str:
    """Unlike C's copysign, this takes the sign from its first source."""
    sign_bit = 1 << (op.width - 1)
    return op.write_bits(f"({op.bits(1)} & {sign_bit:#x}) | ({op.bits(2)} & {sign_bit - 1:#x})")
