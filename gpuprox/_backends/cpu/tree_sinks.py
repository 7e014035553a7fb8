"""What the kernel of a tree search keeps of the leaves that one query visits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Protocol

from gpuprox._backends.cpu.builder import KernelBuilder
from gpuprox._backends.cpu.heaps import Heap
from gpuprox._backends.cpu.ir import BITS, Value, Variable
from gpuprox._backends.cpu.sorting import NO_INDEX, Entries, Entry, is_before
from gpuprox._backends.tree import FAN_OUT

LAST_INDEX = 2**31 - 1  # a tree holds 32-bit indices, and any of them comes before this


class QuerySink(Protocol):
    """Made in the kernel for each query. Entries have 32-bit indices."""

    wants_nearest_first: bool = True

    def worst(self) -> Entry:
        """Only what is before this is wanted."""

    def add(self, entries: Entry, is_wanted: Value) -> None:
        """Take some lanes of a leaf."""

    def finish(self) -> None: ...


def _max_value(kernel: KernelBuilder, i: Value) -> Value:
    return kernel.results(kernel.step.bounds)[i]


def _list_of(kernel: KernelBuilder, start: Value, size: Value) -> Entries:
    return Entries(kernel.results(kernel.step.out) + start, kernel.integers(kernel.step.out_j) + start, size)


def _each(entries: Entry, mask: Value) -> Iterator[Entry]:
    """A loop over some lanes."""
    distances, indices = (Variable(vector).place for vector in entries)
    for lane in mask.code.true_lanes(mask):
        yield distances[lane], indices[lane]


def _compressed(vector: Value, mask: Value) -> Value:
    """The lanes that are true, moved to the front by AVX-512. The others hold anything."""
    code = vector.code
    if BITS[vector.kind] == 64:  # as two halves, which each fit in one register
        bits = vector.view()
        low, high = (_compressed(half.to("i32"), mask).to("i64") for half in (bits, bits >> 32))
        return ((high << 32) | (low & (2**32 - 1))).view(vector.kind)
    return code.call(f"llvm.x86.avx512.mask.compress.{vector.suffix}", vector.kind, FAN_OUT, vector, vector, mask)


class InRegisters(QuerySink):
    """The k nearest as a sorted list, which ends at the last lane of some vectors. Lanes before its start hold −inf."""

    def __init__(self, kernel: KernelBuilder, i: Value, vectors: int, lanes: int) -> None:
        self.code = code = kernel.code
        self.out = _list_of(kernel, i * kernel.step.k, kernel.step.k)
        self.lanes = lanes
        self.unused_lanes = vectors * lanes - kernel.step.k
        max_value = _max_value(kernel, i)
        self.index_kind = f"i{BITS[max_value.kind]}"  # as wide as a distance, so that one mask serves both
        self.distances, self.indices = [], []
        for vector in range(vectors):
            is_unused = self._is_unused(vector)
            self.distances.append(Variable(is_unused.select(-math.inf, max_value)))
            self.indices.append(Variable(is_unused.select(-1, code.constant(self.index_kind, LAST_INDEX))))

    def _is_unused(self, vector: int) -> Value:
        return self.code.first_lanes(self.unused_lanes - vector * self.lanes, self.lanes)

    def _vectors(self) -> list[Entry]:
        return [(distances.get(), indices.get()) for distances, indices in zip(self.distances, self.indices)]

    def worst(self) -> Entry:
        distances, indices = self._vectors()[-1]
        return distances[self.lanes - 1], indices[self.lanes - 1].to("i32")

    def add(self, entries: Entry, is_wanted: Value) -> None:
        for distance, index in _each(entries, is_wanted):
            self._insert(distance.broadcast(self.lanes), index.to(self.index_kind).broadcast(self.lanes))

    def _insert(self, distance: Value, index: Value) -> None:
        """A lane whose entry moves up takes the later of the new entry and that of the lane below."""
        one_lane_up = range(self.lanes - 1, 2 * self.lanes - 1)
        passed = distance, index
        for own, distances, indices in zip(self._vectors(), self.distances, self.indices):
            moves = is_before((distance, index), own)
            earlier, passed = passed, (own[0].at_least(distance), moves.select(own[1], index))
            distances.set(own[0].at_most(earlier[0].shuffle(passed[0], one_lane_up)))
            indices.set(moves.select(earlier[1].shuffle(passed[1], one_lane_up), own[1]))

    def finish(self) -> None:
        for vector, (distances, indices) in enumerate(self._vectors()):
            start = vector * self.lanes - self.unused_lanes
            distances, indices = (indices == LAST_INDEX).select(math.nan, distances), indices.to("i64")
            for condition, mask in (start >= 0, None), (start < 0, ~self._is_unused(vector)):  # masks are slow
                with self.code.when(condition):
                    (self.out.distances + start).store(distances, mask)
                    (self.out.indices + start).store(indices, mask)


class InHeap(QuerySink):
    """The k nearest, for any k."""

    def __init__(self, kernel: KernelBuilder, i: Value) -> None:
        self.kernel = kernel
        self.heap = Heap(*_list_of(kernel, i * kernel.step.k, kernel.step.k))
        empty = _max_value(kernel, i), kernel.code.index(NO_INDEX)
        for place in kernel.code.range(0, self.heap.size):
            self.heap.set(place, empty)

    def worst(self) -> Entry:
        distance, index = self.heap.get(0)
        return distance, index.at_most(LAST_INDEX).to("i32")

    def add(self, entries: Entry, is_wanted: Value) -> None:
        for distance, index in _each(entries, is_wanted):
            self.heap.offer((distance, index.to("i64")))

    def finish(self) -> None:
        self.heap.sort_with_empty_last(self.kernel.target)


class AllWithin(QuerySink):
    """With no `out`, it counts the pairs of row i in `out_i[i]`. With one, it lists them in order from that place."""

    wants_nearest_first = False

    def __init__(self, kernel: KernelBuilder, i: Value) -> None:
        self.kernel = kernel
        self.max_value = _max_value(kernel, i)
        self.only_counts = kernel.step.out == 0
        self.count_or_start = kernel.integers(kernel.step.out_i) + i
        self.count = Variable(kernel.code.index(0))

    def worst(self) -> Entry:
        return self.max_value, self.kernel.code.constant("i32", LAST_INDEX)

    def _listed(self) -> Entries:
        return _list_of(self.kernel, self.count_or_start[0], self.count.get())

    def _append_at_once(self, entries: Entry, is_wanted: Value, added: Value) -> None:
        listed, mask = self._listed(), self.kernel.code.first_lanes(added, FAN_OUT)
        distances, indices = (_compressed(vector, is_wanted) for vector in entries)
        (listed.distances + listed.size).store(distances, mask)
        (listed.indices + listed.size).store(indices.to("i64"), mask)

    def _append_each(self, entries: Entry, is_wanted: Value) -> None:
        listed = self._listed()
        place = Variable(listed.size)
        for distance, index in _each(entries, is_wanted):
            listed.set(place.get(), (distance, index.to("i64")))
            place.set(place.get() + 1)

    def add(self, entries: Entry, is_wanted: Value) -> None:
        added = is_wanted.bitmask().call("ctpop")
        with self.kernel.code.when(~self.only_counts):
            if self.kernel.target.has("avx512f"):
                self._append_at_once(entries, is_wanted, added)
            else:
                self._append_each(entries, is_wanted)
        self.count.set(self.count.get() + added)

    def finish(self) -> None:
        with self.kernel.code.when(self.only_counts):
            self.count_or_start[0] = self.count.get()
        with self.kernel.code.when(~self.only_counts):
            self._listed().sort(self.kernel.target)


SinkMaker = Callable[[KernelBuilder, Value], QuerySink]
_MAX_IN_REGISTERS = 128  # a longer list is quicker as a heap
_VECTOR_COUNTS = (1, 2, 3, 4, 6, 8)  # that kernels are compiled for


@cache  # so that equal lists share a kernel
def _in_registers(vectors: int, lanes: int) -> SinkMaker:
    return partial(InRegisters, vectors=vectors, lanes=lanes)


def sink_maker(k: int | None, register_lanes: int) -> SinkMaker:
    """For the k nearest or, with no k, for all the pairs that are wanted."""
    if k is None:
        return AllWithin
    if k > _MAX_IN_REGISTERS:
        return InHeap
    lanes = register_lanes
    while lanes * max(_VECTOR_COUNTS) < k:
        lanes *= 2
    return _in_registers(next(vectors for vectors in _VECTOR_COUNTS if vectors * lanes >= k), lanes)
