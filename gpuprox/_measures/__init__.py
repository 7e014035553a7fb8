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


def measures() -> dict[str, Measure]:
    """The built-in measures by name, each with its `formula`, `bounds`, `axioms`, `invariances` and `options`.

    >>> gp.measures()["cityblock"]
    <Measure cityblock: Σ|a − b|>
    >>> "triangle" in gp.measures()["sqeuclidean"].axioms
    False
    """
    return dict(CATALOGUE)


def find_measure(metric: Any) -> Measure:
    if isinstance(metric, Measure):
        return metric
    if hasattr(type(metric), "measure"):  # a Reference
        return metric.measure
    if not isinstance(metric, str):
        raise TypeError(
            f"metric must be a name, a Reference or a gpuprox.Measure, got {metric!r}: declare a function as a Measure"
        )
    if found := _BY_NAME.get(metric.lower()):
        return found
    hint = suggestion(metric.lower(), _BY_NAME)
    raise ValueError(f"unknown metric {metric!r}: {hint}gpuprox.measures() lists them all")
