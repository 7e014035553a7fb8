"""The arguments that every kernel takes. The host packs them as numbers, and a kernel reads them as `Value`s.

An array stands as its address, or as 0 if there is none.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._types import Array

_CACHE_LINE = 64


class JobArguments(NamedTuple):
    """What stays the same through a job. The program's scalars follow it, as doubles."""

    x: Any  # for sparse rows, the address of the addresses of `data`, `indices` and `indptr`
    x_stats: Any
    x_stat_count: Any
    x_count: Any
    x_index: Any
    y: Any
    y_stats: Any
    y_stat_count: Any
    y_count: Any
    y_index: Any
    width: Any
    column_operands: Any
    column_operand_count: Any
    batch_table: Any
    diagonal: Any
    pair_table: Any  # for each pair operand, its address and its steps along batch, i and j


class Step(NamedTuple):
    """What one call of a kernel does: ranges of batches, of rows of x and of rows of y, and where results go."""

    batch_start: Any
    batch_stop: Any
    x_start: Any
    x_stop: Any
    y_start: Any = 0
    y_stop: Any = 0
    out: Any = 0
    out_row_stride: Any = 0
    out_batch_stride: Any = 0
    out_stats: Any = 0
    mirrors: Any = 0  # whether to compute only the upper half of a matrix, and copy it to the lower
    # For a search.
    out_i: Any = 0
    out_j: Any = 0
    k: Any = 0
    bounds: Any = 0
    pair_count: Any = 0
    capacity: Any = 0  # of the list of pairs
    tree: Any = 0  # its table of levels
    tree_top: Any = 0  # the number of its last level
    queries_are_rows: Any = 0  # whether they are those of the tree, in its order
    # For a fold.
    fold: Any = 0  # its `FoldArguments`


class Scratch(NamedTuple):
    """A thread's own space, which holds a block of rows of y in the layout that the kernel wants."""

    address: Any
    y_block_rows: Any


pack_step = struct.Struct(f"{len(Step._fields)}q").pack


def pack_job(arguments: JobArguments, scalars: Sequence[float]) -> bytes:
    return struct.pack(f"{len(arguments)}q{len(scalars)}d", *arguments, *scalars)


def address(array: Array | None) -> int:
    if array is None:
        return 0
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # a quarter of the time of `.ctypes`
    except (TypeError, ValueError):  # it is read-only, strided or empty
        return array.ctypes.data


class AlignedSpace:
    """Owns some bytes, whose `address` is the start of a cache line."""

    def __init__(self, size: int, zeroed: bool = True) -> None:
        self._size = size
        self._bytes = (np.zeros if zeroed else np.empty)(size + _CACHE_LINE, np.uint8)
        start = address(self._bytes)
        self._skipped = -start % _CACHE_LINE
        self.address = start + self._skipped

    def view(self, dtype: Any) -> np.ndarray:
        return self._bytes[self._skipped : self._skipped + self._size].view(dtype)
