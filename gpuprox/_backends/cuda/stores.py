"""The kernels' side of each reduction: what they do with the value of a pair.

`i` and `j` are its places among the rows that the job takes, and `o` is the struct of `arguments.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuprox._backends.cuda.intrinsics import next_place, row_at

Store = Callable[[Any, Any, Any, Any, Any], None]


def store_in_matrix(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
    if o.mirrors == 0 or j >= i:
        o.out[(batch * o.x_count + i) * o.y_count + j] = value
    if o.mirrors != 0 and j > i:
        o.out[(batch * o.x_count + j) * o.y_count + i] = value


def store_condensed(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
    if j > i:
        pairs_above = (i * (2 * o.n - i - 1)) >> 1
        o.out[batch * ((o.n * (o.n - 1)) >> 1) + pairs_above + j - i - 1] = value


def store_paired(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
    o.out[batch * o.x_count + i] = value


def store_if_within(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
    query = batch * o.x_count + i
    if value <= o.bounds[query]:
        label = row_at(o.y_labels, j)
        loses_tie = o.breaks_ties != 0 and value == o.bounds[query] and label > o.bound_labels[query]
        if label != row_at(o.x_index, i) + o.diagonal and not loses_tie:
            place = next_place(o.pair_count)
            if place < o.capacity:
                o.out_i[place] = query
                o.out_j[place] = label
                o.out[place] = value
