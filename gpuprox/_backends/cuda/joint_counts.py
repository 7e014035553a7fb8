"""Σ c·log c over the joint counts of pairs of variables, each counted by a warp in a table in shared memory."""

from __future__ import annotations

from functools import cache
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from gpuprox._backends.cuda import intrinsics, tuning
from gpuprox._backends.cuda.device import MAX_LAUNCH_WORK, Device
from gpuprox._backends.cuda.elementwise import column_sums, sum_of_parts
from gpuprox._backends.cuda.intrinsics import WARP
from gpuprox._backends.cuda.transpile import Call, jit_type, registers, source_of, unrolled
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace

_LOADS_IN_FLIGHT = 4  # samples that a lane reads before it counts the first
_INSTRUCTIONS_PER_SAMPLE = 16
_BYTES_PER_STORED_CELL = 12  # a float for each split, and a share of their sum

_increment = Call("increment")
_log = Call("log", "float64")
_sum_of_lanes = Call("sum_of_lanes", "float64")
_FUNCTIONS = f"""
__device__ inline void increment(unsigned *cell) {{ atomicAdd(cell, 1u); }}
__device__ inline double sum_of_lanes(double value) {{
  for (int apart = {WARP // 2}; apart; apart /= 2) value += __shfl_xor_sync(0xffffffff, value, apart);
  return value;
}}"""


@cache
def _source(x_dtype: str, y_dtype: str, table_size: int, stores_tables: bool) -> str:
    """With `stores_tables` the result is the counts, as (splits, cells, pairs). Otherwise it is the sums."""

    def kernel(
        x: Any, y: Any, out: Any, n: Any, x_count: Any, y_count: Any, y_levels: Any, cells: Any,
        samples_per_split: Any, first_pair: Any, mirrors: Any,
    ) -> None:  # fmt: skip
        pair = first_pair + np.int64(jit.blockIdx.x)
        i = pair // y_count
        j = pair % y_count
        if mirrors != 0 and j < i:
            return
        lane = np.int64(jit.threadIdx.x)
        split = np.int64(jit.blockIdx.y)
        table = jit.shared_memory(np.uint32, table_size)
        for cell in range(lane, cells, np.int64(WARP)):
            table[cell] = np.uint32(0)
        jit.syncthreads()

        # Count. A missing code is −1.
        a = registers(np.int32, _LOADS_IN_FLIGHT)
        b = registers(np.int32, _LOADS_IN_FLIGHT)
        stop = min((split + 1) * samples_per_split, n)
        for first in range(split * samples_per_split + lane, stop, np.int64(WARP * _LOADS_IN_FLIGHT)):
            for k in unrolled(_LOADS_IN_FLIGHT):
                a[k] = -1
                b[k] = -1
                if first + k * WARP < stop:
                    a[k] = np.int32(x[i * n + first + k * WARP])
                    b[k] = np.int32(y[j * n + first + k * WARP])
            for k in unrolled(_LOADS_IN_FLIGHT):
                if (a[k] | b[k]) >= 0:
                    _increment(table + (a[k] * np.int32(y_levels) + b[k]))
        jit.syncthreads()

        # Store.
        if stores_tables:
            for cell in range(lane, cells, np.int64(WARP)):
                out[(split * cells + cell) * x_count * y_count + pair] = np.float64(table[cell])
        else:
            total = np.float64(0)
            for cell in range(lane, cells, np.int64(WARP)):
                count = np.float64(table[cell])
                if count > 1:
                    total += count * _log(count)
            total = _sum_of_lanes(total)
            if lane == 0:
                out[pair] = total
                if mirrors != 0:
                    out[j * y_count + i] = total

    pointers = [jit_type(f"{dtype}*") for dtype in (x_dtype, y_dtype, "float64")]
    return source_of(kernel, pointers + [jit_type("int64")] * 8, intrinsics.SOURCE + _FUNCTIONS)


def _count_log_count(xp: Namespace, count: Array) -> tuple[Array]:
    return (count * xp.log(xp.maximum(count, 1.0)),)


def joint_count_sums(gpu: Device, x: Array, y: Array, x_levels: int, y_levels: int, room: float) -> Array:
    """See `JointCounter`."""
    x_count, n = x.shape
    y_count = y.shape[0]
    pairs = x_count * y_count
    cells = x_levels * y_levels
    wanted_splits = tuning.COUNTING_WARPS_PER_MULTIPROCESSOR * gpu.multiprocessors // pairs
    affordable_splits = int(room / (_BYTES_PER_STORED_CELL * cells * pairs))
    max_splits = max(1, min(wanted_splits, affordable_splits))
    fewest_samples = max(tuning.MIN_SAMPLES_PER_SPLIT, tuning.MIN_SAMPLES_PER_CELL * cells)
    samples_per_split = max(-(-n // max_splits), fewest_samples)
    splits = -(-n // samples_per_split)
    is_split = splits > 1
    mirrors = y is x and not is_split

    table_size = next(size for size in tuning.JOINT_TABLE_SIZES if size >= cells)
    source = _source(x.dtype.name, y.dtype.name, table_size, stores_tables=is_split)
    out = cupy.empty((splits, cells, pairs) if is_split else (x_count, y_count), np.float64)
    x_codes = cupy.ascontiguousarray(x)
    y_codes = x_codes if y is x else cupy.ascontiguousarray(y)
    launches = blocks_of(pairs, MAX_LAUNCH_WORK / (_INSTRUCTIONS_PER_SAMPLE * (n + table_size)))
    for start, stop in launches:
        arguments = x_codes, y_codes, out, n, x_count, y_count, y_levels, cells, samples_per_split, start, int(mirrors)
        gpu.launch(source, (stop - start, splits, 1), WARP, arguments)
        if len(launches) > 1:
            gpu.wait()
    if not is_split:
        return out
    (sums,) = column_sums(gpu, _count_log_count, [sum_of_parts(gpu, out)], {})
    return sums.reshape(x_count, y_count)
