"""The best neighbours found so far, as a heap for each row."""

from __future__ import annotations

import math

import numpy as np

from gpuprox._backends.base import Found, Limits, spans
from gpuprox._backends.cpu import helpers, target, threads
from gpuprox._backends.cpu.ir import KINDS
from gpuprox._backends.cpu.launch import address
from gpuprox._backends.cpu.schedule import split_list

_EMPTY = np.iinfo(np.int64).max


class Heaps:
    """Row r has the places from `starts[r]` to `starts[r + 1]`, with its worst entry first."""

    def __init__(self, starts: np.ndarray, real: str) -> None:
        self.starts, self._kind = starts, KINDS[real]
        self.distances = np.full(starts[-1], np.inf, real)
        self.indices = np.full(starts[-1], _EMPTY)
        self._addresses = address(self.distances), address(self.indices), address(starts)

    def add(self, found: Found) -> None:
        for span in spans(found.rows.size, 2**20):
            helpers.heap_filler(self._kind, target.host()).run(*self._addresses, *map(address, found), *span)

    def in_order(self, limits: Limits) -> tuple[np.ndarray, np.ndarray]:
        """Sort in place. An empty place gets the distance NaN."""
        rows, sort = self.starts.size - 1, helpers.heap_sorter(self._kind, target.host()).run
        size = 1 + self.indices.size / max(1, rows)
        steps = split_list(1, rows, 60 * size * math.log2(1 + size), threads.thread_count(limits))
        threads.run(lambda _, step: sort(*self._addresses, *step[2:]), [[step] for step in steps], limits)
        self.distances[self.indices == _EMPTY] = np.nan
        return self.distances, self.indices
