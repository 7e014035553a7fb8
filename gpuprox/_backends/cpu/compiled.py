"""Turn a function's LLVM text into machine code that can be called."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, wraps
from itertools import count
from typing import Any

import llvmlite
from llvmlite import binding

from gpuprox._backends import disk_cache
from gpuprox._backends.cpu.ir import Code
from gpuprox._backends.cpu.target import Target
from gpuprox._inputs.forking import no_fork

_library_numbers = count()
_MACHINE_OPTIONS = {"opt": 2, "jit": True}
# The loops are already vectorised and unrolled as they should be.
_PASS_OPTIONS = {"speed_level": 1, "loop_unrolling": False, "loop_vectorization": False, "slp_vectorization": False}


def compiled_once[Made](compile_it: Callable[..., Made]) -> Callable[..., Made]:
    """Cache code that is called by address. If two threads compile it at once, both must get the copy that is kept."""
    kept: dict[tuple[Any, ...], Made] = {}

    @wraps(compile_it)
    def cached(*key: Any) -> Made:
        return kept[key] if key in kept else kept.setdefault(key, compile_it(*key))

    return cached


@cache
def _machine(target: Target) -> Any:
    triple = binding.Target.from_default_triple()
    return triple.create_target_machine(target.cpu, target.features, **_MACHINE_OPTIONS)


@cache
def _linker() -> Any:
    return binding.create_lljit_compiler(suppress_errors=True)


def _object_code(text: str, target: Target) -> bytes:
    machine = _machine(target)
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        tuning = binding.create_pipeline_tuning_options()
        for name, value in _PASS_OPTIONS.items():
            setattr(tuning, name, value)
        with binding.create_pass_builder(machine, tuning) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
        return machine.emit_object(module)


def _cached_object_code(text: str, target: Target) -> bytes:
    compiler = llvmlite.__version__, binding.llvm_version_info, _MACHINE_OPTIONS, _PASS_OPTIONS
    key = f"{compiler} {binding.get_default_triple()} {target.cpu} {target.features}\n{text}"
    return disk_cache.load_or_compile(key, lambda: _object_code(text, target))


class Compiled:
    """Owns the machine code of one function, and nothing of the compiler. Calling `run` releases the GIL."""

    def __init__(self, code: Code) -> None:
        with no_fork:
            library = binding.JITLibraryBuilder().add_object_img(_cached_object_code(str(code), code.target))
            for name, address in code.callees.items():
                library.import_symbol(name, address)
            library = library.add_current_process().export_symbol("kernel")
            self._owner = library.link(_linker(), f"kernel {next(_library_numbers)}")
        self.address: int = self._owner["kernel"]
        signature = [ctypes.c_void_p] * len(code.pointers) + [ctypes.c_int64] * len(code.integers)
        self.run: Any = ctypes.CFUNCTYPE(None, *signature)(self.address)
