"""What differs between operating systems and processors. `.ci/platforms` runs these on Windows and Arm too."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuprox._backends.cpu import target
from gpuprox._backends.cpu.backend import Cpu
from gpuprox._backends.cpu.byte_products import byte_products
from gpuprox._backends.cpu.compiled import Compiled
from gpuprox._backends.cpu.ir import Code


def test_a_stack_frame_of_many_pages():
    """Windows grows a stack by one page at a time, so such a kernel must be linked to the function that does that."""
    size, out = 2**15, np.zeros(1, np.int64)
    code = Code(target.host(), ["i64"], 1)
    squares = code.array("i64", size)
    for k in code.range(0, size):
        squares[k] = k * k
    code.pointers[0][0] = squares[code.integers[0]]
    kernel = Compiled(code)
    with ThreadPoolExecutor(1) as pool:  # a new thread, whose stack has not grown yet
        pool.submit(kernel.run, out.ctypes.data, 30_000).result()
    assert out[0] == 30_000**2


def test_products_of_bytes_are_exact_up_to_their_limits(on_cpu, rng):
    host = target.host()
    products, size = byte_products(host), host.vector_bytes
    code = Code(host, ["i32"] * 3)
    operands = [pointer.load(size // 4) for pointer in code.pointers]
    code.pointers[0].store(products.add(*operands))
    kernel = Compiled(code)
    for _ in range(50):
        x = rng.choice([-products.max_x_byte, -1, 0, 5, products.max_x_byte], size)
        y = rng.choice([-127, -2, 0, 127], size) + products.y_byte_offset
        totals, x_bytes, y_bytes = np.full(size // 4, 7, np.int32), x.astype(np.int8), y.astype(np.uint8)
        kernel.run(totals.ctypes.data, x_bytes.ctypes.data, y_bytes.ctypes.data)
        np.testing.assert_array_equal(totals, 7 + (x * y).reshape(-1, 4).sum(axis=1))


def test_avx2_and_arm_dot_products_turn_screening_on(on_cpu):
    host = target.host()
    assert (128 in Cpu().tuning.screened_widths) == (host.has("avx2") or host.has("dotprod"))


@pytest.mark.skipif("EXPECTED_CPU_FEATURE" not in os.environ, reason="only an emulated processor is known beforehand")
def test_the_emulated_processor_is_recognised():
    assert target.host().has(os.environ["EXPECTED_CPU_FEATURE"])
