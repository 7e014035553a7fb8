"""Routines that no measure changes. Each is compiled once, and kernels call it by address."""

from __future__ import annotations

from gpuprox._backends.cpu.ir import Code, Pointer, Value, Variable
from gpuprox._backends.cpu.target import Compiled, Target, once


def _transposed(vectors: list[Value]) -> list[Value]:
    """Exchange ever larger blocks between pairs of vectors."""
    lanes, size = len(vectors), 1
    while size < lanes:
        low = [k if not k & size else lanes + k - size for k in range(lanes)]
        high = [k + size for k in low]
        for first in (k for k in range(lanes) if not k & size):
            a, b = vectors[first], vectors[first + size]
            vectors[first], vectors[first + size] = a.shuffle(b, low), a.shuffle(b, high)
        size *= 2
    return vectors


@once
def transposer(bits: int, target: Target) -> Compiled:
    """out[c, r] = source[index[r], c], for `filled` values of r. The last row stands in for those past `rows`."""
    kind, lanes = f"i{bits}", 8 * target.vector_bytes // bits
    code = Code([kind, "i64", kind], 5)
    (source, index, out), (rows, filled, columns, source_stride, out_stride) = code.pointers, code.integers
    starts = code.array("i64", lanes)
    for r in code.range(0, filled, lanes):
        for lane in code.range(0, lanes):
            row = Variable((r + lane).at_most(rows - 1))
            with code.when(index.given):
                row.set(index[row.get()])
            starts[lane] = row.get() * source_stride
        # Fetch the next rows early if they are evenly spaced, and in the order of memory if they are adjacent.
        step = starts[1] - starts[0]
        ahead = source + (starts[0] + (starts[lanes - 1] - starts[0] == (lanes - 1) * step).select(lanes * step, 0))
        per_column, per_lane = ((step == columns).select(lanes, other) for other in (step.like(1), step))
        for c in code.range(0, columns, lanes):
            whole = (c + lanes <= columns) & (r + lanes <= filled)
            with code.when(whole):
                block = [(source + (starts[k] + c)).load(lanes) for k in range(lanes)]
                for k in range(lanes):
                    (ahead + (c * per_column + k * per_lane)).prefetch()
                for k, vector in enumerate(_transposed(block)):
                    (out + ((c + k) * out_stride + r)).store(vector)
            with code.when(~whole):
                present, wanted = code.first(columns - c, lanes), code.first(filled - r, lanes)
                block = [(source + (starts[k] + c)).load(lanes, present) for k in range(lanes)]
                for k, vector in enumerate(_transposed(block)):
                    with code.when(c + k < columns):
                        (out + ((c + k) * out_stride + r)).store(vector, wanted)
    return Compiled(code, target)


def _before(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _replace_top(distances: Pointer, indices: Pointer, size: Value, entry: tuple[Value, Value]) -> None:
    code, place, sinking = size.code, Variable(size.like(0)), Variable(size > 1)
    with code.repeat(sinking.get):
        left = 2 * place.get() + 1
        right = (left + 1).at_most(size - 1)
        child = _before((distances[left], indices[left]), (distances[right], indices[right])).select(right, left)
        lower = _before(entry, (distances[child], indices[child]))
        sinking.set(lower & (2 * child + 1 < size))
        with code.when(lower):
            distances[place.get()], indices[place.get()] = distances[child], indices[child]
            place.set(child)
    distances[place.get()], indices[place.get()] = entry


def offer(distances: Pointer, indices: Pointer, k: Value, entry: tuple[Value, Value]) -> None:
    """Put a (distance, index) in a heap of the k best, whose top is the worst, if it belongs there."""
    with k.code.when(_before(entry, (distances[0], indices[0]))):
        _replace_top(distances, indices, k, entry)


def _heap(code: Code, row: Value) -> tuple[Pointer, Pointer, Value]:
    distances, indices, starts = code.pointers[:3]
    return distances + starts[row], indices + starts[row], starts[row + 1] - starts[row]


@once
def heap_filler(real: str, target: Target) -> Compiled:
    """Offer a range of a list of (row, index, distance) to the rows' heaps."""
    code = Code([real, "i64", "i64", "i64", "i64", real], 2)
    rows, columns, values = code.pointers[3:]
    for p in code.range(*code.integers):
        offer(*_heap(code, rows[p]), (values[p], columns[p]))
    return Compiled(code, target)


@once
def heap_sorter(real: str, target: Target) -> Compiled:
    code = Code([real, "i64", "i64"], 2)
    for row in code.range(*code.integers):
        distances, indices, size = _heap(code, row)
        for done in code.range(1, size):
            last = size - done
            entry = distances[last], indices[last]
            distances[last], indices[last] = distances[0], indices[0]
            _replace_top(distances, indices, last, entry)
    return Compiled(code, target)
