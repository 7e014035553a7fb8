"""Write a program's arithmetic for a group of pairs. A layout says what the lanes of a vector hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gpuprox._backends.cpu.byte_products import byte_products
from gpuprox._backends.cpu.functions import apply
from gpuprox._backends.cpu.ir import BITS, LLVM_TYPES, Code, Pointer, Value, Variable
from gpuprox._compiler.graph import Node, loop_inputs
from gpuprox._compiler.ops import IDENTITIES
from gpuprox._compiler.program import PLAIN_SUM_TERMS, UNCOMPENSATED, Program
from gpuprox._compiler.proofs import is_magnitude


class Operands(NamedTuple):
    """What all the pairs of a batch share."""

    width: Value
    columns: Pointer
    scalars: Pointer


class Cell(NamedTuple):
    """The pairs that one vector of results stands for, and the values that are known of them so far."""

    x: Any  # a `Row`, `SparseRow` or `Panel`
    y: Any
    known: dict[Node, Value]


# Gives a leaf of a cell at the column that a loop has reached.
Reader = Callable[[Node, Cell], Value]
# One turn of a loop over the columns: its reader, and a mask if only some lanes count.
ColumnStep = tuple[Reader, Value | None]


def vector_lanes(program: Program, vector_bytes: int) -> int:
    widest = max(BITS[LLVM_TYPES[program.compute_dtype]], BITS[LLVM_TYPES[program.storage_dtype]])
    return 8 * vector_bytes // widest


class Total:
    """A running reduction, in a register."""

    def __init__(self, reduction: Node, layout: Layout) -> None:
        term = reduction.args[0]
        self.op = reduction.op
        self.compute_type = layout.compute_type
        self.is_compensated = self.op == "sum" and reduction.value != UNCOMPENSATED
        # Magnitudes, NaN too, order as their bits do, and an integer maximum is one instruction.
        self.compares_bits = self.op == "max" and is_magnitude(term)
        # A product is fused with the addition here and nowhere else: a fused a·w − b·w is not 0 when a = b.
        self.fuses_product = self.op == "sum" and term.op in ("multiply", "square")
        self.operands = term.args if self.fuses_product else reduction.args
        # Adding as a·1 + total changes no bit, and leaves the adders free for the term's own subtraction.
        self.one = layout.opaque_one if self.op == "sum" and term.op == "abs" else None
        total_type = self.compute_type if self.op in ("sum", "max") else layout.storage_type
        start = layout.code.constant(total_type, 0 if self.compares_bits else IDENTITIES[self.op], layout.lanes)
        self.running = Variable(start)
        self.earlier_runs = Variable(start)

    def _merged(self, total: Value, other: Value) -> Value:
        if self.compares_bits:
            return total.view().call("smax", other.view()).view(self.compute_type)
        return apply("maximum", [other, total]) if self.op == "max" else total + other

    def add(self, operands: Sequence[Value], mask: Value | None) -> None:
        total, a, b = self.running.get(), operands[0], operands[-1]
        if self.op == "byte_dot":
            new = byte_products(total.code.target).add(total, a, b)
        elif self.op == "common_bits":
            new = total + (a & b).call("ctpop")
        elif self.fuses_product:
            new = a.to(self.compute_type).call("fmuladd", b.to(self.compute_type), total)
        elif self.one is not None:
            new = a.to(self.compute_type).call("fmuladd", self.one, total)
        else:
            new = self._merged(total, a.to(self.compute_type))
        self.running.set(new if mask is None else mask.select(new, total))

    def compensate(self) -> None:
        """Compensated summation: add this run to the earlier ones, and start the next with what rounding lost."""
        if self.is_compensated:
            run, before = self.running.get(), self.earlier_runs.get()
            after = before + run
            self.earlier_runs.set(after)
            self.running.set((abs(after) < float("inf")).select(run - (after - before), 0))

    def result(self, pairs: int) -> Value:
        """A vector with a lane for each pair. Lanes that hold parts of the same pair are merged by halves."""
        total = self.running.get()
        if self.op == "sum":
            total += self.earlier_runs.get()
        while total.lanes > pairs:
            half = total.lanes // 2
            total = self._merged(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
        return total.to(self.compute_type)


class Layout:
    """Writes the values of nodes. In this base layout each lane is another pair, and columns come one at a time."""

    is_sparse = False
    has_one_pair = False  # in a cell

    def __init__(self, code: Code, program: Program, lanes: int, operands: Operands) -> None:
        self.code = code
        self.program = program
        self.lanes = lanes
        self.pairs_per_cell = 1 if self.has_one_pair else lanes
        self.operands = operands
        self.compute_type = LLVM_TYPES[program.compute_dtype]
        self.storage_type = LLVM_TYPES[program.storage_dtype]
        self.result_type = LLVM_TYPES[program.result_dtype]
        self.opaque_one = code.opaque(code.constant(self.compute_type, 1, lanes))

    def column_operand(self, leaf: Node) -> Pointer:
        return self.operands.columns + leaf.value * self.operands.width

    def reader(self, column: Value) -> Reader:
        def read(leaf: Node, cell: Cell) -> Value:
            return self.column_operand(leaf)[column] if leaf.op == "column" else getattr(cell, leaf.op).at(column)

        return read

    def compensated_range(self, start: Value | int, stop: Value, step: int, totals: Sequence[Total]) -> Iterator[Value]:
        """A loop that compensates the sums after each run of terms."""
        for run_start in self.code.range(start, stop, PLAIN_SUM_TERMS * step):
            run_stop = run_start + PLAIN_SUM_TERMS * step
            yield from self.code.range(run_start, run_stop.at_most(stop), step)
            with self.code.when(run_stop < stop):
                for total in totals:
                    total.compensate()

    def column_loop(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[ColumnStep]:
        for column in self.compensated_range(0, self.operands.width, 1, totals):
            yield self.reader(column), None

    def reduce(self, reductions: Sequence[Node], cells: Sequence[Cell]) -> None:
        """One pass over the columns, which leaves these reductions known in each cell."""
        inputs = loop_inputs(arg for reduction in reductions for arg in reduction.args)
        known_before = [{n: self.value(n, cell).broadcast(self.lanes) for n in inputs} for cell in cells]
        totals = [[Total(reduction, self) for reduction in reductions] for _ in cells]
        for read, mask in self.column_loop(cells, [total for of_cell in totals for total in of_cell]):
            for cell, known, of_cell in zip(cells, known_before, totals):
                in_column = cell._replace(known=dict(known))
                for total in of_cell:
                    total.add([self.value(operand, in_column, read) for operand in total.operands], mask)
        for cell, of_cell in zip(cells, totals):
            for reduction, total in zip(reductions, of_cell):
                cell.known[reduction] = total.result(self.pairs_per_cell)

    def reduce_all(self, cells: Sequence[Cell]) -> None:
        for reductions in self.program.passes:
            self.reduce(reductions, cells)

    def value(self, n: Node, cell: Cell, read: Reader | None = None) -> Value:
        """A node's value: at the columns that `read` gives, or else for the whole pair."""
        if n not in cell.known:
            cell.known[n] = self._compute(n, cell, read).broadcast(self.lanes if read else self.pairs_per_cell)
        return cell.known[n]

    def output(self, cell: Cell) -> Value:
        return self.value(self.program.outputs[0], cell).to(self.compute_type).to(self.result_type)

    def _compute(self, n: Node, cell: Cell, read: Reader | None) -> Value:
        match n.op:
            case "constant":
                return self.code.constant(self.compute_type, n.value)
            case "scalar":
                return self.operands.scalars[self.program.scalar_names.index(n.value)].to(self.compute_type)
            case "x" | "y" | "column" if read:
                return read(n, cell)
            case "x_at" | "y_at":
                return getattr(cell, n.op[0]).at(n.value)
            case "x_stat" | "y_stat":
                return getattr(cell, n.op[0]).stat(n.value)
            case "repair":
                return self._repair(n, cell, read)
        if n.is_reduction:
            self.reduce([n], [cell])
            return cell.known[n]
        arguments = [self.value(arg, cell, read) for arg in n.args]
        compares_as_stored = n.is_boolean and arguments[0].kind == arguments[-1].kind  # codes must not be rounded
        if not compares_as_stored:
            arguments = [value if value.kind == "i1" else value.to(self.compute_type) for value in arguments]
        return apply(n.op, arguments)

    def _repair(self, n: Node, cell: Cell, read: Reader | None) -> Value:
        condition, slow_path, fast_path = n.args
        needs_fallback = self.value(condition, cell, read)
        result = Variable(self.value(fast_path, cell, read).to(self.compute_type))
        with self.code.when(needs_fallback.any(), rare=True):
            # What this branch computes is not known outside it.
            slow_value = self.value(slow_path, cell._replace(known=dict(cell.known)), read)
            result.set(needs_fallback.select(slow_value.to(self.compute_type), result.get()))
        return result.get()


class ColumnsInLanes(Layout):
    """Each lane is another column of one pair: for work on single rows, and for rows too wide to transpose."""

    has_one_pair = True

    def vectors(self, totals: Sequence[Total] = ()) -> Iterator[tuple[Value, Reader, Value | None]]:
        """A loop over the columns, a vector at a time: the first column, its reader, and a mask for the last."""
        width = self.operands.width
        whole_vectors_end = width & -self.lanes
        for column in self.compensated_range(0, whole_vectors_end, self.lanes, totals):
            yield column, self.vector_reader(column, None), None
        with self.code.when(whole_vectors_end < width):
            mask = self.code.first_lanes(width - whole_vectors_end, self.lanes)
            yield whole_vectors_end, self.vector_reader(whole_vectors_end, mask), mask

    def vector_reader(self, column: Value, mask: Value | None) -> Reader:
        def read(leaf: Node, cell: Cell) -> Value:
            row = self.column_operand(leaf) if leaf.op == "column" else getattr(cell, leaf.op).values
            return (row + column).load(self.lanes, mask)

        return read

    def column_loop(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[ColumnStep]:
        for _, read, mask in self.vectors(totals):
            yield read, mask
