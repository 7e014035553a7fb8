"""The gradients of a job's operands, from the cotangent of its result, by the kernels of the CPU or CUDA backend."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.backward import Backward, backward, repairs_taken
from gpuprox._compiler.derivatives import Path, without_nan_marks
from gpuprox._compiler.graph import Node, Y, walk
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Condensed, Matrix, Paired, SumOverY
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array

_SPARE_MATRICES = 3  # beside the coefficients: copies of the cotangent and the result, and a part that is being summed
_SPARE_ROWS = 4  # for each row of a block: its copy, its gradient, and those of column operands
_CONDENSED_BLOCKS, _MIN_CONDENSED_ROWS = 8, 192  # more blocks waste less below the diagonal, but each takes some calls

Kind = type[Matrix | Condensed | Paired]


class Wanted(NamedTuple):
    x: bool
    y: bool
    column_operands: bool
    scalars: tuple[str, ...]


class Gradients(NamedTuple):
    """Each has its operand's shape and the compute dtype, or is None if it was not wanted."""

    x: Array | None
    y: Array | None
    column_operands: Array | None
    scalars: dict[str, Array]


@lru_cache(maxsize=1024)
def can_pull_back(program: Program) -> bool:
    """Whether the program reads plain floats, and not codes, bits or bytes."""
    if program.storage_dtype != program.compute_dtype:
        return False
    nodes = walk([without_nan_marks(program.outputs[0])])
    return not any(n.op in ("x_stat", "y_stat", "common_bits", "byte_dot") for n in nodes)


@lru_cache(maxsize=1024)
def _wanted_leaves(program: Program, wanted: Wanted) -> frozenset[Node]:
    by_op = {"x": wanted.x, "x_at": wanted.x, "y": wanted.y, "y_at": wanted.y, "column": wanted.column_operands}
    nodes = walk(program.outputs)
    return frozenset(n for n in nodes if by_op.get(n.op) or (n.op == "scalar" and n.value in wanted.scalars))


def _with_one_batch_axis(array: Array, other_axes: int = 2) -> Array:
    split = array.ndim - other_axes
    return array.reshape(math.prod(array.shape[:split]), *array.shape[split:])


class _Operand:
    """Owns the gradient of x, y or the column operands. `batches` says which batch each one of the result reads."""

    def __init__(self, backend: Backend, values: Array, batches: np.ndarray, is_wanted: bool) -> None:
        self._xp = backend.xp
        self._values = _with_one_batch_axis(values)
        self._batches = batches
        self._is_broadcast = len(batches) != len(self._values)
        self.gradient = self._xp.zeros(values.shape, dtype=values.dtype) if is_wanted else None

    def read(self, batches: slice, rows: slice) -> Array:
        picked = self._xp.asarray(self._batches[batches]) if self._is_broadcast else batches
        return self._xp.ascontiguousarray(self._values[picked, rows])

    def add(self, batches: slice, place: tuple[slice | int, ...], part: Array) -> None:
        gradient = _with_one_batch_axis(self.gradient)[(slice(None), *place)]
        if not self._is_broadcast:
            gradient[batches] += part
            return
        sources = self._batches[batches]
        for source in np.unique(sources).tolist():
            gradient[source] += part[self._xp.asarray(np.flatnonzero(sources == source))].sum(axis=0, dtype="float64")


class _PullBack:
    """Owns the gradients of one job while its blocks add to them. All arrays here have exactly one batch axis."""

    def __init__(self, backend: Backend, job: Job, kind: Kind, wanted: Wanted) -> None:
        self.backend = backend
        self.xp = backend.xp
        self.job = job
        self.kind = kind
        self.dtype = job.program.compute_dtype
        self.leaves = _wanted_leaves(job.program, wanted)
        table = job.batch_table()
        self.batch_count = len(table)
        self.x = _Operand(backend, job.x.values, table[:, 0], wanted.x)
        self.y = _Operand(backend, job.y.values, table[:, 1], wanted.y)
        self.columns = None
        if job.column_operands is not None:
            self.columns = _Operand(backend, job.column_operands, table[:, 2], wanted.column_operands)
        self.scalars = {name: self.xp.zeros((), dtype="float64") for name in wanted.scalars}

    def gradients(self) -> Gradients:
        columns = self.columns.gradient if self.columns else None
        scalars = {name: total.astype(self.dtype) for name, total in self.scalars.items()}
        return Gradients(self.x.gradient, self.y.gradient, columns, scalars)

    # Blocks.

    def _blocks(self, plan: Backward, batches: Block, x_rows: Block) -> Iterator[tuple[Block, Block]]:
        """Split these batches and rows of x to fit in memory. The threads have no say, so they change no bit."""
        job = self.job
        numbers = self.backend.block_bytes(job.limits) / np.dtype(self.dtype).itemsize
        pairs_per_row = 1 if self.kind is Paired else job.y.count
        row_numbers = (len(plan.coefficients) + _SPARE_MATRICES) * pairs_per_row + _SPARE_ROWS * job.x.width
        rows = numbers / row_numbers
        if self.kind is Condensed:
            rows = min(rows, max(_MIN_CONDENSED_ROWS, job.x.count / _CONDENSED_BLOCKS))
        batch_numbers = row_numbers * (x_rows[1] - x_rows[0]) + _SPARE_ROWS * job.y.count * job.x.width
        for batch_block in _split(batches, numbers / max(1, batch_numbers)):
            for x_block in _split(x_rows, rows):
                yield batch_block, x_block

    def _y_rows(self, x_rows: slice) -> slice:
        if self.kind is Paired:
            return x_rows
        return slice(x_rows.start if self.kind is Condensed else 0, self.job.y.count)

    def _pair_operand(self, array: Array, x_rows: slice, filler: float) -> Array:
        """A block of the result or the cotangent. A condensed one is spread above a diagonal, with `filler` below."""
        if self.kind is not Condensed:
            return self._with_adjacent_values(array[:, x_rows])
        n, start, stop = self.job.x.count, x_rows.start, x_rows.stop
        first, last = (math.comb(n, 2) - math.comb(n - row, 2) for row in (start, stop))
        block = self.xp.full((len(array), stop - start, n - start), filler, dtype=self.dtype)
        is_above = self.backend.arange(start, stop)[:, None] < self.backend.arange(start, n)
        block[self.xp.broadcast_to(is_above, block.shape)] = array[:, first:last].reshape(-1)
        return block

    def _with_adjacent_values(self, array: Array) -> Array:
        """In the compute dtype, and as vectors can be loaded. What is repeated along the other axes is copied once."""
        if array.dtype == self.dtype and array.strides[-1] == array.itemsize:
            return array
        distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides[:-1])]
        return self.xp.broadcast_to(self.backend.contiguous(distinct, self.dtype), array.shape)

    def _block_job(self, result: Array, cotangent: Array, batches: slice, x_rows: slice) -> Job:
        return Job(
            self.job.program,
            Rows(self.x.read(batches, x_rows)),
            Rows(self.y.read(batches, self._y_rows(x_rows))),
            self.columns.read(batches, slice(None)) if self.columns else None,
            self.job.scalars,
            self.job.limits.unreported,
            pair_operands=(
                self._pair_operand(cotangent[batches], x_rows, 0),
                self._pair_operand(result[batches], x_rows, math.nan),
            ),
        )

    def add_blocks(self, result: Array, cotangent: Array, batches: Block, x_rows: Block, path: Path) -> None:
        """A block whose gradients are not finite is done again by a path that allows for more."""
        plan = backward(self.job.program, self.leaves, path)
        for batch_block, x_block in self._blocks(plan, batches, x_rows):
            where = slice(*batch_block), slice(*x_block)
            block = self._block_job(result, cotangent, *where)
            sums = self._sums(plan, block)
            if path is Path.REPAIRED or self._are_finite(sums):
                for part, total in zip(plan.parts, sums):
                    self._add(part.leaf, total * part.factor, *where)
            else:
                self.add_blocks(result, cotangent, batch_block, x_block, self._next_path(path, block))

    def _are_finite(self, arrays: list[Array]) -> bool:
        """This waits for a GPU only once."""
        return bool(reduce(operator.and_, (self.xp.isfinite(array).all() for array in arrays), True))

    def _next_path(self, path: Path, block: Job) -> Path:
        repairs = repairs_taken(self.job.program)
        if path is Path.GUARDED or (repairs and self._of_each_pair(repairs, block).any()):
            return Path.REPAIRED
        return Path.GUARDED

    # One block.

    def _of_each_pair(self, program: Program, block: Job) -> Array:
        return self.backend.run(block._replace(program=program), Paired() if self.kind is Paired else Matrix())

    def _sums(self, plan: Backward, block: Job) -> list[Array]:
        """Each part, summed over the pairs that a row is in."""
        coefficients = tuple(self._of_each_pair(program, block) for program in plan.coefficients)
        with_coefficients = block._replace(pair_operands=block.pair_operands + coefficients)
        sums = []
        for leaf, program, _ in plan.parts:
            if leaf.per_column:
                sums.append(self._sum_per_column(with_coefficients._replace(program=program), leaf))
            elif self.kind is Paired:
                sums.append(self._of_each_pair(program, block))
            else:
                other_row = -2 if leaf.op == "y_at" else -1
                sums.append(self._of_each_pair(program, block).sum(axis=other_row, dtype="float64"))
        return sums

    def _sum_per_column(self, block: Job, leaf: Node) -> Array:
        if leaf is Y:
            block = block._replace(x=block.y, y=block.x)
        if self.kind is Paired:
            return self.backend.run(block, SumOverY(is_paired=True))
        if leaf is Y:
            block = block._replace(pair_operands=tuple(operand.swapaxes(1, 2) for operand in block.pair_operands))
        return self.backend.run(block, SumOverY())

    def _add(self, leaf: Node, total: Array, batches: slice, x_rows: slice) -> None:
        if leaf.op == "scalar":
            self.scalars[leaf.value] += total.sum(dtype="float64")
        elif leaf.op == "column":
            assert self.columns
            self.columns.add(batches, (leaf.value,), total.sum(axis=1, dtype="float64"))
        else:
            columns = slice(None) if leaf.per_column else leaf.value
            if leaf.op in ("x", "x_at"):
                self.x.add(batches, (x_rows, columns), total)
            else:
                self.y.add(batches, (self._y_rows(x_rows), columns), total)


def _split(block: Block, size: float) -> list[Block]:
    first, last = block
    return [(first + start, first + stop) for start, stop in blocks_of(last - first, size)]


def pull_back(backend: Backend, job: Job, kind: Kind, result: Array, cotangent: Array, wanted: Wanted) -> Gradients:
    """The gradients of Σ cotangent · result, where `result` is what `kind` gave for this job of dense rows.

    A pair whose value is NaN adds nothing. If x is y, the gradient of those rows is the sum of the two.
    """
    work = _PullBack(backend, job, kind, wanted)
    if result.size:
        pair_axes = 2 if kind is Matrix else 1
        cotangent = _with_one_batch_axis(backend.xp.broadcast_to(cotangent, result.shape), pair_axes)
        result = _with_one_batch_axis(result, pair_axes)
        with np.errstate(all="ignore"):
            work.add_blocks(result, cotangent, (0, work.batch_count), (0, job.x.count), Path.FAST)
    return work.gradients()
