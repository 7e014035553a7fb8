"""The one door for data: every array, list, series and table that a caller gives is read by `read_data`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gpuprox._inputs.arrays import as_array, is_array, is_series, is_sparse, is_table, stacked
from gpuprox._inputs.labels import read_labels
from gpuprox._inputs.schema import Schema
from gpuprox._types import Array

VectorAs = Literal["row", "column", "keep"]


class Data(NamedTuple):
    """An argument as an array of real numbers in its own library, with rows along the last axis but one."""

    array: Array
    argument: str
    is_vector: bool = False  # it was given as one, and is now one row or one column
    schema: Schema | None = None  # of a table
    table: Any = None  # as it was given, for results that take its labels
    is_categorical: Sequence[bool] | None = None  # for each column, whether it now holds codes

    @property
    def names(self) -> Sequence[Any]:
        return self.schema.names if self.schema else range(self.array.shape[-1])


def read_data(
    value: Any,
    argument: str,
    *,
    vector: VectorAs = "row",
    reads: str = "numbers",
    kinds: Any = None,
    like: Schema | None = None,
) -> Data:
    """Read what a caller gave, with no copy where that can be avoided.

    Args:
        argument: Its name, for messages.
        vector: Whether a vector becomes one "row" or one "column". "keep" leaves any array's shape as it is.
        reads: What its values stand for: as `Measure.reads` says, or "labels" for entropies.
        kinds: The kinds that the caller declared for a table's columns.
        like: The schema of the reference, to which a table's columns and categories are matched.
    """
    if type(value) is not np.ndarray and (is_table(value) or (is_series(value) and vector != "keep")):
        return _read_table(value, argument, vector, reads, kinds, like)
    is_categorical = None
    if reads == "labels":
        value = stacked(value, argument)
        is_other_library = (is_array(value) or is_sparse(value)) and not isinstance(value, np.ndarray)
        if not is_other_library and (labels := read_labels(value)):
            value, is_categorical = labels
    array = as_array(value, argument)
    if like and not like.holds_own_numbers:
        raise TypeError(f"{argument} must be a table, because the reference has categories or dates to match by value")
    if array.ndim > 1 or vector == "keep":
        return Data(array, argument, is_categorical=is_categorical)
    if array.ndim == 0:
        raise ValueError(f"{argument} must be a row or a matrix of rows, got a single number")
    return Data(_as_matrix(array, vector), argument, True, is_categorical=is_categorical)


def _as_matrix(array: Array, vector: VectorAs) -> Array:
    if is_sparse(array):
        return array.reshape((1, -1) if vector == "row" else (-1, 1))
    return array[None, :] if vector == "row" else array[:, None]


def _read_table(value: Any, argument: str, vector: VectorAs, reads: str, kinds: Any, like: Schema | None) -> Data:
    from gpuprox._inputs import tables  # narwhals is slow to import, and arrays never need it

    table = value if is_table(value) else None
    if table is not None:
        frame = table
    elif vector == "column":
        frame = value.to_frame()
    elif tables.is_row_of_a_table(value, like):
        frame = value.to_frame().T.infer_objects()
    else:
        column, _ = tables.read_table(value.to_frame(), argument, "numbers", None, None)
        return Data(column.T, argument, True)
    matrix, schema = tables.read_table(frame, argument, reads, kinds, like)
    return Data(matrix, argument, table is None, schema, table, [column.codes is not None for column in schema.columns])
