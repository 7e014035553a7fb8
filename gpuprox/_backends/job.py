"""What a backend is given: a program, prepared rows, the operands that they share, and the limits of the call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.program import Program
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import Block, rows_of_blocks
from gpuprox._types import Array, Namespace, broadcast_shapes

NO_DIAGONAL = -(2**62)  # what a kernel is told to skip when no pair is to be skipped


class Csr:
    """Sparse rows in SciPy's layout, with each row's columns in order. `indices` and `indptr` are 64-bit."""

    def __init__(self, data: Array, indices: Array, indptr: Array, width: int) -> None:
        self.data = data
        self.indices = indices
        self.indptr = indptr
        self.shape = indptr.shape[0] - 1, width
        self.itemsize = data.itemsize

    def __getitem__(self, key: tuple[Any, slice, slice]) -> Csr:
        """A block of rows, as `[..., start:stop, :]` gives of a dense array."""
        rows = key[1]
        return Csr(self.data, self.indices, self.indptr[rows.start : rows.stop + 1], self.shape[1])

    def take(self, xp: Namespace, index: Array) -> Csr:
        starts = self.indptr[index]
        indptr = xp.cumulative_sum(self.indptr[index + 1] - starts, include_initial=True)
        _, places = rows_of_blocks(xp, starts, indptr)
        return Csr(self.data[places], self.indices[places], indptr, self.shape[1])


class Rows(NamedTuple):
    """Prepared rows, as programs read them."""

    values: Array  # (..., n, width) in C order, or a `Csr`
    stats: Array = None  # (..., n, k): what the leaves "x_stat" and "y_stat" read

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.values.shape[-2]

    @property
    def width(self) -> int:
        return self.values.shape[-1]

    @property
    def stat_count(self) -> int:
        return 0 if self.stats is None else self.stats.shape[-1]

    @property
    def is_sparse(self) -> bool:
        return type(self.values) is Csr

    def block(self, start: int, stop: int) -> Rows:
        rows = slice(start, min(stop, self.count))
        return Rows(*(None if array is None else array[..., rows, :] for array in self))

    def take(self, xp: Namespace, index: Array) -> Rows:
        values = self.values.take(xp, index) if self.is_sparse else xp.take(self.values, index, axis=-2)
        return Rows(values, None if self.stats is None else xp.take(self.stats, index, axis=-2))

    def contiguous(self, xp: Namespace) -> Rows:
        """For NumPy and CuPy. A block of rows with batch axes is not contiguous."""
        return Rows(*(None if array is None else xp.ascontiguousarray(array) for array in self))


class Job(NamedTuple):
    """A program to run on the pairs of a block of x and a block of y. It owns none of its arrays."""

    program: Program
    x: Rows
    y: Rows
    column_operands: Array | None = None  # (..., k, width): what the leaves "column" read
    scalars: Mapping[str, Any] = {}
    limits: Limits = Limits()
    is_symmetric: bool = False  # x is y and the program is symmetric, so half of a matrix is enough
    diagonal: int | None = None  # in a self-join, row i of x is row i + diagonal of y
    x_index: Array | None = None  # only these rows of x: for `Paired`, `map_rows` and searches in a tree
    y_index: Array | None = None  # only these rows of y. A search on the CPU needs them in ascending order
    estimate: Job | None = None  # for a matrix: the same pairs from slices of bytes. Its repairs fall back on this job
    # What the leaves "pair" read, for contiguous rows with one batch axis: arrays of (batch, n, m), or (batch, n) if
    # paired. They may have any strides for `SumOverY`, and otherwise any but the last.
    pair_operands: tuple[Array, ...] = ()

    @property
    def x_count(self) -> int:
        """How many rows of x the job takes."""
        return self.x.count if self.x_index is None else len(self.x_index)

    @property
    def y_count(self) -> int:
        return self.y.count if self.y_index is None else len(self.y_index)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        x, y = self.x.values.shape[:-2], self.y.values.shape[:-2]
        return tuple(x) if x == y else broadcast_shapes(x, y)

    def batch_table(self) -> np.ndarray:
        """For each batch of the result, the numbers of the batches of x, of y and of the operands that it reads."""
        operands_shape = () if self.column_operands is None else self.column_operands.shape
        if math.prod(self.batch_shape) == 1:
            return np.zeros((1, 3), np.int64)
        table = []
        for shape in (self.x.values.shape, self.y.values.shape, operands_shape):
            numbers = np.arange(math.prod(shape[:-2])).reshape(shape[:-2])
            table.append(np.broadcast_to(numbers, self.batch_shape).ravel())
        return np.stack(table, axis=1)

    def pair_operands_read(self) -> list[tuple[Array, list[int]]]:
        """Those of the program's `pair_leaves`, each with its steps in values along batch, i and j."""
        operands = []
        for leaf in self.program.pair_leaves:
            array = self.pair_operands[leaf.value]
            steps = [stride // array.itemsize for stride in array.strides]
            if array.ndim == 2:
                steps.insert(1, 0)
            operands.append((array, steps))
        return operands

    def block(self, x_block: Block | None = None, y_block: Block | None = None) -> Job:
        """The job for some of the rows of x, of y, or of both."""
        x_block = x_block or (0, self.x.count)
        y_block = y_block or (0, self.y.count)
        return self._replace(
            x=self.x.block(*x_block),
            y=self.y.block(*y_block),
            is_symmetric=self.is_symmetric and x_block == y_block,
            diagonal=None if self.diagonal is None else self.diagonal + x_block[0] - y_block[0],
            estimate=self.estimate and self.estimate.block(x_block, y_block),
        )

    def unreported(self) -> Job:
        return self._replace(limits=self.limits.unreported)
