"""Each column's part in the distances of paired rows."""

from __future__ import annotations

import math
from typing import Any

from gpuprox._backends.per_column import per_column
from gpuprox._compiler.contributions import contributions_program
from gpuprox._inputs.arrays import is_series, is_sparse
from gpuprox._inputs.door import Data
from gpuprox._inputs.forking import no_fork
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.matrices import paired_count, paired_job
from gpuprox._ranges import blocks_or_empty
from gpuprox._types import Array

_BYTES_PER_NUMBER = 128  # of a block: the temporaries of a long term


def dense(rows: Any) -> Any:
    """The result has a value for every column anyway."""
    return rows.toarray() if is_sparse(rows) else rows


def paired_contributions(comparison: Comparison) -> Array:
    """Of shape (..., pairs, width), in the route's storage."""
    fit, route, backend = comparison.fit, comparison.route, comparison.backend
    program = contributions_program(fit.programs.specialization)
    count = paired_count(comparison)
    shape = (*comparison.batch_shape, count, fit.width)
    route.storage.ensure_room(math.prod(shape) * comparison.itemsize, shape, "pass fewer rows at a time")
    row_bytes = _BYTES_PER_NUMBER * fit.width * max(1, math.prod(comparison.batch_shape))

    def of_block(start: int, stop: int) -> Array:
        values = route.download(per_column(backend, paired_job(comparison, program, start, stop)))
        comparison.limits.report(math.prod(values.shape[:-1]))
        return values

    with comparison.scope(), comparison.showing_progress(count) as comparison.limits:
        blocks = blocks_or_empty(count, backend.block_bytes(comparison.limits) / row_bytes)
        result = route.storage.concat_blocks((of_block(*block) for block in blocks), count, -2)
    comparison.emit_warnings()
    return result


def _is_row_of_a_table(value: Any, data: Data) -> bool:
    return is_series(value) and hasattr(value, "iloc") and data.schema is not None and data.schema.has_names


def like_the_input(values: Array, given: list[tuple[Any, Data]]) -> Any:
    """As a table, if X or Y is one, or as a series if they are rows of one. `given` has each as it came and as read."""
    tables = [data.table for _, data in given if data.table is not None]
    tables += [value.to_frame().T for value, data in given if _is_row_of_a_table(value, data)]
    if not tables or values.ndim > 2:
        return values
    with no_fork:  # narwhals is slow to import, and arrays never need it
        from gpuprox._inputs.result_tables import labelled

    # Columns were matched to the reference's, and go back to the order of the first table.
    schema = next(data.schema for _, data in given if data.schema)
    own_names = list(getattr(tables[0], "column_names", tables[0].columns))
    if schema.has_names and schema.names != own_names:
        values = values[..., [schema.names.index(name) for name in own_names]]
    indexes = [data.row_labels for _, data in given if data.table is not None and len(data.table) == len(values)]
    return labelled(tables[0], values, next(iter(indexes), None), own_names)
