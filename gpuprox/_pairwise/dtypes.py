"""Choose how the rows of a call are held and computed on."""

from __future__ import annotations

from gpuprox._backends.routes import Route
from gpuprox._compiler.compose import Dtypes
from gpuprox._compiler.program import PLAIN_SUM_TERMS
from gpuprox._inputs.arrays import is_sparse
from gpuprox._inputs.integers import ROUNDED_INTEGERS
from gpuprox._inputs.options import Request
from gpuprox._inputs.sparse import as_csr
from gpuprox._types import Array, dtype_name, result_dtype, widest_float
from gpuprox.measure import Measure

# float32 holds every value of these.
_EXACT_IN_FLOAT32 = frozenset({"bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float32"})


def _has_long_rows(rows: Array) -> bool:
    indptr = as_csr(rows).indptr
    return bool((indptr[1:] - indptr[:-1] > PLAIN_SUM_TERMS).any())


def _compute_dtype(result: str, measure: Measure, route: Route, arrays: tuple[Array, ...], reference: Array) -> str:
    """A float32 result is computed in float64 wherever float32 would round the rows before they are subtracted."""
    if result == "float64":
        return result
    subtracts = measure.reads in ("numbers", "mixed")
    is_exact = not subtracts or (not measure.needs_float64 and _EXACT_IN_FLOAT32.issuperset(map(dtype_name, arrays)))
    # A sum over the columns that sparse rows share is not compensated, since its bits must not depend on their order.
    if is_exact and not (any(map(is_sparse, arrays)) and _has_long_rows(reference)):
        return result
    xp = route.backend.xp
    return "float64" if widest_float(xp, route.backend.device) != xp.float32 else result


def _stays_integer(measure: Measure, route: Route, arrays: tuple[Array, ...], compute: str) -> bool:
    """Whether rows are stored as the integers that they are, so that each pair is subtracted before it is rounded.

    That is for a device with no float64, and for `jit`, where no offset can be chosen to suit the values.
    """
    if route.backend.can_read_values and compute == "float64":
        return False
    name = dtype_name(arrays[0])
    if name not in ROUNDED_INTEGERS[compute] or any(dtype_name(array) != name for array in arrays):
        return False
    return "common_shift" in measure.invariances and not (measure.encode or measure.prepare)


def choose_dtypes(request: Request, route: Route, x: Array, reference: Array, *others: Array) -> Dtypes:
    measure, arrays = request.measure, (x, reference, *others)
    result = request.dtype or result_dtype(arrays, route.widest_float_name)
    if result == "float64" != route.widest_float_name:
        raise ValueError("dtype is float64, which the data's device or library does not have")
    compute = _compute_dtype(result, measure, route, arrays, reference)
    if any(map(is_sparse, arrays)):
        return Dtypes(compute, compute, result, sparse=True)
    if measure.reads == "numbers" and "bits" not in measure.accepts:
        if _stays_integer(measure, route, arrays, compute):
            return Dtypes(compute, dtype_name(x), result)
        rounds_integers = compute == "float32" and any(dtype_name(a) in ROUNDED_INTEGERS[compute] for a in arrays)
        return Dtypes(compute, compute, result, rounds_integers=rounds_integers)

    given = {dtype_name(array) for array in arrays}
    has_floats = any("float" in name for name in given)
    is_binary = request.bits or measure.reads == "presence" or given == {"bool"}
    may_omit = has_floats and request.nan_policy == "omit"
    can_pack = "bits" in measure.accepts and request.w is None and not may_omit
    if is_binary and can_pack and route.backend.supports("common_bits"):
        return Dtypes(compute, compute.replace("float", "int"), result, packed=True)
    if is_binary or measure.reads != "codes":
        return Dtypes(compute, compute, result)
    storage = result_dtype(arrays, route.widest_float_name) if has_floats else _code_dtype(given, route)
    return Dtypes(compute, storage, result)


def _code_dtype(given: set[str], route: Route) -> str:
    """An integer dtype in which different codes stay different."""
    if "uint64" in given and any(name.startswith("int") for name in given):
        raise TypeError("no dtype holds both uint64 and signed codes: convert X and Y to one dtype")
    has_64_bits = given & {"int64", "uint64"} or route.widest_float_name == "float64"
    return "int64" if has_64_bits else "int32"
