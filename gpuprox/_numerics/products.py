"""A matrix product by the backend's own kernel."""

from __future__ import annotations

from functools import cache

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix
from gpuprox._inputs.limits import Limits
from gpuprox._types import Array, dtype_name


@cache
def _dot_product(dtype: str) -> Program:
    return Program([node("sum", node("multiply", X, Y))], dtype, dtype)


def reproducible_product(backend: Backend, rows: Array, others: Array, limits: Limits) -> Array:
    """rows @ others.mT. Unlike BLAS, this gives a row the same bits whatever the other rows are."""
    dtype = dtype_name(rows)
    x = Rows(backend.contiguous(rows, dtype))
    y = Rows(backend.contiguous(others, dtype))
    return backend.run(Job(_dot_product(dtype), x, y, limits=limits), Matrix())
