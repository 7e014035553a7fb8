"""The one statistic of joint counts that every entropy needs, by five methods that give the same sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuprox._backends.job import Job, Rows
from gpuprox._backends.operands import Lookup, Positions
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix
from gpuprox._compiler.trace import Symbol, Symbolic
from gpuprox._inputs.limits import Share
from gpuprox._numerics import bits
from gpuprox._numerics.ranks import Sorted, run_bounds, run_starts
from gpuprox._numerics.tiles import FilledTile, Tile, assemble, tiles_of
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array, Namespace
from gpuprox.association import _counting_loops as loops
from gpuprox.association._codes import Codes
from gpuprox.association._variables import Setting

_MAX_HISTOGRAM_CELLS_PER_SAMPLE = 4
_SORT_BYTES_PER_VALUE = 64
_BYTES_PER_CELL = 16  # of a tile's joint tables: its term, and a share of the sums
_VALUES_PER_JOB = 2**23
_VALUES_PER_LOOP = 2**30  # between reports of progress
_WORK_PER_VALUE = 8
_WORD_BITS = 64
_FIXED_POINT_BITS = 58  # which leaves room to add a few sums


def x_log_x(xp: Namespace, x: Array) -> Array:
    return x * xp.log(xp.where(x == 0, 1.0, x))


def fixed_point_table(n: int) -> tuple[np.ndarray, float]:
    """m·log m for m up to n, as integers, and their unit. Integer sums are exact, and their minima vectorise."""
    unit = 2.0 ** (math.ceil(math.log2(n * math.log(n + 1) + 1)) - _FIXED_POINT_BITS)
    return np.rint(x_log_x(np, np.arange(n + 1.0)) / unit).astype(np.int64), unit


def joint_sums(setting: Setting, x: Codes, y: Codes) -> Array:
    """Σ c·log c over the joint counts of each pair, on the rows that both have."""
    pairs = x.count * y.count
    cells = x.levels * y.levels
    tuning = setting.backend.tuning
    if cells <= tuning.max_popcount_cells and pairs >= tuning.min_popcount_pairs and _can_count_bits(setting, x, y):
        return _by_popcount(setting, x, y)
    if cells <= tuning.max_joint_table_cells:
        return _by_tables(setting, x, y)
    if pairs <= tuning.max_histogram_pairs and cells <= _MAX_HISTOGRAM_CELLS_PER_SAMPLE * x.sample_count:
        return _by_histogram(setting, x, y)
    if pairs >= tuning.min_counted_pairs:
        return _by_counting(setting, x, y)
    return _by_sorting(setting, x, y, setting.xp.log)


def joint_levels(setting: Setting, x: Codes, y: Codes) -> Array:
    """How many joint counts are not 0."""
    return setting.xp.round(_by_sorting(setting, x, y, lambda counts: 1 / counts))


def _by_tables(setting: Setting, x: Codes, y: Codes) -> Array:
    assert setting.backend.joint_count_sums
    room = setting.bytes_for(Share.SCRATCH)
    sums = setting.backend.joint_count_sums(x.values, y.values, x.levels, y.levels, room)
    setting.limits.report(x.count * y.count)
    return sums


def _by_histogram(setting: Setting, x: Codes, y: Codes) -> Array:
    """For a few pairs, whose tables are no larger than their columns."""
    xp = setting.xp

    def sums(a: Array, b: Array) -> Array:
        cells = xp.astype(a, setting.backend.index_dtype)
        if y.levels > 1:
            cells = cells * y.levels + b
        counts = xp.bincount(xp.where((a | b) < 0, 0, cells + 1))[1:]
        return xp.sum(x_log_x(xp, xp.astype(counts[counts > 0], setting.widest_float)))

    setting.limits.report(x.count * y.count)
    return xp.stack([xp.stack([sums(a, b) for b in y.values]) for a in x.values])


def _by_sorting(setting: Setting, x: Codes, y: Codes, term: Callable[[Array], Array]) -> Array:
    """Sum over the samples a term of their cell's count."""
    xp, backend = setting.xp, setting.backend
    if x.levels * y.levels > xp.iinfo(backend.index_dtype).max:
        raise ValueError(f"{x.levels} by {y.levels} levels are too many for this library's integers: give bins")

    def sums(start: int, stop: int) -> Array:
        pairs = backend.arange(start, stop)
        a = xp.astype(xp.take(x.values, pairs // y.count, axis=0), backend.index_dtype)
        b = xp.astype(xp.take(y.values, pairs % y.count, axis=0), backend.index_dtype)
        cells = xp.sort(xp.where((a < 0) | (b < 0), -1, a * y.levels + b), axis=-1, stable=False)
        first, end = run_bounds(backend, run_starts(xp, cells))
        terms = term(xp.astype(end - first, setting.widest_float))
        setting.limits.report(stop - start)
        return xp.sum(xp.where(cells < 0, 0.0, terms), axis=-1)

    max_pairs = setting.limits.bytes_for(Share.SCRATCH) / (_SORT_BYTES_PER_VALUE * x.sample_count)
    blocks = [sums(*block) for block in blocks_of(x.count * y.count, max_pairs)]
    return xp.reshape(xp.concat(blocks), (x.count, y.count))


@cache
def _common_bits_log() -> Program:
    return Program((x_log_x(Symbolic("float64"), Symbol(node("common_bits", X, Y))).node,), "float64", "int64")


def _can_count_bits(setting: Setting, x: Codes, y: Codes) -> bool:
    indicators = x.count * x.levels + (0 if y is x else y.count * y.levels)
    has_room = indicators * x.sample_count / 8 <= setting.limits.bytes_for(Share.SCRATCH)
    return has_room and setting.backend.supports("common_bits")


def _indicator_word(xp: Namespace, codes: Array, n: int, level: Array, word_number: Array) -> Array:
    word = xp.astype(0 * word_number, xp.uint64)
    for bit in range(_WORD_BITS):
        sample = _WORD_BITS * word_number + bit
        code = xp.take_along_axis(codes, xp.minimum(sample, n - 1), axis=-1)
        word = 2 * word + ((code == level) & (sample < n))
    return xp.astype(word, xp.int64)


def _indicators(setting: Setting, codes: Codes) -> Array:
    """A bit for each sample, of shape (levels, variables, words)."""
    xp, backend = setting.xp, setting.backend
    levels = xp.arange(codes.levels, dtype=codes.values.dtype)[:, None, None]
    if backend.tuning.fuses_elementwise:
        n = codes.sample_count
        words = Positions(-(-n // _WORD_BITS), axis=-1)
        return backend.elementwise(_indicator_word, Lookup(codes.values), n, levels, words)
    max_marks = 8 * backend.tuning.block_numbers  # they are bytes, an eighth of a number each
    if codes.levels * codes.values.size <= max_marks:
        return bits.packed_words(xp, codes.values == levels, "int64")
    blocks = blocks_of(codes.count, max_marks / (codes.levels * codes.sample_count))

    def packed(rows: Array) -> Array:
        level_blocks = blocks_of(codes.levels, max_marks / rows.size)
        words = (bits.packed_words(xp, rows == levels[start:stop], "int64") for start, stop in level_blocks)
        return backend.concat_blocks(words, codes.levels, -3)

    return backend.map_blocks(packed, codes.values, blocks, setting.limits.unreported)


def _terms(_: Namespace, values: Array) -> tuple[Array]:
    return (values,)


def _by_popcount(setting: Setting, x: Codes, y: Codes) -> Array:
    """A joint count is the number of bits that the indicators of two levels share."""
    xp, backend = setting.xp, setting.backend
    x_indicators = _indicators(setting, x)
    y_indicators = x_indicators if y is x else _indicators(setting, y)

    def as_rows(indicators: Array, block: Block) -> Rows:
        return Rows(xp.ascontiguousarray(indicators[:, slice(*block)]).reshape(-1, indicators.shape[-1]))

    def fill(tile: Tile) -> FilledTile:
        a = as_rows(x_indicators, tile.rows)
        b = a if tile.is_diagonal else as_rows(y_indicators, tile.columns)
        job = Job(_common_bits_log(), a, b, limits=setting.limits.unreported, is_symmetric=tile.is_diagonal)
        (over_x_levels,) = backend.column_sums(_terms, backend.run(job, Matrix()).reshape(x.levels, -1))
        (sums,) = backend.column_sums(_terms, over_x_levels.reshape(a.count // x.levels, y.levels, -1))
        setting.limits.report(tile.size * (1 + tile.is_mirrored))
        return FilledTile(tile, sums[:, 0, :])

    pair_bytes = _BYTES_PER_CELL * x.levels * y.levels
    wanted = min(pair_bytes * max(x.count, y.count) ** 2, backend.tuning.max_block_bytes)
    side = math.sqrt(backend.workspace_bytes(setting.limits, wanted) / pair_bytes)
    if max(x.count, y.count) <= side:
        return fill(Tile((0, x.count), (0, y.count), is_diagonal=y is x)).values
    tiles = tiles_of(blocks_of(x.count, side), blocks_of(y.count, side), upper_only=y is x)
    return assemble(backend, (x.count, y.count), map(fill, tiles))


def _by_counting(setting: Setting, x: Codes, y: Codes) -> Array:
    """By a loop, on a backend whose arrays are NumPy's."""
    backend = setting.backend
    run_loop = backend.run_loop
    assert run_loop
    n = x.sample_count
    table, unit = fixed_point_table(n)
    steps = np.diff(table)
    y_codes = backend.contiguous(y.values, "int32")

    def fill(tile: Tile) -> FilledTile:
        x_codes = x.values[slice(*tile.rows)]
        left, right = tile.columns
        order, _, ends = Sorted.of(backend, x_codes)
        present = np.count_nonzero(x_codes >= 0, axis=1)
        sums = np.zeros((len(x_codes), right - left), np.int64)
        jobs = []
        for i in range(len(x_codes)):
            first = i if tile.is_diagonal else 0
            for start, stop in blocks_of(right - left - first, _VALUES_PER_JOB / n):
                work = _WORK_PER_VALUE * n * (stop - start)
                jobs.append(loops.CountingJob(i, first + start, first + stop, i * (right - left), work))
        arguments = order.astype(np.int32), ends.astype(np.int32), present, y_codes[left:right], steps, n, sums
        run_loop(loops.joint_sums, np.array(jobs), y.levels + 1, arguments, setting.limits.unreported)
        setting.limits.report(tile.size * (1 + tile.is_mirrored))
        return FilledTile(tile, (np.maximum(sums, sums.T) if tile.is_diagonal else sums) * unit)

    max_sorted = setting.limits.bytes_for(Share.SCRATCH) / (_SORT_BYTES_PER_VALUE * n)
    x_blocks = blocks_of(x.count, min(max_sorted, _VALUES_PER_LOOP / (n * y.count)))
    tiles = tiles_of(x_blocks, [(0, y.count)], upper_only=y is x)
    return assemble(backend, (x.count, y.count), map(fill, tiles))
