"""Loads and products of the small matrices that a warp holds."""

from .memory import address_of, elements
from .operands import Operation
from .parser import UnsupportedPTXError
from .table import translates


def _array(c_type: str, name: str, values: list[str]) -> str:
    return f"{c_type} {name}[] = {{{', '.join(values)}}};"


def _unpack(registers: list[str], name: str) -> str:
    return " ".join(f"{register} = {name}[{index}];" for index, register in enumerate(registers))


@translates("ldmatrix", ["b16"], "sync aligned m8n8 x1 x2 x4 shared")
def load_matrices(op: Operation) -> str:
    op.scope.module.synchronizes = True
    registers = elements(op, 0)
    load = f"u32 words[4]; load_matrices(words, {len(registers)}, {address_of(op, 1)});"
    return f"{{ {load} {_unpack(registers, 'words')} }}"


@translates("mma", ["s32"], "sync aligned m16n8k32 m8n8k16 row col")
def multiply_matrices(op: Operation) -> str:
    op.scope.module.synchronizes = True
    if op.types != ["s32", "s8", "s8", "s32"]:
        raise UnsupportedPTXError("the factors must be signed bytes")
    if op.has("m16n8k32") and op.scope.module.architecture < 80:
        raise UnsupportedPTXError("this shape needs sm_80")
    steps = [
        _array("u32", "a", elements(op, 1)),
        _array("u32", "b", elements(op, 2)),
        _array("s32", "sums", elements(op, 3)),
        f"multiply_matrices(sums, a, b, {len(elements(op, 2))});",
        _unpack(elements(op, 0), "sums"),
    ]
    return f"{{ {' '.join(steps)} }}"
