"""Put a table's column names on results between columns."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuprox._inputs.arrays import library


def labelled(table: Any, values: np.ndarray, rows: Sequence[Any] | None, columns: Sequence[Any]) -> Any:
    """In the library of `table`. pandas has an index for `rows`; elsewhere they are in the order of their table."""
    if hasattr(table, "iloc"):
        return _with_pandas_labels(table, values, rows, columns)
    names = list(map(str, columns))
    arrays = list(np.ascontiguousarray(np.atleast_2d(values).T))
    if library(table) == "pyarrow":  # whose names may repeat
        return sys.modules["pyarrow"].table(arrays, names)
    return nw.from_dict(dict(zip(names, arrays)), backend=nw.from_native(table).implementation).to_native()


def _with_pandas_labels(table: Any, values: np.ndarray, rows: Sequence[Any] | None, columns: Sequence[Any]) -> Any:
    pandas = nw.get_native_namespace(nw.from_native(table.iloc[:0, :1].set_axis([0], axis=1)))

    def as_index(labels: Sequence[Any] | None) -> Any:
        """The table's own columns keep their levels and their names."""
        if labels is None or isinstance(labels, pandas.Index):
            return labels
        return table.columns if list(labels) == list(table.columns) else pandas.Index(labels)

    if values.ndim == 1:
        return pandas.Series(values, as_index(columns))
    return pandas.DataFrame(values, as_index(rows), as_index(columns), copy=False)
