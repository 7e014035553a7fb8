"""Array code applied to a block of rows at a time, so that its temporaries stay small and in the cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.routes import Route
from gpuprox._inputs.arrays import is_sparse
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import Block, blocks_or_empty
from gpuprox._types import Array, dtype_name

_MAX_ROWS_FOR_A_COVARIANCE = 1024


def row_blocks(backend: Backend, array: Array, min_rows: int = 1) -> list[Block]:
    """These depend on the shape alone, so that no option changes the bits of a result."""
    row_numbers = max(1, math.prod(array.shape[:-2]) * array.shape[-1])
    return blocks_or_empty(array.shape[-2], max(backend.tuning.block_numbers / row_numbers, min_rows))


def summarize_rows(route: Route, summarize: Callable[..., Any], array: Array) -> Any:
    """The sum of `summarize(xp, rows)` over the blocks of an array."""
    backend = route.backend

    def summary(block: Block) -> Any:
        rows = slice(*block)
        dense = route.upload(array[rows].toarray() if is_sparse(array) else array[..., rows, :])
        return summarize(backend.xp, backend.contiguous(dense, dtype_name(dense)))

    # A full covariance is as large as the width squared, which takes as many rows to pay for.
    is_full = getattr(summarize, "keywords", {}).get("full")
    min_rows = min(array.shape[-1], _MAX_ROWS_FOR_A_COVARIANCE) if is_full else 1
    with np.errstate(all="ignore"):
        return reduce(operator.add, backend.map(summary, row_blocks(backend, array, min_rows), Limits()))


def map_rows(backend: Backend, function: Callable[[Array], Array], array: Array, limits: Limits | None = None) -> Array:
    """`function(array)`, for a function that treats each row alone."""
    with np.errstate(all="ignore"):
        return backend.map_blocks(function, array, row_blocks(backend, array), limits or Limits())


def map_fitting_rows(
    backend: Backend, function: Callable[[Array], Array], array: Array, limits: Limits | None = None
) -> Array:
    """As `map_rows`, where the temporaries of the whole array are known to fit. Blocks then serve only a cache."""
    return function(array) if backend.tuning.fuses_elementwise else map_rows(backend, function, array, limits)
