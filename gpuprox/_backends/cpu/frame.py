"""The block of arguments that every kernel takes, as the host writes it and as a kernel reads it."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuprox._backends.base import NO_SKIP
from gpuprox._backends.cpu.helpers import transposer
from gpuprox._backends.cpu.ir import BITS, KINDS, Code, Pointer, Value
from gpuprox._backends.cpu.lower import Across, Panel, Row, SparseRow, vector_lanes
from gpuprox._backends.cpu.target import Target
from gpuprox._compiler.graph import Program


class Operands(NamedTuple):
    """What stays the same through a job. Arrays stand as their addresses, or 0."""

    x: Any
    x_notes: Any
    x_note_count: Any
    x_count: Any
    y: Any
    y_notes: Any
    y_note_count: Any
    y_count: Any
    width: Any
    columns: Any
    column_count: Any
    owners: Any


class Step(NamedTuple):
    """What one call does: ranges of batches, of rows of x and of rows of y, and where its results go."""

    b0: Any
    b1: Any
    i0: Any
    i1: Any
    j0: Any = 0
    j1: Any = 0
    out: Any = 0
    stride: Any = 0  # between rows of `out`
    batch_stride: Any = 0
    second_out: Any = 0  # indices of neighbours, or notes
    mirrored: Any = 0
    skip: Any = NO_SKIP  # row i ignores row i + skip
    bounds: Any = 0
    x_index: Any = 0
    y_index: Any = 0
    scratch: Any = 0
    strip: Any = 0  # rows of y that are transposed at a time


_OPERANDS, _STEP = len(Operands._fields), len(Step._fields)
pack_step = struct.Struct(f"{_STEP}q").pack


def pack_operands(operands: tuple[int, ...], scalars: tuple[float, ...]) -> bytes:
    return struct.pack(f"{_OPERANDS}q{len(scalars)}d", *operands, *scalars)


class Side(NamedTuple):
    """The rows of x or of y in one batch."""

    values: Pointer
    notes: Pointer
    width: Value
    note_count: Value

    def row(self, i: Value) -> Row:
        return Row(self.values + i * self.width, self.notes + i * self.note_count)


class SparseSide(NamedTuple):
    data: Pointer
    columns: Pointer
    starts: Pointer
    notes: Pointer
    note_count: Value

    def row(self, i: Value) -> SparseRow:
        return SparseRow(self.data, self.columns, self.starts[i], self.starts[i + 1], self.notes + i * self.note_count)


class Frame:
    """A kernel being written."""

    def __init__(self, program: Program, kind: type[Across], target: Target) -> None:
        self.program, self.kind, self.target = program, kind, target
        self.along = kind.lanes == 1
        self.real, self.word = KINDS[program.real], KINDS[program.word]
        self.vector = vector_lanes(program, target.vector_bytes)
        self.code = code = Code(["i64", "i64"], has_byte_dot=target.multiplies_bytes)
        self.job = Operands(*(code.pointers[0][k] for k in range(_OPERANDS)))
        self.step = Step(*(code.pointers[1][k] for k in range(_STEP)))
        self.scalars = Pointer((code.pointers[0] + _OPERANDS).address, "double")

    def reals(self, address: Value) -> Pointer:
        return self.code.pointer(address, self.real)

    def integers(self, address: Value) -> Pointer:
        return self.code.pointer(address, "i64")

    def layout(self, columns: Pointer) -> Across:
        return self.kind(self.code, self.program, self.vector, self.job.width, columns, self.scalars)

    def side(self, values: Value, notes: Value, note_count: Value, first: Value) -> Any:
        if self.kind.sparse:  # `values` is the address of three more
            data, columns, starts = (self.integers(values)[k] for k in range(3))
            return SparseSide(
                self.reals(data), self.integers(columns), self.integers(starts), self.reals(notes), note_count
            )
        whole = Side(self.code.pointer(values, self.word), self.reals(notes), self.job.width, note_count)
        return Side(*whole.row(first), self.job.width, note_count)

    def batches(self) -> Iterator[tuple[Value, Any, Any, Any]]:
        """A loop over the batches, with the rows of x and y and the layout of each."""
        job = self.job
        for batch in self.code.range(self.step.b0, self.step.b1):
            x, y, columns = (self.integers(job.owners)[3 * batch + k] for k in range(3))
            yield (
                batch,
                self.side(job.x, job.x_notes, job.x_note_count, x * job.x_count),
                self.side(job.y, job.y_notes, job.y_note_count, y * job.y_count),
                self.layout(self.reals(job.columns) + columns * job.column_count * job.width),
            )

    def transpose(self, source: Pointer, index: Pointer | None, out: Pointer, *sizes: Value | int) -> None:
        address = self.code.index(transposer(BITS[source.kind], self.target).address)
        arguments = source, index or "ptr null", out, *map(self.code.index, sizes)
        self.code.call(self.integers(address), "void", 0, *arguments)

    def listed(self, index: Value, place: Value) -> Value:
        """What an index lists at a place, or with no index the place itself."""
        entry = self.integers((index != 0).select(index + 8 * place, self.job.owners))[0]
        return (index != 0).select(entry, place)

    def panel(self, side: Side, place: Value | int, size: int, part: Value | int = 0) -> Panel:
        """One vector's `part` of the panel of `size` rows that starts at row `place` of the scratch space."""
        row_bytes = side.width * (BITS[self.word] // 8) + side.note_count * (BITS[self.real] // 8)
        values = self.code.pointer(self.step.scratch + place * row_bytes, self.word)
        notes = Pointer((values + size * side.width).address, self.real)
        return Panel(values + part * self.vector, notes + part * self.vector, size, self.vector)

    def fill(self, panel: Panel, side: Side, start: Value, stop: Value, index: Value) -> None:
        """Transpose rows `start` to `stop` into a panel, or the rows that `index` lists there."""
        chosen = self.integers((index != 0).select(index + 8 * start, 0))
        first, count = side.row((index != 0).select(0, start)), stop - start
        for source, out, width in (first.values, panel.values, side.width), (first.notes, panel.notes, side.note_count):
            with self.code.when(width > 0):
                self.transpose(
                    source, chosen, out, count.at_most(panel.stride), panel.stride, width, width, panel.stride
                )
