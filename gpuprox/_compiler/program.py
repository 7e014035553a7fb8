"""A graph with its dtypes: the unit that a backend compiles."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from gpuprox._compiler.graph import Node, on_fast_path, walk
from gpuprox._compiler.ops import OPS

# A float32 sum of this many terms is still within the tolerance. Longer sums are compensated after each such run.
PLAIN_SUM_TERMS = 128
UNCOMPENSATED = "uncompensated"  # the value of a "sum" node that never is


def column_passes(outputs: Iterable[Node]) -> list[list[Node]]:
    """The reductions that every pair needs, grouped into passes over the columns. A pass may read those before it."""
    depths: dict[Node, int] = {}
    for current in walk(outputs, on_fast_path):
        below = max((depths[arg] for arg in on_fast_path(current)), default=0)
        depths[current] = below + current.is_reduction
    passes: list[list[Node]] = [[] for _ in range(max(depths.values()))]
    for current, depth in depths.items():
        if current.is_reduction:
            passes[depth - 1].append(current)
    return passes


class Program:
    """What a kernel computes, and what backends need to know of it. Equal programs share their kernels.

    Arithmetic is in `compute_dtype`. Rows are held in `storage_dtype`: the same, or integers for codes and bits.
    A pair's value is rounded to `result_dtype` before it is stored or compared.
    """

    def __init__(
        self, outputs: Iterable[Node], compute_dtype: str, storage_dtype: str, result_dtype: str | None = None
    ) -> None:
        self.outputs = tuple(outputs)
        self.compute_dtype = compute_dtype
        self.storage_dtype = storage_dtype
        self.result_dtype = result_dtype or compute_dtype
        self._key = self.outputs, compute_dtype, storage_dtype, self.result_dtype

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def with_outputs(self, *outputs: Node) -> Program:
        return Program(outputs, self.compute_dtype, self.storage_dtype, self.result_dtype)

    @cached_property
    def passes(self) -> list[list[Node]]:
        return column_passes(self.outputs)

    @cached_property
    def reductions(self) -> list[Node]:
        return [reduction for one_pass in self.passes for reduction in one_pass]

    @cached_property
    def counts_bits(self) -> bool:
        return any(reduction.op == "common_bits" for reduction in self.reductions)

    @cached_property
    def slice_count(self) -> int:
        """How many slices of bytes its rows have, or 0 if they are not bytes."""
        return max((reduction.value + 1 for reduction in self.reductions if reduction.op == "byte_dot"), default=0)

    @cached_property
    def term_cost(self) -> int:
        """Roughly the instructions that a pair takes for each column."""
        return sum(OPS[n.op].cost for n in walk(self.outputs, on_fast_path) if n.per_column or n.is_reduction)

    @cached_property
    def finish_cost(self) -> int:
        """Roughly the instructions that a pair takes whatever its width."""
        return sum(OPS[n.op].cost for n in walk(self.outputs, on_fast_path) if not n.per_column)

    @cached_property
    def pair_leaves(self) -> list[Node]:
        """The pair operands that it reads, in the order in which kernels are given them."""
        return [n for n in walk(self.outputs) if n.op == "pair"]

    @cached_property
    def scalar_names(self) -> list[str]:
        """The scalars that it reads, in the order in which kernels are given them."""
        return sorted(n.value for n in walk(self.outputs) if n.op == "scalar")
