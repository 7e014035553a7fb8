"""Integer arithmetic, logic and bit manipulation."""

from .operands import INTEGER_TYPES, Operation, is_signed
from .table import translates

_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_TAKES_CARRY = {"addc", "subc", "madc"}


def _widened(op: Operation, index: int) -> str:
    """An operand in 128 bits, where no product or quotient of two operands overflows."""
    return f"({'s128' if is_signed(op.type) else 'u128'}){op.read(index)}"


def _write_sum(op: Operation, ptx_type: str, first: str, sign: str, second: str) -> str:
    """Add or subtract, with the carry flag as an input and an output where the instruction asks for it."""
    carry = f" {sign} carry" if op.opcode in _TAKES_CARRY else ""
    if not op.has("cc"):
        return op.write(f"(u64){first} {sign} {second}{carry}", ptx_type)
    unsigned = f"u{op.width}"
    steps = [
        f"u128 sum = (u128)({unsigned}){first} {sign} ({unsigned}){second}{carry};",
        f"carry = (sum >> {op.width}) & 1;",
        op.write("sum", ptx_type),
    ]
    return f"{{ {' '.join(steps)} }}"


@translates("add addc sub subc", INTEGER_TYPES, "cc")
def add_or_subtract(op: Operation) -> str:
    sign = "+" if op.opcode.startswith("add") else "-"
    return _write_sum(op, op.type, op.read(1), sign, op.read(2))


@translates("mul mad madc", INTEGER_TYPES, "lo hi wide cc")
def multiply(op: Operation) -> str:
    result_type = f"{op.type[0]}{2 * op.width}" if op.has("wide") else op.type
    if op.has("hi"):
        product = f"(u64)({_widened(op, 1)} * {op.read(2)} >> {op.width})"
    else:
        product = f"((u64){op.read(1)} * (u64){op.read(2)})"
    if op.opcode == "mul":
        return op.write(product, result_type)
    return _write_sum(op, result_type, product, "+", op.read(3, result_type))


@translates("div rem", INTEGER_TYPES)
def divide(op: Operation) -> str:
    """x86 traps on a zero divisor and on the lowest integer over -1. A card does not."""
    operator = "/" if op.opcode == "div" else "%"
    dividend = _widened(op, 1) if op.type == "s64" else f"({op.type[0]}64){op.read(1)}"
    result = op.write(f"divisor == 0 ? -1 : {dividend} {operator} divisor")
    return f"{{ {op.type} divisor = {op.read(2)}; {result} }}"


@translates("min max", INTEGER_TYPES)
def minimum_or_maximum(op: Operation) -> str:
    a, b = op.sources()
    operator = "<" if op.opcode == "min" else ">"
    return op.write(f"{a} {operator} {b} ? {a} : {b}")


@translates("neg", INTEGER_TYPES)
def negate(op: Operation) -> str:
    return op.write(f"-{op.read(1)}")


@translates("abs", INTEGER_TYPES)
def absolute_value(op: Operation) -> str:
    value = op.read(1)
    return op.write(f"{value} < 0 ? -{value} : {value}")


@translates(" ".join(_LOGIC), INTEGER_TYPES | {"pred"})
def logic(op: Operation) -> str:
    return op.write(f"{op.read(1)} {_LOGIC[op.opcode]} {op.read(2)}")


@translates("not cnot", INTEGER_TYPES | {"pred"})
def invert(op: Operation) -> str:
    is_logical = op.opcode == "cnot" or op.type == "pred"
    return op.write(f"{'!' if is_logical else '~'}{op.read(1)}")


@translates("shl shr", INTEGER_TYPES)
def shift(op: Operation) -> str:
    """PTX clamps the count to the width, where C leaves a larger count undefined."""
    value = op.read(1)
    count = op.read(2, "u32")
    operator = "<<" if op.opcode == "shl" else ">>"
    keeps_sign = op.opcode == "shr" and is_signed(op.type)
    shifted_out = f"{value} >> {op.width - 1}" if keeps_sign else "0"
    return op.write(f"{count} >= {op.width} ? {shifted_out} : {value} {operator} {count}")


@translates("shf", ["b32"], "l r wrap clamp")
def funnel_shift(op: Operation) -> str:
    low, high, count = op.sources()
    both = f"((u64){high} << 32 | {low})"
    count = f"({count} % 32)" if op.has("wrap") else f"({count} > 32 ? 32 : {count})"
    if op.has("l"):
        return op.write(f"{both} << {count} >> 32")
    return op.write(f"{both} >> {count}")


@translates("bfe", INTEGER_TYPES)
def extract_bits(op: Operation) -> str:
    return op.write(f"extract_bits({op.read(1)}, {op.read(2, 'u8')}, {op.read(3, 'u8')}, {int(is_signed(op.type))})")


@translates("bfi", ["b32", "b64"])
def insert_bits(op: Operation) -> str:
    return op.write(f"insert_bits({op.read(1)}, {op.read(2)}, {op.read(3, 'u8')}, {op.read(4, 'u8')})")


@translates("prmt", ["b32"])
def permute_bytes(op: Operation) -> str:
    return op.write(f"permute_bytes({', '.join(op.sources())})")


@translates("brev", ["b32", "b64"])
def reverse_bits(op: Operation) -> str:
    return op.write(f"reverse_bits({op.read(1)}, {op.width})")


@translates("popc", ["b32", "b64"])
def count_ones(op: Operation) -> str:
    return op.write(f"__builtin_popcountll({op.read(1)})", "u32")


def _leading_zeros(op: Operation) -> str:
    """Valid only where the source is not zero."""
    return f"(__builtin_clzll({op.read(1)}) - {64 - op.width})"


@translates("clz", ["b32", "b64"])
def count_leading_zeros(op: Operation) -> str:
    return op.write(f"{op.read(1)} ? {_leading_zeros(op)} : {op.width}", "u32")


@translates("bfind", ["u32", "u64"], "shiftamt")
def find_highest_bit(op: Operation) -> str:
    result = _leading_zeros(op)
    if not op.has("shiftamt"):
        result = f"{op.width - 1} - {result}"
    return op.write(f"{op.read(1)} ? {result} : -1", "u32")


@translates("dp4a", ["u32", "s32"])
def dot_product_of_bytes(op: Operation) -> str:
    a_byte, b_byte = (f"{ptx_type[0]}8" for ptx_type in op.types)
    products = [f"({a_byte})({op.bits(1)} >> {bit}) * ({b_byte})({op.bits(2)} >> {bit})" for bit in (0, 8, 16, 24)]
    return op.write(" + ".join([op.read(3), *products]))
