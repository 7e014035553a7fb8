"""Each query's nearest so far, kept on the card, and the kernel that selects them from new pairs."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, Protocol

import cupy
import numpy as np
from cupyx import jit

from gpuprox._backends.cuda import intrinsics
from gpuprox._backends.cuda.device import Device
from gpuprox._backends.cuda.intrinsics import exchange
from gpuprox._backends.cuda.tile_steps import thread
from gpuprox._backends.cuda.transpile import Call, device_rawkernel, jit_type, source_of
from gpuprox._backends.from_matrix import SortedTopK
from gpuprox._backends.job import NO_DIAGONAL
from gpuprox._compiler.reductions import Pairs, TopK
from gpuprox._types import Array

_THREADS = 128
_MIN_BUFFER = 2 * _THREADS  # pairs: as many as the block compares in one step of a sort
_MIN_SEGMENT = 2048  # of a row of a matrix, for which a block's sorts cost no more than its reading
_BLOCKS_PER_MULTIPROCESSOR = 16
_PAIRS_PER_CHAIN = 2  # on average. A thread follows a chain one read after another
_NO_LABEL = np.int64(2**62)  # of an empty place, which then sorts after a neighbour at infinity


class GpuTopK(TopK, Protocol):
    """What a search on the card needs of the lists."""

    row_count: int
    bytes_per_pair: int
    """That a pair of a matrix takes while it is added."""

    def add_matrix(self, matrix: Array, labels: Array | None, diagonal: int | None) -> None:
        """Add a value for each row and label, but none for row i and the label i + diagonal."""

    def bound_labels(self) -> Array:
        """For each row, the label after which a pair at its bound could no longer enter."""


@device_rawkernel
def _precedes(value: Any, label: Any, other_value: Any, other_label: Any) -> Any:
    return value < other_value or (value == other_value and label < other_label)


@device_rawkernel
def _sort(values: Any, labels: Any, count: Any) -> None:
    """A bitonic sort by the whole block. The buffer must have room up to the next power of two."""
    size = np.int32(2)
    while size < count:
        size *= 2
    for place in range(count + thread(), size, _THREADS):
        values[place] = math.inf
        labels[place] = _NO_LABEL
    run = np.int32(2)
    while run <= size:
        gap = run >> 1
        while gap != 0:
            jit.syncthreads()
            for pair in range(thread(), size >> 1, _THREADS):
                low = 2 * pair - (pair & (gap - 1))
                high = low + gap
                low_value = values[low]
                low_label = labels[low]
                is_ascending = (low & run) == 0
                if _precedes(values[high], labels[high], low_value, low_label) == is_ascending:
                    values[low] = values[high]
                    labels[low] = labels[high]
                    values[high] = low_value
                    labels[high] = low_label
            gap >>= 1
        run *= 2
    jit.syncthreads()


_SELECT_PARAMETERS = {
    # The new pairs: a matrix, which blocks share out by segments of its rows, or a list with chains for each row.
    "values": "distance*",
    "labels": "int64*",
    "label_pitch": "int64",  # 0 if all rows of the matrix have the same labels
    "length": "int64",  # of a row of the matrix, or the number of chains for each row
    "segment": "int64",
    "heads": "int64*",
    "links": "int64*",
    "diagonal": "int64",
    "rows_per_batch": "int64",
    # The lists.
    "k": "int64",
    "has_earlier": "int64",
    "distances": "distance*",
    "indices": "int64*",
    "bounds": "distance*",
    "bound_labels": "int64*",
}


@cache
def _select_source(dtype: str, buffer_size: int, is_chained: bool) -> str:
    """A block gathers the pairs that beat its row's k-th best in a buffer, and sorts that whenever it is full."""
    value_type = np.dtype(dtype).type
    take_place = Call("next_place", "int32")

    def kernel(
        values: Any,
        labels: Any,
        label_pitch: Any,
        length: Any,
        segment: Any,
        heads: Any,
        links: Any,
        diagonal: Any,
        rows_per_batch: Any,
        k: Any,
        has_earlier: Any,
        distances: Any,
        indices: Any,
        bounds: Any,
        bound_labels: Any,
    ) -> None:
        row = np.int64(jit.blockIdx.x)
        list_number = row * np.int64(jit.gridDim.y) + np.int64(jit.blockIdx.y)
        best = jit.shared_memory(value_type, buffer_size)
        best_labels = jit.shared_memory(np.int64, buffer_size)
        filled = jit.shared_memory(np.int32, 1)
        for place in range(thread(), np.int32(k), _THREADS):
            at = list_number * k + place
            best[place] = math.inf
            best_labels[place] = _NO_LABEL
            if has_earlier != 0 and distances[at] == distances[at]:
                best[place] = distances[at]
                best_labels[place] = indices[at]

        # Each thread has its own way through the pairs, and can stop on it when the buffer is full.
        skipped = row % rows_per_batch + diagonal
        if is_chained:
            p = heads[row * length + thread()] - 1 if thread() < length else np.int64(-1)
            stop = _NO_LABEL
        else:
            values = values + row * length
            p = np.int64(jit.blockIdx.y) * segment + thread()
            stop = min(length, (np.int64(jit.blockIdx.y) + 1) * segment)
        count = np.int32(buffer_size + 1)
        while count > buffer_size:
            if thread() == 0:
                filled[0] = np.int32(k)
            jit.syncthreads()
            worst = best[k - 1]
            worst_label = best_labels[k - 1]
            while p >= 0 and p < stop:
                if values[p] <= worst:
                    label = intrinsics.row_at(labels, row * label_pitch + p)
                    if label != skipped and _precedes(values[p], label, worst, worst_label):
                        place = take_place(filled)
                        if place >= buffer_size:
                            break
                        best[place] = values[p]
                        best_labels[place] = label
                if is_chained:
                    p = links[p] - 1
                else:
                    p += _THREADS
            jit.syncthreads()
            count = filled[0]
            if count > k:
                _sort(best, best_labels, min(count, buffer_size))

        for place in range(thread(), np.int32(k), _THREADS):
            is_empty = best_labels[place] == _NO_LABEL
            distances[list_number * k + place] = value_type(math.nan) if is_empty else best[place]
            indices[list_number * k + place] = np.int64(0) if is_empty else best_labels[place]
        if thread() == 0:
            bounds[list_number] = best[k - 1]
            bound_labels[list_number] = best_labels[k - 1]

    types = [jit_type(name.replace("distance", dtype)) for name in _SELECT_PARAMETERS.values()]
    return source_of(kernel, types, intrinsics.SOURCE)


@cache
def _chain_source() -> str:
    """Links each pair of a list into one of its row's chains. A link is the place of the next pair plus 1, or 0."""

    def kernel(rows: Any, count: Any, chains: Any, heads: Any, links: Any) -> None:
        p = np.int64(jit.blockIdx.x) * _THREADS + thread()
        if p < count:
            links[p] = exchange(heads + (rows[p] * chains + p % chains), p + 1)

    return source_of(kernel, list(map(jit_type, ["int64*", "int64", "int64", "int64*", "int64*"])), intrinsics.SOURCE)


class SelectedTopK:
    """A `GpuTopK` for lists that fit in shared memory."""

    def __init__(self, gpu: Device, rows_shape: tuple[int, ...], k: int, dtype: str) -> None:
        self.gpu = gpu
        self.k = k
        self.dtype = dtype
        self.rows_shape = rows_shape
        self.row_count = math.prod(rows_shape)
        self.bytes_per_pair = np.dtype(dtype).itemsize
        self._distances = cupy.empty((*rows_shape, k), dtype)
        self._indices = cupy.empty((*rows_shape, k), "int64")
        self._bounds = cupy.empty(self.row_count, dtype)
        self._bound_labels = cupy.empty(self.row_count, "int64")
        self._is_filled = False

    def _select(self, grid: tuple[int, int], **pairs: Any) -> None:
        arguments = {
            "diagonal": NO_DIAGONAL,
            "rows_per_batch": 1,
            **pairs,
            "k": self.k,
            "has_earlier": int(self._is_filled),
            "distances": self._distances,
            "indices": self._indices,
            "bounds": self._bounds,
            "bound_labels": self._bound_labels,
        }
        buffer_size = max(_MIN_BUFFER, 2 ** (2 * self.k - 1).bit_length())
        source = _select_source(self.dtype, buffer_size, "heads" in pairs)
        if self.row_count:
            self.gpu.launch(source, grid, _THREADS, [arguments.get(name, 0) for name in _SELECT_PARAMETERS])
        self._is_filled = True

    def _add_rows(self, values: Array, **labelling: Any) -> None:
        """Few long rows are selected from by segments first, so that many blocks share the work."""
        length = values.shape[-1]
        blocks = _BLOCKS_PER_MULTIPROCESSOR * self.gpu.multiprocessors
        segment = max(_MIN_SEGMENT, math.isqrt(length * self.k), length * self.row_count // blocks)
        segments = -(-length // segment)
        if segments <= 2:
            self._select((self.row_count, 1), values=values, length=length, segment=length, **labelling)
            return
        parts = SelectedTopK(self.gpu, (self.row_count, segments), self.k, self.dtype)
        parts._select((self.row_count, segments), values=values, length=length, segment=segment, **labelling)
        length = segments * self.k
        lists = {"values": parts._distances, "labels": parts._indices, "label_pitch": length}
        self._select((self.row_count, 1), length=length, segment=length, **lists)

    def add_matrix(self, matrix: Array, labels: Array | None, diagonal: int | None) -> None:
        diagonal = NO_DIAGONAL if diagonal is None else diagonal
        self._add_rows(matrix, labels=labels, diagonal=diagonal, rows_per_batch=matrix.shape[-2])

    def add_lists(self, distances: Array, indices: Array) -> None:
        labels = cupy.ascontiguousarray(indices, "int64")
        self._add_rows(cupy.ascontiguousarray(distances, self.dtype), labels=labels, label_pitch=labels.shape[-1])

    def add(self, pairs: Pairs) -> None:
        count = len(pairs.i)
        if not count:
            return
        rows, labels, values = map(cupy.ascontiguousarray, pairs)
        chains = min(_THREADS, 1 + count // (_PAIRS_PER_CHAIN * self.row_count))
        heads = cupy.zeros(self.row_count * chains, "int64")
        links = cupy.empty(count, "int64")
        self.gpu.launch(_chain_source(), (-(-count // _THREADS),), _THREADS, [rows, count, chains, heads, links])
        self._select((self.row_count, 1), values=values, labels=labels, length=chains, heads=heads, links=links)

    def _fill(self) -> None:
        if not self._is_filled:
            self._select((self.row_count, 1))

    def bounds(self) -> Array:
        self._fill()
        return self._bounds

    def bound_labels(self) -> Array:
        self._fill()
        return self._bound_labels

    def result(self) -> tuple[Array, Array]:
        self._fill()
        return self._distances, self._indices


class LongTopK(SortedTopK):
    """A `GpuTopK` for longer lists, which CuPy sorts."""

    bytes_per_pair = 96

    def add_matrix(self, matrix: Array, labels: Array | None, diagonal: int | None) -> None:
        n, m = matrix.shape[-2:]
        labels = cupy.arange(m) if labels is None else labels
        if diagonal is not None:
            matrix = cupy.where(labels == cupy.arange(diagonal, n + diagonal)[:, None], math.nan, matrix)
        self.add(self._as_pairs(matrix, cupy.broadcast_to(labels, matrix.shape)))

    def bound_labels(self) -> Array:
        distances, indices = self.result()
        return cupy.where(cupy.isnan(distances[..., -1]), _NO_LABEL, indices[..., -1]).ravel()
