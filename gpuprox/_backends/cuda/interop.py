"""Work on PyTorch's and JAX's GPU arrays with CuPy, and give results back in their own memory."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import cupy

from gpuprox._types import Array


class _ExternalStream(NamedTuple):
    """A stream in the protocol that CuPy reads, which JAX and older versions of PyTorch lack."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _TorchMemory(cupy.cuda.UnownedMemory):
    """Bytes from PyTorch's pool, which go back to it with their tensor."""

    tensor: Array


def _allocate_from_torch(size: int) -> Any:
    torch = sys.modules["torch"]
    number = cupy.cuda.runtime.getDevice()
    tensor = torch.empty(max(size, 1), dtype=torch.uint8, device=f"cuda:{number}")
    memory = _TorchMemory(tensor.data_ptr(), size, tensor, number)
    memory.tensor = tensor
    return cupy.cuda.MemoryPointer(memory, 0)


@contextmanager
def stream_scope(number: int, handle: int) -> Iterator[None]:
    """On a framework's stream, our kernels are ordered with its own."""
    with cupy.cuda.Device(number), cupy.cuda.Stream.from_external(_ExternalStream(handle)):
        yield


@contextmanager
def _torch_scope(number: int) -> Iterator[None]:
    """In PyTorch's pool, our arrays do not compete with its own for memory."""
    handle = sys.modules["torch"].cuda.current_stream(number).cuda_stream
    with stream_scope(number, handle), cupy.cuda.using_allocator(_allocate_from_torch):
        yield


def scope(library: str, number: int) -> AbstractContextManager[Any]:
    """Where CuPy can work on a library's arrays on this GPU."""
    return _torch_scope(number) if library == "torch" else cupy.cuda.Device(number)


def pooled_bytes() -> int:
    """Memory that the current allocator holds, and could give out again."""
    if cupy.cuda.get_allocator() is _allocate_from_torch:
        cuda = sys.modules["torch"].cuda
        number = cupy.cuda.runtime.getDevice()
        return cuda.memory_reserved(number) - cuda.memory_allocated(number)
    return cupy.get_default_memory_pool().free_bytes()


def to_torch(array: Array) -> Array:
    """A view of the tensor that holds the array. Call it within the scope."""
    if not (isinstance(array.data.mem, _TorchMemory) and array.flags.c_contiguous):
        array = array.copy()
    memory = array.data.mem
    start = array.data.ptr - memory.ptr
    dtype = getattr(sys.modules["torch"], array.dtype.name)
    return memory.tensor[start : start + array.nbytes].view(dtype).view(array.shape)


def to_jax(array: Array) -> Array:
    """A copy, since JAX lends no memory to write to. It must be done before CuPy's pool gives the array out again."""
    borrowed = sys.modules["jax"].numpy.from_dlpack(cupy.ascontiguousarray(array).reshape(array.shape))
    return borrowed.copy().block_until_ready()
