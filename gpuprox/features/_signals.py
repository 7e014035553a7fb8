"""Orthonormal coefficients of each row, from coarse to fine. Euclidean distances are kept."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of, is_sparse
from gpuprox._inputs.door import read_data
from gpuprox._messages import one_of
from gpuprox._numerics.blocks import map_rows
from gpuprox._types import Array, Namespace
from gpuprox.features._base import entered

_VANISHING_MOMENTS = {"haar": 1, "daubechies4": 2, "db1": 1, "db2": 2, "db3": 3, "db4": 4}


def _coefficients(transform: Callable[[Namespace, Array], Array], X: Array, k: int | None) -> Array:
    source = read_data(X, "X")
    if is_sparse(source.array):
        raise TypeError("X must be dense, as its coefficients will be")
    setting, rows = entered(source.array)
    xp, length = setting.xp, rows.shape[-1]
    if count_of(length if k is None else k, "the length of the rows" if k is None else "k") > length:
        raise ValueError(f"k must be at most the rows' length of {length}, got {k}")
    real = getattr(xp, setting.result_dtype)
    result = map_rows(setting.backend, lambda part: transform(xp, xp.astype(part, real))[..., :k], rows)
    return setting.route.from_backend(result[0, :] if source.is_vector else result)


def _fourier(xp: Namespace, rows: Array) -> Array:
    spectrum, length = xp.fft.rfft(rows, axis=-1, norm="ortho"), rows.shape[-1]
    paired = spectrum[..., 1 : (length + 1) // 2]
    waves = math.sqrt(2) * xp.stack([xp.real(paired), -xp.imag(paired)], axis=-1)
    ends = xp.real(spectrum[..., :1]), xp.real(spectrum[..., -1:])
    parts = [ends[0], xp.reshape(waves, (*rows.shape[:-1], 2 * paired.shape[-1])), ends[1]]
    return xp.astype(xp.concat(parts[: 3 - length % 2], axis=-1), rows.dtype, copy=False)


@on_data_device
def fourier(X: Array, k: int | None = None) -> Array:
    """Each row's constant term, then its cosine and sine of one cycle, of two, and so on.

    The first `k` coefficients give distances that are never more than the true ones.

    >>> fourier([1, 2, 1, 0]).round(3) + 0
    array([2.   , 0.   , 1.414, 0.   ])
    """
    return _coefficients(_fourier, X, k)


@cache
def _smoothing_filter(moments: int) -> list[float]:
    """Daubechies' filter, by factoring its spectrum."""
    taps = np.poly([-1.0] * moments)
    for y in np.roots([math.comb(moments - 1 + k, k) for k in reversed(range(moments))]):
        taps = np.convolve(taps, [1, -min(np.roots([1, 4 * y - 2, 1]), key=abs)])
    return (taps.real * math.sqrt(2) / taps.real.sum()).tolist()


def _wavelet(taps: list[float], xp: Namespace, rows: Array) -> Array:
    details: list[Array] = []
    while (length := rows.shape[-1]) > 1:
        even, lead = rows[..., : length - length % 2], len(taps) // 2 - 1
        shifted = [(xp.roll(even, lead - k, axis=-1) if lead else even[..., k:])[..., ::2] for k in range(len(taps))]
        details.insert(0, sum((-1) ** k * tap * part for k, (tap, part) in enumerate(zip(reversed(taps), shifted))))
        smooth = sum(tap * part for tap, part in zip(taps, shifted))
        rows = xp.concat([smooth, rows[..., -1:]], axis=-1) if length % 2 else smooth  # an odd value waits a level
    return xp.concat([rows, *details], axis=-1)


@on_data_device
def wavelet(
    X: Array, name: Literal["haar", "daubechies4", "db1", "db2", "db3", "db4"] = "haar", k: int | None = None
) -> Array:
    """Each row's periodic wavelet coefficients, as many as it has values. See `fourier`.

    "daubechies4" is the filter of four taps. The "db" names are those of PyWavelets, where that one is "db2".

    >>> wavelet([3, 3, 1, 1]).round(3) + 0
    array([4., 2., 0., 0.])
    """
    one_of("name", name, _VANISHING_MOMENTS)
    return _coefficients(partial(_wavelet, _smoothing_filter(_VANISHING_MOMENTS[name])), X, k)
