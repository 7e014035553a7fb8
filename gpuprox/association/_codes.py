"""Labels as codes."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._messages import columns_where
from gpuprox._numerics.binning import bin_numbers, frequency_cuts
from gpuprox._numerics.blocks import map_rows
from gpuprox._numerics.exact import difference, distant_origin
from gpuprox._numerics.ranks import run_starts
from gpuprox._types import Array, Namespace, dtype_name
from gpuprox.association._variables import Columns, Setting

_SMALL_RANGE = 127


class Codes(NamedTuple):
    """A row for each variable, of codes below `levels`, with −1 for a missing value."""

    values: Array
    levels: int

    def __call__(self, start: int, stop: int) -> Codes:
        return self._replace(values=self.values[start : min(stop, self.values.shape[0]), :])


def dense_codes(backend: Backend, rows: Array) -> Array:
    xp = backend.xp
    starts = xp.astype(run_starts(xp, xp.sort(rows, axis=-1, stable=False)), xp.int32)
    return backend.unsort(
        xp.cumulative_sum(starts, axis=-1, dtype=xp.int32) - 1, xp.argsort(rows, axis=-1, stable=False)
    )


def _codes_by_table(xp: Namespace, low: int, high: int, rows: Array) -> Array:
    """As `dense_codes`, with no sort, for integers in a range no longer than a row."""
    places = rows.astype(xp.int64) + ((high - low + 1) * xp.arange(len(rows))[:, None] - low)
    seen = xp.zeros((len(rows), high - low + 1), dtype=xp.int32)
    seen.ravel()[places] = 1
    return (seen.cumsum(axis=1, dtype=xp.int32) - 1).ravel()[places]


def encode(setting: Setting, columns: Columns, bins: int | None) -> Codes:
    xp, backend, values = setting.xp, setting.backend, columns.values
    floats, limits = "float" in dtype_name(values), setting.limits.unreported
    missing: Array = xp.isnan(values) if floats else None
    if bins is not None and not (columns.is_categorical and all(columns.is_categorical)):
        values = values if (origin := distant_origin(xp, values)) is None else difference(xp, values, origin)
        cuts = map_rows(backend, lambda rows: frequency_cuts(backend, rows, bins), backend.transposed(values), limits)
        binned = map_rows(backend, lambda rows: bin_numbers(backend, rows, cuts), values, limits)
        if columns.is_categorical and any(columns.is_categorical):
            binned = xp.where(
                xp.asarray(columns.is_categorical, device=backend.device), values, xp.astype(binned, values.dtype)
            )
        values = binned
    elif (
        floats
        and backend.can_read_values
        and bool(xp.any(fractional := xp.any((values != xp.round(values)) & ~missing, axis=0)))
    ):
        named = columns_where(xp, fractional, columns.names)
        raise ValueError(
            f"{columns.argument} has fractional values in {named}, which are not labels: give bins, such as bins=10"
        )
    elif floats and not backend.can_read_values:
        missing = values != xp.round(values)
    gaps = floats and (not backend.can_read_values or bool(xp.any(missing)))
    if gaps:
        values = xp.where(missing, xp.zeros_like(values[:1, :]), values)
    low, high = (xp.min(values), xp.max(values)) if backend.can_read_values and values.shape[1] else (0, math.inf)
    if 0 <= float(high) - float(low) < _SMALL_RANGE and abs(float(low)) < 2**52:
        codes = map_rows(backend, lambda rows: xp.astype(rows - low, xp.int8), values, limits)
        codes, levels = backend.transposed(codes), int(float(high) - float(low)) + 1
    else:
        rank = partial(dense_codes, backend)
        if (
            backend.run_loop is not None
            and not floats
            and float(high) - float(low) < values.shape[0]
            and abs(float(low)) < 2**52
        ):
            rank = partial(_codes_by_table, xp, int(low), int(high))
        codes = map_rows(backend, rank, backend.transposed(values), limits)
        levels = int(xp.max(codes)) + 1 if backend.can_read_values and values.shape[1] else values.shape[0]
    return Codes(xp.where(missing.mT, -xp.ones_like(codes[:, :1]), codes) if gaps else codes, levels)
