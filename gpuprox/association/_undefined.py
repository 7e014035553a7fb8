"""The one warning of a call whose result has pairs that are undefined."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.arrays import to_host
from gpuprox._messages import MAX_LISTED, listed, warn
from gpuprox._numerics.missing import may_have_nan
from gpuprox._numerics.moments import Extremes
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.association._variables import Columns, Setting, distinct, loaded_blocks

_BYTES_PER_VALUE = 16
_BYTES_PER_PAIR = 32


class Requirements(NamedTuple):
    """What a statistic needs of the rows that a pair shares, to have a value."""

    name: str  # for messages
    min_rows: int
    needs_variation: bool = False
    needs_finite: bool = False
    one_may_be_constant: bool = False  # the variation may be in either column


class _Faults(NamedTuple):
    """Masks of the columns that are undefined whatever they are paired with, with one row in each batch."""

    is_constant: np.ndarray
    is_unusable: np.ndarray  # through NaN, inf or too few values, which the caller can see in the input


def _faults(setting: Setting, requirements: Requirements, columns: Columns) -> _Faults:
    xp = setting.xp
    constant = []
    unusable = []
    for block in loaded_blocks(setting, columns, _BYTES_PER_VALUE):
        extremes = Extremes.of(xp, block.values)
        low = to_host(extremes.low)
        high = to_host(extremes.high)
        present = to_host(xp.count_nonzero(~xp.isnan(block.values), axis=-2, keepdims=True))
        is_unusable = present < (requirements.min_rows if setting.omits_missing else block.row_count)
        if requirements.needs_finite:
            is_unusable |= np.isinf(low) | np.isinf(high)
        constant.append((low >= high) & requirements.needs_variation)
        unusable.append(is_unusable)
    return _Faults(np.concatenate(constant, axis=-1), np.concatenate(unusable, axis=-1))


def constant_columns_message(name: str, sides: Sequence[tuple[str, Sequence[Any], np.ndarray]]) -> str:
    """Each side is an argument, its columns' names and a mask of them. The message is empty if none is marked."""
    places = []
    for argument, names, mask in sides:
        marked = np.flatnonzero(mask.reshape(-1, mask.shape[-1]).any(axis=0))[: MAX_LISTED + 1]
        if marked.size:
            places.append(f"{listed('column', [names[k] for k in marked.tolist()])} of {argument}")
    return f"{name} is NaN for columns that are constant: {'; '.join(places)}" if places else ""


def _unexplained_pairs(
    setting: Setting, matrix: Array, x_is_faulty: np.ndarray, y_is_faulty: np.ndarray, upper_only: bool
) -> list[tuple[int, int]]:
    """The first few pairs that are NaN although neither column is at fault."""
    *batch_shape, height, width = matrix.shape
    row_bytes = _BYTES_PER_PAIR * width * math.prod(batch_shape)
    pairs: list[tuple[int, int]] = []
    for start, stop in blocks_of(height, setting.backend.block_bytes(setting.limits) / row_bytes):
        is_nan = to_host(setting.xp.isnan(matrix[..., start:stop, :]))
        is_unexplained = is_nan & ~x_is_faulty.mT[..., start:stop, :] & ~y_is_faulty
        in_any_batch = is_unexplained.reshape(-1, stop - start, width).any(axis=0)
        if upper_only:
            in_any_batch = np.triu(in_any_batch, start)
        pairs += [(start + i, j) for i, j in np.argwhere(in_any_batch)[: MAX_LISTED + 1].tolist()]
        if len(pairs) > MAX_LISTED:
            break
    return pairs


def warn_of_undefined(setting: Setting, requirements: Requirements, x: Columns, y: Columns, matrix: Array) -> None:
    """Name the constant columns, and the pairs that are undefined only on the rows that they share."""
    if not setting.backend.can_read_values:
        return
    if not (requirements.needs_variation or setting.omits_missing):
        return
    if not may_have_nan(setting.backend, matrix):
        return
    sides = distinct(x, y)
    faults = [_faults(setting, requirements, side) for side in sides]
    if requirements.one_may_be_constant and not all(found.is_constant.any() for found in faults):
        faults = [found._replace(is_constant=np.zeros_like(found.is_constant)) for found in faults]
    constants = [(side.argument, side.names, found.is_constant) for side, found in zip(sides, faults)]
    messages = [constant_columns_message(requirements.name, constants)]
    if setting.omits_missing:
        is_faulty = [found.is_constant | found.is_unusable for found in faults]
        if pairs := _unexplained_pairs(setting, matrix, is_faulty[0], is_faulty[-1], upper_only=y is x):
            named = listed("pair", [(x.names[i], y.names[j]) for i, j in pairs])
            cause = "no rows" if requirements.min_rows == 1 else f"fewer than {requirements.min_rows} rows"
            if requirements.needs_variation:
                cause += ", or one is constant on the shared rows"
            messages.append(f"{requirements.name} is NaN for the {named}: the two columns share {cause}")
    if any(messages):
        warn(". Also, ".join(filter(None, messages)))
