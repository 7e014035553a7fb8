"""Split a count of rows into blocks. A block is a range of rows, as (start, stop)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

Block = tuple[int, int]


def blocks_of(count: int, size: float) -> list[Block]:
    """Consecutive blocks that cover `count` rows, each of at most `size` and at least one. `size` may be infinite."""
    if size == math.inf and count:  # `range` would fix a count that a compiler keeps symbolic
        return [(0, count)]
    step = max(1, int(min(size, count)))
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def blocks_or_empty(count: int, size: float) -> list[Block]:
    """As `blocks_of`, but no rows give one empty block, so that a result still gets its shape and dtype."""
    return blocks_of(count, size) or [(0, 0)]


def blocks_by_work(work: np.ndarray, size: float) -> list[Block]:
    """Consecutive blocks of items that each hold about `size` of work, or one item."""
    block_numbers = (np.cumsum(work) - 1) // size
    starts = np.flatnonzero(np.diff(block_numbers, prepend=-1)).tolist()
    return list(zip(starts, [*starts[1:], len(work)]))


def block_of_each_row(xp: Any, starts: Any, count: int) -> Any:
    """For each of `count` rows, the number of its block. Block k has the rows from `starts[k]` to `starts[k + 1]`."""
    if isinstance(starts, np.ndarray):  # several times as quick, but not every library can repeat by an array
        return np.arange(len(starts) - 1).repeat(np.diff(starts))
    return xp.searchsorted(starts, xp.arange(count, dtype=starts.dtype, device=starts.device), side="right") - 1


def rows_of_blocks(xp: Any, starts: Any, ends_when_joined: Any) -> tuple[Any, Any]:
    """The rows of blocks that start anywhere, one block after another: the number of each one's block, and the row.

    `ends_when_joined` is the running total of the blocks' lengths, from 0.
    """
    blocks = block_of_each_row(xp, ends_when_joined, int(ends_when_joined[-1]))
    return blocks, xp.arange(len(blocks)) + (starts - ends_when_joined[:-1])[blocks]
