"""pandas, Polars and Arrow tables as matrices: columns matched by name, and categories by value."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from gpuprox._inputs.integers import exceeds_float64, numbers_the_rows
from gpuprox._inputs.schema import Column, Schema
from gpuprox._messages import listed, warn

_UNSEEN = -1e15  # a code that is far from every level
_TEXT = (nw.Categorical, nw.String)
_SECOND = np.timedelta64(1, "s")


def as_frame(table: Any, argument: str) -> Any:
    try:
        frame = nw.from_native(table)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{argument} must have distinct column names: {error}") from error
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{argument} is a lazy table: collect or compute it first")
    return frame


def present_values(series: Any) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the rows that have a value, and those values in the dtype that they really have."""
    present = ~np.asarray(series.is_null().to_numpy(), bool)
    values = np.asarray((series if present.all() else series.drop_nulls()).to_numpy())
    if values.dtype == object:
        kinds = set(map(type, values))
        for base, dtype in _OBJECTS:
            if all(issubclass(kind, base) for kind in kinds):
                return present, values.astype(dtype)
    return present, values


_OBJECTS: list[tuple[Any, str]] = [
    (bool | np.bool_, "bool"),
    (numbers.Number, "float64"),
    (datetime.date, "datetime64[us]"),
    (datetime.timedelta, "timedelta64[us]"),
]


def _levels(series: Any) -> list[Any] | None:
    if series.dtype == nw.Enum:
        return list(series.dtype.categories)
    ordered = series.dtype == nw.Categorical and nw.is_ordered_categorical(series)
    return series.to_arrow().dictionary.to_pylist() if ordered else None


def _looks_like_id(values: np.ndarray, column: Column) -> bool:
    is_discrete = column.codes is not None or values.dtype.kind in "iu"
    if column.kind == "ordinal" or not is_discrete or not values.size:
        return False
    return numbers_the_rows(np, values if column.codes is None else np.asarray(_numbers(values, column, "")))


def _has_time_zone(series: Any) -> bool:
    return getattr(series.dtype, "time_zone", None) is not None


def _describe(series: Any, values: np.ndarray, kind: str | None) -> Column:
    """How a column of the reference becomes numbers, as the `kind` that was declared or that its dtype suggests."""
    name, levels, letter = series.name, _levels(series), values.dtype.kind
    if kind is None:
        nominal = series.dtype in _TEXT or letter not in "biufmM"
        kind = "ordinal" if levels is not None else "nominal" if nominal else "binary" if letter == "b" else "numeric"
    if kind == "ordinal" and levels is not None:
        return Column(name, kind, {level: k for k, level in enumerate(levels)}, None, max(0, len(levels) - 1))
    huge = exceeds_float64(np, values)
    if kind in ("nominal", "binary") and (letter not in "biuf" or huge or series.dtype in _TEXT):
        return Column(name, kind, {value: k for k, value in enumerate(dict.fromkeys(_keys(values)))})
    if letter not in "biufmM" and kind in ("numeric", "ordinal", "asymmetric"):
        needs = "an ordered category or enum, which declares its levels" if kind == "ordinal" else "numbers"
        raise TypeError(f"column {name!r} holds text, but to be {kind} it needs {needs}")
    if letter in "mM":
        origin = values[0] if values.size else np.zeros((), values.dtype)[()]
        return Column(name, kind, None, origin, has_time_zone=_has_time_zone(series))
    return Column(name, kind, None, int(values.min()) if huge and kind != "asymmetric" else None)


def _keys(values: np.ndarray) -> list[Any]:
    """Values that are equal in a dict when they are equal in fact."""
    return list(values) if values.dtype.kind in "mM" else values.tolist()


def _numbers(values: np.ndarray, column: Column, argument: str) -> Any:
    letter = values.dtype.kind
    if column.kind == "ignore" or not values.size:
        return 0
    if column.codes is not None:
        return [column.codes.get(key, _UNSEEN) if key == key else np.nan for key in _keys(values)]
    wanted = column.origin.dtype.kind if isinstance(column.origin, np.generic) else "biuf"
    if letter not in wanted:
        got = {"M": "dates", "m": "durations", "c": "complex numbers"}.get(
            letter, "numbers" if letter in "biuf" else "text"
        )
        raise TypeError(f"column {column.name!r} of {argument} holds {got}, unlike that of the reference")
    if letter in "mM":
        # Whole seconds apart from the rest, since centuries of nanoseconds would wrap.
        seconds, start = (own.astype(f"{letter}8[s]") for own in (values, column.origin))
        return (seconds - start) / _SECOND + ((values - seconds) - (column.origin - start)) / _SECOND
    return values if column.origin is None else values.astype(object) - column.origin


def _aligned(frame: Any, argument: str, like: Schema) -> Any:
    names, given = like.names, frame.columns
    if names == given:
        return frame
    for word, these, those in (("lacks", names, set(given)), ("has the extra", given, set(names))):
        if odd := [name for name in these if name not in those]:
            raise ValueError(f"{argument} {word} {listed('column', odd)}: tables are matched by column name")
    return frame[:, [given.index(name) for name in names]]


def _numeric_matrix(frame: Any, argument: str) -> np.ndarray:
    dtypes = set(frame.schema.values())
    if all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes) and len(dtypes) == 1:
        matrix = frame.to_numpy()
        if matrix.dtype.kind in "biuf":
            return matrix
    parts = []
    for series in frame.iter_columns():
        present, values = present_values(series)
        if values.dtype.kind not in "biuf" or series.dtype in (nw.Categorical, nw.Enum):
            raise TypeError(
                f"column {series.name!r} of {argument} holds {series.dtype} values, which are not numbers: "
                "drop it, or use metric='gower' for a mixed table"
            )
        parts.append((present, values))
    dtype = np.result_type(*(values.dtype for _, values in parts), bool)
    if not all(present.all() for present, _ in parts) or dtype.kind == "f":
        dtype = np.dtype("float32" if all(values.dtype in ("float32", "float16") for _, values in parts) else "float64")
    matrix = np.full((len(parts), len(frame)), np.nan if dtype.kind == "f" else 0, dtype)
    for name, row, (present, values) in zip(frame.columns, matrix, parts):
        if dtype.kind == "f" and exceeds_float64(np, values):
            warn(f"column {name!r} of {argument} has integers that float64 rounds: subtract an offset from it first")
        row[present] = values
    return matrix.T


def _declared(kinds: Any, names: Sequence[Any]) -> list[str | None]:
    if isinstance(kinds, Mapping):
        return [kinds.get(name, None if k in names else kinds.get(k)) for k, name in enumerate(names)]
    if isinstance(kinds, str):
        raise TypeError(f"kinds must be a mapping from columns or a sequence, got {kinds!r}")
    return [*(kinds or ()), *[None] * len(names)]


def is_row_of_a_table(series: Any, like: Schema | None) -> bool:
    """pandas gives one row as a series, whose labels are the table's column names."""
    labels = list(getattr(series, "index", ()))
    if not labels:
        return False
    return all(isinstance(label, str) for label in labels) or (like is not None and set(labels) == set(like.names))


def read_table(table: Any, argument: str, reads: str, kinds: Any, like: Schema | None) -> tuple[np.ndarray, Schema]:
    frame = as_frame(table, argument)
    frame = _aligned(frame, argument, like) if like else frame
    if reads not in ("codes", "mixed", "labels"):
        return _numeric_matrix(frame, argument), like or Schema(tuple(map(Column, frame.columns)))
    matrix, columns = np.full((len(frame.columns), len(frame)), np.nan), []
    for k, (series, kind) in enumerate(zip(frame.iter_columns(), _declared(kinds, frame.columns))):
        present, values = present_values(series)
        if values.size and not isinstance(values[0], Hashable):
            raise TypeError(
                f"column {series.name!r} of {argument} holds {type(values[0]).__name__} values, not single ones"
            )
        if reads == "labels" and exceeds_float64(np, values):  # their order is all that counts
            values = np.unique(values, return_inverse=True)[1] * 2
        column = like.columns[k] if like else _describe(series, values, "nominal" if reads == "codes" else kind)
        if reads == "mixed" and not like and kind is None and _looks_like_id(values, column):
            advice = f"pass kinds={{{column.name!r}: 'ignore'}}, or declare its kind"
            warn(f"column {column.name!r} looks like an ID, since every row has its own value: {advice}", UserWarning)
        if (
            values.size
            and values.dtype.kind == "M"
            and column.origin is not None
            and column.has_time_zone != _has_time_zone(series)
        ):
            raise TypeError(f"column {column.name!r} has a time zone in only one of the tables: give it one in both")
        matrix[k, present] = _numbers(values, column, argument)
        columns.append(column)
    narrow = set(frame.schema.values()) == {nw.Float32}
    return matrix.T.astype("float32" if narrow else "float64", copy=False), Schema(tuple(columns))
