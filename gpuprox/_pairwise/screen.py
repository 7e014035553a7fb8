"""The bound that 8-bit copies of rows give on Euclidean distances.

With x̂ the copy of x, d(x, y) ≥ d(x̂, ŷ) − ‖x − x̂‖ − ‖y − ŷ‖. Every rounding is allowed for in the safe direction.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.program import Program
from gpuprox._compiler.trace import Symbolic, leaf
from gpuprox._inputs.limits import Limits
from gpuprox._pairwise.bounds import SLACK
from gpuprox._pairwise.quantizer import LARGEST_LEVEL, LARGEST_SQUARED_NORM, Quantized, centre_of, sample_of
from gpuprox._types import Array, dtype_name

_LARGEST_REACH = 1e15  # in the frame's units. Its square is still a float32
_ROUNDING = 2e-6


class Frame(NamedTuple):
    """Rows are quantized as (row − centre) · zoom, which is about 1 in size wherever the data sit."""

    centre: Array
    zoom: float

    @staticmethod
    def of(backend: Backend, rows: Array) -> Frame:
        xp, centre = backend.xp, centre_of(backend, rows)
        with np.errstate(all="ignore"):
            sizes = xp.max(xp.abs(sample_of(rows) - centre), axis=1)
        spread = float(xp.sort(xp.where(xp.isfinite(sizes), sizes, 0))[len(sizes) // 2])
        return Frame(centre, 1 / spread if 1e-35 < spread < 1e35 else 1.0)


@cache
def _quantizer(dtype: str, is_y: bool, byte_offset: int) -> Program:
    """A row's bytes, with the statistics (scale, squared norm, error). For x, the sum of the bytes comes last."""
    xp = Symbolic(dtype)
    copy = Quantized(xp, leaf("scalar", "zoom"), slice_count=1)
    levels = stored = copy.levels
    squared_norm = copy.scale**2 * copy.over.sum(levels**2)
    error = copy.error(squared_norm, _ROUNDING)
    is_usable = squared_norm < LARGEST_SQUARED_NORM
    least_norm = squared_norm * (1 - leaf("scalar", "margin"))
    if is_y:
        least_norm -= error**2
    if is_y and byte_offset:
        stored = xp.where(levels < 0, levels + byte_offset, levels - byte_offset)  # as an unsigned byte
    # A row that is too far out to square is given a norm with which it always survives. One with NaN never does.
    other_norm = xp.where(xp.isnan(copy.scale), math.nan, -math.inf)
    outputs = [
        xp.where(abs(levels) <= LARGEST_LEVEL, stored, 0),
        xp.where(is_usable, copy.scale, 0),
        xp.where(is_usable, least_norm, other_norm),
        xp.where(is_usable, error, 0),
    ]
    if not is_y:
        outputs.append(xp.where(is_usable, copy.over.sum(levels), 0))
    return Program([output.node for output in outputs], dtype, dtype)


def quantize(backend: Backend, frame: Frame, rows: Rows, index: Array | None, is_y: bool, limits: Limits) -> Rows:
    """The copies of some rows."""
    margin = SLACK / 4 + 1e-6 * math.sqrt(rows.width)  # the integer product is rounded before its offset is taken away
    scalars = {"zoom": frame.zoom, "margin": margin}
    program = _quantizer(dtype_name(rows.values), is_y, backend.y_byte_offset)
    words, stats = backend.map_to_bytes(Job(program, rows, rows, frame.centre, scalars, limits, x_index=index))
    return Rows(words, stats.astype("float32", copy=False))


@cache
def _excess_program() -> Program:
    """‖x̂ − ŷ‖² − (reach + ‖y − ŷ‖)², less the part that depends on x alone, in three instructions."""
    x_factor, _, minus_twice_reach, x_offset = (node("x_stat", value=k) for k in range(4))
    y_scale, y_norm, y_error = (node("y_stat", value=k) for k in range(3))
    products = node("multiply_add", x_factor, node("byte_dot", X, Y, value=0), x_offset)
    of_y = node("multiply_add", minus_twice_reach, y_error, y_norm)
    return Program([node("multiply_add", y_scale, products, of_y)], "float32", "int32")


class QuantizedQueries:
    """Owns the copies of the rows of x, with their statistics in the form that the excess program reads."""

    def __init__(self, backend: Backend, frame: Frame, x: Rows, limits: Limits) -> None:
        self.xp = backend.xp
        self.frame = frame
        self.rows = quantize(backend, frame, x, None, False, limits)
        stats = self.rows.stats
        self._norms, self._errors = stats[:, 1:3].T.astype(float)
        stats[:, 0] *= -2
        stats[:, 3] *= -backend.y_byte_offset * stats[:, 0]  # undoes what was added to each byte of y

    def excess_job(self, y: Rows, reach: Array, limits: Limits) -> tuple[Job, Array]:
        """A job and its bounds. A pair whose value is beyond its row's bound is surely beyond that row's reach."""
        xp = self.xp
        reach = (reach * self.frame.zoom + self._errors) * (1 + SLACK)
        is_bounded = reach < _LARGEST_REACH
        self.rows.stats[:, 2] = xp.where(is_bounded, -2 * reach, 0)
        bounds = (xp.where(is_bounded, reach**2, math.inf) - self._norms).astype("float32")
        return Job(_excess_program(), self.rows, y, limits=limits), bounds
