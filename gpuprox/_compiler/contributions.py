"""The program of each column's part in a distance, from the measure's own term."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from gpuprox._compiler.compose import MeasurePrograms, Specialization
from gpuprox._compiler.graph import ZERO, Node, replaced, walk
from gpuprox._compiler.over import Over
from gpuprox._compiler.program import Program
from gpuprox._compiler.trace import Symbol, leaf, number_node
from gpuprox.measure import keywords_of

_TOTAL = leaf("scalar", "total")


def _is_multiple_or_power(value: Node) -> bool:
    """Of `_TOTAL`, apart from a clip to the measure's range."""
    reading = [_TOTAL.node in walk([arg]) for arg in value.args]
    match value.op, reading:
        case ("negative" | "sqrt", [True]) | ("multiply" | "divide" | "pow", [True, False]):
            return _is_multiple_or_power(value.args[0])
        case ("multiply", [False, True]) | ("where", [_, False, True]):
            return _is_multiple_or_power(value.args[-1])
        case "subtract", [False, True] if value.args[0] is ZERO:
            return _is_multiple_or_power(value.args[1])
        case "where", [_, True, False]:
            return _is_multiple_or_power(value.args[1])
    return value is _TOTAL.node


class _Contributions(MeasurePrograms):
    """Its `distance` has a value for each column. Weights, missing values and repairs apply as they do to the whole."""

    def _finish(self, totals: list[Symbol], over: Over) -> list[Any]:
        xp, (total, *others) = self.xp, totals
        sums = [n for n in (total.node, *total.node.args) if n.op == "sum"]  # "omit" may have scaled it
        finish = number_node(super()._finish([_TOTAL, *others], over)[0])
        if not (sums and self._has_one_term_of_each_column(len(totals)) and _is_multiple_or_power(finish)):
            raise ValueError(
                f"{self.measure.name} is not a sum of one term for each column, so it has no contributions: "
                "use a metric such as 'gower', 'cityblock', 'euclidean' or 'hamming'"
            )
        term = Symbol(replaced(total.node, {sums[0]: sums[0].args[0]}))
        # Each term is scaled by finish(total) / total. A total of 0 or infinity would give NaN, so 1 takes its place.
        unit = xp.where((total == 0) | xp.isinf(total), 1, total)
        return [term * (Symbol(replaced(finish, {_TOTAL.node: unit.node})) / unit)]

    def _has_one_term_of_each_column(self, total_count: int) -> bool:
        measure = self.measure
        mixes_columns = measure.encode and "product" in keywords_of(measure.encode)
        counts_columns = "gaps" in measure.accepts  # in a second term, which then only divides the first
        return total_count <= 1 + counts_columns and not mixes_columns


@lru_cache(maxsize=256)
def contributions_program(specialization: Specialization) -> Program:
    return _Contributions(specialization).distance
