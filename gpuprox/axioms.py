"""Check a matrix against the axioms of a distance or of a similarity."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from array_api_compat import device

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import detached, number_of
from gpuprox._types import Array, Namespace
from gpuprox.measure import Measure
from gpuprox.pairwise import cdist
from gpuprox.transforms import as_square

# Minus the shortest way from one object to another through a third. Unknown steps are no way at all.
_DETOUR = Measure("detour", lambda xp, a, b: -(a + b), "max")


@dataclass(frozen=True)
class Axiom:
    """True if it holds. Otherwise `counterexample` has the indices of some objects, and `message` their values."""

    holds: bool = True
    counterexample: tuple[int, ...] | None = None
    message: str = "holds"

    def __bool__(self) -> bool:
        return self.holds


@dataclass(frozen=True, repr=False)
class Report:
    """Each `Axiom`, as an attribute or by name. True if all hold.

    >>> gp.check_distance([[0, 2], [1, 0]]).symmetric
    Axiom(holds=False, counterexample=(0, 1), message='D[0, 1] = 2 but D[1, 0] = 1')
    """

    axioms: dict[str, Axiom] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Axiom:
        return self.axioms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.axioms)

    def __getattr__(self, name: str) -> Axiom:
        if name != "axioms" and name in self.axioms:
            return self.axioms[name]
        raise AttributeError(name)

    def __bool__(self) -> bool:
        return all(self.axioms.values())

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {axiom.message}" for name, axiom in self.axioms.items())


class _Checker:
    def __init__(self, matrix: Any, name: str, tolerance: float | None) -> None:
        self.name, (self.xp, self.values) = name, as_square(detached(matrix), name)
        if self.values.ndim != 2:
            raise ValueError(f"{name} must be one matrix, got shape {tuple(self.values.shape)}")
        default = 1e-5 if self.values.dtype == self.xp.float32 else 1e-12
        self.tolerance = default if tolerance is None else number_of(tolerance, "tolerance")
        self.own = self.xp.eye(self.values.shape[0], dtype=self.xp.bool, device=device(self.values))

    def entry(self, i: int, j: int) -> str:
        return f"{self.name}[{i}, {j}] = {float(self.values[i, j]):.10g}"

    def never(self, broken: Array, explain: Callable[[int, int], Axiom | str] | None = None) -> Axiom:
        xp: Namespace = self.xp
        if not bool(xp.any(broken)):
            return Axiom()
        i, j = divmod(int(xp.argmax(xp.astype(xp.reshape(broken, (-1,)), xp.int8))), broken.shape[0])
        found = (explain or self.entry)(i, j)
        return found if isinstance(found, Axiom) else Axiom(False, (i, j), found)

    def symmetric(self) -> Axiom:
        xp, a, b = self.xp, self.values, self.values.mT
        slack = self.tolerance * xp.minimum(xp.abs(a), xp.abs(b)) + self.floor()
        broken = (a > b + slack) | (b > a + slack) | (xp.isnan(a) != xp.isnan(b))
        return self.never(broken, lambda i, j: f"{self.entry(i, j)} but {self.entry(j, i)}")

    def floor(self) -> float:
        """What rounding may leave in place of 0, judged by the smaller entries so that far objects hide nothing."""
        xp, some = self.xp, self.xp.abs(self.values[:: 1 + self.values.shape[0] // 64, :])
        sizes = xp.sort(some[(some > 0) & xp.isfinite(some)])
        return self.tolerance / 16 * float(sizes[sizes.shape[0] // 4]) if sizes.shape[0] else 0.0


@on_data_device
def check_distance(D: Array, *, tolerance: float | None = None) -> Report:
    """Test a square matrix for the five axioms of a metric. `identity` takes all objects to be different.

    Rounding is allowed for, by a relative `tolerance` of 1e-5 in float32 and 1e-12 in float64. NaN fails
    `nonnegative`. The triangle inequality is tested on all triples, in memory for a few matrices.

    >>> gp.check_distance(gp.cdist([[0], [1], [2]], metric="sqeuclidean"))
    nonnegative: holds
    zero_diagonal: holds
    identity: holds
    symmetric: holds
    triangle: D[0, 2] = 4 exceeds D[0, 1] = 1 plus D[1, 2] = 1
    """
    check = _Checker(D, "D", tolerance)
    xp, D, floor = check.xp, check.values, check.floor()
    steps = xp.where(xp.isnan(D), math.inf, D)
    shortest = -cdist(steps, steps.mT, _DETOUR) if D.shape[0] else D

    def shortcut(i: int, k: int) -> Axiom:
        j = int(xp.argmin(steps[i, :] + steps[:, k]))
        return Axiom(False, (i, j, k), f"{check.entry(i, k)} exceeds {check.entry(i, j)} plus {check.entry(j, k)}")

    return Report(
        {
            "nonnegative": check.never(~(-floor <= D)),
            "zero_diagonal": check.never(check.own & ~(xp.abs(D) <= floor)),
            "identity": check.never(~check.own & (D == 0)),
            "symmetric": check.symmetric(),
            "triangle": check.never(shortest + 2 * check.tolerance * xp.abs(shortest) + 2 * floor < D, shortcut),
        }
    )


@on_data_device
def check_similarity(S: Array, *, tolerance: float | None = None) -> Report:
    """Test a square matrix for the axioms of a similarity, as `check_distance` does.

    >>> gp.check_similarity(gp.similarity([[1, 0], [2, 0], [-1, 0]]))
    bounded: S[0, 2] = -1
    unit_diagonal: holds
    identity: S[0, 1] = 1
    symmetric: holds
    """
    check = _Checker(S, "S", tolerance)
    S, slack = check.values, check.tolerance
    return Report(
        {
            "bounded": check.never(~((-slack <= S) & (1 + slack >= S))),
            "unit_diagonal": check.never(check.own & ~(check.xp.abs(S - 1) <= slack)),
            "identity": check.never(~check.own & (S == 1)),
            "symmetric": check.symmetric(),
        }
    )
