"""Branches, calls, barriers and warp operations."""

from .operands import Operation, c_name
from .parser import UnsupportedPTXError, split_list
from .table import NO_TYPE, translates


@translates("bra", NO_TYPE, "uni")
def branch(op: Operation) -> str:
    return f"goto {c_name(op.operands[0])};"


@translates("brx", NO_TYPE, "idx uni")
def indirect_branch(op: Operation) -> str:
    labels = op.scope.branch_targets[op.operands[1]]
    cases = " ".join(f"case {index}: goto {c_name(label)};" for index, label in enumerate(labels))
    return f'switch ({op.read(0, "u32")}) {{ {cases} default: fault("branch index out of range"); }}'


@translates("call", NO_TYPE, "uni")
def call(op: Operation) -> str:
    """The operands are `(result), name, (arguments)`, and either list may be absent."""
    arguments = []
    for operand in op.operands:
        if operand.startswith("("):
            arguments += split_list(operand.strip("()"))
        else:
            name = operand
    if name == "__assertfail":
        return 'fault("assertion failed");'
    if name == "vprintf":
        return 'fault("printf is not supported");'
    if name not in op.scope.module.functions:
        raise UnsupportedPTXError(f"the module does not define {name}")
    pointers = ", ".join(f"(void *){op.scope.bits(argument)}" for argument in arguments)
    return f"{c_name(name)}({pointers});"


@translates("ret", NO_TYPE, "uni")
def return_(op: Operation) -> str:
    return "return;"


@translates("exit", NO_TYPE)
def exit_(op: Operation) -> str:
    if not op.scope.is_kernel:
        raise UnsupportedPTXError("a thread can exit only from the kernel itself")
    return "return;"


@translates("trap", NO_TYPE)
def trap(op: Operation) -> str:
    return 'fault("trap");'


@translates("membar fence", NO_TYPE, "cta gl gpu sys sc acq_rel")
def memory_fence(op: Operation) -> str:
    """Threads take turns on one core, so each sees every earlier write already."""
    return ";"


@translates("bar barrier", NO_TYPE, "cta sync aligned warp")
def barrier(op: Operation) -> str:
    op.scope.module.synchronizes = True
    if op.has("warp"):
        return f"warp_ballot(0, {op.read(0, 'u32')});"
    if len(op.operands) > 1:
        raise UnsupportedPTXError("a barrier must be for the whole block")
    return "block_barrier(0);"


@translates("bar barrier", ["u32", "pred"], "cta red aligned popc and or")
def barrier_with_vote(op: Operation) -> str:
    op.scope.module.synchronizes = True
    if len(op.operands) > 3:
        raise UnsupportedPTXError("a barrier must be for the whole block")
    vote = op.read(2, "pred")
    results = {
        "popc": f"block_barrier({vote})",
        "or": f"block_barrier({vote}) != 0",
        "and": f"block_barrier(!{vote}) == 0",
    }
    return op.write(op.choose(results))


@translates("vote", ["b32", "pred"], "sync ballot any all")
def warp_vote(op: Operation) -> str:
    op.scope.module.synchronizes = True
    vote = op.read(1, "pred")
    mask = op.read(2, "u32")
    results = {
        "ballot": f"warp_ballot({vote}, {mask})",
        "any": f"warp_ballot({vote}, {mask}) != 0",
        "all": f"warp_ballot(!{vote}, {mask}) == 0",
    }
    return op.write(op.choose(results))


@translates("shfl", ["b32"], "sync up down bfly idx")
def shuffle(op: Operation) -> str:
    op.scope.module.synchronizes = True
    mode = op.choose({"up": "SHUFFLE_UP", "down": "SHUFFLE_DOWN", "bfly": "SHUFFLE_BFLY", "idx": "SHUFFLE_IDX"})
    value, predicate = op.destination_pair()
    arguments = ", ".join(op.sources())
    return f"{{ int in_range; {value} = warp_shuffle({mode}, {arguments}, &in_range); {predicate} = in_range; }}"
