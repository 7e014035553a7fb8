"""Parse the text of a PTX module into variables, functions and statements."""

import re
from typing import NamedTuple


class UnsupportedPTXError(Exception):
    """The PTX uses something that the simulator does not implement."""


class Variable(NamedTuple):
    space: str
    type: str
    name: str
    length: int | None  # None for an array of unstated length, such as dynamic shared memory
    alignment: int
    initial_values: list[str]


class Registers(NamedTuple):
    """A `.reg` declaration. A name such as `%r<3>` stands for `%r0`, `%r1` and `%r2`."""

    names: list[str]


class Label(NamedTuple):
    name: str


class Brace(NamedTuple):
    """The start or end of a nested scope."""

    text: str


class BranchTargets(NamedTuple):
    """The labels among which an indirect branch chooses."""

    name: str
    labels: list[str]


class Instruction(NamedTuple):
    """A statement of the form `@guard opcode.suffix.suffix operand, operand`."""

    guard: str | None
    opcode: str
    suffixes: list[str]
    operands: list[str]
    text: str


Statement = Variable | Registers | Label | Brace | BranchTargets | Instruction


class Function(NamedTuple):
    name: str
    is_kernel: bool
    parameters: list[str]  # the return value, if there is one, comes first
    body: list[Statement]


class Module(NamedTuple):
    architecture: int  # 75 for sm_75
    variables: list[Variable]
    functions: list[Function]


_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)", re.MULTILINE)
_IGNORED_TEXT = re.compile(r"//.*|^[ \t]*\.(?:version|target|address_size|loc|file)\s.*", re.MULTILINE)
_DECLARATION_START = re.compile(r"\s*(?P<head>[^;{=]+)(?P<delimiter>[;{=])")
_FUNCTION_HEAD = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?"
)
_PARAMETER_NAME = re.compile(r"([\w$]+)(?:\[\d*\])?$")
_VARIABLE = re.compile(
    r"""
    (?:\.(?:extern|visible|weak)\s+)*
    \.(?P<space>shared|local|param|global|const)\s+
    (?:\.align\s+(?P<alignment>\d+)\s+)?
    \.(?P<type>[usbf]\d+)\s+
    (?P<name>[\w$%]+)
    (?:\[(?P<length>\d*)\])?\s*
    (?:=(?P<values>.*))?
    """,
    re.VERBOSE | re.DOTALL,
)
_STATEMENT = re.compile(
    r"""
    \s*(?:
        (?P<brace>[{}])
        | (?P<list_name>[\w$]+):\s*\.branchtargets(?P<targets>[^;]+);
        | (?P<label>[\w$]+):(?!:)
        | (?P<text>[^;]+);
    )
    """,
    re.VERBOSE,
)
_REGISTERS = re.compile(r"\.reg\s*\.\w+\s+(?P<names>[^.]+)")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+) )?(?P<name>[a-z][\w.:]*) ?(?P<operands>.*)")
_LIST_ITEM = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,])+")


def split_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    items = (item.strip() for item in _LIST_ITEM.findall(text))
    return [item for item in items if item]


def _match(pattern: re.Pattern, text: str) -> re.Match:
    match = pattern.fullmatch(text)
    if match is None:
        raise UnsupportedPTXError(f"cannot parse the PTX `{text}`")
    return match


def _parse_variable(text: str) -> Variable:
    match = _match(_VARIABLE, text.strip())
    if match["length"] is None:
        length = 1
    elif match["length"] == "":
        length = None
    else:
        length = int(match["length"])
    values = split_list((match["values"] or "").strip().strip("{}"))
    return Variable(match["space"], match["type"], match["name"], length, int(match["alignment"] or 1), values)


def _parse_statement(text: str) -> Statement:
    if text.startswith(".reg"):
        return Registers(split_list(_match(_REGISTERS, text)["names"]))
    if text.startswith("."):
        return _parse_variable(text)
    match = _match(_INSTRUCTION, text)
    opcode, *suffixes = match["name"].split(".")
    return Instruction(match["guard"], opcode, suffixes, split_list(match["operands"]), text)


def _parse_body(source: str, position: int) -> tuple[list[Statement], int]:
    """Parse from just after a function's opening brace. Return the statements and the position after the function."""
    statements: list[Statement] = []
    depth = 1
    while match := _STATEMENT.match(source, position):
        position = match.end()
        if match["brace"]:
            depth += 1 if match["brace"] == "{" else -1
            if depth == 0:
                return statements, position
            statements.append(Brace(match["brace"]))
        elif match["targets"]:
            statements.append(BranchTargets(match["list_name"], split_list(match["targets"])))
        elif match["label"]:
            statements.append(Label(match["label"]))
        elif not match["text"].startswith(".pragma"):
            statements.append(_parse_statement(" ".join(match["text"].split())))
    raise UnsupportedPTXError("the PTX ends inside a function")


def _parameter_names(head: re.Match) -> list[str]:
    declarations = split_list(head["result"] or "") + split_list(head["parameters"] or "")
    return [_PARAMETER_NAME.search(declaration)[1] for declaration in declarations]


def parse(source: str) -> Module:
    target = _TARGET.search(source)
    if target is None:
        raise UnsupportedPTXError("the module is not PTX")
    module = Module(int(target[1]), [], [])
    source = _IGNORED_TEXT.sub("", source).rstrip()
    position = 0
    while position < len(source):
        start = _DECLARATION_START.match(source, position)
        if start is None:
            raise UnsupportedPTXError(f"cannot parse the PTX `{source[position : position + 80]}`")
        head = _FUNCTION_HEAD.search(start["head"])
        if head is None:
            end = source.index(";", position)
            module.variables.append(_parse_variable(source[position:end]))
            position = end + 1
        elif start["delimiter"] == "{":
            body, position = _parse_body(source, start.end())
            module.functions.append(Function(head["name"], head["kind"] == "entry", _parameter_names(head), body))
        else:
            position = start.end()  # a prototype, which tells us nothing that the definition does not
    return module
