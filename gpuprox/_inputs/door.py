"""The one door for data: every array, list, series and table that a caller gives is read by `read_data`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gpuprox._inputs.ambiguity import check_index_order, row_labels_of
from gpuprox._inputs.arrays import is_float_tensor, is_series, is_sparse, is_table, library
from gpuprox._inputs.columns import GivenColumn, column_of_array
from gpuprox._inputs.conversion import as_any_array, as_array, holds_numbers, require_real_numbers, with_exact_integers
from gpuprox._inputs.embeddings import embedding_matrix
from gpuprox._inputs.encoding import encode_columns, takes_categories
from gpuprox._inputs.forking import no_fork
from gpuprox._inputs.integers import exceeds_float64
from gpuprox._inputs.matching import find_columns, order_like
from gpuprox._inputs.schema import Column, Schema
from gpuprox._types import Array

VectorAs = Literal["row", "column", "keep"]


class Data(NamedTuple):
    """An argument as an array of real numbers in its own library, with rows along the last axis but one."""

    array: Array
    argument: str
    is_vector: bool = False  # it was given as one, and is now one row or one column
    schema: Schema | None = None  # of a table, a series, or an array of text or objects
    table: Any = None  # as it was given, for results that take its labels
    row_labels: Any = None  # pandas' index
    found_columns: Sequence[int] | None = None  # where the measure's `column_names` were, if they were found

    @property
    def names(self) -> Sequence[Any]:
        return self.schema.names if self.schema else range(self.array.shape[-1])

    @property
    def is_categorical(self) -> list[bool] | None:
        """For each column, whether it now holds codes."""
        return [column.codes is not None for column in self.schema.columns] if self.schema else None

    def check_pairs_with(self, other: Data) -> None:
        """For functions that pair each row with the same row of another argument."""
        check_index_order(self.row_labels, other.row_labels, self.argument, other.argument)


def read_data(
    value: Any,
    argument: str,
    *,
    vector: VectorAs = "row",
    reads: str = "numbers",
    kinds: Any = None,
    like: Schema | None = None,
    column_names: Sequence[Collection[str]] = (),
    alternative: str = "",
) -> Data:
    """Read what a caller gave, with no copy where that can be avoided.

    Args:
        argument: Its name, for messages.
        vector: Whether a vector becomes one "row" or one "column". "keep" leaves any array's shape as it is. With
            "column", the columns are variables, and may be dates or ordered categories.
        reads: What its values stand for: as `Measure.reads` says, or "labels" for entropies.
        kinds: The kinds that the caller declared for its columns.
        like: The schema of the reference, to which its columns and categories are matched.
        column_names: See `Measure`.
        alternative: More advice for a column that is refused, such as a measure that would take it.
    """
    is_plain = type(value) is np.ndarray and value.dtype.kind in "biuf" and like is None and kinds is None
    if is_plain and value.ndim > 1:  # small calls skip the rest
        return Data(as_array(value, argument), argument)
    if like is None and kinds is None and is_float_tensor(value) and value.ndim > 1:
        return Data(value, argument)
    return _Reader(argument, vector, reads, kinds, like, column_names, alternative).read(value)


class _Reader(NamedTuple):
    argument: str
    vector: VectorAs
    reads: str
    kinds: Any
    like: Schema | None
    column_names: Sequence[Collection[str]]
    alternative: str

    def read(self, value: Any) -> Data:
        if _are_labelled_rows(value, self.argument):
            value = type(value[0].to_frame())(list(value))
        if isinstance(value, np.ndarray | list | tuple):
            return self._array(value)
        if not (is_table(value) or is_series(value) or library(value) == "pyarrow"):
            return self._array(value)
        index = row_labels_of(value)
        embeddings = embedding_matrix(value, self.argument, takes_tuples=not takes_categories(self.reads))
        if embeddings is not None:
            return self._array(embeddings)._replace(row_labels=index)
        if is_table(value):
            return self._table(value)._replace(table=value, row_labels=index)
        if not is_series(value) or self.vector == "keep":
            return self._array(value)
        if self.vector == "column":
            return self._table(value.to_frame())._replace(is_vector=True, row_labels=index)
        return self._series_as_row(value, index)

    def _array(self, value: Any) -> Data:
        array = with_exact_integers(value, as_any_array(value, self.argument))
        is_vector = array.ndim == 1 and self.vector != "keep"
        if is_vector:
            array = _as_matrix(array, self.vector)
        like = self.like
        must_take_codes = like is not None and not like.has_names and not like.holds_own_numbers
        if array.ndim == 2 and array.shape[1] and (self._has_values_to_encode(array) or must_take_codes):
            data = self._matrix_by_columns(np.asarray(array), range(array.shape[1]), has_names=False)
            return data._replace(is_vector=is_vector)
        require_real_numbers(array, value, self.argument)
        if like and not like.holds_own_numbers:
            raise TypeError(
                f"{self.argument} must be a table, because the reference has categories or dates to match by value"
            )
        if array.ndim == 0 and self.vector != "keep":
            raise ValueError(f"{self.argument} must be a row or a matrix of rows, got a single number")
        has_its_width = like is not None and array.shape[-1:] == (len(like.columns),)
        return Data(array, self.argument, is_vector, like if has_its_width else None)

    def _has_values_to_encode(self, array: Array) -> bool:
        """Text, dates, objects, or integers that may be codes and that a float would round together."""
        if not isinstance(array, np.ndarray):
            return False
        return array.dtype.kind in "OSUTMm" or (self.kinds is not None and exceeds_float64(np, array))

    def _series_as_row(self, series: Any, index: Any) -> Data:
        """pandas gives one row as a series, whose labels are the table's column names."""
        names = list(range(len(series)) if index is None else index)
        has_names = index is not None and all(isinstance(name, str | tuple) for name in names)
        row = as_any_array(series.to_numpy(), self.argument)[None, :]
        return self._matrix_by_columns(row, names, has_names)._replace(is_vector=True)

    def _matrix_by_columns(self, matrix: np.ndarray, names: Sequence[Any], has_names: bool) -> Data:
        found = self._found_columns(names, has_names)
        order = found or self._order(names, has_names)
        has_names = has_names and not found
        if order is not None:
            matrix, names = matrix[:, order], [names[k] for k in order]
        is_described = not takes_categories(self.reads) or (self.like and self.like.holds_own_numbers)
        if holds_numbers(matrix) and is_described:
            return self._plain(matrix, names, has_names)._replace(found_columns=found)
        columns = [column_of_array(name, items, self.argument) for name, items in zip(names, matrix.T)]
        return self._encoded(columns, has_names)._replace(found_columns=found)

    def _table(self, value: Any) -> Data:
        with no_fork:  # narwhals is slow to import, and arrays never need it
            from gpuprox._inputs.tables import Table

        table = Table(value, self.argument)
        found = self._found_columns(table.names, has_names=True)
        order = found or self._order(table.names, has_names=True)
        if order is not None:
            table.select(order)
        matrix = None if takes_categories(self.reads) and table.names else table.plain_matrix()
        if matrix is None:
            return self._encoded(table.columns(), has_names=not found)._replace(found_columns=found)
        return self._plain(matrix, table.names, has_names=not found)._replace(found_columns=found)

    def _found_columns(self, names: Sequence[Any], has_names: bool) -> list[int] | None:
        """The positions of the columns that the measure asks for by name, such as latitude and longitude."""
        return find_columns(names, self.column_names) if self.column_names and has_names else None

    def _order(self, names: Sequence[Any], has_names: bool) -> list[int] | None:
        """Which columns to take to match the reference's, if not all as they stand."""
        if self.like is None:
            return None
        order = order_like(names, has_names, self.like, self.argument)
        if order is None and len(names) != len(self.like.columns):
            widths = f"got {len(names)} in {self.argument} and {len(self.like.columns)} in the reference"
            raise ValueError(f"X and Y must have the same number of columns, {widths}")
        return order

    def _plain(self, matrix: np.ndarray, names: Sequence[Any], has_names: bool) -> Data:
        return Data(matrix, self.argument, schema=self.like or Schema(tuple(map(Column, names)), has_names))

    def _encoded(self, given: list[GivenColumn], has_names: bool) -> Data:
        matrix, columns = encode_columns(
            given,
            self.argument,
            reads=self.reads,
            kinds=self.kinds,
            like=self.like.columns if self.like else None,
            are_variables=self.vector == "column",
            alternative=self.alternative,
        )
        return Data(matrix, self.argument, schema=Schema(tuple(columns), has_names))


def _is_pandas_series(value: Any) -> bool:
    return hasattr(value, "iloc") and is_series(value)


def _are_labelled_rows(value: Any, argument: str) -> bool:
    """Whether this is a list of pandas' series with the same labels, which may be in any order."""
    if not (isinstance(value, list | tuple) and value and all(map(_is_pandas_series, value))):
        return False
    labels = set(value[0].index)
    are_alike = all(set(row.index) == labels for row in value)
    if not are_alike and all(isinstance(label, str) for row in value for label in row.index):
        raise ValueError(f"{argument} holds series with different labels: align them with pandas.DataFrame({argument})")
    return are_alike and all(row.index.is_unique for row in value)


def _as_matrix(array: Array, vector: VectorAs) -> Array:
    if is_sparse(array):
        return array.reshape((1, -1) if vector == "row" else (-1, 1))
    return array[None, :] if vector == "row" else array[:, None]
