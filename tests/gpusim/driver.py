"""Load the fake CUDA driver, and make CuPy call it."""

import ctypes
import functools
from typing import NamedTuple

from . import cache


class Counts(NamedTuple):
    """Totals over both devices since the simulator was installed. Subtract two to see what happened in between.

    A call to a library stand-in counts as one launch. Pinned copies are those from or to pinned host memory.
    `global_reads` counts each thread's loads from global memory, which stand in for a kernel's work.
    `peak_bytes` is the highest `live_bytes` so far, so its difference is how much that record rose.
    """

    launches: int
    synchronizations: int
    uploads: int
    downloads: int
    uploaded_bytes: int
    downloaded_bytes: int
    pinned_uploads: int
    pinned_downloads: int
    global_reads: int
    live_bytes: int
    peak_bytes: int

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - before for now, before in zip(self, earlier)))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(cache.driver_library()))
    library.error_text.restype = ctypes.c_char_p
    library.check_library_access.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, ctypes.c_void_p]
    return library


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _load_ptx(ptx: bytes) -> int | None:
    """Called by cuModuleLoadData. An exception cannot pass through C, so it becomes the text of a CUDA error."""
    try:
        return ctypes.CDLL(str(cache.kernel_library(ptx.decode())))._handle
    except Exception as error:
        _library().set_error_text(f"{type(error).__name__}: {error}".encode())
        return None


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value


def redirect_cuda() -> None:
    """CuPy takes CUDA's functions from tables of C pointers in cuda.bindings when it is imported. Put ours there."""
    from cuda.bindings import cydriver, cyruntime

    library = _library()
    ctypes.c_void_p.in_dll(library, "load_ptx").value = _address(_load_ptx)

    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    set_pointer = signature(("PyCapsule_SetPointer", ctypes.pythonapi))
    for module in (cydriver, cyruntime):
        for name, capsule in module.__pyx_capi__.items():
            if hasattr(library, name):
                set_pointer(capsule, _address(getattr(library, name)))


def counts() -> Counts:
    """Return a snapshot of the driver's counters."""
    values = (ctypes.c_uint64 * len(Counts._fields))()
    _library().read_counts(values)
    return Counts(*values)


def check_library_access(pointer: int, size: int, writes: bool, stream: int) -> None:
    """Raise unless work on this stream of the current device may access these bytes."""
    if _library().check_library_access(pointer, size, writes, stream) != 0:
        raise RuntimeError(_library().error_text().decode())


def count_library_launch() -> None:
    _library().count_library_launch()
