"""The kernel's side of each reduction: what it does with a vector of finished values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gpuprox._backends.cpu.builder import Batch, KernelBuilder
from gpuprox._backends.cpu.heaps import Heap
from gpuprox._backends.cpu.ir import Value


@dataclass(frozen=True)
class Sink:
    """Equal sinks share their kernels."""

    def bound(self, kernel: KernelBuilder, batch: Batch, i: Value) -> Value | None:
        """In a search, the largest value that row i can still take."""
        return None

    def store(self, kernel: KernelBuilder, batch: Batch, i: Value, j: Value, j_stop: Value, values: Value) -> None:
        """Take the values of row i of x against the rows of y from j. Lanes from `j_stop` on hold nothing."""
        raise NotImplementedError


def _flat_row(kernel: KernelBuilder, batch: Batch, i: Value) -> Value:
    return batch.number * kernel.job.x_count + i


def _hits(kernel: KernelBuilder, i: Value, j: Value, j_stop: Value, mask: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the lanes of a mask that hold a pair which is not skipped: each lane, and its row of y."""
    for lane in kernel.code.true_lanes(mask):
        with kernel.code.when(j + lane < j_stop):
            y_row = kernel.listed_row(kernel.job.y_index, j + lane)
            with kernel.code.when(y_row != i + kernel.job.diagonal):
                yield lane, y_row


class MatrixSink(Sink):
    def store(self, kernel: KernelBuilder, batch: Batch, i: Value, j: Value, j_stop: Value, values: Value) -> None:
        step = kernel.step
        row = kernel.results(step.out) + (batch.number * step.out_batch_stride + i * step.out_row_stride)
        for mask in kernel.code.whole_or_masked(j_stop - j, values.lanes):
            (row + j).store(values, mask)


class CondensedSink(Sink):
    def store(self, kernel: KernelBuilder, batch: Batch, i: Value, j: Value, j_stop: Value, values: Value) -> None:
        code, lanes = kernel.code, values.lanes
        pairs_above = (i * (2 * kernel.job.y_count - i - 1)) >> 1
        row = kernel.results(kernel.step.out) + (batch.number * kernel.step.out_batch_stride + pairs_above - i - 1)
        is_whole = (j > i) & (j + lanes <= j_stop)
        with code.when(is_whole):
            (row + j).store(values)
        with code.when(~is_whole, rare=True):
            (row + j).store(values, code.first_lanes(j_stop - j, lanes) & ~code.first_lanes(i + 1 - j, lanes))


class NearestSink(Sink):
    """`out` and `out_j` hold a heap of k entries for each row."""

    def _heap(self, kernel: KernelBuilder, batch: Batch, i: Value) -> Heap:
        step = kernel.step
        start = _flat_row(kernel, batch, i) * step.k
        return Heap(kernel.results(step.out) + start, kernel.integers(step.out_j) + start, step.k)

    def bound(self, kernel: KernelBuilder, batch: Batch, i: Value) -> Value:
        return self._heap(kernel, batch, i).distances[0]

    def store(self, kernel: KernelBuilder, batch: Batch, i: Value, j: Value, j_stop: Value, values: Value) -> None:
        heap = self._heap(kernel, batch, i)
        worst = heap.distances[0]
        with kernel.code.when((values <= worst).any(), rare=True):
            may_win_ties = kernel.listed_row(kernel.job.y_index, j) < heap.indices[0]
            for lane, y_row in _hits(kernel, i, j, j_stop, (values < worst) | ((values == worst) & may_win_ties)):
                heap.offer((values[lane], y_row))


class WithinSink(Sink):
    """Lists pairs in `out_i`, `out_j` and `out`. A `pair_count` above the capacity asks to run the step again."""

    def bound(self, kernel: KernelBuilder, batch: Batch, i: Value) -> Value:
        return kernel.results(kernel.step.bounds)[_flat_row(kernel, batch, i)]

    def store(self, kernel: KernelBuilder, batch: Batch, i: Value, j: Value, j_stop: Value, values: Value) -> None:
        code, step = kernel.code, kernel.step
        count = kernel.integers(step.pair_count)
        is_within = values <= self.bound(kernel, batch, i)
        with code.when(is_within.any(), rare=True):
            is_full = count[0] + values.lanes > step.capacity
            with code.when(is_full):
                count[0] = (count[0] + is_within.bitmask().call("ctpop")).at_least(step.capacity + 1)
            with code.when(~is_full):
                for lane, y_row in _hits(kernel, i, j, j_stop, is_within):
                    place = count[0]
                    count[0] = place + 1
                    kernel.integers(step.out_i)[place] = _flat_row(kernel, batch, i)
                    kernel.integers(step.out_j)[place] = y_row
                    kernel.results(step.out)[place] = values[lane]
