"""All that touches a real GPU: memory, streams and launches. Tests put a stand-in here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import cupy
import cupyx
import numpy as np

from gpuprox._types import Array

# Contraction would fuse a·w − b·w, which then is not 0 when a = b.
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")


@lru_cache(maxsize=512)
def _raw_kernel(source: str) -> Any:
    return cupy.RawKernel(source, "kernel", COMPILER_OPTIONS)


class Card:
    def __init__(self, number: int) -> None:
        from array_api_compat import cupy as xp

        self.xp, self.device = xp, cupy.cuda.Device(number)

    @staticmethod
    def current() -> int:
        try:
            return cupy.cuda.runtime.getDevice()
        except RuntimeError as error:
            raise RuntimeError(
                f"CuPy finds no usable GPU: install NVIDIA's driver, or leave out device ({error})"
            ) from error

    def scope(self) -> Any:
        return cupy.cuda.Device(self.device.id)

    def free_bytes(self) -> int:
        with self.scope():
            return cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()

    def launch(self, source: str, grid: tuple[int, ...], threads: int, arguments: Sequence[Any]) -> None:
        """On the current stream. Arguments are arrays and 64-bit integers."""
        _raw_kernel(source)(grid, (threads,), tuple(np.int64(a) if isinstance(a, int) else a for a in arguments))

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def upload(self, array: np.ndarray) -> Array:
        return cupy.asarray(np.ascontiguousarray(array))

    def download(self, array: Array) -> np.ndarray:
        return cupy.asnumpy(array)

    def uploads(self, pieces: Iterable[np.ndarray]) -> Iterator[Array]:
        """Read and copy the next piece on another thread and stream, while the caller works on this one."""
        stream = cupy.cuda.Stream(non_blocking=True)

        def copy(piece: np.ndarray, array: Array, free: Any) -> Array:
            with self.scope():
                staged = cupyx.empty_pinned(piece.shape, piece.dtype)
                staged[...] = piece
                stream.wait_event(free)  # the pool may have given memory that earlier kernels still read
                array.set(staged, stream)
                stream.synchronize()
            return array

        with ThreadPoolExecutor(1) as copier:
            pending = []
            for piece in pieces:
                array = cupy.empty(piece.shape, piece.dtype)
                pending.append(copier.submit(copy, piece, array, cupy.cuda.get_current_stream().record()))
                if len(pending) > 1:
                    yield pending.pop(0).result()
            yield from (future.result() for future in pending)
