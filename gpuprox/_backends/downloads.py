"""The queue through which blocks of a result go from a backend to the route's storage."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpuprox._types import Array


class Arrival(NamedTuple):
    """A block in storage, with what the caller said of its place. The next `push` may overwrite its values."""

    place: Any
    values: Array


class Downloads:
    """Owns the blocks of one call that are on their way. By default they are in storage already, and arrive at once."""

    blocks_held = 1
    """How many blocks exist at a time, which share the memory for output."""

    def push(self, place: Any, block: Array) -> list[Arrival]:
        """Start a block on its way, and give the blocks that have arrived, in order."""
        return [Arrival(place, block)]

    def drain(self) -> list[Arrival]:
        """Wait for the blocks that are still on their way."""
        return []

    def keep(self, values: Array) -> Array:
        """An arrival's values, as an array that no later block overwrites."""
        return values
