"""Write a program as the device functions that the kernels call."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count

from gpuprox._compiler.graph import REDUCTIONS, SUM_BLOCK, Node, Program, narrow_inputs, stages
from gpuprox._compiler.trace import LIBRARY

_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
_FORMS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "maximum": "greatest({0}, {1})",
    "minimum": "-greatest(-{0}, -{1})",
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
_CALLS = {name: name for name in LIBRARY} | {"abs": "fabs", "round": "rint"}
_LEAVES = {
    "x": "a",
    "y": "b",
    "column": "o.columns[{0} * o.width + k]",
    "scalar": "o.scalars[{0}]",
    "x_at": "o.x[i * o.width + {0}]",
    "y_at": "o.y[j * o.width + {0}]",
    "x_note": "o.x_notes[i]",
    "y_note": "o.y_notes[j]",
}
_PAIR = "const Operands &o, long long i, long long j"
# fmax drops NaN. From sm_80 one instruction keeps it.
_GREATEST = """
__device__ inline real greatest(real a, real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(real) == 4) {
    float top;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(top) : "f"((float)a), "f"((float)b));
    return top;
  }
#endif
  return a > b || a != a ? a : b;
}"""

# CuPy's own operations take a subnormal for 0. A result must compare there as it does here.
_FLUSHED = """
__device__ inline real flushed(real value) {
  return sizeof(real) == 4 && fabsf(value) < 1.17549435e-38f ? 0 : value;
}"""
WARP = 32

Known = dict[Node, str]


class Writer:
    """A pair's totals are `slots`: one for each reduction and, if `carries`, one more for each block-wise sum."""

    loop = """for (long long step = 0; step < o.width; step++) {
        long long k = step; word a = o.x[i * o.width + k], b = o.y[j * o.width + k];"""

    def __init__(self, program: Program, carries: bool) -> None:
        self.carries = carries
        self.program = program
        self.stages = stages(program.outputs)
        self.lines = [""]
        self._numbers = count()
        self.suffix = "f" * (program.real == "float32")
        reductions = [n for stage in self.stages for n in stage]
        self.totals = {n: f"s[{k}]" for k, n in enumerate(reductions)}
        sums = [n for n in reductions if carries and n.op == "sum"]
        self.carried = {n: f"s[{len(reductions) + k}]" for k, n in enumerate(sums)}
        self.slots = max(1, len(reductions) + len(sums))
        self.slot = "int32" if any(n.op == "common_bits" for n in reductions) else program.real

    def define(self, kind: str, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{kind} {name} = {expression};")
        return name

    def number(self, value: float) -> str:
        if math.isfinite(value):
            return f"real({value!r})"
        return "NOT_A_NUMBER" if value != value else "UNBOUNDED" if value > 0 else "(-UNBOUNDED)"

    def value(self, n: Node, known: Known, repairs: bool = True) -> str:
        """Without `repairs`, a doubt is only recorded."""
        if n not in known:
            known[n] = self._compute(n, known, repairs)
        return known[n]

    def _compute(self, n: Node, known: Known, repairs: bool) -> str:
        if n.op == "constant":
            return self.number(n.value)
        if n.op in _LEAVES:
            return _LEAVES[n.op].format(n.value)
        if n.op in REDUCTIONS:
            return self.reduce(n, known)
        if n.op == "repair":
            doubt = self.value(n.args[0], known, repairs)
            result = self.define("real", self.value(n.args[2], known, repairs))
            self.lines.append(f"if ({doubt}) {{")
            self.lines.append(f"{result} = {self.value(n.args[1], dict(known))}; }}" if repairs else "*doubt = 1; }")
            return result
        arguments = [self.value(arg, known, repairs) for arg in n.args]
        if not (n.flag and all(arg.op in ("x", "y") for arg in n.args)):  # codes are compared as they are
            arguments = [text if arg.flag else f"real({text})" for arg, text in zip(n.args, arguments)]
        text = (
            _FORMS[n.op].format(*arguments)
            if n.op in _FORMS
            else f"{_CALLS[n.op]}{self.suffix}({', '.join(arguments)})"
        )
        return self.define("bool" if n.flag else "real", text)

    def _start(self, n: Node) -> str:
        return self.number(-math.inf) if n.op == "max" else "0"

    def add(self, n: Node, total: str, known: Known) -> None:
        term = n.args[0]
        if n.op == "common_bits":
            new = f"{total} + __popc{'ll' * (self.program.word == 'int64')}(a & b)"
        elif n.op == "max":
            new = f"greatest({self.value(term, known)}, {total})"
        elif term.op in ("multiply", "square"):  # fused here and nowhere else, as on the CPU
            first, second = (self.value(factor, known) for factor in (term.args * 2)[:2])
            new = f"fma{self.suffix}(real({first}), real({second}), {total})"
        else:
            new = f"{total} + real({self.value(term, known)})"
        self.lines.append(f"{total} = {new};")

    def reduce(self, n: Node, known: Known) -> str:
        """One thread's own loop over a pair's attributes."""
        given = {narrow: self.value(narrow, known) for narrow in narrow_inputs(n.args)}
        total, carried = self.define("real", self._start(n)), self.define("real", "0")
        self.lines.append(self.loop)
        if n.op == "sum" and self.carries:
            self.lines.append(f"if (step && step % {SUM_BLOCK} == 0) move_sum({total}, {carried});")
        self.add(n, total, given)
        self.lines.append("}")
        return self.define("real", f"{total} + {carried}")

    def _by_stage(self, name: str, parameters: str, write: Callable[[Node, Known], None]) -> None:
        self.lines.append(f"__device__ inline void {name}(int stage, slot *s{parameters}) {{")
        for number, stage in enumerate(self.stages):
            self.lines.append(f"if (stage == {number}) {{")
            known = dict(self.totals)
            for n in stage:
                write(n, known)
            self.lines.append("}")
        self.lines.append("}")

    def preamble(self) -> list[str]:
        real, word = _TYPES[self.program.real], _TYPES[self.program.word]
        return [
            f"typedef {real} real; typedef {word} word; typedef {_TYPES[self.slot]} slot;",
            "#define UNBOUNDED real(__int_as_float(0x7f800000))",
            "#define NOT_A_NUMBER real(__int_as_float(0x7fc00000))",
            _GREATEST,
            _FLUSHED,
            "__device__ inline long long divide(long long a, long long b) { return a / b; }",
            "__device__ inline void move_sum(real &block, real &carried) { real after = carried + block;",
            f"block = fabs{self.suffix}(after) < UNBOUNDED ? block - (after - carried) : 0; carried = after; }}",
            "__device__ inline long long claim(long long *n) { return atomicAdd((unsigned long long *)n, 1ull); }",
        ]

    def declare_operands(self) -> None:
        say = self.lines.append
        say("struct Operands { word *x, *y; real *x_notes, *y_notes, *columns, *scalars; long long width; };")
        say(
            "__device__ inline Operands operands(word *x, word *y, real *p, real *q, real *c, real *s, long long width)"
        )
        say("{ return {x, y, p, q, c, s, width}; }")

    def functions(self) -> str:
        say, output = self.lines.append, self.program.outputs[0]
        self.lines += self.preamble()
        self.declare_operands()
        carried, totals = self.carried, self.totals
        self._by_stage(
            "begin", "", lambda n, _: say(f"{totals[n]} = {carried[n] + ' = 0' if n in carried else self._start(n)};")
        )
        self._by_stage("carry", "", lambda n, _: say(f"move_sum({totals[n]}, {carried[n]});" if n in carried else ""))
        self._by_stage("close_sums", "", lambda n, _: say(f"{totals[n]} += {carried[n]};" if n in carried else ""))
        self._by_stage(
            "add_term", f", {_PAIR}, long long k, word a, word b", lambda n, known: self.add(n, totals[n], known)
        )
        say(f"__device__ inline real finish(slot *s, {_PAIR}, int *doubt) {{")
        say(f"return flushed({self.value(output, dict(totals), repairs=False)}); }}")
        self.whole_pair()
        return "\n".join(self.lines)

    def whole_pair(self) -> None:
        self.lines.append(f"__device__ inline real whole_pair({_PAIR}) {{")
        self.lines.append(f"return flushed({self.value(self.program.outputs[0], {})}); }}")


class RowWriter(Writer):
    """For one row, whose attributes the lanes of a warp share."""

    loop = f"""for (long long step = 0, k = threadIdx.x % {WARP}; k < o.width; step++, k += {WARP}) {{
        word a = o.x[i * o.width + k], b = a;"""

    def reduce(self, n: Node, known: Known) -> str:
        total = super().reduce(n, known)
        other = f"__shfl_xor_sync(0xffffffff, {total}, distance)"
        merged = f"greatest({total}, {other})" if n.op == "max" else f"{total} + {other}"
        self.lines.append(f"for (int distance = {WARP // 2}; distance; distance /= 2) {total} = {merged};")
        return total

    def functions(self) -> str:
        output, known = self.program.outputs[0], {}  # type: ignore[var-annotated]
        self.lines += self.preamble()
        self.declare_operands()
        self.lines.append("__device__ inline void map_row(const Operands &o, long long i, real *out) {")
        if output.wide:
            for narrow in narrow_inputs([output]):
                self.value(narrow, known)
            self.lines.append(self.loop)
            self.lines.append(f"out[i * o.width + k] = {self.value(output, known)}; }} }}")
        else:
            self.lines.append(f"if (threadIdx.x % {WARP} == 0) out[i] = {self.value(output, known)}; }}")
        return "\n".join(self.lines)


class MergeWriter(Writer):
    """For sparse rows: the loop visits each column that either stores."""

    loop = """for (long long step = 0, p = o.x_starts[i], q = o.y_starts[j]; ; step++) {
        long long left = p < o.x_starts[i + 1] ? o.x_columns[p] : o.width;
        long long right = q < o.y_starts[j + 1] ? o.y_columns[q] : o.width, k = min(left, right);
        if (k == o.width) break;
        word a = left == k ? o.x[p++] : 0, b = right == k ? o.y[q++] : 0;"""

    def functions(self) -> str:
        rows = "real *x; long long *x_columns; long long *x_starts; real *y; long long *y_columns; long long *y_starts"
        fields = f"{rows}; real *columns; real *scalars; long long width".split("; ")
        names = ", ".join(field.split()[-1].lstrip("*") for field in fields)
        self.lines += [*self.preamble(), f"struct Operands {{ {'; '.join(fields)}; }};"]
        self.lines.append(f"__device__ inline Operands operands({', '.join(fields)}) {{ return {{{names}}}; }}")
        self.whole_pair()
        return "\n".join(self.lines)
