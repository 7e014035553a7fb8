"""All use of the private parts of `cupyx.jit`: pointers, the struct, registers, loops and calls of generated code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

from cupyx.jit import _builtin_funcs, _compile, _cuda_types, _interface
from cupyx.jit._internal_types import BuiltinFunc, Data


def jit_type(dtype: str) -> Any:
    """The type of a dtype's name, with a "*" for a pointer."""
    scalar = _cuda_types.Scalar(dtype.removesuffix("*"))
    return _cuda_types.Ptr(scalar) if dtype.endswith("*") else scalar


class ArgumentsType(_cuda_types.TypeBase):
    """The struct of `arguments.py`, whose fields a kernel reads as attributes."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields = fields

    def __str__(self) -> str:
        return "Arguments"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        return MethodType(lambda _, struct: Data(f"{struct.code}.{name}", jit_type(self._fields[name])), self)


class Call(BuiltinFunc):
    """A function of the generated source, and the dtype or the type that it returns, if any."""

    def __init__(self, name: str, returns: str | ArgumentsType | None = None) -> None:
        self.name = name
        self.returns = jit_type(returns) if isinstance(returns, str) else returns or _cuda_types.void

    def call(self, env: Any, *arguments: Any) -> Any:
        return Data(f"{self.name}({', '.join(Data.init(argument, env).code for argument in arguments)})", self.returns)


class _LocalArray(_cuda_types.SharedMem):
    def declvar(self, name: str, init: Any) -> str:
        return f"{self.child_type} {name}[{self._size}]"


class _Registers(BuiltinFunc):
    """`registers(dtype, size)` is an array of one thread, which stays in registers if its indices are constant."""

    def call_const(self, env: Any, dtype: Any, size: int) -> Any:
        name = env.get_fresh_variable_name(prefix="_local")
        item = _cuda_types.Scalar(dtype)
        env.decls[name] = env.locals[name] = Data(name, _LocalArray(item, size))
        return Data(name, _cuda_types.Ptr(item))


registers = _Registers()


class Range(_builtin_funcs.RangeFunc):
    """A `range` whose loop is unrolled so many times, or wholly. Unlike `jit.range`'s, its bounds may be variables."""

    def __init__(self, unroll: bool | int) -> None:
        self._unroll = unroll

    def call(self, env: Any, *bounds: Any) -> Any:
        loop = super().call(env, *bounds)
        loop.unroll = self._unroll
        return loop


unrolled = Range(True)
not_unrolled = Range(1)


def device_rawkernel(function: Callable[..., Any]) -> Any:
    """As `jit.rawkernel(device=True)`, without its warning. `cupyx.jit` wants that word in a decorator's name."""
    return _interface._JitRawKernel(function, "cuda", True)


def source_of(
    kernel: Callable[..., None],
    parameter_types: Sequence[Any],
    functions: str,
    occupancy: tuple[int, int] | None = None,
) -> str:
    """CUDA C for a kernel, after the functions that it calls.

    `occupancy` is the threads in a block, and the blocks that a multiprocessor must have the registers for.
    """
    attributes = ['extern "C"', "__global__"]
    if occupancy:
        attributes.append(f"__launch_bounds__{occupancy}")
    code = _compile.transpile(kernel, attributes, "cuda", parameter_types, _cuda_types.void).code
    code = code.replace("__device__ ", "__device__ __forceinline__ ")  # or arrays passed to them would leave registers
    # Without CuPy's headers, compiling is ten times as quick.
    return "\n".join([functions, *(line for line in code.splitlines() if not line.startswith("#include"))])
