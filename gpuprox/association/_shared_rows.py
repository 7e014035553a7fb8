"""How many rows each pair of columns shares, and the t-test of a correlation on so many."""

from __future__ import annotations

from functools import partial
from typing import Any

from gpuprox._numerics.tails import correlation_tail
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.association._statistic import AnalyticTest, Plan, Statistic
from gpuprox.association._variables import Columns, Setting, has_rows_to_omit, loaded_blocks

_BYTES_PER_MARK = 8  # as a float, in the product that counts shared rows
_BYTES_PER_TESTED_PAIR = 80  # its count of rows and its p-value, with their copies


def shared_row_counts(setting: Setting, x: Array, y: Array) -> Array:
    """From masks of the values that are present, with a row for each variable."""

    def marks(is_present: Array, start: int, stop: int) -> Array:
        return setting.xp.astype(is_present[:, start:stop], setting.widest_float)

    max_rows = setting.backend.block_bytes(setting.limits) / (_BYTES_PER_MARK * (x.shape[0] + y.shape[0]))
    return sum(marks(x, *block) @ marks(y, *block).mT for block in blocks_of(x.shape[1], max_rows))


def _plan_with_counts(statistic: Statistic, setting: Setting, x: Columns, y: Columns) -> Plan:
    xp = setting.xp
    plan = statistic.plan(setting, x, y)

    def prepare(columns: Columns) -> tuple[Any, Array]:
        masks = [~xp.isnan(block.values).mT for block in loaded_blocks(setting, columns, bytes_per_value=2)]
        return plan.prepare(columns), xp.concat(masks)

    def measure(a: tuple[Any, Array], b: tuple[Any, Array]) -> Array:
        scores = xp.astype(plan.measure(a[0], b[0]), setting.widest_float, copy=False)
        return xp.stack([scores, shared_row_counts(setting, a[1], b[1])])

    return Plan(prepare, measure, plan.column_bytes + x.row_count, plan.pair_bytes + _BYTES_PER_TESTED_PAIR)


def t_test(statistic: Statistic, setting: Setting, x: Columns, y: Columns) -> AnalyticTest:
    if has_rows_to_omit(setting, x, y):
        return AnalyticTest(partial(_plan_with_counts, statistic), correlation_tail)
    return AnalyticTest(statistic.plan, partial(correlation_tail, n=x.row_count), has_parameters=False)
