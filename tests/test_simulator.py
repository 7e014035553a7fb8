"""The simulated GPU: each of its checks fires, and its arithmetic is a card's."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def cupy(simulator):
    import cupy

    return cupy


@pytest.fixture(params=[0, 1])
def each_device(request, cupy):
    with cupy.cuda.Device(request.param):
        yield


def compile_kernel(parameters, body, options=()):
    import cupy

    source = f'extern "C" __global__ void kernel({parameters}) {{ int t = threadIdx.x; {body} }}'
    return cupy.RawKernel(source, "kernel", options)


def run(body, values, dtype="float32", threads=1, options=()):
    """Run one block on a copy of the values, which the body knows as `x`, and return them as it left them."""
    import cupy

    x = cupy.asarray(np.array(values, dtype))
    c_type = {"float32": "float", "float64": "double", "int32": "int"}[dtype]
    compile_kernel(f"{c_type} *x", body, options)((1,), (threads,), (x,))
    return x.get()


def increment(x, grid=(1,), block=(1,), **options):
    compile_kernel("float *x", "x[t] += 1;")(grid, block, (x,), **options)


def faults(text):
    return pytest.raises(RuntimeError, match=text)


# Memory and launches


def test_host_pointer(cupy):
    host = np.zeros(1, "float32")
    with faults("host pointer.*in kernel 'kernel'"):
        increment(np.uint64(host.ctypes.data))


def test_out_of_bounds(cupy):
    x = cupy.zeros(5, "float32")
    increment(x, block=(5,))
    with faults(r"out of bounds.*thread \(5, 0, 0\)"):
        increment(x, block=(6,))


def test_freed_memory(cupy):
    address = cupy.zeros(1, "float32").data.ptr
    with faults("out of bounds"):
        increment(np.uint64(address))


def test_copy_out_of_bounds(cupy):
    source, target = cupy.zeros(2), cupy.zeros(1)
    with faults("out of bounds"):
        target.data.copy_from_device(source.data, source.nbytes)


def test_misaligned(cupy):
    x = cupy.zeros(2, "float32")
    with faults("misaligned"):
        increment(np.uint64(x.data.ptr + 2))


def test_memory_of_another_device(cupy):
    x = cupy.zeros((2, 2), "float32")
    with cupy.cuda.Device(1):
        with faults("memory of another device"):
            increment(np.uint64(x.data.ptr))
        with faults("memory of another device.*in cublas"):
            x @ x
        assert x.copy().device.id == 1


def test_function_of_another_device(cupy):
    function = compile_kernel("float *x", "x[t] += 1;").kernel
    with cupy.cuda.Device(1), faults("function of another device"):
        function((1,), (1,), (cupy.zeros(1, "float32"),))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"grid": (1, 65536)}, "invalid grid"),
        ({"block": (64, 32)}, "invalid block"),
        ({"shared_mem": 48 * 1024 + 1}, "too much shared memory"),
    ],
)
def test_launch_limits(cupy, options, text):
    with faults(text):
        increment(cupy.zeros(1, "float32"), **options)


def test_fresh_memory_is_poisoned(cupy):
    assert np.isnan(cupy.empty(3).get()).all()
    assert np.isnan(run("__shared__ float tile[2]; tile[t] = 0; x[0] = tile[t + 1];", [0]))


def test_devices(cupy):
    assert cupy.cuda.runtime.getDeviceCount() == 2
    assert not cupy.cuda.runtime.deviceCanAccessPeer(0, 1)
    with faults("invalid device ordinal"):
        cupy.cuda.Device(2).use()
    with faults("out of memory"):
        cupy.empty(8 * 2**30 + 1, "uint8")


@pytest.mark.parametrize(("device", "architecture"), [(0, 900), (1, 750)])
def test_architecture(cupy, device, architecture):
    with cupy.cuda.Device(device):
        assert run("x[0] = __CUDA_ARCH__;", [0], "int32") == architecture


@pytest.mark.parametrize("instruction", ["pmevent 1;", "{ .reg .b32 r; add.sat.s32 r, 1, 2; }"])
def test_unknown_instruction(cupy, instruction):
    with faults("unknown PTX instruction.*in 'kernel'"):
        run(f'asm volatile("{instruction}");', [0])


# Threads


@pytest.mark.parametrize("c_type", ["char", "double"])
def test_shared_memory_race(each_device, c_type):
    reverse = f"__shared__ {c_type} tile[64]; tile[t] = x[t]; BARRIER; x[t] = tile[63 - t];"
    values = np.arange(64)
    with faults("shared-memory race"):
        run(reverse.replace("BARRIER", ""), values, threads=64)
    assert (run(reverse.replace("BARRIER", "__syncthreads()"), values, threads=64) == values[::-1]).all()


def test_an_asynchronous_copy_arrives_only_when_it_is_waited_for(cupy):
    copy = """
        __shared__ float tile[1];
        unsigned offset = __cvta_generic_to_shared(tile);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(offset), "l"(x));
        asm volatile("cp.async.commit_group; cp.async.wait_group GROUPS_LEFT;" ::: "memory");
        x[1] = tile[0];"""
    assert run(copy.replace("GROUPS_LEFT", "0"), [7, 0])[1] == 7
    assert np.isnan(run(copy.replace("GROUPS_LEFT", "1"), [7, 0])[1])


def test_tensor_cores_need_a_whole_warp(each_device):
    product = """asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%2}, {%0, %1};"
                              : "+r"(x[2 * t]), "+r"(x[2 * t + 1]) : "r"(0x01010101 * (t / 4)));"""
    rows = np.repeat(np.arange(8)[:, None], 16, axis=1)
    assert (run(product, np.zeros((8, 8)), "int32", threads=32) == rows @ rows.T).all()
    with faults("needs the whole warp"):
        run(product, np.zeros(64), "int32", threads=31)


def test_reversed_device_exposes_a_missing_barrier(cupy):
    broadcast = "if (t == 0) x[0] = 7; BARRIER; if (t > 0) x[t] = x[0];"

    def is_correct(device, barrier):
        with cupy.cuda.Device(device):
            return (run(broadcast.replace("BARRIER", barrier), np.zeros(64), threads=64) == 7).all()

    assert is_correct(0, "")
    assert not is_correct(1, "")
    assert is_correct(1, "__syncthreads()")


@pytest.mark.parametrize(("device", "last_block"), [(0, 2), (1, 0)])
def test_order_of_blocks(cupy, device, last_block):
    with cupy.cuda.Device(device):
        x = cupy.zeros(1, "int32")
        compile_kernel("int *x", "x[0] = blockIdx.x;")((3,), (1,), (x,))
        assert x.get() == last_block


def test_deadlock(cupy):
    with faults("deadlock"):
        run("if (t < 16) __syncthreads(); else __syncwarp();", [0], threads=32)


LANES = np.arange(32)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_sync(~0u, t, 3, 8)", LANES // 8 * 8 + 3),
        ("__shfl_up_sync(~0u, t, 2)", np.where(LANES >= 2, LANES - 2, LANES)),
        ("__shfl_down_sync(~0u, t, 2)", np.where(LANES < 30, LANES + 2, LANES)),
        ("__shfl_xor_sync(~0u, t, 5)", LANES ^ 5),
        ("__ballot_sync(~0u, t % 4 == 0)", 0x11111111),
        ("__any_sync(~0u, t == 9) + 2 * __all_sync(~0u, t != 9)", 1),
        ("__syncthreads_count(t < 5)", 5),
    ],
)
def test_shuffles_and_votes(each_device, expression, expected):
    assert (run(f"x[t] = {expression};", LANES, "int32", threads=32) == expected).all()


# Streams


def test_unordered_streams(cupy):
    x = cupy.zeros(1, "float32")
    with cupy.cuda.Stream(non_blocking=True), faults("unordered access across streams.*in kernel 'kernel'"):
        increment(x)


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda first, second: second.wait_event(first.record()), id="wait_event"),
        pytest.param(lambda first, second: first.record().synchronize(), id="event"),
        pytest.param(lambda first, second: first.synchronize(), id="stream"),
    ],
)
def test_ordered_streams(cupy, wait):
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with first:
        x = cupy.zeros(1, "float32")
    wait(first, second)
    with second:
        increment(x)
        assert x.get() == 1


def test_an_event_orders_only_earlier_work(cupy):
    x = cupy.zeros(1, "float32")
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.wait_event(cupy.cuda.get_current_stream().record())
    increment(x)
    with faults("unordered access across streams"):
        x.get(stream)


def test_streams_may_share_reads_but_a_write_must_wait(cupy):
    x = cupy.zeros(1, "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        x.copy()
    x.copy()
    with faults("a write does not wait for another stream's read"):
        increment(x)


def test_default_stream_orders_with_blocking_streams(cupy):
    x = cupy.zeros(1, "float32")
    first, second = cupy.cuda.Stream(), cupy.cuda.Stream()
    with first:
        increment(x)
    with second, faults("unordered access across streams"):
        increment(x)
    increment(x)
    with second:
        increment(x)
    assert x.get() == 3


# Arithmetic


def test_flush_to_zero(cupy):
    """CuPy compiles with -ftz=true, which affects only single precision."""
    product = "x[0] *= x[1];"
    assert run(product, [1e-40, 1e10])[0] == 0
    assert run(product, [1e-30, 1e-10])[0] == 0
    assert run(product, [1e-310, 1], "float64")[0] == 1e-310


def test_maximum_with_nan(cupy):
    assert run("x[0] = fmaxf(x[0], x[1]);", [np.nan, 1])[0] == 1
    propagating = 'asm("max.NaN.f32 %0, %1, %2;" : "=f"(x[0]) : "f"(x[0]), "f"(x[1]));'
    assert np.isnan(run(propagating, [1, np.nan])[0])
    assert run(propagating, [1, 2])[0] == 2
    with cupy.cuda.Device(1), faults("needs sm_80"):
        run(propagating, [1, 2])


@pytest.mark.parametrize(("fmad", "expected"), [("true", 2.0**-24), ("false", 0)])
def test_fused_multiply_add(cupy, fmad, expected):
    values = [1 + 2.0**-12, -1 - 2.0**-11]
    assert run("x[0] = x[0] * x[0] + x[1];", values, options=(f"--fmad={fmad}",))[0] == expected


def test_rounding_modes(cupy):
    body = "float a = x[0], b = x[1]; x[0] = __fadd_ru(a, b); x[1] = __fadd_rz(a, -b); x[2] = __fadd_rn(a, b);"
    assert run(body, [1, 1e-10, 0]).tolist() == [1 + 2.0**-23, 1 - 2.0**-24, 1]


def test_conversion_to_integer_saturates(cupy):
    values = cupy.asarray([1e20, -1e20, np.nan, -2.7], "float32")
    assert values.astype("int32").tolist() == [2**31 - 1, -(2**31), 0, -2]


@pytest.mark.parametrize("name", ["exp", "log", "sin", "arctan", "sqrt"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_math_functions(cupy, name, dtype):
    values = np.linspace(0.1, 10, 50, dtype=dtype)
    result = getattr(cupy, name)(cupy.asarray(values)).get()
    np.testing.assert_array_max_ulp(result, getattr(np, name)(values), 4)


def test_sort_puts_negative_nan_first(cupy):
    values = cupy.asarray([np.nan, 1, np.copysign(np.nan, -1), -1])
    assert cupy.argsort(values).tolist() == [2, 3, 1, 0]
    assert cupy.argsort(cupy.stack([values, values]))[0].tolist() == [3, 1, 0, 2]


def test_int8_product_with_alpha_and_beta(cupy):
    from cupy_backends.cuda.libs import cublas

    rows = np.arange(-4, 4, dtype="int8").reshape(2, 4)
    a, c = cupy.asarray(rows), cupy.ones((2, 2), "int32")
    alpha, beta = np.array(2, "int32"), np.array(3, "int32")
    operand = (a.data.ptr, cupy.cuda.runtime.CUDA_R_8I, 4)
    output = (c.data.ptr, 10, 2)  # 10 is CUDA_R_32I, for which CuPy has no name
    layout = (cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, 2, 2, 4)
    cublas.gemmEx(a.device.cublas_handle, *layout, alpha.ctypes.data, *operand, *operand, beta.ctypes.data, *output)
    assert (c.get() == 2 * (rows @ rows.T) + 3).all()


# The interface


def test_counts(simulator, cupy):
    import cupyx

    pinned = cupyx.zeros_pinned(10, "float32")
    x = cupy.empty(10, "float32")
    before = simulator.counts()
    x.set(pinned)
    x[:5].set(np.zeros(5, "float32"))
    increment(x)
    x.get()
    change = simulator.counts() - before
    assert (change.uploads, change.pinned_uploads, change.uploaded_bytes) == (2, 1, 60)
    assert (change.launches, change.synchronizations, change.downloads, change.downloaded_bytes) == (1, 1, 1, 40)


def test_counts_of_pinned_downloads_and_reads(simulator, cupy):
    import cupyx

    x = cupy.zeros(10, "float32")
    before = simulator.counts()
    (-x).get(out=cupyx.empty_pinned(10, "float32"))
    x.get(out=np.empty(10, "float32"))
    change = simulator.counts() - before
    assert (change.downloads, change.pinned_downloads, change.global_reads) == (2, 1, 10)


def test_command_line(simulator, tmp_path):
    (tmp_path / "program.py").write_text("import sys, cupy; print(__name__, cupy.arange(int(sys.argv[1])).sum())")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, "-m", "gpusim", "program", "5"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["__main__", "10"]
