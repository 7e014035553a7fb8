"""The table of instructions that the simulator knows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .operands import Operation
from .parser import UnsupportedPTXError

Translator = Callable[[Operation], str]

NO_TYPE = (None,)


class _Entry(NamedTuple):
    translator: Translator
    modifiers: frozenset[str]


_TABLE: dict[tuple[str, str | None], _Entry] = {}


def translates(opcodes: str, types: Iterable[str | None], modifiers: str = "") -> Callable[[Translator], Translator]:
    """Register a function that writes the C for some opcodes. Opcodes and modifiers are separated by spaces.

    Any type or modifier that is not listed is refused, since to ignore one could change a result unnoticed.
    """

    def register(translator: Translator) -> Translator:
        entry = _Entry(translator, frozenset(modifiers.split()))
        for opcode in opcodes.split():
            for ptx_type in types:
                _TABLE[opcode, ptx_type] = entry
        return translator

    return register


def translate_operation(op: Operation) -> str:
    entry = _TABLE.get((op.opcode, op.type))
    if entry is None:
        raise UnsupportedPTXError("no translation for this opcode and type")
    for modifier in op.modifiers:
        if modifier not in entry.modifiers:
            raise UnsupportedPTXError(f"no translation for .{modifier}")
    return entry.translator(op)
