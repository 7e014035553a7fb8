"""The one argument of every kernel: a struct, which the host fills and kernels read by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from gpuprox._compiler.program import Program

# Each field's dtype, with a "*" for a pointer. "compute", "storage" and "result" stand for the program's dtypes.
_FIELDS = {
    # The job. For sparse rows, `x` and `y` are the stored values.
    "x": "storage*",
    "x_indices": "int64*",
    "x_indptr": "int64*",
    "x_stats": "compute*",
    "x_index": "int64*",
    "n": "int64",
    "y": "storage*",
    "y_indices": "int64*",
    "y_indptr": "int64*",
    "y_stats": "compute*",
    "y_index": "int64*",
    "m": "int64",
    "width": "int64",
    "column_operands": "compute*",
    "column_operand_count": "int64",
    "batch_table": "int64*",
    "diagonal": "int64",
    # The inverted index of some rows of a sparse y: see `sparse_kernels.py`.
    "index_starts": "int32*",
    "index_keys": "int32*",
    "index_values": "compute*",
    "index_bucket_bits": "int64",
    "index_first_row": "int64",
    # This launch: where its grid starts or, for a list, the items in a batch and in all.
    "first_batch": "int64",
    "first_row": "int64",
    "batch_items": "int64",
    "total_items": "int64",
    # The result.
    "out": "result*",
    "mirrors": "int64",  # whether to compute only the upper half of a matrix, and store each value twice
    "out_i": "int64*",
    "out_j": "int64*",
    "bounds": "result*",
    "pair_count": "int64*",
    "capacity": "int64",  # of the list of pairs
}
C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}


def scalar_field(program: Program, name: str) -> str:
    return f"scalar_{program.scalar_names.index(name)}"


@lru_cache(maxsize=512)
def fields_of(program: Program) -> dict[str, str]:
    """The fields and their dtypes, with one more for each of the program's scalars."""
    fields = _FIELDS | {scalar_field(program, name): "compute" for name in program.scalar_names}
    dtypes = {"compute": program.compute_dtype, "storage": program.storage_dtype, "result": program.result_dtype}
    return {name: re.sub("|".join(dtypes), lambda role: dtypes[role[0]], dtype) for name, dtype in fields.items()}


def declaration(program: Program) -> str:
    members = (
        f"  {C_TYPES[dtype.removesuffix('*')]} {'*' if dtype.endswith('*') else ''}{name};\n"
        for name, dtype in fields_of(program).items()
    )
    return f"struct Arguments {{\n{''.join(members)}}};"


def pack(program: Program, values: Mapping[str, Any]) -> np.ndarray:
    """The struct, which CuPy passes by value. An array stands as its address, and a field that is not given is 0."""
    layout = [(name, "uint64" if dtype.endswith("*") else dtype) for name, dtype in fields_of(program).items()]
    packed = np.zeros(1, np.dtype(layout, align=True))
    with np.errstate(over="ignore"):
        for name, value in values.items():
            if value is not None:
                packed[name] = value.data.ptr if hasattr(value, "device") else value
    return packed
