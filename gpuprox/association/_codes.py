"""Labels and binned numbers as small whole numbers."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._inputs.arrays import is_sparse
from gpuprox._messages import columns_where
from gpuprox._numerics.binning import bin_numbers, frequency_cuts
from gpuprox._numerics.blocks import map_fitting_rows
from gpuprox._numerics.exact import difference, distant_origin
from gpuprox._numerics.missing import may_have_nan
from gpuprox._numerics.ranks import run_starts
from gpuprox._types import Array, Namespace, dtype_name
from gpuprox.association._variables import Columns, Setting, loaded_blocks

MAX_INT8_LEVELS = 127
_MAX_EXACT_OFFSET = 2**52  # beyond this, a range cannot be told from floats
ENCODING_BYTES_PER_VALUE = 32  # of the copies that encoding makes
_LARGE_SAMPLE = 100  # in fewer rows, true labels may well not repeat


class Codes(NamedTuple):
    """A row for each variable, of codes below `levels`, with −1 for a missing value."""

    values: Array
    levels: int
    may_be_missing: bool = True

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.values.shape[0]

    @property
    def sample_count(self) -> int:
        return self.values.shape[1]


def dense_codes(backend: Backend, rows: Array) -> Array:
    """Each value's rank among the distinct values of its row."""
    xp = backend.xp
    is_start = xp.astype(run_starts(xp, xp.sort(rows, axis=-1, stable=False)), xp.int32)
    sorted_codes = xp.cumulative_sum(is_start, axis=-1, dtype=xp.int32) - 1
    return backend.unsort(sorted_codes, xp.argsort(rows, axis=-1, stable=False))


def _codes_by_table(xp: Namespace, low: int, high: int, rows: Array) -> Array:
    """As `dense_codes`, with no sort, for integers in a range no longer than a row."""
    width = high - low + 1
    places = rows.astype(xp.int64) + (width * xp.arange(len(rows))[:, None] - low)
    is_seen = xp.zeros((len(rows), width), dtype=xp.int32)
    is_seen.ravel()[places] = 1
    return (is_seen.cumsum(axis=1, dtype=xp.int32) - 1).ravel()[places]


def _binned(setting: Setting, columns: Columns, bins: int) -> Array:
    """The bin of each number. Categories keep their codes."""
    xp, backend = setting.xp, setting.backend
    limits = setting.limits.unreported
    values = columns.values
    if (origin := distant_origin(xp, values)) is not None:
        values = difference(xp, values, origin)
    cuts = map_fitting_rows(
        backend, lambda rows: frequency_cuts(backend, rows, bins), backend.transposed(values), limits
    )
    binned = map_fitting_rows(backend, lambda rows: bin_numbers(backend, rows, cuts), values, limits)
    if not any(columns.is_categorical or ()):
        return binned
    is_categorical = xp.asarray(columns.is_categorical, device=backend.device)
    return xp.where(is_categorical, values, xp.astype(binned, values.dtype))


def _is_fractional(xp: Namespace, values: Array) -> Array:
    return (values != xp.round(values)) & ~xp.isnan(values)


def has_fractions(setting: Setting, columns: Columns) -> Array:
    """A mask of the columns."""
    xp, backend = setting.xp, setting.backend
    if "float" not in dtype_name(columns.values):
        return xp.zeros(columns.count, dtype=xp.bool, device=backend.device)
    blocks = loaded_blocks(setting, columns._replace(shuffle=None), ENCODING_BYTES_PER_VALUE)
    return xp.concat([xp.any(backend.elementwise(_is_fractional, block.values), axis=0) for block in blocks])


def refuse_fractions(setting: Setting, columns: Columns) -> None:
    xp = setting.xp
    if "float" in dtype_name(columns.values) and setting.backend.is_true(
        xp.any(mask := has_fractions(setting, columns))
    ):
        raise ValueError(
            f"{columns.argument} has fractional values in {columns_where(xp, mask, columns.names)}, which are not "
            "labels: give bins, such as bins=10"
        )


def value_range(backend: Backend, values: Array) -> tuple[Array, float]:
    """The least value, and how far above it the greatest is. That is inf if a value is NaN, or it cannot be told."""
    if not backend.can_read_values or 0 in values.shape:
        return None, math.inf
    low, high = (values.min(), values.max()) if is_sparse(values) else (backend.xp.min(values), backend.xp.max(values))
    return low, float(high) - float(low) if abs(float(low)) < _MAX_EXACT_OFFSET else math.inf


def _codes_of(setting: Setting, values: Array) -> Codes:
    """For whole numbers, none of which is missing."""
    xp, backend = setting.xp, setting.backend
    limits = setting.limits.unreported
    n = values.shape[0]
    low, extent = value_range(backend, values)
    if extent < MAX_INT8_LEVELS:
        codes = map_fitting_rows(backend, lambda rows: xp.astype(rows - low, xp.int8), values, limits)
        return Codes(backend.transposed(codes), int(extent) + 1)
    rank = partial(dense_codes, backend)
    if extent < n and "float" not in dtype_name(values) and backend.tuning.ranks_by_table:
        rank = partial(_codes_by_table, xp, int(low), int(low) + int(extent))
    codes = map_fitting_rows(backend, rank, backend.transposed(values), limits)
    return Codes(codes, int(xp.max(codes)) + 1 if backend.can_read_values else n)  # it sets the shapes of tables


def _note_doubtful_labels(setting: Setting, columns: Columns, codes: Codes) -> None:
    """Record the columns of numbers in which most values are distinct."""
    xp = setting.xp
    if setting.doubtful_labels is None or codes.sample_count < _LARGE_SAMPLE or 2 * codes.levels <= _LARGE_SAMPLE:
        return
    present = xp.count_nonzero(codes.values >= 0, axis=1)
    is_large = present >= _LARGE_SAMPLE
    if not setting.backend.is_true(xp.any(is_large & (present < 2 * codes.levels))):
        return
    ordered = xp.sort(codes.values, axis=1, stable=False)
    distinct_counts = xp.count_nonzero(run_starts(xp, ordered) & (ordered >= 0), axis=1)
    for k in map(int, xp.nonzero(is_large & (present < 2 * distinct_counts))[0]):
        if not (columns.is_categorical and columns.is_categorical[k]):
            setting.doubtful_labels.setdefault(columns.argument, {})[columns.offset + k] = columns.names[k]


def _missing_as_minus_one(xp: Namespace, codes: Array, values: Array) -> Array:
    return xp.where(xp.isnan(values), -1, codes)


def _bins_as_codes(setting: Setting, columns: Columns, bins: int) -> Codes:
    """For columns that are all numbers, whose bins are small whole numbers from 0 already."""
    xp, backend = setting.xp, setting.backend
    codes = backend.transposed(_binned(setting, columns, bins))
    may_be_missing = may_have_nan(backend, columns.values)
    if may_be_missing:
        codes = backend.elementwise(_missing_as_minus_one, codes, columns.values.mT)
    levels = max(1, int(xp.max(codes)) + 1) if backend.can_read_values else min(bins, columns.row_count)
    if levels <= MAX_INT8_LEVELS:
        codes = xp.astype(codes, xp.int8, copy=False)
    return Codes(codes, levels, may_be_missing)


def _encode_block(setting: Setting, columns: Columns, bins: int | None) -> Codes:
    xp, backend = setting.xp, setting.backend
    if bins is not None and not any(columns.is_categorical or ()):
        return _bins_as_codes(setting, columns, bins)
    values = columns.values
    is_missing = None
    if may_have_nan(backend, values):
        is_missing = xp.isnan(values)
        if bins is None and not backend.can_read_values:  # fractions cannot be refused, so their column gives NaN
            is_missing = is_missing | xp.any(_is_fractional(xp, values), axis=0, keepdims=True)
    if bins is not None and not all(columns.is_categorical or [False]):
        values = _binned(setting, columns, bins)
    if is_missing is None:
        codes = _codes_of(setting, values)._replace(may_be_missing=False)
    else:
        codes = _codes_of(setting, xp.where(is_missing, xp.zeros_like(values[:1, :]), values))
        codes = codes._replace(values=xp.where(is_missing.mT, -xp.ones_like(codes.values[:, :1]), codes.values))
    if bins is None:
        _note_doubtful_labels(setting, columns, codes)
    return codes


def encode(setting: Setting, columns: Columns, bins: int | None) -> Codes:
    """Labels keep which values are equal. With `bins`, numbers are first cut into bins of equal frequency."""
    if bins is None:
        refuse_fractions(setting, columns)
    blocks = [
        _encode_block(setting, block, bins) for block in loaded_blocks(setting, columns, ENCODING_BYTES_PER_VALUE)
    ]
    if len(blocks) == 1:
        return blocks[0]
    return Codes(
        setting.xp.concat([block.values for block in blocks]),
        max(block.levels for block in blocks),
        any(block.may_be_missing for block in blocks),
    )
