"""What is known of a table's columns, and is needed to read another table in the same way."""

from __future__ import annotations

from typing import Any, NamedTuple


class Column(NamedTuple):
    """How one column becomes numbers."""

    name: Any
    kind: str = "numeric"
    codes: dict[Any, int] | None = None  # of categories
    origin: Any = None  # taken from dates, durations and integers that no float holds
    declared_range: int | None = None
    has_time_zone: bool = False
    is_text: bool = False
    is_empty: bool = False  # it had no value, so its dtype says nothing


class Schema(NamedTuple):
    """Without `has_names`, as for an array or a series with integer labels, columns may be matched by position."""

    columns: tuple[Column, ...]
    has_names: bool = True

    @property
    def names(self) -> list[Any]:
        return [column.name for column in self.columns]

    @property
    def holds_own_numbers(self) -> bool:
        """Whether the matrix holds the table's values as they are, so that an array may stand for the table."""
        return all(column.codes is None and column.origin is None for column in self.columns)
