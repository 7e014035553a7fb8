"""Orthonormal coefficients of each row, from coarse to fine. Euclidean distances are kept."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of
from gpuprox._inputs.door import read_data
from gpuprox._messages import one_of
from gpuprox._numerics.blocks import map_rows
from gpuprox._types import Array, Namespace, require_extension
from gpuprox.features._base import move_to_backend, refuse_sparse

_VANISHING_MOMENTS = {"haar": 1, "daubechies4": 2, "db1": 1, "db2": 2, "db3": 3, "db4": 4}


def _coefficients(function_name: str, transform: Callable[[Namespace, Array], Array], X: Array, k: int | None) -> Array:
    if k is not None:
        count_of(k, "k")
    data = read_data(X, "X")
    refuse_sparse(data, function_name)
    setting, rows = move_to_backend(data.array)
    xp = setting.xp
    length = count_of(rows.shape[-1], "the length of the rows")
    if k is not None and k > length:
        raise ValueError(f"k must be at most the rows' length of {length}, got {k}")
    dtype = getattr(xp, setting.result_dtype)
    result = map_rows(setting.backend, lambda block: transform(xp, xp.astype(block, dtype))[..., :k], rows)
    return setting.route.from_backend(result[0, :] if data.is_vector else result)


def _fourier(xp: Namespace, rows: Array) -> Array:
    require_extension(xp, "fft", "fourier")
    length = rows.shape[-1]
    spectrum = xp.fft.rfft(rows, axis=-1, norm="ortho")
    harmonics = spectrum[..., 1 : (length + 1) // 2]  # those with both a cosine and a sine
    cosines_and_sines = math.sqrt(2) * xp.stack([xp.real(harmonics), -xp.imag(harmonics)], axis=-1)
    interleaved = xp.reshape(cosines_and_sines, (*rows.shape[:-1], 2 * harmonics.shape[-1]))
    terms = [xp.real(spectrum[..., :1]), interleaved]
    if length % 2 == 0:  # the Nyquist frequency has only a cosine
        terms.append(xp.real(spectrum[..., -1:]))
    return xp.astype(xp.concat(terms, axis=-1), rows.dtype, copy=False)


@on_data_device
def fourier(X: Array, k: int | None = None) -> Array:
    """Each row's constant term, then its cosine and sine of one cycle, of two, and so on.

    The first `k` coefficients give distances that are never more than the true ones.

    >>> fourier([1, 2, 1, 0]).round(3) + 0
    array([2.   , 0.   , 1.414, 0.   ])
    """
    return _coefficients("fourier", _fourier, X, k)


@cache
def _low_pass_filter(vanishing_moments: int) -> list[float]:
    """Daubechies' filter, by spectral factorisation: each root y gives the zero that lies inside the unit circle."""
    taps = np.poly([-1.0] * vanishing_moments)
    polynomial = [math.comb(vanishing_moments - 1 + k, k) for k in reversed(range(vanishing_moments))]
    for y in np.roots(polynomial):
        zero = min(np.roots([1, 4 * y - 2, 1]), key=abs)
        taps = np.convolve(taps, [1, -zero])
    return (taps.real * math.sqrt(2) / taps.real.sum()).tolist()


def _samples_under_taps(xp: Namespace, rows: Array, tap_count: int) -> list[Array]:
    """For each tap, the values that it meets as the filter moves two steps at a time around rows of even length."""
    if tap_count == 2:  # nothing wraps around, so views will do
        return [rows[..., ::2], rows[..., 1::2]]
    delay = tap_count // 2 - 1
    return [xp.roll(rows, delay - k, axis=-1)[..., ::2] for k in range(tap_count)]


def _wavelet(low_pass: list[float], xp: Namespace, rows: Array) -> Array:
    high_pass = [(-1) ** k * tap for k, tap in enumerate(reversed(low_pass))]
    details: list[Array] = []
    while (length := rows.shape[-1]) > 1:
        samples = _samples_under_taps(xp, rows[..., : length - length % 2], len(low_pass))
        details.insert(0, sum(tap * values for tap, values in zip(high_pass, samples)))
        approximation = sum(tap * values for tap, values in zip(low_pass, samples))
        # The last value of an odd length is left for the next level.
        rows = xp.concat([approximation, rows[..., -1:]], axis=-1) if length % 2 else approximation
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
    low_pass = _low_pass_filter(_VANISHING_MOMENTS[name])
    return _coefficients("wavelet", partial(_wavelet, low_pass), X, k)
