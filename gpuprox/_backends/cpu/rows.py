"""Rows as a kernel reads them."""

from __future__ import annotations

from typing import NamedTuple

from gpuprox._backends.cpu.ir import Pointer, Value


class Row(NamedTuple):
    """One dense row, as it lies in memory."""

    values: Pointer
    stats: Pointer

    def at(self, column: Value | int) -> Value:
        return self.values[column]

    def stat(self, k: int) -> Value:
        return self.stats[k]


class SparseRow(NamedTuple):
    """The entries `start` to `stop` of a CSR matrix."""

    data: Pointer
    indices: Pointer
    start: Value
    stop: Value
    stats: Pointer

    def stat(self, k: int) -> Value:
        return self.stats[k]


class Panel(NamedTuple):
    """`lanes` rows out of `stride` that were transposed together, so that one vector holds a column of them all."""

    values: Pointer
    stats: Pointer
    stride: int
    lanes: int

    def at(self, column: Value | int) -> Value:
        return (self.values + column * self.stride).load(self.lanes)

    def stat(self, k: int) -> Value:
        return (self.stats + k * self.stride).load(self.lanes)


class DenseRows(NamedTuple):
    """The rows of x or of y in one batch."""

    values: Pointer
    stats: Pointer
    width: Value
    stat_count: Value

    def row(self, i: Value | int) -> Row:
        return Row(self.values + i * self.width, self.stats + i * self.stat_count)


class SparseRows(NamedTuple):
    data: Pointer
    indices: Pointer
    indptr: Pointer
    stats: Pointer
    stat_count: Value

    def row(self, i: Value) -> SparseRow:
        return SparseRow(self.data, self.indices, self.indptr[i], self.indptr[i + 1], self.stats + i * self.stat_count)
