"""Find NaN in an array without making a mask of its size."""

from __future__ import annotations

from gpuprox._backends.base import Backend
from gpuprox._inputs.arrays import is_sparse
from gpuprox._types import Array, dtype_name


def may_have_nan(backend: Backend, values: Array) -> bool:
    """True for any floats under `jit`, where values cannot be read."""
    if "float" not in dtype_name(values):
        return False
    stored = values.data if is_sparse(values) else values
    # The maximum is NaN if any value is, and needs no temporary.
    return 0 not in stored.shape and backend.may_be_true(backend.xp.isnan(backend.xp.max(stored)))
