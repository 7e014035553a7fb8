"""Hold gpuprox and its peers to AVX2 without VNNI, which is what most x86 laptops have."""

import os
import subprocess
import sys

from gpuprox._backends.cpu import target

# Each library reads these once, as it is loaded. NumKong has no such setting.
PEER_SETTINGS = {
    "OPENBLAS_CORETYPE": "Haswell",  # NumPy, SciPy, scikit-learn and faiss
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "FAISS_SIMD_LEVEL": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def hold():
    """NumPy is loaded already, so a process that lacks the settings runs itself again with them."""
    if not target.host().has("avx2"):
        sys.exit("--avx2 needs a processor with AVX2")
    if not PEER_SETTINGS.items() <= os.environ.items():
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | PEER_SETTINGS))
    narrower = target.host().without(*target.BEYOND_AVX2)
    target.host = lambda: narrower
