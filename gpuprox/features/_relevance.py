"""How strongly each column is associated with the target, and with the other columns."""

from __future__ import annotations

import math
from functools import cached_property

from gpuprox._types import Array
from gpuprox.association._codes import encode
from gpuprox.association._entropies import MutualInformation, read_bins
from gpuprox.association._linear import CORRELATIONS
from gpuprox.association._mutual_information import DEFAULT_NEIGHBORS, information_statistic
from gpuprox.association._statistic import Statistic
from gpuprox.association._top_pairs import STATISTICS
from gpuprox.association._variables import Columns
from gpuprox.features._labelled import Labelled

SCORES = ("mutual_information", "mic", "correlation", *CORRELATIONS)
_MAX_BINS = 10
_MIN_ROWS_PER_CELL = 4  # of the joint table of two binned columns, below which mutual information is mostly bias


class Scorer:
    """Owns the columns and the target in the form that one of `SCORES` needs."""

    def __init__(self, data: Labelled, score: str, neighbors: int | None = None, bins: int | None = None) -> None:
        self.data = data
        self.is_information = score == "mutual_information"
        self.bins = read_bins(bins)
        target, class_count = data.target
        self.x = Columns(data.values, data.names, "X", is_categorical=data.is_categorical)
        self.y = Columns(target[:, None], [0], "y", is_categorical=[class_count is not None])
        if self.is_information:
            if neighbors is None and bins is None:  # so that whole numbers are quantities, however many there are
                neighbors = DEFAULT_NEIGHBORS
            self.statistic = information_statistic(neighbors=neighbors, bins=bins)
            return
        self.statistic = STATISTICS["pearson" if score == "correlation" else score]()
        if any(data.is_categorical):
            raise TypeError(f"score {score!r} needs numeric columns: use 'mutual_information' for text and categories")
        if class_count is not None and class_count > 2:  # each class against the rest, as their numbers mean nothing
            xp = data.xp
            indicators = target[:, None] == xp.astype(data.backend.arange(class_count), target.dtype)
            self.y = Columns(xp.astype(indicators, xp.int8), range(class_count), "y")

    @property
    def _bin_count(self) -> int:
        return self.bins or max(2, min(_MAX_BINS, math.isqrt(self.data.n // _MIN_ROWS_PER_CELL)))

    @cached_property
    def _binned(self) -> Columns:
        xp = self.data.xp
        codes = encode(self.data.setting, self.x, self._bin_count).values.mT
        is_missing = codes < 0
        if bool(xp.any(is_missing)):
            codes = xp.where(is_missing, math.nan, xp.astype(codes, self.data.setting.widest_float))
        return self.x._replace(values=codes)

    def _strongest_association(self, statistic: Statistic, columns: Columns, others: Columns) -> Array:
        """At least 0, also where it is undefined."""
        xp = self.data.xp
        setting = self.data.setting
        strengths = xp.astype(statistic.sizes(statistic(setting, columns, others)), setting.widest_float)
        return xp.max(xp.where(strengths > 0, strengths, 0.0), axis=1)

    def relevance(self) -> Array:
        """Each column's association with the target. That of an ID is 0."""
        xp = self.data.xp
        strengths = self._strongest_association(self.statistic, self.x, self.y)
        if self.is_information and self.bins is None and bool(xp.any(self.data.has_infinity)):
            # An infinite value, such as the logarithm of 0, has no nearest neighbours. It does have a bin.
            in_bins = self._strongest_association(MutualInformation(self._bin_count, 2, None), self.x, self.y)
            strengths = xp.where(self.data.has_infinity, in_bins, strengths)
        return xp.where(self.data.is_identifier, 0.0, strengths)

    def redundancy(self, k: int) -> Array:
        """Each column's association with column k, as a share of that column's with itself.

        Information is between bins here, since a continuous column has no finite information with itself.
        """
        statistic, columns = self.statistic, self.x
        if self.is_information:
            statistic, columns = MutualInformation(None, 2, None), self._binned
        strengths = self._strongest_association(statistic, columns, columns(k, k + 1))
        if not float(strengths[k]):
            return strengths
        return self.data.xp.clip(strengths / strengths[k], max=1)
