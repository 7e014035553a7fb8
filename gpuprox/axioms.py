"""Check a matrix against the axioms of a distance or of a similarity."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import detached, number_of
from gpuprox._inputs.sharding import device_of
from gpuprox._types import Array, dtype_name
from gpuprox.measure import Measure
from gpuprox.pairwise import cdist
from gpuprox.transforms import read_proximities, require_square

# Minus the length of the shortest path from one object to another through a third.
_DETOUR = Measure("detour", lambda xp, a, b: -(a + b), "max")

_DEFAULT_TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
_SAMPLED_ROWS = 64  # enough to judge the size of the entries
_ZERO_TOLERANCE_SHARE = 1 / 16  # of the tolerance on a small entry, which rounding may leave in place of 0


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
    """Owns a square matrix and its tolerance, and turns a mask of violations into an `Axiom`."""

    def __init__(self, matrix: Any, name: str, tolerance: float | None) -> None:
        if tolerance is not None and number_of(tolerance, "tolerance") < 0:
            raise ValueError(f"tolerance must be at least 0, got {tolerance}")
        self.name = name
        self.xp, data = read_proximities(matrix, name)
        require_square(data)
        self.values = detached(data.array)
        if self.values.ndim != 2:
            raise ValueError(f"{name} must be one matrix, got shape {tuple(self.values.shape)}")
        self.tolerance = _DEFAULT_TOLERANCE[dtype_name(self.values)] if tolerance is None else float(tolerance)
        self.is_diagonal = self.xp.eye(self.values.shape[0], dtype=self.xp.bool, device=device_of(self.values))

    @cached_property
    def absolute_tolerance(self) -> float:
        """What rounding may leave in place of 0. It follows the lower quartile, so that far objects hide nothing."""
        xp = self.xp
        sample = xp.abs(self.values[:: 1 + self.values.shape[0] // _SAMPLED_ROWS, :])
        sizes = xp.sort(sample[(sample > 0) & xp.isfinite(sample)])
        if not sizes.shape[0]:
            return 0.0
        return self.tolerance * _ZERO_TOLERANCE_SHARE * float(sizes[sizes.shape[0] // 4])

    def entry(self, i: int, j: int) -> str:
        return f"{self.name}[{i}, {j}] = {float(self.values[i, j]):.10g}"

    def first_violation(self, violations: Array) -> tuple[int, int] | None:
        xp = self.xp
        if not bool(xp.any(violations)):
            return None
        flat_index = int(xp.argmax(xp.astype(xp.reshape(violations, (-1,)), xp.int8)))
        return divmod(flat_index, violations.shape[0])

    def holds_unless(self, violations: Array) -> Axiom:
        pair = self.first_violation(violations)
        return Axiom() if pair is None else Axiom(False, pair, self.entry(*pair))

    def symmetric(self) -> Axiom:
        xp = self.xp
        matrix = self.values
        transpose = matrix.mT
        slack = self.tolerance * xp.minimum(xp.abs(matrix), xp.abs(transpose)) + self.absolute_tolerance
        differs = (matrix > transpose + slack) | (transpose > matrix + slack)
        pair = self.first_violation(differs | (xp.isnan(matrix) != xp.isnan(transpose)))
        if pair is None:
            return Axiom()
        i, j = pair
        return Axiom(False, pair, f"{self.entry(i, j)} but {self.entry(j, i)}")

    def triangle(self) -> Axiom:
        xp = self.xp
        if not self.values.shape[0]:
            return Axiom()
        lengths = xp.where(xp.isnan(self.values), math.inf, self.values)  # no path takes an unknown step
        shortest = -cdist(lengths, lengths.mT, _DETOUR)
        slack = 2 * (self.tolerance * xp.abs(shortest) + self.absolute_tolerance)
        pair = self.first_violation(shortest + slack < self.values)
        if pair is None:
            return Axiom()
        i, k = pair
        j = int(xp.argmin(lengths[i, :] + lengths[:, k]))
        return Axiom(False, (i, j, k), f"{self.entry(i, k)} exceeds {self.entry(i, j)} plus {self.entry(j, k)}")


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
    D = check.values
    slack = check.absolute_tolerance
    return Report(
        {
            "nonnegative": check.holds_unless(~(-slack <= D)),
            "zero_diagonal": check.holds_unless(check.is_diagonal & ~(check.xp.abs(D) <= slack)),
            "identity": check.holds_unless(~check.is_diagonal & (D == 0)),
            "symmetric": check.symmetric(),
            "triangle": check.triangle(),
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
    S = check.values
    slack = check.tolerance
    return Report(
        {
            "bounded": check.holds_unless(~((-slack <= S) & (1 + slack >= S))),
            "unit_diagonal": check.holds_unless(check.is_diagonal & ~(check.xp.abs(S - 1) <= slack)),
            "identity": check.holds_unless(~check.is_diagonal & (S == 1)),
            "symmetric": check.symmetric(),
        }
    )
