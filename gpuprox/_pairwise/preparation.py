"""Check rows, and turn them into what a fitted measure's programs read."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from gpuprox._backends.base import NanWatch
from gpuprox._backends.job import Csr, Rows
from gpuprox._backends.routes import Route
from gpuprox._compiler.compose import Dtypes
from gpuprox._compiler.reductions import Paired
from gpuprox._inputs.arrays import detached
from gpuprox._inputs.door import Data
from gpuprox._inputs.integers import LARGEST_EXACT_INTEGER, ROUNDED_INTEGERS, exceeds_float64
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.options import OptionError, Request
from gpuprox._inputs.sparse import as_csr
from gpuprox._messages import columns_where, warn
from gpuprox._numerics import bits
from gpuprox._numerics.exact import difference, distant_origin, harmless_origin
from gpuprox._numerics.products import reproducible_product
from gpuprox._numerics.ranks import average_ranks
from gpuprox._pairwise.fitting import Fit
from gpuprox._pairwise.row_warnings import RowWarnings
from gpuprox._ranges import blocks_or_empty
from gpuprox._types import Array, dtype_name
from gpuprox.measure import call_hook, keywords_of

_BYTES_PER_NUMBER = 256  # of a block that is checked or encoded: its temporaries, on a few threads at once
_UNCHECKED_BLOCKS = 2  # are searched for undefined rows together, so that the host waits for a GPU once for x and y


def to_storage(request: Request, route: Route, dtypes: Dtypes, array: Array) -> Array:
    """A caller's array as one of the route's. If either side of a call is sparse, both become CSR matrices."""
    if not dtypes.sparse:
        return route.to_backend(array)
    if "sparse" not in request.measure.accepts:
        name = request.measure.name
        raise OptionError(f"{name} does not take sparse rows: make them dense, or choose another metric")
    if request.bits:
        raise OptionError("bits describes packed dense rows: leave it out for sparse ones")
    matrix = as_csr(array)
    if request.measure.reads != "presence" and exceeds_float64(route.backend.xp, matrix.data):
        raise ValueError("sparse rows are read as floats, which cannot hold these integers: make them dense")
    return matrix


def integer_origin(fit: Fit, reference: Array, data: Data) -> Array | None:
    """An offset to subtract from integers that are too large for the float. Only shift-invariant measures allow it."""
    may_be_too_large = fit.dtypes.rounds_integers or "int64" in dtype_name(reference)
    if not may_be_too_large or "int" in fit.dtypes.storage:
        return None
    measure = fit.measure
    subtracts_plain_rows = measure.reads == "numbers" and not measure.encode and not fit.dtypes.sparse
    if not (subtracts_plain_rows and "common_shift" in measure.invariances):
        return None
    xp = fit.route.storage.xp
    if fit.dtypes.rounds_integers:  # either side may hold them
        return harmless_origin(xp, reference)
    origin = distant_origin(xp, reference)
    if origin is None:
        return None
    spans = difference(xp, xp.max(reference, axis=-2, keepdims=True), origin)
    if fit.route.storage.is_true(xp.any(is_too_wide := spans > LARGEST_EXACT_INTEGER)):
        columns = columns_where(xp, is_too_wide, data.names)
        warn(
            f"{data.argument} has integers more than 2^53 apart in {columns}, so close ones may be rounded together: "
            "measure each group of close rows by itself, or convert to float64 to accept that"
        )
    return fit.route.upload(origin)


class Preparer:
    """Prepares dense rows for one call. It owns the call's warnings about rows."""

    def __init__(self, fit: Fit, origin: Array | None, limits: Limits) -> None:
        self.integer_origin = origin
        self.fit = fit
        self.measure = fit.measure
        self.backend = fit.backend
        self.xp = fit.backend.xp
        self.limits = limits
        self.warnings = RowWarnings()
        self._watch: NanWatch | None = None
        self._unchecked: list[Callable[[], None]] = []  # each warns of one block's undefined rows

    def prepare(self, array: Array, argument: str, first_row: int = 0) -> Rows:
        """`array` is on the backend, and starts at this row of the argument."""
        fit, backend, programs = self.fit, self.backend, self.fit.programs
        if fit.request.bits:
            self._check_packed(array, fit.request.bits, argument, first_row)
        if fit.request.nan_policy == "raise" and backend.can_read_values:
            self._refuse_nan(array, argument, first_row)
        if self.measure.check and backend.can_read_values:
            self._check_domain(array, argument, first_row)
        values = self._stored_values(array)
        rows = Rows(values if backend.can_read_values else self._nan_if_refused(values, array, argument))
        may_warn = self.measure.undefined and backend.can_read_values and rows.count
        if programs.prepare and may_warn:
            self._watch = self._watch or backend.nan_watch()
            rows = self._watch.map_rows(fit.job(programs.prepare, rows, rows, self.limits))
        elif programs.prepare:
            rows = backend.map_rows(fit.job(programs.prepare, rows, rows, self.limits))
        if programs.row_stat:
            rows = backend.map_rows(fit.job(programs.row_stat, rows, rows, self.limits))
            if fit.dtypes.packed and "float" in dtype_name(array):
                rows.stats[self._has_nan(array)] = math.nan
        if may_warn:
            self._unchecked.append(partial(self._warn_of_undefined, rows, array, argument, first_row))
        if len(self._unchecked) == _UNCHECKED_BLOCKS:
            self._check_for_undefined()
        return rows

    def emit_warnings(self) -> None:
        if self._unchecked:
            with self.fit.route.scope(self.limits.threads):
                self._check_for_undefined()
        self.warnings.emit()

    def _blocks(self, array: Array) -> Iterator[tuple[int, Array]]:
        """Blocks that are small enough for array operations, each with its first row."""
        count = array.shape[-2]
        row_numbers = math.prod(array.shape[:-2]) * max(self.fit.width, array.shape[-1])
        size = self.backend.block_bytes(self.limits) / (_BYTES_PER_NUMBER * max(1, row_numbers))
        for start, stop in blocks_or_empty(count, size):
            yield start, array if stop - start == count else array[..., start:stop, :]

    # Checks.

    def _check_packed(self, array: Array, bit_count: int, argument: str, first_row: int) -> None:
        bits.check_packed(array, bit_count, argument)
        if bit_count % 8 and self.backend.can_read_values:
            message = (
                f"set bits past the first {bit_count} are ignored, and suggest bitorder='little' or too low a count: "
                "pack with np.packbits' default order, or raise bits"
            )
            has_padding = (array[..., -1] & (255 >> bit_count % 8)) != 0
            self.warnings.add(message, UserWarning, argument, first_row, self.xp, has_padding)

    def _counted_blocks(self, array: Array) -> Iterator[tuple[int, Array]]:
        """As the checks should see them. Packed bytes have nothing to check."""
        for start, block in self._blocks(array):
            yield start, block if self.fit.request.bits else self._only_counted(block)

    def _has_nan(self, array: Array) -> Array:
        xp = self.xp
        return xp.concat([xp.any(xp.isnan(block), axis=-1) for _, block in self._counted_blocks(array)], axis=-1)

    def _refuse_nan(self, array: Array, argument: str, first_row: int) -> None:
        rows_with_nan = self.xp.nonzero(self._has_nan(array))[-1]
        if rows_with_nan.shape[0]:
            row = first_row + int(rows_with_nan[0])
            raise ValueError(f"{argument} has NaN in row {row}, and nan_policy is 'raise': use 'omit' or 'propagate'")

    def _check_domain(self, array: Array, argument: str, first_row: int) -> None:
        for start, block in self._counted_blocks(array):
            with np.errstate(all="ignore"):
                warnings = self._call_check(block, argument, self._raise_if_any) or []
            for message, mask in [warnings] if isinstance(warnings, tuple) else warnings:
                self.warnings.add(message, UserWarning, argument, first_row + start, self.xp, mask)

    def _call_check(self, rows: Array, argument: str, refuse: Callable[[Array, str], None]) -> Any:
        assert self.measure.check
        return call_hook(self.measure.check, self.fit.fitted | {"refuse": refuse}, self.xp, rows, argument)

    def _raise_if_any(self, is_bad: Array, message: str) -> None:
        if bool(self.xp.any(is_bad)):
            raise ValueError(message)

    def _nan_if_refused(self, values: Array, array: Array, argument: str) -> Array:
        """Under `jit`: the stored values, with NaN in each row for which the fit or the check would have raised."""
        masks = [] if self.fit.is_refused is None else [self.fit.is_refused]
        if self.measure.check and "refuse" in keywords_of(self.measure.check):
            self._call_check(self._only_counted(array), argument, lambda is_bad, _: masks.append(is_bad[..., None]))
        if not masks or "float" not in dtype_name(values):
            return values
        return self.xp.where(reduce(operator.or_, masks), math.nan, values)

    def _check_for_undefined(self) -> None:
        if self._watch is None or self._watch.saw_nan():
            for warn_of_block in self._unchecked:
                warn_of_block()
        self._watch = None
        self._unchecked.clear()

    def _warn_of_undefined(self, rows: Rows, array: Array, argument: str, first_row: int) -> None:
        xp, programs = self.xp, self.fit.programs
        if programs.prepare:
            is_undefined = xp.isnan(rows.values[..., 0])
        else:
            against_itself = self.fit.job(programs.distance, rows, rows, self.limits)
            is_undefined = xp.isnan(self.backend.run(against_itself, Paired()))
        if not bool(xp.any(is_undefined)):
            return
        if not programs.omits_missing:  # NaN for a missing value is no surprise
            is_undefined = is_undefined & ~self._has_nan(array)
        message = f"{self.measure.name} is NaN for rows that {self.measure.undefined}, or infinite"
        self.warnings.add(message, RuntimeWarning, argument, first_row, xp, is_undefined)

    # Conversion.

    def _stored_values(self, array: Array) -> Array:
        """The rows in C order and in the storage dtype. They are the caller's own if nothing need change."""
        fit, measure = self.fit, self.measure
        if fit.dtypes.packed and fit.request.bits:
            return self._converted(array)
        is_recoded = measure.reads == "presence" or measure.encode or fit.dtypes.packed or fit.request.bits
        if not is_recoded and fit.counted_columns is None and self._origin(array) is None:
            return self.backend.contiguous(array, fit.dtypes.storage)
        blocks = [block for _, block in self._blocks(array)]
        converted = self.backend.map(lambda block: self._as_measured(self._converted(block)), blocks, self.limits)
        return self.backend.concat_blocks(converted, array.shape[-2], -2)

    def _origin(self, rows: Array) -> Array | None:
        """What to subtract from large integers before they become floats, if the measure allows anything."""
        if "shift" not in self.measure.invariances:
            return self.integer_origin
        may_be_too_large = dtype_name(rows) in ROUNDED_INTEGERS[self.fit.dtypes.compute] and not self.fit.dtypes.sparse
        return rows[..., :1] if may_be_too_large and not self.measure.encode else None

    def _converted(self, rows: Array) -> Array:
        xp, fit, backend = self.xp, self.fit, self.backend
        if fit.dtypes.packed:
            words = bits.packed_words(xp, rows, fit.dtypes.storage, fit.request.bits)
            return backend.contiguous(words, fit.dtypes.storage)
        if fit.request.bits:
            rows = bits.unpacked(xp, rows, fit.request.bits, backend.device)
        if (origin := self._origin(rows)) is not None:
            rows = difference(xp, rows, origin)
        if self.measure.reads == "presence":
            rows = bits.presence(xp, rows, getattr(xp, fit.dtypes.compute))
        if self.measure.encode:
            helpers = {
                "product": partial(reproducible_product, backend, limits=self.limits),
                "ranks": partial(average_ranks, backend, weights=fit.weights),
            }
            with np.errstate(all="ignore"):
                rows = call_hook(self.measure.encode, fit.fitted | helpers, xp, rows)
        return backend.contiguous(rows, fit.dtypes.storage)

    def _only_counted(self, rows: Array) -> Array:
        """A column with no weight may hold anything, even NaN, so it is set to 0."""
        if self.fit.counted_columns is None:
            return rows
        return self.xp.where(self.fit.counted_columns, rows, self.xp.zeros_like(rows[..., :1]))

    def _as_measured(self, rows: Array) -> Array:
        """As `_only_counted`, except that the derivative by a weight of 0 needs its column's values."""
        if not self.fit.has_slopes_at_zero_weight:
            return self._only_counted(rows)
        xp = self.xp
        is_harmless = xp.isfinite(rows)
        if self.fit.programs.omits_missing:
            is_harmless = is_harmless | xp.isnan(rows)
        uncounted = xp.where(is_harmless, detached(rows), xp.zeros_like(rows))
        return xp.where(self.fit.counted_columns, rows, uncounted)


class SparsePreparer(Preparer):
    """Prepares SciPy's and CuPy's CSR matrices, by treating their stored values as one long row."""

    def _counted_data(self, array: Array) -> Array:
        if self.fit.counted_columns is None:
            return array.data
        return self.xp.where(self.fit.counted_columns[0, :][array.indices], array.data, self.xp.zeros_like(array.data))

    def _has_nan(self, array: Array) -> Array:
        xp = self.xp
        is_nan = xp.astype(xp.isnan(self._counted_data(array)), self.backend.index_dtype)
        nan_before_row = xp.cumulative_sum(is_nan, include_initial=True)[array.indptr]
        return nan_before_row[1:] > nan_before_row[:-1]

    def _check_domain(self, array: Array, argument: str, first_row: int) -> None:
        self._call_check(self._counted_data(array)[None, :], argument, self._raise_if_any)

    def _stored_values(self, array: Array) -> Array:
        fit = self.fit
        if fit.programs.columns_picked:
            raise OptionError(f"{self.measure.name} picks attributes by position, so it does not take sparse rows")
        data = self._converted(self._counted_data(array)[None, :])[0]
        indices, indptr = (self.backend.contiguous(part, "int64") for part in (array.indices, array.indptr))
        return Csr(data, indices, indptr, fit.width)
