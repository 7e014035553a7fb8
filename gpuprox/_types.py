"""Names for the objects of the array API standard, which has no static types of its own, and facts about them."""

from __future__ import annotations

from functools import cache
from itertools import zip_longest
from typing import Any

type Array = Any
type DType = Any
type Namespace = Any


@cache
def _name(_: Any, dtype: DType) -> str:
    return getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]


def dtype_name(array: Array) -> str:
    """As NumPy spells it, whatever the library."""
    return _name(array.__class__, array.dtype)


def widest_float(xp: Namespace, device: Any) -> DType:
    return xp.__array_namespace_info__().dtypes(device=device, kind="real floating").get("float64", xp.float32)


def result_dtype(arrays: tuple[Array, ...], widest: str = "float64") -> str:
    """The dtype of results: float32 for floats that are no wider, and otherwise the widest float."""
    return "float32" if all(dtype_name(a) in ("float32", "float16", "bfloat16") for a in arrays) else widest


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """As NumPy's, which would fix the sizes that a compiler keeps symbolic."""
    if not any(shapes):
        return ()
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(size != first for size in others):
            raise ValueError(f"shapes {shapes} do not broadcast")
        result.append(int(first) if hasattr(first, "dtype") else first)  # `torch.jit.trace` gives sizes as tensors
    return tuple(reversed(result))


def bool_as_uint8(xp: Namespace, values: Array) -> Array:
    """With booleans as 0 and 1, since the standard neither sorts nor adds them."""
    return xp.astype(values, xp.uint8) if values.dtype == xp.bool else values


def require_extension(xp: Namespace, extension: str, purpose: str) -> None:
    """The standard lets a library leave out `linalg` and `fft`."""
    if not hasattr(xp, extension):
        raise TypeError(
            f"{purpose} needs the array API's {extension} extension, which {xp.__name__} lacks: "
            "convert the data to NumPy"
        )


def sign_of(xp: Namespace, values: Array) -> Array:
    """As `xp.sign`, which for PyTorch assigns through a mask, and so fails under `vmap`."""
    ones = xp.ones_like(values)
    nan_or_zero = xp.where(xp.isnan(values), values, xp.zeros_like(values))
    return xp.where(values > 0, ones, xp.where(values < 0, -ones, nan_or_zero))


def diagonal_of(xp: Namespace, matrices: Array) -> Array:
    """Of square matrices. The standard has this only in `linalg`, which a library may lack."""
    if hasattr(xp, "linalg"):
        return xp.linalg.diagonal(matrices)
    n = matrices.shape[-1]
    return xp.reshape(matrices, (*matrices.shape[:-2], n * n))[..., :: n + 1]


def drop_axes(array: Array, *dropped: bool) -> Array:
    """Without those of its last axes that stand for a vector. NumPy gives a scalar if none is left."""
    if not any(dropped):
        return array
    array = array[(..., *(0 if drop else slice(None) for drop in dropped))]
    return array if array.ndim else array[()]
