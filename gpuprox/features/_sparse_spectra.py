"""The leading singular vectors of a CSR matrix, which is centred implicitly so that it stays sparse.

Subtracting the mean after a product cancels digits wherever a column's mean exceeds its standard deviation. Such a
column is more than half full, so it is held dense and shifted before the product, at little cost in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from gpuprox._inputs.integers import exceeds_float64
from gpuprox._numerics.exact import difference
from gpuprox._ranges import Block, blocks_or_empty
from gpuprox._types import Array, Namespace
from gpuprox.association._variables import Setting
from gpuprox.features._centre import Centre
from gpuprox.features._finite import refuse_nan_and_inf, too_large_error
from gpuprox.features._spectra import MIN_SINGULAR_RATIO, Goal, Solution, Spectrum, leading_eigenpairs, svd_of_blocks

_FIRST_COUNT = 8  # of components that are tried for a share of the variance, before the count is doubled
_BYTES_PER_SCORE = 16  # a float64, and its centred copy
_BYTES_PER_SHIFTED_VALUE = 64  # with the indices and temporaries that gather it


def _with_values(matrix: Any, values: Array) -> Any:
    return type(matrix)((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _column_sums(xp: Namespace, matrix: Any, values: Array) -> Array:
    """Of one value for each stored entry."""
    return _with_values(matrix, values).T @ xp.ones(matrix.shape[0])


def _stored_counts(xp: Namespace, matrix: Any) -> Array:
    return _column_sums(xp, matrix, xp.ones(matrix.data.shape))


def _row_blocks(setting: Setting, count: int, bytes_per_row: float, min_rows: int = 1) -> list[Block]:
    return blocks_or_empty(count, max(setting.backend.block_bytes(setting.limits) / bytes_per_row, min_rows))


def _rows_of(matrix: Any, block: Block) -> Any:
    return matrix if block == (0, matrix.shape[0]) else matrix[slice(*block)]  # a slice of CSR is a copy


class _ShiftedRows(NamedTuple):
    """Sparse rows less a vector, in float64. `dense` holds the shifted `columns`, which are 0 in `sparse`."""

    sparse: Any
    dense: Array
    columns: Array

    @staticmethod
    def of(xp: Namespace, rows: Any, shift: Array) -> _ShiftedRows:
        """The values are always a copy."""
        columns = xp.nonzero(shift)[0]
        values = rows.data.astype(xp.float64)
        dense = xp.zeros((rows.shape[0], columns.size)) - shift[columns].astype(xp.float64)
        if columns.size and values.size:
            entries = xp.nonzero((shift != 0)[rows.indices])[0]
            entry_rows = xp.searchsorted(rows.indptr, entries, side="right") - 1
            entry_columns = rows.indices[entries]
            dense_column_of = xp.cumsum(shift != 0) - 1
            dense[entry_rows, dense_column_of[entry_columns]] = difference(xp, rows.data[entries], shift[entry_columns])
            values[entries] = 0
        return _ShiftedRows(_with_values(rows, values), dense, columns)

    def block(self, block: Block) -> _ShiftedRows:
        return _ShiftedRows(_rows_of(self.sparse, block), self.dense[slice(*block)], self.columns)

    def times(self, vectors: Array) -> Array:
        product = self.sparse @ vectors
        if self.columns.size:
            product += self.dense @ vectors[self.columns]
        return product

    def transposed_times(self, scores: Array) -> Array:
        product = self.sparse.T @ scores
        if self.columns.size:
            product[self.columns] = self.dense.T @ scores
        return product


def centred_product(setting: Setting, rows: Any, mean: Centre, is_shifted: Array, axes: Array) -> Array:
    """(rows − mean) @ axes.T, in the dtype of the axes. The columns that `is_shifted` marks are centred first."""
    xp = setting.xp
    n = rows.shape[0]
    origin = mean.origin[0]
    shift = xp.where(is_shifted, origin, xp.zeros_like(origin))
    vectors = xp.astype(axes, xp.float64).T
    mean_scores = (origin - shift + mean.offset[0]) @ vectors

    def scores(block: Block) -> Array:
        shifted = _ShiftedRows.of(xp, _rows_of(rows, block), shift)
        return xp.astype(shifted.times(vectors) - mean_scores, axes.dtype, copy=False)

    bytes_per_row = _BYTES_PER_SCORE * axes.shape[0] + _BYTES_PER_SHIFTED_VALUE * int(xp.count_nonzero(shift))
    return setting.backend.concat_blocks(map(scores, _row_blocks(setting, n, bytes_per_row)), n, -2)


def _mean_of_full_columns(setting: Setting, rows: Any) -> Array:
    """The mean of each column that is more than half full, and 0 for the others."""
    xp = setting.xp
    n = rows.shape[0]
    values = rows.data.astype(xp.float64, copy=False)
    stored_share = _stored_counts(xp, rows) / n
    mean = _column_sums(xp, rows, values / n)
    # A second pass takes out the rounding, so that a constant column is shifted to exactly 0.
    mean += _column_sums(xp, rows, (values - mean[rows.indices]) / n) - (1 - stored_share) * mean
    dtype = rows.dtype if exceeds_float64(xp, rows.data) else setting.result_dtype
    return xp.where(stored_share > 1 / 2, mean, 0.0).astype(dtype)


class SparseSolver:
    """Finds the spectrum of sparse rows by block Lanczos. Owns a shifted and scaled copy of them.

    The rows are `origin + unit * matrix`. `mean` and `scatter` are those of the columns of `matrix`.
    """

    def __init__(self, setting: Setting, rows: Any, goal: Goal) -> None:
        refuse_nan_and_inf(setting, rows)
        self.setting = setting
        self.xp = setting.xp
        self.goal = goal
        self.n, self.width = rows.shape
        self.ddof = 1 if goal.is_centred else 0  # as scikit-learn's PCA and TruncatedSVD
        self.origin = _mean_of_full_columns(setting, rows) if goal.is_centred else self.xp.zeros(self.width)
        self.matrix = _ShiftedRows.of(self.xp, rows, self.origin)
        self.unit = self._scale_matrix()
        self.mean = self.matrix.transposed_times(self.xp.ones(self.n)) / self.n
        self.scatter = self._column_scatter()

    def _scale_matrix(self) -> Array:
        """Divide the matrix by its largest value, so that squares stay in range. Returns the divisor."""
        arrays = [array for array in (self.matrix.sparse.data, self.matrix.dense) if array.size]
        unit = max((float(abs(array).max()) for array in arrays), default=0.0) or 1.0
        if not math.isfinite(unit):
            raise too_large_error("the range of X", "float64")
        for array in arrays:
            array /= unit
        return self.xp.asarray(unit)

    def _column_scatter(self) -> Array:
        xp = self.xp
        sparse, dense, columns = self.matrix
        scatter = _column_sums(xp, sparse, (sparse.data - self.mean[sparse.indices]) ** 2)
        scatter += (self.n - _stored_counts(xp, sparse)) * self.mean**2
        scatter[columns] = xp.sum((dense - self.mean[columns]) ** 2, axis=0)
        return scatter

    def solve(self) -> Solution:
        max_count = min(self.n, self.width)
        count = self.goal.k or min(_FIRST_COUNT, max_count)
        spectrum = self._spectrum(count)
        while self.goal.k is None and count < max_count and self.goal.count_in(self.xp, spectrum) == count:
            count = min(2 * count, max_count)
            spectrum = self._spectrum(count)
        mean = Centre(self.origin[None, :], self.unit * self.mean[None, :])
        return Solution(spectrum, mean, self.unit * self.xp.sqrt(self.scatter[None, :] / (self.n - 1)))

    def _scores(self, vectors: Array, is_centred: bool) -> Iterator[tuple[_ShiftedRows, Array]]:
        """Each block of rows, with its product with the vectors."""
        bytes_per_row = _BYTES_PER_SCORE * vectors.shape[1]
        for block in _row_blocks(self.setting, self.n, bytes_per_row, min_rows=self.width):
            rows = self.matrix.block(block)
            scores = rows.times(vectors)
            if is_centred:
                scores -= self.mean @ vectors
            yield rows, scores

    def _multiply(self, vectors: Array, known: Array) -> Array:
        """Multiply by the matrix and then by its transpose, outside the span of the `known` vectors."""
        if known.size:
            vectors = vectors - known @ (known.T @ vectors)
        products = self.xp.zeros(vectors.shape)
        for rows, scores in self._scores(vectors, self.goal.is_centred):
            products += rows.transposed_times(scores)
            if self.goal.is_centred:
                products -= self.mean[:, None] * scores.sum(axis=0)
        return products - known @ (known.T @ products) if known.size else products

    def _singular_pairs(self, count: int) -> tuple[Array, Array]:
        """Lanczos resolves a limited ratio of singular values. Smaller ones are found by deflating the larger."""
        xp = self.xp
        size = 8 * self.width * count
        self.setting.backend.ensure_room(size, (count, self.width), "lower n_components")
        known = xp.zeros((self.width, 0))
        noise = xp.finfo(xp.float64).eps ** 2 * xp.sum(self.scatter + self.n * self.mean**2)
        while (remaining := count - known.shape[1]) > 0:
            multiply = partial(self._multiply, known=known)
            squares, vectors = leading_eigenpairs(self.setting, multiply, self.width, remaining, self.goal.seed)
            resolved = int(xp.count_nonzero(squares > MIN_SINGULAR_RATIO["float64"] ** 2 * squares[0]))
            if resolved == count:
                return xp.sqrt(squares), vectors
            if bool(squares[0] <= noise):  # any orthogonal directions will do for the rest
                resolved = remaining
            known = xp.linalg.qr(xp.concat([known, vectors[:, :resolved]], axis=1))[0]
        scores = (scores for _, scores in self._scores(known, self.goal.is_centred))
        singular_values, rotation = svd_of_blocks(xp, scores)
        return singular_values, known @ rotation

    def _spectrum(self, count: int) -> Spectrum:
        xp = self.xp
        singular_values, vectors = self._singular_pairs(count)
        if self.goal.is_centred:
            scatters = singular_values**2
        else:
            scatters = sum(xp.sum(scores**2, axis=0) for _, scores in self._scores(vectors, is_centred=True))
        divisor = self.n - self.ddof
        return Spectrum(singular_values, vectors, scatters / divisor, xp.sum(self.scatter) / divisor, self.unit)
