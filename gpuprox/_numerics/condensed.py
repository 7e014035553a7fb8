"""Between a square matrix and its condensed form, which lists the pairs above the diagonal row by row."""

from __future__ import annotations

import math

from array_api_compat import array_namespace, device, is_lazy_array, is_writeable_array

from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace

_BLOCK_ROWS = 256  # a block and its mirror image stay in the cache


def condensed_offset(i: Array, n: int) -> Array:
    """The pair (i, j) of n rows, with i < j, is at this offset plus j."""
    return i * (2 * n - i - 1) // 2 - i - 1


def _check_nothing_is_lost(xp: Namespace, D: Array) -> None:
    diagonal = xp.linalg.diagonal(D)
    if bool(xp.any(xp.astype(diagonal, xp.bool) & ~xp.isnan(diagonal))):
        raise ValueError("D must have a zero diagonal, since the condensed form has no place for it")
    for start, stop in blocks_of(D.shape[-1], _BLOCK_ROWS):
        upper = D[..., start:stop, start:]
        lower = D[..., start:, start:stop].mT
        differs = upper != lower
        if bool(xp.any(differs)) and bool(xp.any(differs & ~(xp.isnan(upper) & xp.isnan(lower)))):
            raise ValueError("D must be symmetric: apply symmetrize first")


def to_condensed(D: Array) -> Array:
    xp, n = array_namespace(D), D.shape[-1]
    if not is_lazy_array(D):
        _check_nothing_is_lost(xp, D)
    if n >= 2 and is_writeable_array(xp.empty_like(D[..., :0])):
        return xp.concat([D[..., i, i + 1 :] for i in range(n - 1)], axis=-1)
    # A library whose arrays never change compiles each slice, so it gathers instead.
    rows = xp.arange(n, device=device(D))
    i, j = xp.triu_indices(n, 1) if is_lazy_array(D) else xp.nonzero(rows[:, None] < rows)
    return xp.take(xp.reshape(D, (*D.shape[:-2], n * n)), i * n + j, axis=-1)


def to_square(D: Array) -> Array:
    xp, size = array_namespace(D), D.shape[-1]
    n = (1 + math.isqrt(1 + 8 * size)) // 2
    if math.comb(n, 2) != size:
        raise ValueError(f"D must be square, or hold n(n − 1)/2 values for some n, got shape {tuple(D.shape)}")
    out = xp.zeros((*D.shape[:-1], n, n), dtype=D.dtype, device=device(D))
    if size and (not is_writeable_array(out) or getattr(D, "requires_grad", False)):
        rows = xp.arange(n, device=device(D))
        i, j = xp.minimum(rows[:, None], rows), xp.maximum(rows[:, None], rows)
        places = xp.where(i == j, 0, condensed_offset(i, n) + j)
        return xp.where(i == j, out, xp.reshape(xp.take(D, xp.reshape(places, (-1,)), axis=-1), out.shape))
    for start, stop in blocks_of(n, _BLOCK_ROWS):
        for i in range(start, min(stop, n - 1)):
            offset = condensed_offset(i, n)
            out[..., i, i + 1 :] = D[..., offset + i + 1 : offset + n]
            if i + 1 < stop:
                out[..., i + 1 : stop, i] = D[..., offset + i + 1 : offset + stop]
        if stop < n:
            out[..., stop:, start:stop] = out[..., start:stop, stop:].mT
    return out
