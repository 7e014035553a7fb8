"""Collect each row's nearest neighbours, or those within a threshold."""

from __future__ import annotations

import math

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._compiler.compose import Dtypes, MeasurePrograms
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import PairCounter, Pairs
from gpuprox._inputs.limits import UNCHECKED_BYTES, Limits, Share
from gpuprox._pairwise import pruning, tree_search
from gpuprox._pairwise.comparison import BlockPair, Collector, Comparison, Part
from gpuprox._pairwise.fitting import Fit
from gpuprox._pairwise.labels import LabelFilter
from gpuprox._pairwise.search_job import SearchJob, search_job
from gpuprox._ranges import Block, block_of_each_row
from gpuprox._types import Array, dtype_name

_BYTES_PER_FOUND_PAIR = 80  # of a radius search, at the moment when its pairs are put in order
_BYTES_PER_NEIGHBOUR = 16  # its distance and its index
_SIMILARITY_SLACK = 1e-5  # by which 1 − similarity may fall short of the distance


def _shifted(indices: Array, offset: int) -> Array:
    return indices + offset if offset else indices  # most calls have one block, and need no copy


class SearchCollector(Collector):
    def __init__(self, labels: LabelFilter | None) -> None:
        self.labels = labels

    def max_y_rows(self, comparison: Comparison) -> float:
        return tree_search.max_y_rows(comparison)


class NearestCollector(SearchCollector):
    """A part is the distances and indices of `TopK.result`. In the result, an empty place has inf and −1."""

    def __init__(self, k: int, labels: LabelFilter | None = None) -> None:
        super().__init__(labels)
        self.k = k

    def start(self, comparison: Comparison) -> None:
        shape = (*comparison.batch_shape, comparison.n, self.k)
        size = 2 * math.prod(shape) * (comparison.itemsize + 8)
        comparison.route.storage.ensure_room(size, shape, "lower k, or search fewer rows at a time")

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        distances, indices = pruning.nearest(search_job(comparison, blocks, self.labels, math.inf), self.k)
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
        if backend.tuning.reads_values_freely and not xp.isnan(distances[..., -1]).any():
            return part
        is_empty = xp.isnan(distances)
        return xp.where(is_empty, math.inf, distances), xp.where(is_empty, -1, indices)


class RadiusCollector(SearchCollector):
    """Finds the pairs within `radius`, or with at least `min_similarity`. A part is `Pairs`, and the result is CSR."""

    def __init__(self, radius: float, min_similarity: float | None, labels: LabelFilter | None, is_whole: bool) -> None:
        super().__init__(labels)
        self.is_whole = is_whole  # whether one comparison has all the pairs, as it does but for Dask
        self._is_finished = False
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
        job = blocks.job
        if self.min_similarity is not None:
            job = job._replace(scalars={**job.scalars, "min_similarity": self.min_similarity})
        search = search_job(comparison, blocks._replace(job=job), self.labels, self._max_distance(comparison.fit))
        if in_order := self.find_in_order(search):
            self._is_finished = self.is_whole and (job.x.count, job.y.count) == (comparison.n, comparison.m)
            if self._is_finished:
                return in_order
            values, j, starts = in_order
            i = block_of_each_row(search.backend.xp, starts, len(j))
        else:
            i, j, values = self.find(search)
        return _shifted(i, blocks.x_start), _shifted(j, comparison.y_offset + blocks.y_start), values

    def _max_distance(self, fit: Fit) -> float:
        """Of a pair that is wanted, as far as it is known."""
        if self.min_similarity is None:
            return self.radius
        if fit.measure.is_cosine or fit.measure.is_at_most_cosine:
            return 1 - self.min_similarity + _SIMILARITY_SLACK
        return -self.min_similarity if fit.measure.is_dot else math.inf

    def find_in_order(self, search: SearchJob) -> tuple[Array, Array, Array] | None:
        return pruning.within_in_order(search, self.counter)

    def find(self, search: SearchJob) -> Pairs:
        return pruning.within(search, self.radius, self.counter)

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        return self.join(backend, parts)

    def join(self, backend: Backend, parts: list[Part]) -> Part:
        return tuple(backend.xp.concat(arrays) for arrays in zip(*parts))

    def finish(self, backend: Backend, part: Part, row_count: int) -> Part:
        return part if self._is_finished else backend.sort_pairs(Pairs(*part), row_count, Limits())


class CappedRadiusCollector(RadiusCollector):
    """Keeps only each row's `k` nearest, so that it never holds more."""

    def __init__(self, radius: float, min_similarity: float | None, labels: LabelFilter | None, k: int) -> None:
        super().__init__(radius, min_similarity, labels, is_whole=False)
        self.k = k

    def max_x_rows(self, comparison: Comparison) -> float:
        return comparison.limits.bytes_for(Share.OUTPUT) / (_BYTES_PER_NEIGHBOUR * self.k)

    def _pairs_of(self, backend: Backend, distances: Array, indices: Array) -> Pairs:
        is_kept = distances <= self.radius
        return Pairs(backend.xp.nonzero(is_kept)[0], indices[is_kept], distances[is_kept])

    def find_in_order(self, search: SearchJob) -> None:
        return None

    def find(self, search: SearchJob) -> Pairs:
        pairs = self._pairs_of(search.backend, *pruning.nearest(search, self.k))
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
