"""The leading singular vectors of a CSR matrix, which is centred implicitly so that it stays sparse.

Subtracting the mean after a product cancels digits wherever a column's mean exceeds its standard deviation. Such a
column is more than half full, so it is shifted before the product, which at most doubles the stored values.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from gpuprox._inputs.limits import Share
from gpuprox._ranges import blocks_or_empty
from gpuprox._types import Array, Namespace
from gpuprox.association._variables import Setting
from gpuprox.features._centre import Centre
from gpuprox.features._finite import refuse_nan_and_inf, too_large_error
from gpuprox.features._spectra import MIN_SINGULAR_RATIO, Goal, Solution, Spectrum, leading_eigenpairs, svd_of_blocks

_FIRST_COUNT = 8  # of components that are tried for a share of the variance, before the count is doubled
_BYTES_PER_SCORE = 16  # a float64, and its centred copy
_BYTES_PER_SHIFTED_VALUE = 48  # a value and its index, in the shift and twice in the difference


def _with_values(matrix: Any, values: Array) -> Any:
    return type(matrix)((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _shifted(xp: Namespace, matrix: Any, shift: Array) -> Any:
    """Subtract a vector from each row. This fills only the columns in which it is not 0."""
    columns = xp.nonzero(shift)[0]
    if not columns.size:
        return matrix
    n = matrix.shape[0]
    repeated = xp.tile(shift[columns], n), xp.tile(columns, n), xp.arange(n + 1) * columns.size
    return matrix - type(matrix)(repeated, shape=matrix.shape)


def _row_blocks(setting: Setting, matrix: Any, bytes_per_row: float, min_rows: int = 1) -> Iterator[Any]:
    size = max(setting.backend.block_bytes(setting.limits, Share.SCRATCH) / bytes_per_row, min_rows)
    if size >= matrix.shape[0]:
        yield matrix  # a slice would copy it
        return
    for start, stop in blocks_or_empty(matrix.shape[0], size):
        yield matrix[start:stop]


def centred_product(setting: Setting, rows: Any, mean: Centre, is_shifted: Array, axes: Array) -> Array:
    """(rows − mean) @ axes.T, in the dtype of the axes. The columns that `is_shifted` marks are centred first."""
    xp = setting.xp
    origin = xp.astype(mean.origin[0], xp.float64)
    shift = xp.where(is_shifted, origin, 0.0)
    vectors = xp.astype(axes, xp.float64).T
    mean_scores = (origin - shift + mean.offset[0]) @ vectors

    def scores(block: Any) -> Array:
        return xp.astype(_shifted(xp, block.astype(xp.float64), shift) @ vectors - mean_scores, axes.dtype, copy=False)

    bytes_per_row = _BYTES_PER_SCORE * axes.shape[0] + _BYTES_PER_SHIFTED_VALUE * int(xp.count_nonzero(shift))
    return setting.backend.concat_blocks(map(scores, _row_blocks(setting, rows, bytes_per_row)), rows.shape[0], -2)


class SparseSolver:
    """Finds the spectrum of sparse rows by block Lanczos. Owns a shifted and scaled copy of them.

    The rows are `origin + unit * matrix`, and `mean` is what is left of their mean in `matrix`.
    """

    def __init__(self, setting: Setting, rows: Any, goal: Goal) -> None:
        refuse_nan_and_inf(setting, rows)
        self.setting = setting
        self.xp = xp = setting.xp
        self.goal = goal
        self.n, self.width = rows.shape
        self.ddof = 1 if goal.is_centred else 0  # as scikit-learn's PCA and TruncatedSVD

        rows = rows.astype(xp.float64)
        self.origin = self._origin_of(rows)
        shifted = _shifted(xp, rows, xp.astype(self.origin, xp.float64))
        self.unit = xp.max(xp.abs(shifted.data)) if shifted.nnz else xp.zeros(())
        if not bool(xp.isfinite(self.unit)):
            raise too_large_error("the range of X", "float64")
        self.unit = xp.where(self.unit > 0, self.unit, 1.0)
        self.matrix = _with_values(shifted, shifted.data / self.unit)

        self.mean = self._column_sums(self.matrix, self.matrix.data) / self.n
        stored_scatter = self._column_sums(self.matrix, (self.matrix.data - self.mean[self.matrix.indices]) ** 2)
        self.scatter = stored_scatter + (self.n - self._stored_counts(self.matrix)) * self.mean**2

    def _column_sums(self, matrix: Any, values: Array) -> Array:
        """Of one value for each stored entry."""
        return _with_values(matrix, values).T @ self.xp.ones(self.n)

    def _stored_counts(self, matrix: Any) -> Array:
        return self._column_sums(matrix, self.xp.ones_like(matrix.data))

    def _origin_of(self, rows: Any) -> Array:
        """The mean of each column that is more than half full, and 0 for the others."""
        xp = self.xp
        dtype = getattr(xp, self.setting.result_dtype)
        if not self.goal.is_centred:
            return xp.zeros(self.width, dtype=dtype)
        mean = self._column_sums(rows, rows.data / self.n)
        counts = self._stored_counts(rows)
        # A second pass takes out the rounding, so that a constant column becomes exactly 0.
        stored_error = self._column_sums(rows, (rows.data - mean[rows.indices]) / self.n)
        mean += stored_error - (1 - counts / self.n) * mean
        return xp.astype(xp.where(2 * counts > self.n, mean, 0.0), dtype)

    def solve(self) -> Solution:
        max_count = min(self.n, self.width)
        count = self.goal.k or min(_FIRST_COUNT, max_count)
        spectrum = self._spectrum(count)
        while self.goal.k is None and count < max_count and self.goal.count_in(self.xp, spectrum) == count:
            count = min(2 * count, max_count)
            spectrum = self._spectrum(count)
        mean = Centre(self.origin[None, :], self.unit * self.mean[None, :])
        return Solution(spectrum, mean, self.unit * self.xp.sqrt(self.scatter[None, :] / (self.n - 1)))

    def _scores(self, vectors: Array, is_centred: bool) -> Iterator[tuple[Any, Array]]:
        """Each block of rows, with its product with the vectors."""
        bytes_per_row = _BYTES_PER_SCORE * vectors.shape[1]
        for block in _row_blocks(self.setting, self.matrix, bytes_per_row, min_rows=self.width):
            scores = block @ vectors
            if is_centred:
                scores -= self.mean @ vectors
            yield block, scores

    def _multiply(self, vectors: Array, known: Array) -> Array:
        """Multiply by the matrix and then by its transpose, outside the span of the `known` vectors."""
        if known.size:
            vectors = vectors - known @ (known.T @ vectors)
        products = self.xp.zeros(vectors.shape)
        for block, scores in self._scores(vectors, self.goal.is_centred):
            products += block.T @ scores
            if self.goal.is_centred:
                products -= self.mean[:, None] * scores.sum(axis=0)
        return products - known @ (known.T @ products) if known.size else products

    def _singular_pairs(self, count: int) -> tuple[Array, Array]:
        """Lanczos resolves a limited ratio of singular values. Smaller ones are found by deflating the larger."""
        xp = self.xp
        size = 8 * self.width * count
        self.setting.backend.ensure_room(size, (count, self.width), "lower n_components")
        known = xp.zeros((self.width, 0))
        noise = xp.finfo(xp.float64).eps ** 2 * xp.sum(self.matrix.data**2)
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
