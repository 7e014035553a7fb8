"""Match a table's columns to the reference's, to those that a measure needs, or to the keys of an option."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gpuprox._inputs.schema import Schema
from gpuprox._messages import listed


def order_like(names: Sequence[Any], has_names: bool, like: Schema, argument: str) -> list[int] | None:
    """The place among `names` of each of the reference's columns, or None if they are in order already."""
    wanted = like.names
    if list(names) == wanted:
        return None
    places = {name: k for k, name in enumerate(names)}
    if places.keys() == set(wanted):
        if len(places) < max(len(names), len(wanted)):
            raise ValueError(
                f"{argument} and the reference repeat a column name, so they cannot be matched by name: "
                "give both the same columns in the same order, or make the names distinct"
            )
        return [places[name] for name in wanted]
    if not (has_names and like.has_names):
        return None
    if lacking := [name for name in wanted if name not in places]:
        raise ValueError(f"{argument} lacks {listed('column', lacking)}: tables are matched by column name")
    extra = [name for name in names if name not in set(wanted)]
    raise ValueError(f"{argument} has the extra {listed('column', extra)}: tables are matched by column name")


def by_name_or_position(given: Mapping[Any, Any], names: Sequence[Any], defaults: Sequence[Any]) -> list[Any]:
    """A value for each column. A key that is a column's name is never also taken as a position."""
    known = set(names)
    by_position = [default if k in known else given.get(k, default) for k, default in enumerate(defaults)]
    return [given.get(name, value) for name, value in zip(names, by_position)]


def _words(name: Any) -> set[str]:
    """As "pickup" and "lat" for "pickup_lat", "pickupLat" or "PICKUP LAT"."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))}


def find_columns(names: Sequence[Any], wanted: Sequence[Collection[str]]) -> list[int] | None:
    """For each set of words, the one column whose name has one of them. None if the names do not tell."""
    places = []
    for words in wanted:
        exact = [k for k, name in enumerate(names) if str(name).lower() in words]
        matches = exact or [k for k, name in enumerate(names) if _words(name) & set(words)]
        if not matches and len(names) == len(wanted):  # with no other columns, a part of a word is enough
            matches = [k for k, name in enumerate(names) if any(word in str(name).lower() for word in words)]
        if len(matches) != 1:
            return None
        places += matches
    return places if len(set(places)) == len(places) else None
