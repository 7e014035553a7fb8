"""Fayyad and Irani's bins: split where the class entropy falls most, while that shortens the description."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._types import Array, widest_float

_TIE_TOLERANCE = 1e-13  # for each row. Of splits that rounding could order either way, the first is taken


class _Bin(NamedTuple):
    size: int
    class_count: int
    entropy: float  # in bits


class _Labels:
    """Owns the classes of rows that are sorted by value, and counts them in any block, in memory linear in the rows.

    `keys` lists the rows by class and then by position. Those of one class in one block are consecutive there.
    """

    def __init__(self, backend: Backend, labels: Array, class_count: int) -> None:
        self.xp = xp = backend.xp
        self.dtype = widest_float(xp, backend.device)
        n = labels.shape[0]
        self.labels = xp.astype(labels, backend.index_dtype)
        order = xp.argsort(labels, stable=True)
        self.keys = xp.take(self.labels, order) * n + order
        self.class_keys = backend.arange(class_count) * n
        self.ranks = backend.unsort(backend.arange(n), order)  # where each row is in `keys`
        counts = xp.astype(backend.arange(n), self.dtype)
        self.increments = xp.log1p(counts) + counts * xp.log1p(1 / xp.clip(counts, min=1))  # of m·log m, to m + 1

    def _class_ranks(self, position: int) -> Array:
        """Where in `keys` each class reaches this position."""
        return self.xp.searchsorted(self.keys, self.class_keys + position)

    def describe(self, start: int, stop: int) -> _Bin:
        xp = self.xp
        counts = self._class_ranks(stop) - self._class_ranks(start)
        shares = xp.astype(counts[counts > 0], self.dtype) / (stop - start)
        entropy = -float(xp.sum(shares * xp.log2(shares)))
        return _Bin(stop - start, shares.shape[0], max(0.0, entropy))

    def _running_costs(self, earlier_in_class: Array) -> Array:
        """Size times entropy after each row joins a bin, given how many of its class are already there."""
        xp = self.xp
        steps = self.increments[: earlier_in_class.shape[0]] - xp.take(self.increments, earlier_in_class)
        return xp.cumulative_sum(steps, include_initial=True)

    def split_costs(self, start: int, stop: int) -> Array:
        """For each position from start to stop, size times entropy summed over its two sides."""
        xp = self.xp
        labels = self.labels[start:stop]
        ranks = self.ranks[start:stop]
        before = ranks - xp.take(self._class_ranks(start), labels)
        after = xp.take(self._class_ranks(stop), labels) - 1 - ranks
        return self._running_costs(before) + xp.flip(self._running_costs(xp.flip(after)))


def _is_worth_splitting(whole: _Bin, left: _Bin, right: _Bin) -> bool:
    """The rule of minimum description length."""
    gain = whole.entropy - (left.size * left.entropy + right.size * right.entropy) / whole.size
    class_bits = left.class_count * left.entropy + right.class_count * right.entropy - whole.class_count * whole.entropy
    price = math.log2(whole.size - 1) + math.log2(3**whole.class_count - 2) + class_bits
    return gain > price / whole.size


def entropy_edges(backend: Backend, labels: Array, class_count: int, run_edges: Array) -> tuple[Array, Array]:
    """Those of `run_edges` that bound the bins, and the class entropy of each bin. `labels` are in order of value."""
    xp = backend.xp
    classes = _Labels(backend, labels, class_count)
    edges = [0]
    entropies = []
    pending = [(0, run_edges.shape[0] - 1, classes.describe(0, labels.shape[0]))]  # indices in `run_edges`
    while pending:
        first, last, whole = pending.pop()
        start = edges[-1]
        stop = start + whole.size
        if last - first > 1 and whole.class_count > 1:
            costs = xp.take(classes.split_costs(start, stop), run_edges[first + 1 : last] - start)
            is_best = costs <= xp.min(costs) + _TIE_TOLERANCE * whole.size
            cut = first + 1 + int(xp.argmax(xp.astype(is_best, xp.int8)))
            middle = int(run_edges[cut])
            left = classes.describe(start, middle)
            right = classes.describe(middle, stop)
            if _is_worth_splitting(whole, left, right):
                pending += [(cut, last, right), (first, cut, left)]
                continue
        edges.append(stop)
        entropies.append(whole.entropy)
    return xp.asarray(edges, device=backend.device), xp.asarray(entropies, dtype=classes.dtype, device=backend.device)
