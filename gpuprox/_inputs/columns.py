"""One column as it was given, from any table or array, with its values in the dtype that they really have."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.conversion import is_number, missing_mask, numbers_from_objects
from gpuprox._messages import DtypeError


class GivenColumn(NamedTuple):
    name: Any
    is_present: np.ndarray
    values: np.ndarray  # of the rows that have one: booleans, numbers, dates, durations, or text and other objects
    is_category: bool = False  # by its dtype, whatever its values are
    levels: np.ndarray | None = None  # of an ordered category
    is_text: bool = False  # by its dtype, even if it has no values
    has_time_zone: bool = False
    container: str | None = None  # the type of its items, if each is a list or the like

    @property
    def holds(self) -> str:
        """What it holds, in words."""
        if self.is_category:
            return "categories"
        if self.container:
            return "containers"
        words = {"M": "dates", "m": "durations", "c": "complex numbers"} | dict.fromkeys("biuf", "numbers")
        return "text" if self.is_text else words.get(self.values.dtype.kind, "text")

    def require_single_values(self, argument: str) -> None:
        if self.container:
            raise DtypeError(
                f"column {self.name!r} of {argument} holds a {self.container}, not a single value. Each value of "
                "this argument must be a string, a date or a number: "
                "drop it or, if it holds vectors, pass that column alone"
            )


def _in_utc(moment: Any) -> Any:
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(moment, "tzinfo", None) else moment


def _since_midnight(time: datetime.time) -> datetime.timedelta:
    clock = datetime.timedelta(hours=time.hour, minutes=time.minute, seconds=time.second, microseconds=time.microsecond)
    return clock - (time.utcoffset() or datetime.timedelta())


def _converted(items: np.ndarray, convert: Callable[[Any], Any], dtype: str) -> np.ndarray:
    return np.array([convert(item) for item in items], dtype)


def _typed(column: GivenColumn, argument: str) -> GivenColumn:
    """Objects that are all numbers, all dates, all durations or all times of day get a dtype of that kind."""
    items = column.values
    one_of_each_type = list({type(item): item for item in items}.values())

    def are_all(kind: Any) -> bool:
        return all(isinstance(item, kind) for item in one_of_each_type)

    if all(map(is_number, one_of_each_type)):
        return column._replace(values=numbers_from_objects(items))
    if are_all(datetime.date | np.datetime64):
        zoned = {getattr(item, "tzinfo", None) is not None for item in items}
        if len(zoned) > 1:
            raise TypeError(f"column {column.name!r} of {argument} has a time zone in only some rows: give one to all")
        return column._replace(values=_converted(items, _in_utc, "datetime64[us]"), has_time_zone=zoned.pop())
    if are_all(datetime.timedelta | np.timedelta64):
        return column._replace(values=items.astype("timedelta64[us]"))
    if are_all(datetime.time):
        return column._replace(values=_converted(items, _since_midnight, "timedelta64[us]"))
    if all(hasattr(item, "to_timestamp") for item in one_of_each_type):  # pandas' periods, by their starts
        return column._replace(values=_converted(items, lambda period: period.to_timestamp(), "datetime64[us]"))
    if unhashable := [type(item).__name__ for item in one_of_each_type if type(item).__hash__ is None]:
        return column._replace(container=unhashable[0])
    return column


def given_column(name: Any, is_present: np.ndarray, values: np.ndarray, argument: str, **facts: Any) -> GivenColumn:
    """`facts` are the fields that a table's dtype gives."""
    column = GivenColumn(name, is_present, values, **facts)
    if values.dtype.kind == "S":
        return column._replace(values=np.char.decode(values, "latin-1"))
    return _typed(column, argument) if values.dtype == object and not column.is_text else column


def column_of_array(name: Any, items: np.ndarray, argument: str) -> GivenColumn:
    is_present = ~missing_mask(items)
    return given_column(name, is_present, items[is_present], argument)
