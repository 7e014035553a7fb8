"""What all work on Dask arrays shares: their blocks as delayed values, and trees of tasks over them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from gpuprox._backends.devices import data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._inputs.arrays import is_sparse
from gpuprox._inputs.conversion import as_array
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.process import usable_cores
from gpuprox._numerics.blocks import summarize_rows
from gpuprox._types import Array

_FAN_IN = 4
task = partial(dask.delayed, pure=False)


class DelayedBlock(NamedTuple):
    start: int
    stop: int
    value: Any


def as_matrix(array: Array, argument: str, whole_axis: int) -> Any:
    """A Dask matrix whose blocks each span one whole axis."""
    array = da.asarray(array)
    if array.ndim != 2 or any(map(math.isnan, array.shape)):
        raise ValueError(
            f"with Dask, {argument} must be a matrix of known shape, got {array.shape}: see compute_chunk_sizes"
        )
    return array.rechunk({whole_axis: -1})


def delayed_blocks(array: Any, axis: int) -> list[DelayedBlock]:
    """Those that are not empty, or else one that is."""
    stops = np.cumsum(array.chunks[axis]).tolist()
    blocks = list(map(DelayedBlock, [0, *stops], stops, array.to_delayed().ravel()))
    return [block for block in blocks if block.start < block.stop] or blocks[:1]


def in_a_tree(combine: Callable[[list[Any]], Any], parts: Sequence[Any]) -> Any:
    while len(parts) > 1:
        parts = [task(combine)(parts[k : k + _FAN_IN]) for k in range(0, len(parts), _FAN_IN)]
    return parts[0]


def _added(parts: Sequence[Any]) -> Any:
    """The sum of arrays, or of summaries that hold arrays."""
    arrays = vars(parts[0]).values() if is_dataclass(parts[0]) else parts
    with data_device(*arrays):
        return reduce(operator.add, parts)


def delayed_sum(parts: Sequence[Any]) -> Any:
    return in_a_tree(_added, parts)


def as_lazy_array(value: Any, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
    """A dense result, in the library of the blocks of `like`."""
    block = like._meta.data if is_sparse(like._meta) else like._meta
    return da.from_delayed(value, shape, dtype, meta=da.utils.meta_from_array(block, len(shape), dtype))


def limits_per_task(limits: Limits, tasks: int) -> Limits:
    """Dask runs tasks side by side, so each takes its share of the cores, and no more than `memory` of a GPU."""
    threads = limits.threads or max(1, usable_cores() // tasks)
    return limits._replace(threads=threads, progress=False, is_memory_given=True)


def _block_summary(summarize: Callable[..., Any], device: str | None, block: Array) -> Any:
    block = as_array(block, "Y")
    route = choose_route({"Y": block}, device=device)
    with route.backend.scope():
        return summarize_rows(route, summarize, block)


def delayed_summary(summarize: Callable[..., Any], blocks: Sequence[DelayedBlock], device: str | None = None) -> Any:
    return delayed_sum([task(partial(_block_summary, summarize, device))(block.value) for block in blocks])
