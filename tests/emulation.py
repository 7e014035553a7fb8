"""A stand-in for a GPU. It compiles the generated CUDA C for the CPU, and runs each thread of a block as a fibre."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
from array_api_compat import numpy as xp

from gpuprox._engine.trace import LIBRARY

SHIM = r"""
#include <ucontext.h>
#define __device__
#define __global__
#define __shared__ static
#define __align__(n)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T atomicAdd(T *p, T step) { T old = *p; *p += step; return old; }
static float __int_as_float(int bits) { float f; __builtin_memcpy(&f, &bits, 4); return f; }
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
static ucontext_t scheduler, fibres[256];
static void __syncthreads() { swapcontext(fibres + threadIdx.x, &scheduler); }
DECLARATIONS
SOURCE
static char stacks[256][32768];
static bool done[256];
static long long *given;
struct Argument { long long v; template <class T> operator T() const { return (T)v; } };
static void thread() { kernel(ARGUMENTS); done[threadIdx.x] = true; }
extern "C" void launch(long long *arguments, unsigned x, unsigned y, unsigned z, unsigned threads) {
  given = arguments; blockDim = {threads, 1, 1}; gridDim = {x, y, z};
  for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
  for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
  for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) {
    if (!BARRIERS) { for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) thread(); continue; }
    for (unsigned t = 0; t < threads; t++) {
      getcontext(fibres + t);
      fibres[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
      fibres[t].uc_link = &scheduler;
      makecontext(fibres + t, thread, 0);
      done[t] = false;
    }
    for (bool running = true; running;) {
      running = false;
      for (unsigned t = 0; t < threads; t++)
        if (!done[t]) { threadIdx.x = t; swapcontext(&scheduler, fibres + t); running = true; }
    }
  }
}
"""
FOLDER = tempfile.TemporaryDirectory()
ONE_AT_A_TIME = threading.Lock()


@cache
def compiled(source, count):
    # Built-ins in place of math.h, which would take most of the time.
    names = (name + suffix for name in LIBRARY | {"fabs", "rint", "fma"} for suffix in ("", "f"))
    parts = {
        "DECLARATIONS": "\n".join(f"#define {name}(...) __builtin_{name}(__VA_ARGS__)" for name in names),
        "SOURCE": source,
        "ARGUMENTS": ", ".join(f"Argument{{given[{k}]}}" for k in range(count)),
        "BARRIERS": str(int("__syncthreads" in source)),
    }
    text = re.sub("|".join(parts), lambda found: parts[found[0]], SHIM)
    path = Path(FOLDER.name, f"{hashlib.sha1(text.encode()).hexdigest()}-{os.getpid()}.so")
    command = ["g++", "-std=c++17", "-Og", "-w", "-ffp-contract=off", "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=text, text=True, check=True)
    return ctypes.CDLL(str(path))


class EmulatedCard:
    xp, device = xp, "cpu"
    scope = nullcontext

    def __init__(self):
        self.sources = set()

    def free_bytes(self):
        return 2**33

    def launch(self, source, grid, threads, arguments):
        assert all(isinstance(a, int) or a.flags.c_contiguous for a in arguments)
        assert len(grid) == 3 and min(grid) >= 1 and max(grid[1:]) <= 65535
        self.sources.add(source)
        given = np.array([a if isinstance(a, int) else a.ctypes.data for a in arguments], np.int64)
        with ONE_AT_A_TIME:
            compiled(source, len(given)).launch(ctypes.c_void_p(given.ctypes.data), *grid, threads)

    def wait(self):
        pass

    def upload(self, array):
        return np.array(array, order="C")

    download = upload

    def uploads(self, pieces):
        return map(self.upload, pieces)
