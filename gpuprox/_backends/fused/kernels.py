"""Run an operation, forward or backward, on the NumPy or CuPy arrays that a framework has lent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from gpuprox._backends.base import Backend
from gpuprox._backends.fold_gradients import pull_back_fold
from gpuprox._backends.fused.operation import ROW_OPERANDS, Operation, Shape
from gpuprox._backends.gradients import Gradients, Wanted, can_pull_back, pull_back
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.folds import Folded
from gpuprox._compiler.graph import X, Y, node, walk
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Condensed, Matrix, Paired
from gpuprox._compiler.trace import Symbol, Symbolic
from gpuprox._types import Array, dtype_name

_REDUCTIONS: dict[str, type[Matrix | Condensed | Paired]] = {"matrix": Matrix, "condensed": Condensed, "paired": Paired}


@lru_cache(maxsize=1024)
def has_kernel(program: Program) -> bool:
    """A kernel only compares rows of integers. Array code can also subtract them, with no rounding."""
    if program.storage_dtype == program.compute_dtype or "float" in program.storage_dtype:
        return True
    return not any(n.op == "subtract" and X in n.args for n in walk(program.outputs))


def has_backward_kernel(operation: Operation) -> bool:
    if operation.wanted:  # its backward pass is a second derivative
        return False
    if operation.folding and not _may_need_measure_gradients(operation):
        return True
    return can_pull_back(_against_cotangent(operation.program) if operation.kind == "rows" else operation.program)


def _may_need_measure_gradients(operation: Operation) -> bool:
    """Not if the measure reads only integers and plain numbers."""
    program = operation.program
    return "float" in program.storage_dtype or bool({"column_operands", *program.scalar_names} & {*operation.operands})


def run_kernel(
    backend: Backend, operation: Operation, arrays: Sequence[Array], out: Array | None = None
) -> list[Array]:
    """The outputs, in C order. The first may have been written to `out`."""
    outputs = operation.outputs(arrays)
    is_empty = not all(array.size for array in arrays)
    is_forward_fold = operation.folding and not operation.wanted  # a fold of no terms need not be 0
    if is_empty and not is_forward_fold:
        return [backend.xp.zeros(shape, dtype=dtype) for shape, dtype in outputs]
    for name, array in zip(operation.operands, arrays):
        if name not in ROW_OPERANDS and math.prod(array.shape[:-2]) > 1:
            axis = next(axis for axis, size in enumerate(array.shape) if size > 1)
            return _one_batch_at_a_time(backend, operation, arrays, axis)
    job = _kernel_job(backend, operation.job(backend.xp, arrays))
    folded = _kernel_fold(backend, operation.folded(backend.xp, arrays))
    if operation.wanted:
        results = _backward(backend, operation, job, folded, *arrays[-2:])
    else:
        results = operation.run(backend, job, folded, out)
    return [_fitted(backend, result, *output) for result, output in zip(results, outputs)]


def _one_batch_at_a_time(backend: Backend, operation: Operation, arrays: Sequence[Array], axis: int) -> list[Array]:
    """A kernel takes one value of each scalar and one matrix of values, but `vmap` may give many."""

    def batch(array: Array, k: int) -> Array:
        return array if array.shape[axis] == 1 else array[(slice(None),) * axis + (slice(k, k + 1),)]

    count = operation.batch_shape(arrays)[axis]
    results = zip(*(run_kernel(backend, operation, [batch(array, k) for array in arrays]) for k in range(count)))
    joined = (backend.xp.concat(parts, axis=axis) for parts in results)
    return [_fitted(backend, result, *output) for result, output in zip(joined, operation.outputs(arrays))]


def _fitted(backend: Backend, result: Array, shape: Shape, dtype: str) -> Array:
    """In an output's shape and dtype. A gradient is summed over the axes along which its operand was broadcast."""
    if result.size != math.prod(shape):
        result = result.sum(axis=tuple(axis for axis, size in enumerate(shape) if size == 1))
    return backend.contiguous(result.reshape(shape), dtype)


def _kernel_job(backend: Backend, job: Job) -> Job:
    """With arrays in C order, and scalars as numbers."""
    arrays = [array for array in (*job.x, *job.y, job.column_operands) if array is not None]
    has_only_numbers = all(isinstance(value, float | int) for value in job.scalars.values())
    if has_only_numbers and all(array.flags.c_contiguous for array in arrays):
        return job

    def contiguous(array: Array | None) -> Array | None:
        return None if array is None else backend.contiguous(array, dtype_name(array))

    x = Rows(*map(contiguous, job.x))
    y = x if job.y is job.x else Rows(*map(contiguous, job.y))
    scalars = {name: value if isinstance(value, float | int) else value.item() for name, value in job.scalars.items()}
    return job._replace(x=x, y=y, column_operands=contiguous(job.column_operands), scalars=scalars)


def _kernel_fold(backend: Backend, folded: Folded | None) -> Folded | None:
    """With arrays in C order, and with no batch axes."""
    if folded and folded.order is not None:
        folded.order = backend.contiguous(folded.order, "int64")
    if folded and (values := folded.values) is not None:
        folded.values = backend.contiguous(values.reshape(values.shape[-2:]), dtype_name(values))
    return folded


def _backward(
    backend: Backend, operation: Operation, job: Job, folded: Folded | None, result: Array, cotangent: Array
) -> list[Array]:
    names = operation.wanted
    is_self_join = job.y is job.x and operation.kind != "rows"
    wanted = Wanted(
        x="x" in names,
        y="y" in names or (is_self_join and "x" in names),
        column_operands="column_operands" in names,
        scalars=tuple(name for name in operation.scalar_operands if name in names),
    )
    of_values = None
    if folded:
        gradients, of_values = pull_back_fold(backend, job, folded, result, cotangent, wanted, "values" in names)
    elif operation.kind == "rows":
        gradients = _pull_back_rows(backend, job, cotangent, wanted)
    else:
        result = backend.contiguous(result, dtype_name(result))
        gradients = pull_back(backend, job, _REDUCTIONS[operation.kind], result, cotangent, wanted)
    named = {"x": gradients.x, "y": gradients.y, "column_operands": gradients.column_operands, **gradients.scalars}
    named["values"] = of_values
    if is_self_join and gradients.y is not None:
        named["x"] = gradients.x + gradients.y
    return [named[name] for name in names]


@lru_cache(maxsize=256)
def _against_cotangent(program: Program) -> Program:
    """The dot product of a mapped row with y. When y is the row's cotangent, its gradient is the row's."""
    mapped, cotangent = Symbol(program.outputs[0]), Symbol(Y)
    # A column that has no effect may be NaN, as one of weight 0 may.
    term = Symbolic(program.compute_dtype).where(cotangent == 0, 0, mapped * cotangent)
    return program.with_outputs(node("sum", term.node))


def _pull_back_rows(backend: Backend, job: Job, cotangent: Array, wanted: Wanted) -> Gradients:
    y = Rows(backend.contiguous(cotangent, job.program.storage_dtype))
    job = job._replace(program=_against_cotangent(job.program), y=y, is_symmetric=False)
    products = backend.run(job, Paired())
    return pull_back(backend, job, Paired, products, backend.xp.ones_like(products), wanted)
