"""Split the derivative of a program into the programs that kernels run.

The gradient of a row is dX[i, k] = Σⱼ term(x[i, k], y[j, k], c[i, j]). Each coefficient c is a program of its own, with
a value for each pair, and the sum over j is the reduction `SumOverY`. dY is the same with the rows exchanged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial, reduce
from math import prod
from typing import NamedTuple

from gpuprox._compiler.derivatives import (
    RESULT,
    Path,
    adjoints,
    reading_result,
    repair_count,
    seed_of,
    without_nan_marks,
)
from gpuprox._compiler.graph import ONE, OTHER_ROW, ZERO, Node, Y, mirrored, node, on_fast_path, replaced, walk
from gpuprox._compiler.program import Program
from gpuprox._compiler.simplify import build

_KEPT_PLANS = 1024


class Part(NamedTuple):
    """The gradient of a leaf is `factor` times a sum of this program's values. For `Y` the program is mirrored."""

    leaf: Node
    program: Program
    factor: float = 1.0


class Backward(NamedTuple):
    """The pair operands of all these programs are the cotangent, the result and then the coefficients in order."""

    coefficients: list[Program]
    parts: list[Part]


def _factors(n: Node) -> Iterator[Node]:
    """Of a product. A value of the whole pair stays in one piece."""
    if n.op == "multiply" and (n.per_column or any(arg.op == "constant" for arg in n.args)):
        for arg in n.args:
            yield from _factors(arg)
    else:
        yield n


def _regrouped(term: Node) -> tuple[float, Node]:
    """A constant, and a coefficient times the rest. Then x and y share it, and its product is fused with the sum."""
    factors = list(_factors(term))
    variables = [n for n in factors if n.op != "constant"]
    multiply = partial(build, "multiply")
    of_pair = reduce(multiply, (n for n in variables if not n.per_column), ONE)
    of_column = reduce(multiply, (n for n in variables if n.per_column), ONE)
    return prod(n.value for n in factors if n.op == "constant"), multiply(of_pair, of_column)


def _is_coefficient(n: Node) -> bool:
    if n.per_column or n.is_boolean:
        return False
    return any(step.op in OTHER_ROW or step.op == "pair" or step.is_reduction for step in walk([n]))


def _coefficients(terms: dict[Node, Node]) -> list[Node]:
    """The values to keep for each pair, each after those that it reads. `terms` has one for each leaf."""

    def descend(n: Node) -> Sequence[Node]:
        return () if _is_coefficient(n) else n.args

    per_column = [term for leaf, term in terms.items() if leaf.per_column]
    of_pair = [term for leaf, term in terms.items() if not leaf.per_column]
    kept = {n for n in walk(per_column, descend) if _is_coefficient(n)}
    # So that no pass over the columns is made twice.
    readers = Counter(n for root in (*kept, *of_pair) for n in walk([root], on_fast_path) if n.is_reduction)
    kept.update(reduction for reduction, count in readers.items() if count > 1)
    return [n for n in walk(terms.values()) if n in kept and n.op != "pair"]


def _program_like(forward: Program, output: Node) -> Program:
    return Program([output], forward.compute_dtype, forward.storage_dtype)


def _spared(root: Node, forward: Program) -> Node:
    """Recover totals from the saved result, instead of summing again. A result that was rounded cannot be used."""
    if forward.result_dtype != forward.compute_dtype:
        return root
    return reading_result(root, without_nan_marks(forward.outputs[0]))


def _terms(output: Node, leaves: frozenset[Node], path: Path) -> dict[Node, tuple[float, Node]]:
    """For each leaf that has a gradient, one pair's part in it, as a constant factor and the rest."""
    seed = seed_of(output, path)
    # The slope of a high root, or a unit, may be near an end of the range. Times the cotangent it would be past it.
    has_power = any(n.op == "pow" and not n.per_column for n in walk([output]))
    seeds_last = has_power or path is Path.REPAIRED
    terms = {}
    for leaf, adjoint in adjoints(output, ONE if seeds_last else seed, leaves, path).items():
        factor, term = _regrouped(adjoint) if path is Path.FAST else (1.0, adjoint)
        if seeds_last:
            if path is not Path.FAST:
                term = build("where", seed, term, ZERO)
            term = build("multiply", seed, term)
        terms[leaf] = factor, term
    return terms


@lru_cache(maxsize=_KEPT_PLANS)
def backward(forward: Program, leaves: frozenset[Node], path: Path) -> Backward:
    output = without_nan_marks(forward.outputs[0])
    terms = _terms(output, leaves, path)
    if path is not Path.REPAIRED and terms.keys() != _terms(output, leaves, Path.REPAIRED).keys():
        return backward(forward, leaves, Path.REPAIRED)  # a leaf that only slow paths read could not ask for them
    spared = {leaf: term if path is Path.REPAIRED else _spared(term, forward) for leaf, (_, term) in terms.items()}
    stored: dict[Node, Node] = {}
    coefficients = []
    for number, coefficient in enumerate(_coefficients(spared), start=RESULT.value + 1):
        coefficients.append(_program_like(forward, replaced(coefficient, stored)))
        stored[coefficient] = node("pair", value=number)
    parts = []
    for leaf, (factor, _) in terms.items():
        term = replaced(spared[leaf], stored)
        parts.append(Part(leaf, _program_like(forward, mirrored(term) if leaf is Y else term), factor))
    return Backward(coefficients, parts)


@lru_cache(maxsize=_KEPT_PLANS)
def repairs_taken(forward: Program) -> Program | None:
    """Positive for a pair that needs `Path.REPAIRED`. None if no pair can."""
    count = repair_count(without_nan_marks(forward.outputs[0]))
    return None if count is ZERO else _program_like(forward, _spared(count, forward))
