"""A k-d tree of the points of one pair, under Chebyshev's distance. See `_compiler/loops.py`.

Node 1 is the root, and the children of node t are 2t and 2t + 1. All the leaves have one depth and one size, so that
few branches are mispredicted. While the tree is built, a point is one integer: its rank in x, and then its rank in y.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import ONE, ZERO, choose, offset
from gpuprox.association._ordering_loops import larger, smaller

TOLERANCE = np.float64(2.0**-30)  # distances that differ by less than this share are equal, as 0.3 − 0.2 and 0.1 are
FAR = np.float64(1e300)  # beyond every distance
MAX_LEAF = 12  # points. Larger leaves mean more distances, and smaller ones more branches to mispredict
MAX_SORTED_NEIGHBOURS = 64  # each distance passes along all of a sorted list, so a longer one is a heap
MAX_STACK = 32  # nodes: one for each level
HALF_BITS = 32  # of an integer that holds two ranks, or two counts
LOW_HALF = np.int64(2**HALF_BITS - 1)
BOX_SIZE = 4
X_LOW, X_HIGH, Y_LOW, Y_HIGH = range(BOX_SIZE)


def leaf_count(size: Any) -> Any:
    leaves = ONE
    while leaves * MAX_LEAF < size:
        leaves *= 2
    return leaves


def max_places(n: Any) -> Any:
    """In all the leaves."""
    return n + leaf_count(n)


# Building.


def split(points: Any, start: Any, stop: Any, mask: Any, pivot: Any, spare: Any) -> None:
    """Put the points whose masked rank is below the pivot's first, and keep the order within both halves."""
    low = start
    high = ZERO
    for k in range(start, stop):
        point = points[k]
        is_low = np.int64(point & mask < pivot & mask)
        points[low] = point
        spare[high] = point
        low += is_low
        high += 1 - is_low
    for k in range(ZERO, high):
        points[low + k] = spare[k]


def build_tree(
    by_x: Any, by_y: Any, size: Any, leaves: Any, leaf_size: Any, x_values: Any, y_values: Any, boxes: Any, spare: Any
) -> None:
    """Halve each node across its longer side. The leaves are filled from the left, so the last may be empty."""
    width = ONE
    span = leaves * leaf_size
    while width <= leaves:
        for k in range(ZERO, width):
            box = offset(boxes, BOX_SIZE * (width + k))
            start = k * span
            stop = min(start + span, size)
            if start >= size:
                for side in range(ZERO, BOX_SIZE):
                    box[side] = FAR
                continue
            box[X_LOW] = x_values[by_x[start] >> HALF_BITS]
            box[X_HIGH] = x_values[by_x[stop - 1] >> HALF_BITS]
            box[Y_LOW] = y_values[by_y[start] & LOW_HALF]
            box[Y_HIGH] = y_values[by_y[stop - 1] & LOW_HALF]
            middle = start + (span >> 1)
            if width == leaves or middle >= stop:
                continue
            if box[X_HIGH] - box[X_LOW] > box[Y_HIGH] - box[Y_LOW]:
                split(by_y, start, stop, ~LOW_HALF, by_x[middle], spare)
            else:
                split(by_x, start, stop, LOW_HALF, by_y[middle], spare)
        width *= 2
        span >>= 1


# Searching.


def distance_to_box(boxes: Any, node: Any, x: Any, y: Any) -> Any:
    """It is negative inside the box."""
    box = offset(boxes, BOX_SIZE * node)
    return larger(larger(box[X_LOW] - x, x - box[X_HIGH]), larger(box[Y_LOW] - y, y - box[Y_HIGH]))


def distance_to_point(points: Any, p: Any, x: Any, y: Any) -> Any:
    return larger(abs(points[2 * p] - x), abs(points[2 * p + 1] - y))


def scan_into_list(points: Any, leaf: Any, leaf_size: Any, x: Any, y: Any, k: Any, nearest: Any) -> None:
    """Insert a leaf's distances into the sorted `nearest`, with no branch.

    Four of its places at a time stay in registers. What they pass on to the next four is kept just before it.
    """
    leftovers = offset(nearest, -MAX_LEAF)
    for group in range(ZERO, (k >> 2) + 1):
        four = offset(nearest, 4 * group)
        a = four[0]
        b = four[1]
        c = four[2]
        d = four[3]
        for p in range(ZERO, leaf_size):
            distance = distance_to_point(points, leaf * leaf_size + p, x, y) if group == 0 else leftovers[p]
            leftovers[p] = larger(d, distance)
            d = larger(c, smaller(d, distance))
            c = larger(b, smaller(c, distance))
            b = larger(a, smaller(b, distance))
            a = smaller(a, distance)
        four[0] = a
        four[1] = b
        four[2] = c
        four[3] = d


def replace_top(nearest: Any, k: Any, distance: Any) -> None:
    """Of a max-heap of k + 1 distances. Node t is at place k − t, so that the greatest is last, as in a list."""
    node = ZERO
    child = ONE
    while child <= k:
        sibling = min(child + 1, k)
        child = choose(nearest[k - sibling] > nearest[k - child], sibling, child)
        if nearest[k - child] <= distance:
            break
        nearest[k - node] = nearest[k - child]
        node = child
        child = 2 * node + 1
    nearest[k - node] = distance


def scan_leaf(points: Any, leaf: Any, leaf_size: Any, x: Any, y: Any, k: Any, nearest: Any) -> None:
    """Keep the k + 1 least distances in `nearest`, with the greatest of them at place k."""
    if k < MAX_SORTED_NEIGHBOURS:
        scan_into_list(points, leaf, leaf_size, x, y, k, nearest)
    else:
        for p in range(leaf * leaf_size, (leaf + 1) * leaf_size):
            distance = distance_to_point(points, p, x, y)
            if distance < nearest[k]:
                replace_top(nearest, k, distance)


def search(
    points: Any, boxes: Any, leaves: Any, leaf_size: Any, leaf: Any, x: Any, y: Any, k: Any,
    nearest: Any, stack: Any, visited: Any,
) -> Any:  # fmt: skip
    """Fill `nearest` for a point of a leaf, which counts too, so that place k has its k-th neighbour's distance.

    Lists the leaves that were visited, among which are all that hold a point as near as that. Returns how many.
    """
    for s in range(ZERO, (k | 3) + 1):
        nearest[s] = FAR
    scan_leaf(points, leaf, leaf_size, x, y, k, nearest)
    visited[0] = leaf
    visits = ONE
    reach = nearest[k] * (1 + TOLERANCE)
    ancestor = leaves + leaf
    while ancestor > 1:
        stack[0] = ancestor ^ 1
        pending = np.int64(distance_to_box(boxes, ancestor ^ 1, x, y) <= reach)
        ancestor >>= 1
        while pending > 0:
            pending -= 1
            node = stack[pending]
            if node >= leaves:
                scan_leaf(points, node - leaves, leaf_size, x, y, k, nearest)
                visited[visits] = node - leaves
                visits += 1
                reach = nearest[k] * (1 + TOLERANCE)
            else:
                left = distance_to_box(boxes, 2 * node, x, y)
                right = distance_to_box(boxes, 2 * node + 1, x, y)
                nearer = 2 * node + np.int64(right < left)
                stack[pending] = nearer ^ 1
                pending += np.int64(larger(left, right) <= reach)
                stack[pending] = nearer
                pending += np.int64(smaller(left, right) <= reach)
    return visits


def weight_within(
    points: Any, weights: Any, leaf_size: Any, visited: Any, visits: Any, x: Any, y: Any, inner: Any, outer: Any
) -> Any:
    """The points nearer than `inner` in the high half of the result, and those within `outer` in the low half."""
    total = ZERO
    for v in range(ZERO, visits):
        for p in range(visited[v] * leaf_size, (visited[v] + 1) * leaf_size):
            distance = distance_to_point(points, p, x, y)
            total += weights[p] * (np.int64(distance < inner) << HALF_BITS | np.int64(distance <= outer))
    return total
