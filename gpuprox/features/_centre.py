"""The fitted centre of some columns, held so that subtracting it loses nothing."""

from __future__ import annotations

from typing import NamedTuple

from gpuprox._numerics.exact import difference
from gpuprox._types import Array, Namespace, dtype_name


class Centre(NamedTuple):
    """The row `origin + offset`. The origin is in the data's dtype, and the offset is what that dtype cannot hold."""

    origin: Array
    offset: Array

    def normalized(self, xp: Namespace) -> Centre:
        """The same centre, with the nearest value of its dtype as the origin."""
        if dtype_name(self.origin) not in ("float32", "float64"):
            return self
        nearest = xp.astype(self.origin + self.offset, self.origin.dtype)
        return Centre(nearest, self.offset - difference(xp, nearest, self.origin))

    def subtract_from(self, xp: Namespace, rows: Array, allow_float32: bool = True) -> Array:
        """In float32 if the rows and the origin both are, and otherwise in the widest float."""
        if allow_float32 and rows.dtype == self.origin.dtype == xp.float32:
            return (rows - self.origin) - xp.astype(self.offset, xp.float32)
        return difference(xp, rows, self.origin) - self.offset
