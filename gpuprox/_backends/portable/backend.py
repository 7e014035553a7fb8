"""The portable backend: jobs as blocks of ordinary array operations, which keep gradients and `jit`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from array_api_compat import is_writeable_array

from gpuprox._backends import from_matrix
from gpuprox._backends.base import GPU_TUNING, HOST_TUNING, Backend, Tuning
from gpuprox._backends.job import Job, Rows
from gpuprox._backends.portable.evaluate import Evaluation, can_evaluate
from gpuprox._compiler.folds import Folded
from gpuprox._compiler.reductions import Condensed, Matrix, Nearest, Paired, Reduction, TopK, Within
from gpuprox._inputs.limits import Limits, Share
from gpuprox._inputs.process import free_host_bytes
from gpuprox._ranges import Block, blocks_or_empty
from gpuprox._types import Array, Namespace

_LIVE_ARRAYS = 6  # arrays of a block's size that a long term holds at once
_MAX_HOST_ARRAY_BYTES = 2**23  # larger ones leave the cache
_TRACED_TUNING = Tuning(block_numbers=math.inf)  # a compiler plans its own memory


class Portable(Backend):
    """Evaluates programs with the caller's own library.

    `recompute(function, *arrays)`, if given, calls a function without saving its temporaries for the gradient.
    `in_one_block` leaves it to a compiler to plan the memory.
    """

    def __init__(
        self,
        xp: Namespace,
        device: Any,
        *,
        on_host: bool = False,
        can_read_values: bool = True,
        needs_gradients: bool = False,
        in_one_block: bool = False,
        recompute: Callable[..., Array] | None = None,
    ) -> None:
        self.xp = xp
        self.device = device
        self.index_dtype = xp.__array_namespace_info__().default_dtypes(device=device)["indexing"]
        self.can_read_values = can_read_values
        self.needs_gradients = needs_gradients
        self._on_host = on_host
        self._in_one_block = in_one_block
        self._recompute = recompute

    @property
    def tuning(self) -> Tuning:
        if not self.can_read_values:
            return _TRACED_TUNING
        return HOST_TUNING if self._on_host else GPU_TUNING

    def supports(self, op: str) -> bool:
        return can_evaluate(op)

    def run(self, job: Job, reduction: Reduction[Any]) -> Any:
        match reduction:
            case Matrix(out):
                blocks = (self._matrix_rows(job.block(block)) for block in self._x_blocks(job))
                return self.concat_blocks(blocks, job.x.count, -2, out)
            case Condensed(out):
                blocks = (self._condensed_rows(job, block) for block in self._x_blocks(job))
                return self.concat_blocks(blocks, math.comb(job.x.count, 2), -1, out)
            case Paired():
                return self._row_by_row(job)[..., 0]
            case Nearest(best):
                return best.add_lists(*from_matrix.nearest(self, job, best.k))
            case Within():
                return from_matrix.within(self, job, reduction)
            case Folded():
                return from_matrix.fold(self, job, reduction)
        raise NotImplementedError(f"the portable backend has no reduction {reduction!r}")

    def map_rows(self, job: Job) -> Rows:
        result = self._row_by_row(job._replace(y=job.x))
        return Rows(result) if job.program.outputs[0].per_column else Rows(job.x.values, result)

    def top_k(self, rows_shape: tuple[int, ...], k: int, dtype: str) -> TopK:
        return from_matrix.SortedTopK(self, rows_shape, k, dtype)

    def free_bytes(self) -> float:
        return free_host_bytes() if self._on_host else math.inf

    def ensure_room(self, size: int, shape: tuple[int, ...], advice: str) -> None:
        if self.can_read_values:  # a traced program may run elsewhere, and on other sizes
            super().ensure_room(size, shape, advice)

    def block_bytes(self, limits: Limits, share: float = Share.SCRATCH) -> float:
        return math.inf if self._in_one_block else super().block_bytes(limits, share)

    def fill_diagonal(self, matrix: Array, offset: int, value: float) -> Array:
        n, m = matrix.shape[-2:]
        return self.xp.where(self.arange(offset, n + offset)[:, None] == self.arange(m), value, matrix)

    def concat_blocks(self, blocks: Iterable[Array], length: int, axis: int, out: Array | None = None) -> Array:
        can_write = not self.needs_gradients and is_writeable_array(self.xp.empty(0, device=self.device))
        if out is not None or can_write:
            return super().concat_blocks(blocks, length, axis, out)
        first, *others = blocks
        return self.xp.concat([first, *others], axis=axis) if others else first

    def _items_per_block(self, job: Job, item_numbers: int) -> float:
        return math.inf if self._in_one_block else self._items_that_fit(job, item_numbers)

    def _items_that_fit(self, job: Job, item_numbers: int) -> float:
        """How many items of this many numbers, in each batch, one array of a block may hold."""
        array_bytes = job.limits.bytes_for(Share.SCRATCH) / _LIVE_ARRAYS
        if self._on_host:
            array_bytes = min(array_bytes, _MAX_HOST_ARRAY_BYTES)
        item_bytes = np.dtype(job.program.compute_dtype).itemsize * item_numbers * math.prod(job.batch_shape)
        return array_bytes / max(1, item_bytes)

    def _x_blocks(self, job: Job) -> list[Block]:
        return blocks_or_empty(job.x.count, self._items_per_block(job, job.y.count * job.x.width))

    def _matrix_rows(self, job: Job) -> Array:
        """The matrix of one block of x."""
        y_blocks = blocks_or_empty(job.y.count, self._items_per_block(job, job.x.count * job.x.width))
        blocks = (self._by_broadcasting(job.block(None, block)) for block in y_blocks)
        matrix = self.concat_blocks(blocks, job.y.count, -1)
        job.limits.report(math.prod(matrix.shape))
        return matrix

    def _by_broadcasting(self, job: Job) -> Array:
        evaluation = Evaluation.of_all_pairs(self, job)
        if self._recompute is None:
            return evaluation.output()[..., 0]
        names = list(evaluation.operands)

        def output(*arrays: Array) -> Array:
            return Evaluation(self, job, dict(zip(names, arrays))).output()[..., 0]

        return self._recompute(output, *evaluation.operands.values())

    def _condensed_rows(self, job: Job, block: Block) -> Array:
        start, stop = block
        height, length = stop - start, job.y.count - start
        matrix = self._matrix_rows(job.block(block, (start, job.y.count)))
        above_diagonal = np.flatnonzero(np.arange(height)[:, None] < np.arange(length))
        places = self.xp.asarray(above_diagonal, dtype=self.index_dtype, device=self.device)
        return self.xp.take(self.xp.reshape(matrix, (*job.batch_shape, height * length)), places, axis=-1)

    def _row_by_row(self, job: Job) -> Array:
        """The output for each row of x with the same row of y, or for each listed pair."""

        def chosen(rows: Rows, index: Array | None, start: int, stop: int) -> Rows:
            if index is None:
                return rows.block(start, stop)
            return rows.take(self.xp, index[start:stop])

        def output(block: Block) -> Array:
            part = job._replace(x=chosen(job.x, job.x_index, *block), y=chosen(job.y, job.y_index, *block))
            return Evaluation.of_same_rows(self, part).output()

        count = job.x.count if job.x_index is None else job.x_index.shape[0]
        blocks = blocks_or_empty(count, self._items_per_block(job, job.x.width))
        return self.concat_blocks(map(output, blocks), count, -2)
