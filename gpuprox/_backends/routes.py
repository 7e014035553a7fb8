"""Routes carry arrays from the caller's library to a backend, and results back."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.downloads import Downloads
from gpuprox._inputs.arrays import is_mapped, library
from gpuprox._inputs.door import read_data
from gpuprox._types import Array, Namespace, dtype_name, widest_float

if TYPE_CHECKING:
    from gpuprox._backends.cuda.backend import Cuda


class Route:
    """Owns the choice of backend for the arrays of one library and device. By default they are the backend's own.

    Whole arrays, inputs and results alike, belong to `storage`. That is the backend too, unless the route `streams`.
    """

    streams = False

    def __init__(self, backend: Backend, library_name: str, widest_float_name: str = "float64") -> None:
        self.backend = backend
        self.storage = backend
        self.library = library_name
        self.widest_float_name = widest_float_name

    def scope(self, threads: int | None = None) -> AbstractContextManager[Any]:
        """All work on the route's arrays is done within this."""
        return self.backend.scope(threads)

    def to_backend(self, array: Array) -> Array:
        """The caller's array as one of `storage`, with no copy where that can be avoided."""
        return array

    def to_writable(self, out: Array) -> Array:
        """As `to_backend`, for an array that is about to be written to."""
        return self.to_backend(out)

    def from_backend(self, array: Array) -> Array:
        """An array of `storage` as one of the caller's library."""
        return array

    def upload(self, block: Array) -> Array:
        """A block of rows, from `storage` to the backend."""
        return block

    def upload_each(self, blocks: Iterable[Array]) -> Iterable[Array]:
        return blocks

    def download(self, block: Array) -> Array:
        return block

    def downloads(self) -> Downloads:
        """A queue for the many blocks of one result."""
        return Downloads()

    def reads_in_blocks(self, array: Array) -> bool:
        """Whether an array may be larger than the backend's memory."""
        return is_mapped(array)

    def operand(self, value: Any, argument: str) -> Array:
        """An option such as `w`, given in the data's library or on the host, as one of the backend's arrays."""
        array = read_data(value, argument, vector="keep").array
        given = library(array)
        if given == self.library != "numpy":
            return self.to_backend(array)
        if given != "numpy" and not (self.streams and given == "cupy"):
            raise TypeError(f"{argument} is a {given} array, but the data is from {self.library}: convert one")
        xp, device = self.backend.xp, self.backend.device
        if array.dtype.itemsize == 8 and widest_float(xp, device) == xp.float32:
            return xp.asarray(array.astype("float32"), device=device)
        return xp.asarray(array.copy(), device=device)


class StreamingRoute(Route):
    """Host arrays that go through a GPU a block at a time."""

    streams = True

    def __init__(self, gpu: Cuda, host: Backend) -> None:
        super().__init__(gpu, "numpy")
        self.storage = host
        self._device = gpu.gpu

    @contextmanager
    def scope(self, threads: int | None = None) -> Iterator[None]:
        with self.backend.scope(), self.storage.scope(threads):
            yield

    def upload(self, block: Array) -> Array:
        return self._device.upload(block)

    def upload_each(self, blocks: Iterable[Array]) -> Iterable[Array]:
        from gpuprox._backends.cuda.transfers import upload_each

        return upload_each(self._device, blocks)

    def download(self, block: Array) -> Array:
        return self._device.download(block)

    def downloads(self) -> Downloads:
        from gpuprox._backends.cuda.transfers import PinnedDownloads

        return PinnedDownloads()

    def reads_in_blocks(self, array: Array) -> bool:
        return True


class _BorrowingRoute(Route, ABC):
    """A framework's arrays, which lend their memory to NumPy or CuPy through DLPack."""

    def __init__(self, backend: Backend, library_name: str, widest_float_name: str, xp: Namespace, device: Any) -> None:
        super().__init__(backend, library_name, widest_float_name)
        self._xp = xp
        self._device = device

    def to_backend(self, array: Array) -> Array:
        if dtype_name(array) == "bfloat16":
            array = self._xp.astype(array, self._xp.float32)
        return self.backend.xp.from_dlpack(array)

    def from_backend(self, array: Array) -> Array:
        if isinstance(array, np.ndarray | np.generic):
            return self._xp.asarray(array if array.flags.writeable else array.copy(), device=self._device)
        return self._from_cupy(array)

    @abstractmethod
    def _from_cupy(self, array: Array) -> Array: ...


class TorchRoute(_BorrowingRoute):
    def to_backend(self, array: Array) -> Array:
        return super().to_backend(array.detach().resolve_neg())

    def to_writable(self, out: Array) -> Array:
        if out.is_neg():
            raise ValueError("out must not be a negated view: pass out.resolve_neg()")
        sys.modules["torch"].autograd.graph.increment_version(out)  # autograd may have saved its old values
        return self.to_backend(out)

    def _from_cupy(self, array: Array) -> Array:
        from gpuprox._backends.cuda.interop import to_torch

        return to_torch(array)


class JaxRoute(_BorrowingRoute):
    def _from_cupy(self, array: Array) -> Array:
        from gpuprox._backends.cuda.interop import to_jax

        return to_jax(array)
