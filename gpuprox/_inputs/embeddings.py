"""A column that holds a vector in each row, as a matrix. Where its buffer is one already, nothing is copied."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._inputs.arrays import is_sparse, is_table, library
from gpuprox._inputs.conversion import as_any_array, stack_vectors


def _only_column(table: Any) -> Any:
    if library(table) == "pyarrow":
        return table.column(0) if table.num_columns == 1 else None
    if getattr(table, "shape", (0, 0))[1] != 1:
        return None
    if library(table) == "polars":
        return table.to_series()
    return table.iloc[:, 0] if hasattr(table, "iloc") else None


def _from_arrow(column: Any, argument: str) -> np.ndarray | None:
    if hasattr(column, "num_chunks"):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column = getattr(column, "storage", column)  # of a tensor, which is an extension of a list
    if not hasattr(column, "value_lengths"):
        return None
    lengths = np.unique(column.value_lengths().drop_null())
    if column.null_count or len(lengths) != 1:
        return stack_vectors(column.to_numpy(zero_copy_only=False), argument)
    return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), lengths[0])


def _from_polars(series: Any, argument: str) -> np.ndarray | None:
    kind = type(series.dtype).__name__
    if kind == "List" and series.list.len().n_unique() == 1 and not series.null_count():
        return series.list.to_array(series.list.len()[0]).to_numpy()
    if kind == "List":
        return stack_vectors(series.to_numpy(), argument)
    return series.to_numpy() if kind == "Array" else None


def _from_pandas(series: Any, argument: str, takes_tuples: bool) -> Any:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _from_arrow(series.array.__arrow_array__(), argument)
    if series.dtype != object or series.isna().all():
        return None
    first = series.dropna().iloc[0]
    if isinstance(first, np.ndarray | list) or (takes_tuples and isinstance(first, tuple)):
        return stack_vectors(series, argument)
    return as_any_array(list(series), argument) if hasattr(first, "__dlpack__") or is_sparse(first) else None


def embedding_matrix(value: Any, argument: str, takes_tuples: bool = True) -> Any:
    """The matrix of a series, an Arrow array, or a table of one column. None if it does not hold vectors.

    Without `takes_tuples`, a tuple is one value, as a category may be.
    """
    column = _only_column(value) if is_table(value) else value
    if library(column) == "pyarrow":
        return _from_arrow(column, argument)
    if library(column) == "polars":
        return _from_polars(column, argument)
    return _from_pandas(column, argument, takes_tuples) if hasattr(column, "iloc") else None
