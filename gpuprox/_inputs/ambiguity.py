"""Input that can be read in two ways gets a message that names the cause, and both ways out."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.columns import GivenColumn
from gpuprox._inputs.integers import numbers_the_rows
from gpuprox._messages import warn

_SAMPLED_VALUES = 2000
_MIN_DISTINCT = 3  # two numbers differ just as two categories do
_MIN_DISTINCT_LABELS = 10  # fewer are likely to be classes that happen to be numbered
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = "|".join(
    [
        r"\d{4}[-/]\d\d?([-/]\d\d?)?",
        r"\d{4}-?q[1-4]",
        r"\d\d?[-/]\d\d?[-/](\d\d){1,2}",
        r"\d\d?\.\d\d?\.\d{4}",
        rf"{_MONTH}[ -](\d\d?,? )?\d{{4}}",
        rf"\d\d?[ -]{_MONTH}[ -](\d\d){{1,2}}",
    ]
)
_PATTERNS = {
    "dates": re.compile(rf"([a-z]+, )?({_DAY})([ T]{_TIME}.*)?|{_TIME}", re.IGNORECASE),
    # With a sign, a currency, separators or a percent sign.
    "numbers": re.compile(r"[-+]?[$€£]? ?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)? ?%?", re.IGNORECASE),
}


_CODE = re.compile(r"0\d+")  # a leading zero marks a column of codes, such as postcodes


class Misread(NamedTuple):
    """Text that mostly reads as numbers or as dates."""

    reads_as: str
    distinct_count: int
    stray: str | None  # a value that does not

    def __str__(self) -> str:
        cause = "" if self.stray is None else f", but for values such as {self.stray!r}"
        return f"holds text that reads as {self.reads_as}{cause}"

    @property
    def conversion(self) -> str:
        if self.reads_as == "dates":
            return "convert it with pandas.to_datetime and its format"
        return "remove any units, separators and placeholders, and convert it with pandas.to_numeric"


def misread_text(column: GivenColumn) -> Misread | None:
    if column.holds != "text":
        return None
    sample = column.values[:: 1 + len(column.values) // _SAMPLED_VALUES]
    counts = Counter(str(value).strip() for value in sample)
    if any(map(_CODE.fullmatch, counts)):
        return None
    for reads_as, pattern in _PATTERNS.items():
        matching = {text for text in counts if pattern.fullmatch(text)}
        if 2 * sum(counts[text] for text in matching) > len(sample):
            return Misread(reads_as, len(matching), next((text for text in counts if text not in matching), None))
    return None


def warn_if_kind_is_doubtful(column: GivenColumn, numbers: np.ndarray, kind: str) -> None:
    """For a column of a mixed table, whose `kind` was inferred. `numbers` are its values or their codes."""
    name = column.name
    misread = misread_text(column)
    if misread and misread.distinct_count >= _MIN_DISTINCT:
        declare = f"pass kinds={{{name!r}: 'nominal'}} if these are categories"
        warn(f"column {name!r} {misread}, and is taken as nominal: {misread.conversion}, or {declare}", UserWarning)
    elif (
        (kind == "nominal" or column.values.dtype.kind in "iu") and kind != "ordinal" and numbers_the_rows(np, numbers)
    ):
        advice = f"pass kinds={{{name!r}: 'ignore'}}, or declare its kind"
        warn(f"column {name!r} looks like an ID, since every row has its own value: {advice}", UserWarning)


def warn_if_not_labels(column: GivenColumn, argument: str) -> None:
    misread = misread_text(column)
    if misread and misread.distinct_count >= _MIN_DISTINCT_LABELS and misread.stray is not None:
        advice = f"{misread.conversion}, or make it categorical if these are labels"
        warn(f"column {column.name!r} of {argument} {misread}, and is taken as labels: {advice}", UserWarning)


def warn_of_unmatched_text(name: Any) -> None:
    warn(f"column {name!r} is text in only one table, and no value matches: give it one dtype in both", UserWarning)


def row_labels_of(value: Any) -> Any:
    """pandas' index. Nothing else labels its rows."""
    return value.index if hasattr(value, "iloc") else None


def check_index_order(first: Any, second: Any, first_name: str, second_name: str) -> None:
    """Rows are paired by position, which pandas' users would not expect of the same labels in another order."""
    if first is None or second is None or len(first) != len(second) or first.equals(second):
        return
    if first.nlevels == second.nlevels and first.isin(second).all() and second.isin(first).all():
        raise ValueError(
            f"{first_name} and {second_name} have the same index labels in another order: to pair rows by label, "
            f"pass {second_name}.loc[{first_name}.index], and to pair them by position, reset_index(drop=True) on both"
        )
