"""Give categories their codes. Equal values get the same code, in whichever table and dtype they come."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

# A number as Python writes it. Other spellings, such as "007" and "1.10", are text of their own.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]*[1-9]")


def category_key(value: Any) -> Any:
    """The code 101 and the text "101" are one category, since a CSV reader gives either, as its column suggests."""
    if isinstance(value, str):
        if _INTEGER.fullmatch(value):
            return int(value)
        if _FRACTION.fullmatch(value) and repr(float(value)) == value:
            return float(value)
    return value


def keys_of(values: np.ndarray) -> list[Any]:
    if values.dtype.kind not in "mM":
        return list(map(category_key, values.tolist()))
    # Equal moments are equal keys, whatever their unit. No one unit holds both centuries and nanoseconds.
    seconds = values.astype(f"{values.dtype.kind}8[s]")
    return list(zip(seconds, ((values - seconds) // np.timedelta64(1, "ns")).tolist()))


def distinct(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The keys of the distinct values, and each value's place among them."""
    if values.dtype == object:
        places: dict[Any, int] = {}
        inverse = np.array([places.setdefault(value, len(places)) for value in values], np.intp)
        return list(map(category_key, places)), inverse
    unique, inverse = np.unique(values, return_inverse=True)
    return keys_of(unique), inverse


def encode(values: np.ndarray, codes: dict[Any, int], is_ordered: bool) -> tuple[np.ndarray, dict[Any, int]]:
    """The values' codes, and `codes` with any that it lacked. The given one is never changed."""
    keys, inverse = distinct(values)
    unseen = [key for key in dict.fromkeys(keys) if key not in codes and key == key]
    if unseen and is_ordered:
        # An unseen level is more than the whole range away from every other.
        lowest = min(codes.values(), default=0)
        span = 1 + max(codes.values(), default=0)
        codes = codes | {key: lowest - span * (k + 1) for k, key in enumerate(unseen)}
    elif unseen:
        codes = codes | {key: len(codes) + k for k, key in enumerate(unseen)}
    return np.array([codes.get(key, np.nan) for key in keys], float)[inverse], codes
