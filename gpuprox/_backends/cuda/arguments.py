"""The one argument of every kernel: a struct, which the host fills and kernels read by name."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuprox._backends.cuda.intrinsics import C_TYPES
from gpuprox._compiler.program import Program

# Each field's dtype, with a "*" for a pointer. "compute", "storage" and "result" stand for the program's dtypes.
_FIELDS = {
    # The job. For sparse rows, `x` and `y` are the stored values, and each row has a start and a stop among them.
    "x": "storage*",
    "x_indices": "int64*",
    "x_starts": "int64*",
    "x_stops": "int64*",
    "x_stats": "compute*",
    "x_stat_count": "int64",
    "x_index": "int64*",
    "x_count": "int64",  # the rows that the job takes: all n, or those in the index
    "n": "int64",
    "y": "storage*",
    "y_indices": "int64*",
    "y_starts": "int64*",
    "y_stops": "int64*",
    "y_stats": "compute*",
    "y_stat_count": "int64",
    "y_index": "int64*",
    "y_count": "int64",
    "m": "int64",
    "width": "int64",
    "is_aligned": "int64",  # whether the rows can be read as whole vectors
    "x_bytes": "int32*",
    "y_bytes": "int32*",
    "byte_words": "int64",  # in a row of bytes
    "column_operands": "compute*",
    "column_operand_count": "int64",
    "batch_table": "int64*",
    "batch": "int64",  # the one that `in_batch` has pointed at
    "diagonal": "int64",
    # The inverted index of some rows of a sparse y: see `sparse_kernels.py`.
    "index_starts": "int32*",
    "index_keys": "int32*",
    "index_values": "compute*",
    "index_bucket_bits": "int64",
    "index_first_row": "int64",
    # This launch: the part of the job that its grid covers or, for a list, the items in all batches.
    "first_batch": "int64",
    "first_row": "int64",
    "row_stop": "int64",
    "tiles_per_group": "int64",
    "tiles": "int64*",  # if only these are measured: for each, the number of a leaf of x and of a leaf of y
    "total_items": "int64",
    "y_block_rows": "int64",  # that one thread sums over
    # The result.
    "out": "result*",
    "mirrors": "int64",  # whether to compute only the upper half of a matrix, and store each value twice
    # Of single rows.
    "out_stats": "result*",
    "out_bytes": "int8*",
    "padded_width": "int64",
    "nan_flag": "int32*",
    # Of a search.
    "out_i": "int64*",
    "out_j": "int64*",
    "y_labels": "int64*",  # the number by which each row of y that the job takes is listed
    "bounds": "result*",
    "breaks_ties": "int64",  # whether a pair at its bound must also come before that bound's label
    "bound_labels": "int64*",
    "pair_count": "int64*",
    "capacity": "int64",  # of the list of pairs
    "max_counted": "int64",  # beyond which the count need not be right
    # Of a fold: see `segments.py`.
    "fold_values": "compute*",
    "fold_columns": "int64",
    "fold_part_stride": "int64",
    "segments": "int64*",
    "segment_count": "int64",
    "segments_of_runs": "int64*",
}
_PLACES = {name: place for place, name in enumerate(_FIELDS)}
# Those of each pair operand: its address and its steps. {0} is its number.
_PAIR_FIELDS = {"pair_{0}": "compute*", "pair_{0}_batch": "int64", "pair_{0}_i": "int64", "pair_{0}_j": "int64"}


def scalar_field(program: Program, name: str) -> str:
    return f"scalar_{program.scalar_names.index(name)}"


@lru_cache(maxsize=512)
def fields_of(program: Program) -> dict[str, str]:
    """The fields and their dtypes, with more for the program's pair operands and scalars."""
    fields = dict(_FIELDS)
    for leaf in program.pair_leaves:
        fields |= {name.format(leaf.value): dtype for name, dtype in _PAIR_FIELDS.items()}
    fields |= {scalar_field(program, name): "compute" for name in program.scalar_names}
    dtypes = {"compute": program.compute_dtype, "storage": program.storage_dtype, "result": program.result_dtype}
    return {name: re.sub("|".join(dtypes), lambda role: dtypes[role[0]], dtype) for name, dtype in fields.items()}


def declaration(program: Program) -> str:
    members = (
        f"  {C_TYPES[dtype.removesuffix('*')]} {'*' if dtype.endswith('*') else ''}{name};\n"
        for name, dtype in fields_of(program).items()
    )
    return f"struct Arguments {{\n{''.join(members)}}};"


class _Layout(NamedTuple):
    """The struct as the host writes it: first the fields of 64 bits, and then the scalars."""

    packer: struct.Struct
    dtype: np.dtype


@cache
def _layout(field_count: int, scalar_count: int, compute_dtype: str) -> _Layout:
    packer = struct.Struct(f"{field_count}q{scalar_count}{np.dtype(compute_dtype).char}0q")
    return _Layout(packer, np.dtype([("bytes", "uint8", packer.size)]))


def pack(
    program: Program, values: Mapping[str, Any], scalars: Mapping[str, Any], pair_fields: Sequence[int] = ()
) -> np.ndarray:
    """The struct, which CuPy passes by value. An array stands as its address, and a field that is not given is 0."""
    fields = [0] * len(_FIELDS)
    for name, value in values.items():
        if value is not None:
            fields[_PLACES[name]] = value.data.ptr if isinstance(value, cupy.ndarray) else value
    fields += pair_fields
    numbers = [float(scalars[name]) for name in program.scalar_names]
    if program.compute_dtype == "float32":  # `struct` refuses a number that would round to infinity
        numbers = [ctypes.c_float(number).value for number in numbers]
    layout = _layout(len(fields), len(numbers), program.compute_dtype)
    return np.frombuffer(layout.packer.pack(*fields, *numbers), layout.dtype)
