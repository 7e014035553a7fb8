"""Sparse products, conversions and sorts.

Routines that take plain pointers are replaced in the bindings.
Those that take descriptors are replaced one level up, in cupyx.cusparse, where they take CuPy's sparse matrices.
"""

import numpy as np

from .views import CUDA_DTYPES, routine, to_device, vector, view_of


def _expand(indptr):
    """The row of each stored value, from the start of each row."""
    return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))


def _compress(sorted_rows, row_count):
    """The start of each row, from the row of each stored value."""
    return np.searchsorted(sorted_rows, np.arange(row_count + 1))


@routine
def coo_to_csr(handle, rows, nnz, m, indptr, index_base):
    vector(indptr, "int32", m + 1, writes=True)[...] = _compress(vector(rows, "int32", nnz), m)


@routine
def csr_to_coo(handle, indptr, nnz, m, rows, index_base):
    vector(rows, "int32", nnz, writes=True)[...] = _expand(vector(indptr, "int32", m + 1))


@routine
def csr_to_csc(handle, m, n, nnz, data, indptr, indices, csc_data, csc_indptr, csc_indices, value_type, *options):
    dtype = CUDA_DTYPES[value_type]
    rows = _expand(vector(indptr, "int32", m + 1))
    columns = vector(indices, "int32", nnz)
    order = np.argsort(columns, kind="stable")
    vector(csc_data, dtype, nnz, writes=True)[...] = vector(data, dtype, nnz)[order]
    vector(csc_indptr, "int32", n + 1, writes=True)[...] = _compress(columns[order], n)
    vector(csc_indices, "int32", nnz, writes=True)[...] = rows[order]


def _reorder(order, *arrays):
    for array in arrays:
        values = view_of(array, writes=True)
        values[: len(order)] = values[order]


@routine
def sort_compressed(x):
    major = _expand(view_of(x.indptr))
    minor = view_of(x.indices)[: len(major)]
    _reorder(np.lexsort([minor, major]), x.data, x.indices)


@routine
def sort_coo(x, sort_by="r"):
    rows, columns = view_of(x.row), view_of(x.col)
    keys = [columns, rows] if sort_by == "r" else [rows, columns]
    _reorder(np.lexsort(keys), x.data, x.row, x.col)


def _to_scipy(x):
    import scipy.sparse

    if x.format == "coo":
        parts = (view_of(x.data), (view_of(x.row), view_of(x.col)))
    else:
        parts = (view_of(x.data), view_of(x.indices), view_of(x.indptr))
    return getattr(scipy.sparse, f"{x.format}_matrix")(parts, shape=x.shape, copy=True)


@routine
def multiply(a, b, c=None, alpha=1, beta=0, transa=False, transb=False):
    """alpha op(A) op(B) + beta C, for a sparse A and a dense matrix or vector B."""
    left = _to_scipy(a).T if transa else _to_scipy(a)
    right = view_of(b).T if transb else view_of(b)
    result = alpha * (left @ right)
    if c is None:
        return to_device(result, order="F")
    if beta != 0:
        result += beta * view_of(c)
    view_of(c, writes=True)[...] = result
    return c


@routine
def sparse_to_dense(x, out=None):
    dense = _to_scipy(x).toarray()
    if out is None:
        return to_device(dense, order="F")
    view_of(out, writes=True)[...] = dense
    return out


@routine
def dense_to_sparse(x, format="csr"):
    import cupyx.scipy.sparse

    dense = view_of(x)
    rows, columns = np.nonzero(dense)
    data = to_device(dense[rows, columns])
    indices = to_device(columns.astype("int32"))
    indptr = to_device(_compress(rows, len(dense)).astype("int32"))
    # The public constructor would check the arrays, with kernels and downloads that a card would not see.
    result = cupyx.scipy.sparse.csr_matrix._from_parts(data, indices, indptr, x.shape).asformat(format)
    result.has_canonical_format = True
    return result


BINDINGS = {
    "is_cuda_python_build": lambda: False,
    "get_build_version": lambda: 12700,
    "xcoo2csr": coo_to_csr,
    "xcsr2coo": csr_to_coo,
    "csr2cscEx2": csr_to_csc,
}

CUPYX_FUNCTIONS = {
    "csrsort": sort_compressed,
    "cscsort": sort_compressed,
    "coosort": sort_coo,
    "spmm": multiply,
    "spmv": multiply,
    "sparseToDense": sparse_to_dense,
    "denseToSparse": dense_to_sparse,
}
