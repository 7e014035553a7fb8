"""What a measure's `fit` is given: the reference's summary and columns, and ways to read its options."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuprox._backends.routes import Route
from gpuprox._inputs.arrays import is_table
from gpuprox._inputs.door import read_data
from gpuprox._inputs.matching import by_name_or_position
from gpuprox._inputs.schema import Column, Schema
from gpuprox._messages import listed
from gpuprox._numerics.whitening import Whitener
from gpuprox._types import Array, widest_float


class FitContext:
    """All that a `fit` may know. It hides the backend, so that no measure depends on one."""

    def __init__(
        self,
        route: Route,
        compute_dtype: str,
        reference: Array,
        width: int,
        schema: Schema | None,
        summary: Callable[[], Any],
        is_whole: bool,
    ) -> None:
        self._route = route
        self._reference = reference
        self.xp = route.backend.xp
        self.device = route.backend.device
        self.compute_dtype = getattr(self.xp, compute_dtype)
        self.widest_float = widest_float(self.xp, self.device)
        self.batch_shape = tuple(reference.shape[:-2])
        self.row_count = reference.shape[-2] if is_whole else None
        """None if the reference is one block of a larger one."""
        self.summary = summary
        """Gives the sum of the measure's `summarize` over the whole reference."""
        self.has_names = schema is not None and schema.has_names
        self.names: Sequence[Any] = schema.names if schema else range(width)
        self.columns = schema.columns if schema else [Column(None)] * width
        self.is_counted = self.xp.ones((1, width), dtype=self.xp.bool, device=self.device)
        """False for a column of weight 0, which must have no effect at all."""
        self.has_slopes_at_zero_weight = False
        """Whether such a column should still be fitted if it can be, for the derivative by its weight."""
        self.is_refused: Array | None = None
        """Under `jit`, whether `refuse` would have raised."""

    def sample(self, size: int) -> Array:
        """At most this many rows of the reference, evenly spaced."""
        step = max(1, -(-self._reference.shape[-2] // size))
        return self._route.upload(self._reference[..., ::step, :])

    def is_true(self, condition: Array) -> bool:
        """Whether a condition is known to hold. Under `jit` none is."""
        return self._route.backend.is_true(condition)

    def refuse(self, is_bad: Array, message: Callable[[], str]) -> None:
        """Raise if any of a mask is true. Under `jit`, every result is NaN instead."""
        is_any_bad = self.xp.any(is_bad) if is_bad.ndim else is_bad
        if not self._route.backend.can_read_values:
            self.is_refused = is_any_bad if self.is_refused is None else self.is_refused | is_any_bad
        elif bool(is_any_bad):
            raise ValueError(message())

    def whitener(self) -> Whitener:
        return Whitener(self._route.backend, self.names)

    def operand(self, value: Any, argument: str) -> Array:
        """An option as an array on the data's device. A square table is matched by column name."""
        array = self._route.operand(value, argument)
        if not (is_table(value) and self.has_names):
            return array
        places = {name: k for k, name in enumerate(read_data(value, argument).names)}
        order = self.by_column(places, argument, [0] * len(self.names))
        if len(places) != len(order):
            return array  # for the caller to refuse its shape
        index = self.xp.asarray(order, device=self.device)
        return self.xp.take(self.xp.take(array, index, axis=0), index, axis=1)

    def by_column(self, given: Any, argument: str, defaults: Sequence[Any]) -> list[Any]:
        """A value for each column: from a mapping by name or position, or from a sequence."""
        if given is None:
            return list(defaults)
        if hasattr(given, "items"):
            return self._from_mapping(given, argument, defaults)
        if isinstance(given, str) or not (hasattr(given, "__len__") or hasattr(given, "shape")):
            raise TypeError(f"{argument} must be a mapping from columns or a sequence, got {given!r}")
        values = list(given)
        if len(values) != len(defaults):
            raise ValueError(f"{argument} must have one entry for each of {len(defaults)} columns, got {len(values)}")
        return values

    def _from_mapping(self, given: Any, argument: str, defaults: Sequence[Any]) -> list[Any]:
        values = dict(given.items())
        known = {*range(len(defaults)), *self.names}
        if unknown := [key for key in values if key not in known]:
            raise ValueError(
                f"{argument} names {listed('column', unknown)}, but the data has {listed('column', self.names)}"
            )
        return by_name_or_position(values, self.names, defaults)

    def _is_labelled_by_column(self, given: Any) -> bool:
        """A series is matched by label, unless the data's columns have no names and its labels are not theirs."""
        return hasattr(given, "items") and (self.has_names or set(given.keys()) == set(self.names))

    def per_column(self, given: Any, argument: str, default: float = float("nan")) -> Array:
        """A number for each column, as a vector on the data's device."""
        if is_table(given):
            raise TypeError(f"{argument} must be a mapping from columns or a vector, got a table")
        if isinstance(given, Mapping) or self._is_labelled_by_column(given):
            given = self.by_column(given, argument, [default] * len(self.names))
        vector = self.operand(given, argument)
        if tuple(vector.shape) != (len(self.names),):
            raise ValueError(
                f"{argument} needs a number for each of {len(self.names)} columns, got shape {tuple(vector.shape)}"
            )
        return vector
