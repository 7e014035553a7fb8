"""Choose the attributes that matter to a target."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from typing import Any, Literal

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of, is_table
from gpuprox._inputs.conversion import as_array
from gpuprox._messages import one_of
from gpuprox._results import to_host
from gpuprox._types import Array
from gpuprox.features._relevance import Labelled
from gpuprox.neighbors import knn

_MOST_SUBSETS = 20_000
_MOST_FIRST_PAIRS = 2_000
Score = Callable[[tuple[int, ...]], float]


def _filter(data: Labelled, k: int, score: Any) -> list[int]:
    xp, (relevance, redundancy) = data.xp, data.scorer(score)
    merit, chosen = xp.where(data.identifiers, -1.0, relevance), []
    while True:
        chosen.append(int(xp.argmax(merit)))
        if len(chosen) == k:
            return chosen
        # What is left of a column's relevance beside the chosen one that is most like it.
        merit = xp.minimum(merit, relevance * (1 - redundancy(chosen[-1])) ** 2)
        merit = xp.where(data.backend.arange(data.width) == chosen[-1], -2.0, merit)


def _neighbour_score(data: Labelled, subset: Sequence[int]) -> float:
    """Leave-one-out accuracy of the nearest neighbour, or for a continuous target minus its squared error."""
    xp, rows = data.xp, data.xp.take(data.scaled, data.vector(subset), axis=1)
    found = knn(rows, k=1, **data.measure(list(subset))).indices[:, 0]
    guesses = xp.take(data.target, xp.clip(found, min=0))
    if data.classes:
        return float(xp.count_nonzero((guesses == data.target) & (found >= 0))) / data.n
    return -float(
        xp.mean(
            (xp.astype(guesses, data.setting.widest_float) - xp.astype(data.target, data.setting.widest_float)) ** 2
        )
    )


def _subset_score(data: Labelled, X: Array, y: Array, score: Any) -> Score:
    if score is not None and not callable(score):
        raise TypeError(f"for this method score must be a function of (X, y), or None, got {score!r}")

    @cache
    def scored(subset: tuple[int, ...]) -> float:
        if score is None:
            return _neighbour_score(data, subset)
        if is_table(X):
            from gpuprox._inputs.tables import as_frame

            columns = as_frame(X, "X")[:, list(subset)].to_native()
        else:
            columns = data.setting.route.from_backend(data.xp.take(data.columns.values, data.vector(subset), axis=1))
        return value if (value := float(score(columns, y))) == value else -math.inf

    return lambda subset: scored(tuple(sorted(subset)))


def _best_first(subset: Sequence[int], score: Score) -> list[int]:
    return sorted(subset, key=lambda k: -score((k,)))


def _forward(candidates: list[int], k: int, score: Score) -> list[int]:
    # Two columns can matter only together, so the search starts from the best pair where that is affordable.
    paired = k > 1 and math.comb(len(candidates), 2) <= _MOST_FIRST_PAIRS
    chosen = _best_first(max(combinations(candidates, 2), key=score), score) if paired else []
    while len(chosen) < k:
        chosen.append(max((c for c in candidates if c not in chosen), key=lambda c: score((*chosen, c))))
    return chosen


def _backward(candidates: list[int], k: int, score: Score) -> list[int]:
    left, dropped = list(candidates), []
    while len(left) > 1:
        dropped.append(max(reversed(left), key=lambda c: score(tuple(other for other in left if other != c))))
        left.remove(dropped[-1])
    return [*left, *reversed(dropped)][:k]


def _embedded(model: Any, width: int, k: int) -> list[int]:
    found = getattr(model, "feature_importances_", getattr(model, "coef_", None))
    if found is None:
        raise TypeError(f"model must be fitted, with feature_importances_ or coef_, got {model!r}")
    sizes = np.linalg.norm(np.atleast_2d(to_host(as_array(found, "model"))), axis=0)
    if len(sizes) != width:
        raise ValueError(f"model was fitted on {len(sizes)} columns, but X has {width}")
    return np.argsort(-sizes, kind="stable")[:k].tolist()


@on_data_device
def select(
    X: Array,
    y: Array,
    k: int,
    method: Literal["filter", "wrapper", "exhaustive", "embedded"] = "filter",
    score: str | Callable[[Array, Array], float] | None = None,
    *,
    direction: Literal["forward", "backward"] = "forward",
    model: Any = None,
) -> Array:
    """The indices of the `k` columns that best predict `y`, best first. Columns that number the rows come last.

    Args:
        method: "filter" takes the most relevant column in turn, less its redundancy with those taken. "wrapper" adds
            or removes columns by the score of the whole subset, in the given `direction`. "exhaustive" scores every
            subset, up to 20,000 of them. "embedded" reads the importances or coefficients of a fitted `model`.
        score: For "filter": "mutual_information" (the default), "mic", "correlation" or "spearman". For subsets: a
            function of `(X, y)` that is higher for better ones; by default leave-one-out nearest-neighbour accuracy.

    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> np.sort(select(X, (X[:, 1] > 0) ^ (X[:, 3] > 0), 2, "wrapper"))
    array([1, 3])
    """
    one_of("method", method, ("filter", "wrapper", "exhaustive", "embedded"))
    one_of("direction", direction, ("forward", "backward") if method == "wrapper" else ("forward",))
    if (model is not None) != (method == "embedded") or (model is not None and score is not None):
        raise TypeError("method 'embedded' takes a model and no score, and no other method takes a model")
    data = Labelled(X, y)
    if count_of(k, "k") > data.width:
        raise ValueError(f"k must be at most the {data.width} columns of X, got {k}")
    with np.errstate(all="ignore"):
        if method == "filter":
            chosen = _filter(data, k, score or "mutual_information")
        elif method == "embedded":
            chosen = _embedded(model, data.width, k)
        else:
            candidates = np.argsort(flags := to_host(data.identifiers), kind="stable")[
                : max(k, int((~flags).sum()))
            ].tolist()
            scored = _subset_score(data, X, y, score)
            if method == "wrapper":
                chosen = (_forward if direction == "forward" else _backward)(candidates, k, scored)
            elif (count := math.comb(len(candidates), k)) > _MOST_SUBSETS:
                raise ValueError(
                    f"there are {count:,} subsets to score, and the limit is {_MOST_SUBSETS:,}: use method 'wrapper'"
                )
            else:
                chosen = _best_first(max(combinations(candidates, k), key=scored), scored)
        return data.setting.route.from_backend(data.vector(chosen))
