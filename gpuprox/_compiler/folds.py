"""Reductions over the rows of y that are declared once, and that every backend can run."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from gpuprox._compiler.graph import Node, node, replaced
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Reduction
from gpuprox._compiler.trace import Symbol, Symbolic, number_node
from gpuprox._types import Array, Namespace

State = tuple[Array, ...]

DISTANCE = node("distance")  # what a transform reads
TERM = node("term")  # what `update` reads: the transformed distance, times a value if there are any


@dataclass(frozen=True)
class Fold:
    """A reduction of terms, as elementwise functions. Folding the results for some sets of terms gives that for all.

    Args:
        name: Its key in `FOLDS`.
        init: The state before any term, as a tuple of numbers. Merging it with a state changes no result.
        update: `(xp, state, term)` gives the state with one more term.
        merge: `(xp, state, other)` joins the states of two sets of terms: of vector lanes, blocks or Dask tasks.
        finish: `(xp, state)` gives the result.
        slope: `(xp, term, result)` gives the derivative of the result by one term. None if that is always 1.
        has_ties: Whether several terms can each account for the whole result. They then share its gradient.
    """

    name: str
    init: tuple[float, ...]
    update: Callable[[Any, State, Array], State]
    merge: Callable[[Any, State, State], State]
    finish: Callable[[Any, State], Array] = lambda xp, state: state[0]
    slope: Callable[[Any, Array, Array], Array] | None = None
    has_ties: bool = False

    def state_of(self, xp: Namespace, terms: Array) -> State:
        """For each term, the state of that term alone."""
        return self.update(xp, tuple(xp.full_like(terms, value) for value in self.init), terms)


def _extreme(name: str, function: str, init: float) -> Fold:
    def update(xp: Namespace, state: State, term: Array) -> State:
        return (getattr(xp, function)(state[0], term),)

    return Fold(
        name,
        init=(init,),
        update=update,
        merge=lambda xp, state, other: update(xp, state, other[0]),
        slope=lambda xp, term, result: xp.astype(term == result, term.dtype),
        has_ties=True,
    )


def _merge_exponentials(xp: Namespace, state: State, other: State) -> State:
    """A state is the largest term, and the sum of the exponentials in units of that term's."""
    is_first_larger = state[0] >= other[0]
    top, top_sum = (xp.where(is_first_larger, a, b) for a, b in zip(state, other))
    low, low_sum = (xp.where(is_first_larger, b, a) for a, b in zip(state, other))
    are_same_infinity = (low == top) & xp.isinf(top)
    return top, top_sum + low_sum * xp.exp(xp.where(are_same_infinity, 0.0, low - top))


_DECLARED = (
    Fold(
        "sum",
        init=(0.0,),
        update=lambda xp, state, term: (state[0] + term,),
        merge=lambda xp, state, other: (state[0] + other[0],),
    ),
    _extreme("min", "minimum", math.inf),
    _extreme("max", "maximum", -math.inf),
    Fold(
        "logsumexp",
        init=(-math.inf, 1.0),
        update=lambda xp, state, term: _merge_exponentials(xp, state, (term, 1.0)),
        merge=_merge_exponentials,
        finish=lambda xp, state: state[0] + xp.log(state[1]),
        slope=lambda xp, term, result: xp.exp(term - result),
    ),
)
FOLDS = {fold.name: fold for fold in _DECLARED}


class TracedFold(NamedTuple):
    """A fold as kernels read it: `update` in terms of `state` and `TERM`, and `merge` of `state` and `other`."""

    init: tuple[float, ...]
    state: tuple[Node, ...]
    other: tuple[Node, ...]
    update: tuple[Node, ...]
    merge: tuple[Node, ...]


@lru_cache(maxsize=64)
def traced(fold: Fold, compute_dtype: str) -> TracedFold:
    xp, parts = Symbolic(compute_dtype), len(fold.init)
    leaves = tuple(node("state", value=k) for k in range(2 * parts))
    symbols = tuple(map(Symbol, leaves))
    update = fold.update(xp, symbols[:parts], Symbol(TERM))
    merge = fold.merge(xp, symbols[:parts], symbols[parts:])
    return TracedFold(
        fold.init, leaves[:parts], leaves[parts:], tuple(map(number_node, update)), tuple(map(number_node, merge))
    )


@dataclass(slots=True)
class Folded(Reduction[Array]):
    """For each row of x, a fold of its terms in each group of rows of y: of shape (..., groups, columns, n).

    A pair has a term for each column of `values`. The result is in the compute dtype.

    Args:
        transform: A graph of `DISTANCE` and of the job's scalars.
        order: The rows of y, a group after another. None if they are in that order already.
        sizes: The rows in each group. None for one group.
        values: Of shape (m, columns), in that order. None for one column of ones.
    """

    fold: Fold
    transform: Node = DISTANCE
    order: Array | None = None
    sizes: tuple[int, ...] | None = None
    values: Array | None = None

    @property
    def columns(self) -> int:
        return 1 if self.values is None else self.values.shape[-1]

    def group_sizes(self, y_count: int) -> tuple[int, ...]:
        return (y_count,) if self.sizes is None else self.sizes


@lru_cache(maxsize=1024)
def transformed(program: Program, transform: Node) -> Program:
    """The transform of a program's value, which is not rounded to the result's dtype."""
    output = replaced(transform, {DISTANCE: program.outputs[0]})
    return Program([output], program.compute_dtype, program.storage_dtype)
