"""When a search may skip pairs by the Euclidean distance of its prepared rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gpuprox._backends.job import Job
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.index import Index
from gpuprox._types import Array

SLACK = 1e-4  # relative: for the rounding of sums, and of the exact distances themselves
_SMALLEST_TRUSTED = 1e-36  # a distance below this may have underflowed


class EuclideanBound(NamedTuple):
    to_euclidean: Callable[[Array], Array]
    max_distance: float  # no pair beyond this is wanted
    built: Index  # from y

    def reach(self, distances: Array) -> Array:
        """The Euclidean distances beyond which a pair is surely farther than these, or than is wanted."""
        wanted = distances.astype(float).clip(0, max(0, self.max_distance))
        return self.to_euclidean(wanted * (1 + SLACK) + _SMALLEST_TRUSTED)


def euclidean_bound(comparison: Comparison, job: Job, max_distance: float) -> EuclideanBound | None:
    fit = comparison.fit
    if not (fit.measure.to_euclidean and fit.has_plain_rows) or fit.column_operands is not None or job.batch_shape:
        return None
    return EuclideanBound(fit.measure.to_euclidean, max_distance, comparison.index_of(job))
