"""Choose how the rows of a call are held and computed on."""

from __future__ import annotations

from gpuprox._backends.routes import Route
from gpuprox._compiler.compose import Dtypes
from gpuprox._inputs.arrays import is_sparse
from gpuprox._inputs.options import Request
from gpuprox._types import Array, dtype_name, result_dtype


def choose_dtypes(request: Request, route: Route, arrays: tuple[Array, ...]) -> Dtypes:
    measure = request.measure
    compute = request.dtype or result_dtype(arrays, route.widest_float_name)
    if compute == "float64" != route.widest_float_name:
        raise ValueError("dtype is float64, which the data's device or library does not have")
    if any(map(is_sparse, arrays)):
        return Dtypes(compute, compute, sparse=True)
    if measure.reads == "numbers" and "bits" not in measure.accepts:
        return Dtypes(compute, compute)

    given = {dtype_name(array) for array in arrays}
    has_floats = any("float" in name for name in given)
    is_binary = request.bits or measure.reads == "presence" or given == {"bool"}
    may_omit = has_floats and request.nan_policy == "omit"
    can_pack = "bits" in measure.accepts and request.w is None and not may_omit
    if is_binary and can_pack and route.backend.supports("common_bits"):
        return Dtypes(compute, compute.replace("float", "int"), packed=True)
    if is_binary or measure.reads != "codes":
        return Dtypes(compute, compute)
    return Dtypes(compute, result_dtype(arrays, route.widest_float_name) if has_floats else _code_dtype(given, route))


def _code_dtype(given: set[str], route: Route) -> str:
    """An integer dtype in which different codes stay different."""
    if "uint64" in given and any(name.startswith("int") for name in given):
        raise TypeError("no dtype holds both uint64 and signed codes: convert X and Y to one dtype")
    has_64_bits = given & {"int64", "uint64"} or route.widest_float_name == "float64"
    return "int64" if has_64_bits else "int32"
