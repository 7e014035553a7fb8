"""Text, dates and other objects in a list or a NumPy array, as numbers that keep which values are equal."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np


def _is_missing(item: Any) -> bool:
    """None, NaN, NaT and pandas' NA."""
    equals_itself = item == item
    return item is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def _encoded(items: np.ndarray) -> tuple[Any, bool]:
    """Numbers for a column's values, and whether they are codes, which have no order."""
    if items.dtype == object and not all(isinstance(item, numbers.Real) for item in items):
        codes: dict[Any, int] = {}
        return [codes.setdefault(item, len(codes)) for item in items], True
    if items.dtype != object or all(isinstance(item, numbers.Integral) for item in items):
        # The order of dates and of whole numbers is all that counts, and no float need hold them.
        return np.unique(items, return_inverse=True)[1], False
    return items, False


def read_labels(value: Any) -> tuple[np.ndarray, list[bool]] | None:
    """A vector or matrix of numbers, and which of its columns are codes. None if it holds plain numbers already."""
    array = np.asarray(value)
    if array.dtype.kind not in "OSUTMm" or array.ndim not in (1, 2):
        return None
    is_temporal = array.dtype.kind in "Mm"
    if not is_temporal:
        array = np.asarray(value, object)  # a list that mixes numbers and text must not become all text
    columns = np.full((array.size // max(1, len(array)), len(array)), np.nan)
    is_categorical = []
    for column, items in zip(columns, array.T.reshape(columns.shape)):
        missing = np.isnat(items) if is_temporal else np.fromiter(map(_is_missing, items), bool, len(items))
        column[~missing], is_coded = _encoded(items[~missing])
        is_categorical.append(is_coded)
    return columns.T.reshape(array.shape), is_categorical
