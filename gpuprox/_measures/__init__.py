"""The catalogue. A measure that is declared in one of these families is found here, and nowhere else is it listed."""

from __future__ import annotations

from typing import Any

from gpuprox._measures import binary, counts, fitted, geographic, gower, inner, minkowski
from gpuprox._messages import suggestion
from gpuprox.measure import Measure

CATALOGUE = {
    measure.name: measure
    for family in (minkowski, fitted, inner, binary, counts, geographic, gower)
    for measure in vars(family).values()
    if isinstance(measure, Measure)
}
_BY_NAME = CATALOGUE | {alias: measure for measure in CATALOGUE.values() for alias in measure.aliases}
# SciPy's other spellings. They are accepted, but never listed or suggested.
_SCIPY_SPELLINGS = {
    "chebyshev": ("ch", "cheb", "cheby", "chebychev"),
    "cityblock": ("c", "cb", "cblock"),
    "correlation": ("co",),
    "cosine": ("cos",),
    "euclidean": ("e", "eu", "euclid"),
    "hamming": ("h", "ha", "hamm"),
    "jaccard": ("j", "ja", "jacc"),
    "jensenshannon": ("js",),
    "mahalanobis": ("mah", "mahal"),
    "minkowski": ("m", "mi", "pnorm"),
    "seuclidean": ("s", "se"),
    "sqeuclidean": ("sqe", "sqeuclid"),
}
_BY_SPELLING = _BY_NAME | {word: CATALOGUE[name] for name, words in _SCIPY_SPELLINGS.items() for word in words}

# Stands for any function until its rows have been read, since the trace needs their width.
UNTRACED = Measure(
    "a function",
    term=lambda xp, a, b: 0,
    grows=False,
    accepts=frozenset({"sparse", "omit", "gaps"}),
)


def measures() -> dict[str, Measure]:
    """The built-in measures by name, each with its `formula`, `bounds`, `axioms`, `invariances` and `options`.

    >>> gp.measures()["cityblock"]
    <Measure cityblock: Σ|a − b|>
    >>> "triangle" in gp.measures()["sqeuclidean"].axioms
    False
    """
    return dict(CATALOGUE)


def is_metric(value: Any) -> bool:
    """Whether a value that stands in the place of Y is a metric rather than rows."""
    return isinstance(value, str | Measure) or callable(value)


def _measure_of_function(function: Any) -> Measure:
    """SciPy's own functions cannot be traced, and stand for our measures of the same names."""
    if getattr(function, "__module__", None) == "scipy.spatial.distance":
        return _BY_NAME.get(function.__name__, UNTRACED)
    return UNTRACED


def find_measure(metric: Any) -> Measure:
    if isinstance(metric, Measure):
        return metric
    if hasattr(type(metric), "measure"):  # a Reference
        return metric.measure
    if callable(metric):
        return _measure_of_function(metric)
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a name, a function of two rows, a Measure or a Reference, got {metric!r}")
    if found := _BY_SPELLING.get(metric.lower()):
        return found
    hint = suggestion(metric.lower(), _BY_NAME)
    raise ValueError(f"unknown metric {metric!r}: {hint}gpuprox.measures() lists them all")
