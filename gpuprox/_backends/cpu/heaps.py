"""The nearest neighbours so far, as a binary heap for each row whose top is its worst entry."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpuprox._backends.cpu import target, threads
from gpuprox._backends.cpu.arguments import address
from gpuprox._backends.cpu.ir import LLVM_TYPES, Code, Pointer, Value, Variable
from gpuprox._backends.cpu.schedule import split_list
from gpuprox._backends.cpu.target import Compiled, Target, compiled_once
from gpuprox._compiler.reductions import Pairs
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import blocks_of

_NO_INDEX = np.iinfo(np.int64).max  # with the distance inf, so that any neighbour comes before it
_PAIRS_PER_CALL = 2**20  # so that Ctrl-C is seen
_WORK_PER_COMPARISON = 60  # in vector instructions, since its branch is unpredictable

Entry = tuple[Value, Value]  # a distance and an index


def _is_before(a: Entry, b: Entry) -> Value:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


class Heap(NamedTuple):
    """One row's heap, in a kernel."""

    distances: Pointer
    indices: Pointer
    size: Value

    def get(self, place: Value | int) -> Entry:
        return self.distances[place], self.indices[place]

    def set(self, place: Value, entry: Entry) -> None:
        self.distances[place], self.indices[place] = entry

    def replace_top(self, entry: Entry) -> None:
        code, size = self.size.code, self.size
        place = Variable(size.like(0))
        is_sinking = Variable(size > 1)
        with code.repeat(is_sinking.get):
            left = 2 * place.get() + 1
            right = (left + 1).at_most(size - 1)
            worse_child = _is_before(self.get(left), self.get(right)).select(right, left)
            sinks = _is_before(entry, self.get(worse_child))
            is_sinking.set(sinks & (2 * worse_child + 1 < size))
            with code.when(sinks):
                self.set(place.get(), self.get(worse_child))
                place.set(worse_child)
        self.set(place.get(), entry)

    def offer(self, entry: Entry) -> None:
        with self.size.code.when(_is_before(entry, self.get(0))):
            self.replace_top(entry)


def _heap_of(code: Code, row: Value) -> Heap:
    distances, indices, starts = code.pointers[:3]
    return Heap(distances + starts[row], indices + starts[row], starts[row + 1] - starts[row])


@compiled_once
def _filler(float_type: str, target: Target) -> Compiled:
    """Offers a range of a list of pairs to their rows' heaps."""
    code = Code([float_type, "i64", "i64", "i64", "i64", float_type], 2)
    i, j, values = code.pointers[3:]
    for p in code.range(*code.integers):
        _heap_of(code, i[p]).offer((values[p], j[p]))
    return Compiled(code, target)


@compiled_once
def _sorter(float_type: str, target: Target) -> Compiled:
    """Heapsorts a range of rows."""
    code = Code([float_type, "i64", "i64"], 2)
    for row in code.range(*code.integers):
        heap = _heap_of(code, row)
        for done in code.range(1, heap.size):
            last = heap.size - done
            entry = heap.get(last)
            heap.set(last, heap.get(0))
            heap._replace(size=last).replace_top(entry)
    return Compiled(code, target)


class Heaps:
    """Owns a heap for each row, of any size: that of row r has the places from `starts[r]` to `starts[r + 1]`."""

    def __init__(self, starts: np.ndarray, dtype: str) -> None:
        self.starts = starts
        self.distances = np.full(starts[-1], np.inf, dtype)
        self.indices = np.full(starts[-1], _NO_INDEX)
        self._float_type = LLVM_TYPES[dtype]
        self._addresses = address(self.distances), address(self.indices), address(starts)

    def add(self, pairs: Pairs) -> None:
        fill = _filler(self._float_type, target.host()).run
        arrays = [np.ascontiguousarray(array) for array in pairs]
        for block in blocks_of(pairs.i.size, _PAIRS_PER_CALL):
            fill(*self._addresses, *map(address, arrays), *block)

    def sort(self, limits: Limits) -> None:
        """In place. An empty place gets the distance NaN."""
        sort = _sorter(self._float_type, target.host()).run
        rows = self.starts.size - 1
        size = 1 + self.indices.size / max(1, rows)
        steps = split_list(1, rows, _WORK_PER_COMPARISON * size * math.log2(1 + size), threads.thread_count(limits))
        threads.run(lambda _, block: sort(*self._addresses, *block), [[block] for _, block in steps], limits)
        self.distances[self.indices == _NO_INDEX] = np.nan


class HeapTopK(Heaps):
    """A `TopK` that kernels write to."""

    def __init__(self, rows_shape: tuple[int, ...], k: int, dtype: str) -> None:
        super().__init__(k * np.arange(math.prod(rows_shape) + 1), dtype)
        self.k = k
        self.rows_shape = rows_shape

    def add_lists(self, distances: np.ndarray, indices: np.ndarray) -> None:
        rows = np.arange(self.starts.size - 1).repeat(distances.shape[-1])
        self.add(Pairs(rows, indices.ravel(), distances.ravel()))

    def bounds(self) -> np.ndarray:
        return self.distances[:: self.k]

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        self.sort(Limits())
        shape = (*self.rows_shape, self.k)
        return self.distances.reshape(shape), self.indices.reshape(shape)
