"""Prune a Euclidean search on 8-bit copies of the rows, and measure only the survivors exactly.

With x̂ the copy of x, d(x, y) ≥ d(x̂, ŷ) − ‖x − x̂‖ − ‖y − ŷ‖. Every rounding below is allowed for in the safe direction.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from gpuprox._backends.base import Found, Job, Rows, Tally, spans
from gpuprox._backends.cpu import target
from gpuprox._backends.cpu.heaps import Heaps
from gpuprox._backends.cpu.launch import WIDEST_PANEL
from gpuprox._compiler.graph import Program, X, Y, node
from gpuprox._compiler.over import Over
from gpuprox._compiler.trace import Symbol, Symbolic
from gpuprox._types import Array

_NARROWEST = 12  # narrower rows are measured as quickly as they are screened
_FEWEST_QUERIES = 48  # that pay for making the copy
_FEW_QUERIES = 16  # for which a round costs more to start than it saves
_SEEN_PER_NEIGHBOUR = 200  # rows measured exactly, for each neighbour, before the bounds are tight enough to screen
_LARGEST_SHARE = 1 / 24  # of the pairs, beyond which measuring survivors costs more than measuring all
_BYTES_PER_SURVIVOR = 128
_SLACK = 1e-4  # for the rounding of sums, and of the exact distances themselves


def is_faster() -> bool:
    """It is right on any processor, but gains only where one instruction multiplies and adds bytes."""
    return target.host().multiplies_bytes


def suits(job: Job, k: int) -> bool:
    if job.screen is None or job.batch or not is_faster():
        return False
    (n, width), m = job.x.values.shape, job.y.count
    if not _NARROWEST <= width <= WIDEST_PANEL or m < max(4096, 8 * _SEEN_PER_NEIGHBOUR * k):
        return False
    return n >= _FEWEST_QUERIES or (n > 0 and job.screen.cache is not None and m * width >= 2**22)


@cache
def _quantizer(real: str, for_y: bool) -> Program:
    """A row's bytes, and as notes their scale, squared norm and distance from the row. For x, also their sum."""
    xp, (zoom, margin) = Symbolic(real), (Symbol(node("scalar", value=k)) for k in range(2))
    over, row = Over(xp, None), (Symbol(X) - Symbol(node("column", value=0))) * zoom
    top = xp.maximum(over.max(abs(row)), 1e-15)
    scale, whole = top * (1 / 127), xp.round(row * (127 / top))
    norm = scale**2 * over.sum(whole**2)
    error = xp.sqrt(over.sum((row - scale * whole) ** 2)) * (1 + _SLACK) + 2e-6 * xp.sqrt(norm) + 1e-15
    stored = xp.where(whole < 0, whole + 128, whole - 128) if for_y else whole  # whole + 128, as an unsigned byte
    usable, norm = norm < 1e30, norm * (1 - margin) - (error**2 if for_y else 0)
    # A row with NaN, or too far out to square, is given a norm that always survives.
    notes = [xp.where(usable, value, other) for value, other in ((scale, 0), (norm, -math.inf), (error, 0))]
    outputs = xp.where(abs(whole) <= 127, stored, 0), *notes, *([] if for_y else [xp.where(usable, over.sum(whole), 0)])
    return Program(tuple(output.node for output in outputs), real, real)


@cache
def _pruner() -> Program:
    """‖x̂ − ŷ‖² − (reach + ‖y − ŷ‖)², less the part that depends on x alone, in three instructions."""
    (x_scale, _, reach, offset), (y_scale, y_norm, error) = (
        [node(f"{side}_note", value=k) for k in range(count)] for side, count in (("x", 4), ("y", 3))
    )
    dot = node("multiply_add", x_scale, node("byte_dot", X, Y), offset)
    return Program(
        (node("multiply_add", y_scale, dot, node("multiply_add", reach, error, y_norm)),), "float32", "int32"
    )


class Screening:
    def __init__(self, engine: Any, job: Job, skip: int | None) -> None:
        assert job.screen
        self.engine, self.job, self.skip, self.screen = engine, job, skip, job.screen
        self.quiet = job._replace(limits=job.limits.quiet)
        self.cache = {} if job.screen.cache is None else job.screen.cache
        if "frame" not in self.cache:
            sample = job.y.values[:: max(1, job.y.count // 256)]
            with np.errstate(all="ignore"):
                centre = np.nan_to_num(np.nan_to_num(sample, posinf=0, neginf=0).mean(axis=0, keepdims=True))
                spread = float(np.median(np.nan_to_num(np.abs(sample - centre).max(axis=1))))
            self.cache["frame"] = centre, 1 / spread if 1e-35 < spread < 1e35 else 1.0
        self.centre, self.zoom = self.cache["frame"]
        self.x = self._coarse(job.x, None, False)
        self.x.notes[:, 0] *= -2
        self.x.notes[:, 3] *= -128 * self.x.notes[:, 0]
        self.norms, self.errors = self.x.notes[:, 1:3].T.astype(float)

    def _coarse(self, rows: Rows, index: Array | None, for_y: bool) -> Rows:
        width, program = rows.values.shape[1], _quantizer(self.job.program.real, for_y)
        into = np.empty((rows.count if index is None else len(index), -(-width // 4) * 4), np.int8)
        into[:, width:] = 0
        margin = _SLACK / 4 + 1e-6 * math.sqrt(width)  # the integer product is rounded before its offset is taken away
        job = Job(program, rows, rows, self.centre, (self.zoom, margin), self.quiet.limits)
        return Rows(into.view(np.int32), self.engine.rows(job, index, into).notes.astype(np.float32, copy=False))

    def _slabs(self, first: int, step: int) -> Iterator[tuple[Array, Rows]]:
        """The rows `first::step` of y and their copies, within `memory`."""
        y, kept = self.job.y, self.screen.cache is not None
        size = math.inf if kept else self.job.limits.memory / 4 / (y.values.shape[1] + 48)
        for start, stop in spans(len(range(first, y.count, step)), min(size, y.count)):
            if (slab := self.cache.get(key := f"{first}::{step}")) is None:
                index = first + step * np.arange(start, stop)
                slab = index, self._coarse(y, index, True)
                self.cache.update({key: slab} if kept else {})
            yield slab

    def _survivors(self, index: Array, coarse: Rows, bounds: Array) -> Found | None:
        """The exact values of all pairs that may be within the bounds, or None if they are too many."""
        n, limits = self.x.count, self.quiet.limits
        with np.errstate(all="ignore"):
            wanted = np.minimum(bounds, self.screen.reach, dtype=float).clip(0) * (1 + _SLACK) + 1e-36
            reach = (self.screen.to_euclidean(wanted) * self.zoom + self.errors) * (1 + _SLACK)
            self.x.notes[:, 2] = np.where(reach < 1e15, -2 * reach, 0)
            most_excess = np.where(reach < 1e15, reach**2 - self.norms, np.inf).astype(np.float32)
        job = Job(_pruner(), self.x, coarse, limits=limits)
        if n > _FEW_QUERIES:
            step = -(-n // 48)
            some = Rows(*(np.ascontiguousarray(part[::step]) for part in self.x))
            sample = self.engine.matrix(job._replace(x=some, y=coarse(0, 512)))
            if (sample <= most_excess[::step, None]).mean() > _LARGEST_SHARE:
                return None
        most = min(2 * _LARGEST_SHARE * n * coarse.count, limits.memory / _BYTES_PER_SURVIVOR)
        try:
            rows, columns, _ = self.engine.listed_within(job, most_excess, None, Tally(most))
        except MemoryError:
            return None
        columns = index[columns]
        if self.skip is not None:
            rows, columns = (part[columns != rows + self.skip] for part in (rows, columns))
        if self.job.limits.advance:
            self.job.limits.advance(n * coarse.count)
        return Found(rows, columns, self.engine.pairs(self.quiet, rows, columns))

    def nearest(self, heaps: Heaps, k: int) -> None:
        """Each round takes the rows halfway between those seen, so the bounds tighten whatever the order of y."""
        m = self.job.y.count
        step = 2 ** int(math.log2(m / (_SEEN_PER_NEIGHBOUR * k)))
        self.engine.offer(self.job, heaps, k, self.skip, np.arange(0, m, step))
        if self.x.count <= _FEW_QUERIES and self.screen.cache is not None:
            found = self._survivors(*next(self._slabs(0, 1)), heaps.distances[::k])
            if found is not None:
                heaps.add(Found(*(part[found.columns % step != 0] for part in found)))
                return
        while step > 1:
            for index, coarse in self._slabs(step // 2, step):
                found = self._survivors(index, coarse, heaps.distances[::k])
                self.engine.offer(self.job, heaps, k, self.skip, index) if found is None else heaps.add(found)
            step //= 2

    def within(self, bounds: Array, tally: Tally) -> Found:
        parts = []
        for index, coarse in self._slabs(0, 1):
            found = self._survivors(index, coarse, bounds)
            if found is None:
                parts.append(self.engine.listed_within(self.job, bounds, self.skip, tally, index))
            else:
                parts.append(Found(*(part[found.values <= bounds[found.rows]] for part in found)))
                tally.add(len(parts[-1].rows))
        return Found(*map(np.concatenate, zip(*parts)))
