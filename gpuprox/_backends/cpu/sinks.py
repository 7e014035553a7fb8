"""What a kernel does with each vector of finished values."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gpuprox._backends.cpu.frame import Frame
from gpuprox._backends.cpu.helpers import offer
from gpuprox._backends.cpu.ir import Value

# Takes the first column, the column at which valid lanes end, and the values.
Take = Callable[[Value, Value, Value], None]
Sink = Callable[[Frame, Value, Value], Take]


def matrix(frame: Frame, batch: Value, i: Value) -> Take:
    row = frame.reals(frame.step.out) + (batch * frame.step.batch_stride + i * frame.step.stride)

    def take(j: Value, end: Value, values: Value) -> None:
        for mask in frame.code.whole_or_part(end - j, values.lanes):
            (row + j).store(values, mask)

    return take


def condensed(frame: Frame, batch: Value, i: Value) -> Take:
    code, above = frame.code, (i * (2 * frame.job.y_count - i - 1)) >> 1
    row = frame.reals(frame.step.out) + (batch * frame.step.batch_stride + above - i - 1)

    def take(j: Value, end: Value, values: Value) -> None:
        whole = (j > i) & (j + values.lanes <= end)
        with code.when(whole):
            (row + j).store(values)
        with code.when(~whole, rare=True):
            (row + j).store(values, code.first(end - j, values.lanes) & ~code.first(i + 1 - j, values.lanes))

    return take


def _found(frame: Frame, i: Value, j: Value, end: Value, hits: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the lanes that hit, and their columns."""
    for lane in frame.code.lanes_of(hits):
        with frame.code.when(j + lane < end):
            column = frame.listed(frame.step.y_index, j + lane)
            with frame.code.when(column != i + frame.step.skip):
                yield lane, column


def nearest(frame: Frame, batch: Value, i: Value) -> Take:
    """Keep a heap of `stride` entries for each row."""
    k = frame.step.stride
    start = (batch * frame.job.x_count + i) * k
    distances = frame.reals(frame.step.out) + start
    indices = frame.integers(frame.step.second_out) + start

    def take(j: Value, end: Value, values: Value) -> None:
        worst = distances[0]
        with frame.code.when((values <= worst).any(), rare=True):
            hits = (values < worst) | ((values == worst) & (frame.listed(frame.step.y_index, j) < indices[0]))
            for lane, column in _found(frame, i, j, end, hits):
                offer(distances, indices, k, (values[lane], column))

    return take


def within(frame: Frame, batch: Value, i: Value) -> Take:
    """List the pairs within each row's bound. `second_out` holds a count, then `stride` rows and as many columns."""
    code, capacity, row = frame.code, frame.step.stride, batch * frame.job.x_count + i
    bound, found = BOUNDS[within](frame, batch, i), frame.integers(frame.step.second_out)

    def take(j: Value, end: Value, values: Value) -> None:
        with code.when((values <= bound).any(), rare=True):
            hits, full = values <= bound, found[0] + values.lanes > capacity
            with code.when(full):  # the step will be run again, with room for this count
                found[0] = (found[0] + hits.flags().call("ctpop")).at_least(capacity + 1)
            with code.when(~full):
                for lane, column in _found(frame, i, j, end, hits):
                    place = found[0]
                    found[0], found[1 + place], found[1 + capacity + place] = place + 1, row, column
                    frame.reals(frame.step.out)[place] = values[lane]

    return take


# For each search, the largest value that a row can still take.
BOUNDS: dict[Sink, Callable[[Frame, Value, Value], Value]] = {
    nearest: lambda frame, batch, i: frame.reals(frame.step.out)[(batch * frame.job.x_count + i) * frame.step.stride],
    within: lambda frame, batch, i: frame.reals(frame.step.bounds)[batch * frame.job.x_count + i],
}
