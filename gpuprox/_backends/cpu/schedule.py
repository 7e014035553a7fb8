"""Split a job into steps: enough to keep every thread busy, each short enough for Ctrl-C."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuprox._ranges import Block, blocks_of

# Work is counted in vector instructions.
MIN_STEP_WORK = 1e6  # takes about as long as waking a thread
MAX_STEP_WORK = 3e8  # about 50 ms
_STEPS_PER_THREAD = 4

# Rows of x that are measured, and mirrored, together: whole tiles of any height, and whole cache lines.
X_BLOCK_ROWS = 48
# Each step transposes its rows of y anew, so it should have enough rows of x to pay for that.
_TRANSPOSING_IN_ROWS = 6
_MIN_STEP_ROWS = 4 * X_BLOCK_ROWS
_AMPLE_STEP_ROWS = 32 * X_BLOCK_ROWS


class Split(NamedTuple):
    """A task takes a block of batches, a block of x, and one group of blocks of y. Each block of y is a step."""

    batch_blocks: list[Block]
    x_blocks: list[Block]
    y_groups: list[list[Block]]


def _rounded_up(size: float, unit: int) -> int:
    return unit * max(1, math.ceil(size / unit))


def step_work(total_work: float, threads: int) -> float:
    steps = threads * _STEPS_PER_THREAD if threads > 1 else 1
    return min(max(total_work / steps, MIN_STEP_WORK), MAX_STEP_WORK)


def split_pairs(batches: int, n: int, m: int, pair_work: float, x_unit: int, y_unit: int, threads: int) -> Split:
    """Prefer whole batches, then blocks of x. The rows of y are shared out only if those of x are few."""
    batch_work = (n + _TRANSPOSING_IN_ROWS) * m * pair_work
    work = step_work(batches * batch_work, threads)
    if batch_work <= work:
        return Split(blocks_of(batches, work // batch_work), [(0, n)], [[(0, m)]])

    even_share = batches * n / (threads * _STEPS_PER_THREAD)
    step_rows = max(_MIN_STEP_ROWS, n * work / batch_work, min(even_share, _AMPLE_STEP_ROWS))
    x_block_count = math.ceil(n / step_rows)
    if x_block_count > threads:
        x_block_count = _rounded_up(x_block_count, threads)
    x_blocks = blocks_of(n, _rounded_up(n / x_block_count, x_unit))

    y_blocks = blocks_of(m, _rounded_up(MAX_STEP_WORK / (x_blocks[0][1] * pair_work), y_unit))
    group_count = math.ceil(2 * threads / (batches * len(x_blocks))) if threads > 1 else 1
    if len(y_blocks) < group_count:
        y_blocks = blocks_of(m, _rounded_up(m / group_count, y_unit))
    y_groups = [y_blocks[k::group_count] for k in range(min(group_count, len(y_blocks)))]
    return Split(blocks_of(batches, 1), x_blocks, y_groups)


def split_list(batches: int, count: int, item_work: float, threads: int) -> list[tuple[Block, Block]]:
    """Steps over `count` items in each batch, as a block of batches and a block of items."""
    items = step_work(batches * count * item_work, threads) / item_work
    batch_blocks = blocks_of(batches, items // max(count, 1))
    item_blocks = blocks_of(count, _rounded_up(items, 16))  # whole vectors
    return [(batch_block, item_block) for batch_block in batch_blocks for item_block in item_blocks]
