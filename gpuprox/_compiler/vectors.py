"""Stand-ins for NumPy's vectors and scalars, so that calling a SciPy-style function of two rows yields its graph."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpuprox._compiler.captured import Captured
from gpuprox._compiler.graph import ONE, Node, constant, node
from gpuprox._compiler.simplify import as_boolean, as_number, build
from gpuprox._compiler.trace import Symbol, function_of_ufunc, refuse
from gpuprox._compiler.vector_functions import FUNCTIONS, REDUCTIONS
from gpuprox._inputs.arrays import is_array, is_series
from gpuprox._inputs.conversion import holds_numbers
from gpuprox._types import dtype_name

_SUPPORTED = "use NumPy's elementwise functions, and reductions such as sum, mean, max, min, dot and linalg.norm"
_BITWISE: dict[str, Callable[..., Any]] = {
    "bitwise_and": np.logical_and,
    "bitwise_or": np.logical_or,
    "bitwise_xor": np.logical_xor,
    "invert": np.logical_not,
}
# What NumPy does if every operand is boolean. True + True is True.
_ON_BOOLEANS: dict[str, Callable[..., Any]] = _BITWISE | {
    **dict.fromkeys(("add", "maximum", "fmax"), np.logical_or),
    **dict.fromkeys(("multiply", "minimum", "fmin"), np.logical_and),
    "absolute": np.copy,
}


class Selection(NamedTuple):
    """The columns that a vector has. `positions` is None if they depend on the rows, and `mask` if they are all."""

    positions: range | tuple[int, ...] | None
    mask: Node | None = None


def operand_node(captured: Captured, value: Any, selection: Selection | None) -> Node:
    """The node of anything that a function computes with, beside vectors of these columns."""
    if isinstance(value, Traced):
        return value.node
    if isinstance(value, list | tuple) or is_series(value):
        value = np.asarray(value)
    if isinstance(value, numbers.Real):
        return captured.scalar(value)
    if not (is_array(value) and holds_numbers(value)):
        refuse(f"a value of type {type(value).__name__}", "use real numbers, and arrays of them")
    shape = tuple(value.shape)
    if shape in ((), (1,)):
        return captured.scalar(value[0] if shape else value)
    if selection is None or selection.positions is None or shape != (len(selection.positions),):
        refuse(
            f"an array of shape {shape}",
            "an array needs one number for each column of the vector that it meets. "
            "For a quadratic form, use metric='mahalanobis' with VI",
        )
    if selection.mask is not None:  # the other columns repeat a value, which is never used
        value = value[np.searchsorted(selection.positions, np.arange(captured.width)).clip(max=shape[0] - 1)]
    return captured.column(value)


def _is_boolean(value: Any) -> bool:
    if isinstance(value, Traced):
        return value.is_boolean
    return isinstance(value, bool) or (is_array(value) and dtype_name(value) == "bool")


def _elementwise(function: Callable[..., Symbol], *args: Any) -> Traced:
    """Apply a function of symbols to traced values, numbers and constant arrays."""
    traced = [arg for arg in args if isinstance(arg, Traced)]
    selections = [arg.selection for arg in traced if arg.selection]
    if len({selection.mask for selection in selections}) > 1:
        refuse("an operation between different columns, as in u[1:] - u[:-1]", "select the same ones on both sides")
    captured = traced[0].captured
    selection = next(iter(selections), None)
    if selection is None and any(np.shape(arg) == (captured.width,) for arg in args):
        selection = Selection(range(captured.width))
    result = function(*(Symbol(operand_node(captured, arg, selection)) for arg in args))
    return Traced(captured, result.node, selection)


def _second(_: Symbol, value: Symbol) -> Symbol:
    """Under `_elementwise`, this checks that the second operand fits the first."""
    return value


class Traced(NDArrayOperatorsMixin):
    """What a SciPy-style function sees in place of a vector, or of a scalar if there is no `selection`."""

    __pandas_priority__ = 5000  # so that a series of weights leaves the operation to this class

    def __init__(self, captured: Captured, value: Node, selection: Selection | None = None) -> None:
        self.captured = captured
        self.node = value
        self.selection = selection
        self.is_boolean = value.is_boolean
        self.is_shared = False  # in NumPy it would share its memory with the data, or with another vector

    def _like(self, value: Node, selection: Selection | None) -> Traced:
        result = Traced(self.captured, value, selection)
        result.is_boolean = self.is_boolean
        return result

    def copy(self) -> Traced:
        return self._like(self.node, self.selection)

    # Shapes.

    def _positions(self, operation: str) -> range | tuple[int, ...]:
        if self.selection is None:
            raise TypeError(f"{operation} needs a vector, got a single number")
        if self.selection.positions is None:
            refuse(f"{operation} after indexing by a condition", "use its size, or a reduction")
        return self.selection.positions

    def __len__(self) -> int:
        return len(self._positions("len()"))

    @property
    def ndim(self) -> int:
        return int(self.selection is not None)

    @property
    def may_be_empty(self) -> bool:
        return self.selection is not None and self.selection.positions is None

    @property
    def size(self) -> int | Traced:
        if self.may_be_empty:
            return Traced(self.captured, ONE, self.selection).reduced("sum", 0)
        return len(self) if self.selection else 1

    @property
    def shape(self) -> tuple[int | Traced, ...]:
        return (self.size,) * self.ndim

    # Indexing.

    def __iter__(self) -> Iterator[Traced]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        if isinstance(key, Traced):
            return self._where(key)
        positions = np.asarray(self._positions("indexing"))[key]
        if positions.ndim == 0:
            return self._like(self.captured.at_column(self.node, int(positions)), None)
        if positions.ndim > 1 or not positions.size or (np.diff(positions) <= 0).any():
            refuse(f"indexing by {key!r}", "select one or more columns, in their own order and once each")
        selected = self.copy()
        if len(positions) < len(self):
            mask = self.captured.column(np.isin(np.arange(self.captured.width), positions))
            selected.selection = Selection(tuple(positions.tolist()), as_boolean(mask))
        if positions.base is not None:  # NumPy gave a view
            self.is_shared = selected.is_shared = True
        return selected

    def _where(self, condition: Traced) -> Traced:
        if not (self.selection and condition.selection and condition.is_boolean):
            refuse("indexing by a computed value", "index by a fixed position, or by a condition on the columns")
        mask = as_boolean(_elementwise(_second, self, condition).node)
        if self.selection.mask is not None:
            mask = build("logical_and", self.selection.mask, mask)
        return self._like(self.node, Selection(None, mask))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, Traced):
            refuse(f"an assignment to [{key!r}]", "use np.where")
        assigned = _elementwise(_second, self[key], value)
        self._overwrite(_choose(key, Traced(self.captured, assigned.node, self.selection), self))

    def _overwrite(self, result: Traced) -> Traced:
        if self.selection is None:  # NumPy's scalars never change, so `total += …` makes a new one
            return result
        if self.is_shared:
            refuse("writing to a row or to a sliced vector", "assign the result to a new name")
        value = _elementwise(_second, self, result).node
        self.node = as_boolean(value) if self.is_boolean else as_number(value)
        return self

    def reduced(self, op: str, identity: float) -> Traced:
        """The "sum" or the "max" over the selected columns."""
        value = as_number(self.node)
        if self.selection is None:
            return Traced(self.captured, value)
        if self.selection.mask is not None:
            value = build("where", self.selection.mask, value, constant(identity))
        return Traced(self.captured, node(op, value))

    # NumPy's protocols.

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if vars(np).get(name) != ufunc:
            refuse(f"the function {name}, which is not NumPy's", _SUPPORTED)
        if method != "__call__":
            return _call(f"{name}.{method}", *args, **options)
        (out,) = options.pop("out", (None,))
        if options:
            refuse(f"numpy.{name} with {next(iter(options))}=", "leave that out, and choose with np.where")
        if isinstance(out, Traced):
            return out._overwrite(ufunc(*args))
        if out is not None:
            refuse(f"numpy.{name} into an array, as by += or out=", "assign the result to a new name")
        if name in _ON_BOOLEANS and all(map(_is_boolean, args)):
            return _ON_BOOLEANS[name](*args)
        if name in _BITWISE:
            refuse("&, |, ^ or ~ on numbers", "compare them first, as in (u != 0) & (v != 0)")
        if function := function_of_ufunc(name):
            return _elementwise(function, *args)
        return _call(name, *args)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        return _call(f"{function.__module__}.{function.__name__}".removeprefix("numpy."), *args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a row has no attribute {name!r}")
        if name == "T":
            return self
        if name not in FUNCTIONS:
            refuse(f".{name}", _SUPPORTED)
        return partial(_call, name, self)

    def __round__(self, decimals: int = 0) -> Traced:
        return _call("round", self, decimals)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse(
            "np.array, np.asarray, a list in place of an array, or a function that converts its input",
            "compute with the rows as they are given",
        )

    def __bool__(self) -> NoReturn:
        refuse(
            "`if`, `and`, `or`, or Python's own `max` or `min`, on a value", "use np.where, &, |, np.maximum or np.max"
        )

    def __float__(self) -> NoReturn:
        refuse("float() or a function of `math`", "leave out float(), and use NumPy's function, such as np.sqrt")

    def __index__(self) -> NoReturn:
        refuse("int(), or a value used as an index", "use np.trunc or np.where")

    def __hash__(self) -> NoReturn:
        refuse("a value in a set or as a key", _SUPPORTED)


def _choose(condition: Any, if_true: Any, if_false: Any) -> Traced:
    chosen = _elementwise(lambda *args: Symbol(build("where", *(a.node for a in args))), condition, if_true, if_false)
    chosen.is_boolean = _is_boolean(if_true) and _is_boolean(if_false)
    return chosen


_FUNCTIONS: dict[str, Callable[..., Any]] = FUNCTIONS | {"where": _choose, "copy": Traced.copy}
_signature = cache(inspect.signature)


def _call(name: str, *args: Any, **options: Any) -> Any:
    if name not in _FUNCTIONS:
        refuse(f"numpy.{name}", _SUPPORTED)
    if name in REDUCTIONS and options.get("axis") in (None, 0, -1):
        options.pop("axis", None)
    try:
        _signature(_FUNCTIONS[name]).bind(*args, **options)
    except TypeError as error:
        refuse(f"numpy.{name} with these arguments", str(error))
    return _FUNCTIONS[name](*args, **options)
