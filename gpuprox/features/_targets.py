"""The classes or values that supervised methods are given."""

from __future__ import annotations

from typing import Any

from gpuprox._inputs.arrays import library
from gpuprox._types import Array, bool_as_uint8, dtype_name
from gpuprox.association._counting import dense_codes
from gpuprox.association._variables import Setting, read_columns


def read_target(setting: Setting, y: Any, n: int) -> tuple[Array, int | None]:
    """A vector on the backend, and its number of classes. These are numbered from 0, unless it is continuous."""
    if y is None:
        raise ValueError("this method requires y to be passed, but the target y is None")
    xp, columns = setting.xp, read_columns(y, "y", "labels")
    if tuple(columns.values.shape) != (n, 1):
        raise ValueError(f"y must have one value for each of {n} rows, got shape {tuple(columns.values.shape)}")
    on_host = library(columns.values) == "numpy"
    values = (
        setting.route.operand(columns.values, "y")
        if on_host or setting.route.library == "numpy"
        else setting.route.to_backend(columns.values)
    )[:, 0]
    if "float" in dtype_name(values):
        if not bool(xp.all(xp.isfinite(values))):
            raise ValueError("y has missing or infinite values: drop those rows")
        if bool(xp.any(values != xp.round(values))):
            return values, None
    codes = dense_codes(setting.backend, bool_as_uint8(xp, values)[None, :])[0, :]
    classes = int(xp.max(codes)) + 1
    # Whole numbers that seldom repeat are quantities.
    return (values, None) if columns.is_categorical != [True] and classes > max(20, n / 4) else (codes, classes)


def read_classes(setting: Setting, y: Any, n: int) -> tuple[Array, int]:
    codes, classes = read_target(setting, y, n)
    if classes is None:
        raise ValueError(
            "y must hold classes, but its values look continuous: cut them into bins, or pass them as text"
        )
    return codes, classes
