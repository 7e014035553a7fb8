"""The columns of pandas, Polars and Arrow tables, read through narwhals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuprox._inputs.columns import GivenColumn, column_of_array, given_column


def as_frame(table: Any, argument: str) -> Any:
    try:
        frame = nw.from_native(table)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{argument} must have distinct column names: {error}") from error
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{argument} is a lazy table: collect or compute it first")
    return frame


def _levels(series: Any) -> list[Any] | None:
    if series.dtype == nw.Enum:
        return list(series.dtype.categories)
    # Only an Enum declares an order in Polars, and older releases of narwhals fail when asked about any other.
    if series.dtype != nw.Categorical or series.implementation.is_polars():
        return None
    if not nw.is_ordered_categorical(series):
        return None
    return series.to_arrow().dictionary.to_pylist()


def _typed_levels(series: Any, name: Any, argument: str) -> np.ndarray | None:
    """They are converted as the values are, so that the two still match."""
    levels = _levels(series)
    return None if levels is None else column_of_array(name, np.fromiter(levels, object), argument).values


def _given_column(series: Any, name: Any, argument: str) -> GivenColumn:
    dtype = series.dtype
    is_present = ~np.asarray(series.is_null().to_numpy(), bool)
    present = series if is_present.all() else series.drop_nulls()
    return given_column(
        name,
        is_present,
        np.asarray(present.to_numpy()),
        argument,
        is_category=dtype in (nw.Categorical, nw.Enum),
        levels=_typed_levels(series, name, argument),
        # pandas' objects are called text if the first few of them are.
        is_text=dtype == nw.String and getattr(series.to_native(), "dtype", None) is not np.dtype(object),
        has_time_zone=getattr(dtype, "time_zone", None) is not None,
    )


class Table:
    """A caller's table, whose columns are reached by position, so that their `names` may repeat or be tuples."""

    def __init__(self, table: Any, argument: str) -> None:
        self.argument = argument
        if hasattr(table, "column_names"):  # Arrow
            self.names = list(table.column_names)
            table = table.rename_columns([str(k) for k in range(len(self.names))])
        elif hasattr(table, "set_axis"):  # pandas
            self.names = list(table.columns)
            if table.columns.has_duplicates or table.columns.nlevels > 1:
                table = table.set_axis(range(len(self.names)), axis=1)
        else:
            self.names = as_frame(table, argument).columns
        self._frame = as_frame(table, argument)

    def select(self, places: Sequence[int]) -> None:
        self.names = [self.names[k] for k in places]
        self._frame = self._frame[:, list(places)]

    def plain_matrix(self) -> np.ndarray | None:
        """All the columns at once, if they are numbers of one dtype. That is often a view."""
        dtypes = set(self._frame.schema.values())
        if len(dtypes) > 1 or not all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes):
            return None
        matrix = self._frame.to_numpy() if dtypes else np.empty((len(self._frame), 0))
        has_integer_gaps = matrix.dtype.kind == "f" and any(dtype.is_integer() for dtype in dtypes)
        return matrix if matrix.dtype.kind in "biuf" and not has_integer_gaps else None

    def columns(self) -> list[GivenColumn]:
        pairs = zip(self._frame.iter_columns(), self.names)
        return [_given_column(series, name, self.argument) for series, name in pairs]
