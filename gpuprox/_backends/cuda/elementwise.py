"""Run an elementwise function as one kernel, which stores its results or sums them down each column.

Operands are read in place, through their strides, as arrays of (batch, row, column). A thread keeps to one column and
walks down some of its rows. A block of threads covers a rectangle, so a transposed operand still fills cache lines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuprox._backends.cuda.device import Device
from gpuprox._backends.cuda.expressions import Row, Tracer, Value, c_type
from gpuprox._backends.cuda.intrinsics import WARP
from gpuprox._backends.cuda.kernels import KEPT_KERNELS
from gpuprox._backends.operands import Lookup, Positions
from gpuprox._types import Array

_THREADS = 256  # in a block
_BLOCK_WIDTH = WARP  # the columns of a block, which a warp reads as whole cache lines
_STORED_ROWS_PER_THREAD = 8  # enough loads in flight, and enough work to pay for a thread's addresses
_MIN_SUMMED_ROWS_PER_THREAD = 64  # fewer take less time than the second launch that adds up partial sums
_MAX_SUMMED_ROWS_PER_THREAD = 2048  # a plain sum of these is within 2.3e-13 of the size of its terms
_SUMMING_BLOCKS_PER_MULTIPROCESSOR = 8  # as many as it holds at once

# This is C because its parameters vary in number, and each must be `__restrict__` for loads to leave the loop.
# The grid has one axis, since the other two are short. `1 << width_bits` is the width of a block.
_KERNEL = """
extern "C" __global__ void kernel(
    long long rows, long long columns, long long width_bits, long long row_step, long long rows_per_block,
    long long column_blocks, long long row_blocks, {parameters}) {{
  const unsigned column_block = blockIdx.x % (unsigned)column_blocks, rest = blockIdx.x / (unsigned)column_blocks;
  const long long row_block = rest % (unsigned)row_blocks, batch = rest / (unsigned)row_blocks;
  const long long j = ((long long)column_block << width_bits) + (threadIdx.x & ((1 << width_bits) - 1));
  const long long top = row_block * rows_per_block, bottom = min(top + rows_per_block, rows);
  {before}
  if (j < columns) {{
    #pragma unroll 4
    for (long long i = top + (threadIdx.x >> width_bits); i < bottom; i += row_step) {{
      {body}
    }}
  }}
  {after}
}}"""
_STORE = "out{k}[(batch * rows + i) * columns + j] = {value};"
_BEGIN_SUM = f"__shared__ double sums{{k}}[{_THREADS}]; double sum{{k}} = 0;"
_ADD_TO_SUM = "sum{k} += {value};"
_END_SUM = f"""
  sums{{k}}[threadIdx.x] = sum{{k}};
  for (unsigned apart = {_THREADS // 2}; apart >> width_bits; apart >>= 1) {{{{
    __syncthreads();
    if (threadIdx.x < apart) sums{{k}}[threadIdx.x] += sums{{k}}[threadIdx.x + apart];
  }}}}
  if (threadIdx.x >> width_bits == 0 && j < columns)
    out{{k}}[(batch * row_blocks + row_block) * columns + j] = sums{{k}}[threadIdx.x];"""


class _Kind(NamedTuple):
    """What a kernel's source knows of an operand."""

    form: str  # "array", "lookup", "number", or the index "i" or "j"
    dtype: Any = np.int64
    varies_by_row: bool = True


class _Kernel(NamedTuple):
    source: str
    dtypes: tuple[np.dtype, ...]  # of its results
    gives_tuple: bool


def _traced_operand(tracer: Tracer, name: str, kind: _Kind) -> tuple[Value | Row, list[str]]:
    """An operand as the function sees it, and the kernel's parameters for it."""
    if kind.form in ("i", "j"):
        return tracer.define(kind.form, kind.dtype), []
    if kind.form == "number":
        return tracer.define(name, kind.dtype), [f"{c_type(kind.dtype)} {name}"]
    parameters = [f"const {c_type(kind.dtype)} *__restrict__ {name}"]
    parameters += [f"long long {name}_{axis}" for axis in ("batch", "row", "column")]
    # Without `i`, the compiler moves what depends only on the column out of the loop.
    row = "i" if kind.varies_by_row else "0"
    element = f"{name}[batch * {name}_batch + {row} * {name}_row + {{0}} * {name}_column]"
    if kind.form == "lookup":
        return Row(element, np.dtype(kind.dtype)), parameters
    return tracer.define(element.format("j"), kind.dtype), parameters


@lru_cache(maxsize=KEPT_KERNELS)
def _kernel(
    function: Callable[..., Any], kinds: tuple[_Kind, ...], constants: tuple[tuple[str, Any], ...], sums: str | None
) -> _Kernel:
    """`sums` is the dtype in which to store the sums of the results. With None, they are stored as they are."""
    tracer = Tracer()
    traced = [_traced_operand(tracer, f"a{k}", kind) for k, kind in enumerate(kinds)]
    returned = function(tracer, *(operand for operand, _ in traced), **dict(constants))
    results = returned if isinstance(returned, tuple) else (returned,)
    dtypes = tuple(np.dtype(sums or result.dtype) for result in results)

    def for_each_result(template: str) -> str:
        return "\n".join(template.format(k=k, value=result.name) for k, result in enumerate(results))

    parameters = [parameter for _, own in traced for parameter in own]
    parameters += [f"{c_type(dtype)} *__restrict__ out{k}" for k, dtype in enumerate(dtypes)]
    before, each, after = (_BEGIN_SUM, _ADD_TO_SUM, _END_SUM) if sums else ("", _STORE, "")
    source = _KERNEL.format(
        parameters=", ".join(parameters),
        before=for_each_result(before),
        body="\n".join([*tracer.statements, for_each_result(each)]),
        after=for_each_result(after),
    )
    return _Kernel(source, dtypes, isinstance(returned, tuple))


def _strided(array: Array, batch_shape: tuple[int, ...]) -> tuple[Array, list[int]]:
    """An array that a kernel can read, and its steps along the three axes, which are 0 where it broadcasts."""
    if array.dtype == np.float16:  # it would need CUDA's headers
        array = array.astype(np.float32)
    if array.ndim > 2 and len(batch_shape) > 1:
        matrix_shape = array.shape[-2:]
        array = cupy.broadcast_to(array, (*batch_shape, *matrix_shape)).reshape(-1, *matrix_shape)
    size = array.itemsize
    steps = [0 if length == 1 else stride // size for length, stride in zip(array.shape, array.strides)]
    return array, [0] * (3 - len(steps)) + steps


class _Launch:
    """Owns one call's operands as a kernel reads them, and the shape of its blocks."""

    def __init__(self, gpu: Device, operands: Sequence[Any]) -> None:
        self.gpu = gpu
        self.shape = np.broadcast_shapes(*{getattr(operand, "shape", ()) for operand in operands})
        self.batch_shape = self.shape[:-2]
        self.rows, self.columns = (1, 1, *self.shape)[-2:]
        self.arguments: list[Any] = []
        self.kinds = tuple(map(self._bind, operands))

    def _bind(self, operand: Any) -> _Kind:
        if isinstance(operand, Positions):
            return _Kind("j" if operand.axis == -1 else "i")
        if isinstance(operand, int | float):
            number = np.int64(operand) if isinstance(operand, int) else np.float64(operand)
            self.arguments.append(number)
            return _Kind("number", number.dtype)
        is_lookup = isinstance(operand, Lookup)
        array, steps = _strided(operand.array if is_lookup else operand, self.batch_shape)
        self.arguments += [array, *steps]
        return _Kind("lookup" if is_lookup else "array", array.dtype, varies_by_row=steps[1] != 0)

    def block_width(self) -> int:
        """A power of two: narrower for few columns, and wider for few rows."""
        threads_per_column = _power_of_two(self.rows // _STORED_ROWS_PER_THREAD)
        widest = max(_BLOCK_WIDTH, _THREADS // threads_per_column)
        return min(widest, _power_of_two(self.columns))

    def blocks_across(self, width: int) -> int:
        """The blocks that it takes to cover one row of every batch."""
        return math.prod(self.batch_shape) * -(-self.columns // width)

    def run(self, kernel: _Kernel, width: int, rows_per_block: int, results: Sequence[Array]) -> None:
        row_blocks = -(-self.rows // rows_per_block)
        if blocks := self.blocks_across(width) * row_blocks:
            layout = width.bit_length() - 1, _THREADS // width, rows_per_block, -(-self.columns // width), row_blocks
            arguments = [self.rows, self.columns, *layout, *self.arguments, *results]
            self.gpu.launch(kernel.source, (blocks, 1, 1), _THREADS, arguments)


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def elementwise(
    gpu: Device, function: Callable[..., Any], operands: Sequence[Any], constants: Mapping[str, Any]
) -> Any:
    """See `Backend.elementwise`."""
    launch = _Launch(gpu, operands)
    kernel = _kernel(function, launch.kinds, tuple(constants.items()), sums=None)
    results = tuple(cupy.empty(launch.shape, dtype) for dtype in kernel.dtypes)
    width = launch.block_width()
    launch.run(kernel, width, _STORED_ROWS_PER_THREAD * _THREADS // width, results)
    return results if kernel.gives_tuple else results[0]


def _unchanged(_: Any, *values: Any) -> tuple[Any, ...]:
    return values


def column_sums(
    gpu: Device,
    function: Callable[..., Any],
    operands: Sequence[Any],
    constants: Mapping[str, Any],
    dtype: str = "float64",
) -> tuple[Array, ...]:
    """See `Backend.column_sums`. Long columns are shared among blocks, whose sums a second launch adds up."""
    launch = _Launch(gpu, operands)
    rows_per_block = _summed_rows_per_block(launch)
    if rows_per_block >= launch.rows:
        return _partial_sums(launch, function, constants, rows_per_block, dtype)
    parts = _Launch(gpu, _partial_sums(launch, function, constants, rows_per_block, "float64"))
    return _partial_sums(parts, _unchanged, {}, parts.rows, dtype)


def _summed_rows_per_block(launch: _Launch) -> int:
    width = launch.block_width()
    wanted_blocks = _SUMMING_BLOCKS_PER_MULTIPROCESSOR * launch.gpu.multiprocessors
    splits = max(1, wanted_blocks // max(1, launch.blocks_across(width)))
    threads_per_column = _THREADS // width
    rows_per_thread = max(-(-launch.rows // (splits * threads_per_column)), _MIN_SUMMED_ROWS_PER_THREAD)
    return threads_per_column * min(rows_per_thread, _MAX_SUMMED_ROWS_PER_THREAD)


def _partial_sums(
    launch: _Launch, function: Callable[..., Any], constants: Mapping[str, Any], rows_per_block: int, dtype: str
) -> tuple[Array, ...]:
    kernel = _kernel(function, launch.kinds, tuple(constants.items()), sums=dtype)
    shape = (*launch.batch_shape, -(-launch.rows // rows_per_block), launch.columns)
    results = tuple(cupy.empty(shape, dtype) for _ in kernel.dtypes)
    launch.run(kernel, launch.block_width(), rows_per_block, results)
    return results


def sum_of_parts(gpu: Device, parts: Array, dtype: str = "float64") -> Array:
    """The sum over the third axis from the end, of an array in C order."""
    *batch_shape, count, height, width = parts.shape
    total = parts
    if count > 1:
        (total,) = column_sums(gpu, _unchanged, [parts.reshape(*batch_shape, count, height * width)], {}, dtype)
    return total.reshape(*batch_shape, height, width)
