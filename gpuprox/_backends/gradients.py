"""The gradients of a job's operands, from the cotangent of its result, by the kernels of the CPU or CUDA backend."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.backward import Backward, Part, backward, repairs_taken
from gpuprox._compiler.derivatives import Path, may_repair_equal_rows, without_nan_marks
from gpuprox._compiler.graph import Node, Y, walk
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Condensed, Matrix, Paired, SumOverY
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_SPARE_MATRICES = 3  # beside the coefficients: copies of the cotangent and the result, and a part that is being summed
_SPARE_ROWS = 4  # for each row of a block: its copy, its gradient, and those of column operands
_CONDENSED_BLOCKS, _MIN_CONDENSED_ROWS = 8, 192  # more blocks waste less below the diagonal, but each takes some calls

Kind = type[Matrix | Condensed | Paired]


class Wanted(NamedTuple):
    x: bool
    y: bool
    column_operands: bool
    scalars: tuple[str, ...]


class Gradients(NamedTuple):
    """Each has its operand's shape and the compute dtype, or is None if it was not wanted."""

    x: Array | None
    y: Array | None
    column_operands: Array | None
    scalars: dict[str, Array]


@lru_cache(maxsize=1024)
def can_pull_back(program: Program) -> bool:
    """Whether the program reads plain floats, and not codes, bits or bytes."""
    if program.storage_dtype != program.compute_dtype:
        return False
    nodes = walk([without_nan_marks(program.outputs[0])])
    return not any(n.op in ("x_stat", "y_stat", "common_bits", "byte_dot") for n in nodes)


@lru_cache(maxsize=1024)
def _wanted_leaves(program: Program, wanted: Wanted) -> frozenset[Node]:
    by_op = {"x": wanted.x, "x_at": wanted.x, "y": wanted.y, "y_at": wanted.y, "column": wanted.column_operands}
    nodes = walk(program.outputs)
    return frozenset(n for n in nodes if by_op.get(n.op) or (n.op == "scalar" and n.value in wanted.scalars))


@lru_cache(maxsize=1024)
def _may_repair_diagonal(program: Program) -> bool:
    return may_repair_equal_rows(program.outputs[0])


def _with_one_batch_axis(array: Array, other_axes: int = 2) -> Array:
    split = array.ndim - other_axes
    return array.reshape(math.prod(array.shape[:split]), *array.shape[split:])


class _Operand:
    """Owns the gradient of x, y or the column operands. `batches` says which batch each one of the result reads."""

    def __init__(self, backend: Backend, values: Array, batches: np.ndarray, is_wanted: bool) -> None:
        self._xp = backend.xp
        self._values = _with_one_batch_axis(values)
        self._batches = batches
        self._is_broadcast = len(batches) != len(self._values)
        self._shape = values.shape
        self._is_wanted = is_wanted
        self._gradient: Array | None = None

    def _so_far(self) -> Array:
        if self._gradient is None:
            self._gradient = self._xp.zeros(self._values.shape, dtype=self._values.dtype)
        return self._gradient

    def gradient(self) -> Array | None:
        return self._so_far().reshape(self._shape) if self._is_wanted else None

    def read(self, batches: slice, rows: slice) -> Array:
        picked = self._xp.asarray(self._batches[batches]) if self._is_broadcast else batches
        return self._xp.ascontiguousarray(self._values[picked, rows])

    def add(self, batches: slice, place: tuple[slice | int, ...], part: Array) -> None:
        """This may keep `part` and write to it."""
        if self._gradient is None and not self._is_broadcast and part.shape == self._values.shape:
            self._gradient = part
            return
        gradient = self._so_far()[(slice(None), *place)]
        if not self._is_broadcast:
            gradient[batches] += part
            return
        sources = self._batches[batches]
        for source in np.unique(sources).tolist():
            gradient[source] += part[self._xp.asarray(np.flatnonzero(sources == source))].sum(axis=0, dtype="float64")


class _Pairs(NamedTuple):
    """The result and the cotangent of some pairs, as a kind of reduction lays them out, with one batch axis."""

    kind: Kind
    result: Array
    cotangent: Array
    skips_diagonal: bool = False


class _Place(NamedTuple):
    """Where a block of pairs lies."""

    batches: slice
    x_rows: slice
    y_rows: slice


def _with_adjacent_values(backend: Backend, array: Array, dtype: str) -> Array:
    """As a kernel loads vectors of them. What is repeated along the other axes is copied only once."""
    if array.dtype == dtype and array.strides[-1] == array.itemsize and min(array.strides) >= 0:
        return array
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides[:-1])]
    return backend.xp.broadcast_to(backend.contiguous(distinct, dtype), array.shape)


def _above_diagonal(backend: Backend, condensed: Array, place: _Place, filler: float, dtype: str) -> Array:
    """A block of the square that a condensed array stands for, with `filler` where that has no pair."""
    start, stop, n = place.x_rows.start, place.x_rows.stop, place.y_rows.stop
    first, last = (math.comb(n, 2) - math.comb(n - row, 2) for row in (start, stop))
    values = condensed[place.batches, first:last]
    block = backend.xp.full((len(values), stop - start, n - start), filler, dtype=dtype)
    is_above = backend.arange(start, stop)[:, None] < backend.arange(start, n)
    block[backend.xp.broadcast_to(is_above, block.shape)] = values.reshape(-1)
    return block


def _pair_operands(backend: Backend, pairs: _Pairs, place: _Place, dtype: str) -> tuple[Array, Array]:
    """The cotangent and the result of a block. A pair that does not count has a NaN result."""
    if pairs.kind is Condensed:
        cotangent = _above_diagonal(backend, pairs.cotangent, place, 0, dtype)
        return cotangent, _above_diagonal(backend, pairs.result, place, math.nan, dtype)
    result = pairs.result[place.batches, place.x_rows]
    if pairs.skips_diagonal:
        result = backend.fill_diagonal(result.copy(), place.x_rows.start, math.nan)
    cotangent = pairs.cotangent[place.batches, place.x_rows]
    return _with_adjacent_values(backend, cotangent, dtype), _with_adjacent_values(backend, result, dtype)


def _of_each_pair(backend: Backend, program: Program, block: Job, is_paired: bool) -> Array:
    return backend.run(block._replace(program=program), Paired() if is_paired else Matrix())


def _summed(backend: Backend, part: Part, block: Job, is_paired: bool) -> Array:
    """A part, summed for each row of x over the pairs that it is in. For a leaf of y, for each row of y."""
    if not part.leaf.per_column:
        values = _of_each_pair(backend, part.program, block, is_paired)
        other_row = 1 if part.leaf.op == "y_at" else 2
        return values if is_paired else values.sum(axis=other_row, dtype="float64")
    x, y, operands = block.x, block.y, block.pair_operands
    if part.leaf is Y:
        x, y = y, x
        operands = tuple(operand.swapaxes(1, -1) for operand in operands)
    return backend.run(block._replace(program=part.program, x=x, y=y, pair_operands=operands), SumOverY(is_paired))


def _sums(backend: Backend, plan: Backward, block: Job, is_paired: bool) -> list[Array]:
    for program in plan.coefficients:
        coefficient = _of_each_pair(backend, program, block, is_paired)
        block = block._replace(pair_operands=(*block.pair_operands, coefficient))
    return [_summed(backend, part, block, is_paired) for part in plan.parts]


def _are_finite(arrays: list[Array]) -> bool:
    """This waits for a GPU only once. A sum that merely overflows costs time, and changes no answer."""
    return not arrays or math.isfinite(reduce(operator.add, (array.sum() for array in arrays)))


def _next_path(backend: Backend, path: Path, block: Job, is_paired: bool) -> Path:
    repairs = repairs_taken(block.program)
    if path is Path.GUARDED or (repairs and _of_each_pair(backend, repairs, block, is_paired).any()):
        return Path.REPAIRED
    return Path.GUARDED


class _PullBack:
    """Owns the gradients of one job, while blocks of its pairs add to them."""

    def __init__(self, backend: Backend, job: Job, wanted: Wanted) -> None:
        self.backend = backend
        self.job = job
        self.dtype = job.program.compute_dtype
        self.leaves = _wanted_leaves(job.program, wanted)
        table = job.batch_table()
        self.x = _Operand(backend, job.x.values, table[:, 0], wanted.x)
        self.y = _Operand(backend, job.y.values, table[:, 1], wanted.y)
        self.columns = None
        if job.column_operands is not None:
            self.columns = _Operand(backend, job.column_operands, table[:, 2], wanted.column_operands)
        self.scalars = {name: backend.xp.zeros((), dtype="float64") for name in wanted.scalars}

    def gradients(self) -> Gradients:
        columns = self.columns.gradient() if self.columns else None
        scalars = {name: total.astype(self.dtype) for name, total in self.scalars.items()}
        return Gradients(self.x.gradient(), self.y.gradient(), columns, scalars)

    def add_pairs(self, pairs: _Pairs) -> None:
        whole = _Place(slice(0, len(pairs.result)), slice(0, self.job.x.count), slice(0, self.job.y.count))
        self._add_blocks(pairs, whole, Path.FAST)

    def _add_blocks(self, pairs: _Pairs, whole: _Place, path: Path) -> None:
        """A block whose gradients are not finite is done again, by a path that allows for more."""
        plan = backward(self.job.program, self.leaves, path)
        is_paired = pairs.kind is Paired
        for place in self._blocks(pairs.kind, whole, len(plan.coefficients)):
            block = self._block_job(pairs, place)
            sums = _sums(self.backend, plan, block, is_paired)
            if path is Path.REPAIRED or _are_finite(sums):
                for part, total in zip(plan.parts, sums):
                    if part.factor != 1:
                        total *= part.factor
                    self._add(part.leaf, total, place)
            else:
                self._add_blocks(pairs, place, _next_path(self.backend, path, block, is_paired))

    def _blocks(self, kind: Kind, whole: _Place, coefficient_count: int) -> Iterator[_Place]:
        """Split by batches and rows of x, to fit in memory. The threads have no say, so they change no bit."""
        m, width = self.job.y.count, self.job.x.width
        numbers = self.backend.block_bytes(self.job.limits) / self.job.x.values.itemsize
        pairs_per_row = 1 if kind is Paired else m
        row_numbers = (coefficient_count + _SPARE_MATRICES) * pairs_per_row + _SPARE_ROWS * width
        batch_numbers = row_numbers * (whole.x_rows.stop - whole.x_rows.start) + _SPARE_ROWS * m * width
        rows = numbers / row_numbers
        if kind is Condensed:
            rows = min(rows, max(_MIN_CONDENSED_ROWS, m / _CONDENSED_BLOCKS))
        for batches in _split(whole.batches, numbers / batch_numbers):
            for x_rows in _split(whole.x_rows, rows):
                first_y = x_rows.start if kind is Condensed else 0
                yield _Place(batches, x_rows, x_rows if kind is Paired else slice(first_y, m))

    def _block_job(self, pairs: _Pairs, place: _Place) -> Job:
        return Job(
            self.job.program,
            Rows(self.x.read(place.batches, place.x_rows)),
            Rows(self.y.read(place.batches, place.y_rows)),
            self.columns.read(place.batches, slice(None)) if self.columns else None,
            self.job.scalars,
            self.job.limits.unreported,
            pair_operands=_pair_operands(self.backend, pairs, place, self.dtype),
        )

    def _add(self, leaf: Node, total: Array, place: _Place) -> None:
        columns = slice(None) if leaf.per_column else leaf.value
        match leaf.op:
            case "x" | "x_at":
                self.x.add(place.batches, (place.x_rows, columns), total)
            case "y" | "y_at":
                self.y.add(place.batches, (place.y_rows, columns), total)
            case "column" if self.columns:
                self.columns.add(place.batches, (leaf.value,), total.sum(axis=1, dtype="float64"))
            case "scalar":
                self.scalars[leaf.value] += total.sum(dtype="float64")


def _split(whole: slice, size: float) -> list[slice]:
    return [slice(whole.start + start, whole.start + stop) for start, stop in blocks_of(whole.stop - whole.start, size)]


def pull_back(backend: Backend, job: Job, kind: Kind, result: Array, cotangent: Array, wanted: Wanted) -> Gradients:
    """The gradients of Σ cotangent · result, where `result` is what `kind` gave for this job of dense rows.

    A pair whose value is NaN adds nothing. If x is y, the gradient of those rows is the sum of the two.
    """
    work = _PullBack(backend, job, wanted)
    if not result.size:
        return work.gradients()
    if cotangent.shape != result.shape:
        cotangent = backend.xp.broadcast_to(cotangent, result.shape)
    result, cotangent = (_with_one_batch_axis(array, 2 if kind is Matrix else 1) for array in (result, cotangent))
    # One repaired pair in each row would send every block down the slow path, so a diagonal of them goes apart.
    splits_diagonal = kind is Matrix and job.x is job.y and _may_repair_diagonal(job.program)
    with np.errstate(all="ignore"):
        if splits_diagonal:
            work.add_pairs(_Pairs(Paired, result.diagonal(0, 1, 2), cotangent.diagonal(0, 1, 2)))
        work.add_pairs(_Pairs(kind, result, cotangent, skips_diagonal=splits_diagonal))
    return work.gradients()
