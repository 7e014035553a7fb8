"""8-bit copies of rows, and the bound that they give on Euclidean distances.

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
from gpuprox._compiler.over import Over
from gpuprox._compiler.program import Program
from gpuprox._compiler.trace import Symbol, Symbolic, leaf
from gpuprox._inputs.limits import Limits
from gpuprox._pairwise.bounds import SLACK
from gpuprox._types import Array, dtype_name

_SAMPLED_ROWS = 256
_LARGEST_REACH = 1e15  # in the frame's units. Its square is still a float32


class Frame(NamedTuple):
    """Rows are quantized as (row − centre) · zoom, which is about 1 in size wherever the data sit."""

    centre: np.ndarray
    zoom: float

    @staticmethod
    def of(rows: np.ndarray) -> Frame:
        sample = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
        with np.errstate(all="ignore"):
            centre = np.nan_to_num(np.nan_to_num(sample, posinf=0, neginf=0).mean(axis=0, keepdims=True))
            spread = float(np.median(np.nan_to_num(np.abs(sample - centre).max(axis=1))))
        return Frame(centre, 1 / spread if 1e-35 < spread < 1e35 else 1.0)


@cache
def _quantizer(dtype: str, is_y: bool) -> Program:
    """A row's bytes, with the statistics (scale, squared norm, error). For x, the sum of the bytes comes last."""
    xp = Symbolic(dtype)
    over = Over(xp)
    row = (Symbol(X) - leaf("column", 0)) * leaf("scalar", "zoom")
    largest = xp.maximum(over.max(abs(row)), 1e-15)
    scale = largest * (1 / 127)
    levels = xp.round(row * (127 / largest))
    squared_norm = scale**2 * over.sum(levels**2)
    error = xp.sqrt(over.sum((row - scale * levels) ** 2)) * (1 + SLACK) + 2e-6 * xp.sqrt(squared_norm) + 1e-15
    is_usable = squared_norm < 1e30
    least_norm = squared_norm * (1 - leaf("scalar", "margin"))
    if is_y:
        stored = xp.where(levels < 0, levels + 128, levels - 128)  # levels + 128, as an unsigned byte
        least_norm -= error**2
    else:
        stored = levels
    # A row with NaN, or too far out to square, is given a norm with which it always survives.
    outputs = [
        xp.where(abs(levels) <= 127, stored, 0),
        xp.where(is_usable, scale, 0),
        xp.where(is_usable, least_norm, -math.inf),
        xp.where(is_usable, error, 0),
    ]
    if not is_y:
        outputs.append(xp.where(is_usable, over.sum(levels), 0))
    return Program([output.node for output in outputs], dtype, dtype)


def quantize(backend: Backend, frame: Frame, rows: Rows, index: Array | None, is_y: bool, limits: Limits) -> Rows:
    """The copies of some rows, four bytes to a 32-bit word."""
    count = rows.count if index is None else len(index)
    out = np.empty((count, -(-rows.width // 4) * 4), np.int8)
    out[:, rows.width :] = 0
    margin = SLACK / 4 + 1e-6 * math.sqrt(rows.width)  # the integer product is rounded before its offset is taken away
    scalars = {"zoom": frame.zoom, "margin": margin}
    job = Job(_quantizer(dtype_name(rows.values), is_y), rows, rows, frame.centre, scalars, limits, x_index=index)
    return Rows(out.view(np.int32), backend.map_rows(job, out).stats.astype(np.float32, copy=False))


@cache
def _excess_program() -> Program:
    """‖x̂ − ŷ‖² − (reach + ‖y − ŷ‖)², less the part that depends on x alone, in three instructions."""
    x_factor, _, minus_twice_reach, x_offset = (node("x_stat", value=k) for k in range(4))
    y_scale, y_norm, y_error = (node("y_stat", value=k) for k in range(3))
    products = node("multiply_add", x_factor, node("byte_dot", X, Y), x_offset)
    of_y = node("multiply_add", minus_twice_reach, y_error, y_norm)
    return Program([node("multiply_add", y_scale, products, of_y)], "float32", "int32")


class QuantizedQueries:
    """Owns the copies of the rows of x, with their statistics in the form that the excess program reads."""

    def __init__(self, backend: Backend, frame: Frame, x: Rows, limits: Limits) -> None:
        self.frame = frame
        self.rows = quantize(backend, frame, x, None, False, limits)
        stats = self.rows.stats
        self._norms, self._errors = stats[:, 1:3].T.astype(float)
        stats[:, 0] *= -2
        stats[:, 3] *= -128 * stats[:, 0]  # undoes the 128 that was added to each byte of y

    def excess_job(self, y: Rows, reach: np.ndarray, limits: Limits) -> tuple[Job, np.ndarray]:
        """A job and its bounds. A pair whose value is beyond its row's bound is surely beyond that row's reach."""
        reach = (reach * self.frame.zoom + self._errors) * (1 + SLACK)
        is_bounded = reach < _LARGEST_REACH
        self.rows.stats[:, 2] = np.where(is_bounded, -2 * reach, 0)
        bounds = np.where(is_bounded, reach**2 - self._norms, np.inf).astype(np.float32)
        return Job(_excess_program(), self.rows, y, limits=limits), bounds
