"""Warnings about rows, gathered so that a call gives each once."""

from __future__ import annotations

from gpuprox._messages import NAMED, listed, warn
from gpuprox._types import Array, Namespace


class Notices:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, type[Warning]], dict[str, set[int]]] = {}

    def add(
        self,
        message: str,
        argument: str,
        first: int,
        xp: Namespace,
        flags: Array,
        category: type[Warning] = RuntimeWarning,
    ) -> None:
        """`flags` marks rows along its last axis, which starts at row `first` of the argument."""
        places = xp.nonzero(flags)[-1]
        if places.shape[0]:
            named = self._rows.setdefault((message, category), {}).setdefault(argument, set())
            named.update(first + int(places[k]) for k in range(min(NAMED + 1, places.shape[0])))

    def give(self) -> None:
        for (message, category), arguments in self._rows.items():
            places = (f"{listed('row', sorted(rows))} of {argument}" for argument, rows in sorted(arguments.items()))
            warn(f"{message}: {'; '.join(places)}", category)
        self._rows.clear()
