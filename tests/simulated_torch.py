"""What PyTorch's CUDA build shows to a library, made of CPU tensors that view the simulator's memory."""

import ctypes
from types import SimpleNamespace

import numpy as np


def host_view(array):
    """A simulated GPU's array in C order, as a NumPy array of the same memory."""
    memory = (ctypes.c_char * array.nbytes).from_address(array.data.ptr)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


class SimulatedTorch:
    """Its tensors are on the second GPU, and its current stream is a side stream that orders with no other."""

    def __init__(self, monkeypatch):
        import cupy
        import torch

        self.cupy, self.torch, self.pool = cupy, torch, {}
        with cupy.cuda.Device(1):
            self.stream = cupy.cuda.Stream(non_blocking=True)
        simulated, cpu_empty = self, torch.empty

        class Tensor(torch.Tensor):
            is_cuda = True
            device = torch.device("cuda", 1)

            def clone(self):
                return simulated.asarray(simulated.download(self))

            def __dlpack_device__(self):
                return 2, 1

            def __dlpack__(self, **options):
                assert cupy.cuda.Device().id == 1, "PyTorch exports only from its current device"
                with simulated.stream:
                    return simulated.as_cupy(self).__dlpack__(**options)

        def empty(size, *, device="cpu", **options):
            return self._allocate(size) if device == "cuda:1" else cpu_empty(size, device=device, **options)

        self.tensor_type = Tensor
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=self.stream.ptr))

    def _allocate(self, size):
        with self.cupy.cuda.Device(1), self.cupy.cuda.using_allocator(None):
            array = self.cupy.empty(size, "uint8")
        self.pool[array.data.ptr] = array
        return self.torch.asarray(host_view(array)).as_subclass(self.tensor_type)

    def owns(self, tensor):
        return isinstance(tensor, self.tensor_type) and tensor.untyped_storage().data_ptr() in self.pool

    def as_cupy(self, tensor):
        block = self.pool[tensor.untyped_storage().data_ptr()]
        size = tensor.element_size()
        start = block.data + size * tensor.storage_offset()
        strides = [size * stride for stride in tensor.stride()]
        return self.cupy.ndarray(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), start, strides)

    def asarray(self, array):
        tensor = self._allocate(array.nbytes).view(getattr(self.torch, array.dtype.name)).view(array.shape)
        with self.cupy.cuda.Device(1), self.stream:
            self.as_cupy(tensor).set(np.ascontiguousarray(array))
        return tensor

    def download(self, tensor):
        with self.cupy.cuda.Device(1), self.stream:
            return self.as_cupy(tensor).get()
