"""Sort lists of neighbours by distance and then index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuprox._backends.cpu import target, threads
from gpuprox._backends.cpu.arguments import address
from gpuprox._backends.cpu.compiled import Compiled, compiled_once
from gpuprox._backends.cpu.ir import LLVM_TYPES, Code, Pointer, Value, Variable
from gpuprox._backends.cpu.schedule import split_list
from gpuprox._backends.cpu.target import Target
from gpuprox._compiler.reductions import Pairs
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import blocks_of

NO_INDEX = np.iinfo(np.int64).max  # of an empty place. With the distance inf, any neighbour comes before it

_LANES = 16
_MAX_RANKED = 128  # the longest list that is sorted by comparing all its pairs
_RANKED_AT_ONCE = 2 * _LANES
_MAX_WAITING = 64  # parts of a list. The shorter is sorted first, so they are at most the bits of its length
_PAIRS_PER_CALL = 2**20  # so that Ctrl-C is seen
_WORK_PER_COMPARISON = 15  # in vector instructions

Entry = tuple[Value, Value]  # a distance and an index


def is_before(a: Entry, b: Entry) -> Value:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


class Entries(NamedTuple):
    """A list, in a kernel."""

    distances: Pointer
    indices: Pointer
    size: Value

    def get(self, place: Value | int) -> Entry:
        return self.distances[place], self.indices[place]

    def set(self, place: Value | int, entry: Entry) -> None:
        self.distances[place], self.indices[place] = entry

    def part(self, start: Value, stop: Value) -> Entries:
        return Entries(self.distances + start, self.indices + start, stop - start)

    def sort(self, target: Target) -> None:
        """No place may be empty."""
        kind = self.distances.kind
        self.size.code.call_compiled(f"sort_{kind}", _list_sorter(kind, target).address, *self)

    def sort_with_empty_last(self, target: Target) -> None:
        """An empty place gets the distance NaN."""
        code = self.size.code
        filled = Variable(code.index(0))
        for place in code.range(0, self.size):
            entry = self.get(place)
            self.set(filled.get(), entry)
            filled.set(filled.get() + (entry[1] != NO_INDEX).to("i64"))
        for place in code.range(filled.get(), self.size):
            self.set(place, (code.constant(self.distances.kind, math.nan), code.index(NO_INDEX)))
        self._replace(size=filled.get()).sort(target)


def _partition(entries: Entries, pivot: Entry) -> Value:
    """Move the entries that are before the pivot to the front, with no branch. Gives their count."""
    count = Variable(entries.size.like(0))
    for place in entries.size.code.range(0, entries.size):
        entry = entries.get(place)
        entries.set(place, entries.get(count.get()))
        entries.set(count.get(), entry)
        count.set(count.get() + is_before(entry, pivot).to("i64"))
    return count.get()


def _rough_keys(distances: Value, places: Value) -> Value:
    """Distinct integers in about the order of the distances: their leading bits, and then their places."""
    bits = distances.to("float").view()
    return ((bits ^ ((bits >> 31) & (2**31 - 1))) & -_MAX_RANKED) | places


def _sort_roughly(entries: Entries) -> None:
    """An entry's place is the number of keys below its own, which takes no branch."""
    code, size = entries.size.code, entries.size
    copy = Entries(code.array(entries.distances.kind, _MAX_RANKED), code.array("i64", _MAX_RANKED), size)
    keys = code.array("i32", _MAX_RANKED)
    for start in code.range(0, size, _LANES):
        mask = code.first_lanes(size - start, _LANES)
        some = (entries.distances + start).load(_LANES, mask), (entries.indices + start).load(_LANES, mask)
        copy.set(start, some)
        keys[start] = _rough_keys(some[0], code.vector("i32", range(_LANES)) + start.to("i32"))
    for start in code.range(0, size, _RANKED_AT_ONCE):
        some_keys = (keys + start).load(_RANKED_AT_ONCE)
        ranks = Variable(some_keys.like(0))
        for other in code.range(0, size):
            ranks.set((keys[other] < some_keys).select(ranks.get() + 1, ranks.get()))
        stored_ranks = Variable(ranks.get()).place
        for lane in code.range(0, (size - start).at_most(_RANKED_AT_ONCE)):
            entries.set(stored_ranks[lane].to("i64"), copy.get(start + lane))


def _move_down(entries: Entries, start: Value) -> None:
    """Insert an entry among the sorted ones before it."""
    entry, place = entries.get(start), Variable(start)
    with start.code.repeat(lambda: (place.get() > 0) & is_before(entry, entries.get((place.get() - 1).at_least(0)))):
        entries.set(place.get(), entries.get(place.get() - 1))
        place.set(place.get() - 1)
    entries.set(place.get(), entry)


def _sort_short(entries: Entries) -> None:
    _sort_roughly(entries)
    code = entries.size.code
    for place in code.range(1, entries.size):
        with code.when(entries.distances[place] <= entries.distances[place - 1], rare=True):
            _move_down(entries, place)


def _quicksort(entries: Entries) -> None:
    """No two entries may be equal."""
    code = entries.size.code
    starts, stops = code.array("i64", _MAX_WAITING), code.array("i64", _MAX_WAITING)
    starts[0], stops[0] = code.index(0), entries.size
    waiting = Variable(code.index(1))
    random = Variable(entries.size)
    with code.repeat(lambda: waiting.get() > 0):
        top = waiting.get() - 1
        start, stop = starts[top], stops[top]
        part = entries.part(start, stop)
        with code.when(part.size <= _MAX_RANKED):
            _sort_short(part)
            waiting.set(top)
        with code.when(part.size > _MAX_RANKED):
            random.set((random.get() * 48271 + 1) & (2**31 - 1))
            cut = start + _partition(part, part.get(((random.get() >> 15) * part.size) >> 16))
            is_lower_longer = cut - start > stop - cut
            starts[top], stops[top] = is_lower_longer.select(start, cut), is_lower_longer.select(cut, stop)
            starts[top + 1], stops[top + 1] = is_lower_longer.select(cut, start), is_lower_longer.select(stop, cut)
            waiting.set(top + 2)


@compiled_once
def _list_sorter(float_type: str, target: Target) -> Compiled:
    code = Code(target, [float_type, "i64"], 1)
    distances, indices = code.pointers
    _quicksort(Entries(distances, indices, code.integers[0]))
    return Compiled(code)


@compiled_once
def _row_sorter(float_type: str, target: Target) -> Compiled:
    code = Code(target, [float_type, "i64", "i64"], 2)
    distances, indices, starts = code.pointers
    for row in code.range(*code.integers):
        Entries(distances, indices, row).part(starts[row], starts[row + 1]).sort_with_empty_last(target)
    return Compiled(code)


def sort_rows(distances: np.ndarray, indices: np.ndarray, starts: np.ndarray, limits: Limits) -> None:
    """In place. The list of row r has the places from `starts[r]` to `starts[r + 1]`."""
    sort = _row_sorter(LLVM_TYPES[distances.dtype.name], target.host()).run
    addresses = address(distances), address(indices), address(starts)
    rows = starts.size - 1
    size = 1 + indices.size / max(1, rows)
    steps = split_list(1, rows, _WORK_PER_COMPARISON * size * math.log2(1 + size), threads.thread_count(limits))
    threads.run(lambda _, block: sort(*addresses, *block), [[block] for _, block in steps], limits)


@compiled_once
def _grouper(float_type: str, target: Target) -> Compiled:
    """Moves a range of a list of pairs to the next free places of their rows."""
    code = Code(target, [float_type, "i64", "i64", "i64", "i64", float_type], 2)
    distances, indices, next_places, i, j, values = code.pointers
    for p in code.range(*code.integers):
        place = next_places[i[p]]
        distances[place], indices[place] = values[p], j[p]
        next_places[i[p]] = place + 1
    return Compiled(code)


def sort_pairs(pairs: Pairs, row_count: int, limits: Limits) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """See `Backend.sort_pairs`."""
    starts = np.cumulative_sum(np.bincount(pairs.i, minlength=row_count), include_initial=True)
    distances, indices = np.empty_like(pairs.values), np.empty(len(pairs.j), np.int64)
    group = _grouper(LLVM_TYPES[distances.dtype.name], target.host())
    for_each_pair(group, [distances, indices, starts.copy()], pairs)
    sort_rows(distances, indices, starts, limits)
    return distances, indices, starts


def for_each_pair(kernel: Compiled, lists: Sequence[np.ndarray], pairs: Pairs) -> None:
    """Run a kernel of (*lists, i, j, values, start, stop) over the pairs."""
    arrays = [*lists, *map(np.ascontiguousarray, pairs)]
    for block in blocks_of(len(pairs.i), _PAIRS_PER_CALL):
        kernel.run(*map(address, arrays), *block)
