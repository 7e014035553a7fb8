"""The declaration of a measure."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

Hook = Callable[..., Any]
Reduction = Literal["sum", "max"]


class Embedding(NamedTuple):
    """Points whose Euclidean distance bounds a measure, so that a k-d tree of them serves its searches."""

    width: int
    coordinates: Hook
    """`(xp, rows)` gives a point for each row, none of whose coordinates is much larger than 1."""
    least_distance: Hook
    """`(xp, euclidean)` gives at most the measure of any rows whose points are that far apart."""
    unit: float
    """The most that a point moves when a value of its row changes by 1, which bounds the effect of rounding."""


@dataclass(frozen=True, eq=False, repr=False)
class Measure:
    """A proximity measure, as small elementwise functions that every backend compiles or runs.

    Args:
        name: What errors and `Reference` call it.
        term: `(xp, a, b)` gives one value or several for each attribute of a pair of rows.
        reduce: How each is combined over the attributes: "sum", "max", or one of these for each value.
        finish: `(xp, *totals)` gives the distance. Needed when there are several totals.
        similarity: Like `finish`, but gives the similarity.
        parameters: Numbers that callers may pass by name, with their defaults.
        prepare: `(xp, a, over)` maps a row before any term, with `over.sum`, `over.max` and `over.width`.
        grows: Whether sums grow with the width, so that `nan_policy="omit"` scales them up to it.

    A function receives a parameter, or `width` (the total weight of the attributes compared), by declaring a
    keyword-only argument of that name. Functions are traced once, so they must not depend on changing state.
    The other fields are explained where they are declared.

    >>> soergel = gp.Measure(
    ...     "soergel",
    ...     term=lambda xp, a, b: (xp.abs(a - b), xp.maximum(a, b)),
    ...     finish=lambda xp, difference, top: difference / top,
    ... )
    >>> float(gp.cdist([1, 2], [3, 2], soergel))
    0.4
    """

    name: str
    term: Hook
    reduce: Reduction | tuple[Reduction, ...] = "sum"
    finish: Hook | None = None
    _: KW_ONLY
    similarity: Hook | None = None
    parameters: Mapping[str, float] = field(default_factory=dict)
    prepare: Hook | None = None
    grows: bool = True

    variant: Hook | None = None
    """Checks the parameters, and may name another measure that serves those values."""
    allows: Hook | None = None
    """Whether the parameters are valid, in operators that arrays have too. Under `jit`, `variant` cannot read traced
    parameters, and every result is NaN if this is false."""
    summarize: Hook | None = None
    """`(xp, rows)` gives a summary of some rows of the reference. Summaries add up."""
    fit: Hook | None = None
    """`(context, *, options)` gives named values, which the other functions may ask for. `Reference` shows those
    with no leading underscore. A traced function may ask for an array of one row."""
    encode: Hook | None = None
    """`(xp, rows)` maps rows by array operations that cannot be traced, such as sorting. It may ask for
    `ranks(rows)`, and for `product(rows, others)`, which is `rows @ others.mT` with the same bits for a row in any
    block."""
    check: Hook | None = None
    """`(xp, rows, argument)` raises for rows outside the domain. It may give warnings, as (message, mask of rows).
    Under `jit` it runs only if it asks for `refuse(mask of rows, message)`, which raises outside `jit` and gives those
    rows NaN within it."""
    rescale: Hook | None = None
    """`(xp, a, b, over)` gives rows whose totals cannot overflow or underflow, a unit that is positive if they
    could be rescaled, and the factors to put back. It may give None where there is no need."""
    reads: Literal["numbers", "presence", "codes", "mixed"] = "numbers"
    """What the values of a row stand for."""
    accepts: frozenset[str] = frozenset({"w", "omit", "sparse"})
    """Which of "w", "omit", "sparse" and "bits" apply. With "gaps", the term handles missing values itself."""
    undefined: str = ""
    """The rows for which `prepare` gives NaN, in words."""
    needs_float64: bool = False
    """Whether `encode` gives rows that float32 would round too much, so that even a float32 result needs float64."""
    needs_booleans: bool = False
    """Whether it is a function that was traced on boolean rows, on which NumPy's `+` and `~` have another meaning."""
    column_names: tuple[frozenset[str], ...] = ()
    """For a measure that reads columns by position, the lower-case words by which each is found in a table."""
    reflexive: bool = False
    """Whether, in a matrix of rows against themselves under "omit", a row is at distance 0 and similarity 1 from
    itself even if all its values are missing."""
    to_euclidean: Hook | None = None
    """For a measure that rises with the Euclidean distance of prepared rows, that distance from the measure."""
    embedding: Embedding | None = None
    """For a measure that does not grow with each |a − b|, another way to prune its searches."""
    is_cosine: bool = False
    """Whether it is the cosine of its prepared rows, which have length 1. Its similarity is then 1 − distance."""
    is_dot: bool = False
    """Whether its similarity is the dot product of its prepared rows, and its distance is minus that."""
    is_at_most_cosine: bool = False
    """Whether its similarity is 1 − distance and, where positive, at most the cosine of the rows as they are read."""
    falls_with_overlap: bool = False
    """Whether, for given counts of set bits, two rows are never farther apart for sharing more of them."""

    aliases: tuple[str, ...] = ()
    formula: str = ""
    bounds: tuple[float, float] = (0.0, float("inf"))
    axioms: frozenset[str] = frozenset()
    """Those that hold of "nonnegative", "zero_diagonal", "identity", "symmetric" and "triangle"."""
    invariances: frozenset[str] = frozenset()
    """What leaves it unchanged: "scale" or "shift" of one row, "common_scale" or "common_shift" of both."""

    def __post_init__(self) -> None:
        if not callable(self.term):
            raise TypeError(f"term must be a function of (xp, a, b), got {self.term!r}")
        if not {*([self.reduce] if isinstance(self.reduce, str) else self.reduce)} <= {"sum", "max"}:
            raise ValueError(f"reduce must be 'sum', 'max' or a tuple of these, got {self.reduce!r}")

    def __repr__(self) -> str:
        return f"<Measure {self.name}{': ' if self.formula else ''}{self.formula}>"

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # the functions are usually lambdas

        return _restore, (cloudpickle.dumps({f.name: getattr(self, f.name) for f in fields(self)}),)

    @cached_property
    def options(self) -> tuple[str, ...]:
        """The keywords that this measure takes beyond those that all do."""
        return (*sorted(self.accepts & {"w", "bits"}), *self.parameters, *(keywords_of(self.fit) if self.fit else ()))


def _restore(pickled: bytes) -> Measure:
    return Measure(**pickle.loads(pickled))


SEMIMETRIC = frozenset({"nonnegative", "zero_diagonal", "symmetric"})
METRIC = SEMIMETRIC | {"identity", "triangle"}


@lru_cache(maxsize=1024)
def keywords_of(hook: Hook) -> tuple[str, ...]:
    """The keyword-only arguments of a function, with "**" if it takes any."""
    parameters = inspect.signature(hook).parameters.values()
    return tuple(p.name if p.kind is p.KEYWORD_ONLY else "**" for p in parameters if p.kind >= p.KEYWORD_ONLY)


def call_hook(hook: Hook, available: Mapping[str, Any], *args: Any) -> Any:
    """Call a measure's function with the keywords that it asks for."""
    wanted = keywords_of(hook)
    if "**" in wanted:
        return hook(*args, **available)
    return hook(*args, **{name: available[name] for name in wanted if name in available})
