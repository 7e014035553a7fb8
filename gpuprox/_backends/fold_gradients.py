"""The gradients of a fold, by the CPU or CUDA backend. Blocks of the matrix are measured again, and none is kept."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.gradients import Gradients, Wanted, pull_back
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.derivatives import COTANGENT, RESULT, Path, adjoints
from gpuprox._compiler.folds import DISTANCE, Folded
from gpuprox._compiler.graph import Node, node, replaced
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_LIVE_ARRAYS = 8  # of a block's size


class _Block(NamedTuple):
    """Some pairs, with the rows of y in the order of their groups."""

    x_rows: slice
    y_rows: slice
    job: Job
    distances: Array  # NaN for a row's pair with itself
    transformed: Array  # and so is this


@lru_cache(maxsize=1024)
def _of_pair_operands(transform: Node, dtype: str) -> Program:
    return Program([replaced(transform, {DISTANCE: RESULT})], dtype, dtype)


@lru_cache(maxsize=1024)
def _adjoint_programs(transform: Program, scalars: tuple[str, ...]) -> dict[Node, Program]:
    """From the cotangent of a transformed distance, those of the distance and of these scalars."""
    leaves = {RESULT, *(node("scalar", value=name) for name in scalars)}
    found = adjoints(transform.outputs[0], COTANGENT, leaves, Path.GUARDED)
    return {leaf: transform.with_outputs(adjoint) for leaf, adjoint in found.items()}


class _FoldPullBack:
    """Owns the gradients of one fold, in float64, while blocks of its pairs add to them."""

    def __init__(self, backend: Backend, job: Job, folded: Folded, wanted: Wanted, wants_values: bool) -> None:
        self.backend = backend
        self.xp = xp = backend.xp
        self.folded = folded
        self.dtype = dtype = job.program.compute_dtype
        self.order = backend.arange(job.y.count) if folded.order is None else folded.order
        sizes = folded.group_sizes(job.y.count)
        self.groups = xp.asarray(np.repeat(np.arange(len(sizes)), sizes))
        self.job = job._replace(program=Program(job.program.outputs, dtype, job.program.storage_dtype))
        self.transform = _of_pair_operands(folded.transform, dtype)
        self.adjoint_programs = _adjoint_programs(self.transform, wanted.scalars)
        self.wanted = wanted._replace(scalars=tuple(set(wanted.scalars) - set(self.transform.scalar_names)))

        def zeros(like: Array, is_wanted: bool) -> Array | None:
            return xp.zeros(like.shape, dtype="float64") if is_wanted else None

        self.values = zeros(folded.values, wants_values)
        self.gradients = Gradients(
            zeros(job.x.values, wanted.x),
            zeros(job.y.values, wanted.y),
            zeros(job.column_operands, wanted.column_operands),
            {name: xp.zeros((), dtype="float64") for name in wanted.scalars},
        )

    def blocks(self, columns: int) -> Iterator[_Block]:
        """Square ones where the rows allow it, so that few rows' gradients are added for each pair."""
        job = self.job
        pair_bytes = _LIVE_ARRAYS * np.dtype(self.dtype).itemsize * columns * math.prod(job.batch_shape)
        pairs = self.backend.block_bytes(job.limits) / pair_bytes
        length = min(job.y.count, max(math.sqrt(pairs), pairs / job.x.count))
        for y_block in blocks_of(job.y.count, length):
            listed = self.order[slice(*y_block)]
            y = job.y.take(self.xp, listed)
            for x_block in blocks_of(job.x.count, pairs / length):
                block_job = job._replace(x=job.x.block(*x_block), y=y, is_symmetric=False, diagonal=None)
                distances = transformed = self.backend.run(block_job, Matrix())
                if self.folded.transform is not DISTANCE:
                    transformed = self._of_each_pair(self.transform, distances, distances)
                if job.diagonal is not None:
                    is_skipped = (self.backend.arange(*x_block) + job.diagonal)[:, None] == listed
                    for array in (distances, transformed):
                        self.xp.copyto(array, math.nan, where=is_skipped)
                yield _Block(slice(*x_block), slice(*y_block), block_job, distances, transformed)

    def _of_each_pair(self, program: Program, cotangent: Array, distances: Array) -> Array:
        """Run a program that reads no row."""
        operands = tuple(array.reshape(1, -1, array.shape[-1]) for array in (cotangent, distances))
        x, y = (Rows(self.xp.zeros((1, count, 1), dtype=self.dtype)) for count in operands[0].shape[1:])
        job = Job(program, x, y, None, self.job.scalars, self.job.limits, pair_operands=operands)
        return self.backend.run(job, Matrix()).reshape(distances.shape)

    def _for_each_term(self, array: Array, block: _Block) -> Array:
        """An array of the result's shape, as (..., columns, n, m) for the terms of a block. It may broadcast."""
        by_group = self.xp.moveaxis(array[..., block.x_rows], -3, -1)
        return by_group if self.folded.sizes is None else self.xp.take(by_group, self.groups[block.y_rows], axis=-1)

    def _values(self, block: _Block) -> Array:
        """Of shape (columns, 1, m)."""
        assert self.folded.values is not None
        return self.folded.values[block.y_rows].T[:, None, :]

    def _slopes(self, block: _Block, result: Array) -> Array:
        """Of the result by each term. A term that is NaN, or whose result is, has none."""
        assert self.folded.fold.slope
        terms = block.transformed[..., None, :, :]
        if self.folded.values is not None:
            terms = terms * self._values(block)
        return self._without_nan(self.folded.fold.slope(self.xp, terms, self._for_each_term(result, block)))

    def _zero_where_nan(self, array: Array, marks: Array) -> Array:
        """Most blocks have no NaN, which a sum shows in less time than a mask."""
        return self.xp.where(self.xp.isnan(marks), 0, array) if math.isnan(marks.sum()) else array

    def _without_nan(self, array: Array) -> Array:
        return self._zero_where_nan(array, array)

    def tie_counts(self, result: Array) -> Array:
        """How many terms account for each result, or 1 if none does."""
        xp = self.xp
        counts = xp.zeros(result.shape, dtype="int32")
        for block in self.blocks(self.folded.columns):
            *batch, column, i, j = xp.nonzero(self._slopes(block, result))
            xp.add.at(counts, (*batch, self.groups[block.y_rows][j], column, block.x_rows.start + i), 1)
        return xp.maximum(counts, 1).astype(self.dtype)

    def add_all(self, result: Array, cotangent: Array) -> None:
        folded = self.folded
        is_product = folded.fold.slope is None and folded.sizes is None and folded.values is not None
        for block in self.blocks(1 if is_product else folded.columns):
            if is_product:
                self._through_distances(block, self._through_product(block, cotangent))
            else:
                self._through_distances(block, self._through_terms(block, result, cotangent))

    def _through_product(self, block: _Block, cotangent: Array) -> Array:
        """As `_through_terms`, for a matrix times the values."""
        of_rows = cotangent[..., 0, :, block.x_rows]
        if self.values is not None:
            self._add_to_values(block, of_rows @ self._without_nan(block.transformed))
        left, right = of_rows.swapaxes(-1, -2), self._values(block)[:, 0, :]
        return left * right if len(right) == 1 else left @ right  # NumPy's `@` is slow for an outer product

    def _through_terms(self, block: _Block, result: Array, cotangent: Array) -> Array:
        """Add to the gradient of the values, and give the cotangent of the transformed distances."""
        of_terms = self._for_each_term(cotangent, block)
        if self.folded.fold.slope:
            of_terms = of_terms * self._slopes(block, result)
        if self.values is not None:
            products = self._without_nan(of_terms * block.transformed[..., None, :, :])
            self._add_to_values(block, products.sum(axis=-2, dtype="float64"))
        if self.folded.values is None:
            return of_terms[..., 0, :, :]
        return (of_terms * self._values(block)).sum(axis=-3)

    def _add_to_values(self, block: _Block, by_column: Array) -> None:
        assert self.values is not None
        self.values[block.y_rows] += by_column.reshape(-1, *by_column.shape[-2:]).sum(axis=0).T

    def _through_distances(self, block: _Block, cotangent: Array) -> None:
        if self.folded.transform is DISTANCE:
            self._through_rows(block, cotangent)
            return
        cotangent = self.xp.broadcast_to(self._zero_where_nan(cotangent, block.transformed), block.distances.shape)
        cotangent = self.xp.ascontiguousarray(cotangent)
        for leaf, program in self.adjoint_programs.items():
            adjoint = self._of_each_pair(program, cotangent, block.distances)
            if leaf is RESULT:
                self._through_rows(block, adjoint)
            else:
                self.gradients.scalars[leaf.value] += adjoint.sum(dtype="float64")

    def _through_rows(self, block: _Block, cotangent: Array) -> None:
        if not any(self.wanted):
            return
        total = self.gradients
        part = pull_back(self.backend, block.job, Matrix, block.distances, cotangent, self.wanted)
        if total.x is not None:
            total.x[..., block.x_rows, :] += part.x
        if total.y is not None:
            total.y[..., self.order[block.y_rows], :] += part.y
        if total.column_operands is not None:
            total.column_operands[...] += part.column_operands
        for name, gradient in part.scalars.items():
            total.scalars[name] += gradient


def pull_back_fold(
    backend: Backend, job: Job, folded: Folded, result: Array, cotangent: Array, wanted: Wanted, wants_values: bool
) -> tuple[Gradients, Array | None]:
    """The gradients of Σ cotangent · result, for the job's operands and for the values. A NaN term adds nothing."""
    work = _FoldPullBack(backend, job, folded, wanted, wants_values)
    cotangent = backend.xp.broadcast_to(cotangent, result.shape)
    with np.errstate(all="ignore"):
        if folded.fold.has_ties:
            cotangent = cotangent / work.tie_counts(result)
        work.add_all(result, cotangent)
    return work.gradients, work.values
