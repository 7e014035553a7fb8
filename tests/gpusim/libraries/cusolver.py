"""Eigenvalue, QR and singular value decompositions. The arguments have the order that they have in cuSOLVER."""

from functools import partial

import numpy as np

from .cublas import FILL_MODE_LOWER
from .views import CUDA_DTYPES, matrix, routine, to_device, vector, view_of


def _report_success(info):
    vector(info, "int32", 1, writes=True)[0] = 0


@routine
def syevd(handle, params, jobz, uplo, n, a_type, a, lda, w_type, w, *workspace_and_info):
    symmetric = matrix(a, CUDA_DTYPES[a_type], n, n, lda, writes=True)
    eigenvalues = vector(w, CUDA_DTYPES[w_type], n, writes=True)
    if np.isfinite(symmetric).all():
        eigenvalues[...], symmetric[...] = np.linalg.eigh(symmetric, "L" if uplo == FILL_MODE_LOWER else "U")
    else:
        # NumPy would raise here, and cuSOLVER does not.
        eigenvalues[...] = np.nan
        symmetric[...] = np.nan
    _report_success(workspace_and_info[-1])


@routine
def syevj(a, UPLO="L", with_eigen_vector=True):
    """In place of cupyx.cusolver.syevj, which CuPy uses for a stack of matrices."""
    eigenvalues, eigenvectors = np.linalg.eigh(view_of(a), UPLO)
    if not with_eigen_vector:
        return to_device(eigenvalues)
    # cuSOLVER returns each matrix in column-major order.
    return to_device(eigenvalues), to_device(eigenvectors.mT).mT


@routine
def geqrf(dtype, handle, m, n, a, lda, tau, workspace, workspace_size, info):
    factors = matrix(a, dtype, m, n, lda, writes=True)
    reflectors, scales = np.linalg.qr(factors, mode="raw")
    factors[...] = reflectors.T
    vector(tau, dtype, min(m, n), writes=True)[...] = scales
    _report_success(info)


@routine
def orgqr(dtype, handle, m, n, k, a, lda, tau, workspace, workspace_size, info):
    from scipy.linalg import get_lapack_funcs

    reflectors = matrix(a, dtype, m, n, lda, writes=True)
    reflectors[...] = get_lapack_funcs("orgqr", dtype=dtype)(reflectors, vector(tau, dtype, k))[0]
    _report_success(info)


@routine
def gesvd(dtype, handle, jobu, jobvt, m, n, a, lda, s, u, ldu, vt, ldvt, workspace, workspace_size, rwork, info):
    """A job is a letter's code: A for all vectors, S for the first n, O to overwrite A with those, and N for none."""
    if m < n:
        raise RuntimeError(f"invalid value: there are fewer rows ({m}) than columns ({n})")
    u_job, vt_job = chr(jobu), chr(jobvt)
    values = matrix(a, dtype, m, n, lda, writes=True)
    left, singular_values, right = np.linalg.svd(values, full_matrices=u_job == "A")

    vector(s, dtype, n, writes=True)[...] = singular_values
    if u_job == "O":
        values[...] = left
    elif u_job != "N":
        matrix(u, dtype, *left.shape, ldu, writes=True)[...] = left
    if vt_job == "O":
        values[:n] = right
    elif vt_job != "N":
        matrix(vt, dtype, n, n, ldvt, writes=True)[...] = right
    _report_success(info)


BINDINGS = {
    "xsyevd": syevd,
    "xsyevd_bufferSize": lambda *arguments: (8, 8),  # bytes on the device and on the host
    "sgeqrf": partial(geqrf, "float32"),
    "dgeqrf": partial(geqrf, "float64"),
    "sorgqr": partial(orgqr, "float32"),
    "dorgqr": partial(orgqr, "float64"),
    "sgesvd": partial(gesvd, "float32"),
    "dgesvd": partial(gesvd, "float64"),
}

CUPYX_FUNCTIONS = {"syevj": syevj}
