"""The Fourier transform, replaced in cupy.fft because cuFFT's plans are compiled into CuPy."""

import numpy as np

from .views import routine, to_device, view_of


@routine
def rfft(a, n=None, axis=-1, norm=None):
    return to_device(np.fft.rfft(view_of(a), n, axis, norm))


FUNCTIONS = {"rfft": rfft}
