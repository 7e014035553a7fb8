"""The processor that kernels are compiled for."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from llvmlite import binding

BEYOND_AVX2 = ("avx512", "avx10", "avxvnni")


@dataclass(frozen=True, eq=False)
class Target:
    """A processor's name and features, as LLVM spells them. Kernels are cached for each instance."""

    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def without(self, *prefixes: str) -> Target:
        """A lesser processor, for tests and benchmarks: it lacks the features whose names start so."""
        dropped = tuple(f"+{prefix}" for prefix in prefixes)
        features = [f"-{name[1:]}" if name.startswith(dropped) else name for name in self.features.split(",")]
        return Target(self.cpu, ",".join(features))

    @cached_property
    def vector_bytes(self) -> int:
        if self.has("avx512f"):
            return 64
        return 32 if self.has("avx2") else 16

    @cached_property
    def registers(self) -> int:
        return 16 if self.has("sse2") and not self.has("avx512f") else 32


def _host_features() -> list[str]:
    features = []
    with suppress(RuntimeError):  # on some Arm systems LLVM knows only the processor's name
        features += binding.get_host_cpu_features().flatten().split(",")
    # LLVM does not look for Arm's dot-product instructions, but NumPy does.
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    if "ASIMDDP" in extensions.get("baseline", []) + extensions.get("found", []):
        features.append("+dotprod")
    return features


@cache
def host() -> Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return Target(binding.get_host_cpu_name(), ",".join(_host_features()))
