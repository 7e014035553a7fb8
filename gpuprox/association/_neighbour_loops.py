"""The loop of nearest-neighbour mutual information. `_neighbours.py` gives the estimator.

Counts come two to an integer, as `weight_within` gives them. They include the point itself.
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
    POINTS_PER_CHECK,
    after_rooms,
    break_ties,
    count_of,
    larger,
    line_of,
    on_shared_rows,
    ordering_at,
    restrict,
    room_for,
    sorted_values,
)
from gpuprox.association._tree_loops import (
    BOX_SIZE,
    FAR,
    HALF_BITS,
    LOW_HALF,
    MAX_LEAF,
    MAX_STACK,
    TOLERANCE,
    build_tree,
    leaf_count,
    max_places,
    search,
    weight_within,
)

SUM_COUNT = 2


def scratch_size_for(n: Any, k: Any) -> Any:
    """The values of x and of y, and then the parts that `continuous_information` names."""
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


# One point.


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
    return choose(inner > 0, max(high + 1 - low, ZERO), ZERO) << HALF_BITS | within


def others_inside(counts: Any) -> Any:
    """Of a result of `weight_within`, without the point itself."""
    return max((counts >> HALF_BITS) - 1, ZERO)


def others_within(counts: Any) -> Any:
    return (counts & LOW_HALF) - 1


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


def has_crowded_edge(along_x: Any, along_y: Any) -> Any:
    return others_within(along_x) + others_within(along_y) > others_inside(along_x) + others_inside(along_y) + 1


def plain_term(k: Any, along_x: Any, along_y: Any, digamma: Any) -> Any:
    """What `tied_term` comes to if only the k-th neighbour lies on an edge."""
    return digamma[k] - digamma[others_inside(along_x) + 1] - digamma[others_inside(along_y) + 1]


# Two continuous variables.


def standardize(values: Any, count: Any) -> None:
    """Scale to unit variance."""
    total = FLOAT_ZERO
    for k in range(ZERO, count):
        total += values[k]
    mean = total / count
    scatter = FLOAT_ZERO
    for k in range(ZERO, count):
        scatter += (values[k] - mean) * (values[k] - mean)
    if scatter > 0:
        scale = sqrt(count / scatter)
        for k in range(ZERO, count):
            values[k] *= scale


def list_points(x: Any, y: Any, n: Any, copies: Any, by_x: Any, by_y: Any, weights: Any, spare: Any) -> Any:
    """Write the points in order of x and of y, and return how many. Ties in each follow the other.

    Of equal points only `copies` are kept, since a search needs no more. The first has the weight of them all.
    """
    x_first = line_of(x, n, FIRST)
    y_first = line_of(y, n, FIRST)
    y_place = line_of(y, n, PLACES)
    count = count_of(x)
    rows = as_int32(spare)
    cursors = offset(rows, n)
    break_ties(x, n, line_of(y, n, ORDER), cursors, rows)
    for k in range(ZERO, count):
        by_y[k] = -ONE
        cursors[k] = k
    size = ZERO
    leader = ZERO
    previous = -ONE
    for k in range(ZERO, count):
        y_run = np.int64(y_first[y_place[rows[k]]])
        cell = x_first[k] * n + y_run
        leader = choose(cell == previous, leader, k)
        previous = cell
        weights[k] = ZERO
        weights[leader] = k - leader + 1
        if k - leader < copies:
            by_x[size] = k << HALF_BITS | cursors[y_run]
            by_y[cursors[y_run]] = by_x[size]
            cursors[y_run] += 1
            size += 1
    size = ZERO
    for k in range(ZERO, count):
        point = by_y[k]
        by_y[size] = point
        size += np.int64(point >= 0)
    return size


def continuous_information(
    x: Any, y: Any, n: Any, x_values: Any, y_values: Any, k: Any, digamma: Any, room: Any, stop: Any
) -> Any:
    """In nats, from the sorted values."""
    by_x = room
    by_y = offset(room, n)
    weights = offset(room, 2 * n)
    spare = offset(room, 3 * n)
    points = as_float64(offset(spare, max_places(n)))
    boxes = offset(points, 2 * max_places(n))
    visited = offset(spare, 3 * max_places(n) + 2 * BOX_SIZE * leaf_count(n))
    stack = offset(visited, leaf_count(n))
    nearest = as_float64(offset(stack, MAX_STACK + MAX_LEAF))

    size = list_points(x, y, n, k + 1, by_x, by_y, weights, spare)
    leaves = leaf_count(size)
    leaf_size = (size + leaves - 1) // leaves
    build_tree(by_x, by_y, size, leaves, leaf_size, x_values, y_values, boxes, spare)
    point_weights = spare
    for p in range(ZERO, size):
        points[2 * p] = x_values[by_x[p] >> HALF_BITS]
        points[2 * p + 1] = y_values[by_x[p] & LOW_HALF]
        point_weights[p] = weights[by_x[p] >> HALF_BITS]
    for p in range(size, leaves * leaf_size):
        points[2 * p] = FAR
        points[2 * p + 1] = FAR
        point_weights[p] = ZERO

    total = FLOAT_ZERO
    for leaf in range(ZERO, leaves):
        if stop[0] != 0:
            break
        for p in range(leaf * leaf_size, (leaf + 1) * leaf_size):
            if point_weights[p] == 0:
                continue
            a = points[2 * p]
            b = points[2 * p + 1]
            visits = search(points, boxes, leaves, leaf_size, leaf, a, b, k, nearest, stack, visited)
            inner = nearest[k] * (1 - TOLERANCE)
            outer = nearest[k] * (1 + TOLERANCE)
            along_x = count_along(x_values, x, n, a, inner, outer)
            along_y = count_along(y_values, y, n, b, inner, outer)
            term = plain_term(k, along_x, along_y, digamma)
            if has_crowded_edge(along_x, along_y):
                in_square = weight_within(points, point_weights, leaf_size, visited, visits, a, b, inner, outer)
                term = tied_term(k, in_square, along_x, along_y, digamma)
            total += point_weights[p] * (digamma[count_of(x)] + term)
    return total / count_of(x)


# A continuous variable and labels.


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


def nearest_window(values: Any, size: Any, p: Any, k: Any, earlier_window: Any) -> Any:
    """Where the k + 1 sorted values that are nearest to place p start, given that for any earlier place."""
    window = earlier_window
    while window + k + 1 < size and values[window + k + 1] - values[p] < values[p] - values[window]:
        window += 1
    return window


def count_around(values: Any, size: Any, p: Any, inner: Any, outer: Any) -> Any:
    """As `count_along`, by a walk from place p."""
    start = p
    while start > 0 and values[p] - values[start - 1] <= outer:
        start -= 1
    counts = ZERO
    while start < size and values[start] - values[p] <= outer:
        counts += np.int64(abs(values[start] - values[p]) < inner) << HALF_BITS | ONE
        start += 1
    return counts


def label_information(
    x: Any, labels: Any, n: Any, x_values: Any, neighbors: Any, digamma: Any, room: Any, stop: Any
) -> Any:
    """In nats, from the sorted values. The points of one label lie on a line, and need no tree."""
    count = count_of(x)
    by_label = as_float64(room)
    rows = as_int32(offset(room, n))
    break_ties(labels, n, line_of(x, n, ORDER), offset(rows, n), rows)
    for p in range(ZERO, count):
        by_label[p] = x_values[line_of(x, n, PLACES)[rows[p]]]
    total = FLOAT_ZERO
    term = FLOAT_ZERO
    start = ZERO
    while start < count:
        values = offset(by_label, start)
        size = line_of(labels, n, END)[start] - start
        k = min(neighbors, size - 1)
        along_labels = size << HALF_BITS | size
        window = ZERO
        for p in range(ZERO, size):
            if p % POINTS_PER_CHECK == 0 and stop[0] != 0:
                return total
            if p == 0 or values[p] != values[p - 1]:  # equal points have one term
                window = nearest_window(values, size, p, k, window)
                radius = larger(values[p] - values[window], values[window + k] - values[p])
                inner = radius * (1 - TOLERANCE)
                outer = radius * (1 + TOLERANCE)
                along_x = count_along(x_values, x, n, values[p], inner, outer)
                along_y = choose(radius > 0, along_labels, size)
                term = plain_term(k, along_x, along_y, digamma)
                if has_crowded_edge(along_x, along_y):
                    term = tied_term(k, count_around(values, size, p, inner, outer), along_x, along_y, digamma)
            total += digamma[count] + term
        start += size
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
        sorted_values(x, n, x_by_row, FLOAT_ZERO, x_values)  # any other origin could round small values together
        extent = x_values[count - 1] - x_values[0]
        if not has_labels:
            sorted_values(y, n, y_by_row, FLOAT_ZERO, y_values)
            extent += y_values[count - 1] - y_values[0]
        if not extent < FAR:
            sums[1] = extent  # it is NaN, from an infinite value
        elif has_labels:
            sums[1] = label_information(x, y, n, x_values, neighbors, digamma, room, stop)
        else:
            standardize(x_values, count)
            standardize(y_values, count)
            sums[1] = continuous_information(x, y, n, x_values, y_values, neighbors, digamma, room, stop)
