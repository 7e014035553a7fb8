"""Operands of `Backend.elementwise` that are not arrays to broadcast."""

from __future__ import annotations

from typing import NamedTuple

from gpuprox._types import Array


class Positions(NamedTuple):
    """The whole numbers below `length`, along the last axis (−1) or the one before it (−2)."""

    length: int
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,) if self.axis == -1 else (self.length, 1)


class Lookup(NamedTuple):
    """An array that is read only by `xp.take_along_axis(array, places, axis=-1)`, at places within its bounds."""

    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """As it broadcasts."""
        return (*self.array.shape[:-1], 1)
