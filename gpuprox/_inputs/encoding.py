"""Columns of any kind as one matrix of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuprox._inputs import ambiguity, categories
from gpuprox._inputs.columns import GivenColumn
from gpuprox._inputs.integers import exceeds_float64
from gpuprox._inputs.matching import by_name_or_position
from gpuprox._inputs.schema import Column
from gpuprox._messages import DtypeError, warn

_SECOND = np.timedelta64(1, "s")
_UNSEEN_TEXT = -(2.0**52)  # in a column of numeric codes, the codes for text start here
_READS_CATEGORIES = ("codes", "mixed", "labels")  # see `reads` in `read_data`


def _inferred_kind(column: GivenColumn) -> str:
    if column.levels is not None:
        return "ordinal"
    if column.holds in ("text", "categories"):
        return "nominal"
    return "binary" if column.values.dtype == bool else "numeric"


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OUT"


def _describe(column: GivenColumn, kind: str) -> Column:
    """How a column of the reference becomes numbers."""
    name, values = column.name, column.values
    if kind == "ordinal" and column.levels is not None:
        codes = {key: k for k, key in enumerate(categories.keys_of(column.levels))}
        return Column(name, kind, codes, declared_range=max(0, len(column.levels) - 1), is_text=_is_text(values))
    is_too_large = exceeds_float64(np, values)
    if kind in ("nominal", "binary") and (column.holds != "numbers" or is_too_large):
        return Column(name, kind, codes={}, is_text=_is_text(values))
    if kind in ("numeric", "ordinal", "asymmetric") and values.dtype.kind not in "biufmM":
        needs = "an ordered category or enum, which declares its levels" if kind == "ordinal" else "numbers"
        raise TypeError(f"column {name!r} holds {column.holds}, but to be {kind} it needs {needs}")
    if values.dtype.kind in "mM":
        origin = values[0] if values.size else np.zeros((), values.dtype)[()]
        return Column(name, kind, origin=origin, has_time_zone=column.has_time_zone)
    origin = int(values.min()) if is_too_large and kind != "asymmetric" else None
    return Column(name, kind, origin=origin, is_empty=not values.size)


def _seconds_since(values: np.ndarray, origin: Any) -> np.ndarray:
    # Whole seconds are subtracted apart from the rest, since centuries of nanoseconds would wrap.
    in_seconds = f"{values.dtype.kind}8[s]"
    whole, whole_origin = values.astype(in_seconds), origin.astype(in_seconds)
    return (whole - whole_origin) / _SECOND + ((values - whole) - (origin - whole_origin)) / _SECOND


def _text_among_numeric_codes(values: np.ndarray) -> np.ndarray:
    keys, inverse = categories.distinct(values)
    return np.array([key if isinstance(key, int | float) else _UNSEEN_TEXT - k for k, key in enumerate(keys)])[inverse]


def _numbers(given: GivenColumn, column: Column, argument: str) -> tuple[Any, Column]:
    """The numbers for a column's values, and its description with any categories that are new."""
    values = given.values
    if column.kind == "ignore" or not values.size:
        return np.zeros(values.size), column
    if column.is_empty and given.holds != "numbers":
        return np.full(values.size, np.nan), column
    if column.codes is not None:
        numbers, codes = categories.encode(values, column.codes, is_ordered=column.kind == "ordinal")
        is_known = (numbers >= 0) & (numbers < len(column.codes))
        if column.codes and _is_text(values) != column.is_text and not is_known.any():
            ambiguity.warn_of_unmatched_text(column.name)
        return numbers, column._replace(codes=codes)
    if column.kind in ("nominal", "binary") and _is_text(values):
        numbers = _text_among_numeric_codes(values)
        if (numbers <= _UNSEEN_TEXT).all():
            ambiguity.warn_of_unmatched_text(column.name)
        return numbers, column
    is_temporal = isinstance(column.origin, np.generic)
    if values.dtype.kind not in (column.origin.dtype.kind if is_temporal else "biuf"):
        misread = ambiguity.misread_text(given)
        advice = misread.conversion if misread else "give it the same dtype in both"
        raise TypeError(f"column {column.name!r} of {argument} holds {given.holds}, unlike the reference's: {advice}")
    if given.has_time_zone != column.has_time_zone:
        raise TypeError(f"column {column.name!r} has a time zone in only one of the tables: give it one in both")
    if is_temporal:
        return _seconds_since(values, column.origin), column
    return values if column.origin is None else values.astype(object) - column.origin, column


def _declared_kinds(kinds: Any, names: Sequence[Any]) -> list[str | None]:
    if hasattr(kinds, "items"):
        return by_name_or_position(dict(kinds.items()), names, [None] * len(names))
    if isinstance(kinds, str):
        raise TypeError(f"kinds must be a mapping from columns or a sequence, got {kinds!r}")
    return [*(() if kinds is None else kinds), *[None] * len(names)]


def _ranked(column: GivenColumn) -> GivenColumn:
    """Replace dates and large integers by their ranks, which float64 holds exactly. Labels need nothing more."""
    if column.is_category or not (column.values.dtype.kind in "mM" or exceeds_float64(np, column.values)):
        return column
    ranks = np.unique(column.values, return_inverse=True)[1]
    return column._replace(values=2 * ranks, has_time_zone=False)  # doubled, so that they do not look like an ID


def _mixed_matrix(
    given: list[GivenColumn], argument: str, reads: str, kinds: Any, like: Sequence[Column] | None
) -> tuple[np.ndarray, list[Column]]:
    matrix = np.full((len(given), len(given[0].is_present)), np.nan)
    columns = []
    for k, (column, declared) in enumerate(zip(given, _declared_kinds(kinds, [column.name for column in given]))):
        if declared != "ignore":
            column.require_single_values(argument)
        if reads == "labels":
            ambiguity.warn_if_not_labels(column, argument)
            column = _ranked(column)
        kind = "nominal" if reads == "codes" else declared or _inferred_kind(column)
        numbers, description = _numbers(column, like[k] if like else _describe(column, kind), argument)
        if reads == "mixed" and not like and declared is None:
            ambiguity.warn_if_kind_is_doubtful(column, numbers, kind)
        matrix[k, column.is_present] = numbers
        columns.append(description)
    is_float32 = all(column.values.dtype == np.float32 and not column.is_category for column in given)
    return matrix.T.astype("float32" if is_float32 else "float64", copy=False), columns


def _quantities(column: GivenColumn, argument: str, takes_order: bool, alternative: str) -> np.ndarray:
    """A column's values as numbers. With `takes_order`, dates count in seconds and ordered categories by position."""
    column.require_single_values(argument)
    if column.holds == "numbers" or not column.values.size:
        return column.values if column.values.dtype.kind in "biuf" else np.zeros(0)
    if takes_order and (column.levels is not None or column.holds in ("dates", "durations")):
        return _numbers(column, _describe(column, _inferred_kind(column)), argument)[0]
    subject = f"{argument} must hold numbers, got {column.holds} in column {column.name!r}"
    if column.holds == "complex numbers":
        raise DtypeError(f"{subject}: pass its real part or its magnitude")
    if misread := ambiguity.misread_text(column):
        then = ", and then to seconds" if misread.reads_as == "dates" and not takes_order else ""
        raise DtypeError(f"column {column.name!r} of {argument} {misread}: {misread.conversion}{then}")
    raise DtypeError(f"{subject}: drop or encode that column{alternative}")


def _numeric_matrix(given: list[GivenColumn], argument: str, takes_order: bool, alternative: str) -> np.ndarray:
    quantities = [_quantities(column, argument, takes_order, alternative) for column in given]
    dtype = np.result_type(*{values.dtype for values in quantities}, bool)
    if dtype.kind == "f" or not all(column.is_present.all() for column in given):
        is_float32 = all(values.dtype in ("float32", "float16") for values in quantities)
        dtype = np.dtype("float32" if is_float32 else "float64")
    matrix = np.full((len(given), len(given[0].is_present)), np.nan if dtype.kind == "f" else 0, dtype)
    for row, column, values in zip(matrix, given, quantities):
        if dtype.kind == "f" and exceeds_float64(np, values):
            name = column.name
            warn(f"column {name!r} of {argument} has integers that float64 rounds: subtract an offset from it first")
        row[column.is_present] = values
    return matrix.T


def takes_categories(reads: str) -> bool:
    return reads in _READS_CATEGORIES


def encode_columns(
    given: list[GivenColumn],
    argument: str,
    *,
    reads: str,
    kinds: Any,
    like: Sequence[Column] | None,
    are_variables: bool,
    alternative: str,
) -> tuple[np.ndarray, list[Column]]:
    """The matrix, and how each column was encoded. `alternative` ends the advice for a column that is refused."""
    if takes_categories(reads):
        return _mixed_matrix(given, argument, reads, kinds, like)
    matrix = _numeric_matrix(given, argument, are_variables, alternative)
    return matrix, [Column(column.name) for column in given]
