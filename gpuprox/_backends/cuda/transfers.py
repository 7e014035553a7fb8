"""Copy blocks between the host and a GPU through pinned memory, on a stream of their own, while kernels run."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np

from gpuprox._backends.cuda.device import Device, device_dtype
from gpuprox._backends.downloads import Arrival, Downloads
from gpuprox._types import Array


def upload_each(gpu: Device, blocks: Iterable[np.ndarray]) -> Iterator[Array]:
    """Read and copy the next block on another thread and stream, while the caller works on this one."""
    stream = cupy.cuda.Stream(non_blocking=True)

    def copy(block: np.ndarray, array: Array, free: Any) -> Array:
        with gpu.scope():
            staged = cupyx.empty_pinned(array.shape, array.dtype)
            staged[...] = block
            stream.wait_event(free)  # the pool may have given memory that earlier kernels still read
            array.set(staged, stream)
            stream.synchronize()
        return array

    with ThreadPoolExecutor(1) as copier:
        pending = []
        for block in blocks:
            array = cupy.empty(block.shape, device_dtype(block.dtype))
            pending.append(copier.submit(copy, block, array, cupy.cuda.get_current_stream().record()))
            if len(pending) > 1:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


class _Transfer(NamedTuple):
    arrival: Arrival
    source: Array  # kept, so that the pool does not give it out while it is read
    done: Any  # an event


class PinnedDownloads(Downloads):
    """Hands each block over one `push` late. The next block's kernel and copy then run while the caller reads this one.

    It holds two blocks on the GPU, and two pinned buffers that take turns.
    """

    blocks_held = 2

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._buffers = [np.empty(0, "uint8")] * self.blocks_held
        self._pending: _Transfer | None = None
        # After an error, a copy under way must end before its buffer goes back to the pool.
        weakref.finalize(self, self._stream.synchronize).atexit = False

    def push(self, place: Any, block: Array) -> list[Arrival]:
        staged = self._next_buffer(block.nbytes).view(block.dtype).reshape(block.shape)
        self._stream.wait_event(cupy.cuda.get_current_stream().record())
        block.get(self._stream, out=staged, blocking=False)
        transfer = _Transfer(Arrival(place, staged), block, self._stream.record())
        arrivals = self.drain()
        self._pending = transfer
        return arrivals

    def drain(self) -> list[Arrival]:
        if self._pending is None:
            return []
        self._pending.done.synchronize()
        arrival = self._pending.arrival
        self._pending = None
        return [arrival]

    def keep(self, values: Array) -> Array:
        return values.copy()

    def _next_buffer(self, size: int) -> np.ndarray:
        self._buffers.reverse()
        if self._buffers[0].size < size:
            self._buffers[0] = cupyx.empty_pinned((size,), "uint8")
        return self._buffers[0][:size]
