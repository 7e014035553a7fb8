"""Array code applied to a few rows at a time, so that its temporaries stay small and in the cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gpuprox._backends.base import Limits, spans
from gpuprox._backends.dispatch import Route
from gpuprox._inputs.arrays import is_sparse
from gpuprox._types import Array, dtype_name

_HOST_NUMBERS, _DEVICE_NUMBERS = 2**18, 2**22


def row_spans(engine: Any, array: Array, least: int = 1) -> list[tuple[int, int]]:
    """These depend on the shape alone, so that no option changes the bits of a result."""
    numbers = (_HOST_NUMBERS if engine.on_host else _DEVICE_NUMBERS) if engine.eager else 2**62
    step = numbers / max(1, math.prod(array.shape[:-2]) * array.shape[-1])
    return spans(array.shape[-2], max(step, least)) or [(0, 0)]


def summarized(route: Route, summarize: Callable[..., Any], array: Array) -> Any:
    """The sum of `summarize(xp, rows)` over all the rows."""
    engine = route.engine

    def summary(span: tuple[int, int]) -> Any:
        rows = array[span[0] : span[1]].toarray() if is_sparse(array) else array[..., span[0] : span[1], :]
        rows = engine.upload(rows) if route.streams else rows
        return summarize(engine.xp, engine.dense(rows, dtype_name(rows)))

    # A full covariance is as large as the width squared, which takes as many rows to pay for.
    least = min(array.shape[-1], 1024) if getattr(summarize, "keywords", {}).get("full") else 1
    with np.errstate(all="ignore"):
        return reduce(operator.add, engine.map(summary, row_spans(engine, array, least), Limits()))


def mapped(engine: Any, function: Callable[[Array], Array], array: Array, limits: Limits | None = None) -> Array:
    """`function(array)`, for one that treats each row alone."""
    ranges = row_spans(engine, array)
    with np.errstate(all="ignore"):
        first = function(array[..., : ranges[0][1], :])
        if not engine.fused or len(ranges) == 1:
            rest = (function(array[..., start:stop, :]) for start, stop in ranges[1:])
            return engine.joined((part for parts in ([first], rest) for part in parts), array.shape[-2], -2)
        out = engine.xp.empty((*first.shape[:-2], array.shape[-2], first.shape[-1]), dtype=first.dtype)

        def fill(span: tuple[int, int]) -> None:
            out[..., span[0] : span[1], :] = function(array[..., span[0] : span[1], :]) if span[0] else first

        for _ in engine.map(fill, ranges, limits or Limits()):
            pass
    return out
