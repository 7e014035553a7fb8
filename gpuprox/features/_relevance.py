"""A table and its target, as selection and weighting see them."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from gpuprox._messages import one_of
from gpuprox._numerics.blocks import map_rows
from gpuprox._numerics.exact import difference
from gpuprox._numerics.moments import Extremes
from gpuprox._types import Array
from gpuprox.association._counting import encode
from gpuprox.association._top_pairs import STATISTICS
from gpuprox.association._variables import Columns, read_columns
from gpuprox.features._base import entered
from gpuprox.features._targets import read_target

SCORES = ("mutual_information", "mic", "correlation", "pearson", "spearman")
_MOST_BINS, _FEWEST_IDS = 10, 10


class Labelled:
    def __init__(self, X: Array, y: Array) -> None:
        columns = read_columns(X, "X", "labels")
        if columns.is_vector or columns.values.ndim != 2 or columns.values.shape[0] < 4:
            raise ValueError(f"X must be a matrix of at least 4 rows, got shape {tuple(columns.values.shape)}")
        self.setting, values = entered(columns.values)
        self.xp, self.backend, (self.n, self.width) = self.setting.xp, self.setting.backend, values.shape
        if not self.backend.can_read_values:
            raise TypeError("columns cannot be selected or weighed under jit, since the search depends on the values")
        self.columns = columns._replace(values=values, is_categorical=columns.is_categorical or [False] * self.width)
        self.target, self.classes = read_target(self.setting, y, self.n)

    def vector(self, values: Any) -> Array:
        return self.xp.asarray(values, device=self.backend.device)

    @cached_property
    def identifiers(self) -> Array:
        """A mask of columns that only number the rows: consecutive whole numbers, or text that never repeats."""
        xp, values = self.xp, self.columns.values
        extremes = Extremes.of(xp, values)
        spans = difference(xp, extremes.high, extremes.low)[0, :] == self.n - 1
        flags = [False] * self.width
        for k in map(int, xp.nonzero(spans)[0][:] if self.n >= _FEWEST_IDS and bool(xp.any(spans)) else ()):
            ordered = xp.sort(values[:, k], stable=False)
            flags[k] = bool(xp.all(ordered[1:] - ordered[:-1] == 1))
        return self.vector(flags)

    @cached_property
    def scaled(self) -> Array:
        """Each column from 0 to 1, but for categories, which keep their codes."""
        xp, extremes = self.xp, Extremes.of(self.xp, self.columns.values)
        spans = difference(xp, extremes.high, extremes.low)
        spans = xp.where((spans > 0) & ~self.vector(self.columns.is_categorical), spans, 1.0)
        real = getattr(xp, self.setting.result_dtype)
        return map_rows(
            self.backend, lambda part: xp.astype(difference(xp, part, extremes.low) / spans, real), self.columns.values
        )

    def measure(self, chosen: list[int]) -> dict[str, Any]:
        """Options for distances between rows of these columns of `scaled`."""
        kinds = ["nominal" if (self.columns.is_categorical or [])[k] else "numeric" for k in chosen]
        if "nominal" in kinds or self._has_gaps:
            return {"metric": "gower", "kinds": kinds, "ranges": [1] * len(kinds)}
        return {"metric": "cityblock"}

    @cached_property
    def _has_gaps(self) -> bool:
        return bool(self.xp.any(self.xp.isnan(self.scaled)))

    def scorer(self, score: Any) -> tuple[Array, Any]:
        """Each column's relevance to the target, and a function for its redundancy, 0 to 1, with column k."""
        one_of("score", score, SCORES)
        xp, setting, x = self.xp, self.setting, self.columns
        y = Columns(self.target[:, None], [0], "y", is_categorical=[self.classes is not None])
        if score == "mutual_information":
            bins = max(2, min(_MOST_BINS, math.isqrt(self.n // 4)))
            x, y = (c._replace(values=_with_nan(setting, encode(setting, c, bins).values).mT) for c in (x, y))
        elif any(x.is_categorical or ()):
            raise TypeError(f"score {score!r} needs numeric columns: use 'mutual_information' for text and categories")
        elif (self.classes or 0) > 2:  # each class against the rest, since their numbers mean nothing
            indicators = self.target[:, None] == xp.astype(self.backend.arange(self.classes or 0), self.target.dtype)
            y = Columns(xp.astype(indicators, xp.int8), range(self.classes or 0), "y")
        statistic = STATISTICS["pearson" if score == "correlation" else score]()

        def sizes(others: Columns) -> Array:
            found = xp.astype(xp.abs(statistic(setting, x, others)), setting.widest_float)
            return xp.max(xp.where(xp.isnan(found), 0.0, found), axis=1)

        def redundancy(k: int) -> Array:
            shared = sizes(x(k, k + 1))
            return xp.clip(shared / shared[k], max=1) if float(shared[k]) else shared

        return xp.where(self.identifiers, 0.0, sizes(y)), redundancy


def _with_nan(setting: Any, codes: Array) -> Array:
    xp = setting.xp
    return xp.where(codes < 0, math.nan, xp.astype(codes, setting.widest_float)) if bool(xp.any(codes < 0)) else codes
