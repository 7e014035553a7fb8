"""The numbers and arrays that a traced function reads besides its rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpuprox._compiler.graph import Node, X, Y, constant, node, walk, within_column_loop
from gpuprox._compiler.simplify import substitute
from gpuprox._compiler.trace import refuse
from gpuprox._inputs.arrays import may_have_derivatives, snapshot
from gpuprox._types import Array

_MAX_PICKED_COLUMNS = 64  # a Python loop puts a copy of its body into the kernel for each column


class Captured:
    """Owns their `values`, by leaf. These stay out of the graph, so that new values can share its kernel."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.values: dict[Node, Any] = {}
        self._leaves: dict[Any, Node] = {}  # equal values share one, so that a symmetric function is seen to be so
        self._originals: list[Any] = []  # kept, so that no id is used twice
        self._picked: set[int] = set()

    def scalar(self, value: Any) -> Node:
        """The leaf of a number, or of an array that holds one."""
        if may_have_derivatives(value):
            return self._leaf("scalar", value)
        number = float(value)
        return self._leaf("scalar", number) if math.isfinite(number) else constant(number)

    def column(self, values: Array) -> Node:
        """The leaf of an array with a number for each column."""
        return self._leaf("column", values)

    def _leaf(self, op: str, value: Any) -> Node:
        is_on_host = isinstance(value, float | np.ndarray)
        key = op, np.asarray(value, float).tobytes() if is_on_host else id(value)
        if key not in self._leaves:
            self._leaves[key] = node(op, value=f"_captured_{len(self.values)}")
            self.values[self._leaves[key]] = snapshot(value)
            self._originals.append(value)
        return self._leaves[key]

    def at_column(self, value: Node, position: int) -> Node:
        """One column of a value that has many."""
        self._picked.add(position)
        if len(self._picked) > _MAX_PICKED_COLUMNS:
            refuse(
                f"a loop, or Python's own `sum`, over more than {_MAX_PICKED_COLUMNS} columns",
                "compute with whole rows, and add with np.sum",
            )
        picked = {row: node(f"{row.op}_at", value=position) for row in (X, Y)}
        for current in walk([value], within_column_loop):
            if current.op == "column":
                picked[current] = self.scalar(self.values[current][position])
        return substitute(value, picked)
