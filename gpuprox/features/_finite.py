"""Errors for a result that is not finite, which say whether the input was to blame or its size."""

from __future__ import annotations

from gpuprox._inputs.arrays import is_sparse
from gpuprox._messages import columns_where
from gpuprox._types import Array
from gpuprox.association._variables import Setting


def too_large_error(what: str, dtype: str) -> ValueError:
    return ValueError(f"{what} would overflow {dtype}: divide the data by a large power of ten, and fit on that")


def refuse_nan_and_inf(setting: Setting, rows: Array) -> None:
    xp = setting.xp
    is_bad = ~xp.isfinite(rows.data if is_sparse(rows) else rows)
    if not setting.backend.is_true(xp.any(is_bad)):
        return
    if is_sparse(rows):
        is_bad = xp.bincount(rows.indices[is_bad], minlength=rows.shape[1]) > 0
    raise ValueError(f"X has NaN or inf in {columns_where(xp, is_bad, setting.names)}: drop or fill those values first")


def check_column_statistic(setting: Setting, rows: Array, statistic: Array) -> None:
    """Raise unless a statistic that skips NaN is finite for each column."""
    xp = setting.xp
    is_bad = ~xp.isfinite(statistic)
    if not setting.backend.is_true(xp.any(is_bad)):
        return
    is_infinite = xp.isinf(rows) & is_bad
    if bool(xp.any(is_infinite)):
        columns = columns_where(xp, is_infinite, setting.names)
        raise ValueError(f"X must be finite, but inf is in {columns}: replace it with NaN, which is skipped")
    columns = columns_where(xp, is_bad, setting.names)
    raise too_large_error(f"the range of {columns} of X", setting.route.widest_float_name)
