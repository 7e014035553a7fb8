"""Write the C for a whole PTX module: its variables, its functions, and a `Kernel` record for each kernel."""

from . import comparisons, control, conversions, floats, integers, memory, tensor_cores  # noqa: F401 (for the table)
from .operands import ModuleInfo, Operation, Scope, c_name, storage_type, width
from .parser import (
    Brace,
    BranchTargets,
    Function,
    Instruction,
    Label,
    Registers,
    Statement,
    UnsupportedPTXError,
    Variable,
    parse,
)
from .table import translate_operation

# Enough for the widest vector load.
_MIN_ALIGNMENT = 16

_STATIC_SPACES = ("global", "const")


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _place_in_shared_memory(variable: Variable, scope: Scope) -> None:
    if variable.length is None:
        # Dynamic shared memory follows the static variables, and some of those may be still to come.
        scope.names[variable.name] = "STATIC_SHARED_BYTES"
        return
    offset = _round_up(scope.module.static_shared_bytes, variable.alignment)
    size = variable.length * width(variable.type) // 8
    scope.names[variable.name] = f"{offset}ull"
    scope.module.static_shared_bytes = _round_up(offset + size, _MIN_ALIGNMENT)


def _declare_variable(variable: Variable, scope: Scope) -> str:
    if variable.space == "shared":
        _place_in_shared_memory(variable, scope)
        return ""
    name = c_name(variable.name)
    scope.names[variable.name] = f"(u64){name}"
    alignment = max(variable.alignment, _MIN_ALIGNMENT)
    declaration = f"_Alignas({alignment}) {storage_type(variable.type)} {name}[{variable.length or 1}]"
    if variable.space in _STATIC_SPACES:
        declaration = f"static {declaration}"
    if variable.initial_values:
        declaration += f" = {{{', '.join(map(scope.bits, variable.initial_values))}}}"
    return f"{declaration};"


def _declare_registers(registers: Registers, scope: Scope) -> str:
    declarations = []
    for name in registers.names:
        if "<" in name:
            scope.register_prefixes.add(name.partition("<")[0])
        else:
            # Inline assembly may reuse the name of a numbered register, which then still needs its own declaration.
            if name.rstrip("0123456789") not in scope.register_prefixes:
                scope.names[name] = c_name(name)
            declarations.append(f"u64 {c_name(name)};")
    return " ".join(declarations)


def _translate_instruction(instruction: Instruction, scope: Scope, function: Function) -> str:
    try:
        code = translate_operation(Operation(instruction, scope))
    except UnsupportedPTXError as error:
        message = f"unknown PTX instruction `{instruction.text}` in '{function.name}': {error}"
        raise UnsupportedPTXError(message) from None
    if instruction.guard:
        return f"if ({scope.bits(instruction.guard)}) {{ {code} }}"
    return code


def _translate_statement(statement: Statement, scope: Scope, function: Function) -> str:
    match statement:
        case Instruction():
            return _translate_instruction(statement, scope, function)
        case Label(name):
            return f"{c_name(name)}:;"
        case Brace(text):
            return text
        case Registers():
            return _declare_registers(statement, scope)
        case Variable():
            return _declare_variable(statement, scope)
        case BranchTargets(name, labels):
            scope.branch_targets[name] = labels
            return ""


def _signature(function: Function) -> str:
    """A parameter is passed as a pointer to its bytes, as cuLaunchKernel passes them."""
    if function.is_kernel:
        parameters = "void **arguments"
    else:
        parameters = ", ".join(f"void *{c_name(name)}" for name in function.parameters)
    return f"static void {c_name(function.name)}({parameters})"


def _translate_function(function: Function, module_scope: Scope) -> str:
    scope = Scope(module_scope.module, function.is_kernel, dict(module_scope.names))
    for index, name in enumerate(function.parameters):
        scope.names[name] = f"(u64)arguments[{index}]" if function.is_kernel else f"(u64){c_name(name)}"
    body = [_translate_statement(statement, scope, function) for statement in function.body]
    registers = ", ".join(["discarded", "carry", *scope.numbered_registers])
    return "\n".join([f"{_signature(function)} {{", f"u64 {registers};", *body, "}"])


def _variable_table(variables: list[Variable]) -> str:
    names = [c_name(variable.name) for variable in variables if variable.space in _STATIC_SPACES]
    entries = "".join(f"{{{name}, sizeof {name}}}, " for name in names)
    return f"static const Variable variables[] = {{{entries}{{0}}}};"


def _kernel_record(function: Function, info: ModuleInfo) -> str:
    fields = [
        f'.name = "{function.name}"',
        f".body = {c_name(function.name)}",
        f".synchronizes = {int(info.synchronizes)}",
        ".static_shared_bytes = STATIC_SHARED_BYTES",
        f".narrowest_shared_access = {info.narrowest_shared_access}",
        ".variables = variables",
    ]
    return f"const Kernel entry_{function.name} = {{{', '.join(fields)}}};"


def translate(ptx: str) -> str:
    """Return C source for a PTX module, or raise UnsupportedPTXError."""
    module = parse(ptx)
    info = ModuleInfo(module.architecture, functions={function.name for function in module.functions})
    scope = Scope(info)
    variables = [_declare_variable(variable, scope) for variable in module.variables]
    functions = [_translate_function(function, scope) for function in module.functions]
    parts = [
        '#include "kernel.h"',
        f"#define STATIC_SHARED_BYTES {info.static_shared_bytes}ull",
        *variables,
        _variable_table(module.variables),
        *(f"{_signature(function)};" for function in module.functions),
        *functions,
        *(_kernel_record(function, info) for function in module.functions if function.is_kernel),
    ]
    return "\n".join(parts) + "\n"
