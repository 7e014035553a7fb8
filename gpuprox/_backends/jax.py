"""Operations under JAX's transforms. Imported only for a caller who has JAX.

`jax.custom_vjp` would lose forward mode. So there are two primitives: one runs a kernel, and the other is its forward
derivative. That is array code if it is ever evaluated, and the backward kernel when `grad` transposes it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gpuprox._backends.base import Backend
from gpuprox._backends.fused.backend import Fused
from gpuprox._backends.fused.derivatives import Function, as_array_code, of_places
from gpuprox._backends.fused.kernels import has_backward_kernel, has_kernel, run_kernel
from gpuprox._backends.fused.operation import Operation, with_leading_axis
from gpuprox._backends.job import Job, Rows
from gpuprox._backends.native import cpu_backend, cuda_backend
from gpuprox._backends.portable.backend import Portable
from gpuprox._backends.subnormals import keeping_subnormals
from gpuprox._types import Array


class _Looping(Portable):
    """Measures blocks of rows in a loop of XLA's own, which would otherwise plan to hold them all at once."""

    def _matrix_rows(self, job: Job) -> Array:
        height = self._items_that_fit(job, job.y.count * job.x.width)
        if height >= job.x.count:
            return super()._matrix_rows(job)

        @jax.checkpoint
        def matrix_row(row: Rows) -> Array:
            x = jax.tree.map(lambda array: array[..., None, :], row)
            return self._by_broadcasting(job._replace(x=x))[..., 0, :]

        rows = jax.tree.map(lambda array: jnp.moveaxis(array, -2, 0), job.x)
        return jnp.moveaxis(jax.lax.map(matrix_row, rows, batch_size=max(1, int(height))), 0, -2)


def _portable(kind: type[Portable]) -> Backend:
    return kind(jnp, None, can_read_values=False, needs_gradients=True, in_one_block=True)


def traced_backend(arrays: Sequence[Array]) -> Backend:
    """Not cached, since its integers follow JAX's setting for 64 bits."""
    if any(jax.typeof(array).sharding.mesh.size > 1 for array in arrays):
        return _portable(Portable)
    return Fused(jnp, None, _apply, on_host=False, can_read_values=False)


def _apply(operation: Operation, arrays: Sequence[Array]) -> Sequence[Array]:
    if not has_kernel(operation.program):
        return _array_code(operation)(*arrays)
    return _kernel.bind(*arrays, operation=operation)


def _array_code(operation: Operation) -> Function:
    return as_array_code(operation, _portable(_Looping), jax.vjp)


def _jvp(function: Function, arrays: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
    """Leaves out the tangents that JAX knows to be zero."""
    places = [place for place, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    moving = [[values[place] for place in places] for values in (arrays, tangents)]
    return jax.jvp(of_places(function, arrays, places), *moving)[1]


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    @partial(jax.jit, static_argnames="operation")
    def compiled(*arrays: Array, operation: Operation) -> list[Array]:
        return primitive.bind(*arrays, operation=operation)

    primitive.def_impl(jax.disable_jit(False)(compiled))
    return primitive


# The primitive that runs a kernel.

_kernel = _primitive("gpuprox_kernel")


@_kernel.def_abstract_eval
def _output_types(*arrays: Array, operation: Operation) -> list[Any]:
    outputs = operation.outputs(arrays)
    return [jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in outputs]


def _run_into(backend: Backend, operation: Operation, outs: Sequence[Array], arrays: Sequence[Array]) -> None:
    for out, result in zip(outs, run_kernel(backend, operation, arrays, outs[0])):
        if not backend.xp.may_share_memory(out, result):
            out[...] = result


def _run_on_cpu(operation: Operation, context: Any, outs: Sequence[Any], *buffers: Any) -> None:
    with keeping_subnormals():
        _run_into(cpu_backend(), operation, list(map(np.asarray, outs)), list(map(np.asarray, buffers)))


def _run_on_gpu(operation: Operation, context: Any, outs: Sequence[Any], *buffers: Any) -> None:
    from gpuprox._backends.cuda import interop

    _, number = buffers[0].__dlpack_device__()
    with interop.stream_scope(number, context.stream):
        backend = cuda_backend(number)
        _run_into(backend, operation, list(map(backend.xp.asarray, outs)), list(map(backend.xp.asarray, buffers)))


def _callback_for(module: Any) -> Callable[..., None] | None:
    """None if the program may leave this process, is spread over devices, or is for a device with no kernels."""
    is_spread = getattr(module.axis_context, "num_devices", None) != 1
    if is_spread or module.lowering_parameters.for_export:
        return None
    if tuple(module.platforms) == ("cpu",):
        return _run_on_cpu
    return _run_on_gpu if tuple(module.platforms) == ("cuda",) and find_spec("cupy") else None


def _lower_kernel(context: Any, *values: Any, operation: Operation) -> Any:
    from jax.experimental.buffer_callback import buffer_callback

    callback = _callback_for(context.module_context)
    if callback is None:
        function = _array_code(operation)
    else:
        function = buffer_callback(partial(callback, operation), list(context.avals_out))
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _batch_kernel(arrays: Sequence[Array], axes: Sequence[int | None], *, operation: Operation) -> tuple[Any, Any]:
    outputs = _apply(operation, operation.batched(jnp, arrays, axes))
    return outputs, [0] * len(outputs)


def _kernel_jvp(arrays: Sequence[Array], tangents: Sequence[Array], *, operation: Operation) -> tuple[Any, Any]:
    outputs = _apply(operation, arrays)
    if not has_backward_kernel(operation):
        return outputs, _jvp(_array_code(operation), arrays, tangents)
    is_moving = [type(tangent) is not ad.Zero for tangent in tangents]
    moving = [tangent for tangent, moves in zip(tangents, is_moving) if moves]
    result = jax.lax.stop_gradient(outputs[0])
    return outputs, _tangent.bind(*arrays, result, *moving, operation=operation.backward(is_moving))


mlir.register_lowering(_kernel, _lower_kernel)
batching.primitive_batchers[_kernel] = _batch_kernel
ad.primitive_jvps[_kernel] = _kernel_jvp

# The primitive for a forward derivative. It takes the operands, the result, and a tangent for each that is `wanted`.

_tangent = _primitive("gpuprox_tangent")


def _split(operation: Operation, arguments: Sequence[Any]) -> tuple[list[Any], Any, list[Any]]:
    count = len(operation.operands)
    return list(arguments[:count]), arguments[count], list(arguments[count + 1 :])


@_tangent.def_abstract_eval
def _tangent_type(*arguments: Array, operation: Operation) -> list[Any]:
    return [_split(operation, arguments)[1]]


def _tangent_as_array_code(*arguments: Array, operation: Operation) -> list[Array]:
    operands, result, tangents = _split(operation, arguments)
    places = operation.wanted_places
    function = of_places(_array_code(operation.forward()), operands, places)
    _, (tangent,) = jax.jvp(function, [operands[place] for place in places], tangents)
    return [jnp.broadcast_to(tangent, result.shape)]


def _batch_tangent(arguments: Sequence[Array], axes: Sequence[int | None], *, operation: Operation) -> tuple[Any, Any]:
    leading, size = with_leading_axis(jnp, arguments, axes)
    operands, result, tangents = _split(operation, leading)
    for k, place in enumerate(operation.wanted_places):
        operands[place], tangents[k] = jnp.broadcast_arrays(operands[place], tangents[k])
    result = jnp.broadcast_to(result, (size, *result.shape[1:]))
    return _tangent.bind(*operands, result, *tangents, operation=operation), [0]


def _tangent_jvp(arguments: Sequence[Array], tangents: Sequence[Array], *, operation: Operation) -> tuple[Any, Any]:
    outputs = _tangent.bind(*arguments, operation=operation)
    return outputs, _jvp(partial(_tangent_as_array_code, operation=operation), arguments, tangents)


def _transpose_tangent(cotangents: Sequence[Array], *arguments: Array, operation: Operation) -> list[Array | None]:
    operands, result, tangents = _split(operation, arguments)
    gradients = _apply(operation, [*operands, result, ad.instantiate_zeros(cotangents[0])])
    of_tangents = [gradient if ad.is_undefined_primal(t) else None for gradient, t in zip(gradients, tangents)]
    return [None] * (len(operands) + 1) + of_tangents


mlir.register_lowering(_tangent, mlir.lower_fun(_tangent_as_array_code, multiple_results=True))
batching.primitive_batchers[_tangent] = _batch_tangent
ad.primitive_jvps[_tangent] = _tangent_jvp
ad.primitive_transposes[_tangent] = _transpose_tangent
