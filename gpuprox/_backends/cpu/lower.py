"""Write a program's arithmetic for a group of pairs, in a layout that says what the lanes of a vector hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gpuprox._backends.cpu.functions import add_byte_products, apply
from gpuprox._backends.cpu.ir import BITS, KINDS, Code, Pointer, Value, Variable
from gpuprox._compiler.graph import REDUCTIONS, SUM_BLOCK, Node, Program, is_magnitude, narrow_inputs

Known = dict[Node, Value]


class Row(NamedTuple):
    """One row, as it lies in memory."""

    values: Pointer
    notes: Pointer

    def at(self, k: Value | int) -> Value:
        return self.values[k]

    def note(self, k: int) -> Value:
        return self.notes[k]


class SparseRow(NamedTuple):
    data: Pointer
    columns: Pointer
    start: Value
    stop: Value
    notes: Pointer

    def note(self, k: int) -> Value:
        return self.notes[k]


class Panel(NamedTuple):
    """Rows transposed, so that one vector holds the same attribute of several."""

    values: Pointer
    notes: Pointer
    stride: int
    lanes: int

    def at(self, k: Value | int) -> Value:
        return (self.values + k * self.stride).load(self.lanes)

    def note(self, k: int) -> Value:
        return (self.notes + k * self.stride).load(self.lanes)


class Cell(NamedTuple):
    """The pairs that one vector of results stands for, and what is known of them so far."""

    x: Any
    y: Any
    known: Known


Reader = Callable[[Node, Cell], Value]


class Total:
    """A running reduction, in a register."""

    def __init__(self, reduction: Node, layout: Across) -> None:
        self.op, self.real, term = reduction.op, layout.real, reduction.args[0]
        # Magnitudes, NaN too, order as their bits do, and an integer maximum is one instruction.
        self.by_bits = self.op == "max" and is_magnitude(term)
        self.fused = self.op == "sum" and term.op in ("multiply", "square")
        self.operands = (term.args * 2)[:2] if self.fused else reduction.args
        # Adding as a·1 + total changes no bit, and leaves the adders free for the term's own subtraction.
        self.one = layout.one if self.op == "sum" and term.op == "abs" else None
        kind = self.real if self.op in ("sum", "max") else layout.word
        start = layout.code.constant(kind, -math.inf if self.op == "max" and not self.by_bits else 0, layout.vector)
        self.running, self.carried = Variable(start), Variable(start)

    def _joined(self, total: Value, a: Value) -> Value:
        if self.by_bits:
            return total.view().call("smax", a.view()).view(self.real)
        return apply("maximum", [a, total]) if self.op == "max" else total + a

    def add(self, operands: Sequence[Value], mask: Value | None) -> None:
        total, a, b = self.running.get(), operands[0], operands[-1]
        if self.op == "byte_dot":
            new = add_byte_products(total, a, b)
        elif self.op == "common_bits":
            new = total + (a & b).call("ctpop")
        elif self.fused:  # and nowhere else: a fused a·w − b·w is not 0 when a = b
            new = a.to(self.real).call("fmuladd", b.to(self.real), total)
        elif self.one is not None:
            new = a.to(self.real).call("fmuladd", self.one, total)
        else:
            new = self._joined(total, a.to(self.real))
        self.running.set(new if mask is None else mask.select(new, total))

    def carry(self) -> None:
        """Move a block's sum out, leaving what rounding lost to start the next."""
        if self.op == "sum":
            block, before = self.running.get(), self.carried.get()
            after = before + block
            self.carried.set(after)
            self.running.set((abs(after) < math.inf).select(block - (after - before), 0))

    def result(self, lanes: int) -> Value:
        total = self.running.get() + self.carried.get() if self.op == "sum" else self.running.get()
        while total.lanes > lanes:
            half = total.lanes // 2
            total = self._joined(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
        return total.to(self.real)


def vector_lanes(program: Program, vector_bytes: int) -> int:
    return 8 * vector_bytes // max(BITS[KINDS[program.real]], BITS[KINDS[program.word]])


class Across:
    """Each lane is another pair, and attributes are taken one at a time."""

    sparse = False

    def __init__(self, code: Code, program: Program, vector: int, width: Value, columns: Pointer, scalars: Pointer):
        self.code, self.vector, self.width, self.columns, self.scalars = code, vector, width, columns, scalars
        self.real, self.word = KINDS[program.real], KINDS[program.word]
        self.one = code.opaque(code.constant(self.real, 1, vector))

    @property
    def lanes(self) -> int:
        """The number of pairs in a cell."""
        return self.vector

    def reader(self, k: Value) -> Reader:
        def read(leaf: Node, cell: Cell) -> Value:
            return self.columns[leaf.value * self.width + k] if leaf.op == "column" else getattr(cell, leaf.op).at(k)

        return read

    def blocks(self, first: Value | int, stop: Value, step: int, totals: Sequence[Total]) -> Iterator[Value]:
        """A loop that carries the sums between blocks."""
        for start in self.code.range(first, stop, SUM_BLOCK * step):
            end = start + SUM_BLOCK * step
            yield from self.code.range(start, end.at_most(stop), step)
            with self.code.when(end < stop):
                for total in totals:
                    total.carry()

    def attributes(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[tuple[Reader, Value | None]]:
        """A loop over the attributes: how to read them, and which lanes count."""
        for k in self.blocks(0, self.width, 1, totals):
            yield self.reader(k), None

    def reduce(self, reductions: Sequence[Node], cells: Sequence[Cell]) -> None:
        """One pass over the attributes, which leaves these reductions known in each cell."""
        inputs = narrow_inputs(arg for reduction in reductions for arg in reduction.args)
        given = [{n: self.value(n, cell).spread(self.vector) for n in inputs} for cell in cells]
        totals = [[Total(reduction, self) for reduction in reductions] for _ in cells]
        for read, mask in self.attributes(cells, [total for own in totals for total in own]):
            for cell, known, own in zip(cells, given, totals):
                here = cell._replace(known=dict(known))
                for total in own:
                    total.add([self.value(operand, here, read) for operand in total.operands], mask)
        for cell, own in zip(cells, totals):
            cell.known.update({reduction: total.result(self.lanes) for reduction, total in zip(reductions, own)})

    def value(self, n: Node, cell: Cell, read: Reader | None = None) -> Value:
        """A node's value: at the attributes that `read` gives, or else for the whole pair."""
        if n not in cell.known:
            cell.known[n] = self._compute(n, cell, read).spread(self.vector if read else self.lanes)
        return cell.known[n]

    def _compute(self, n: Node, cell: Cell, read: Reader | None) -> Value:
        match n.op:
            case "constant":
                return self.code.constant(self.real, n.value)
            case "scalar":
                return self.scalars[n.value].to(self.real)
            case "x" | "y" | "column" if read:
                return read(n, cell)
            case "x_at" | "y_at":
                return getattr(cell, n.op[0]).at(n.value)
            case "x_note" | "y_note":
                return getattr(cell, n.op[0]).note(n.value)
            case "repair":
                doubt = self.value(n.args[0], cell, read)
                result = Variable(self.value(n.args[2], cell, read).to(self.real))
                with self.code.when(doubt.any(), rare=True):
                    careful = self.value(n.args[1], cell._replace(known=dict(cell.known)), read)
                    result.set(doubt.select(careful.to(self.real), result.get()))
                return result.get()
        if n.op in REDUCTIONS:
            self.reduce([n], [cell])
            return cell.known[n]
        arguments = [self.value(arg, cell, read) for arg in n.args]
        if not (n.flag and arguments[0].kind == arguments[-1].kind):  # codes are compared as they are
            arguments = [value if value.kind == "i1" else value.to(self.real) for value in arguments]
        return apply(n.op, arguments)


class Along(Across):
    """Each lane is another attribute of one pair: for single rows, and rows too wide to transpose."""

    lanes = 1

    def vectors(self, totals: Sequence[Total] = ()) -> Iterator[tuple[Value, Reader, Value | None]]:
        whole = self.width & -self.vector
        for k in self.blocks(0, whole, self.vector, totals):
            yield k, self._vector_reader(k, None), None
        with self.code.when(whole < self.width):
            mask = self.code.first(self.width - whole, self.vector)
            yield whole, self._vector_reader(whole, mask), mask

    def _vector_reader(self, k: Value, mask: Value | None) -> Reader:
        def read(leaf: Node, cell: Cell) -> Value:
            row = self.columns + leaf.value * self.width if leaf.op == "column" else getattr(cell, leaf.op).values
            return (row + k).load(self.vector, mask)

        return read

    def attributes(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[tuple[Reader, Value | None]]:
        for _, read, mask in self.vectors(totals):
            yield read, mask
