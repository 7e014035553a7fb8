"""Labels as codes, and the one statistic of their joint counts that every entropy needs."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix
from gpuprox._compiler.trace import Symbol, Symbolic
from gpuprox._numerics import bits
from gpuprox._numerics.blocks import map_rows
from gpuprox._numerics.ranks import Sorted, run_bounds, run_starts
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace
from gpuprox.association import _counting_loops as loops
from gpuprox.association._codes import Codes
from gpuprox.association._variables import Setting

_MOST_PACKED_CELLS = 600  # of a joint table, beyond which counting points is quicker than counting bits
_FEWEST_COUNTED_PAIRS = 64


def x_log_x(xp: Namespace, x: Array) -> Array:
    return x * xp.log(xp.where(x == 0, 1.0, x))


def fixed_point_table(n: int) -> tuple[np.ndarray, float]:
    """m·log m for m up to n, as integers, and their unit. Integer sums are exact, and their minima vectorise."""
    unit = 2.0 ** (math.ceil(math.log2(n * math.log(n + 1) + 1)) - 58)
    return np.rint(x_log_x(np, np.arange(n + 1.0)) / unit).astype(np.int64), unit


def joint_sums(setting: Setting, x: Codes, y: Codes) -> Array:
    """Σ c·log c over the joint counts of each pair, on the rows that both have."""
    backend, pairs = setting.backend, x.values.shape[0] * y.values.shape[0]
    if backend.run_loop is not None and x.levels * y.levels <= _MOST_PACKED_CELLS and pairs:
        return _by_popcount(setting, x, y)
    if backend.run_loop is not None and pairs < _FEWEST_COUNTED_PAIRS and x.levels * y.levels <= 4 * x.values.shape[1]:
        return _by_histogram(setting, x, y)
    if pairs >= backend.tuning.min_counted_pairs:
        return _by_counting(setting, x, y)
    return _by_sorting(setting, x, y)


def _by_histogram(setting: Setting, x: Codes, y: Codes) -> Array:
    """For a few pairs, whose tables are no larger than their columns."""
    xp = setting.xp

    def sums(a: Array, b: Array) -> Array:
        cells = a.astype(xp.int64) if y.levels == 1 else a.astype(xp.int64) * y.levels + b
        counts = xp.bincount(xp.where((a | b) < 0, 0, cells + 1))[1:]
        return x_log_x(xp, counts[counts > 0].astype(xp.float64)).sum()

    return xp.stack([xp.stack([sums(a, b) for b in y.values]) for a in x.values])


def joint_levels(setting: Setting, x: Codes, y: Codes) -> Array:
    """How many joint counts are not 0."""
    return setting.xp.round(_by_sorting(setting, x, y, lambda counts: 1 / counts))


def _by_sorting(setting: Setting, x: Codes, y: Codes, of_count: Any = None) -> Array:
    """Sum over the points a function of their cell's count: by default its logarithm."""
    xp, backend, (p, n), q = setting.xp, setting.backend, x.values.shape, y.values.shape[0]

    def sums(start: int, stop: int) -> Array:
        pairs = backend.arange(start, stop)
        a, b = (
            xp.astype(xp.take(c.values, k, axis=0), backend.index_dtype) for c, k in ((x, pairs // q), (y, pairs % q))
        )
        cells = xp.sort(xp.where((a < 0) | (b < 0), -1, a * y.levels + b), axis=-1, stable=False)
        first, end = run_bounds(backend, run_starts(xp, cells))
        setting.limits.report(stop - start)
        return xp.sum(
            xp.where(cells < 0, 0.0, (of_count or xp.log)(xp.astype(end - first, setting.widest_float))), axis=-1
        )

    if x.levels * y.levels > xp.iinfo(backend.index_dtype).max:
        raise ValueError(f"{x.levels} by {y.levels} levels are too many for this library's integers: give bins")
    parts = [sums(*span) for span in blocks_of(p * q, setting.limits.memory / 128 / n)]
    return xp.reshape(xp.concat(parts or [xp.zeros(0, dtype=setting.widest_float, device=backend.device)]), (p, q))


@cache
def _common_bits_log() -> Program:
    return Program((x_log_x(Symbolic("float64"), Symbol(node("common_bits", X, Y))).node,), "float64", "int64")


def _by_popcount(setting: Setting, x: Codes, y: Codes) -> Array:
    """A joint count is the number of bits that the indicators of two levels share."""
    xp, backend, limits = setting.xp, setting.backend, setting.limits.unreported

    def indicators(codes: Codes) -> Array:
        """Of shape (levels, variables, words)."""
        levels = xp.arange(codes.levels, dtype=codes.values.dtype)[:, None, None]
        return map_rows(backend, lambda rows: bits.packed_words(xp, rows == levels, "int64"), codes.values, limits)

    of_x = indicators(x)
    of_y = of_x if y is x else indicators(y)
    out = xp.empty((x.values.shape[0], y.values.shape[0]), dtype=xp.float64)
    side = math.sqrt(backend.block_bytes(limits) / 8 / (x.levels * y.levels))
    for top, bottom in blocks_of(out.shape[0], side):
        for left, right in blocks_of(out.shape[1], side):
            if y is x and left < top:
                out[top:bottom, left:right] = out[left:right, top:bottom].T
                continue
            a, b = (
                Rows(xp.ascontiguousarray(part).reshape(-1, part.shape[-1]))
                for part in (of_x[:, top:bottom], of_y[:, left:right])
            )
            cells = backend.run(
                Job(_common_bits_log(), a, b, limits=limits, is_symmetric=y is x and top == left), Matrix()
            )
            cells = cells.reshape(x.levels, -1).sum(axis=0)
            out[top:bottom, left:right] = cells.reshape(bottom - top, y.levels, right - left).sum(axis=1)
        setting.limits.report((bottom - top) * out.shape[1])
    return out


def _by_counting(setting: Setting, x: Codes, y: Codes) -> Array:
    (p, n), q, backend = x.values.shape, y.values.shape[0], setting.backend
    table, unit = fixed_point_table(n)
    codes, sums = np.ascontiguousarray(y.values, np.int32), np.zeros((p, q), np.int64)
    for top, bottom in blocks_of(p, min(setting.limits.memory / 128 / n, 2**30 / (n * q))):
        order, _, ends = Sorted.of(backend, x(top, bottom).values)
        present = np.count_nonzero(x(top, bottom).values >= 0, axis=1)
        jobs = [
            (i - top, max(left, i * (y is x)), right, i * q, 8 * n * max(0, right - max(left, i * (y is x))) + 1)
            for i in range(top, bottom)
            for left, right in blocks_of(q, 2**23 / n)
        ]
        arguments = order.astype(np.int32), ends.astype(np.int32), present, codes, np.diff(table), n, sums
        assert backend.run_loop
        backend.run_loop(loops.joint_sums, np.array(jobs), y.levels + 1, arguments, setting.limits)
        setting.limits.report((bottom - top) * q)
    return (np.maximum(sums, sums.T) if y is x else sums) * unit
