"""Sparse rows on a GPU: compute their statistics, and measure all pairs through an inverted index of y.

cuSPARSE's products know only a·b and promise no order of addition, so the index is our own: see `sparse_kernels.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuprox._backends.cuda import arguments, sparse_kernels, tuning
from gpuprox._backends.cuda.device import MAX_LAUNCH_WORK, Device
from gpuprox._backends.cuda.intrinsics import WARP
from gpuprox._backends.cuda.sparse_kernels import ROW_THREADS, TAG_BITS
from gpuprox._backends.cuda.sparse_lower import split
from gpuprox._backends.cuda.stores import Store
from gpuprox._backends.job import Job, Rows
from gpuprox._inputs.limits import Share
from gpuprox._ranges import Block, blocks_by_work, blocks_of
from gpuprox._types import Array

# At least, unless each column has its own bucket. On average a look-up then meets at most one entry of another column.
_BUCKETS_PER_ENTRY = 1
_MIN_BUCKET_BITS = 11  # with the next, this keeps the tiles of an index below the limit of a grid's second axis
_MAX_INDEX_BYTES = 2**29  # and this keeps its offsets within 32 bits
_BYTES_PER_BUCKET = 8  # its count and its start
_BYTES_PER_KEY = 4
_FINISH_WORK = 64  # instructions for each pair
_WORK_PER_ENTRY = 32  # instructions for each stored value of a pair's row of y, if many are shared or must be merged

Fields = Mapping[str, Any]


def row_arguments(gpu: Device, job: Job, fields: Fields) -> dict[str, Any]:
    """The rows that the job takes, in its order, with their statistics. `fields` are the job's other arguments."""
    program = job.program

    def arguments_of(rows: Rows, index: Array | None) -> dict[str, Array]:
        csr = rows.values
        starts, stops = csr.indptr[:-1], csr.indptr[1:]
        if index is not None:
            starts, stops = starts[index], stops[index]
        stats = cupy.empty((len(split(program).row_stats.outputs), len(starts)), program.compute_dtype)
        if rows.stats is not None:
            stats[: rows.stat_count] = (rows.stats if index is None else rows.stats[index]).T
        arrays = {"": csr.data, "_indices": csr.indices, "_starts": starts, "_stops": stops, "_stats": stats}
        if len(starts):
            packed = arguments.pack(program, {**fields, **_named("x", arrays), "n": len(starts)}, job.scalars)
            gpu.launch(sparse_kernels.row_stats(program), (-(-len(starts) // ROW_THREADS),), ROW_THREADS, [packed])
        return arrays

    x = arguments_of(job.x, job.x_index)
    y = x if job.y is job.x and job.y_index is job.x_index else arguments_of(job.y, job.y_index)
    return _named("x", x) | _named("y", y) | {"n": job.x_count, "m": job.y_count}


def _named(name: str, arrays: Fields) -> dict[str, Any]:
    return {name + suffix: array for suffix, array in arrays.items()}


class IndexPlan(NamedTuple):
    """How y is cut into tiles, and the tiles into blocks whose index keeps to `memory`."""

    tile_rows: int
    bucket_bits: int
    tile_entries: np.ndarray  # the stored values in each tile
    tile_blocks: list[Block]


def _bucket_bits(width: int, mean_tile_entries: float) -> int:
    column_bits = (width - 1).bit_length()
    wanted_bits = int(_BUCKETS_PER_ENTRY * mean_tile_entries).bit_length()
    return max(min(wanted_bits, column_bits), column_bits - TAG_BITS, _MIN_BUCKET_BITS)


def plan_index(gpu: Device, job: Job, fields: Fields) -> IndexPlan | None:
    """None if the rows must be merged: the measure does not split, the queries are few, or one tile does not fit."""
    if job.x.count < tuning.MIN_INDEXED_QUERIES or not split(job.program).can_scatter:
        return None
    tile_rows = sparse_kernels.tile_rows_of(job.program)
    entries_so_far = cupy.cumsum(fields["y_stops"] - fields["y_starts"])
    at_tile_ends = cupy.concatenate([entries_so_far[tile_rows - 1 : -1 : tile_rows], entries_so_far[-1:]])
    tile_entries = np.diff(gpu.download(at_tile_ends), prepend=0)
    bucket_bits = _bucket_bits(job.y.width, tile_entries.mean())
    entry_bytes = _BYTES_PER_KEY + np.dtype(job.program.compute_dtype).itemsize
    tile_bytes = entry_bytes * tile_entries + (_BYTES_PER_BUCKET << bucket_bits)

    # A block may pass its size by one tile.
    largest = int(tile_bytes.max())
    wanted = min(int(tile_bytes.sum()) + largest, _MAX_INDEX_BYTES)
    allowed = gpu.workspace_bytes(job.limits, wanted, Share.INDEX)
    if allowed <= largest:
        return None
    return IndexPlan(tile_rows, bucket_bits, tile_entries, blocks_by_work(tile_bytes, allowed - largest))


def _build_index(gpu: Device, job: Job, plan: IndexPlan, tiles: Block, fields: Fields) -> dict[str, Any]:
    """The fields that describe the inverted index of these tiles."""
    first_tile, tile_stop = tiles
    tile_count = tile_stop - first_tile
    entry_count = int(plan.tile_entries[first_tile:tile_stop].sum())
    index = {
        "index_first_row": first_tile * plan.tile_rows,
        "index_bucket_bits": plan.bucket_bits,
        "index_starts": cupy.zeros((tile_count << plan.bucket_bits) + 1, "int32"),
        "index_keys": cupy.empty(entry_count, "int32"),
        "index_values": cupy.empty(entry_count, job.program.compute_dtype),
    }

    def visit_entries(only_counts: bool) -> None:
        source = sparse_kernels.index_entries(job.program, plan.tile_rows, only_counts)
        grid = plan.tile_rows * WARP // ROW_THREADS, tile_count
        gpu.launch(source, grid, ROW_THREADS, [arguments.pack(job.program, {**fields, **index}, job.scalars)])

    visit_entries(only_counts=True)
    index["index_starts"] = cupy.cumsum(index["index_starts"], dtype="int32")
    visit_entries(only_counts=False)
    return index


def all_pairs(gpu: Device, job: Job, plan: IndexPlan, store: Store, fields: Fields) -> None:
    """Call `store` for each pair, in launches that are short enough for Ctrl-C."""
    for tiles in plan.tile_blocks:
        _pairs_of_tiles(gpu, job, plan, tiles, store, fields)


def _pairs_of_tiles(gpu: Device, job: Job, plan: IndexPlan, tiles: Block, store: Store, fields: Fields) -> None:
    first_tile, tile_stop = tiles
    source = sparse_kernels.overlapping_pairs(job.program, plan.tile_rows, store)
    index = _build_index(gpu, job, plan, tiles, fields)
    y_rows = min(tile_stop * plan.tile_rows, job.y_count) - index["index_first_row"]
    query_work = _FINISH_WORK * y_rows + _WORK_PER_ENTRY * index["index_keys"].size
    x_blocks = blocks_of(job.x.count, MAX_LAUNCH_WORK / query_work)
    must_wait = len(x_blocks) * len(plan.tile_blocks) > 1 or job.limits.on_progress
    for first_row, row_stop in x_blocks:
        packed = arguments.pack(job.program, {**fields, **index, "first_row": first_row}, job.scalars)
        gpu.launch(source, (row_stop - first_row, tile_stop - first_tile), WARP, [packed])
        if must_wait:
            gpu.wait()
        job.limits.report((row_stop - first_row) * y_rows)
