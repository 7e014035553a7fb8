"""Choose the attributes that matter to a target."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from typing import Any, Literal

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of, is_sparse, to_host
from gpuprox._inputs.door import read_data
from gpuprox._messages import one_of
from gpuprox._types import Array
from gpuprox.features._labelled import Labelled
from gpuprox.features._relevance import SCORES, Scorer
from gpuprox.neighbors import knn

# Each subset costs a search over all rows, or a call of the user's score.
_MAX_SUBSETS = 20_000
_MAX_STARTING_PAIRS = 2_000
# No real merit is negative, so IDs come last and no column is chosen twice.
_ID_MERIT = -1.0
_CHOSEN_MERIT = -2.0

SubsetScore = Callable[[Sequence[int]], float]


def _filter(data: Labelled, k: int, scorer: Scorer) -> list[int]:
    xp = data.xp
    relevance = scorer.relevance()
    merit = xp.where(data.is_identifier, _ID_MERIT, relevance)
    chosen = [int(xp.argmax(merit))]
    while len(chosen) < k:
        # What is left of a column's relevance beside the chosen one that is most like it.
        merit = xp.minimum(merit, relevance * (1 - scorer.redundancy(chosen[-1])) ** 2)
        merit = xp.where(data.backend.arange(data.width) == chosen[-1], _CHOSEN_MERIT, merit)
        chosen.append(int(xp.argmax(merit)))
    return chosen


def _nearest_neighbour_score(data: Labelled, subset: Sequence[int]) -> float:
    """Leave-one-out accuracy of the nearest neighbour, or for a continuous target minus its squared error."""
    xp = data.xp
    target = data.target.values
    rows = xp.take(data.scaled, data.as_vector(subset), axis=1)
    nearest = knn(rows, k=1, **data.search_options(subset)).indices[:, 0]
    predictions = xp.take(target, xp.clip(nearest, min=0))
    if data.target.class_count is not None:
        return float(xp.count_nonzero((predictions == target) & (nearest >= 0))) / data.n
    errors = xp.astype(predictions, data.setting.widest_float) - xp.astype(target, data.setting.widest_float)
    return -float(xp.mean(errors**2))


def _callers_columns(data: Labelled, subset: Sequence[int]) -> Any:
    """These columns, in the kind of table or array that the caller gave."""
    if data.table is None:
        return data.setting.route.from_backend(data.xp.take(data.values, data.as_vector(subset), axis=1))
    from gpuprox._inputs.tables import as_frame  # narwhals is slow to import

    return as_frame(data.table, "X")[:, list(subset)].to_native()


def _subset_score(data: Labelled, y: Array, score: Any) -> SubsetScore:
    """A function that scores each subset once, whatever its order."""

    @cache
    def score_sorted(subset: tuple[int, ...]) -> float:
        if score is None:
            return _nearest_neighbour_score(data, subset)
        value = float(score(_callers_columns(data, subset), y))
        return -math.inf if math.isnan(value) else value

    return lambda subset: score_sorted(tuple(sorted(subset)))


def _candidates(data: Labelled, k: int) -> list[int]:
    """The columns that are not IDs, and as many IDs as it takes to make up k."""
    is_identifier = to_host(data.is_identifier)
    count = max(k, int(np.sum(~is_identifier)))
    return np.argsort(is_identifier, kind="stable")[:count].tolist()


def _exhaustive(candidates: list[int], k: int, score: SubsetScore) -> list[int]:
    count = math.comb(len(candidates), k)
    if count > _MAX_SUBSETS:
        raise ValueError(
            f"there are {count:,} subsets to score, and the limit is {_MAX_SUBSETS:,}: use method 'wrapper'"
        )
    best = max(combinations(candidates, k), key=score)
    return sorted(best, key=lambda column: -score([column]))


def _forward(candidates: list[int], k: int, score: SubsetScore) -> list[int]:
    chosen = []
    # Two columns can matter only together, so the search starts from the best pair where that is affordable.
    if k > 1 and math.comb(len(candidates), 2) <= _MAX_STARTING_PAIRS:
        chosen = _exhaustive(candidates, 2, score)
    while len(chosen) < k:
        remaining = [column for column in candidates if column not in chosen]
        chosen.append(max(remaining, key=lambda column: score([*chosen, column])))
    return chosen


def _backward(candidates: list[int], k: int, score: SubsetScore) -> list[int]:
    remaining = list(candidates)
    dropped = []

    def score_without(column: int) -> float:
        return score([other for other in remaining if other != column])

    while len(remaining) > 1:
        dropped.append(max(reversed(remaining), key=score_without))
        remaining.remove(dropped[-1])
    return [*remaining, *reversed(dropped)][:k]


def _importances(model: Any) -> np.ndarray:
    values = getattr(model, "feature_importances_", None)
    if values is None:
        values = getattr(model, "coef_", None)
    if values is None:
        raise TypeError(f"model must be fitted, with feature_importances_ or coef_, got {model!r}")
    array = read_data(values, "model", vector="keep").array
    return np.linalg.norm(np.atleast_2d(to_host(array.toarray() if is_sparse(array) else array)), axis=0)


def _embedded(importances: np.ndarray, width: int, k: int) -> list[int]:
    if len(importances) != width:
        raise ValueError(f"model was fitted on {len(importances)} columns, but X has {width}")
    return np.argsort(-importances, kind="stable")[:k].tolist()


def check_options(method: str, score: Any, direction: str, model: Any, neighbors: Any, bins: Any) -> None:
    one_of("method", method, ("filter", "wrapper", "exhaustive", "embedded"))
    one_of("direction", direction, ("forward", "backward") if method == "wrapper" else ("forward",))
    if (model is not None) != (method == "embedded") or (model is not None and score is not None):
        raise TypeError("method 'embedded' takes a model and no score, and no other method takes a model")
    is_information = method == "filter" and score in (None, "mutual_information")
    if not is_information and (neighbors is not None or bins is not None):
        raise TypeError(
            f"neighbors and bins are for method 'filter' with score 'mutual_information', got {method!r} and {score!r}"
        )
    if score is None:
        return
    if method == "filter":
        one_of("score", score, SCORES)
    elif not callable(score):
        raise TypeError(f"for this method score must be a function of (X, y), or None, got {score!r}")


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
    neighbors: int | None = None,
    bins: int | None = None,
) -> Array:
    """The indices of the `k` columns that best predict `y`, best first. Columns that number the rows come last.

    Args:
        method: "filter" takes the most relevant column in turn, less its redundancy with those taken. "wrapper" adds
            or removes columns by the score of the whole subset, in the given `direction`. "exhaustive" scores every
            subset, up to 20,000 of them. "embedded" reads the importances or coefficients of a fitted `model`.
        score: For "filter": "mutual_information" (the default), "mic", "correlation" or any of its methods. For
            subsets: a function of `(X, y)` that is higher for better ones; by default leave-one-out nearest-neighbour
            accuracy.
        neighbors: For "mutual_information": how many nearest neighbours estimate it for numeric columns, by default 3.
        bins: Cut numeric columns into this many bins instead, which is quicker.

    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> np.sort(select(X, (X[:, 1] > 0) ^ (X[:, 3] > 0), 2, "wrapper"))
    array([1, 3])
    """
    check_options(method, score, direction, model, neighbors, bins)
    k = count_of(k, "k")
    importances = None if model is None else _importances(model)
    data = Labelled(X, y, "select")
    if k > data.width:
        raise ValueError(f"k must be at most the {data.width} columns of X, got {k}")
    with np.errstate(all="ignore"):
        if importances is not None:
            chosen = _embedded(importances, data.width, k)
        elif method == "filter":
            chosen = _filter(data, k, Scorer(data, str(score or "mutual_information"), neighbors, bins))
        elif method == "exhaustive":
            chosen = _exhaustive(_candidates(data, k), k, _subset_score(data, y, score))
        else:
            search = _forward if direction == "forward" else _backward
            chosen = search(_candidates(data, k), k, _subset_score(data, y, score))
    return data.setting.route.from_backend(data.as_vector(chosen))
