"""The CPU backend: jobs on NumPy arrays, as SIMD kernels that LLVM compiles for the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from gpuprox._backends.base import HOST_TUNING, Backend, TreeTuning, Tuning
from gpuprox._backends.cpu import folds, functions, reductions, sorting, target, threads, tree_launch
from gpuprox._backends.cpu.byte_products import ByteProducts, byte_products
from gpuprox._backends.cpu.heaps import HeapTopK
from gpuprox._backends.cpu.launch import MAX_PANEL_WIDTH, Launch
from gpuprox._backends.cpu.sparse import SparseLaunch
from gpuprox._backends.cpu.threads import at_most_threads
from gpuprox._backends.cpu.transpose import is_worth_transposing, transposed_copy
from gpuprox._backends.job import Job, Rows
from gpuprox._backends.tree import FAN_OUT, NearestInTree, Tree, WithinInTree
from gpuprox._compiler.folds import Folded
from gpuprox._compiler.loops import Jobs, Loop
from gpuprox._compiler.reductions import (
    Condensed,
    Matrix,
    Nearest,
    Paired,
    Pairs,
    Reduction,
    SumOverY,
    TopK,
    Within,
)
from gpuprox._inputs.forking import no_fork
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.process import free_host_bytes
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array

_RESULTS_PER_THREAD = 4  # that `map` holds at a time


@cache
def _tuning(products: ByteProducts) -> Tuning:
    return HOST_TUNING._replace(
        min_guessed_k=24,
        trees=TreeTuning(
            leaf_rows=FAN_OUT,
            subtree_rows=2**15,
            min_ordered_rows=2**14,  # a smaller tree stays in the cache, and fewer queries share few leaves
            min_terms=0,
            build_terms=5e7,
            build_terms_per_row=8000,
            reading_cost=2.9,
            entry_terms=4000,
            pair_cost=4,
        ),
        reads_values_freely=True,
        y_byte_offset=products.y_byte_offset,
        max_x_byte=products.max_x_byte,
        # Narrower rows are as quickly measured as screened, and wider ones are not transposed into panels.
        screened_widths=range(12, MAX_PANEL_WIDTH + 1) if products.pair_cost < 1 else range(0),
        min_screened_queries=products.min_queries,
        screened_pair_cost=products.pair_cost,
        max_kernel_product_width=4096,  # beyond this, BLAS makes better use of the cache
        max_cached_product_columns=48,  # BLAS takes so narrow a product on one thread
        max_kernel_projection_axes=32,
        ranks_by_table=True,
        max_popcount_cells=600,
        max_histogram_pairs=63,  # each takes several calls
        min_counted_pairs=64,
    )


def _launch(job: Job) -> Launch:
    return SparseLaunch(job) if job.x.is_sparse else Launch(job)


def _run_loop(loop: Loop, jobs: Jobs, scratch_size: int, arguments: Sequence[Any], limits: Limits) -> Array:
    with no_fork:  # Numba is slow to import, and functions between rows never need it
        from gpuprox._backends.cpu.loops import run_loop

    return run_loop(loop, jobs, scratch_size, arguments, limits)


class Cpu(Backend):
    def __init__(self) -> None:
        self.xp = np
        self.device = "cpu"
        self.index_dtype = np.intp
        self.run_loop = _run_loop

    @property
    def tuning(self) -> Tuning:
        return _tuning(byte_products(target.host()))

    def supports(self, op: str) -> bool:
        return functions.can_lower(op)

    def run(self, job: Job, reduction: Reduction[Any]) -> Any:
        match reduction:
            case NearestInTree():
                return tree_launch.nearest(job, reduction)
            case WithinInTree():
                return tree_launch.within(job, reduction)
        launch = _launch(job)
        match reduction:
            case Matrix(out):
                return reductions.matrix(launch, out)
            case Condensed(out):
                return reductions.condensed(launch, out)
            case Paired():
                return launch.listed_pairs()
            case SumOverY(is_paired):
                return launch.sum_over_y(is_paired)
            case Nearest(HeapTopK() as best):
                return reductions.nearest(launch, best)
            case Within():
                return reductions.within(launch, reduction)
            case Folded():
                return folds.fold(self, launch, reduction)
        raise NotImplementedError(f"the CPU backend has no reduction {reduction!r}")

    def map_rows(self, job: Job) -> Rows:
        return _launch(job).map_rows()

    def map_to_bytes(self, job: Job) -> Rows:
        width = job.x.width
        out = np.empty((job.x_count, -(-width // 4) * 4), np.int8)
        out[:, width:] = 0
        return Rows(out.view(np.int32), Launch(job).map_rows(out).stats)

    def stored_tree(self, tree: Tree, width: int) -> tree_launch.PanelTree:
        return tree_launch.PanelTree(tree, width)

    def top_k(self, rows_shape: tuple[int, ...], k: int, dtype: str) -> TopK:
        return HeapTopK(rows_shape, k, dtype)

    def free_bytes(self) -> float:
        return free_host_bytes()

    def scope(self, threads: int | None = None) -> AbstractContextManager[Any]:
        return at_most_threads(threads) if threads else nullcontext()

    def for_each[Item](self, function: Callable[[Item], Any], items: Sequence[Item], limits: Limits) -> None:
        def work(_: int, item: Item) -> None:
            function(item)

        threads.run(work, [[item] for item in items], limits)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], limits: Limits
    ) -> Iterator[Result]:
        results: dict[int, Result] = {}

        def compute(k: int) -> None:
            results[k] = function(items[k])

        for block in blocks_of(len(items), _RESULTS_PER_THREAD * threads.thread_count(limits)):
            self.for_each(compute, range(*block), limits)
            yield from map(results.pop, range(*block))

    def map_blocks(
        self, function: Callable[[Array], Array], array: Array, blocks: Sequence[Block], limits: Limits
    ) -> Array:
        """The threads write to the result themselves, while each block is still in their cache."""
        first = function(array[..., : blocks[0][1], :])
        if len(blocks) == 1:
            return first
        out = np.empty((*first.shape[:-2], array.shape[-2], first.shape[-1]), first.dtype)

        def fill(block: Block) -> None:
            rows = slice(*block)
            out[..., rows, :] = function(array[..., rows, :]) if rows.start else first

        self.for_each(fill, blocks, limits)
        return out

    def contiguous(self, array: Array, dtype: str) -> Array:
        if array.dtype == dtype and array.flags.c_contiguous:
            return array
        if array.flags.f_contiguous and is_worth_transposing(array.T):
            array = transposed_copy(array.T)
        with np.errstate(over="ignore"):
            return array.astype(dtype, order="C", copy=False)

    def transposed(self, array: Array) -> Array:
        """In C order."""
        return transposed_copy(array) if is_worth_transposing(array) else np.ascontiguousarray(array.mT)

    def unsort(self, values: Array, order: Array) -> Array:
        out = np.empty_like(values, order="C")
        row_starts = order.shape[-1] * np.arange(math.prod(order.shape[:-1])).reshape(*order.shape[:-1], 1)
        out.reshape(-1)[order + row_starts] = values  # twice as quick as put_along_axis
        return out

    def partitioned(self, keys: Array, count: int) -> Array:
        keys.partition(count, axis=-1)
        return keys

    def sort_pairs(self, pairs: Pairs, row_count: int, limits: Limits) -> tuple[Array, Array, Array]:
        return sorting.sort_pairs(pairs, row_count, limits)
