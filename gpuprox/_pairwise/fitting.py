"""A measure fitted to a reference, on one engine and in one precision: how rows are prepared for its programs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.base import Job, Limits, Rows, spans
from gpuprox._backends.dispatch import Route
from gpuprox._backends.portable.products import product
from gpuprox._compiler.graph import Program
from gpuprox._compiler.programs import Form, formula_of
from gpuprox._inputs.arrays import Source, is_mapped, is_sparse
from gpuprox._inputs.options import Request
from gpuprox._numerics import bits
from gpuprox._numerics.blocks import summarized
from gpuprox._numerics.exact import difference
from gpuprox._pairwise.context import Context
from gpuprox._pairwise.row_warnings import Notices
from gpuprox._types import Array, dtype_name, real_name
from gpuprox.measure import call, keywords

_LARGEST_SPECIAL_PARAMETER = 64
_TEMPORARY_BYTES = 128  # for each number of a chunk, while it is summarized or encoded
_CHUNK_BYTES = 2**24


class Types(NamedTuple):
    real: str
    word: str
    packed: bool = False
    sparse: bool = False


def choose_types(request: Request, route: Route, arrays: tuple[Array, ...]) -> Types:
    real, measure = request.real or real_name(arrays, route.widest), request.measure
    if real == "float64" != route.widest:
        raise ValueError("dtype is float64, which the data's device or library does not have")
    if any(map(is_sparse, arrays)):
        return Types(real, real, sparse=True)
    if measure.reads == "numbers" and "bits" not in measure.accepts:
        return Types(real, real)
    names = {dtype_name(array) for array in arrays}
    is_binary = request.bits or measure.reads == "presence" or names == {"bool"}
    if is_binary and "bits" in measure.accepts and route.engine.fused and request.w is None:
        has_gaps = request.nan_policy == "omit" and any("float" in name for name in names)
        if not has_gaps:
            return Types(real, f"int{real[-2:]}", True)
    if measure.reads != "codes" or is_binary:
        return Types(real, real)
    if any("float" in name for name in names):
        return Types(real, real_name(arrays, route.widest))
    if "uint64" in names and any(name.startswith("int") for name in names):
        raise TypeError("no dtype holds both uint64 and signed codes: convert X and Y to one dtype")
    return Types(real, "int64" if names & {"int64", "uint64"} or route.widest == "float64" else "int32")


def _is_long(array: Array) -> bool:
    return dtype_name(array) in ("int64", "uint64") and not is_sparse(array)


@cache
def _smallest_exact_total(real: str) -> float:
    """Below this, a total may have lost terms to underflow."""
    return 1024 * float(np.finfo(real).tiny / np.finfo(real).eps)


class Plan:
    @staticmethod
    def of(
        request: Request, route: Route, types: Types, reference: Source, kept: bool = False, summary: Any = None
    ) -> Plan:
        """`kept` says that it will serve many queries. `summary` is that of a larger reference, to fit on."""
        kind = Plan
        if types.sparse:
            from gpuprox._pairwise.preparation import SparsePlan as kind
        with route.engine.scope(request.limits.threads):
            plan = kind(request, route, types, reference, summary)
        plan.derived = {} if kept else None
        return plan

    def __init__(self, request: Request, route: Route, types: Types, reference: Source, summary: Any) -> None:
        self.request, self.route, self.types, self.measure = request, route, types, request.measure
        self.engine, self.xp = route.engine, route.engine.xp
        self.reference = self.enter(reference.array)
        self.width = request.bits or self.reference.shape[-1]
        if not self.width:
            raise ValueError("the rows have no columns, and a measure needs at least one")
        self.fitted: dict[str, Any] = {}
        self.weights: Array | None = None
        self.columns: Array | None = None
        self.origin = self._distant_origin() if _is_long(self.reference) else None
        names: tuple[str, ...] = ()
        total, heaviest = float(self.width), 1.0
        if self.measure.fit or request.w is not None:
            names, total, heaviest = self._fit(reference, summary)
        special = tuple(
            (name, value if 2 * value % 1 == 0 and abs(value) <= _LARGEST_SPECIAL_PARAMETER else None)
            for name, value in request.parameters
        )
        omit = request.nan_policy == "omit" and not types.packed
        form = Form(
            self.measure,
            types.real,
            types.word,
            special,
            names,
            omit,
            types.packed,
            types.sparse,
            self.engine.gradients,
        )
        self.formula = formula_of(form)
        if self.width < self.formula.least_width:
            raise ValueError(f"{self.measure.name} reads {self.formula.least_width} columns, got {self.width}")
        doubt = _smallest_exact_total(types.real) * heaviest
        self.scalars = (total, 0.0, doubt, *(value for _, value in request.parameters))
        self.held: Rows | None = None
        self.derived: dict[str, Any] | None = None  # from `held`, for searches that will be repeated
        self.is_surveyable = self.engine.eager and not (types.packed or types.sparse or omit or self.engine.gradients)

    def enter(self, array: Array) -> Array:
        return self.route.enter(array)

    def _fit(self, reference: Source, summary: Any) -> tuple[tuple[str, ...], Any, float]:
        """Fit, and gather the operands with a value per column. Returns their names, and the total and top weight."""
        xp, measure, real = self.xp, self.measure, getattr(self.xp, self.types.real)
        context = Context(
            self.route,
            self.types.real,
            self.width,
            reference.schema,
            self.summarize if summary is None else lambda: summary,
        )
        with np.errstate(all="ignore"):
            self.fitted = measure.fit(context, **self.request.fit_options) if measure.fit else {}
        w = self.fitted.get("_weights")
        if self.request.w is not None:
            given = xp.astype(context.per_column(self.request.w, "w", 1.0), context.wide)[None, :]
            if context.holds(xp.any(~((given >= 0) & (given <= float(xp.finfo(real).max))))):
                raise ValueError(
                    f"w must be finite and not negative, got values from {xp.min(given)} to {xp.max(given)}"
                )
            given = xp.where(given < 0, math.nan, given)  # for `jit`, where the check cannot be made
            w = given if w is None else given * w
        operands = {name: self.fitted[name] for name in keywords(measure.term) if name in self.fitted}
        total, heaviest = float(self.width), 1.0
        if w is not None:
            operands["w"] = w = xp.astype(w, real)
            if context.holds(xp.all(w == 0)):
                raise ValueError("w must be positive for at least one column that is measured, got only zeros")
            self.weights = w if not self.engine.eager or bool(xp.any(w == 0)) else None
            total = xp.sum(xp.astype(w, context.wide))
            if self.engine.eager and not self.engine.gradients:
                total, heaviest = float(total), max(1.0, float(xp.max(w)))
        if operands:
            self.columns = xp.concat(xp.broadcast_arrays(*(xp.astype(a, real) for a in operands.values())), axis=-2)
            self.columns = self.engine.dense(self.columns, self.types.real)
        return tuple(operands), total, heaviest

    def chunks(self, array: Array, limits: Limits) -> Iterator[tuple[int, Array]]:
        """Rows, few enough at a time that array operations on them stay within `memory`."""
        room = min(limits.memory, _CHUNK_BYTES if self.engine.on_host else math.inf) if self.engine.eager else 2**62
        count = array.shape[-2]
        step = room / (_TEMPORARY_BYTES * max(1, math.prod(array.shape[:-2]) * max(self.width, array.shape[-1])))
        for start, stop in spans(count, step) or [(0, 0)]:
            yield start, array if stop - start == count else array[..., start:stop, :]

    def summarize(self) -> Any:
        if not self.reference.shape[-2]:
            raise ValueError(f"too few rows: {self.measure.name} is fitted on the reference, which has none")
        assert self.measure.summarize
        return summarized(self.route, self.measure.summarize, self.reference)

    def is_streamed(self, array: Array) -> bool:
        """Whether rows are prepared a piece at a time, rather than held."""
        return 8 * math.prod(array.shape) > self.request.limits.memory // 4 and (self.route.streams or is_mapped(array))

    def job(self, program: Program, x: Rows, y: Rows, limits: Limits) -> Job:
        return Job(program, x, y, self.columns, self.scalars, limits, x is y and self.formula.symmetric)

    def rows(self, array: Array, argument: str, first: int, limits: Limits, notices: Notices) -> Rows:
        """Check and prepare rows, which start at row `first` of the argument."""
        formula, engine = self.formula, self.engine
        if self.request.bits:
            bits.check_packed(array, self.request.bits, argument)
        if engine.eager and (self.measure.check or self.request.nan_policy == "raise"):
            self.check(array, argument, first, limits, notices)
        rows = Rows(self.converted(array, limits))
        if formula.prepare:
            rows = Rows(engine.rows(self.job(formula.prepare, rows, rows, limits)).values)
        if formula.note:
            rows = rows._replace(notes=engine.rows(self.job(formula.note, rows, rows, limits)).notes)
            if self.types.packed and "float" in dtype_name(array):
                rows.notes[self.has_nan(array, limits)] = math.nan
        if self.measure.undefined and engine.eager and rows.count:
            self._note_undefined(rows, array, argument, first, limits, notices)
        return rows

    def has_nan(self, array: Array, limits: Limits) -> Array:
        xp = self.xp
        return xp.concat([xp.any(xp.isnan(chunk), axis=-1) for _, chunk in self.chunks(array, limits)], axis=-1)

    def refuse_nan(self, rows: Array, argument: str, first: int) -> None:
        if bool(self.xp.any(rows)):
            row = first + int(self.xp.nonzero(rows)[-1][0])
            raise ValueError(f"{argument} has NaN in row {row}, and nan_policy is 'raise': use 'omit' or 'propagate'")

    def check(self, array: Array, argument: str, first: int, limits: Limits, notices: Notices) -> None:
        xp = self.xp
        for start, chunk in self.chunks(array, limits):
            if self.request.nan_policy == "raise":
                self.refuse_nan(xp.any(xp.isnan(chunk), axis=-1), argument, first + start)
            if self.measure.check and (remark := call(self.measure.check, self.fitted, xp, chunk, argument)):
                notices.add(remark[0], argument, first + start, xp, remark[1], UserWarning)

    def _note_undefined(
        self, rows: Rows, array: Array, argument: str, first: int, limits: Limits, notices: Notices
    ) -> None:
        xp, formula = self.xp, self.formula
        if formula.prepare:
            undefined = xp.isnan(rows.values[..., 0])
        else:
            undefined = xp.isnan(self.engine.pairs(self.job(formula.distance, rows, rows, limits)))
        if bool(xp.any(undefined)):
            undefined = undefined if formula.form.omit else undefined & ~self.has_nan(array, limits)
            message = f"{self.measure.name} is NaN for rows that {self.measure.undefined}, or infinite"
            notices.add(message, argument, first, xp, undefined)

    def converted(self, array: Array, limits: Limits) -> Array:
        """Rows as the programs read them: in C order and the dtype `word`."""
        measure, packed = self.measure, self.types.packed
        shifts = _is_long(array) and not measure.encode if "shift" in measure.invariances else self.origin is not None
        plain = measure.reads != "presence" and not (measure.encode or packed or self.request.bits or shifts)
        if plain and self.weights is None:
            return self.engine.dense(array, self.types.word)
        if packed and self.request.bits:
            return self.convert(array, limits)
        chunks = [chunk for _, chunk in self.chunks(array, limits)]
        parts = self.engine.map(lambda chunk: self._weighed(self.convert(chunk, limits, shifts)), chunks, limits)
        return self.engine.joined(parts, array.shape[-2], -2)

    def _distant_origin(self) -> Array | None:
        """A row to take from integers that no float holds, where that leaves the measure as it is."""
        measure, rows = self.measure, self.reference
        if "common_shift" not in measure.invariances or measure.encode or measure.reads != "numbers":
            return None
        first = self.engine.upload(rows[..., :1, :]) if self.route.streams else rows[..., :1, :]
        distant = self.engine.eager and bool(self.xp.any(self.xp.abs(self.xp.astype(first, self.xp.float32)) > 2**52))
        return first if distant else None

    def convert(self, rows: Array, limits: Limits, shifts: bool = False) -> Array:
        xp, request, (real, word, packed, _) = self.xp, self.request, self.types
        if packed:
            return self.engine.dense(bits.words(xp, rows, request.bits, getattr(xp, word), int(word[-2:])), word)
        if request.bits:
            rows = bits.unpacked(xp, rows, request.bits, self.engine.device)
        elif shifts:
            rows = difference(xp, rows, rows[..., :1] if "shift" in self.measure.invariances else self.origin)
        if self.measure.reads == "presence":
            rows = bits.presence(xp, rows, getattr(xp, real))
        if self.measure.encode:
            with np.errstate(all="ignore"):
                rows = call(
                    self.measure.encode,
                    {**self.fitted, "product": partial(product, self.engine, limits=limits), "engine": self.engine},
                    xp,
                    rows,
                )
        return self.engine.dense(rows, word)

    def _weighed(self, rows: Array) -> Array:
        """A column with no weight may hold anything, even NaN."""
        return (
            rows if self.weights is None else self.xp.where(self.weights > 0, rows, self.xp.zeros_like(rows[..., :1]))
        )
