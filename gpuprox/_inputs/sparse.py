"""SciPy's and CuPy's sparse matrices."""

from __future__ import annotations

from typing import Any

from gpuprox._inputs.arrays import is_sparse, library
from gpuprox._types import Array, result_dtype


def check_sparse_indices(matrix: Any, argument: str) -> None:
    """SciPy and CuPy trust the indices that a matrix is made of. Kernels would read wherever those point."""

    def are_below(indices: Array, limit: int) -> bool:
        return not indices.size or (int(indices.min()) >= 0 and int(indices.max()) < limit)

    if matrix.format == "coo":
        coordinates = getattr(matrix, "coords", None) or (matrix.row, matrix.col)
        is_sound = all(map(are_below, coordinates, matrix.shape))
    elif matrix.format in ("csr", "csc", "bsr"):
        shape = (1, *matrix.shape)[-2:]
        blocks = [size // block for size, block in zip(shape, getattr(matrix, "blocksize", (1, 1)))]
        lines, limit = blocks[::-1] if matrix.format == "csc" else blocks
        indptr = matrix.indptr
        is_sound = len(indptr) == lines + 1 and int(indptr[0]) == 0 and bool((indptr[1:] >= indptr[:-1]).all())
        is_sound = is_sound and int(indptr[-1]) <= min(len(matrix.indices), len(matrix.data))
        is_sound = is_sound and are_below(matrix.indices[: int(indptr[-1])], limit)
    else:
        return
    if not is_sound:
        raise ValueError(
            f"{argument} is a sparse matrix of shape {matrix.shape} whose indices point outside it: "
            "build it again with the right shape"
        )


def from_pydata_sparse(array: Any, argument: str) -> Any:
    """As SciPy's matrix, or NumPy's vector. That library lacks much of the array API, and most results are dense."""
    if array.ndim < 2:
        return array.todense()
    if array.ndim > 2 or array.fill_value != 0:
        raise ValueError(
            f"a sparse {argument} must be a matrix with a fill value of 0, got shape {array.shape} and fill value "
            f"{array.fill_value}: pass {argument}.todense()"
        )
    return array.asformat("coo").tocsr()


def as_csr(array: Array) -> Any:
    """A matrix in CSR form, with no column stored twice or out of order."""
    if array.ndim != 2:
        raise ValueError(f"sparse rows take no batch axes, got shape {array.shape}")
    if not is_sparse(array):
        if library(array) == "cupy":
            from cupyx.scipy.sparse import csr_matrix as csr
        else:
            from scipy.sparse import csr_array as csr
        return csr(array.astype(result_dtype((array,)), copy=False))
    matrix = array.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
