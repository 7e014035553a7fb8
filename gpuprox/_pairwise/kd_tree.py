"""Prune a Euclidean search of narrow rows: a box of queries is measured only against the boxes within its reach."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._backends.base import Job, Rows
from gpuprox._backends.cpu import threads
from gpuprox._backends.cpu.heaps import Heaps
from gpuprox._types import Array

_WIDEST = 5  # wider boxes are nearly all within reach of each other
_QUERIES, _ROWS = 640, 64  # in a box, at most


def suits(job: Job, k: int) -> bool:
    if job.screen is None or job.batch or job.x.values.shape[1] > _WIDEST:
        return False
    many = job.x.count >= 8 * _QUERIES and job.y.count >= max(200 * _ROWS, 64 * k)
    return many and all(np.isfinite(rows.values).all() for rows in (job.x, job.y))


def _boxed(rows: np.ndarray, most: int) -> np.ndarray:
    """Indices as (boxes, size), by halving each box across its longest side. Those past the end wrap round."""
    count = 2 ** max(0, (len(rows) - 1) // most).bit_length()
    boxes = np.arange(count * -(-len(rows) // count))[None, :]
    columns = np.ascontiguousarray(rows[boxes[0] % len(rows)].T)
    while len(boxes) < count:
        sample = columns[:, boxes[:, :: max(1, boxes.shape[1] // 32)]]
        with np.errstate(over="ignore"):
            longest = np.ptp(sample, axis=2).argmax(axis=0)
        halves = np.argpartition(columns[longest[:, None], boxes], boxes.shape[1] // 2, axis=1)
        boxes = np.take_along_axis(boxes, halves, axis=1).reshape(2 * len(boxes), -1)
    return boxes


def _corners(rows: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inside = np.take(rows.T, boxes, axis=1, mode="wrap")
    return inside.min(axis=2).astype(float), inside.max(axis=2).astype(float)


def nearest(engine: Any, job: Job, k: int, skip: int | None) -> tuple[Array, Array]:
    assert job.screen
    to_euclidean, wanted, size = job.screen.to_euclidean, job.screen.reach, k + (skip is not None)
    queries, boxes = _boxed(job.x.values, _QUERIES), _boxed(job.y.values, _ROWS)
    x_low, x_high = _corners(job.x.values, queries)
    y_low, y_high = _corners(job.y.values, boxes)
    distances = np.empty((job.x.count, k), job.program.real)
    indices = np.empty((job.x.count, k), np.int64)
    quiet = job.limits.quiet

    def inside(chosen: np.ndarray) -> np.ndarray:
        listed = np.sort(boxes[chosen], axis=None)
        return listed[listed < job.y.count]

    def search(_: int, box: int) -> int:
        own, heaps = queries[box] % job.x.count, Heaps(size * np.arange(queries.shape[1] + 1), job.program.real)
        part = job._replace(x=Rows(job.x.values[own]), limits=quiet)
        # No pair is nearer than the widest gap between its boxes along one axis.
        gaps = np.maximum(y_low - x_high[:, box, None], x_low[:, box, None] - y_high).max(axis=0)
        enough = 2 * size // boxes.shape[1] + 4
        first = gaps <= max(0, np.partition(gaps, enough)[enough])
        engine.offer(part, heaps, size, None, inside(first))
        reach = to_euclidean(max(0.0, min(float(heaps.distances.max()), wanted)) * (1 + 1e-4) + 1e-36) * (1 + 1e-4)
        if (rest := inside(~first & (gaps <= reach))).size:
            engine.offer(part, heaps, size, None, rest)
        values, found = (array.reshape(-1, size) for array in heaps.in_order(quiet))
        if skip is not None:  # drop the row itself, or else the last
            later = np.logical_or.accumulate(found[:, :k] == own[:, None] + skip, axis=1)
            values, found = (np.where(later, array[:, 1:], array[:, :k]) for array in (values, found))
        distances[own], indices[own] = values, found
        return len(own) * job.y.count

    with np.errstate(over="ignore"):
        threads.run(search, [[box] for box in range(len(queries))], job.limits)
    return distances, indices
