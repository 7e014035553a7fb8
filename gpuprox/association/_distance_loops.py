"""The loop of distance correlation. See `_ordering_loops.py`.

Distances along a sorted line are differences, so their sums come from running sums of the values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import FLOAT_ZERO, ONE, ZERO, as_float64, first_job, job_step, offset
from gpuprox.association._ordering_loops import (
    ORDER,
    PLACES,
    POINTS_PER_CHECK,
    after_rooms,
    count_of,
    line_of,
    on_shared_rows,
    ordering_at,
    room_for,
    sorted_values,
)

SUM_COUNT = 4


def scratch_size_for(n: Any) -> Any:
    """Four lines of floats, and a tree of up to 2n nodes of two floats."""
    return 8 * n


def centred_product(products: Any, row_products: Any, x_total: Any, y_total: Any, n: Any) -> Any:
    """n² times the squared distance covariance, from the sums of aᵢⱼ·bᵢⱼ, of aᵢ·bᵢ for row sums, of aᵢ and of bᵢ."""
    return products - 2 * row_products / n + (x_total / n) * (y_total / n)


def around_median(ordering: Any, n: Any, values: Any, out: Any) -> None:
    """The `sorted_values` whose sums cancel least."""
    sorted_values(ordering, n, values, values[line_of(ordering, n, ORDER)[count_of(ordering) >> 1]], out)


def fill_row_sums(values: Any, count: Any, row_sums: Any) -> Any:
    """The distances from each sorted value to all the others. Returns their total."""
    whole = FLOAT_ZERO
    for k in range(ZERO, count):
        whole += values[k]
    before = FLOAT_ZERO
    total = FLOAT_ZERO
    for k in range(ZERO, count):
        row_sums[k] = (2 * k - count) * values[k] + (whole - 2 * before)
        before += values[k]
        total += row_sums[k]
    return total


def distance_variance(values: Any, count: Any, row_sums: Any, total: Any) -> Any:
    """As `centred_product`, of a variable with itself."""
    whole = FLOAT_ZERO
    squares = FLOAT_ZERO
    row_squares = FLOAT_ZERO
    for k in range(ZERO, count):
        whole += values[k]
        squares += values[k] * values[k]
        row_squares += row_sums[k] * row_sums[k]
    return centred_product(2 * (count * squares - whole * whole), row_squares, total, total, count)


def distance_covariance(
    x: Any, y: Any, n: Any, x_values: Any, y_values: Any, x_sums: Any, y_sums: Any, x_total: Any, y_total: Any,
    tree: Any, stop: Any,
) -> Any:  # fmt: skip
    """As `centred_product`. The points are taken in order of y.

    A binary tree over the places of x holds, in each node, the count and the sum of x of the earlier points in its
    lower half. All paths have one length, so no branch is mispredicted.
    """
    count = count_of(x)
    y_order = line_of(y, n, ORDER)
    x_place = line_of(x, n, PLACES)
    leaves = ONE
    while leaves < count:
        leaves *= 2
    for k in range(ZERO, 2 * leaves):
        tree[k] = FLOAT_ZERO
    earlier_sum = FLOAT_ZERO
    products = FLOAT_ZERO
    row_products = FLOAT_ZERO
    for k in range(ZERO, count):
        if k % POINTS_PER_CHECK == 0 and stop[0] != 0:
            break
        place = np.int64(x_place[y_order[k]])
        value = x_values[place]
        to_lower = FLOAT_ZERO  # the distances in x to the earlier points that are lower in x
        node = leaves + place
        while node > 1:
            is_upper = np.float64(node & 1)
            entry = offset(tree, node & -2)
            to_lower += is_upper * (entry[0] * value - entry[1])
            entry[0] += 1 - is_upper
            entry[1] += (1 - is_upper) * value
            node >>= 1
        to_earlier = 2 * to_lower - (k * value - earlier_sum)
        to_later = x_sums[place] - to_earlier
        products += 2 * y_values[k] * (to_earlier - to_later)
        row_products += x_sums[place] * y_sums[k]
        earlier_sum += value
    return centred_product(products, row_products, x_total, y_total, count)


def distance_sums(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    i: Any, j: Any, x_orderings: Any, y_orderings: Any, n: Any, all_sums: Any, all_x: Any, all_y: Any,
) -> None:  # fmt: skip
    """See `DistanceSums`."""
    own = offset(scratch, first_job() * scratch_size)
    x_values = as_float64(after_rooms(own, n))
    y_values = offset(x_values, n)
    x_sums = offset(x_values, 2 * n)
    y_sums = offset(x_values, 3 * n)
    tree = offset(x_values, 4 * n)
    for pair in range(first_number + first_job(), end_number, job_step()):
        whole_x = ordering_at(x_orderings, i[pair], n)
        whole_y = ordering_at(y_orderings, j[pair], n)
        x = on_shared_rows(whole_x, whole_y, n, room_for(own, ZERO, n))
        y = on_shared_rows(whole_y, whole_x, n, room_for(own, ONE, n))
        count = count_of(x)
        if count == 0:
            continue
        around_median(x, n, offset(all_x, i[pair] * n), x_values)
        around_median(y, n, offset(all_y, j[pair] * n), y_values)
        x_total = fill_row_sums(x_values, count, x_sums)
        y_total = fill_row_sums(y_values, count, y_sums)
        sums = offset(all_sums, pair * SUM_COUNT)
        sums[0] = count
        sums[1] = distance_covariance(x, y, n, x_values, y_values, x_sums, y_sums, x_total, y_total, tree, stop)
        sums[2] = distance_variance(x_values, count, x_sums, x_total)
        sums[3] = distance_variance(y_values, count, y_sums, y_total)
