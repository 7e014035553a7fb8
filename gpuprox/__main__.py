"""`python -m gpuprox` computes one matrix on each backend that it finds, and checks that they agree."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

import gpuprox as gp
from gpuprox._inputs.arrays import to_host

# Each library's name, its module, and a function that moves rows to it.
_LIBRARIES: list[tuple[str, str, Callable[[Any, np.ndarray], Any]]] = [
    ("NumPy", "numpy", lambda xp, rows: rows),
    ("CuPy", "cupy", lambda xp, rows: xp.asarray(rows)),
    ("PyTorch", "torch", lambda xp, rows: xp.asarray(rows, device="cuda" if xp.cuda.is_available() else "cpu")),
    ("JAX", "jax", lambda xp, rows: xp.numpy.asarray(rows)),
    ("array-api-strict", "array_api_strict", lambda xp, rows: xp.asarray(rows)),
]


def main() -> int:
    rows = np.random.default_rng(0).random((1000, 64), np.float32)
    answer = np.array([np.linalg.norm(rows - row.astype(float), axis=1) for row in rows])
    print(f"Euclidean distances between {len(rows):,} rows, {rows.shape[1]} wide, against plain NumPy in float64")
    failed = False
    for name, module, convert in _LIBRARIES:
        if not find_spec(module):
            print(f"{name:<17}not installed")
            continue
        try:
            array = convert(importlib.import_module(module), rows)
        except (ImportError, RuntimeError) as error:
            print(f"{name:<17}installed, but not usable: {str(error).strip().splitlines()[0]}")
            continue
        gp.cdist(array)  # compiles
        start = time.perf_counter()
        matrix = to_host(gp.cdist(array))
        elapsed = time.perf_counter() - start
        agrees = np.allclose(matrix, answer, rtol=1e-5, atol=0)
        print(f"{name:<17}{'agrees' if agrees else 'DISAGREES'} in {1000 * elapsed:.1f} ms")
        failed |= not agrees
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
