"""Warnings about rows, gathered so that a call gives each of them once."""

from __future__ import annotations

from gpuprox._messages import MAX_LISTED, listed, warn
from gpuprox._types import Array, Namespace


class RowWarnings:
    """Owns, for each message, the first few rows of each argument that it is about."""

    def __init__(self) -> None:
        self.messages_given: list[str] = []
        self._rows: dict[tuple[str, type[Warning]], dict[str, set[int]]] = {}

    def add(
        self, message: str, category: type[Warning], argument: str, first_row: int, xp: Namespace, mask: Array
    ) -> None:
        """`mask` marks rows along its last axis, which starts at this row of the argument."""
        places = xp.nonzero(mask)[-1]
        if places.shape[0]:
            rows = self._rows.setdefault((message, category), {}).setdefault(argument, set())
            rows.update(first_row + int(places[k]) for k in range(min(MAX_LISTED + 1, places.shape[0])))

    def emit(self) -> None:
        for (message, category), arguments in self._rows.items():
            places = (f"{listed('row', sorted(rows))} of {argument}" for argument, rows in sorted(arguments.items()))
            warn(f"{message}: {'; '.join(places)}", category)
            self.messages_given.append(message)
        self._rows.clear()
