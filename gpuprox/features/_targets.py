"""The classes or values that supervised methods are given."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpuprox._inputs.ambiguity import check_index_order, row_labels_of
from gpuprox._inputs.arrays import detached, is_dask, is_sparse, library
from gpuprox._inputs.door import Data, read_data
from gpuprox._types import Array, bool_as_uint8, dtype_name
from gpuprox.association._codes import dense_codes
from gpuprox.association._variables import Setting

# Whole numbers are classes if there are at most this many, or if they repeat this often. Otherwise they are quantities.
_MAX_CLASSES = 20
_MIN_ROWS_PER_CLASS = 4


class Target(NamedTuple):
    """A vector on the backend: classes numbered from 0 or, if `class_count` is None, continuous values."""

    values: Array
    class_count: int | None

    def require_classes(self) -> int:
        if self.class_count is None:
            raise ValueError(
                "y must hold classes, but its values look continuous: cut them into bins, or pass them as text"
            )
        return self.class_count


def check_target_order(data: Data, y: Any) -> None:
    check_index_order(data.row_labels, row_labels_of(y), "X", "y")


def read_target(setting: Setting, y: Any, n: int) -> Target:
    if y is None:
        raise ValueError("this method requires y to be passed, but the target y is None")
    xp = setting.xp
    route = setting.route
    data = read_data(y, "y", vector="column", reads="labels")
    if is_sparse(data.array) or is_dask(data.array):
        raise TypeError(f"y must be dense and in memory: pass y.{'compute' if is_dask(data.array) else 'toarray'}()")
    if tuple(data.array.shape) != (n, 1):
        raise ValueError(f"y must have one value for each of {n} rows, got shape {tuple(data.array.shape)}")
    column = detached(data.array)
    column = route.operand(column, "y") if "numpy" in (library(column), route.library) else route.to_backend(column)
    values = column[:, 0]
    if "float" in dtype_name(values):
        if not bool(xp.all(xp.isfinite(values))):
            raise ValueError("y has missing or infinite values: drop those rows")
        if bool(xp.any(values != xp.round(values))):
            return Target(values, None)
    codes = dense_codes(setting.backend, bool_as_uint8(xp, values)[None, :])[0, :]
    class_count = int(xp.max(codes)) + 1
    if any(data.is_categorical or ()) or class_count <= max(_MAX_CLASSES, n / _MIN_ROWS_PER_CLASS):
        return Target(codes, class_count)
    return Target(values, None)
