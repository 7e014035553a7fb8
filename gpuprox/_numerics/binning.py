"""Cut variables, held as rows, into bins of about equal frequency."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.operands import Lookup
from gpuprox._compiler.loops import NumberedJobs
from gpuprox._inputs.limits import Limits
from gpuprox._numerics.binning_loops import aim_of, ends_before, frequency_edges
from gpuprox._numerics.ranks import count_before, run_starts
from gpuprox._types import Array, DType, Namespace, dtype_name, widest_float

_MAX_COMPARED_CUTS = 24  # beyond this, a binary search is quicker
_MAX_INT8_CUTS = 126


def equipartition(
    backend: Backend, run_at: Callable[[Array], tuple[Array, Array]], n: Array, bins: int, has_many_runs: Array = 1
) -> Array:
    """The inner edges of at most `bins` bins of sorted places. Those not needed are `n`, which has one column.

    `run_at(places)` gives the bounds of the runs that must stay whole. The rule is in `binning_loops.py`.
    """
    xp = backend.xp
    opened = n * 0
    edges = []
    for bins_left in range(bins, 1, -1):
        aim = xp.minimum(aim_of(opened, n, bins_left, has_many_runs), n - 1)
        first, end = run_at(xp.clip(aim, min=0))
        before = (first > opened) & ends_before(first, end, opened, n, bins_left)
        opened = xp.minimum(xp.where(before, first, end), n)
        edges.append(opened)
    return xp.concat(edges or [n[..., :0]], axis=-1)


def _cut_at(xp: Namespace, ordered: Array, last: int, edges: Array, n: Array, *, dtype: DType) -> Array:
    """A cut with below ≤ cut < above: the midpoint, if one exists."""
    below = xp.astype(xp.take_along_axis(ordered, xp.clip(edges - 1, min=0, max=last), axis=-1), dtype)
    above = xp.astype(xp.take_along_axis(ordered, xp.clip(edges, min=0, max=last), axis=-1), dtype)
    middle = below / 2 + above / 2
    cut = xp.where((middle >= below) & (middle < above), middle, below)
    return xp.where((edges > 0) & (edges < n), cut, math.inf)


def cuts_at(backend: Backend, ordered: Array, edges: Array, n: Array) -> Array:
    """The values that part sorted rows at these edges, with inf for an edge that parts nothing."""
    dtype = widest_float(backend.xp, backend.device)
    return backend.elementwise(_cut_at, Lookup(ordered), ordered.shape[-1] - 1, edges, n, dtype=dtype)


def sorted_present(backend: Backend, rows: Array) -> tuple[Array, Array]:
    """Each row in order, with NaN last, and its number of other values."""
    xp = backend.xp
    ordered = xp.sort(rows, axis=-1, stable=False)
    is_missing = xp.isnan(ordered[:, -1:])
    if backend.may_be_true(xp.any(is_missing)):
        is_missing = xp.isnan(ordered)
    return ordered, rows.shape[-1] - xp.sum(xp.astype(is_missing, backend.index_dtype), axis=-1, keepdims=True)


def _frequency_cuts_by_loop(backend: Backend, rows: Array, bins: int) -> Array:
    """Each edge depends on the one before it, so array code would take several launches for each bin."""
    assert backend.run_loop
    xp = backend.xp
    count, width = rows.shape
    dtype = "float32" if dtype_name(rows) == "float16" else dtype_name(rows)
    ordered = backend.contiguous(xp.sort(rows, axis=-1, stable=False), dtype)
    edges = xp.empty((count, bins), dtype=xp.int64, device=backend.device)
    jobs = NumberedJobs(counts=np.array([[count]]), work=np.array([bins * width.bit_length()]))
    backend.run_loop(frequency_edges, jobs, 0, (ordered, width, bins, edges), Limits())
    return cuts_at(backend, ordered, edges[:, :-1], edges[:, -1:])


def frequency_cuts(backend: Backend, rows: Array, bins: int) -> Array:
    """`bins` − 1 ascending cuts for each row, padded with inf. A row of few distinct values is cut between them all."""
    xp = backend.xp
    if backend.tuning.fuses_elementwise:
        return _frequency_cuts_by_loop(backend, rows, min(bins, rows.shape[-1]))
    ordered, n = sorted_present(backend, rows)

    def count(flags: Array) -> Array:
        return xp.astype(xp.count_nonzero(flags, axis=-1, keepdims=True), backend.index_dtype, copy=False)

    def run_at(places: Array) -> tuple[Array, Array]:
        steps = xp.asarray([-1, 0, 1], dtype=backend.index_dtype, device=backend.device)
        near = xp.take_along_axis(ordered, xp.clip(places + steps, min=0, max=rows.shape[-1] - 1), axis=-1)
        if backend.is_true(xp.all(near[:, 1:] != near[:, :-1])):
            return places, places + 1
        return count(ordered < near[:, 1:2]), count(ordered <= near[:, 1:2])

    run_counts = count(run_starts(xp, ordered)) - (rows.shape[-1] - n)  # each NaN starts a run
    has_many_runs = xp.astype(run_counts > bins, backend.index_dtype)
    edges = equipartition(backend, run_at, n, min(bins, rows.shape[-1]), has_many_runs)
    return cuts_at(backend, ordered, edges, n)


def _bin_by_search(xp: Namespace, cuts: Array, cut_count: int, values: Array, *, steps: int, dtype: DType) -> Array:
    return xp.astype(count_before(xp, cuts, cut_count, values, steps, or_equal=False), dtype)


def bin_numbers(backend: Backend, columns: Array, cuts: Array) -> Array:
    """How many of its column's cuts lie below each value. `cuts` has a row for each column."""
    xp = backend.xp
    if backend.tuning.fuses_elementwise and (cut_count := cuts.shape[-1]):
        dtype = xp.int8 if cut_count <= _MAX_INT8_CUTS else xp.int32
        operands = Lookup(cuts), cut_count, columns.mT
        return backend.elementwise(_bin_by_search, *operands, steps=cut_count.bit_length(), dtype=dtype).mT
    if xp.isdtype(columns.dtype, "real floating") and columns.dtype != cuts.dtype:  # round down, to compare as they are
        narrow = xp.astype(cuts, columns.dtype)
        with suppress(NotImplementedError):  # ndonnx has no nextafter, and then the columns are widened instead
            cuts = xp.where(narrow > cuts, xp.nextafter(narrow, xp.full_like(narrow, -math.inf)), narrow)
    columns = xp.astype(columns, cuts.dtype, copy=False)
    if cuts.shape[-1] > _MAX_COMPARED_CUTS:
        found = [xp.searchsorted(cuts[k, :], columns[:, k] * 1) for k in range(cuts.shape[0])]
        return xp.astype(xp.stack(found, axis=-1), xp.int32)
    numbers = xp.zeros(columns.shape, dtype=xp.int8, device=backend.device)
    for k in range(cuts.shape[-1]):
        numbers = numbers + xp.astype(columns > cuts[:, k] * 1, xp.int8)
    return numbers
