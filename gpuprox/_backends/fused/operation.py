"""A job as a framework sees it: a function from arrays to arrays, and a description of it that holds no array."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.folds import FOLDS, Folded
from gpuprox._compiler.graph import Node, node, walk
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Condensed, Matrix, Nearest, Paired
from gpuprox._inputs.limits import Limits
from gpuprox._types import Array, Namespace, broadcast_shapes, dtype_name

# The first five are reductions. The last two are `map_rows`, giving new values or statistics.
Kind = Literal["matrix", "condensed", "paired", "nearest", "fold", "rows", "stats"]
Shape = tuple[int, ...]

ROW_OPERANDS = ("x", "x_stats", "y", "y_stats", "column_operands")
FOLD_OPERANDS = ("values", "order")  # the order is a column


class Folding(NamedTuple):
    """A `Folded` without its arrays."""

    name: str
    transform: Program
    sizes: tuple[int, ...] | None


class Operation(NamedTuple):
    """Its arrays are the `operands`, in order. All have the same number of batch axes, which broadcast.

    With `wanted`, it is the backward pass: it also takes the result and its cotangent, and gives those gradients.
    """

    kind: Kind
    program: Program
    # From `ROW_OPERANDS`, with no "y" if that is x, and from `FOLD_OPERANDS`. Then scalars, of shape (..., 1, 1).
    operands: tuple[str, ...]
    numbers: tuple[tuple[str, float], ...]  # the scalars that are not arrays
    limits: Limits
    is_symmetric: bool = False
    diagonal: int | None = None
    k: int = 0
    folding: Folding | None = None
    wanted: tuple[str, ...] = ()

    @staticmethod
    def of(
        xp: Namespace, job: Job, kind: Kind, k: int = 0, folded: Folded | None = None
    ) -> tuple[Operation, list[Array]]:
        """The operation that runs a job, and its arrays."""
        y = Rows(None) if job.y is job.x else job.y
        arrays = {name: a for name, a in zip(ROW_OPERANDS, (*job.x, *y, job.column_operands)) if a is not None}
        scalar_names, folding = job.program.scalar_names, None
        if folded:
            folding = Folding(folded.fold.name, job.program.with_outputs(folded.transform), folded.sizes)
            scalar_names = scalar_names + folding.transform.scalar_names
            if folded.values is not None:
                arrays["values"] = folded.values
            if folded.order is not None:
                arrays["order"] = folded.order[:, None]
        numbers = []
        for name in scalar_names:
            value = job.scalars[name]
            if isinstance(value, float | int):
                numbers.append((name, value))
            else:
                arrays[name] = xp.astype(value, getattr(xp, job.program.compute_dtype))
        settings = job.limits.unreported, job.is_symmetric, job.diagonal, k, folding
        operation = Operation(kind, job.program, tuple(arrays), tuple(numbers), *settings)
        ndim = max(array.ndim for array in arrays.values())
        aligned = [a if a.ndim == ndim else a[(None,) * (ndim - a.ndim)] for a in arrays.values()]
        return operation, aligned

    def backward(self, is_wanted: Sequence[bool]) -> Operation:
        return self._replace(wanted=tuple(name for name, wanted in zip(self.operands, is_wanted) if wanted))

    def forward(self) -> Operation:
        return self._replace(wanted=())

    @property
    def wanted_places(self) -> list[int]:
        return [self.operands.index(name) for name in self.wanted]

    @property
    def scalar_operands(self) -> list[str]:
        return [name for name in self.operands if name not in (*ROW_OPERANDS, *FOLD_OPERANDS)]

    def batch_shape(self, arrays: Sequence[Array]) -> Shape:
        if arrays[0].ndim == 2:
            return ()
        return broadcast_shapes(*(array.shape[:-2] for array in arrays[: len(self.operands)]))

    def outputs(self, arrays: Sequence[Array]) -> list[tuple[Shape, str]]:
        """The shape and dtype of each."""
        if self.wanted:
            return [(tuple(arrays[place].shape), dtype_name(arrays[place])) for place in self.wanted_places]
        named = dict(zip(self.operands, arrays))
        n, width = named["x"].shape[-2:]
        m = named.get("y", named["x"]).shape[-2]
        if self.folding:
            groups = 1 if self.folding.sizes is None else len(self.folding.sizes)
            columns = named["values"].shape[-1] if "values" in named else 1
            return [((*self.batch_shape(arrays), groups, columns, n), self.program.compute_dtype)]
        sizes = {
            "matrix": (n, m),
            "condensed": (n * (n - 1) // 2,),
            "paired": (n,),
            "nearest": (n, self.k),
            "rows": (n, width),
            "stats": (n, len(self.program.outputs)),
        }
        shape = (*self.batch_shape(arrays), *sizes[self.kind])
        values = shape, self.program.result_dtype
        return [values, (shape, "int64")] if self.kind == "nearest" else [values]

    def job(self, xp: Namespace, arrays: Sequence[Array]) -> Job:
        named = dict(zip(self.operands, arrays))
        x = Rows(named["x"], named.get("x_stats"))
        y = Rows(named["y"], named.get("y_stats")) if "y" in named else x
        scalars = dict(self.numbers) | {name: named[name] for name in self.scalar_operands}
        operands = named.get("column_operands")
        job = Job(self.program, x, y, operands, scalars, self.limits, self.is_symmetric, self.diagonal)
        batch_shape = self.batch_shape(arrays)
        if job.batch_shape == batch_shape:
            return job
        # A backend takes its batch axes from the rows alone.
        spread = Rows(*(None if a is None else xp.broadcast_to(a, (*batch_shape, *a.shape[-2:])) for a in x))
        return job._replace(x=spread, y=spread if y is x else y)

    def folded(self, xp: Namespace, arrays: Sequence[Array]) -> Folded | None:
        if self.folding is None:
            return None
        named = dict(zip(self.operands, arrays))
        name, transform, sizes = self.folding
        order = xp.reshape(named["order"], (-1,)) if "order" in named else None
        return Folded(FOLDS[name], transform.outputs[0], order, sizes, named.get("values"))

    def run(self, backend: Backend, job: Job, folded: Folded | None, out: Array | None = None) -> list[Array]:
        """The forward pass. A matrix, whole or condensed, is written to `out` if that is given."""
        if folded:
            return [backend.run(job, folded)]
        match self.kind:
            case "matrix":
                return [backend.run(job, Matrix(out))]
            case "condensed":
                return [backend.run(job, Condensed(out))]
            case "paired":
                return [backend.run(job, Paired())]
            case "rows":
                return [backend.map_rows(job).values]
            case "stats":
                return [backend.map_rows(job).stats]
        best = backend.top_k((*job.batch_shape, job.x.count), self.k, self.program.result_dtype)
        backend.run(job, Nearest(best))
        return list(best.result())

    def batched(self, xp: Namespace, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
        """The rule for `vmap`: the mapped axis becomes the first batch axis, of the arrays and of the outputs."""
        leading, size = with_leading_axis(xp, arrays, axes)
        # Each batch has its own gradient, even of an operand that they share.
        for place in (*self.wanted_places, *range(len(self.operands), len(arrays))):
            leading[place] = xp.broadcast_to(leading[place], (size, *leading[place].shape[1:]))
        return leading


def with_leading_axis(xp: Namespace, arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[list[Array], int]:
    """The arrays with their mapped axis first, or else a new axis of length 1. Also the length of the mapped axis."""
    size = next(array.shape[axis] for array, axis in zip(arrays, axes) if axis is not None)
    return [_with_axis_first(xp, array, axis) for array, axis in zip(arrays, axes)], size


def _with_axis_first(xp: Namespace, array: Array, axis: int | None) -> Array:
    if axis is None:
        return array[None]
    # PyTorch's `moveaxis` fails within another `vmap`.
    return xp.permute_dims(array, (axis, *(other for other in range(array.ndim) if other != axis)))


def _described(program: Program) -> tuple[Any, ...]:
    places = {current: place for place, current in enumerate(walk(program.outputs))}
    nodes = [(current.op, current.value, [places[arg] for arg in current.args]) for current in places]
    outputs = [places[output] for output in program.outputs]
    return nodes, outputs, (program.compute_dtype, program.storage_dtype, program.result_dtype)


def _program_of(description: tuple[Any, ...]) -> Program:
    described, outputs, dtypes = description
    nodes: list[Node] = []
    for op, value, args in described:
        nodes.append(node(op, *(nodes[place] for place in args), value=value))
    return Program([nodes[place] for place in outputs], *dtypes)


@lru_cache(maxsize=1024)
def to_text(operation: Operation) -> str:
    """The whole description as JSON, so that a saved or cached graph means the same in any process."""
    return json.dumps(operation._asdict(), default=_described)


@lru_cache(maxsize=1024)
def from_text(text: str) -> Operation:
    fields = {name: _as_tuples(value) for name, value in json.loads(text).items()}
    fields["program"] = _program_of(fields["program"])
    fields["limits"] = Limits(*fields["limits"])
    if fields.get("folding"):
        name, transform, sizes = fields["folding"]
        fields["folding"] = Folding(name, _program_of(transform), sizes)
    return Operation(**fields)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
