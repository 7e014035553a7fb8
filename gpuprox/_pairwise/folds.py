"""Collect a `Fold` over the rows of the reference."""

from __future__ import annotations

from functools import reduce

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._compiler.folds import Fold
from gpuprox._pairwise.comparison import BlockPair, Collector, Comparison, Part
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array, widest_float

# A backend folds this many rows of y in the compute dtype. Their states are merged in the widest float, in order.
_Y_BLOCK_ROWS = 4096


class FoldCollector(Collector):
    """A part is the fold's state for each row of x. The result has a value for each, in `dtype`."""

    def __init__(self, fold: Fold, dtype: str) -> None:
        self.fold = fold
        self.dtype = dtype

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        backend, job = comparison.backend, blocks.job
        xp, shape = backend.xp, (*job.batch_shape, job.x.count)
        dtype = widest_float(xp, backend.device)
        state = tuple(xp.full(shape, value, dtype=dtype, device=backend.device) for value in self.fold.init)
        for y_block in blocks_of(job.y.count, _Y_BLOCK_ROWS):
            new = tuple(xp.astype(array, dtype) for array in backend.run(job.block(None, y_block), self.fold))
            state = self.merge(backend, [state, new], (0, job.x.count))
        return state

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        with np.errstate(all="ignore"):
            return reduce(lambda state, other: tuple(self.fold.merge(backend.xp, state, other)), parts)

    def join(self, backend: Backend, parts: list[Part]) -> Part:
        return tuple(backend.xp.concat(arrays, axis=-1) for arrays in zip(*parts))

    def finish(self, backend: Backend, part: Part, row_count: int) -> Array:
        with np.errstate(all="ignore"):
            return backend.xp.astype(self.fold.finish(backend.xp, part), getattr(backend.xp, self.dtype))
