"""The portable engine: jobs as blocks of ordinary array operations, which keep gradients and `jit`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import is_writeable_array

from gpuprox._backends.base import Found, Job, Limits, Rows, Tally, free_host_bytes, spans
from gpuprox._backends.portable.evaluate import Evaluation
from gpuprox._backends.portable.products import factors, multiplied_totals
from gpuprox._types import Array, Namespace, widest_float

_LIVE_ARRAYS = 12  # of a block's size, at the worst moment of a long term or a sort
_HOST_BLOCK_BYTES = 2**23  # larger blocks leave the cache


class Portable:
    """`eager` says that values can be read. `recompute(function, *arrays)` calls without saving for the gradient."""

    fused = False

    def __init__(
        self,
        xp: Namespace,
        device: Any,
        *,
        on_host: bool = False,
        eager: bool = True,
        gradients: bool = False,
        recompute: Callable[..., Array] | None = None,
    ) -> None:
        self.xp, self.device, self.on_host, self.eager, self.gradients = xp, device, on_host, eager, gradients
        self.recompute = recompute
        self.index = xp.__array_namespace_info__().default_dtypes(device=device)["indexing"]

    def free_bytes(self) -> float:
        return free_host_bytes() if self.on_host else math.inf

    def arange(self, *bounds: int) -> Array:
        return self.xp.arange(*bounds, dtype=self.index, device=self.device)

    def dense(self, array: Array, word: str) -> Array:
        """The array as programs read it."""
        return self.xp.astype(array, getattr(self.xp, word), copy=False)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], limits: Limits) -> Iterable[Any]:
        """The results in order, computed side by side if the engine can."""
        return map(function, items)

    def transposed(self, array: Array) -> Array:
        return array.mT

    def unsorted(self, values: Array, order: Array) -> Array:
        """Put values that follow an `argsort` back in their first places."""
        return self.xp.take_along_axis(values, self.xp.argsort(order, axis=-1, stable=False), axis=-1)

    def scope(self, threads: int | None = None) -> AbstractContextManager[Any]:
        """Where arrays for this engine's device can be made, and all work keeps to `threads`."""
        return nullcontext()

    def with_diagonal(self, block: Array, offset: int, value: float) -> Array:
        """Set the entries (i, i + offset), in place if the library allows."""
        n, m = block.shape[-2:]
        if hasattr(block, "flags"):
            places = self.arange(max(0, -offset), max(0, -offset, min(n, m - offset)))
            block[..., places, places + offset] = value
            return block
        return self.xp.where(self.arange(offset, n + offset)[:, None] == self.arange(m), value, block)

    def _room(self, job: Job, item: int) -> float:
        """How many items of this many numbers a block may hold. A compiler plans its own memory."""
        if not self.eager:
            return 2**62
        size = job.limits.memory / _LIVE_ARRAYS
        size = min(size, _HOST_BLOCK_BYTES) if self.on_host else size
        return size / (np.dtype(job.program.real).itemsize * max(1, item * math.prod(job.batch)))

    def _evaluate(self, job: Job, x: Rows, y: Rows, crossed: bool, by_product: bool = False) -> list[Array]:
        """The program's outputs for each row of x with the same row of y or, if `crossed`, with every row."""
        operands = {"x": x.values, "x_note": x.notes, "y": y.values, "y_note": y.notes}
        operands = {name: array for name, array in operands.items() if array is not None}
        if job.columns is not None:
            operands |= {f"column{k}": job.columns[..., k : k + 1, :] for k in range(job.columns.shape[-2])}
        if crossed:
            operands = {name: self.xp.expand_dims(a, axis=-2 if name[0] == "x" else -3) for name, a in operands.items()}
        shape = np.broadcast_shapes(*(operands[side].shape[:-1] for side in "xy"))

        def compute(*arrays: Array) -> list[Array]:
            real = getattr(self.xp, job.program.real)
            value = Evaluation(self, real, job.scalars, dict(zip(operands, arrays)))
            if by_product and not multiplied_totals(
                self, job.program, value, x.count + self._room(job, x.values.shape[-1])
            ):
                return []
            with np.errstate(all="ignore"):  # for libraries built on NumPy
                results = [self.xp.astype(value(output), real, copy=False) for output in job.program.outputs]
            return [
                r if r.shape[:-1] == shape else r + self.xp.zeros((*shape, 1), dtype=real, device=self.device)
                for r in results
            ]

        return (partial(self.recompute, compute) if self.recompute and crossed and not by_product else compute)(
            *operands.values()
        )

    def joined(self, parts: Iterable[Array], length: int, axis: int, out: Array | None = None) -> Array:
        """Concatenate along a negative axis, without holding all the parts where the library allows."""
        xp, parts, start = self.xp, iter(parts), 0
        for part in parts:
            if out is None:
                if part.shape[axis] == length:
                    return part
                shape = list(part.shape)
                shape[axis] = length
                if self.gradients or not self.eager or not is_writeable_array(xp.empty_like(part)):
                    return xp.concat([part, *parts], axis=axis)
                out = xp.empty(tuple(shape), dtype=part.dtype, device=self.device)
            out[(..., slice(start, start + part.shape[axis]), *[slice(None)] * (-1 - axis))] = part
            start += part.shape[axis]
        return out

    def _multiplies(self, job: Job) -> bool:
        return (
            self.gradients
            and self.eager
            and bool(factors(job.program))
            and widest_float(self.xp, self.device) != self.xp.float32
        )

    def _band(self, job: Job, x: Rows, y: Rows) -> Array:
        if self._multiplies(job) and (whole := self._evaluate(job, x, y, True, by_product=True)):
            band = whole[0][..., 0]
        else:
            ranges = spans(y.count, self._room(job, x.count * x.values.shape[-1])) or [(0, 0)]
            band = self.joined((self._evaluate(job, x, y(*span), True)[0][..., 0] for span in ranges), y.count, -1)
        if job.limits.advance:
            job.limits.advance(math.prod(band.shape))
        return band

    def _bands(self, job: Job) -> list[tuple[int, int]]:
        width = 1 if self._multiplies(job) else job.x.values.shape[-1]
        return spans(job.x.count, self._room(job, job.y.count * width)) or [(0, 0)]

    def matrix(self, job: Job, out: Array | None = None) -> Array:
        return self.joined((self._band(job, job.x(*span), job.y) for span in self._bands(job)), job.x.count, -2, out)

    def condensed(self, job: Job, out: Array | None = None) -> Array:
        n = job.x.count

        def upper(start: int, stop: int) -> Array:
            band = self._band(job, job.x(start, stop), job.y(start, n))
            kept = np.flatnonzero(np.arange(stop - start)[:, None] < np.arange(n - start))
            flat = self.xp.reshape(band, (*job.batch, (stop - start) * (n - start)))
            return self.xp.take(flat, self.xp.asarray(kept, dtype=self.index, device=self.device), axis=-1)

        return self.joined((upper(*span) for span in self._bands(job)), n * (n - 1) // 2, -1, out)

    def _listed(self, job: Job, rows: Callable[[int, int], tuple[Rows, Rows]], count: int) -> Array:
        """The first output, for a list of pairs."""
        ranges = spans(count, self._room(job, job.x.values.shape[-1])) or [(0, 0)]
        return self.joined((self._evaluate(job, *rows(*span), False)[0] for span in ranges), count, -2)

    def pairs(self, job: Job, i: Array | None = None, j: Array | None = None) -> Array:
        """Row i[p] of x against row j[p] of y, for each p. With no list, p itself."""

        def chosen(rows: Rows, index: Array | None, start: int, stop: int) -> Rows:
            if index is None:
                return rows(start, stop)
            return Rows(*(None if part is None else self.xp.take(part, index[start:stop], axis=-2) for part in rows))

        count = job.x.count if i is None else i.shape[0]
        return self._listed(job, lambda *span: (chosen(job.x, i, *span), chosen(job.y, j, *span)), count)[..., 0]

    def rows(self, job: Job) -> Rows:
        """Map the rows of x to new values, or to a note."""
        result = self._listed(job, lambda *span: (job.x(*span), job.x(*span)), job.x.count)
        return Rows(result) if job.program.outputs[0].wide else Rows(job.x.values, result)

    def _searched(self, job: Job, skip: int | None) -> Iterator[tuple[int, Array]]:
        """Bands of the matrix, with NaN for the pairs to skip."""
        for start, stop in spans(job.x.count, self._room(job, job.y.count)) or [(0, 0)]:
            band = self.matrix(job._replace(x=job.x(start, stop), mirrored=False))
            if skip is not None:
                own = self.arange(start + skip, stop + skip)[:, None] == self.arange(job.y.count)
                band = self.xp.where(own, math.nan, band)
            yield start, band

    def nearest(self, job: Job, k: int, skip: int | None) -> tuple[Array, Array]:
        """Each row's k nearest, in order. An empty place has the distance NaN."""
        best = [smallest(self.xp, band, k) for _, band in self._searched(job, skip)]
        return self.xp.concat([d for d, _ in best], axis=-2), self.xp.concat([i for _, i in best], axis=-2)

    def within(self, job: Job, bounds: Array, skip: int | None, tally: Tally) -> Found:
        """The pairs whose value is at most their row's bound, in no order."""
        parts = []
        for start, band in self._searched(job, skip):
            hits = band <= bounds[start : start + band.shape[0]][:, None]
            rows, columns = self.xp.nonzero(hits)
            tally.add(rows.shape[0])
            parts.append((rows + start, columns, band[hits]))
        return Found(*map(self.xp.concat, zip(*parts)))

    def ordered(self, found: Found, count: int, limits: Limits) -> tuple[Array, Array, Array]:
        """The values and columns of each row's pairs, in order, and where each row starts."""
        xp, order = self.xp, self.xp.argsort(found.columns, stable=True)
        for key in (found.values, found.rows):
            order = xp.take(order, xp.argsort(xp.take(key, order), stable=True))
        rows = xp.astype(xp.take(found.rows, order), self.index, copy=False)
        return (
            xp.take(found.values, order),
            xp.take(found.columns, order),
            xp.searchsorted(rows, self.arange(count + 1)),
        )


def smallest(xp: Namespace, values: Array, k: int) -> tuple[Array, Array]:
    """The first k along the last axis by (value, place), with NaN last, and their places."""
    order = xp.asarray(xp.argsort(values, axis=-1, stable=True)[..., :k], copy=True)
    return xp.take_along_axis(values, order, axis=-1), order
