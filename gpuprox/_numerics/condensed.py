"""Between a square matrix and its condensed form, which lists the pairs above the diagonal row by row."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from array_api_compat import array_namespace, is_writeable_array

from gpuprox._backends.base import Backend
from gpuprox._backends.devices import gpu_number
from gpuprox._backends.dispatch import choose_route
from gpuprox._backends.operands import Lookup, Positions
from gpuprox._inputs.arrays import is_traced, is_unreadable, may_have_derivatives
from gpuprox._inputs.sharding import device_of
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace, diagonal_of

_BLOCK_ROWS = 256  # a block and its mirror image stay in the cache
_NONZERO_DIAGONAL = "D must have a zero diagonal, since the condensed form has none: pass checks=False to drop it"
_NOT_SYMMETRIC = "D must be symmetric: apply symmetrize first, or pass checks=False to take its upper triangle"


def condensed_offset(i: Array, n: int) -> Array:
    """The pair (i, j) of n rows, with i < j, is at this offset plus j."""
    return (i * (2 * n - i - 1) >> 1) - i - 1


def _place_of(xp: Namespace, n: int, i: Array, j: Array) -> Array:
    """Of any entry of the square in the condensed form, with 0 for the diagonal."""
    return xp.where(i == j, 0, condensed_offset(xp.minimum(i, j), n) + xp.maximum(i, j))


def _check_nothing_is_lost(xp: Namespace, D: Array) -> None:
    diagonal = diagonal_of(xp, D)
    if bool(xp.any(xp.astype(diagonal, xp.bool) & ~xp.isnan(diagonal))):
        raise ValueError(_NONZERO_DIAGONAL)
    for start, stop in blocks_of(D.shape[-1], _BLOCK_ROWS):
        upper = D[..., start:stop, start:]
        lower = D[..., start:, start:stop].mT
        differs = upper != lower
        if bool(xp.any(differs)) and bool(xp.any(differs & ~(xp.isnan(upper) & xp.isnan(lower)))):
            raise ValueError(_NOT_SYMMETRIC)


def _by_kernel(convert: Callable[[Backend, Array, int], Array], D: Array, n: int) -> Array | None:
    """The result, if the data is on a GPU that runs our kernels. Slices would take a launch for each row there."""
    if n < 2 or gpu_number(D) is None:
        return None
    route = choose_route({"D": D})
    if not route.backend.tuning.fuses_elementwise:
        return None
    result = route.from_backend(convert(route.backend, route.to_backend(D), n))
    return array_namespace(D).astype(result, D.dtype, copy=False)


def _is_lost(xp: Namespace, value: Array, mirror_image: Array, i: Array, j: Array) -> tuple[Array, Array]:
    """On the diagonal, and anywhere."""
    is_wrong = xp.where(i == j, value != 0, value != mirror_image)
    is_lost = is_wrong & ~(xp.isnan(value) & xp.isnan(mirror_image))
    return is_lost & (i == j), is_lost


def _condensed_entry(xp: Namespace, flat: Array, n: int, place: Array) -> Array:
    # Counted from the end, the rows have 1, 2, 3… pairs, so the row of a place is a triangular root.
    later_pairs = (n * (n - 1) >> 1) - 1 - place
    later_rows = xp.astype((xp.sqrt(8.0 * later_pairs + 1) - 1) * 0.5, xp.int64)
    i = n - 2 - later_rows
    return xp.take_along_axis(flat, i * n + place - condensed_offset(i, n), axis=-1)


def _gather_condensed(backend: Backend, D: Array, n: int, checks: bool) -> Array:
    xp = backend.xp
    if checks:
        lost_on_diagonal, lost = backend.column_sums(_is_lost, D, D.mT, Positions(n, axis=-2), Positions(n, axis=-1))
        if backend.is_true(xp.any(lost)):
            raise ValueError(_NONZERO_DIAGONAL if xp.any(lost_on_diagonal) else _NOT_SYMMETRIC)
    flat = Lookup(xp.reshape(D, (*D.shape[:-2], n * n)))
    return backend.elementwise(_condensed_entry, flat, n, Positions(math.comb(n, 2), axis=-1))


def _square_entry(xp: Namespace, condensed: Array, n: int, i: Array, j: Array) -> Array:
    value = xp.take_along_axis(condensed, _place_of(xp, n, i, j), axis=-1)
    return xp.astype(xp.where(i == j, 0, value), condensed.dtype)


def _gather_square(backend: Backend, D: Array, n: int) -> Array:
    return backend.elementwise(_square_entry, Lookup(D[..., None, :]), n, Positions(n, axis=-2), Positions(n, axis=-1))


def to_condensed(D: Array, checks: bool = True) -> Array:
    xp, n = array_namespace(D), D.shape[-1]
    if (condensed := _by_kernel(partial(_gather_condensed, checks=checks), D, n)) is not None:
        return condensed
    if checks and not is_unreadable(D):
        _check_nothing_is_lost(xp, D)
    elif checks and is_traced(D) and xp.isdtype(D.dtype, "real floating"):
        rows = xp.arange(n, device=device_of(D))
        _, is_lost = _is_lost(xp, D, D.mT, rows[:, None], rows)
        D = xp.where(xp.any(is_lost), math.nan, D)
    if n >= 2 and is_writeable_array(xp.empty(0, device=device_of(D))):
        return xp.concat([D[..., i, i + 1 :] for i in range(n - 1)], axis=-1)
    # A library whose arrays never change compiles each slice, so it gathers instead.
    rows = xp.arange(n, device=device_of(D))
    i, j = xp.triu_indices(n, 1) if is_unreadable(D) else xp.nonzero(rows[:, None] < rows)
    return xp.take(xp.reshape(D, (*D.shape[:-2], n * n)), i * n + j, axis=-1)


def to_square(D: Array) -> Array:
    xp, size = array_namespace(D), D.shape[-1]
    n = (1 + math.isqrt(1 + 8 * size)) // 2
    if math.comb(n, 2) != size:
        raise ValueError(f"D must be square, or hold n(n − 1)/2 values for some n, got shape {tuple(D.shape)}")
    if (square := _by_kernel(_gather_square, D, n)) is not None:
        return square
    out = xp.zeros((*D.shape[:-1], n, n), dtype=D.dtype, device=device_of(D))
    if size and (not is_writeable_array(out) or may_have_derivatives(D)):
        j = xp.arange(n, device=device_of(D))
        i = j[:, None]
        places = _place_of(xp, n, i, j)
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
