"""Put a table's column names on results between columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np


def labelled(table: Any, values: np.ndarray, rows: Sequence[Any] | None, columns: Sequence[Any]) -> Any:
    """In the library of `table`. pandas has an index for `rows`; elsewhere they are in the order of their table."""
    frame = nw.from_native(table)
    if frame.implementation.is_pandas_like():
        library = nw.get_native_namespace(frame)
        return (
            library.Series(values, columns)
            if values.ndim == 1
            else library.DataFrame(values, rows, columns, copy=False)
        )
    data = dict(zip(map(str, columns), np.ascontiguousarray(np.atleast_2d(values).T)))
    return nw.from_dict(data, backend=frame.implementation).to_native()
