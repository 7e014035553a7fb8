"""The loop of nearest-neighbour mutual information. `_neighbours.py` gives the estimator.

Each pair gets a k-d tree of its points. Node 1 is the root, the children of node t are 2t and 2t + 1, and all the
leaves have one depth. While the tree is built, a point is one integer that holds its ranks in x and in y.
"""

from __future__ import annotations

from math import sqrt
from typing import Any

import numpy as np

from gpuprox._compiler.loops import FLOAT_ZERO, ONE, ZERO, as_float64, as_int32, choose, first_job, job_step, offset
from gpuprox.association._ordering_loops import (
    END,
    FIRST,
    ORDER,
    PLACES,
    after_rooms,
    break_ties,
    count_of,
    line_of,
    on_shared_rows,
    ordering_at,
    restrict,
    room_for,
    sorted_values,
)

SUM_COUNT = 2
TOLERANCE = np.float64(2.0**-30)  # distances that differ by less than this share are equal, as 0.3 − 0.2 and 0.1 are
LABEL_GAP = np.float64(2)  # between labels, which is more than the range of any `sorted_values`
FAR = np.float64(1e300)  # beyond every distance
MAX_LEAF = 12  # points. Larger leaves mean more distances, and smaller ones more branches to mispredict
MAX_STACK = 32  # nodes: one for each level
RANK_BITS = 32
RANK_MASK = np.int64(2**RANK_BITS - 1)
BOX_SIZE = 4
X_LOW, X_HIGH, Y_LOW, Y_HIGH = range(BOX_SIZE)


def leaf_count(size: Any) -> Any:
    leaves = ONE
    while leaves * MAX_LEAF < size:
        leaves *= 2
    return leaves


def max_places(n: Any) -> Any:
    """In the leaves, which are all of one size so that no loop over a leaf is mispredicted."""
    return n + leaf_count(n)


def scratch_size_for(n: Any, k: Any) -> Any:
    """The values of x and of y, and then the parts that `mean_information` names."""
    return 5 * n + 3 * max_places(n) + (2 * BOX_SIZE + 1) * leaf_count(n) + MAX_STACK + MAX_LEAF + k + 4


# Plain arithmetic, which serves arrays and loops alike.


def mean_place(wanted: Any, tied: Any, inner: Any, outer: Any) -> Any:
    """Where the `wanted`-th of `tied` points is expected, if they take any of the places after `inner` to `outer`."""
    return inner + wanted * (outer - inner + 1) / (tied + 1)


def place_variance(wanted: Any, tied: Any, inner: Any, outer: Any) -> Any:
    """See `mean_place`. It is negative if there are too few places."""
    places = outer - inner
    return wanted * (tied + 1 - wanted) * (places + 1) * (places - tied) / ((tied + 1) * (tied + 1) * (tied + 2))


def digamma_excess(whole: Any, mean: Any, variance: Any) -> Any:
    """About E ψ(place) − ψ(whole), where `whole` is the mean rounded down. It is 0 for a place that is certain."""
    fraction = mean - whole
    spread = variance / (mean * mean)
    return fraction / (whole + (fraction - 1) / 2) - spread * (6 + spread) / 12


# Unlike `min` and `max`, these need not look for NaN.


def smaller(a: Any, b: Any) -> Any:
    return a if a < b else b


def larger(a: Any, b: Any) -> Any:
    return a if a > b else b


# The points of a pair.


def mark_usable_rows(labels: Any, other: Any, n: Any, is_unusable: Any) -> Any:
    """A row is usable if both variables have it, and another such row has its label. Returns how many both have."""
    order = line_of(labels, n, ORDER)
    end = line_of(labels, n, END)
    place = line_of(other, n, PLACES)
    for row in range(ZERO, n):
        is_unusable[row] = 1
    total = ZERO
    start = ZERO
    while start < count_of(labels):
        stop = np.int64(end[start])
        shared = ZERO
        for k in range(start, stop):
            shared += np.int64(place[order[k]] < count_of(other))
        for k in range(start, stop):
            is_unusable[order[k]] = (shared < 2) | (place[order[k]] >= count_of(other))
        total += shared
        start = stop
    return total


def standardize(values: Any, count: Any) -> None:
    """Scale to unit variance. Values that lie around their median lose no digits to the one pass."""
    total = FLOAT_ZERO
    squares = FLOAT_ZERO
    for k in range(ZERO, count):
        total += values[k]
        squares += values[k] * values[k]
    if squares > 0:
        scale = 1 / sqrt((squares - total * total / count) / count)
        for k in range(ZERO, count):
            values[k] *= scale


def list_points(x: Any, y: Any, n: Any, copies: Any, rows: Any, by_x: Any, by_y: Any, weights: Any) -> Any:
    """Write the points in order of x and of y, and return how many. `rows` has equal points next to each other.

    Of equal points only `copies` are kept, since a search needs no more. The first has the weight of them all.
    """
    x_first = line_of(x, n, FIRST)
    y_first = line_of(y, n, FIRST)
    y_place = line_of(y, n, PLACES)
    count = count_of(x)
    for k in range(ZERO, count):
        by_y[k] = -ONE
    size = ZERO
    leader = ZERO
    previous = -ONE
    for k in range(ZERO, count):
        place = np.int64(y_place[rows[k]])
        cell = x_first[k] * n + y_first[place]
        leader = choose(cell == previous, leader, k)
        previous = cell
        weights[k] = ZERO
        weights[leader] = k - leader + 1
        if k - leader < copies:
            by_x[size] = k << RANK_BITS | place
            by_y[place] = by_x[size]
            size += 1
    size = ZERO
    for k in range(ZERO, count):
        point = by_y[k]
        by_y[size] = point
        size += np.int64(point >= 0)
    return size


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
            box[X_LOW] = x_values[by_x[start] >> RANK_BITS]
            box[X_HIGH] = x_values[by_x[stop - 1] >> RANK_BITS]
            box[Y_LOW] = y_values[by_y[start] & RANK_MASK]
            box[Y_HIGH] = y_values[by_y[stop - 1] & RANK_MASK]
            middle = start + (span >> 1)
            if width == leaves or middle >= stop:
                continue
            if box[X_HIGH] - box[X_LOW] > box[Y_HIGH] - box[Y_LOW]:
                split(by_y, start, stop, ~RANK_MASK, by_x[middle], spare)
            else:
                split(by_x, start, stop, RANK_MASK, by_y[middle], spare)
        width *= 2
        span >>= 1


# The search.


def distance_to_box(boxes: Any, node: Any, x: Any, y: Any) -> Any:
    """It is negative inside the box."""
    box = offset(boxes, BOX_SIZE * node)
    return larger(larger(box[X_LOW] - x, x - box[X_HIGH]), larger(box[Y_LOW] - y, y - box[Y_HIGH]))


def distance_to_point(points: Any, p: Any, x: Any, y: Any) -> Any:
    return larger(abs(points[2 * p] - x), abs(points[2 * p + 1] - y))


def scan_leaf(points: Any, leaf: Any, leaf_size: Any, x: Any, y: Any, k: Any, nearest: Any) -> None:
    """Insert a leaf's distances into the sorted `nearest`, with no branch. Four of its places stay in registers."""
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


def search(
    points: Any, boxes: Any, leaves: Any, leaf_size: Any, leaf: Any, x: Any, y: Any, k: Any,
    nearest: Any, stack: Any, visited: Any,
) -> Any:  # fmt: skip
    """Fill `nearest` for a point of a leaf, from itself to its k-th neighbour.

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
            total += weights[p] * (np.int64(distance < inner) << RANK_BITS | np.int64(distance <= outer))
    return total


def count_along(values: Any, ordering: Any, n: Any, centre: Any, inner: Any, outer: Any) -> Any:
    """As `weight_within`, for the sorted values of one axis."""
    low = ZERO
    high = ZERO
    length = count_of(ordering)
    while length > 1:  # two binary searches, for the first value within reach and for the last
        half = length >> 1
        low += choose(values[low + half - 1] < centre - outer, half, ZERO)
        high += choose(values[high + half] <= centre + outer, half, ZERO)
        length -= half
    within = high + 1 - low
    # Step over the runs on the edge. It is seldom that a second step is needed.
    first = line_of(ordering, n, FIRST)
    end = line_of(ordering, n, END)
    has_edge = inner > 0
    while has_edge:
        low = choose(values[low] <= centre - inner, np.int64(end[low]), low)
        high = choose(values[high] >= centre + inner, np.int64(first[high]) - 1, high)
        has_edge = low <= high and ((values[low] <= centre - inner) | (values[high] >= centre + inner))
    return choose(inner > 0, max(high + 1 - low, ZERO), ZERO) << RANK_BITS | within


def others_inside(counts: Any) -> Any:
    """Of a result of `weight_within`, without the point itself."""
    return max((counts >> RANK_BITS) - 1, ZERO)


def others_within(counts: Any) -> Any:
    return (counts & RANK_MASK) - 1


def tied_term(k: Any, in_square: Any, along_x: Any, along_y: Any, digamma: Any) -> Any:
    """A point's information, less ψ(n), if several others lie on the edges. See `_terms` in `_neighbours.py`."""
    x_share = others_inside(along_x) * others_within(along_y)
    y_share = others_inside(along_y) * others_within(along_x)
    is_x_edge = (x_share < y_share) | ((x_share == y_share) & (others_within(along_x) <= others_within(along_y)))
    edge = choose(is_x_edge, along_x, along_y)
    other = choose(is_x_edge, along_y, along_x)
    wanted = np.float64(k - others_inside(in_square))
    tied = np.float64(others_within(in_square) - others_inside(in_square))
    inner = np.float64(others_inside(edge) * min(others_inside(other) + 1, others_within(other))) / others_within(other)
    outer = np.float64(others_within(edge))
    mean = larger(mean_place(wanted, tied, inner, outer), FLOAT_ZERO + 1)
    variance = larger(place_variance(wanted, tied, inner, outer), FLOAT_ZERO)
    whole = np.int64(mean)
    return digamma[k] - digamma[whole] - digamma_excess(whole, mean, variance) - digamma[others_within(other) + 1]


def mean_information(
    x: Any, y: Any, n: Any, x_values: Any, y_values: Any, has_labels: Any, neighbors: Any, digamma: Any,
    room: Any, stop: Any,
) -> Any:  # fmt: skip
    """In nats. If `has_labels`, they are y."""
    by_x = room
    by_y = offset(room, n)
    weights = offset(room, 2 * n)
    spare = offset(room, 3 * n)
    points = as_float64(offset(spare, max_places(n)))
    boxes = offset(points, 2 * max_places(n))
    visited = offset(spare, 3 * max_places(n) + 2 * BOX_SIZE * leaf_count(n))
    stack = offset(visited, leaf_count(n))
    nearest = as_float64(offset(stack, MAX_STACK + MAX_LEAF))

    count = count_of(x)
    rows = as_int32(spare)
    break_ties(x, n, line_of(y, n, ORDER), offset(rows, n), rows)
    size = list_points(x, y, n, neighbors + 1, rows, by_x, by_y, weights)
    leaves = leaf_count(size)
    leaf_size = (size + leaves - 1) // leaves
    build_tree(by_x, by_y, size, leaves, leaf_size, x_values, y_values, boxes, spare)
    point_weights = spare
    for p in range(ZERO, size):
        points[2 * p] = x_values[by_x[p] >> RANK_BITS]
        points[2 * p + 1] = y_values[by_x[p] & RANK_MASK]
        point_weights[p] = weights[by_x[p] >> RANK_BITS]
    for p in range(size, leaves * leaf_size):
        points[2 * p] = FAR
        points[2 * p + 1] = FAR
        point_weights[p] = ZERO

    y_first = line_of(y, n, FIRST)
    y_end = line_of(y, n, END)
    total = FLOAT_ZERO
    for leaf in range(ZERO, leaves):
        if stop[0] != 0:
            break
        for p in range(leaf * leaf_size, (leaf + 1) * leaf_size):
            if point_weights[p] == 0:
                continue
            a = points[2 * p]
            b = points[2 * p + 1]
            k = neighbors
            if has_labels:
                k = min(k, np.int64(y_end[by_x[p] & RANK_MASK] - y_first[by_x[p] & RANK_MASK]) - 1)
            visits = search(points, boxes, leaves, leaf_size, leaf, a, b, k, nearest, stack, visited)
            inner = nearest[k] * (1 - TOLERANCE)
            outer = nearest[k] * (1 + TOLERANCE)
            along_x = count_along(x_values, x, n, a, inner, outer)
            along_y = count_along(y_values, y, n, b, inner, outer)
            inside_x = others_inside(along_x)
            inside_y = others_inside(along_y)
            term = digamma[k] - digamma[inside_x + 1] - digamma[inside_y + 1]
            if others_within(along_x) + others_within(along_y) > inside_x + inside_y + 1:
                in_square = weight_within(points, point_weights, leaf_size, visited, visits, a, b, inner, outer)
                term = tied_term(k, in_square, along_x, along_y, digamma)
            total += point_weights[p] * (digamma[count] + term)
    return total / count


def neighbour_sums(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    i: Any, j: Any, x_orderings: Any, y_orderings: Any, n: Any, all_sums: Any, all_x: Any, all_y: Any,
    x_are_labels: Any, y_are_labels: Any, neighbors: Any, digamma: Any,
) -> None:  # fmt: skip
    """See `NeighbourSums`. At most one variable of a pair holds labels, and that is taken as y."""
    own = offset(scratch, first_job() * scratch_size)
    x_values = as_float64(after_rooms(own, n))
    y_values = offset(x_values, n)
    room = offset(after_rooms(own, n), 2 * n)
    for pair in range(first_number + first_job(), end_number, job_step()):
        whole_x = ordering_at(x_orderings, i[pair], n)
        whole_y = ordering_at(y_orderings, j[pair], n)
        x_by_row = offset(all_x, i[pair] * n)
        y_by_row = offset(all_y, j[pair] * n)
        if x_are_labels[i[pair]] != 0:
            whole_x = whole_y
            whole_y = ordering_at(x_orderings, i[pair], n)
            x_by_row = y_by_row
        has_labels = x_are_labels[i[pair]] + y_are_labels[j[pair]] != 0
        sums = offset(all_sums, pair * SUM_COUNT)
        x = room_for(own, ZERO, n)
        y = room_for(own, ONE, n)
        if has_labels:
            sums[0] = mark_usable_rows(whole_y, whole_x, n, as_int32(room))
            restrict(whole_x, n, as_int32(room), ONE, x)
            restrict(whole_y, n, as_int32(room), ONE, y)
        else:
            x = on_shared_rows(whole_x, whole_y, n, x)
            y = on_shared_rows(whole_y, whole_x, n, y)
            sums[0] = count_of(x)
        count = count_of(x)
        if count == 0 or sums[0] <= neighbors:
            continue
        sorted_values(x, n, x_by_row, x_values)
        if has_labels:
            for k in range(ZERO, count):
                y_values[k] = LABEL_GAP * line_of(y, n, FIRST)[k]
        else:
            sorted_values(y, n, y_by_row, y_values)
            standardize(x_values, count)
            standardize(y_values, count)
        extent = x_values[count - 1] - x_values[0] + y_values[count - 1] - y_values[0]
        if extent < FAR:
            sums[1] = mean_information(x, y, n, x_values, y_values, has_labels, neighbors, digamma, room, stop)
        else:
            sums[1] = extent  # it is NaN, from an infinite value
