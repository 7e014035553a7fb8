"""Mutual information between columns of any kind: each pair gets the estimator that suits its two columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.arrays import count_of, to_host
from gpuprox._types import Array, dtype_name
from gpuprox.association._codes import has_fractions
from gpuprox.association._entropies import MutualInformation
from gpuprox.association._listed import BYTES_PER_PAIR, PairList, memory_for_lists
from gpuprox.association._neighbours import NeighbourSums
from gpuprox.association._orderings import ORDERING_BYTES_PER_VALUE, Ordered, ordered
from gpuprox.association._significance import flatness_class
from gpuprox.association._statistic import Plan, Statistic
from gpuprox.association._undefined import Requirements
from gpuprox.association._variables import Columns, Setting, distinct

DEFAULT_NEIGHBORS = 3
_BYTES_PER_VALUE = 16  # of a block of columns in which the continuous ones are replaced


class _Prepared(NamedTuple):
    are_labels: Array
    ordered: Ordered
    codes: Any  # in which a continuous column is a constant. None if no column holds labels


class MixedInformation(Statistic):
    """By counts for two columns of labels, and otherwise by nearest neighbours.

    A column that has fractional values is continuous. If `neighbors` is given, so is every column of numbers.
    """

    reads_only_order = False

    def __init__(self, neighbors: int | None, base: float) -> None:
        self.of_labels = MutualInformation(None, base, None)
        self.whole_numbers_are_labels = neighbors is None
        self.neighbors = DEFAULT_NEIGHBORS if neighbors is None else count_of(neighbors, "neighbors")
        self.requirements = Requirements("mutual information", min_rows=self.neighbors + 1, needs_finite=True)

    def _label_mask(self, setting: Setting, columns: Columns) -> Array:
        if self.whole_numbers_are_labels:
            return ~has_fractions(setting, columns)
        is_categorical = list(columns.is_categorical or [False] * columns.count)
        return setting.xp.asarray(is_categorical, device=setting.backend.device)

    def are_labels(self, setting: Setting, columns: Columns) -> Sequence[bool]:
        return to_host(self._label_mask(setting, columns)).tolist()

    def shape_class(self, scores: np.ndarray) -> int:
        return flatness_class(scores)

    def wanted_memory(self, setting: Setting, x: Columns, y: Columns) -> float:
        for_labels = self.of_labels.wanted_memory(setting, x, y)
        return for_labels if self._are_labels_by_dtype(x, y) else max(for_labels, memory_for_lists(x, y))

    def _are_labels_by_dtype(self, x: Columns, y: Columns) -> bool:
        return self.whole_numbers_are_labels and not any("float" in dtype_name(side.values) for side in (x, y))

    def _has_only_labels(self, setting: Setting, x: Columns, y: Columns) -> bool:
        return all(setting.backend.is_true(setting.xp.all(self._label_mask(setting, side))) for side in distinct(x, y))

    def plan(self, setting: Setting, x: Columns, y: Columns) -> Plan:
        xp, backend = setting.xp, setting.backend
        if self._are_labels_by_dtype(x, y) or self._has_only_labels(setting, x, y):
            return self.of_labels.plan(setting, x, y)
        if x.row_count <= self.neighbors and backend.can_read_values:
            raise ValueError(
                f"too few rows: mutual information from {self.neighbors} neighbors needs at least "
                f"{self.neighbors + 1}, got {x.row_count}: lower neighbors, or give bins"
            )
        of_labels = self.of_labels.plan(setting.unreported, x, y)

        def prepare(columns: Columns) -> _Prepared:
            columns = columns.loaded(xp)
            are_labels = self._label_mask(setting, columns)
            codes = None
            if backend.may_be_true(xp.any(are_labels)):
                codes = of_labels.prepare(columns._replace(values=xp.where(are_labels, columns.values, 0)))
            return _Prepared(are_labels, ordered(setting, columns, keeps_values=True), codes)

        def measure(a: _Prepared, b: _Prepared) -> Array:
            pairs = PairList.of(a.ordered.shape, b.ordered.shape, is_mirrored=b is a)
            if a.codes is None or b.codes is None:
                return self._by_neighbours(setting, a, b, pairs)
            by_counts = of_labels.measure(a.codes, b.codes)
            if backend.can_read_values:
                pairs = pairs.only(~(to_host(a.are_labels)[pairs.i] & to_host(b.are_labels)[pairs.j]))
            if not pairs.i.size:
                setting.limits.report(pairs.places.size)
                return by_counts
            return xp.where(a.are_labels[:, None] & b.are_labels, by_counts, self._by_neighbours(setting, a, b, pairs))

        value_bytes = ORDERING_BYTES_PER_VALUE + 8 + _BYTES_PER_VALUE + max(x.loading_bytes, y.loading_bytes)
        return Plan(prepare, measure, value_bytes * x.row_count, of_labels.pair_bytes + BYTES_PER_PAIR)

    def _by_neighbours(self, setting: Setting, a: _Prepared, b: _Prepared, pairs: PairList) -> Array:
        sums = NeighbourSums(self.neighbors, a.are_labels, b.are_labels)
        return sums.tile(setting, a.ordered, b.ordered, pairs) / self.of_labels.unit


def information_statistic(
    *, bins: int | None = None, neighbors: int | None = None, normalize: str | None = None, base: float = 2
) -> Statistic:
    if bins is None and normalize is None:
        return MixedInformation(neighbors, base)
    if neighbors is not None and bins is not None:
        raise ValueError(f"give bins or neighbors, not both: got bins={bins!r} and neighbors={neighbors!r}")
    if neighbors is not None:
        raise ValueError(
            f"normalize={normalize!r} needs entropies, which continuous columns lack: give bins in place of neighbors"
        )
    return MutualInformation(bins, base, normalize)
