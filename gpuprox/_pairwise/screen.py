"""The bounds that 8-bit copies of rows give on a measure. Every rounding is allowed for in the safe direction.

A bound is split into an excess for each pair, which a kernel computes, and a limit for each query.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import Node, X, Y, node
from gpuprox._compiler.monotone import SLACK
from gpuprox._compiler.program import Program
from gpuprox._compiler.trace import Symbol, Symbolic, leaf
from gpuprox._pairwise.labels import LabelRule, with_stats
from gpuprox._pairwise.quantizer import LARGEST_LEVEL, LARGEST_SQUARED_NORM, Quantized, centre_of, sample_of
from gpuprox._pairwise.search_job import SearchJob
from gpuprox._types import Array, dtype_name

_LARGEST_REACH = 1e15  # in the frame's units. Its square is still a float32
_ROUNDING = 2e-6
_SMALLEST_TRUSTED = 1e-36  # a distance below this may have underflowed

# The statistics of a copy. Those of x are changed into the factors that the excess reads.
_SCALE, _NORM, _ERROR, _OFFSET = range(4)
_X_STATS, _Y_STATS = ([node(side, value=k) for k in range(4)] for side in ("x_stat", "y_stat"))


class Frame(NamedTuple):
    """Rows are quantized as (row − centre) · zoom, which is about 1 in size wherever the data sit."""

    centre: Array
    zoom: float

    @staticmethod
    def of(backend: Backend, rows: Array, centre: Array | None = None) -> Frame:
        xp = backend.xp
        centre = centre_of(backend, rows) if centre is None else centre
        with np.errstate(all="ignore"):
            sizes = xp.max(xp.abs(sample_of(rows) - centre), axis=1)
        spread = float(xp.sort(xp.where(xp.isfinite(sizes), sizes, 0))[len(sizes) // 2])
        return Frame(centre, 1 / spread if 1e-35 < spread < 1e35 else 1.0)


@cache
def _quantizer(screen: type[Screen], dtype: str, is_y: bool, byte_offset: int, largest_level: int) -> Program:
    """A row's bytes, with the statistics (scale, norm, error). For x, the sum of the bytes comes last."""
    xp = Symbolic(dtype)
    copy = Quantized(xp, leaf("scalar", "zoom"), slice_count=1, largest_level=largest_level)
    levels = stored = copy.levels
    squared_norm = copy.scale**2 * copy.over.sum(levels**2)
    error = copy.error(squared_norm, _ROUNDING)
    is_usable = squared_norm < LARGEST_SQUARED_NORM
    if is_y and byte_offset:
        stored = xp.where(levels < 0, levels + byte_offset, levels - byte_offset)  # as an unsigned byte
    # A row that is too far out to square is given a norm with which it always survives. One with NaN never does.
    other_norm = xp.where(xp.isnan(copy.scale), math.nan, -math.inf)
    outputs = [
        xp.where(abs(levels) <= largest_level, stored, 0),
        xp.where(is_usable, copy.scale, 0),
        xp.where(is_usable, screen.norm_stat(xp, squared_norm, error, is_y), other_norm),
        xp.where(is_usable, error, 0),
    ]
    if not is_y:
        outputs.append(xp.where(is_usable, copy.over.sum(levels), 0))
    return Program([output.node for output in outputs], dtype, dtype)


@cache
def _excess_program(of_norms: Node, labels: LabelRule) -> Program:
    """A multiple of x̂·ŷ, plus a term in the rows' norms and errors."""
    products = node("multiply_add", _X_STATS[_SCALE], node("byte_dot", X, Y, value=0), _X_STATS[_OFFSET])
    excess = node("multiply_add", _Y_STATS[_SCALE], products, of_norms)
    return Program([labels.after(len(_X_STATS)).applied(excess)], "float32", "int32")


class Screen(ABC):
    """Owns the copies x̂ of the rows of x, and makes those of y."""

    product_factor: int
    of_norms: Node

    def __init__(self, search: SearchJob) -> None:
        self.search = search
        self.backend = backend = search.backend
        self.xp = backend.xp
        job = search.job
        # The integer product is rounded before its offset is taken away.
        self.margin = SLACK / 4 + 1e-6 * math.sqrt(job.x.width)
        self.y_frame = search.built.get("frame", partial(Frame.of, backend, job.y.values))
        self.x_frame = self.frame_for_x()
        self.x = self._copies(self.x_frame, job.x, None, is_y=False)
        stats = self.x.stats
        self.norms, self.errors = stats[:, _NORM : _ERROR + 1].T.astype(float)
        stats[:, _SCALE] *= self.product_factor
        stats[:, _OFFSET] *= -backend.tuning.y_byte_offset * stats[:, _SCALE]  # undoes what was added to y's bytes
        if any(search.labels):
            self.x = with_stats(backend, self.x, job.x.stats.astype("float32"))

    def frame_for_x(self) -> Frame:
        return self.y_frame

    @staticmethod
    @abstractmethod
    def norm_stat(xp: Symbolic, squared_norm: Symbol, error: Symbol, is_y: bool) -> Symbol:
        """What the bound needs of a copy's norm. A lower value must let more pairs survive."""

    @abstractmethod
    def limits(self, max_distances: Array) -> Array:
        """For each query, the excess beyond which a pair is surely farther. It may change the statistics of x."""

    def _copies(self, frame: Frame, rows: Rows, index: Array | None, is_y: bool) -> Rows:
        tuning = self.backend.tuning
        largest_level = LARGEST_LEVEL if is_y else tuning.max_x_byte
        program = _quantizer(type(self), dtype_name(rows.values), is_y, tuning.y_byte_offset, largest_level)
        scalars = {"zoom": frame.zoom, "margin": self.margin}
        job = Job(program, rows, rows, frame.centre, scalars, self.search.job.limits.unreported, x_index=index)
        words, stats = self.backend.map_to_bytes(job)
        return Rows(words, stats.astype("float32", copy=False))

    def y_copies(self, index: Array) -> Rows:
        return self._copies(self.y_frame, self.search.job.y, index, is_y=True)

    def excess_job(self, y_index: Array, y_copies: Rows, max_distances: Array) -> tuple[Job, Array]:
        """A job and its limits, for the copies of some rows of y."""
        search = self.search
        if any(search.labels):
            labels = search.job.y.stats[y_index].astype("float32")
            unused_offset = labels[:, :1]
            y_copies = with_stats(self.backend, y_copies, self.xp.concat([unused_offset, labels], axis=1))
        with np.errstate(all="ignore"):
            limits = self.limits(max_distances.astype(float).clip(None, search.max_distance)).astype("float32")
        program = _excess_program(self.of_norms, search.labels)
        return Job(program, self.x, y_copies, limits=search.job.limits.unreported), limits


class EuclideanScreen(Screen):
    """d(x, y) ≥ d(x̂, ŷ) − ‖x − x̂‖ − ‖y − ŷ‖.

    The excess is ‖x̂ − ŷ‖² − (reach + ‖y − ŷ‖)², less the part that depends on x alone.
    """

    product_factor = -2
    of_norms = node("multiply_add", _X_STATS[_ERROR], _Y_STATS[_ERROR], _Y_STATS[_NORM])

    @staticmethod
    def norm_stat(xp: Symbolic, squared_norm: Symbol, error: Symbol, is_y: bool) -> Symbol:
        least_norm = squared_norm * (1 - leaf("scalar", "margin"))
        return least_norm - error**2 if is_y else least_norm

    def limits(self, max_distances: Array) -> Array:
        xp, to_euclidean = self.xp, self.search.fit.measure.to_euclidean
        assert to_euclidean
        reach = to_euclidean(max_distances.clip(0, None) * (1 + SLACK) + _SMALLEST_TRUSTED)
        reach = (reach * self.y_frame.zoom + self.errors) * (1 + SLACK)
        is_bounded = reach < _LARGEST_REACH
        self.x.stats[:, _ERROR] = xp.where(is_bounded, -2 * reach, 0)
        return xp.where(is_bounded, reach**2, math.inf) - self.norms


class DotScreen(Screen):
    """−x·y ≥ −x·c − x̂·ŷ − ‖x̂‖ ‖y − c − ŷ‖ − ‖x − x̂‖ ‖y − c‖, where c is the centre of y. Queries are not centred."""

    product_factor = -1
    of_norms = node(
        "multiply_add", _X_STATS[_NORM], _Y_STATS[_ERROR], node("multiply", _X_STATS[_ERROR], _Y_STATS[_NORM])
    )

    def __init__(self, search: SearchJob) -> None:
        super().__init__(search)
        xp, lengths = self.xp, -self.norms
        is_usable = xp.isfinite(lengths)
        rounding = 2 * self.margin  # of the excess and of the exact value, beside the product of two lengths
        self.x.stats[:, _NORM] = xp.where(is_usable, -lengths, 0)
        self.x.stats[:, _ERROR] = xp.where(is_usable, self.errors + rounding * lengths, 1)
        centre = self.y_frame.centre.astype(float) * self.y_frame.zoom
        with np.errstate(all="ignore"):
            along_centre = (search.job.x.values * centre).sum(axis=1) * self.x_frame.zoom
            self._shifts = along_centre + rounding * lengths * xp.sqrt((centre**2).sum())

    def frame_for_x(self) -> Frame:
        return Frame.of(self.backend, self.search.job.x.values, centre=self.xp.zeros_like(self.y_frame.centre))

    @staticmethod
    def norm_stat(xp: Symbolic, squared_norm: Symbol, error: Symbol, is_y: bool) -> Symbol:
        return -(xp.sqrt(squared_norm) + error) * (1 + SLACK)

    def limits(self, max_distances: Array) -> Array:
        limits = (max_distances + _SMALLEST_TRUSTED) * self.x_frame.zoom * self.y_frame.zoom + self._shifts
        is_bounded = (self.xp.abs(limits) < _LARGEST_REACH**2) | self.xp.isnan(self.norms)
        return self.xp.where(is_bounded, limits, math.inf)


def screen_type(search: SearchJob) -> type[Screen] | None:
    """None if the measure cannot be screened."""
    if not search.has_plain_rows or search.fit.column_operands is not None:
        return None
    if search.fit.measure.to_euclidean:
        return EuclideanScreen
    return DotScreen if search.fit.measure.is_dot else None
