"""Variables, as the columns of a matrix, and the setting in which a statistic measures them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.dispatch import choose_route
from gpuprox._backends.routes import Route
from gpuprox._inputs.arrays import detached, is_sparse
from gpuprox._inputs.door import read_data
from gpuprox._inputs.limits import Limits, Share, progress_bar
from gpuprox._messages import listed, warn
from gpuprox._numerics.missing import may_have_nan
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace, bool_as_uint8, result_dtype, widest_float

_DENSE_BYTES_PER_VALUE = 8
_SHUFFLE_BYTES_PER_VALUE = 48  # its keys, two orders and the copies that they gather


class Columns(NamedTuple):
    """Some variables of one argument, with samples along the last axis but one. Sparse values are in CSC form."""

    values: Array
    names: Sequence[Any]
    argument: str
    is_vector: bool = False
    table: Any = None
    is_categorical: Sequence[bool] | None = None
    offset: int = 0  # of its first column, in the whole argument
    shuffle: Callable[[Array, int], Array] | None = None  # applied to the values and offset of a block as it is read

    def __call__(self, start: int, stop: int) -> Columns:
        """A block of the columns."""
        stop = min(stop, self.count)
        if stop - start == self.count:
            return self
        return self._replace(
            values=self.values[:, start:stop] if is_sparse(self.values) else self.values[..., start:stop],
            names=self.names[start:stop],
            is_categorical=None if self.is_categorical is None else self.is_categorical[start:stop],
            offset=self.offset + start,
        )

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.values.shape[-1]

    @property
    def row_count(self) -> int:
        return self.values.shape[-2]

    @property
    def values_per_column(self) -> int:
        """In all the batches."""
        return math.prod(self.values.shape[:-1])

    @property
    def loading_bytes(self) -> int:
        """What `loaded` takes for each value."""
        if self.shuffle:
            return _SHUFFLE_BYTES_PER_VALUE
        return _DENSE_BYTES_PER_VALUE if is_sparse(self.values) else 0

    def loaded(self, xp: Namespace) -> Columns:
        """With values that are dense, and shuffled if they are to be. Only for a block that is known to fit."""
        if not (self.shuffle or is_sparse(self.values)):
            return self
        values = bool_as_uint8(xp, self.values.toarray()) if is_sparse(self.values) else self.values
        if self.shuffle:
            values = self.shuffle(values, self.offset)
        return self._replace(values=values, shuffle=None)


class Setting(NamedTuple):
    """What a statistic needs besides its columns."""

    route: Route
    result_dtype: str
    omits_missing: bool
    limits: Limits
    names: Sequence[Any] = ()  # of the columns, for messages
    # By argument and place, the names of columns whose labels seldom repeat. None if no warning of them is wanted.
    doubtful_labels: dict[str, dict[int, Any]] | None = None

    @property
    def backend(self) -> Backend:
        return self.route.backend

    @property
    def xp(self) -> Namespace:
        return self.route.backend.xp

    @property
    def widest_float(self) -> Any:
        return widest_float(self.xp, self.backend.device)

    @property
    def unreported(self) -> Setting:
        """For work on the side, which does not count as progress."""
        return self._replace(limits=self.limits.unreported) if self.limits.on_progress else self

    def bytes_for(self, share: float) -> float:
        """A share of `memory`. There is no limit for a backend that plans its own memory, as a compiler does."""
        return math.inf if math.isinf(self.backend.block_bytes(self.limits)) else self.limits.bytes_for(share)

    def with_workspace(self, wanted: float) -> Setting:
        """With `memory` raised towards this many bytes, if the backend allows more than the default."""
        allowed = int(self.backend.workspace_bytes(self.limits, wanted, share=1))
        return self._replace(limits=self.limits._replace(memory=allowed)) if allowed > self.limits.memory else self

    def as_result(self, values: Array) -> Array:
        return self.xp.astype(values, getattr(self.xp, self.result_dtype), copy=False)

    def indices(self, places: np.ndarray) -> Array:
        """Whole numbers from the host, as the backend's indices."""
        return self.xp.asarray(places.copy(), dtype=self.backend.index_dtype, device=self.backend.device)


def read_columns(value: Any, argument: str, reads: str = "numbers") -> Columns:
    """With `reads` "labels", text and categories become codes. With that or "order", no gradient is kept."""
    data = read_data(value, argument, vector="column", reads=reads)
    array = data.array if reads == "numbers" else detached(data.array)
    return Columns(array, data.names, argument, data.is_vector, data.table, data.is_categorical)


def distinct(x: Columns, y: Columns) -> list[Columns]:
    """Both sides, or the one. `y` is the same object as `x` when a call has no `Y`."""
    return [x] if y is x else [x, y]


def batch_count(x: Columns, y: Columns) -> int:
    if x.values.ndim == y.values.ndim == 2:
        return 1
    return max(1, math.prod(np.broadcast_shapes(x.values.shape[:-2], y.values.shape[:-2])))


def loaded_blocks(setting: Setting, columns: Columns, bytes_per_value: float) -> Iterable[Columns]:
    """Dense blocks of the columns, for a step whose temporaries take this much."""
    column_bytes = (bytes_per_value + columns.loading_bytes) * max(1, columns.values_per_column)
    max_columns = setting.bytes_for(Share.SCRATCH) / column_bytes
    if columns.count <= max_columns:
        return [columns.loaded(setting.xp)]
    return (columns(*block).loaded(setting.xp) for block in blocks_of(columns.count, max_columns))


def has_rows_to_omit(setting: Setting, x: Columns, y: Columns) -> bool:
    return setting.omits_missing and any(may_have_nan(setting.backend, side.values) for side in distinct(x, y))


def _refuse_nan(setting: Setting, columns: Columns) -> None:
    xp = setting.xp
    if not may_have_nan(setting.backend, columns.values):
        return
    for block in loaded_blocks(setting, columns, bytes_per_value=1):
        has_nan = xp.any(xp.isnan(block.values), axis=-2)
        if setting.backend.is_true(xp.any(has_nan)):
            name = block.names[int(xp.nonzero(has_nan)[-1][0])]
            raise ValueError(f"{columns.argument} has NaN in column {name!r}, and nan_policy is 'raise': try 'omit'")


def _on_backend(route: Route, columns: Columns) -> Columns:
    if is_sparse(columns.values):
        return columns._replace(values=columns.values.tocsc())
    return columns._replace(values=bool_as_uint8(route.backend.xp, route.to_backend(columns.values)))


def to_backend(x: Columns, y: Columns, nan_policy: str, limits: Limits) -> tuple[Setting, Columns, Columns]:
    """Move columns to the backend that suits them."""
    route = choose_route({"X": x.values, "Y": y.values})
    dtype = result_dtype((x.values, y.values), route.widest_float_name)
    setting = Setting(route, dtype, nan_policy == "omit", limits, doubtful_labels={})
    sides = [_on_backend(route, side) for side in distinct(x, y)]
    if nan_policy == "raise":
        for side in sides:
            _refuse_nan(setting, side)
    return setting, sides[0], sides[-1]


@contextmanager
def running(setting: Setting, pair_count: int) -> Iterator[Setting]:
    """The scope of a call's work. It gives the setting that reports progress."""
    with (
        setting.backend.scope(setting.limits.threads),
        progress_bar(setting.limits, pair_count) as limits,
        np.errstate(all="ignore"),
    ):
        yield setting if limits is setting.limits else setting._replace(limits=limits)


def warn_of_doubtful_labels(setting: Setting) -> None:
    if setting.doubtful_labels:
        sides = setting.doubtful_labels.items()
        places = "; ".join(f"{listed('column', list(names.values()))} of {argument}" for argument, names in sides)
        warn(
            f"most values are distinct in {places}, and each whole number is taken as a label of its own, which makes "
            "unrelated columns look dependent: give bins, such as bins=10, or neighbors for mutual information, or "
            "pass true labels as categories or text"
        )


# Gives a matrix between the columns of x and y, in the result's dtype.
MatrixFunction = Callable[[Setting, Columns, Columns], Array]


def compute_matrix(
    function: MatrixFunction, x: Columns, y: Columns, nan_policy: str, limits: Limits, matrices: int = 1
) -> Array:
    """For arrays in memory. `matrices` is how many arrays of the result's size the function holds at once."""
    setting, x, y = to_backend(x, y, nan_policy, limits)
    shape = (x.count, y.count)
    pair_count = batch_count(x, y) * math.prod(shape)
    size = matrices * pair_count * (4 if setting.result_dtype == "float32" else 8)
    setting.backend.ensure_room(size, shape, "use top_pairs, or fewer columns at a time")
    with running(setting, pair_count) as setting:
        matrix = setting.route.from_backend(function(setting, x, y))
    warn_of_doubtful_labels(setting)
    return matrix
