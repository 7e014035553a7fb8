"""Spearman's correlation: Pearson's, of ranks."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from gpuprox._numerics.blocks import map_fitting_rows
from gpuprox._numerics.ranks import MAX_FLOAT32_RANK, Sorted, average_ranks
from gpuprox._numerics.tiles import FilledTile, Tile, assemble, tiles_of
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array, Namespace
from gpuprox.association._products import PEARSON
from gpuprox.association._shared_rows import t_test
from gpuprox.association._statistic import AnalyticTest, Plan, Statistic, memory_for_one_tile
from gpuprox.association._undefined import Requirements
from gpuprox.association._variables import Columns, Setting, has_rows_to_omit, loaded_blocks

_RANKING_BYTES_PER_VALUE = 64  # a sort's order, and the bounds of its runs
_ORDERING_BYTES_PER_VALUE = 25  # an `_Ordering`
_VALUES_PER_TILE = 2**16  # of pairs that are ranked anew, so that they stay in the cache


def _ranks(setting: Setting, columns: Columns) -> Columns:
    xp, backend = setting.xp, setting.backend
    dtype = xp.float32 if columns.row_count <= MAX_FLOAT32_RANK else setting.widest_float

    def ranks_of(block: Columns) -> Array:
        rank = partial(average_ranks, backend, dtype=dtype)
        return map_fitting_rows(backend, rank, backend.transposed(block.values), setting.limits.unreported)

    ranks = map(ranks_of, loaded_blocks(setting, columns, _RANKING_BYTES_PER_VALUE))
    return columns._replace(values=backend.concat_blocks(ranks, columns.count, -2).mT, shuffle=None)


class _Ordering(NamedTuple):
    """Variables as rows. `first` and `end` bound each sample's run of equal values, as places in `order`."""

    is_present: Array
    order: Array
    first: Array
    end: Array

    def block(self, block: Block) -> _Ordering:
        return _Ordering(*(array[slice(*block), :] for array in self))


def _ordering(setting: Setting, columns: Columns) -> _Ordering:
    xp, backend = setting.xp, setting.backend

    def of_block(block: Columns) -> _Ordering:
        rows = backend.transposed(block.values)
        order, first, end = Sorted.of(backend, rows)
        return _Ordering(~xp.isnan(rows), order, backend.unsort(first, order), backend.unsort(end, order))

    blocks = [of_block(block) for block in loaded_blocks(setting, columns, _RANKING_BYTES_PER_VALUE)]
    return blocks[0] if len(blocks) == 1 else _Ordering(*map(xp.concat, zip(*blocks)))


def _gather(xp: Namespace, values: Array, index: Array) -> Array:
    if index.shape[0] == 1:
        return xp.take(values, index[0, :], axis=1)
    return xp.take_along_axis(values, index, axis=1)


def _centred_ranks(setting: Setting, variables: _Ordering, is_shared: Array, count: Array) -> Array:
    """Twice each sample's rank among the shared ones, less their mean, by counting those along the order."""
    xp = setting.xp
    before = xp.cumulative_sum(_gather(xp, is_shared, variables.order), axis=1, dtype=xp.int32, include_initial=True)
    ranks = _gather(xp, before, variables.first) + _gather(xp, before, variables.end) - count
    return xp.astype(ranks * is_shared, setting.widest_float)


def _on_shared_rows(setting: Setting, x: _Ordering, y: _Ordering) -> Array:
    """Each pair is ranked anew: one variable of x at a time, against a block of y."""
    xp, backend = setting.xp, setting.backend

    def fill(tile: Tile) -> FilledTile:
        one = x.block(tile.rows)
        others = y.block(tile.columns)
        is_shared = xp.astype(one.is_present & others.is_present, xp.int32)
        count = xp.sum(is_shared, axis=1, keepdims=True, dtype=xp.int32)
        a = _centred_ranks(setting, one, is_shared, count)
        b = a if tile.is_diagonal else _centred_ranks(setting, others, is_shared, count)
        setting.limits.report(tile.size * (1 + tile.is_mirrored))
        return FilledTile(tile, (xp.vecdot(a, b) / xp.sqrt(xp.vecdot(a, a) * xp.vecdot(b, b)))[None, :])

    x_count, n = x.order.shape
    y_count = y.order.shape[0]
    tiles = list(tiles_of(blocks_of(x_count, 1), blocks_of(y_count, _VALUES_PER_TILE / n), upper_only=y is x))
    return assemble(backend, (x_count, y_count), backend.map(fill, tiles, setting.limits))


class Spearman(Statistic):
    requirements = Requirements("correlation", min_rows=2, needs_variation=True)

    def wanted_memory(self, setting: Setting, x: Columns, y: Columns) -> float:
        for_ranks = memory_for_one_tile(x, y, _RANKING_BYTES_PER_VALUE, pair_bytes=0)
        return max(for_ranks, PEARSON.wanted_memory(setting, x, y))

    def analytic_test(self, setting: Setting, x: Columns, y: Columns) -> AnalyticTest:
        return t_test(self, setting, x, y)

    def plan(self, setting: Setting, x: Columns, y: Columns) -> Plan:
        if has_rows_to_omit(setting, x, y):
            if max(x.values.ndim, y.values.ndim) > 2:
                raise ValueError("Spearman's correlation with nan_policy='omit' takes no batch axes")
            ordering_bytes = _ORDERING_BYTES_PER_VALUE * x.row_count
            return Plan(partial(_ordering, setting), partial(_on_shared_rows, setting), ordering_bytes, pair_bytes=0)
        of_ranks = PEARSON.plan(setting._replace(omits_missing=False), x, y)

        def prepare(columns: Columns) -> Any:
            return of_ranks.prepare(_ranks(setting, columns))

        rank_bytes = 4 if x.row_count <= MAX_FLOAT32_RANK else 8
        column_bytes = of_ranks.column_bytes + rank_bytes * max(x.values_per_column, y.values_per_column)
        return of_ranks._replace(prepare=prepare, column_bytes=column_bytes)


SPEARMAN = Spearman()
