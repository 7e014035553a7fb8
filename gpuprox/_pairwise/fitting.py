"""Fit a measure to a reference."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gpuprox._backends.job import Job, Rows
from gpuprox._backends.routes import Route
from gpuprox._compiler.compose import Dtypes, Specialization, parameter_scalar, programs_of
from gpuprox._compiler.program import Program
from gpuprox._inputs.arrays import detached, is_traced, requires_grad
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.options import Request, read_request
from gpuprox._inputs.schema import Schema
from gpuprox._numerics.blocks import summarize_rows
from gpuprox._pairwise.context import FitContext
from gpuprox._types import Array
from gpuprox.measure import Measure, call_hook, keywords_of

_LARGEST_COMPILED_PARAMETER = 64


def _compiled_value(parameter: float | Array) -> float | None:
    """Small whole and half values are compiled in, since powers of them multiply out. Others share one kernel."""
    if not isinstance(parameter, float):
        return None
    return parameter if 2 * parameter % 1 == 0 and abs(parameter) <= _LARGEST_COMPILED_PARAMETER else None


@cache
def _smallest_exact_total(dtype: str) -> float:
    """Below this, a total may have lost terms to underflow."""
    return 1024 * float(np.finfo(dtype).tiny / np.finfo(dtype).eps)


class Fit:
    """Owns all that a measure learns from a reference and its options, for one backend and precision.

    That is the `fitted` values, the operands made of them, and the programs that read those. It keeps no rows.
    """

    def __init__(self, request: Request, route: Route, dtypes: Dtypes, width: int, context: FitContext | None) -> None:
        self.request = request
        self.measure = request.measure
        self.route = route
        self.backend = route.backend
        self.dtypes = dtypes
        self.width = width
        self.batch_shape = context.batch_shape if context and self.measure.fit else ()
        self.fitted: dict[str, Any] = {}
        self.column_operands: Array | None = None
        self.weights: Array | None = None  # as one row, in the widest float
        self.counted_columns: Array | None = None  # a mask, if some columns may have no weight
        self.has_slopes_at_zero_weight = False  # those columns are then measured too, for the derivative by `w`
        self.scalars: dict[str, Any] = {
            "width": float(self.width),
            "underflow_from": 0.0,
            "underflow_below": _smallest_exact_total(dtypes.compute),
        }
        for name, value in request.parameters:
            self.scalars[parameter_scalar(name)] = self.scalar(value, name)
        operand_names = self._fit(context) if context else ()
        self.is_refused = self._refusal(context)
        # Rows are made NaN for a refused fit. Integers cannot be, so their programs are told.
        reads_refusal = self.is_refused is not None and "int" in dtypes.storage
        if reads_refusal:
            self.scalars["is_refused"] = self.is_refused

        parameters = tuple((name, _compiled_value(value)) for name, value in request.parameters)
        omits_missing = request.nan_policy == "omit" and not dtypes.packed
        self.programs = programs_of(
            Specialization(
                self.measure,
                dtypes,
                parameters,
                operand_names,
                omits_missing,
                self.backend.needs_gradients and (omits_missing or not self.backend.skips_nan_pairs),
                has_slopes_at_zero_weight=self.has_slopes_at_zero_weight,
                reads_refusal=reads_refusal,
            )
        )
        if self.width < self.programs.min_width:
            raise ValueError(f"{self.measure.name} reads {self.programs.min_width} columns, got {self.width}")

    @property
    def has_plain_rows(self) -> bool:
        """Whether prepared rows are dense numbers that can be read, and that count in every pair as they are."""
        dtypes = self.dtypes
        return not (self.backend.needs_gradients or self.programs.omits_missing or dtypes.packed or dtypes.sparse)

    def job(self, program: Program, x: Rows, y: Rows, limits: Limits, diagonal: int | None = None) -> Job:
        is_symmetric = x is y and self.programs.is_symmetric
        return Job(program, x, y, self.column_operands, self.scalars, limits, is_symmetric, diagonal)

    def scalar(self, value: float | Array, name: str) -> float | Array:
        """A number as a job takes it: an array only if the backend follows its derivatives."""
        if isinstance(value, float):
            return value
        array = self.route.operand(value, name)
        return array if self.backend.needs_gradients else float(array)

    def _refusal(self, context: FitContext | None) -> Array | None:
        """Under `jit`, whether the fit or the check of the parameters would have raised."""
        is_refused = context.is_refused if context else None
        if not (self.measure.allows and any(is_traced(value) for _, value in self.request.parameters)):
            return is_refused
        parameters = {name: self.scalars[parameter_scalar(name)] for name in self.measure.parameters}
        is_invalid = self.backend.xp.logical_not(call_hook(self.measure.allows, parameters))
        return is_invalid if is_refused is None else is_refused | is_invalid

    def _fit(self, context: FitContext) -> tuple[str, ...]:
        """Call the measure's `fit`, and gather the operands that have a value for each column. Returns their names."""
        xp, measure = self.backend.xp, self.measure
        given_weights = self._given_weights(context)
        if given_weights is not None:
            context.is_counted = given_weights > 0
            if requires_grad(given_weights) or is_traced(self.request.w):
                self.has_slopes_at_zero_weight = self.backend.may_be_true(xp.any(given_weights == 0))
                context.has_slopes_at_zero_weight = self.has_slopes_at_zero_weight
        if measure.fit:
            with np.errstate(all="ignore"):
                self.fitted = measure.fit(context, **self.request.fit_options)
        wanted = self.fitted if "**" in keywords_of(measure.term) else keywords_of(measure.term)
        operands = {name: self.fitted[name] for name in wanted if name in self.fitted}
        factors = [weights for weights in (given_weights, self.fitted.get("_weights")) if weights is not None]
        if factors:
            self.weights = math.prod(factors)
            operands["w"] = xp.astype(self.weights, context.compute_dtype)
            self._account_for(operands["w"], context)
        if operands:
            rows = xp.broadcast_arrays(*(xp.astype(operand, context.compute_dtype) for operand in operands.values()))
            self.column_operands = self.backend.contiguous(xp.concat(rows, axis=-2), self.dtypes.compute)
            # Rows are made NaN for a refused fit. But weights of 0 would hide it.
            if context.is_refused is not None and factors:
                self.column_operands = xp.where(context.is_refused, math.nan, self.column_operands)
        return tuple(operands)

    def _given_weights(self, context: FitContext) -> Array | None:
        if self.request.w is None:
            return None
        xp = self.backend.xp
        weights = xp.astype(context.per_column(self.request.w, "w", 1.0), context.widest_float)[None, :]
        is_valid = (weights >= 0) & (weights <= float(xp.finfo(context.compute_dtype).max))
        context.refuse(
            ~is_valid,
            lambda: f"w must be finite and not negative, got values from {xp.min(weights)} to {xp.max(weights)}",
        )
        return weights

    def _account_for(self, weights: Array, context: FitContext) -> None:
        xp, backend = self.backend.xp, self.backend
        context.refuse(
            xp.all(weights == 0), lambda: "w must be positive for at least one column that is measured, got only zeros"
        )
        if backend.may_be_true(xp.any(weights == 0)):
            self.counted_columns = weights > 0
        total = xp.sum(xp.astype(weights, context.widest_float))
        if backend.needs_gradients:
            self.scalars["width"] = total
            self.scalars["underflow_below"] *= xp.clip(xp.max(detached(weights)), min=1.0)
        else:
            self.scalars["width"] = float(total)
            self.scalars["underflow_below"] *= max(1.0, float(xp.max(weights)))


@lru_cache(maxsize=64)
def _default_fit(measure: Measure, route: Route, dtypes: Dtypes, width: int) -> Fit:
    return Fit(read_request(measure, {}), route, dtypes, width, None)


def fit_measure(
    request: Request, route: Route, dtypes: Dtypes, reference: Array, schema: Schema | None, summary: Any = None
) -> Fit:
    """`summary`, if given, is that of a larger reference, of which this is one block."""
    measure = request.measure
    width = request.bits or int(reference.shape[-1])
    if not width:
        raise ValueError("the rows have no columns, and a measure needs at least one")
    if not measure.fit and request.w is None:
        if request.is_default and route.backend.can_read_values:  # small calls then share one fit
            return _default_fit(measure, route, dtypes, width)
        return Fit(request, route, dtypes, width, None)

    def summarize() -> Any:
        if summary is not None:
            return summary
        if not reference.shape[-2]:
            raise ValueError(f"too few rows: {measure.name} is fitted on the reference, which has none")
        assert measure.summarize
        return summarize_rows(route, measure.summarize, reference)

    return Fit(
        request,
        route,
        dtypes,
        width,
        FitContext(route, dtypes.compute, reference, width, schema, summarize, is_whole=summary is None),
    )
