"""Loads, stores, atomic updates and moves."""

from .operands import FLOAT_TYPES, INTEGER_TYPES, TYPES, Operation, decode, encode, storage_type
from .parser import UnsupportedPTXError, split_list
from .table import NO_TYPE, translates

# Cache hints and memory orders change nothing when threads take turns on one core.
_CACHE_HINTS = "nc ca cg cs lu cv wb wt"
_MEMORY_ORDERS = "weak volatile relaxed acquire release acq_rel cta gpu sys"

_ATOMIC_UPDATES = {
    "add": "{old} + {operand}",
    "and": "{old} & {operand}",
    "or": "{old} | {operand}",
    "xor": "{old} ^ {operand}",
    "min": "{old} < {operand} ? {old} : {operand}",
    "max": "{old} > {operand} ? {old} : {operand}",
    "inc": "{old} >= {operand} ? 0 : {old} + 1",
    "exch": "{operand}",
    "cas": "{old} == {operand} ? {replacement} : {old}",
}


def elements(op: Operation, index: int) -> list[str]:
    """The registers of a vector operand such as `{%f1, %f2}`. A plain operand is a vector of one."""
    return [op.scope.bits(element) for element in split_list(op.operands[index].strip("{}"))]


def address_of(op: Operation, index: int) -> str:
    """The address in an operand such as `[%rd1+4]`."""
    return op.scope.bits(op.operands[index].strip("[] "))


def _declare_pointer(op: Operation, index: int, count: int, access: str) -> str:
    """Check an access through an address operand, and declare `pointer` to point at its first element."""
    address = address_of(op, index)
    size = count * op.width // 8
    if op.has("param") or op.has("local") or op.has("const"):
        pointer = f"(void *){address}"
    elif op.has("global"):
        pointer = f"global_pointer({address}, {size}, {access})"
    else:
        # A generic address may point into shared memory too.
        module = op.scope.module
        module.narrowest_shared_access = min(module.narrowest_shared_access, size)
        space = "shared" if op.has("shared") else "generic"
        pointer = f"{space}_pointer({address}, {size}, {access})"
    return f"{storage_type(op.type)} *pointer = {pointer};"


@translates(
    "ld ldu", INTEGER_TYPES | FLOAT_TYPES, f"global shared local param const v2 v4 {_CACHE_HINTS} {_MEMORY_ORDERS}"
)
def load(op: Operation) -> str:
    registers = elements(op, 0)
    loads = " ".join(f"{register} = pointer[{index}];" for index, register in enumerate(registers))
    return f"{{ {_declare_pointer(op, 1, len(registers), 'READ')} {loads} }}"


@translates("st", INTEGER_TYPES | FLOAT_TYPES, f"global shared local param v2 v4 {_CACHE_HINTS} {_MEMORY_ORDERS}")
def store(op: Operation) -> str:
    values = elements(op, 1)
    stores = " ".join(
        f"pointer[{index}] = {decode(value, storage_type(op.type))};" for index, value in enumerate(values)
    )
    return f"{{ {_declare_pointer(op, 0, len(values), 'WRITE')} {stores} }}"


@translates("atom red", INTEGER_TYPES | {"f32", "f64"}, f"global shared {' '.join(_ATOMIC_UPDATES)} {_MEMORY_ORDERS}")
def atomic_update(op: Operation) -> str:
    """`red` is `atom` without a destination for the old value."""
    if op.opcode == "red":
        op.operands = ["_", *op.operands]
    # The PTX manual has atom.add.f32 flush subnormals in global memory, but not in shared memory.
    flush = not op.has("shared")
    new_value = op.choose(_ATOMIC_UPDATES).format(
        old=decode("old", op.type, flush),
        operand=decode(op.bits(2), op.type, flush),
        replacement=op.read(-1),
    )
    steps = [
        _declare_pointer(op, 1, 1, "ATOMIC"),
        "u64 old = *pointer;",
        f"*pointer = {encode(new_value, op.type, flush)};",
        op.write_bits("old"),
    ]
    return f"{{ {' '.join(steps)} }}"


@translates("cp", NO_TYPE, "async ca cg shared global commit_group wait_group")
def copy_async(op: Operation) -> str:
    if op.has("commit_group"):
        return "commit_copies();"
    if op.has("wait_group"):
        return f"wait_for_copies({op.bits(0)});"
    if len(op.operands) > 3:
        raise UnsupportedPTXError("a copy must not be padded with zeros")
    module = op.scope.module
    module.narrowest_shared_access = min(module.narrowest_shared_access, int(op.operands[2]))
    return f"copy_async({address_of(op, 0)}, {address_of(op, 1)}, {op.bits(2)});"


@translates("cvta", ["u64"], "to global shared local const")
def convert_address(op: Operation) -> str:
    """A shared address is an offset. Addresses in every other space are already host addresses."""
    if not op.has("shared"):
        return op.write_bits(op.bits(1))
    sign = "-" if op.has("to") else "+"
    return op.write_bits(f"{op.bits(1)} {sign} (u64)shared_memory")


def _unpack(op: Operation) -> str:
    parts = elements(op, 0)
    bits = op.width // len(parts)
    moves = " ".join(f"{part} = (u{bits})(packed >> {bits * index});" for index, part in enumerate(parts))
    return f"{{ u64 packed = {op.bits(1)}; {moves} }}"


def _pack(op: Operation) -> str:
    parts = elements(op, 1)
    bits = op.width // len(parts)
    return op.write_bits(" | ".join(f"(u64)(u{bits}){part} << {bits * index}" for index, part in enumerate(parts)))


@translates("mov", TYPES)
def move(op: Operation) -> str:
    if op.operands[0].startswith("{"):
        return _unpack(op)
    if op.operands[1].startswith("{"):
        return _pack(op)
    if op.type == "pred":
        return op.write(op.read(1))
    return op.write_bits(op.bits(1))
