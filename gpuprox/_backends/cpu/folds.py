"""Folds on the CPU."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

import numpy as np

from gpuprox._backends.cpu.arguments import address
from gpuprox._backends.cpu.builder import Batch, KernelBuilder
from gpuprox._backends.cpu.ir import Value
from gpuprox._backends.cpu.launch import Launch, tasks_of
from gpuprox._backends.cpu.lower import Cell
from gpuprox._backends.cpu.sinks import Sink, _flat_row
from gpuprox._compiler.folds import Fold, State
from gpuprox._compiler.graph import Node, node


@dataclass(frozen=True)
class FoldSink(Sink):
    """`out` has the shape (rows of x, parts of the state, lanes): each lane folds its own rows of y."""

    update: tuple[Node, ...]

    def store(self, kernel: KernelBuilder, batch: Batch, i: Value, j: Value, j_stop: Value, values: Value) -> None:
        code, lanes, parts = kernel.code, values.lanes, len(self.update)
        places = [
            kernel.floats(kernel.step.out) + (_flat_row(kernel, batch, i) * parts + k) * lanes for k in range(parts)
        ]
        state = [place.load(lanes) for place in places]
        known = {node("state", value=k): part for k, part in enumerate(state)}
        cell = Cell(None, None, known | {node("distance"): values.to(kernel.compute_type)})
        skipped_lane = i + kernel.job.diagonal - j
        is_skipped = code.first_lanes(skipped_lane + 1, lanes) & ~code.first_lanes(skipped_lane, lanes)
        counts = code.first_lanes(j_stop - j, lanes) & ~is_skipped
        for place, before, after in zip(places, state, self.update):
            place.store(counts.select(batch.layout.value(after, cell), before))


def fold(launch: Launch, reduction: Fold) -> State:
    sink = FoldSink(reduction.traced_update(launch.job.program.compute_dtype))
    split = launch.prepare_all_pairs(sink) if launch.batches * launch.n * launch.m else None
    states = np.empty((*launch.batch_shape, launch.n, len(reduction.init), launch.pairs_per_cell), launch.dtype)
    states[...] = np.array(reduction.init)[:, None]
    if split:
        # One task takes all the blocks of y in order, so that the threads cannot change a bit.
        in_order = split._replace(y_groups=[sorted(chain(*split.y_groups))])
        launch.run(tasks_of(in_order, out=address(states)))
    with np.errstate(all="ignore"):
        return reduction.merge_last_axis(np, tuple(np.moveaxis(states, -2, 0)))
