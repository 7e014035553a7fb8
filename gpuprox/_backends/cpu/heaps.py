"""The nearest neighbours so far, as a binary heap for each row whose top is its worst entry."""

from __future__ import annotations

import math

import numpy as np

from gpuprox._backends.cpu import target
from gpuprox._backends.cpu.compiled import Compiled, compiled_once
from gpuprox._backends.cpu.ir import LLVM_TYPES, Code, Variable
from gpuprox._backends.cpu.sorting import NO_INDEX, Entries, Entry, for_each_pair, is_before, sort_rows
from gpuprox._backends.cpu.target import Target
from gpuprox._compiler.reductions import Pairs
from gpuprox._inputs.limits import Limits


class Heap(Entries):
    """One row's heap, in a kernel."""

    def replace_top(self, entry: Entry) -> None:
        code, size = self.size.code, self.size
        place = Variable(size.like(0))
        is_sinking = Variable(size > 1)
        with code.repeat(is_sinking.get):
            left = 2 * place.get() + 1
            right = (left + 1).at_most(size - 1)
            worse_child = is_before(self.get(left), self.get(right)).select(right, left)
            sinks = is_before(entry, self.get(worse_child))
            is_sinking.set(sinks & (2 * worse_child + 1 < size))
            with code.when(sinks):
                self.set(place.get(), self.get(worse_child))
                place.set(worse_child)
        self.set(place.get(), entry)

    def offer(self, entry: Entry) -> None:
        with self.size.code.when(is_before(entry, self.get(0))):
            self.replace_top(entry)


@compiled_once
def _filler(float_type: str, target: Target) -> Compiled:
    """Offers a range of a list of pairs to their rows' heaps."""
    code = Code(target, [float_type, "i64", "i64", "i64", "i64", float_type], 2)
    distances, indices, starts, i, j, values = code.pointers
    for p in code.range(*code.integers):
        start, stop = starts[i[p]], starts[i[p] + 1]
        Heap(distances + start, indices + start, stop - start).offer((values[p], j[p]))
    return Compiled(code)


class HeapTopK:
    """A `TopK` that kernels write to."""

    def __init__(self, rows_shape: tuple[int, ...], k: int, dtype: str) -> None:
        self.k = k
        self.rows_shape = rows_shape
        self.starts = k * np.arange(math.prod(rows_shape) + 1)
        self.distances = np.full(self.starts[-1], np.inf, dtype)
        self.indices = np.full(self.starts[-1], NO_INDEX)
        self._float_type = LLVM_TYPES[dtype]

    def add(self, pairs: Pairs) -> None:
        for_each_pair(_filler(self._float_type, target.host()), [self.distances, self.indices, self.starts], pairs)

    def add_lists(self, distances: np.ndarray, indices: np.ndarray) -> None:
        rows = np.arange(self.starts.size - 1).repeat(distances.shape[-1])
        self.add(Pairs(rows, indices.ravel(), distances.ravel()))

    def bounds(self) -> np.ndarray:
        return self.distances[:: self.k]

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        sort_rows(self.distances, self.indices, self.starts, Limits())
        shape = (*self.rows_shape, self.k)
        return self.distances.reshape(shape), self.indices.reshape(shape)
