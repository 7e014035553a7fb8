"""What it takes to turn columns into standard scores, with nothing lost to their origin or their scale."""

from __future__ import annotations

from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._numerics.exact import difference
from gpuprox._numerics.moments import Moments
from gpuprox._types import Array, Namespace, dtype_name


class Standardization(NamedTuple):
    """Each field is one row. A column's mean is `origin + offset`, a sum that no one float may hold."""

    origin: Array
    offset: Array
    deviation: Array  # over n − 1, and 0 for a constant column

    @staticmethod
    def of_moments(moments: Moments) -> Standardization:
        return Standardization(moments.origin, moments.unit * moments.mean, moments.deviation())

    @staticmethod
    def of(backend: Backend, values: Array) -> Standardization:
        """Of whole columns, in one or two passes that read no value back. A column with NaN or inf gets NaN."""
        origin = values[..., :1, :]
        n = float(values.shape[-2])
        if dtype_name(values) == "float32":
            sums, squares = backend.column_sums(_shifted_and_squared, values, origin)
            return Standardization(origin, *backend.elementwise(_from_raw_sums, sums, squares, n))
        offset, unit = backend.column_sums(_shares_of_means, values, origin, 1 / n)
        (scatter,) = backend.column_sums(_squared_in_units, values, origin, offset, unit)
        return Standardization(origin, offset, backend.elementwise(_from_scatter, scatter, unit, n))

    @staticmethod
    def rough(backend: Backend, values: Array) -> Standardization:
        """Leaves out NaN, and has only the size of the deviation right. That serves sums which are centred again."""
        if "float" not in dtype_name(values):
            return Standardization.of(backend, values)
        share = 1 / values.shape[-2]
        sums, present_share = backend.column_sums(_present_shares, values, share)
        origin = sums / present_share
        sums, distances = backend.column_sums(_present_shares_of_means, values, origin, share)
        return Standardization(origin, sums / present_share, distances / present_share)


def nonzero_scale(xp: Namespace, scale: Array) -> Array:
    return xp.where(scale == 0, 1.0, scale)


def standard_scores(xp: Namespace, values: Array, origin: Array, offset: Array, deviation: Array) -> Array:
    """In the widest float. A constant column gives 0."""
    return (difference(xp, values, origin) - offset) * (1 / nonzero_scale(xp, deviation))


# In one pass. float64 holds the square of any float32, and has 29 bits to spare for what cancels.


def _shifted_and_squared(xp: Namespace, values: Array, origin: Array) -> tuple[Array, Array]:
    shifted = difference(xp, values, origin)
    return shifted, shifted * shifted


def _from_raw_sums(xp: Namespace, sums: Array, squares: Array, n: float) -> tuple[Array, Array]:
    offset = sums / n
    return offset, xp.sqrt((squares - sums * offset) / (n - 1))


# In two passes. The unit is the mean distance from the origin, which keeps the squares in range.


def _shares_of_means(xp: Namespace, values: Array, origin: Array, share: float) -> tuple[Array, Array]:
    shifted = difference(xp, values, origin) * share
    return shifted, xp.abs(shifted)


def _squared_in_units(xp: Namespace, values: Array, origin: Array, offset: Array, unit: Array) -> tuple[Array]:
    scores = standard_scores(xp, values, origin, offset, unit)
    return (scores * scores,)


def _from_scatter(xp: Namespace, scatter: Array, unit: Array, n: float) -> Array:
    return unit * xp.sqrt(scatter / (n - 1))


# Among NaN, where no one row can be the origin.


def _present_shares(xp: Namespace, values: Array, share: float) -> tuple[Array, Array]:
    is_missing = xp.isnan(values)
    return xp.where(is_missing, 0.0, values) * share, xp.where(is_missing, 0.0, share)


def _present_shares_of_means(xp: Namespace, values: Array, origin: Array, share: float) -> tuple[Array, Array]:
    return _shares_of_means(xp, xp.where(xp.isnan(values), origin, values), origin, share)
