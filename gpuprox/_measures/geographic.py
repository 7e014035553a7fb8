"""The angle between two points of a sphere."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpuprox._types import Array, Namespace
from gpuprox.measure import SEMIMETRIC, Measure

_ROUNDING = 1e-3  # radians, by which a coordinate may pass its limit
_NEARLY_OPPOSITE = 0.99  # a haversine beyond which the arcsine is too steep
_MAX_HAVERSINE = 0.995  # for the formula that is not used, whose slope at 1 would still spoil a gradient


def _haversines(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    """Of the angle from a to b, and from a to the point opposite b."""
    north, east = (0.5 * xp.abs(a[..., k] - b[..., k]) for k in range(2))
    narrowing = xp.cos(a[..., 0]) * xp.cos(b[..., 0])
    opposite = xp.sin(0.5 * (a[..., 0] + b[..., 0])) ** 2 + narrowing * xp.cos(east) ** 2
    return xp.sin(north) ** 2 + narrowing * xp.sin(east) ** 2, opposite


def _angle(xp: Namespace, near: Array, far: Array) -> Array:
    direct, opposite = (2 * xp.asin(xp.sqrt(xp.clip(haversine, 0, _MAX_HAVERSINE))) for haversine in (near, far))
    return xp.repair(near > _NEARLY_OPPOSITE, math.pi - opposite, direct)


def _check_coordinates(xp: Namespace, rows: Array, argument: str, *, refuse: Callable[..., None]) -> tuple[str, Array]:
    if rows.shape[-1] != 2:
        raise ValueError(f"haversine takes two columns, latitude and longitude, but {argument} has {rows.shape[-1]}")
    sizes = xp.abs(xp.astype(rows, xp.float32))
    refuse(
        sizes[..., 0] > math.pi / 2 + _ROUNDING,
        f"{argument} has a latitude beyond ±π/2: haversine takes latitude, then longitude, in radians. "
        "Convert degrees with np.radians",
    )
    message = "longitudes beyond ±2π look like degrees: convert them with np.radians, or wrap radians into ±π"
    return message, sizes[..., 1] > 2 * math.pi + _ROUNDING


haversine = Measure(
    "haversine",
    term=_haversines,
    finish=_angle,
    check=_check_coordinates,
    column_names=(frozenset({"lat", "latitude"}), frozenset({"lon", "lng", "long", "longitude"})),
    grows=False,
    accepts=frozenset(),
    formula="the great-circle angle, from latitude and longitude in radians",
    bounds=(0, math.pi),
    axioms=SEMIMETRIC | {"triangle"},
)
