"""Read the labels of rows as integer codes, on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.ambiguity import check_index_order, row_labels_of
from gpuprox._inputs.arrays import is_dask, is_series, is_sparse, is_table, is_traced, library, to_host
from gpuprox._inputs.columns import GivenColumn, column_of_array
from gpuprox._inputs.conversion import as_any_array, with_exact_integers
from gpuprox._inputs.door import Data
from gpuprox._inputs.forking import no_fork
from gpuprox._inputs.integers import exceeds_float64
from gpuprox._messages import MAX_LISTED, listed

MISSING = -1  # the code of a missing label


class Labels(NamedTuple):
    """`levels[codes[k]]` are the labels of the k-th argument. The levels are distinct, and sorted by value."""

    codes: tuple[np.ndarray, ...]
    levels: np.ndarray


def read_labels(given: Mapping[str, tuple[Any, Data]], allows_missing: bool = False) -> Labels:
    """One label for each row, as int64 codes of levels that all the arguments share.

    Args:
        given: For the name of each argument, its labels and the rows that they label.
        allows_missing: Whether a missing label gets the code `MISSING`. Otherwise it raises.
    """
    columns = [_checked_column(value, argument, rows, allows_missing) for argument, (value, rows) in given.items()]
    levels, places = _sorted_levels(_joined(columns), " and ".join(given))
    stops = np.cumsum([len(column.values) for column in columns])
    codes = []
    for column, of_present in zip(columns, np.split(places, stops[:-1])):
        of_all = np.full(len(column.is_present), MISSING, np.int64)
        of_all[column.is_present] = of_present
        codes.append(of_all)
    return Labels(tuple(codes), levels)


def _checked_column(value: Any, argument: str, rows: Data, allows_missing: bool) -> GivenColumn:
    column = _column(value, argument)
    column.require_single_values(argument)
    row_count, label_count = rows.array.shape[-2], len(column.is_present)
    if label_count != row_count:
        raise ValueError(
            f"{argument} must have one label for each of the {row_count} rows of {rows.argument}, got {label_count}"
        )
    if column.holds == "numbers" and column.values.dtype.kind == "f" and (column.values != column.values.round()).any():
        raise ValueError(
            f"{argument} must hold labels, but has fractional values: cut them into bins, or pass them as text"
        )
    check_index_order(rows.row_labels, row_labels_of(value), rows.argument, argument)
    if not (allows_missing or column.is_present.all()):
        missing = np.flatnonzero(~column.is_present)[: MAX_LISTED + 1].tolist()
        raise ValueError(f"{argument} has no label in {listed('row', missing)}: drop those rows, or give them one")
    return column


def _column(value: Any, argument: str) -> GivenColumn:
    if is_series(value):
        value = value.to_frame()
    if not is_table(value):
        return column_of_array(argument, _host_vector(value, argument), argument)
    with no_fork:  # narwhals is slow to import, and arrays never need it
        from gpuprox._inputs.tables import Table

    table = Table(value, argument)
    if len(table.names) != 1:
        raise ValueError(f"{argument} must be one column of labels, got a table of {len(table.names)} columns")
    return table.columns()[0]._replace(name=argument)


def _host_vector(value: Any, argument: str) -> np.ndarray:
    if is_dask(value):
        value = value.compute()
    array = with_exact_integers(value, as_any_array(value, argument))
    if is_sparse(array):
        raise TypeError(f"{argument} must be a dense vector of labels, got a sparse matrix")
    if is_traced(array):
        raise TypeError(f"{argument} is being traced, but labels must be known: pass them as a NumPy array")
    if array.ndim == 0 or tuple(array.shape[1:]) not in ((), (1,)):
        got = f"shape {tuple(array.shape)}" if array.ndim else repr(value)
        raise ValueError(f"{argument} must be a vector with a label for each row, got {got}")
    return (array if library(array) == "numpy" else to_host(array)).reshape(-1)


def _joined(columns: list[GivenColumn]) -> np.ndarray:
    """The labels that are present, of all the arguments, in a dtype that keeps them apart."""
    filled = [column for column in columns if len(column.values)] or columns[:1]
    kinds = {column.name: column._replace(is_category=False).holds for column in filled}
    if len(set(kinds.values())) > 1:
        got = " and ".join(f"{kind} in {name}" for name, kind in kinds.items())
        raise TypeError(f"labels can only match if they are of one kind, got {got}: convert one")
    arrays = [column.values for column in filled]
    would_round = any(exceeds_float64(np, array) for array in arrays) and np.result_type(*arrays).kind == "f"
    return np.concatenate(arrays, dtype=object if would_round else None)


def _sorted_levels(values: np.ndarray, arguments: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and each value's place among them."""
    if values.dtype.kind in "iu" and len(values) and values.min() >= 0 and values.max() < len(values):
        indices = values.astype(np.intp, copy=False)  # a table of such numbers is far quicker than a sort
        is_level = np.bincount(indices) > 0
        return np.flatnonzero(is_level).astype(values.dtype), (np.cumsum(is_level) - 1)[indices]
    if values.dtype != object:
        return np.unique(values, return_inverse=True)
    try:
        levels = sorted(set(values))  # far quicker than sorting all the objects
    except TypeError as error:
        raise TypeError(f"{arguments} must hold labels of one kind, which can be sorted: {error}") from None
    places = {level: k for k, level in enumerate(levels)}
    return np.fromiter(levels, object), np.fromiter(map(places.__getitem__, values), np.int64)
