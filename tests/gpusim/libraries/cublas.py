"""Matrix products and sums. The arguments have the names and the order that they have in cuBLAS."""

import ctypes
from functools import partial

import numpy as np

from .views import CUDA_DTYPES, matrix, routine, vector

_NO_TRANSPOSE, _TRANSPOSE = 0, 1
FILL_MODE_LOWER, FILL_MODE_UPPER = 0, 1


def _scalar(pointer, dtype):
    """Read alpha or beta, which is in host memory."""
    return np.frombuffer(ctypes.string_at(pointer, np.dtype(dtype).itemsize), dtype)[0]


def _operand(pointer, dtype, rows, columns, ld, transpose):
    if transpose == _NO_TRANSPOSE:
        return matrix(pointer, dtype, rows, columns, ld)
    return matrix(pointer, dtype, columns, rows, ld).T


def _multiply(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, input_dtype, output_dtype):
    """C = alpha op(A) op(B) + beta C."""
    scalar_dtype = "float32" if output_dtype == "float16" else output_dtype
    compute_dtype = scalar_dtype
    if input_dtype == "int8":
        is_aligned = all(value % 4 == 0 for value in (a, lda, b, ldb))
        if transa == _NO_TRANSPOSE or transb != _NO_TRANSPOSE or not is_aligned:
            raise RuntimeError("not supported: an int8 product needs A transposed, B not, and 4-byte alignment")
        # float64 holds these sums exactly, and NumPy multiplies it much faster than it does integers.
        compute_dtype = "float64"

    left = _operand(a, input_dtype, m, k, lda, transa).astype(compute_dtype, copy=False)
    right = _operand(b, input_dtype, k, n, ldb, transb).astype(compute_dtype, copy=False)
    output = matrix(c, output_dtype, m, n, ldc, writes=True)

    result = left @ right
    result *= _scalar(alpha, scalar_dtype)
    # When beta is 0, C is not read, and may hold NaN.
    if output_scale := _scalar(beta, scalar_dtype):
        result += output_scale * output
    output[...] = result


@routine
def gemm(dtype, handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    _multiply(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, dtype, dtype)


@routine
def gemm_ex(handle, transa, transb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *algorithm):
    _multiply(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, CUDA_DTYPES[a_type], CUDA_DTYPES[c_type])


@routine
def gemm_batched(dtype, handle, transa, transb, m, n, k, alpha, a_list, lda, b_list, ldb, beta, c_list, ldc, count):
    pointers = [vector(pointer_list, "uint64", count).tolist() for pointer_list in (a_list, b_list, c_list)]
    for a, b, c in zip(*pointers):
        _multiply(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, dtype, dtype)


@routine
def gemm_strided_batched_ex(
    handle, transa, transb, m, n, k, alpha,
    a, a_type, lda, a_stride,
    b, b_type, ldb, b_stride,
    beta,
    c, c_type, ldc, c_stride,
    count, *algorithm,
):  # fmt: skip
    input_dtype = np.dtype(CUDA_DTYPES[a_type])
    output_dtype = np.dtype(CUDA_DTYPES[c_type])
    for _ in range(count):
        _multiply(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, input_dtype, output_dtype)
        a += a_stride * input_dtype.itemsize
        b += b_stride * input_dtype.itemsize
        c += c_stride * output_dtype.itemsize


@routine
def geam(dtype, handle, transa, transb, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
    """C = alpha op(A) + beta op(B). CuPy uses it to transpose."""
    result = _scalar(alpha, dtype) * _operand(a, dtype, m, n, lda, transa)
    if b_scale := _scalar(beta, dtype):
        result += b_scale * _operand(b, dtype, m, n, ldb, transb)
    matrix(c, dtype, m, n, ldc, writes=True)[...] = result


BINDINGS = {
    "CUBLAS_OP_N": _NO_TRANSPOSE,
    "CUBLAS_OP_T": _TRANSPOSE,
    "CUBLAS_FILL_MODE_LOWER": FILL_MODE_LOWER,
    "CUBLAS_FILL_MODE_UPPER": FILL_MODE_UPPER,
    "gemmEx": gemm_ex,
    "gemmStridedBatchedEx": gemm_strided_batched_ex,
    "sgemm": partial(gemm, "float32"),
    "dgemm": partial(gemm, "float64"),
    "sgemmBatched": partial(gemm_batched, "float32"),
    "dgemmBatched": partial(gemm_batched, "float64"),
    "sgeam": partial(geam, "float32"),
    "dgeam": partial(geam, "float64"),
}
