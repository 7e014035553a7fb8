"""Build a k-d tree, in array code that NumPy and CuPy both run. Each step halves all the nodes of a level at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.tree import FAN_OUT, Boxes, Tree, filled_up
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array, Namespace

_SAMPLED_ROWS = 16  # of a node, to find its longest side
_SAMPLED_NODES, _MAX_TIED_SHARE = 64, 1 / 4  # to see whether many rows tie along it
_TIE_BREAKER = 2**-12
_MAGNITUDE_BITS = 2**63 - 1


class Points(NamedTuple):
    """What rows are split by: first by their group, if they have one, and then along the longest side."""

    coordinates: Array  # in C order, and finite
    groups: Array | None = None

    def take(self, xp: Namespace, rows: Array) -> Points:
        return Points(*(None if array is None else xp.take(array, rows, axis=0) for array in self))


def _along(coordinates: Array, nodes: Array, sides: Array) -> Array:
    """Each row's coordinate along its node's side. It is taken from one of them, so that its leading bits count."""
    places = nodes * coordinates.shape[1]
    places += sides[:, None]
    values = coordinates.ravel().take(places).astype("float64", copy=False)
    values -= values[:, values.shape[1] // 4, None].copy()
    return values


def _along_longest_sides(xp: Namespace, coordinates: Array, nodes: Array) -> Array:
    step = max(1, nodes.shape[1] // _SAMPLED_ROWS)
    sample = xp.take(coordinates, nodes[:, ::step].T, axis=0)
    lengths = sample.max(axis=0) - sample.min(axis=0)
    longest = lengths.argmax(axis=1)
    values = _along(coordinates, nodes, longest)
    if (values[:_SAMPLED_NODES, ::step] == 0).mean() > _MAX_TIED_SHARE:
        # Rows that tie, as in a column of flags, would be parted at random. The next longest side parts them instead.
        lengths[xp.arange(len(nodes)), longest] = -1
        values += _TIE_BREAKER * _along(coordinates, nodes, lengths.argmax(axis=1))
    return values


def _split(backend: Backend, points: Points, nodes: Array, sorted_groups: Array | None, lower_count: int) -> None:
    """Reorder the rows that each line of `nodes` lists, so that the `lower_count` lowest come first."""
    xp, row_count = backend.xp, len(points.coordinates)
    values = _along_longest_sides(xp, points.coordinates, nodes)
    if points.groups is not None and sorted_groups is not None:
        groups, at_the_cut = points.groups.take(nodes), sorted_groups[:, lower_count, None]
        values = xp.where(groups == at_the_cut, values, (groups - at_the_cut) * np.inf)

    # A key is the leading bits of a value and then its row, so that ties fall in order of index.
    row_bits = 2 ** row_count.bit_length() - 1
    keys = values.view("int64")
    keys ^= (keys >> 63) & _MAGNITUDE_BITS  # negative floats now order as integers
    keys &= ~row_bits
    keys |= nodes
    xp.bitwise_and(backend.partitioned(keys, lower_count), row_bits, out=nodes)


def _halve(backend: Backend, points: Points, order: Array, sorted_groups: Array | None, size: int) -> None:
    """Split each run of `size` rows in `order`. The last may be short, and then its lower part is the larger."""
    whole = len(order) // size * size
    for start, stop in (0, whole), (whole, len(order)):
        if stop - start > size // 2:
            shape = -1, min(size, stop - start)
            groups = None if sorted_groups is None else sorted_groups[start:stop].reshape(shape)
            with np.errstate(all="ignore"):
                _split(backend, points, order[start:stop].reshape(shape), groups, size // 2)


def kd_order(backend: Backend, points: Points, leaf_rows: int, limits: Limits) -> Array:
    """An order of the rows in which each run of `leaf_rows` times a power of two is a node of a k-d tree."""
    xp, count = backend.xp, len(points.coordinates)
    tuning = backend.tuning.trees
    assert tuning
    order = backend.arange(count)
    sorted_groups = None if points.groups is None else xp.sort(points.groups)
    size = leaf_rows << (max(0, count - 1) // leaf_rows).bit_length()
    subtree_rows = tuning.subtree_rows

    def halve_node(block: Block) -> None:
        groups = None if sorted_groups is None else sorted_groups[slice(*block)]
        _halve(backend, points, order[slice(*block)], groups, size)

    def order_subtree(block: Block) -> None:
        rows = xp.sort(order[slice(*block)], stable=False)
        order[slice(*block)] = rows[kd_order(backend, points.take(xp, rows), leaf_rows, limits)]

    while size > leaf_rows:
        if size <= subtree_rows < count:  # a copy of a node's rows stays in the cache through all its levels
            backend.for_each(order_subtree, blocks_of(count, size), limits)
            break
        backend.for_each(halve_node, blocks_of(count, max(size, subtree_rows)), limits)
        size //= 2
    return order


def _boxes_around(xp: Namespace, low: Array, high: Array, first: Array) -> Boxes:
    """Around the entries along the first axis."""
    return Boxes(xp.min(low, axis=0), xp.max(high, axis=0), xp.min(first, axis=0))


def tree_of(backend: Backend, table: Array, order: Array, leaf_rows: int) -> Tree:
    """The tree over some rows of a table, given in their `kd_order`."""
    xp = backend.xp
    rows = xp.ascontiguousarray(filled_up(xp, order, leaf_rows))
    leaves = xp.take(table, rows, axis=0)
    levels = [_boxes_around(xp, leaves, leaves, rows)]
    while len(levels[-1].first) > FAN_OUT:
        levels.append(_boxes_around(xp, *(filled_up(xp, array, FAN_OUT) for array in levels[-1])))
    return Tree(order, leaves, levels)
