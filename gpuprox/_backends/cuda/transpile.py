"""All use of the private parts of `cupyx.jit`: pointers, register arrays and calls to the traced functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cupyx.jit import _compile, _cuda_types, _interface
from cupyx.jit._internal_types import BuiltinFunc, Data


class _Struct(_cuda_types.TypeBase):
    def __str__(self) -> str:
        return "Operands"


class Call(BuiltinFunc):
    """A function of the generated source. It returns a dtype, "operands", or nothing."""

    def __init__(self, name: str, returns: str | None = None) -> None:
        self.name = name
        self.returns = (
            _Struct() if returns == "operands" else _cuda_types.Scalar(returns) if returns else _cuda_types.void
        )

    def call(self, env: Any, *arguments: Any) -> Any:
        return Data(f"{self.name}({', '.join(Data.init(argument, env).code for argument in arguments)})", self.returns)


class _Private(_cuda_types.SharedMem):
    def declvar(self, name: str, init: Any) -> str:
        return f"{self.child_type} {name}[{self._size}]"


class _Registers(BuiltinFunc):
    """`registers(dtype, size)` is an array of one thread, which stays in registers if its indices are constant."""

    def call_const(self, env: Any, dtype: Any, size: int) -> Any:
        name, item = env.get_fresh_variable_name(prefix="_own"), _cuda_types.Scalar(dtype)
        env.decls[name] = env.locals[name] = Data(name, _Private(item, size))
        return Data(name, _cuda_types.Ptr(item))


registers = _Registers()


def device_function(function: Callable[..., Any]) -> Any:
    """As `jit.rawkernel(device=True)`, without its warning that the interface may change."""
    return _interface._JitRawKernel(function, "cuda", True)


def source_of(kernel: Callable[..., None], parameters: Sequence[str], functions: str = "") -> str:
    """CUDA C for a kernel, whose parameters are dtypes, with a "*" for a pointer."""
    scalars = [_cuda_types.Scalar(name.rstrip("*")) for name in parameters]
    types = [_cuda_types.Ptr(scalar) if name.endswith("*") else scalar for name, scalar in zip(parameters, scalars)]
    code = _compile.transpile(kernel, ['extern "C"', "__global__"], "cuda", types, _cuda_types.void).code
    # Without CuPy's headers, compiling is ten times as quick.
    return "\n".join([functions, *(line for line in code.splitlines() if not line.startswith("#include"))])
