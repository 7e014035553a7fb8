"""Reductions over the rows of y that are declared once, and that every backend can run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuprox._compiler.graph import Node
from gpuprox._compiler.reductions import Reduction
from gpuprox._compiler.trace import Symbolic, leaf, number_node
from gpuprox._types import Array, Namespace

State = tuple[Array, ...]


@dataclass(frozen=True)
class Fold(Reduction[State]):
    """A reduction over the rows of y, as elementwise functions. A backend gives the state of each row of x.

    Args:
        init: The state before any pair, as a tuple of numbers. Merging it with a state changes nothing.
        update: `(xp, state, distance)` gives the state with one more pair. It is traced like a measure's term.
        merge: `(xp, state, other)` joins the states of two sets of pairs: of vector lanes, blocks or Dask tasks.
        finish: `(xp, state)` gives the result.
    """

    init: tuple[float, ...]
    update: Callable[[Any, State, Array], State]
    merge: Callable[[Any, State, State], State]
    finish: Callable[[Any, State], Array]

    def traced_update(self, compute_dtype: str) -> tuple[Node, ...]:
        """The new state, in terms of the leaves "state" and "distance"."""
        state = tuple(leaf("state", k) for k in range(len(self.init)))
        return tuple(map(number_node, self.update(Symbolic(compute_dtype), state, leaf("distance"))))

    def merge_last_axis(self, xp: Namespace, state: State) -> State:
        """Merge the states along the last axis of each array, by halves, and drop that axis."""
        left_over: list[State] = []
        while (length := state[0].shape[-1]) > 1:
            half = length // 2
            if length % 2:
                left_over.append(tuple(array[..., length - 1 :] for array in state))
            lower = tuple(array[..., :half] for array in state)
            upper = tuple(array[..., half : 2 * half] for array in state)
            state = self.merge(xp, lower, upper)
        for other in left_over:
            state = self.merge(xp, state, other)
        return tuple(array[..., 0] for array in state)
