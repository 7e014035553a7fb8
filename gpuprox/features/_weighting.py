"""Weigh attributes by how much they say about a target."""

from __future__ import annotations

from typing import Literal

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of
from gpuprox._messages import one_of
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.features._relevance import Labelled
from gpuprox.features._targets import read_classes
from gpuprox.neighbors import knn


def _relief(data: Labelled, neighbors: int) -> Array:
    """How much more each attribute differs from a row's nearest of other classes than from those of its own."""
    xp, wide = data.xp, data.setting.widest_float
    classes = data.classes or read_classes(data.setting, data.target, data.n)[1]
    rows = xp.where(data.identifiers, 0.0, data.scaled)
    options = data.measure(list(range(data.width)))
    groups = [xp.take(rows, xp.nonzero(data.target == k)[0], axis=0) for k in range(classes)]

    def differences(own: Array, others: Array) -> Array:
        """The mean difference to the nearest of `others`, summed over the rows."""
        total = xp.zeros(data.width, dtype=wide, device=data.backend.device)
        k = min(neighbors, others.shape[0] - (others is own))
        found = knn(own, None if others is own else others, k=k, **options).indices if k else None
        for start, stop in blocks_of(own.shape[0] * bool(k), 2**18 / max(1, k) / data.width):
            places = xp.reshape(xp.clip(found[start:stop, :], min=0), (-1,))  # type: ignore[index]
            apart = xp.abs(
                xp.reshape(xp.take(others, places, axis=0), (stop - start, k, -1)) - own[start:stop, None, :]
            )
            total = total + xp.sum(xp.where(xp.isnan(apart), 0.0, xp.clip(apart, max=1)), axis=(0, 1), dtype=wide) / k
        return total

    def share(own: Array, others: Array) -> float:
        return -1 if others is own else others.shape[0] / (data.n - own.shape[0])

    return sum(share(own, others) * differences(own, others) for own in groups for others in groups) / data.n


@on_data_device
def attribute_weights(
    X: Array, y: Array, method: Literal["relieff", "mutual_information"] = "relieff", *, neighbors: int = 10
) -> Array:
    """A weight for each column, ready to pass as `w`: not negative, and summing to 1.

    "relieff" compares each row with its `neighbors` nearest of each class, and so sees attributes that matter only
    together. "mutual_information" scores each alone. If no column says anything, all weigh the same.

    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> attribute_weights(X, X[:, 0] * X[:, 2] > 0).round(1)
    array([0.6, 0. , 0.4])
    """
    one_of("method", method, ("relieff", "mutual_information"))
    data = Labelled(X, y)
    with np.errstate(all="ignore"):
        xp = data.xp
        merit = xp.clip(
            _relief(data, count_of(neighbors, "neighbors")) if method == "relieff" else data.scorer(method)[0], min=0
        )
        merit = merit if bool(xp.any(merit > 0)) else xp.ones_like(merit)
        return data.setting.route.from_backend(xp.astype(merit / xp.sum(merit), getattr(xp, data.setting.result_dtype)))
