"""A statistic between columns, and the one loop that measures it within `memory`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.limits import Share
from gpuprox._numerics.tiles import FilledTile, Tile, assemble, tiles_of
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array
from gpuprox.association._undefined import Requirements, warn_of_undefined
from gpuprox.association._variables import Columns, Setting, batch_count, distinct

_TILE_BYTES_PER_PAIR = 24  # the first tile, the last one and the next, on their way into the result
_MIN_THREADED_ROWS = 2**14  # fewer are sorted in the time that it takes to wake a thread
_X_PART = 3 / 4  # of the room for prepared columns. Each block of x has all of y prepared again, so they should be few.


class Plan(NamedTuple):
    """How a statistic is measured on the columns of one call."""

    prepare: Callable[[Columns], Any]
    """Gives whatever `measure` reads of a block of columns. Its temporaries keep to `Share.SCRATCH`."""
    measure: Callable[[Any, Any], Array]
    """Gives the tile of two prepared blocks, which are the same object on the diagonal."""
    column_bytes: float
    """What a prepared column takes."""
    pair_bytes: float
    """What `measure` takes for each pair, beyond its result and `Share.SCRATCH`."""
    measure_both_ways: Callable[[Any, Any], tuple[Array, Array]] | None = None
    """For a statistic that is not symmetric: a tile and its mirror image."""
    check: Callable[[Columns], None] | None = None
    """Raises what `prepare` would, so that a late block is refused before any tile is measured."""
    is_sorting: bool = False
    """Whether `prepare` gives a column one thread, so that two vectors are best prepared side by side."""


class AnalyticTest(NamedTuple):
    """How a statistic gets p-values from a formula."""

    plan: Callable[[Setting, Columns, Columns], Plan]
    """With parameters, its tiles have a first axis: the scores, and then those of each pair's null distribution."""
    p_values: Callable[..., np.ndarray]
    """Of scores and their parameters, on the host."""
    has_parameters: bool = True
    """If not, p depends on the size of a score alone, and falls as that rises to 1."""


def _fits_one_tile(setting: Setting, plan: Plan, x: Columns, y: Columns, input_share: float) -> bool:
    memory = setting.bytes_for(1)
    height, width = x.count, y.count
    if plan.column_bytes * (height if y is x else height + width) > memory * input_share:
        return False
    return not plan.pair_bytes or plan.pair_bytes * height * width * batch_count(x, y) <= memory * Share.OUTPUT


def memory_for_one_tile(x: Columns, y: Columns, value_bytes: float, pair_bytes: float) -> float:
    """For a statistic whose temporaries take this much for each value of its input, and for each pair."""
    values = sum(side.count * side.values_per_column for side in distinct(x, y))
    pairs = x.count * y.count * batch_count(x, y)
    return max(value_bytes * values / Share.SCRATCH, pair_bytes * pairs / Share.OUTPUT)


def _blocks(
    setting: Setting, plan: Plan, x: Columns, y: Columns, input_share: float
) -> tuple[list[Block], list[Block]]:
    """The blocks of x and of y that make the largest tiles for which there is room."""
    if _fits_one_tile(setting, plan, x, y, input_share):
        return [(0, x.count)], [(0, y.count)]
    max_columns = setting.bytes_for(input_share) / max(1, plan.column_bytes)
    max_pairs = setting.bytes_for(Share.OUTPUT) / ((plan.pair_bytes + _TILE_BYTES_PER_PAIR) * batch_count(x, y))
    height = min(x.count, max_columns * _X_PART, max(math.sqrt(max_pairs), max_pairs / y.count))
    height = max(1, int(height))
    width = min(max_columns - height, max_pairs / height)
    return blocks_of(x.count, height), blocks_of(y.count, width)


class Statistic(ABC):
    """A statistic with its options. It owns no data: `plan` looks at the columns of each call."""

    requirements: Requirements
    is_symmetric = True
    is_directed = False  # it scores y as a function of x: a pair has two directions, and a negative score is a weak one
    reads_only_order = True  # of a column's values, so that its ties say all there is about its null distribution

    @abstractmethod
    def plan(self, setting: Setting, x: Columns, y: Columns) -> Plan: ...

    def wanted_memory(self, setting: Setting, x: Columns, y: Columns) -> float:
        """The `memory` with which it would take all the columns at once, in the fewest steps."""
        return 0

    def codes(self, setting: Setting, columns: Columns) -> Array | None:
        """For a statistic that cuts numbers into bins, their codes as rows, with −1 for a missing value."""
        return None

    def are_labels(self, setting: Setting, columns: Columns) -> Sequence[bool]:
        """For each of some loaded columns, whether it matters only which of its values are equal."""
        return [False] * columns.count

    def shape_class(self, scores: np.ndarray) -> int:
        """For the standard scores of a near-normal column: a number that it shares with those it may be pooled with."""
        return 0

    def analytic_test(self, setting: Setting, x: Columns, y: Columns) -> AnalyticTest | None:
        """None if no formula gives sound p-values."""
        return None

    def sizes(self, scores: Array) -> Array:
        """What pairs are ranked and tested by."""
        return scores if self.is_directed else abs(scores)

    def __call__(self, setting: Setting, x: Columns, y: Columns) -> Array:
        """The matrix, in the dtype in which it is computed, and with no warning."""
        setting = setting.with_workspace(self.wanted_memory(setting, x, y))
        return _matrix(setting, self.plan(setting, x, y), x, y, lambda values: values)

    def result(self, setting: Setting, x: Columns, y: Columns) -> Array:
        """The matrix for a caller: in the result's dtype, and with a warning of what is undefined."""
        setting = setting.with_workspace(self.wanted_memory(setting, x, y))
        matrix = _matrix(setting, self.plan(setting, x, y), x, y, setting.as_result)
        warn_of_undefined(setting, self.requirements, x, y, matrix)
        return matrix


def filled_tiles(setting: Setting, plan: Plan, x: Columns, y: Columns, input_share: float) -> Iterator[FilledTile]:
    """The tiles of the matrix, or of its upper half if y is x. Prepared columns keep to `input_share` of `memory`."""
    x_blocks, y_blocks = _blocks(setting, plan, x, y, input_share)
    if plan.check and len(x_blocks) + len(y_blocks) > 2:
        for side in distinct(x, y):
            plan.check(side)
    rows = columns = None
    x_prepared = y_prepared = None
    for tile in tiles_of(x_blocks, y_blocks, upper_only=y is x):
        if tile.rows != rows:
            rows = tile.rows
            x_prepared = None  # freed before the next is made
            x_prepared = plan.prepare(x(*rows))
        if not tile.is_diagonal and tile.columns != columns:
            columns = tile.columns
            y_prepared = None
            y_prepared = plan.prepare(y(*columns))
        yield _filled(setting, plan, tile, x_prepared, x_prepared if tile.is_diagonal else y_prepared)


def _filled(setting: Setting, plan: Plan, tile: Tile, x_prepared: Any, y_prepared: Any) -> FilledTile:
    if tile.is_mirrored:
        setting.limits.report(tile.size)
        if plan.measure_both_ways:
            return FilledTile(tile, *plan.measure_both_ways(x_prepared, y_prepared))
    return FilledTile(tile, plan.measure(x_prepared, y_prepared))


def _matrix(setting: Setting, plan: Plan, x: Columns, y: Columns, convert: Callable[[Array], Array]) -> Array:
    input_share = Share.INPUT + Share.INDEX  # a whole matrix needs no index
    if _fits_one_tile(setting, plan, x, y, input_share):
        if plan.is_sorting and x.count == y.count == 1 and x.row_count >= _MIN_THREADED_ROWS:
            prepared = list(setting.backend.map(plan.prepare, distinct(x, y), setting.limits.unreported))
        else:
            prepared = [plan.prepare(side) for side in distinct(x, y)]
        return convert(plan.measure(prepared[0], prepared[-1]))
    tiles = (
        FilledTile(tile, convert(values), None if mirror is None else convert(mirror))
        for tile, values, mirror in filled_tiles(setting, plan, x, y, input_share)
    )
    return assemble(setting.backend, (x.count, y.count), tiles)
