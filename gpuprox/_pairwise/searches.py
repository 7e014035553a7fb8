"""Collect each row's nearest neighbours, or those within a threshold."""

from __future__ import annotations

import math

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job
from gpuprox._compiler.compose import Dtypes, MeasurePrograms
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Nearest, PairCounter, Pairs, Within
from gpuprox._inputs.limits import UNCHECKED_BYTES, Limits, Share
from gpuprox._pairwise import kd_tree, screening
from gpuprox._pairwise.bounds import EuclideanBound, euclidean_bound
from gpuprox._pairwise.comparison import BlockPair, Collector, Comparison, Part
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array, dtype_name

_BYTES_PER_FOUND_PAIR = 80  # of a radius search, at the moment when its pairs are put in order
_BYTES_PER_NEIGHBOUR = 16  # its distance and its index
_SIMILARITY_SLACK = 1e-5  # by which 1 − similarity may fall short of the distance


def _shifted(indices: Array, offset: int) -> Array:
    return indices + offset if offset else indices  # most calls have one block, and need no copy


def _nearest(backend: Backend, job: Job, k: int, bound: EuclideanBound | None) -> tuple[Array, Array]:
    """The k nearest in one job, by the quickest way. All ways give the same lists."""
    if bound and kd_tree.is_quicker(backend, job, k):
        return kd_tree.nearest(backend, job, k, bound)
    if bound and not screening.is_quicker(backend, job, k, bound):
        bound = None
    neighbour_bytes = max(backend.tuning.bytes_per_neighbour, screening.BYTES_PER_NEIGHBOUR if bound else 0)
    if not neighbour_bytes:
        return _nearest_at_once(backend, job, k, bound)
    row_bytes = neighbour_bytes * k * math.prod(job.batch_shape)
    wanted = row_bytes * job.x.count
    allowed = backend.workspace_bytes(job.limits, wanted)
    if allowed == wanted:
        return _nearest_at_once(backend, job, k, bound)
    blocks = blocks_of(job.x.count, allowed / row_bytes)
    distances, indices = zip(*(_nearest_at_once(backend, job.block(block), k, bound) for block in blocks))
    return backend.xp.concat(distances, axis=-2), backend.xp.concat(indices, axis=-2)


def _nearest_at_once(backend: Backend, job: Job, k: int, screened_by: EuclideanBound | None) -> tuple[Array, Array]:
    best = backend.top_k((*job.batch_shape, job.x.count), k, job.program.result_dtype)
    if screened_by:
        screening.Screening(backend, job, screened_by).nearest(best)
    else:
        backend.run(job, Nearest(best))
    return best.result()


class NearestCollector(Collector):
    """A part is the distances and indices of `TopK.result`. In the result, an empty place has inf and −1."""

    def __init__(self, k: int) -> None:
        self.k = k

    def start(self, comparison: Comparison) -> None:
        shape = (*comparison.batch_shape, comparison.n, self.k)
        size = 2 * math.prod(shape) * (comparison.itemsize + 8)
        comparison.route.storage.ensure_room(size, shape, "lower k, or search fewer rows at a time")

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        bound = euclidean_bound(comparison, blocks.job, math.inf)
        distances, indices = _nearest(comparison.backend, blocks.job, self.k, bound)
        return distances, _shifted(indices, comparison.y_offset + blocks.y_start)

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        distances = parts[0][0]
        best = backend.top_k(tuple(distances.shape[:-1]), self.k, dtype_name(distances))
        for part in parts:
            best.add_lists(*part)
        return best.result()

    def join(self, backend: Backend, parts: list[Part]) -> Part:
        return tuple(backend.xp.concat(arrays, axis=-2) for arrays in zip(*parts))

    def finish(self, backend: Backend, part: Part, row_count: int) -> Part:
        xp = backend.xp
        distances, indices = part
        is_empty = xp.isnan(distances)
        return xp.where(is_empty, math.inf, distances), xp.where(is_empty, -1, indices)


class RadiusCollector(Collector):
    """Finds the pairs within `radius`, or with at least `min_similarity`. A part is `Pairs`, and the result is CSR."""

    def __init__(self, radius: float = math.inf, min_similarity: float | None = None) -> None:
        self.radius = radius
        self.min_similarity = min_similarity
        self.counter = PairCounter(math.inf)

    def program(self, programs: MeasurePrograms) -> Program:
        return programs.distance if self.min_similarity is None else programs.distance_if_similar

    def start(self, comparison: Comparison) -> None:
        if not comparison.backend.can_read_values:
            raise TypeError(
                "radius_neighbors cannot run under jit, since the size of its result depends on the values: use knn"
            )
        if comparison.batch_shape:
            raise ValueError(
                f"radius_neighbors takes no batch axes, got {comparison.batch_shape}: "
                "call it for each batch, or use knn"
            )
        free_bytes = comparison.route.storage.free_bytes
        self.counter = PairCounter(
            UNCHECKED_BYTES / _BYTES_PER_FOUND_PAIR, lambda: free_bytes() / _BYTES_PER_FOUND_PAIR
        )
        self._round_thresholds(comparison.fit.dtypes)

    def _round_thresholds(self, dtypes: Dtypes) -> None:
        """They are compared in the result's dtype."""
        as_result = np.dtype(dtypes.result).type
        with np.errstate(over="ignore"):
            self.radius = float(as_result(self.radius))
            if self.min_similarity is not None and dtypes.compute != dtypes.result:
                # The similarity is never rounded, so the threshold is the least value that would round to it.
                rounded = as_result(self.min_similarity)
                self.min_similarity = (float(rounded) + float(np.nextafter(rounded, -math.inf))) / 2

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        job, max_distance = blocks.job, self.radius
        if self.min_similarity is not None:
            job = job._replace(scalars={**job.scalars, "min_similarity": self.min_similarity})
        if self.min_similarity is not None and comparison.fit.measure.is_cosine:
            max_distance = 1 - self.min_similarity + _SIMILARITY_SLACK
        i, j, values = self.find(comparison.backend, job, euclidean_bound(comparison, job, max_distance))
        return _shifted(i, blocks.x_start), _shifted(j, comparison.y_offset + blocks.y_start), values

    def find(self, backend: Backend, job: Job, bound: EuclideanBound | None) -> Pairs:
        dtype = getattr(backend.xp, job.program.result_dtype)
        within = Within(backend.xp.full((job.x.count,), self.radius, dtype=dtype, device=backend.device), self.counter)
        if bound and bound.max_distance < math.inf and screening.is_quicker(backend, job, 0, bound):
            return screening.Screening(backend, job, bound).within(within)
        return backend.run(job, within)

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        return self.join(backend, parts)

    def join(self, backend: Backend, parts: list[Part]) -> Part:
        return tuple(backend.xp.concat(arrays) for arrays in zip(*parts))

    def finish(self, backend: Backend, part: Part, row_count: int) -> Part:
        return backend.sort_pairs(Pairs(*part), row_count, Limits())


class CappedRadiusCollector(RadiusCollector):
    """Keeps only each row's `k` nearest, so that it never holds more."""

    def __init__(self, radius: float, min_similarity: float | None, k: int) -> None:
        super().__init__(radius, min_similarity)
        self.k = k

    def max_x_rows(self, comparison: Comparison) -> float:
        return comparison.limits.bytes_for(Share.OUTPUT) / (_BYTES_PER_NEIGHBOUR * self.k)

    def _pairs_of(self, backend: Backend, distances: Array, indices: Array) -> Pairs:
        is_kept = distances <= self.radius
        return Pairs(backend.xp.nonzero(is_kept)[0], indices[is_kept], distances[is_kept])

    def find(self, backend: Backend, job: Job, bound: EuclideanBound | None) -> Pairs:
        pairs = self._pairs_of(backend, *_nearest(backend, job, self.k, bound))
        self.counter.add(pairs.i.shape[0])
        return pairs

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        start, stop = x_block
        i, j, values = self.join(backend, parts)
        best = backend.top_k((stop - start,), self.k, dtype_name(values))
        best.add(Pairs(i - start, j, values))
        kept = self._pairs_of(backend, *best.result())
        self.counter.add(kept.i.shape[0] - i.shape[0])
        return kept._replace(i=kept.i + start)
