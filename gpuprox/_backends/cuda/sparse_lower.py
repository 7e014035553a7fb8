"""Write a program for sparse rows, split as `_compiler/sparse.py` splits it, as the functions that kernels call.

The names in that code are those of `lower.py`. A statistic of all the rows lies together, so that a warp reads it at
once: `o.y_stats` has shape (statistics, m).
"""

from __future__ import annotations

from collections.abc import Sequence

from gpuprox._backends.cuda.lower import PAIR, Known, PairWriter, SparsePairWriter
from gpuprox._compiler.graph import Node, Y, node, rows_read, walk, within_column_loop
from gpuprox._compiler.ops import IDENTITIES
from gpuprox._compiler.program import Program
from gpuprox._compiler.sparse import SparsePrograms, sparse_programs_of

_STAT_LEAVES = {"x_stat": "o.x_stats[{0} * o.n + i]", "y_stat": "o.y_stats[{0} * o.m + j]"}


def split(program: Program) -> SparsePrograms:
    return sparse_programs_of(program, visits_all_of_x=False)


class _ReadsSparseStats(PairWriter):
    def value(self, n: Node, known: Known, has_slow_paths: bool = True) -> str:
        if n.op in _STAT_LEAVES and n not in known:
            return _STAT_LEAVES[n.op].format(n.value)
        return super().value(n, known, has_slow_paths)


class RowStatsWriter(_ReadsSparseStats):
    """Writes `write_row_stats`, by which one thread computes the statistics of a row of x."""

    # Stored zeros are skipped, so that rows that are equal by value add the same terms in the same runs.
    column_loop = """for (long long step = -1, p = o.x_starts[i], stop = o.x_stops[i]; p < stop; p++) {
        storage_t a = o.x[p];
        if (a == 0) continue;
        long long k = o.x_indices[p];
        step++;"""

    def write_functions(self) -> None:
        known: Known = {}
        self.write("__device__ inline void write_row_stats(const Arguments &o, long long i) {")
        for number, stat in enumerate(split(self.program).row_stats.outputs):
            value = self.value(stat, known)
            self.write(f"{_STAT_LEAVES['x_stat'].format(number)} = {value};")
        self.write("}")


class SplitPairWriter(_ReadsSparseStats, SparsePairWriter):
    """Its `whole_pair` reads the rows' statistics, and gives the bits that an inverted index gives."""

    def write_whole_pair(self, output: Node) -> None:
        self.write(f"__device__ inline result_t whole_pair({PAIR}) {{")
        result = self.value(output, {})
        self.write(f"return flushed({result}); }}")

    def write_functions(self) -> None:
        self.write_whole_pair(split(self.program).pair.outputs[0])


def _indexed_value(terms: Sequence[Node]) -> Node:
    """What an index stores for an entry of y: the one value through which the terms read it, or else the entry itself.

    Under cosine that is the entry over its row's norm, which saves looking up the norm for each overlap.
    """

    def is_of_y_alone(n: Node) -> bool:
        return n.per_column and rows_read(n) == {"y"}

    def descend(n: Node) -> Sequence[Node]:
        return () if is_of_y_alone(n) else within_column_loop(n)

    values = [n for n in walk(terms, descend) if is_of_y_alone(n)]
    return values[0] if len(values) == 1 else Y


class OverlapWriter(SplitPairWriter):
    """Writes the steps of the kernels that build and walk an inverted index. Here `whole_pair` is only the slow path.

    A pair has a total for each reduction. They lie `stride` apart in `totals`. `x_stats` holds the statistics of row i.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        programs = split(program)
        self.needs_fallback, self.slow_path, self.fast_path = programs.pair.outputs[0].args
        self.reductions = programs.pair.reductions
        self.stat_count = len(programs.row_stats.outputs)
        self._indexed = _indexed_value([reduction.args[0] for reduction in self.reductions])
        self._totals = {reduction: f"totals[{k} * stride]" for k, reduction in enumerate(self.reductions)}
        self._x_stats = {node("x_stat", value=k): f"x_stats[{k}]" for k in range(self.stat_count)}

    def write_functions(self) -> None:
        self.write_whole_pair(self.slow_path)

        self.write("__device__ inline compute_t indexed_value(const Arguments &o, long long j, long long k,")
        self.write("storage_t b) {")
        value = self.value(self._indexed, {})
        self.write(f"return {value}; }}")

        self.write("__device__ inline void begin_totals(compute_t *totals, int stride) {")
        for reduction, total in self._totals.items():
            self.write(f"{total} = {self.number(IDENTITIES[reduction.op])};")
        self.write("}")

        self.write(f"__device__ inline void add_overlap(compute_t *totals, int stride, compute_t *x_stats, {PAIR},")
        self.write("long long k, storage_t a, compute_t indexed) {")
        known = self._x_stats | {self._indexed: "indexed"}
        for reduction, total in self._totals.items():
            self.add_term(reduction, total, known)
        self.write("}")

        self.write(f"__device__ inline result_t finish(compute_t *totals, int stride, compute_t *x_stats, {PAIR},")
        self.write("int *needs_fallback) {")
        known = self._x_stats | self._totals
        needs_fallback = self.value(self.needs_fallback, known)
        result = self.value(self.fast_path, known)
        self.write(f"*needs_fallback = {needs_fallback}; return flushed({result}); }}")
