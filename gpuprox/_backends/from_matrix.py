"""Reductions as array code on blocks of the matrix, for a backend that has no kernel for them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job
from gpuprox._backends.segments import merge_groups
from gpuprox._compiler.folds import Folded, transformed
from gpuprox._compiler.reductions import Matrix, Pairs, Within
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import blocks_or_empty
from gpuprox._types import Array

_BYTES_PER_PAIR = 48  # of a block: its value, and the keys, orders and copies that a sort makes


class SortedTopK:
    """A `TopK` that keeps each row's list in order, and sorts it again whenever pairs are added."""

    def __init__(self, backend: Backend, rows_shape: tuple[int, ...], k: int, dtype: str) -> None:
        self.backend = backend
        self.k = k
        self.shape = (*rows_shape, k)
        self.row_count = math.prod(rows_shape)
        self.dtype = getattr(backend.xp, dtype)
        self._lists: tuple[Array, Array] | None = None

    def _as_pairs(self, distances: Array, indices: Array) -> Pairs:
        xp, length = self.backend.xp, distances.shape[-1]
        rows = self.backend.arange(self.row_count * length) // max(1, length)
        return Pairs(rows, xp.reshape(indices, (-1,)), xp.reshape(distances, (-1,)))

    def add(self, pairs: Pairs) -> None:
        xp = self.backend.xp
        together = Pairs.joined(xp, [self._as_pairs(*self.result()), pairs])
        distances, indices, starts = self.backend.sort_pairs(together, self.row_count, Limits())
        first_k = xp.reshape(starts[: self.row_count, None] + self.backend.arange(self.k), (-1,))
        self._lists = (
            xp.reshape(xp.take(distances, first_k), self.shape),
            xp.reshape(xp.take(indices, first_k), self.shape),
        )

    def add_lists(self, distances: Array, indices: Array) -> None:
        if self._lists is None and distances.shape[-1] == self.k:
            self._lists = distances, indices
        else:
            self.add(self._as_pairs(distances, indices))

    def bounds(self) -> Array:
        xp = self.backend.xp
        worst = xp.reshape(self.result()[0][..., -1], (-1,))
        return xp.where(xp.isnan(worst), math.inf, worst)

    def result(self) -> tuple[Array, Array]:
        if self._lists is None:
            xp, device = self.backend.xp, self.backend.device
            distances = xp.full(self.shape, math.nan, dtype=self.dtype, device=device)
            return distances, xp.zeros(self.shape, dtype=self.backend.index_dtype, device=device)
        return self._lists


def _matrix_blocks(backend: Backend, job: Job, columns: int = 1) -> Iterator[tuple[int, Array, Array | None]]:
    """For each block of rows of x: where it starts, its matrix and, in a self-join, a mask of the pairs to skip.

    A block leaves room for so many `columns` of work on each pair.
    """
    row_bytes = _BYTES_PER_PAIR * max(1, columns * job.y.count * math.prod(job.batch_shape))
    for start, stop in blocks_or_empty(job.x.count, backend.block_bytes(job.limits) / row_bytes):
        skipped = None
        if job.diagonal is not None:
            skipped = backend.arange(start + job.diagonal, stop + job.diagonal)[:, None] == backend.arange(job.y.count)
        yield start, backend.run(job.block((start, stop)), Matrix()), skipped


def nearest(backend: Backend, job: Job, k: int) -> tuple[Array, Array]:
    """Lists for `TopK.add_lists`. They are shorter than k if y is."""
    xp = backend.xp
    distances, indices = [], []
    for _, matrix, skipped in _matrix_blocks(backend, job):
        if skipped is not None:
            matrix = xp.where(skipped, math.nan, matrix)
        order = xp.argsort(matrix, axis=-1, stable=True)[..., : min(k, job.y.count)]
        indices.append(xp.asarray(order, copy=True))  # a view would keep the whole order alive
        distances.append(xp.take_along_axis(matrix, order, axis=-1))
    return xp.concat(distances, axis=-2), xp.concat(indices, axis=-2)


def within(backend: Backend, job: Job, reduction: Within) -> Pairs:
    xp = backend.xp
    found = []
    for start, matrix, skipped in _matrix_blocks(backend, job):
        is_within = matrix <= reduction.bounds[start : start + matrix.shape[0]][:, None]
        if skipped is not None:
            is_within = is_within & ~skipped
        i, j = xp.nonzero(is_within)
        reduction.counter.add(i.shape[0])
        found.append(Pairs(i + start, j, matrix[is_within]))
    return Pairs.joined(xp, found)


def fold(backend: Backend, job: Job, folded: Folded) -> Array:
    """Each term has a state of its own, and these are merged."""
    xp, fold = backend.xp, folded.fold
    job = job._replace(program=transformed(job.program, folded.transform))
    sizes = np.array(folded.group_sizes(job.y.count))

    def by_row_of_y(matrix: Array) -> Array:
        """Of shape (..., m, 1, n), in the order of the groups."""
        if folded.order is not None:
            matrix = xp.take(matrix, folded.order, axis=matrix.ndim - 1)
        return matrix.mT[..., :, None, :]

    results = []
    for _, matrix, skipped in _matrix_blocks(backend, job, folded.columns):
        if skipped is not None:  # before the product too, or an infinite transform there would spoil gradients
            matrix = xp.where(skipped, 0.0, matrix)
        terms = by_row_of_y(matrix)
        with np.errstate(all="ignore"):
            state = fold.state_of(xp, terms if folded.values is None else terms * folded.values[..., None])
            if skipped is not None:
                state = tuple(xp.where(by_row_of_y(skipped), init, part) for init, part in zip(fold.init, state))
            results.append(fold.finish(xp, merge_groups(backend, fold, state, sizes)))
    return xp.concat(results, axis=-1)
