"""The processor that kernels are compiled for."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, wraps
from typing import Any, TypeVar

from llvmlite import binding

from gpuprox._backends.cpu.ir import Code

Made = TypeVar("Made")
_compiling = threading.Lock()
# A child must not inherit LLVM in the middle of a compilation.
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


@dataclass(frozen=True, eq=False)
class Target:
    """A processor's name and features, as LLVM spells them. Kernels are cached for each instance."""

    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @cached_property
    def vector_bytes(self) -> int:
        if self.has("avx512f"):
            return 64
        return 32 if self.has("avx2") else 16

    @cached_property
    def registers(self) -> int:
        return 16 if self.has("sse2") and not self.has("avx512f") else 32

    @cached_property
    def has_byte_dot(self) -> bool:
        return self.has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")


@cache
def host() -> Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return Target(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


def compiled_once(compile_it: Callable[..., Made]) -> Callable[..., Made]:
    """Cache code that is called by address. If two threads compile it at once, both must get the copy that is kept."""
    kept: dict[tuple[Any, ...], Made] = {}

    @wraps(compile_it)
    def cached(*key: Any) -> Made:
        return kept[key] if key in kept else kept.setdefault(key, compile_it(*key))

    return cached


class Compiled:
    """Owns the machine code of one function. Calling `run` releases the GIL."""

    def __init__(self, code: Code, target: Target) -> None:
        with _compiling:
            machine = binding.Target.from_default_triple().create_target_machine(
                target.cpu, target.features, opt=2, jit=True
            )
            module = binding.parse_assembly(str(code), binding.create_context())
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            # The loops are already vectorised and unrolled as they should be.
            tuning = binding.create_pipeline_tuning_options(speed_level=1)
            tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
            passes = binding.create_pass_builder(machine, tuning)
            passes.getModulePassManager().run(module, passes)
            self._owner = binding.create_mcjit_compiler(module, machine)
            self._owner.finalize_object()
            self.address: int = self._owner.get_function_address("kernel")
        signature = [ctypes.c_void_p] * len(code.pointers) + [ctypes.c_int64] * len(code.integers)
        self.run: Any = ctypes.CFUNCTYPE(None, *signature)(self.address)
