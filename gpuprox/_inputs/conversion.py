"""Turn lists, masked arrays, objects and other libraries' values into arrays."""

from __future__ import annotations

import decimal
import numbers
import reprlib
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuprox._inputs.arrays import is_array, is_mapped, is_sparse, library
from gpuprox._inputs.integers import LARGEST_EXACT_INTEGER
from gpuprox._inputs.sharding import without_explicit_sharding
from gpuprox._inputs.sparse import check_sparse_indices, from_pydata_sparse
from gpuprox._messages import DtypeError
from gpuprox._types import Array, dtype_name, result_dtype

_NARROW_FLOATS = ("bfloat16", "float4_", "float6_", "float8_")  # extensions of NumPy, with little arithmetic
_PEEKED_ITEMS = 100  # of an array of objects, to tell whether it holds vectors


def is_missing(item: Any) -> bool:
    """None, NaN, NaT, pandas' NA and NumPy's masked constant."""
    if getattr(item, "ndim", 0):
        return False
    equals_itself = item == item
    return item is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def missing_mask(items: np.ndarray) -> np.ndarray:
    if items.dtype.kind not in "OT":
        return items != items
    return np.fromiter(map(is_missing, items.flat), bool, items.size).reshape(items.shape)


def is_number(item: Any) -> bool:
    return isinstance(item, numbers.Real | decimal.Decimal | np.bool_)


def numbers_from_objects(items: np.ndarray) -> np.ndarray:
    """Python's numbers in the dtype that keeps them best."""
    kinds = set(map(type, items.flat))
    if kinds and all(issubclass(kind, bool | np.bool_) for kind in kinds):
        return items.astype(bool)
    if kinds and all(issubclass(kind, numbers.Integral) for kind in kinds):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= items.min() and items.max() <= np.iinfo(dtype).max:
                return items.astype(dtype)
    return items.astype(float)


def _unmasked(value: Any) -> Any:
    """NaN or None in place of what is masked, in nested lists too. `np.asarray` would drop the masks."""
    if isinstance(value, np.ma.MaskedArray):
        if not np.ma.is_masked(value):
            return np.asarray(value)
        if value.dtype.kind not in "biuf":
            return np.where(np.ma.getmaskarray(value), np.array(None), np.asarray(value).astype(object))
        return np.ma.filled(value.astype(value.dtype if value.dtype.kind == "f" else float), np.nan)
    if isinstance(value, list | tuple) and "numpy.ma" in sys.modules:
        may_hold_masks = any(issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in set(map(type, value)))
        return [_unmasked(item) for item in value] if may_hold_masks else value
    return value


def as_numpy(value: Any, argument: str) -> np.ndarray:
    """Lists, series and NumPy's subclasses as a plain array. Numbers get a native dtype, and gaps become NaN."""
    value = _unmasked(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{argument} must have rows of equal length") from error
    if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
        return np.asarray(value, object)  # NumPy would make text of the numbers that stand beside text
    if array.dtype == object and array.ndim:
        return _from_objects(array, argument)
    if array.dtype.name.startswith(_NARROW_FLOATS):
        return array.astype(np.float32)
    return array if array.dtype.isnative or is_mapped(array) else array.astype(array.dtype.newbyteorder("="))


def _from_objects(array: np.ndarray, argument: str) -> np.ndarray:
    is_column = array.shape[1:] in ((), (1,))
    if is_column and any(isinstance(item, np.ndarray | list) and np.ndim(item) for item in array.flat[:_PEEKED_ITEMS]):
        return stack_vectors(array.flat, argument)
    missing = missing_mask(array)
    if not all(map(is_number, array[~missing])):
        return array
    return numbers_from_objects(np.where(missing, np.nan, array) if missing.any() else array)


def stack_vectors(vectors: Iterable[Any], argument: str) -> np.ndarray:
    """A matrix of lists or arrays. A missing one becomes a row of NaN."""
    rows = [vector if hasattr(vector, "__len__") else None for vector in vectors]
    present = as_numpy([row for row in rows if row is not None], argument)
    if len(present) == len(rows):
        return present
    dtype = result_dtype((present,)) if holds_numbers(present) else object
    matrix = np.full((len(rows), *present.shape[1:]), np.nan, dtype)
    matrix[[row is not None for row in rows]] = present
    return matrix


def with_exact_integers(value: Any, array: Array) -> Array:
    """Undo the rounding of large integers that were converted to float64 because of a gap or a float beside them.

    `array` is `value` after conversion. The result is an array of objects if any was rounded, and otherwise `array`.
    """
    if not isinstance(array, np.ndarray) or array.dtype != "float64" or array.ndim > 2:
        return array
    was_float = isinstance(value, np.ndarray) and value.dtype == "float64"
    if was_float or not (np.abs(array) >= LARGEST_EXACT_INTEGER).any():
        return array
    items = np.array(value, object)
    has_large = any(
        isinstance(item, int | np.integer) and abs(int(item)) > LARGEST_EXACT_INTEGER for item in items.flat
    )
    return np.where(np.isnan(array), np.array(None), items) if has_large and items.shape == array.shape else array


def stacked(value: Any, argument: str) -> Any:
    """A list of another library's arrays as one array of that library. Anything else is returned as it is."""
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if first is value:
        return value
    if is_sparse(first) and library(first) == "numpy":
        return sys.modules["scipy.sparse"].vstack([row.reshape(1, -1) if row.ndim == 1 else row for row in value])
    if library(first) == "numpy" or not is_array(first):
        return value
    from array_api_compat import array_namespace, device

    items = [stacked(item, argument) for item in value]
    if any(library(item) != library(first) or device(item) != device(first) for item in items):
        raise TypeError(f"{argument} is a list of arrays, which must all have one library and device")
    if len({tuple(item.shape) for item in items}) > 1:
        raise ValueError(f"{argument} must have rows of equal length")
    return array_namespace(first).stack(items)


def as_any_array(value: Any, argument: str) -> Array:
    """An array of the value's own library, or else of NumPy. It may hold text, dates or objects."""
    value = stacked(value, argument)
    if library(value) == "sparse":
        value = from_pydata_sparse(value, argument)
    if is_sparse(value):
        check_sparse_indices(value, argument)
        return value
    is_other_library = is_array(value) and not isinstance(value, np.ndarray | np.generic)
    return without_explicit_sharding(value) if is_other_library else as_numpy(value, argument)


def holds_numbers(array: Array) -> bool:
    return dtype_name(array).startswith(("bool", "int", "uint", "float", "bfloat"))


def as_array(value: Any, argument: str) -> Array:
    """An array of real numbers."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype.isbuiltin == 1:
        return value
    array = as_any_array(value, argument)
    require_real_numbers(array, value, argument)
    return array


def require_real_numbers(array: Array, value: Any, argument: str) -> None:
    """`value` is what the caller gave, and `array` is what it became."""
    name = dtype_name(array)
    if library(array) == "torch" and "sparse" in str(getattr(array, "layout", "")):
        raise TypeError(f"{argument} is a sparse tensor: make it dense, or pass a SciPy or CuPy sparse matrix")
    if name.startswith("complex"):
        raise DtypeError(f"Complex data not supported: {argument} is complex, so pass its real part or its magnitude")
    if getattr(array.dtype, "names", None):
        raise DtypeError(f"{argument} is a structured array: pass it as a table, such as pandas.DataFrame({argument})")
    if not array.ndim and not holds_numbers(array):
        raise DtypeError(f"{argument} must hold numbers, got {reprlib.repr(value)}: pass an array, a list or a table")
    if not holds_numbers(array):
        raise DtypeError(f"{argument} must hold numbers, got {name} values: convert them, as with astype(float)")
