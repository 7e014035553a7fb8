"""What a measure's `fit` is given: the reference's summary and columns, and ways to read its options."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpuprox._inputs.arrays import is_table
from gpuprox._messages import listed
from gpuprox._types import Array, widest_float

if TYPE_CHECKING:
    from gpuprox._backends.dispatch import Route
    from gpuprox._inputs.tables import Schema


class Context:
    def __init__(self, route: Route, real: str, width: int, schema: Schema | None, summary: Callable[[], Any]) -> None:
        self.route, self.xp, self.device, self.summary = route, route.engine.xp, route.engine.device, summary
        self.real, self.wide = getattr(self.xp, real), widest_float(self.xp, self.device)
        self.named = schema is not None
        self.names: Sequence[Any] = schema.names if schema else range(width)
        self.kinds = [column.kind for column in schema.columns] if schema else ["numeric"] * width
        self.ranges = [column.declared_range for column in schema.columns] if schema else [None] * width

    def holds(self, flag: Array) -> bool:
        """Whether a check finds a fault. Under `jit` none can be read."""
        return self.route.engine.eager and bool(flag)

    def operand(self, value: Any, argument: str) -> Array:
        """An option as an array on the data's device. A square table is matched by column name."""
        if is_table(value) and self.named:
            from gpuprox._inputs.tables import as_frame

            given = as_frame(value, argument).columns
            order = self.by_column({name: k for k, name in enumerate(given)}, argument, [0] * len(self.names))
            matrix = self.route.operand(value, argument)
            order = self.xp.asarray(order, device=self.device)
            return (
                self.xp.take(self.xp.take(matrix, order, axis=0), order, axis=1) if len(given) == len(order) else matrix
            )
        return self.route.operand(value, argument)

    def by_column(self, given: Any, argument: str, defaults: Sequence[Any]) -> list[Any]:
        """A value for each column: from a mapping by name or position, or from a sequence."""
        if given is None:
            return list(defaults)
        if not hasattr(given, "items"):
            if isinstance(given, str) or not hasattr(given, "shape" if not hasattr(given, "__len__") else "__len__"):
                raise TypeError(f"{argument} must be a mapping from columns or a sequence, got {given!r}")
            given = list(given)
            if len(given) != len(defaults):
                raise ValueError(
                    f"{argument} must have one entry for each of {len(defaults)} columns, got {len(given)}"
                )
            return given
        places = {k: k for k in range(len(defaults))} | {name: k for k, name in enumerate(self.names)}
        if unknown := [key for key, _ in given.items() if key not in places]:
            raise ValueError(
                f"{argument} names {listed('column', unknown)}, but the data has {listed('column', self.names)}"
            )
        chosen = {places[key]: value for key, value in given.items()}
        return [chosen.get(k, default) for k, default in enumerate(defaults)]

    def per_column(self, given: Any, argument: str, default: float = float("nan")) -> Array:
        """A number for each column, as a vector on the data's device."""
        if is_table(given):
            raise TypeError(f"{argument} must be a mapping from columns or a vector, got a table")
        if isinstance(given, Mapping) or (self.named and hasattr(given, "items")):
            given = self.by_column(given, argument, [default] * len(self.names))
        vector = self.operand(given, argument)
        if tuple(vector.shape) != (len(self.names),):
            raise ValueError(
                f"{argument} needs a number for each of {len(self.names)} columns, got shape {tuple(vector.shape)}"
            )
        return vector
