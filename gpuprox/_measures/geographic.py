"""Distances between two points of a sphere."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpuprox._types import Array, Namespace
from gpuprox.measure import SEMIMETRIC, Embedding, Measure

_EARTH_RADIUS = 6371.0088  # kilometres: the mean of the WGS 84 ellipsoid's axes
_DEGREE = math.pi / 180
_ROUNDING = 1e-3  # radians, by which a coordinate may pass its limit
_NEARLY_OPPOSITE = 0.99  # a haversine beyond which the arcsine is too steep
_MAX_HAVERSINE = 0.995  # for the formula that is not used, whose slope at 1 would still spoil a gradient


def _haversines(xp: Namespace, north: Array, east: Array, latitude_sum: Array, narrowing: Array) -> tuple[Array, Array]:
    """Of the angle from a to b, and from a to the point opposite b. `narrowing` is cos(lat a) · cos(lat b)."""
    north, east = 0.5 * xp.abs(north), 0.5 * xp.abs(east)
    opposite = xp.sin(0.5 * latitude_sum) ** 2 + narrowing * xp.cos(east) ** 2
    return xp.sin(north) ** 2 + narrowing * xp.sin(east) ** 2, opposite


def _of_radians(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    narrowing = xp.cos(a[..., 0]) * xp.cos(b[..., 0])
    return _haversines(xp, a[..., 0] - b[..., 0], a[..., 1] - b[..., 1], a[..., 0] + b[..., 0], narrowing)


def _cosine_of_latitude(xp: Namespace, degrees: Array) -> Array:
    """By the angle to the nearer pole, so that it is exact there."""
    return xp.sin(xp.where(degrees < 0, 90 + degrees, 90 - degrees) * _DEGREE)


def _degrees_east(xp: Namespace, a: Array, b: Array) -> Array:
    """The shorter way from b to a. Whole turns are taken from the larger longitude first, which rounds nothing."""
    turns = 360 * xp.round((a - b) * (1 / 360))
    return xp.where(xp.abs(a) > xp.abs(b), (a - turns) - b, a - (b + turns))


def _of_degrees(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    north = (a[..., 0] - b[..., 0]) * _DEGREE
    east = _degrees_east(xp, a[..., 1], b[..., 1]) * _DEGREE
    narrowing = _cosine_of_latitude(xp, a[..., 0]) * _cosine_of_latitude(xp, b[..., 0])
    return _haversines(xp, north, east, (a[..., 0] + b[..., 0]) * _DEGREE, narrowing)


def _angle(xp: Namespace, near: Array, far: Array) -> Array:
    direct, opposite = (2 * xp.asin(xp.sqrt(xp.clip(haversine, 0, _MAX_HAVERSINE))) for haversine in (near, far))
    return xp.repair(near > _NEARLY_OPPOSITE, math.pi - opposite, direct)


def _coordinate_sizes(xp: Namespace, rows: Array, argument: str, name: str) -> Array:
    if rows.shape[-1] != 2:
        raise ValueError(f"{name} takes two columns, latitude and longitude, but {argument} has {rows.shape[-1]}")
    return xp.abs(xp.astype(rows, xp.float32))


def _check_radians(xp: Namespace, rows: Array, argument: str, *, refuse: Callable[..., None]) -> tuple[str, Array]:
    sizes = _coordinate_sizes(xp, rows, argument, "haversine")
    refuse(
        sizes[..., 0] > math.pi / 2 + _ROUNDING,
        f"{argument} has a latitude beyond ±π/2: haversine takes latitude, then longitude, in radians. "
        "For degrees use great_circle, or convert them with np.radians",
    )
    message = "longitudes beyond ±2π look like degrees: convert them with np.radians, or wrap radians into ±π"
    return message, sizes[..., 1] > 2 * math.pi + _ROUNDING


def _check_degrees(xp: Namespace, rows: Array, argument: str, *, refuse: Callable[..., None]) -> tuple[str, Array]:
    sizes = _coordinate_sizes(xp, rows, argument, "great_circle") * _DEGREE
    refuse(
        sizes[..., 0] > math.pi / 2 + _ROUNDING,
        f"{argument} has a latitude beyond ±90: great_circle takes latitude, then longitude, in degrees. "
        "Swap the columns if longitude comes first, and set unknown places to NaN",
    )
    message = "longitudes beyond ±360 go round the globe again: set unknown places to NaN, or wrap them into ±180"
    return message, sizes[..., 1] > 2 * math.pi + _ROUNDING


def _unit_vectors(xp: Namespace, rows: Array, unit: float) -> Array:
    latitude, longitude = unit * rows[:, 0], unit * rows[:, 1]
    from_axis = xp.cos(latitude)
    return xp.stack([from_axis * xp.cos(longitude), from_axis * xp.sin(longitude), xp.sin(latitude)], axis=1)


def _angle_of_chord(xp: Namespace, chord: Array) -> Array:
    """The first terms of the series of 2·asin(chord / 2), which are all positive."""
    square = chord**2
    return chord * (1 + square * (1 / 24 + square * (3 / 640 + square * (5 / 7168))))


haversine = Measure(
    "haversine",
    term=_of_radians,
    finish=_angle,
    check=_check_radians,
    column_names=(frozenset({"lat", "latitude"}), frozenset({"lon", "lng", "long", "longitude"})),
    embedding=Embedding(3, partial(_unit_vectors, unit=1), _angle_of_chord, unit=1),
    grows=False,
    accepts=frozenset(),
    formula="the great-circle angle, from latitude and longitude in radians",
    bounds=(0, math.pi),
    axioms=SEMIMETRIC | {"triangle"},
)

great_circle = replace(
    haversine,
    name="great_circle",
    term=_of_degrees,
    finish=lambda xp, near, far: _EARTH_RADIUS * _angle(xp, near, far),
    check=_check_degrees,
    embedding=Embedding(
        3, partial(_unit_vectors, unit=_DEGREE), lambda xp, chord: _EARTH_RADIUS * _angle_of_chord(xp, chord), _DEGREE
    ),
    formula="kilometres along the Earth, from latitude and longitude in degrees",
    bounds=(0, math.pi * _EARTH_RADIUS),
)
