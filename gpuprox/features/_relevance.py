"""How strongly each column is associated with the target, and with the other columns."""

from __future__ import annotations

import math

from gpuprox._types import Array
from gpuprox.association._codes import encode
from gpuprox.association._top_pairs import STATISTICS
from gpuprox.association._variables import Columns
from gpuprox.features._labelled import Labelled

SCORES = ("mutual_information", "mic", "correlation", "pearson", "spearman")
_MAX_BINS = 10
_MIN_ROWS_PER_CELL = 4  # of the joint table of two binned columns, below which mutual information is mostly bias


class Scorer:
    """Owns the columns and the target in the form that one of `SCORES` needs."""

    def __init__(self, data: Labelled, score: str) -> None:
        self.data = data
        self.statistic = STATISTICS["pearson" if score == "correlation" else score]()
        target, class_count = data.target
        self.x = Columns(data.values, data.names, "X", is_categorical=data.is_categorical)
        self.y = Columns(target[:, None], [0], "y", is_categorical=[class_count is not None])
        if score == "mutual_information":
            self.x = self._binned(self.x)
            self.y = self._binned(self.y)
        elif any(data.is_categorical):
            raise TypeError(f"score {score!r} needs numeric columns: use 'mutual_information' for text and categories")
        elif class_count is not None and class_count > 2:  # each class against the rest, as their numbers mean nothing
            xp = data.xp
            indicators = target[:, None] == xp.astype(data.backend.arange(class_count), target.dtype)
            self.y = Columns(xp.astype(indicators, xp.int8), range(class_count), "y")

    def _binned(self, columns: Columns) -> Columns:
        xp = self.data.xp
        bins = max(2, min(_MAX_BINS, math.isqrt(self.data.n // _MIN_ROWS_PER_CELL)))
        codes = encode(self.data.setting, columns, bins).values.mT
        is_missing = codes < 0
        if bool(xp.any(is_missing)):
            codes = xp.where(is_missing, math.nan, xp.astype(codes, self.data.setting.widest_float))
        return columns._replace(values=codes)

    def _strongest_association(self, others: Columns) -> Array:
        xp = self.data.xp
        setting = self.data.setting
        strengths = xp.astype(xp.abs(self.statistic(setting, self.x, others)), setting.widest_float)
        return xp.max(xp.where(xp.isnan(strengths), 0.0, strengths), axis=1)

    def relevance(self) -> Array:
        """Each column's association with the target. That of an ID is 0."""
        return self.data.xp.where(self.data.is_identifier, 0.0, self._strongest_association(self.y))

    def redundancy(self, k: int) -> Array:
        """Each column's association with column k, as a share of that column's with itself."""
        column = Columns(
            self.x.values[:, k : k + 1], [self.data.names[k]], "X", is_categorical=[self.data.is_categorical[k]]
        )
        strengths = self._strongest_association(column)
        if not float(strengths[k]):
            return strengths
        return self.data.xp.clip(strengths / strengths[k], max=1)
