"""Keep a search to the pairs whose labels are the same, or differ. The test is a part of the job's program."""

from __future__ import annotations

import math
import operator
from functools import lru_cache, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import Node, constant, node
from gpuprox._compiler.program import Program
from gpuprox._compiler.trace import leaf
from gpuprox._types import Array, Namespace, dtype_name

_DIGIT_BASE = 2**24  # float32 holds all whole numbers up to this


class LabelRule(NamedTuple):
    """The statistics that hold the digits of the labels that must be the same, and of those that must differ."""

    same: tuple[int, ...] = ()
    different: tuple[int, ...] = ()

    def after(self, stat_count: int) -> LabelRule:
        """If the labels follow this many other statistics."""
        return LabelRule(*(tuple(stat_count + k for k in stats) for stats in self))

    def applied(self, value: Node, of_boxes: bool = False) -> Node:
        """The value if the labels allow the pair, and else NaN. A box is allowed if any of its rows may be."""
        tests = [leaf("x_stat", k) == leaf("y_stat", k) for k in self.same]
        differences = [leaf("x_stat", k) != leaf("y_stat", k) for k in self.different]
        if of_boxes:
            differences += [leaf("spread", k) > 0 for k in self.different]
        if differences:
            tests.append(reduce(operator.or_, differences))
        return node("where", reduce(operator.and_, tests).node, value, constant(math.nan)) if tests else value


@lru_cache(maxsize=256)
def _filtered(program: Program, rule: LabelRule) -> Program:
    return program.with_outputs(rule.applied(program.outputs[0]))


def with_stats(backend: Backend, rows: Rows, stats: Array) -> Rows:
    """The rows with more statistics, which all batches share."""
    xp = backend.xp
    stats = xp.broadcast_to(stats, (*rows.values.shape[:-1], stats.shape[-1]))
    if rows.stats is not None:
        stats = xp.concat([rows.stats, stats], axis=-1)
    return rows._replace(stats=backend.contiguous(stats, dtype_name(stats)))


def rows_of_each_label(xp: Namespace, labels: Array, count: int) -> list[Array]:
    """In order, for each of the codes below `count`."""
    codes = xp.minimum(labels, count).astype(np.min_scalar_type(count))  # short keys sort quickly
    stops = xp.cumsum(xp.bincount(codes, minlength=count)).tolist()
    order = xp.argsort(codes, stable=True)
    return [order[start:stop] for start, stop in pairwise([0, *stops[:count]])]


class LabelFilter:
    """Owns the labels of all the rows of a call, as codes on the host. Either pair of (x, y) codes may be None."""

    def __init__(self, same: tuple[np.ndarray, ...] | None, different: tuple[np.ndarray, ...] | None) -> None:
        same_digits, different_digits = _digits(same), _digits(different)
        stats = range(len(same_digits) + len(different_digits))
        self.rule = LabelRule(tuple(stats[: len(same_digits)]), tuple(stats[len(same_digits) :]))
        self._is_shared = all(codes[0] is codes[1] for codes in (same, different) if codes)
        self._x_digits, self._y_digits = (np.stack(side, axis=1) for side in zip(*same_digits, *different_digits))

    def applied(self, backend: Backend, job: Job, x_start: int, y_start: int) -> tuple[Job, LabelRule]:
        """The job with the labels among its statistics, and where they are. Its rows start at these among all."""

        def labelled(rows: Rows, digits: np.ndarray, start: int) -> Rows:
            own_digits = digits[start : start + rows.count].astype(job.program.compute_dtype)
            return with_stats(backend, rows, backend.xp.asarray(own_digits, device=backend.device))

        x = y = labelled(job.x, self._x_digits, x_start)
        if not (job.y is job.x and self._is_shared and x_start == y_start):
            y = labelled(job.y, self._y_digits, y_start)
        rule = self.rule.after(job.x.stat_count)
        is_symmetric = job.is_symmetric and y is x
        return job._replace(program=_filtered(job.program, rule), x=x, y=y, is_symmetric=is_symmetric), rule


def _digits(codes: tuple[np.ndarray, ...] | None) -> list[tuple[np.ndarray, ...]]:
    """The codes of x and y, as one or two digits each."""
    if codes is None:
        return []
    if all(side.max(initial=0) < _DIGIT_BASE for side in codes):
        return [codes]
    return [tuple(side // _DIGIT_BASE for side in codes), tuple(side % _DIGIT_BASE for side in codes)]
