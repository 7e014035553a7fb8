"""C expressions for PTX operands.

Every register is a C variable of type u64 that holds the bits of a value. The bits above the value's width are
arbitrary, so each read casts to the type that the instruction names.
"""

import re
from dataclasses import dataclass, field

from .parser import Instruction, UnsupportedPTXError

FLOAT_TYPES = frozenset({"f16", "f32", "f64"})
INTEGER_TYPES = frozenset(f"{kind}{bits}" for kind in "usb" for bits in (8, 16, 32, 64))
TYPES = FLOAT_TYPES | INTEGER_TYPES | {"pred"}

# The names in Rounding, in kernel.h. C already rounds to nearest, so `rn` needs no entry.
DIRECTED_ROUNDINGS = {"rz": "TOWARD_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}

_BUILT_IN_NAMES = {
    **{f"%{name}.{axis}": f"position.{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"},
    "%laneid": "(position.rank % WARP_SIZE)",
    "WARP_SZ": "WARP_SIZE",
    "_": "discarded",
}
_FLOAT_LITERAL = re.compile(r"0[fFdD]([0-9A-Fa-f]{8,16})")
_INTEGER_LITERAL = re.compile(r"(-?(?:0[xX][0-9A-Fa-f]+|\d+))U?")


def width(ptx_type: str) -> int:
    """The number of bits in a type."""
    return 1 if ptx_type == "pred" else int(ptx_type[1:])


def is_signed(ptx_type: str) -> bool:
    return ptx_type.startswith("s")


def storage_type(ptx_type: str) -> str:
    """The C integer type that holds the bits of a PTX type."""
    if ptx_type == "pred":
        return "u8"
    return ptx_type if is_signed(ptx_type) else f"u{width(ptx_type)}"


def c_name(name: str) -> str:
    """A C identifier for a PTX name. The prefix keeps it apart from C's keywords and the names in kernel.h."""
    if name.startswith("%"):
        return f"reg_{name[1:]}"
    return f"ptx_{name}"


def decode(bits: str, ptx_type: str, flush: bool = False) -> str:
    """The value that some bits stand for."""
    if flush and ptx_type == "f32":
        bits = f"flush_to_zero({bits})"
    if ptx_type in FLOAT_TYPES:
        return f"as_{ptx_type}({bits})"
    if ptx_type == "pred":
        return f"(!!{bits})"
    return f"(({storage_type(ptx_type)}){bits})"


def encode(value: str, ptx_type: str, flush: bool = False) -> str:
    """The bits of a value."""
    if ptx_type not in FLOAT_TYPES:
        return f"({storage_type(ptx_type)})({value})"
    bits = f"{ptx_type}_bits({value})"
    return f"flush_to_zero({bits})" if flush and ptx_type == "f32" else bits


@dataclass
class ModuleInfo:
    """What translation has found out about a module so far."""

    architecture: int
    functions: set[str]
    static_shared_bytes: int = 0
    narrowest_shared_access: int = 16
    synchronizes: bool = False


@dataclass
class Scope:
    """The names that a function can use."""

    module: ModuleInfo
    is_kernel: bool = False
    names: dict[str, str] = field(default_factory=_BUILT_IN_NAMES.copy)  # the C expression for each
    register_prefixes: set[str] = field(default_factory=set)
    numbered_registers: list[str] = field(default_factory=list)  # only those in use, since most are not
    branch_targets: dict[str, list[str]] = field(default_factory=dict)

    def bits(self, operand: str) -> str:
        """The C expression for an operand's bits. For a variable, these are its address."""
        if operand in self.names:
            return self.names[operand]
        if operand.rstrip("0123456789") in self.register_prefixes:
            self.names[operand] = c_name(operand)
            self.numbered_registers.append(c_name(operand))
            return c_name(operand)
        if match := _FLOAT_LITERAL.fullmatch(operand):
            return f"0x{match[1]}ull"
        if match := _INTEGER_LITERAL.fullmatch(operand):
            return f"({match[1]}ull)"
        if operand.startswith("!"):
            return f"(!{self.bits(operand[1:])})"
        if "+" in operand:
            base, offset = operand.split("+", 1)
            return f"({self.bits(base.strip())} + {self.bits(offset.strip())})"
        raise UnsupportedPTXError(f"unknown operand {operand}")


class Operation:
    """An instruction in its scope: all that a function in the table needs to write its C.

    Operands are numbered as they are written, so the destination is 0. `type` is the instruction's last type suffix,
    and `modifiers` are its suffixes that are not types.
    """

    def __init__(self, instruction: Instruction, scope: Scope) -> None:
        self.scope = scope
        self.opcode = instruction.opcode
        self.operands = instruction.operands
        self.types = [suffix for suffix in instruction.suffixes if suffix in TYPES]
        self.modifiers = [suffix for suffix in instruction.suffixes if suffix not in TYPES]
        self.type = self.types[-1] if self.types else None

    @property
    def width(self) -> int:
        return width(self.type)

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def choose(self, choices: dict[str, str]) -> str | None:
        """The entry for whichever of the keys is among the modifiers."""
        return next((choices[modifier] for modifier in self.modifiers if modifier in choices), None)

    def bits(self, index: int) -> str:
        return self.scope.bits(self.operands[index])

    def read(self, index: int, ptx_type: str | None = None) -> str:
        return decode(self.bits(index), ptx_type or self.type, self.has("ftz"))

    def sources(self) -> list[str]:
        """The values of all operands after the destination."""
        return [self.read(index) for index in range(1, len(self.operands))]

    def write(self, value: str, ptx_type: str | None = None) -> str:
        """The C statement that puts a value in the destination."""
        ptx_type = ptx_type or self.type
        if self.has("sat") and ptx_type in FLOAT_TYPES:
            value = f"saturate({value})"
        return self.write_bits(encode(value, ptx_type, self.has("ftz")))

    def write_bits(self, bits: str) -> str:
        return f"{self.bits(0)} = {bits};"

    def destination_pair(self) -> tuple[str, str]:
        """The two halves of a destination such as `%r1|%p1`, where the second is optional."""
        first, _, second = self.operands[0].partition("|")
        return self.scope.bits(first), self.scope.bits(second or "_")
