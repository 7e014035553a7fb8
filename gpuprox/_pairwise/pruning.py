"""Run one job of a search by the quickest way. All the ways give the same result."""

from __future__ import annotations

import math

from gpuprox._backends.tree import NearestInTree, WithinInTree
from gpuprox._compiler.reductions import Nearest, PairCounter, Pairs, Within
from gpuprox._pairwise import bit_counts, prefix_filter, screening, tree_search
from gpuprox._pairwise.labels import rows_of_each_label
from gpuprox._pairwise.search_job import SearchJob
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

Lists = tuple[Array, Array]  # as `TopK.result` gives them

_LABELS_SHARE = 1 / 4  # of the work, that may go on starting a search for each label
_MIN_ROWS_FOR_OWN_TREE = 2**15  # of a label. Smaller labels share one tree, though its boxes then fit less well

# For a large k, a sample of y gives each query a radius that almost surely holds k rows.
_SAMPLE_STEP = 16
_MIN_ROWS_PER_NEIGHBOUR = 16
_MIN_QUERIES = 16
_SAFETY = 3  # in standard deviations of the number of neighbours that fall in the sample
_MAX_FAILED_SHARE = 1 / 64  # of the queries, beyond which all are searched again together
_MAX_FOUND_PER_NEIGHBOUR = 8


def nearest(search: SearchJob, k: int) -> Lists:
    backend, job = search.backend, search.job
    label_count = _count_if_few_labels(search)
    if label_count and job.y.count >= _MIN_ROWS_FOR_OWN_TREE * label_count:
        return _nearest_by_label(search, k, label_count)
    if through_tree := tree_search.descent_if_quicker(search, k, screening.pair_cost(search, k)):
        job, descent = through_tree
        return backend.run(job, NearestInTree(descent, k))
    if candidates := prefix_filter.candidates_if_quicker(search):
        best = backend.top_k((job.x.count,), k, job.program.result_dtype)
        for pairs in candidates:
            best.add(pairs)
        return best.result()
    if label_count:
        return _nearest_by_label(search, k, label_count)

    neighbour_bytes = backend.tuning.bytes_per_neighbour
    if screening.is_quicker(search, k) or _should_guess_radii(search, k):
        neighbour_bytes = max(neighbour_bytes, screening.BYTES_PER_NEIGHBOUR)
    row_bytes = neighbour_bytes * k * math.prod(job.batch_shape)
    wanted = row_bytes * job.x.count
    if not wanted or (allowed := backend.workspace_bytes(job.limits, wanted)) == wanted:
        return _nearest_at_once(search, k)
    blocks = blocks_of(job.x.count, allowed / row_bytes)
    distances, indices = zip(*(_nearest_at_once(search.block(block), k) for block in blocks))
    return backend.xp.concat(distances, axis=-2), backend.xp.concat(indices, axis=-2)


def _count_if_few_labels(search: SearchJob) -> int | None:
    """Of the labels of `same`, if starting a search for each costs little beside the scan that it saves."""
    job, tuning = search.job, search.backend.tuning.trees
    if not tuning or len(search.labels.same) != 1 or job.batch_shape or job.x.is_sparse:
        return None
    most_labels = _LABELS_SHARE * job.x.count * job.y.count * job.x.width / tuning.build_terms
    if most_labels < 2 or (job.diagonal is not None and job.x is not job.y):
        return None
    count = 1 + int(job.x.stats[:, search.labels.same[0]].max())
    return count if count <= most_labels else None


def _nearest_by_label(search: SearchJob, k: int, label_count: int) -> Lists:
    job, xp = search.job, search.backend.xp
    distances = xp.full((job.x.count, k), math.nan, dtype=job.program.result_dtype)
    indices = xp.zeros(distances.shape, dtype="int64")
    x_labels, y_labels = (rows.stats[:, search.labels.same[0]] for rows in (job.x, job.y))
    x_groups = rows_of_each_label(xp, x_labels, label_count)
    y_groups = x_groups if job.x is job.y else rows_of_each_label(xp, y_labels, label_count)
    for queries, rows in zip(x_groups, y_groups):
        if len(queries) and len(rows):
            x = job.x.take(xp, queries)
            of_label = job.unreported()._replace(x=x, y=x if rows is queries else job.y.take(xp, rows))
            found, places = nearest(search.on(of_label)._replace(labels=search.labels._replace(same=())), k)
            distances[queries], indices[queries] = found, rows[places.clip(0, len(rows) - 1)]
        job.limits.report(len(queries) * job.y.count)
    return distances, indices


def _nearest_at_once(search: SearchJob, k: int) -> Lists:
    if _should_guess_radii(search, k) and (lists := _nearest_by_radii(search, k)):
        return lists
    return _nearest_by_scan(search, k)


def _nearest_by_scan(search: SearchJob, k: int) -> Lists:
    backend, job = search.backend, search.job
    best = backend.top_k((*job.batch_shape, job.x.count), k, job.program.result_dtype)
    if screening.is_quicker(search, k):
        screening.Screening(search).nearest(best)
    else:
        backend.run(job, Nearest(best))
    return best.result()


def _should_guess_radii(search: SearchJob, k: int) -> bool:
    job = search.job
    if k < search.backend.tuning.min_guessed_k or job.batch_shape or job.x.is_sparse:
        return False
    return job.x.count >= _MIN_QUERIES and job.y.count >= _MIN_ROWS_PER_NEIGHBOUR * k


def _guessed_radii(search: SearchJob, k: int) -> Array:
    job = search.job
    sampled = screening.spread_rows(search.backend, job.y.count, _SAMPLE_STEP)
    of_sample = job.unreported()._replace(y=job.y.take(search.backend.xp, sampled), diagonal=None, is_symmetric=False)
    expected = k / _SAMPLE_STEP + (job.diagonal is not None)
    rank = math.ceil(expected + _SAFETY * math.sqrt(expected) + 2)
    distances, _ = _nearest_at_once(search.on(of_sample), rank)
    return search.backend.xp.nan_to_num(distances[:, -1], nan=math.inf, posinf=math.inf, neginf=-math.inf)


def _nearest_by_radii(search: SearchJob, k: int) -> Lists | None:
    """This keeps no list in order while it scans. None if the guesses are of no use, as when many rows tie."""
    backend, job, xp = search.backend, search.job, search.backend.xp
    radii = _guessed_radii(search, k)
    try:
        pairs = _within_by_scan(search, Within(radii, PairCounter(_MAX_FOUND_PER_NEIGHBOUR * k * job.x.count)))
    except MemoryError:
        return None
    found, indices, starts = backend.sort_pairs(pairs, job.x.count, job.limits.unreported)
    counts = xp.diff(starts)
    (failed,) = xp.nonzero((counts < k) & (radii < math.inf))
    if not len(found) or len(failed) > 1 + _MAX_FAILED_SHARE * job.x.count:
        return None
    places = starts[:-1, None] + backend.arange(k)
    distances, indices = found.take(places, mode="clip"), indices.take(places, mode="clip")
    if counts.min() < k:
        distances[places >= starts[1:, None]] = math.nan
    for i in failed.tolist():
        one_query = search.block((i, i + 1))
        distances[i], indices[i] = _nearest_by_scan(one_query._replace(job=one_query.job.unreported()), k)
    return distances, indices


def within_in_order(search: SearchJob, counter: PairCounter) -> tuple[Array, Array, Array] | None:
    """The pairs within the largest distance as `Backend.sort_pairs` gives them, if a tree is the quickest way."""
    if through_tree := tree_search.descent_if_quicker(search, 0, screening.pair_cost(search, 0)):
        job, descent = through_tree
        return search.backend.run(job, WithinInTree(descent, counter))
    return None


def within(search: SearchJob, radius: float, counter: PairCounter) -> Pairs:
    backend, job, xp = search.backend, search.job, search.backend.xp
    dtype = getattr(xp, job.program.result_dtype)
    reduction = Within(xp.full((job.x.count,), radius, dtype=dtype, device=backend.device), counter)
    if candidates := prefix_filter.candidates_if_quicker(search):
        return Pairs.joined(xp, [reduction.kept_of(pairs) for pairs in candidates])
    if search.max_distance == math.inf and not search.fit.dtypes.packed:
        return backend.run(job, reduction)
    return bit_counts.within_if_quicker(search, radius, reduction) or _within_by_scan(search, reduction)


def _within_by_scan(search: SearchJob, reduction: Within) -> Pairs:
    if screening.is_quicker(search, 0):
        return screening.Screening(search).within(reduction)
    return search.backend.run(search.job, reduction)
