"""The last stage of a job: what is kept of its pairs. `backend.run(job, reduction)` gives the result named here.

These are native: each backend implements them. Those of `folds.py` are declarations that every backend can run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpuprox._types import Array, Namespace


class Reduction[Result]:
    """In a self-join, `Nearest`, `Within` and `Folded` leave out each row's pair with itself."""

    __slots__ = ()


class Pairs(NamedTuple):
    """A list of pairs: row `i[p]` of x and row `j[p]` of y have `values[p]`. `i` runs on through all the batches."""

    i: Array
    j: Array
    values: Array

    @staticmethod
    def joined(xp: Namespace, lists: Sequence[Sequence[Array]]) -> Pairs:
        return Pairs(*lists[0]) if len(lists) == 1 else Pairs(*map(xp.concat, zip(*lists)))

    def where(self, mask: Array) -> Pairs:
        (places,) = mask.nonzero()  # once, which is several times as quick as masking each array
        return Pairs(*(array.take(places) for array in self))


class TopK(Protocol):
    """Owns the k nearest so far of each row of x, by (distance, index). NaN is never among them."""

    k: int

    def add(self, pairs: Pairs) -> None: ...

    def add_lists(self, distances: Array, indices: Array) -> None:
        """Add a list for each row, as `result` gives them."""

    def bounds(self) -> Array:
        """For each row, the largest distance that could still enter."""

    def result(self) -> tuple[Array, Array]:
        """Distances and indices in order, of shape (..., n, k), with NaN in an empty place. Nothing is added after."""


class PairCounter:
    """Counts the pairs that a search has found, and stops it before they outgrow memory.

    If the count passes `limit`, `raised_limit` is asked once for a higher one.
    """

    def __init__(self, limit: float, raised_limit: Callable[[], float] | None = None) -> None:
        self.limit = limit
        self._raised_limit = raised_limit
        self._counts: list[int] = []  # several threads may append

    def room_for(self, count: int) -> float:
        """How many more pairs may be added, once the limit has been raised if these need it."""
        found = sum(self._counts)
        if found + count > self.limit and (raised_limit := self._raised_limit):
            self.limit = raised_limit()
            self._raised_limit = None
        return self.limit - found

    def check(self, count: int) -> None:
        if count > self.room_for(count):
            raise MemoryError(
                f"the search finds more than {self.limit:,.0f} pairs, which would not fit in memory: "
                "pass max_neighbors, tighten the threshold, or search fewer rows at a time"
            )

    def add(self, count: int) -> None:
        self.check(count)
        self._counts.append(count)


@dataclass(slots=True)
class Matrix(Reduction[Array]):
    """Every pair, of shape (..., n, m)."""

    out: Array | None = None


@dataclass(slots=True)
class Condensed(Reduction[Array]):
    """The pairs above the diagonal, row by row."""

    out: Array | None = None


@dataclass(slots=True)
class Paired(Reduction[Array]):
    """Row p of x against row p of y, for each p. With the job's `x_index` and `y_index`, the rows that they list."""


@dataclass(slots=True)
class SumOverY(Reduction[Array]):
    """For a program with a value for each column, its sum over the rows of y, of the shape of x.

    The program has no reductions of its own. The CPU and CUDA backends have this, for gradients.
    """

    is_paired: bool = False  # whether row p of x meets only row p of y


@dataclass(slots=True)
class Nearest(Reduction[None]):
    """Offers every pair to `best`, which the same backend made."""

    best: TopK


@dataclass(slots=True)
class Within(Reduction[Pairs]):
    """The pairs whose value is at most the bound of their row of x, in no order."""

    bounds: Array
    counter: PairCounter
    expected: int = 0  # how many pairs to make room for at first, if the caller has set the memory aside

    def kept_of(self, pairs: Pairs) -> Pairs:
        """Those that are within their bounds, which are counted."""
        kept = pairs.where(pairs.values <= self.bounds[pairs.i])
        self.counter.add(len(kept.i))
        return kept
