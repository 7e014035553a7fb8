"""Write a program as the device functions that the kernels call.

In that code `o` is the kernel's `Arguments`, `i` and `j` are the rows of a pair, and `a` and `b` are their values in
column `k`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count

from gpuprox._backends.cuda import arguments, intrinsics, tuning
from gpuprox._backends.cuda.intrinsics import C_TYPES, MATRIX_BYTES, WARP
from gpuprox._compiler.graph import Node, loop_inputs, node, on_fast_path, walk
from gpuprox._compiler.ops import C_FUNCTIONS, IDENTITIES, UnsupportedOperationError
from gpuprox._compiler.program import PLAIN_SUM_TERMS, UNCOMPENSATED, Program

EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "maximum": "maximum({0}, {1})",
    "minimum": "-maximum(-{0}, -{1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "isnan": "{0} != {0}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "{0} != {1}",
    "logical_not": "!{0}",
    "where": "{0} ? {1} : {2}",
}
_FUNCTIONS = {name: name for name in C_FUNCTIONS} | {"abs": "fabs", "round": "rint", "multiply_add": "fma"}
_LEAVES = {
    "x": "a",
    "y": "b",
    "column": "o.column_operands[{0} * o.width + k]",
    "x_at": "o.x[i * o.width + {0}]",
    "y_at": "o.y[j * o.width + {0}]",
    "x_stat": "o.x_stats[i * o.x_stat_count + {0}]",
    "y_stat": "o.y_stats[j * o.y_stat_count + {0}]",
    "pair": "o.pair_{0}[o.batch * o.pair_{0}_batch + i * o.pair_{0}_i + j * o.pair_{0}_j]",
}
PAIR = "const Arguments &o, long long i, long long j"
_EARLIER = ", volatile slot_t *earlier"

_SHARED_FUNCTIONS = """
#define UNBOUNDED compute_t(CUDART_INF_F)
#define NOT_A_NUMBER compute_t(CUDART_NAN_F)

// fmax drops NaN. From sm_80, one instruction keeps it.
__device__ inline compute_t maximum(compute_t a, compute_t b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(compute_t) == 4) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"((float)a), "f"((float)b));
    return larger;
  }
#endif
  return a > b || a != a ? a : b;
}

// CuPy's own operations take a float32 subnormal for 0. A result must compare there as it does here.
__device__ inline result_t flushed(result_t value) {
  return sizeof(result_t) == 4 && fabsf(value) < 1.17549435e-38f ? 0 : value;
}

// Compensated summation: add a run of terms to the earlier ones, and start the next with what rounding lost.
__device__ inline void compensate_sum(compute_t &run, compute_t &earlier_runs) {
  compute_t after = earlier_runs + run;
  run = after - after == 0 ? run - (after - earlier_runs) : 0;
  earlier_runs = after;
}

// The same arguments, pointing at the rows and operands of one batch.
__device__ inline Arguments in_batch(Arguments o, long long batch) {
  o.batch = batch;
  if (o.batch_table) {
    const long long *entry = o.batch_table + 3 * batch;
    o.x += entry[0] * o.n * o.width;
    o.x_stats += entry[0] * o.n * o.x_stat_count;
    o.y += entry[1] * o.m * o.width;
    o.y_stats += entry[1] * o.m * o.y_stat_count;
    o.column_operands += entry[2] * o.column_operand_count * o.width;
  }
  return o;
}
"""

Known = dict[Node, str]


def can_lower(op: str) -> bool:
    others = ("constant", "scalar", "repair", "sum", "max", "common_bits", "byte_dot")
    return op in EXPRESSIONS or op in _FUNCTIONS or op in _LEAVES or op in others


class PairWriter:
    """Owns the source of a program's functions. This one writes `whole_pair`, by which one thread measures a pair."""

    # Opens a loop over the columns, which defines `step`, `k`, `a` and `b`.
    column_loop = """for (long long step = 0; step < o.width; step++) {
        long long k = step;
        storage_t a = o.x[i * o.width + k], b = o.y[j * o.width + k];"""

    def __init__(self, program: Program, compensates: bool = True) -> None:
        self.program = program
        self.compensates = compensates
        self.suffix = "f" if program.compute_dtype == "float32" else ""
        self.unrolling = 8 if program.term_cost <= tuning.MAX_CHEAP_COST else 1  # to have several loads under way
        self._numbers = count()
        self.lines = [
            f"typedef {C_TYPES[program.compute_dtype]} compute_t;",
            f"typedef {C_TYPES[program.storage_dtype]} storage_t;",
            f"typedef {C_TYPES[program.result_dtype]} result_t;",
            arguments.declaration(program),
            intrinsics.SOURCE,
            intrinsics.QUICK_SOURCE,
            _SHARED_FUNCTIONS,
        ]

    def source(self) -> str:
        self.write_functions()
        return "\n".join(self.lines)

    def write_functions(self) -> None:
        self.write(f"__device__ inline result_t whole_pair({PAIR}) {{")
        result = self.value(self.program.outputs[0], {})
        self.write(f"return flushed({result}); }}")

    def write(self, line: str) -> None:
        self.lines.append(line)

    def define(self, c_type: str, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.write(f"{c_type} {name} = {expression};")
        return name

    def number(self, value: float) -> str:
        if math.isnan(value):
            return "NOT_A_NUMBER"
        if math.isinf(value):
            return "UNBOUNDED" if value > 0 else "(-UNBOUNDED)"
        return f"compute_t({value!r})"

    def value(self, n: Node, known: Known, has_slow_paths: bool = True) -> str:
        """Write what computes a node, and give its name.

        Without slow paths, a repair that would loop over the columns again only sets `*needs_fallback`.
        """
        if n not in known:
            known[n] = self._compute(n, known, has_slow_paths)
        return known[n]

    def _compute(self, n: Node, known: Known, has_slow_paths: bool) -> str:
        if not can_lower(n.op):
            raise UnsupportedOperationError(n.op, "CUDA")
        if n.op == "constant":
            return self.number(n.value)
        if n.op == "scalar":
            return f"o.{arguments.scalar_field(self.program, n.value)}"
        if n.op in _LEAVES:
            return _LEAVES[n.op].format(n.value)
        if n.op == "repair":
            return self._repair(n, known, has_slow_paths)
        if n.is_reduction:
            return self.reduce(n, known)
        values = [self.value(arg, known, has_slow_paths) for arg in n.args]
        compares_as_stored = n.is_boolean and all(arg.op in ("x", "y") for arg in n.args)  # codes must not be rounded
        if not compares_as_stored:
            values = [value if arg.is_boolean else f"compute_t({value})" for arg, value in zip(n.args, values)]
        c_type = "bool" if n.is_boolean else "compute_t"
        if n.op in EXPRESSIONS:
            return self.define(c_type, EXPRESSIONS[n.op].format(*values))
        if n.op in intrinsics.QUICK_FUNCTIONS and n.per_column and self.program.compute_dtype == "float32":
            return self.define(c_type, f"quick_{n.op}({', '.join(values)})")
        return self.define(c_type, f"{_FUNCTIONS[n.op]}{self.suffix}({', '.join(values)})")

    def _repair(self, n: Node, known: Known, has_slow_paths: bool) -> str:
        condition, slow_path, fast_path = n.args
        needs_fallback = self.value(condition, known, has_slow_paths)
        result = self.define("compute_t", self.value(fast_path, known, has_slow_paths))
        self.write(f"if ({needs_fallback}) {{")
        needs_loop = any(step.is_reduction and step not in known for step in walk([slow_path], on_fast_path))
        if has_slow_paths or not needs_loop:
            # What this branch computes is not known outside it.
            slow_value = self.value(slow_path, dict(known), has_slow_paths)
            self.write(f"{result} = {slow_value}; }}")
        else:
            self.write("*needs_fallback = 1; }")
        return result

    def add_term(self, reduction: Node, total: str, known: Known) -> None:
        if reduction.op == "byte_dot":
            raise UnsupportedOperationError("byte_dot of listed pairs", "CUDA")
        term = reduction.args[0]
        if reduction.op == "common_bits":
            popcount = "__popcll" if self.program.storage_dtype == "int64" else "__popc"
            new = f"{total} + {popcount}(a & b)"
        elif reduction.op == "max":
            new = f"maximum({self.value(term, known)}, {total})"
        elif term.op in ("multiply", "square"):  # fused here and nowhere else, as on the CPU
            first, second = self.value(term.args[0], known), self.value(term.args[-1], known)
            new = f"fma{self.suffix}(compute_t({first}), compute_t({second}), {total})"
        else:
            new = f"{total} + compute_t({self.value(term, known)})"
        self.write(f"{total} = {new};")

    def reduce(self, reduction: Node, known: Known) -> str:
        """One thread's own loop over a pair's columns."""
        known_before = {n: self.value(n, known) for n in loop_inputs(reduction.args)}
        total = self.define("compute_t", self.number(IDENTITIES[reduction.op]))
        earlier_runs = self.define("compute_t", "0")
        self.write(f"#pragma unroll {self.unrolling}")
        self.write(self.column_loop)
        if reduction.op == "sum" and self.compensates and reduction.value != UNCOMPENSATED:
            self.write(f"if (step && step % {PLAIN_SUM_TERMS} == 0) compensate_sum({total}, {earlier_runs});")
        self.add_term(reduction, total, known_before)
        self.write("}")
        return self.define("compute_t", f"{total} + {earlier_runs}")


class SparsePairWriter(PairWriter):
    """The loop merges two sparse rows, and so visits each column that either stores."""

    column_loop = """for (long long step = 0, p = o.x_starts[i], q = o.y_starts[j]; ; step++) {
        long long x_column = p < o.x_stops[i] ? o.x_indices[p] : o.width;
        long long y_column = q < o.y_stops[j] ? o.y_indices[q] : o.width;
        long long k = min(x_column, y_column);
        if (k == o.width) break;
        storage_t a = x_column == k ? o.x[p++] : 0, b = y_column == k ? o.y[q++] : 0;"""


class TermWriter(PairWriter):
    """For a program with a value for each column, writes `add_term`, which adds that of one column to a total."""

    def write_functions(self) -> None:
        self.write(
            f"__device__ inline void add_term(compute_t *total, {PAIR}, long long k, storage_t a, storage_t b) {{"
        )
        self.add_term(node("sum", *self.program.outputs), "*total", {})
        self.write("}")


class RowWriter(PairWriter):
    """Writes `map_row`, by which a warp maps one row to new values and statistics. Its lanes share the columns."""

    column_loop = f"""for (long long step = 0, k = lane; k < o.width; step++, k += {WARP}) {{
        storage_t a = o.x[i * o.width + k], b = a;"""

    def __init__(self, program: Program, gives_bytes: bool) -> None:
        super().__init__(program)
        self.gives_bytes = gives_bytes
        self.unrolling = 4

    def reduce(self, reduction: Node, known: Known) -> str:
        total = super().reduce(reduction, known)
        other = f"__shfl_xor_sync(0xffffffff, {total}, lanes_apart)"
        merged = f"maximum({total}, {other})" if reduction.op == "max" else f"{total} + {other}"
        self.write(f"for (int lanes_apart = {WARP // 2}; lanes_apart; lanes_apart /= 2) {total} = {merged};")
        return total

    def _store_number(self, place: str, value: str) -> None:
        self.write(f"{place} = {value};")
        self.write(f"if (o.nan_flag && {value} != {value}) *o.nan_flag = 1;")

    def _store_bytes(self, slices: list[str]) -> None:
        self.write(f"signed char *bytes = o.out_bytes + (out_row * o.padded_width + k - lane) * {len(slices)} + lane;")
        for number, value in enumerate(slices):
            self.write(f"bytes[{number * MATRIX_BYTES}] = (int){value};")

    def _write_values(self, outputs: list[Node], known: Known) -> None:
        for n in loop_inputs(outputs):
            self.value(n, known)
        self.write(self.column_loop)
        known_in_loop = dict(known)
        values = [self.value(output, known_in_loop) for output in outputs]
        if self.gives_bytes:
            self._store_bytes(values)
            self.write(f"}} for (long long k = o.padded_width - {WARP} + lane; k >= o.width; k -= {WARP}) {{")
            self._store_bytes(["0"] * len(values))
        else:
            (value,) = values
            self._store_number("o.out[out_row * o.width + k]", value)
        self.write("}")

    def write_functions(self) -> None:
        stats = [output for output in self.program.outputs if not output.per_column]
        known: Known = {}
        self.write("__device__ inline void map_row(const Arguments &o, long long i, long long out_row) {")
        self.write(f"int lane = threadIdx.x % {WARP};")
        for k, stat in enumerate(stats):
            value = self.value(stat, known)
            self.write("if (lane == 0) {")
            self._store_number(f"o.out_stats[out_row * {len(stats)} + {k}]", value)
            self.write("}")
        if per_column := [output for output in self.program.outputs if output.per_column]:
            self._write_values(per_column, known)
        self.write("}")


class TileWriter(PairWriter):
    """Also writes the steps of the tiled kernel, which keeps each pair's totals in an array `s` of registers.

    A pair has a slot there for each reduction. The earlier runs of compensated sums are seldom read, so they are
    volatile, which keeps them out of registers.
    """

    def __init__(self, program: Program, compensates: bool) -> None:
        super().__init__(program, compensates)
        self.totals = {reduction: f"s[{k}]" for k, reduction in enumerate(program.reductions)}
        self.earlier_runs = {
            reduction: f"earlier[{k}]"
            for k, reduction in enumerate(program.reductions)
            if compensates and reduction.op == "sum"
        }
        self.slot_count = max(1, len(program.reductions))
        self.slot_dtype = "int32" if program.counts_bits else program.compute_dtype

    def _write_step(self, name: str, parameters: str, write_reduction: Callable[[Node, Known], None]) -> None:
        """A function that does one step for each reduction of a pass."""
        self.write(f"__device__ inline void {name}(int pass, slot_t *s{parameters}) {{")
        for number, reductions in enumerate(self.program.passes):
            self.write(f"if (pass == {number}) {{")
            known = dict(self.totals)
            for reduction in reductions:
                write_reduction(reduction, known)
            self.write("}")
        self.write("}")

    def _begin(self, reduction: Node, _: Known) -> None:
        self.write(f"{self.totals[reduction]} = {self.number(IDENTITIES[reduction.op])};")
        if reduction in self.earlier_runs:
            self.write(f"{self.earlier_runs[reduction]} = 0;")

    def _add_term(self, reduction: Node, known: Known) -> None:
        self.add_term(reduction, self.totals[reduction], known)

    def _compensate(self, reduction: Node, _: Known) -> None:
        if reduction in self.earlier_runs:
            earlier_runs = self.define("compute_t", self.earlier_runs[reduction])
            self.write(f"compensate_sum({self.totals[reduction]}, {earlier_runs});")
            self.write(f"{self.earlier_runs[reduction]} = {earlier_runs};")

    def _end(self, reduction: Node, _: Known) -> None:
        if reduction in self.earlier_runs:
            self.write(f"{self.totals[reduction]} += {self.earlier_runs[reduction]};")

    def write_functions(self) -> None:
        super().write_functions()
        self.write(f"typedef {C_TYPES[self.slot_dtype]} slot_t;")
        self._write_step("begin_pass", _EARLIER, self._begin)
        self._write_step("add_terms", f", {PAIR}, long long k, storage_t a, storage_t b", self._add_term)
        self._write_step("compensate", _EARLIER, self._compensate)
        self._write_step("end_pass", _EARLIER, self._end)
        self.write(f"__device__ inline result_t finish(slot_t *s, {PAIR}, int *needs_fallback) {{")
        result = self.value(self.program.outputs[0], dict(self.totals), has_slow_paths=False)
        self.write(f"return flushed({result}); }}")


class TensorWriter(TileWriter):
    """Also writes `estimate`, which finishes a pair from its sums of products of bytes. These lie `STRIDE` apart.

    The other functions are those of the `exact` program, if there is one. It has all the scalars of the estimate.
    """

    def __init__(self, estimate: Program, exact: Program | None, compensates: bool) -> None:
        super().__init__(exact or estimate, compensates)
        self.estimate = estimate

    def write_functions(self) -> None:
        if self.program is not self.estimate:
            super().write_functions()
        self.write(intrinsics.TENSOR_SOURCE)
        self.write("template <int STRIDE>")
        self.write(f"__device__ inline result_t estimate(int *s, {PAIR}, int *needs_fallback) {{")
        sums = {reduction: f"s[{reduction.value} * STRIDE]" for reduction in self.estimate.reductions}
        result = self.value(self.estimate.outputs[0], sums, has_slow_paths=False)
        self.write(f"return {result}; }}")
