"""Sorts. They order NaN as CuPy 14.2 does, because gpuprox must work there too."""

import math

import numpy as np

from .views import routine, vector


def _radix_keys(values):
    """Integers in the order that a radix sort gives floats: by their bits, except that -0 equals +0."""
    bits = np.where(values == 0, 0, values).view(f"int{8 * values.itemsize}")
    magnitudes = bits & np.iinfo(bits.dtype).max
    return np.where(bits < 0, -magnitudes, magnitudes)


def _sorting_order(values, descending):
    if descending:
        raise NotImplementedError("the simulated GPU has no descending sort")
    # Only these go to the radix sort, which puts a NaN first if its sign bit is set. Elsewhere every NaN comes last.
    if values.ndim == 1 and values.dtype in ("float32", "float64"):
        values = _radix_keys(values)
    return np.argsort(values, axis=-1, kind="stable")


def _array(pointer, dtype, shape, writes=False):
    return vector(pointer, dtype, math.prod(shape), writes=writes).reshape(shape)


@routine
def sort(dtype, data, row_numbers, shape, descending=False):
    values = _array(data, dtype, shape, writes=True)
    values[...] = np.take_along_axis(values, _sorting_order(values, descending), axis=-1)


@routine
def argsort(dtype, indices, data, row_numbers, shape, descending=False):
    _array(indices, "int64", shape, writes=True)[...] = _sorting_order(_array(data, dtype, shape), descending)


@routine
def lexsort(dtype, indices, keys, key_count, length):
    vector(indices, "int64", length, writes=True)[...] = np.lexsort(_array(keys, dtype, (key_count, length)))


FUNCTIONS = {"sort": sort, "argsort": argsort, "lexsort": lexsort}
