"""The small language of irregular loops, each written once for Numba and for `cupyx.jit`.

A loop is a Python function of flat pointers and 64-bit integers, and may call other such functions. It may use `//` and
`%` only on numbers that are not negative, and `abs` and `math`'s `sqrt` only on 64-bit floats.

Its first arguments say which jobs to run: a table and its length or, for `NumberedJobs`, the stage and the bounds of a
range of numbers. Then come scratch space, the size of one worker's scratch, and a flag that asks it to stop. Its own
arguments follow.

A worker is a thread on the CPU, and a warp on a GPU. The names below stand as they are on the CPU, where a worker has
one lane. For a GPU they are replaced, so that the lanes of a warp share each loop that steps by `LANES`. All the lanes
must reach a call of `sync`, `broadcast_chunk` or a vote together. Jobs that are sequential have a thread for a worker
on a GPU too, and their loop uses neither lanes nor chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from gpuprox._ranges import Block

Loop = Callable[..., None]

# Plain numbers would be 32-bit in a CUDA kernel.
ZERO = np.int64(0)
ONE = np.int64(1)
FLOAT_ZERO = np.float64(0)
LANES = np.int64(1)
CHUNK = np.int64(2048)  # the integers that a lane works on at a time, which stay in the nearest cache


class NumberedJobs(NamedTuple):
    """Jobs that a loop derives from their numbers, so that they need no table.

    Each stage starts when the one before it has ended. Its jobs are numbered from 0, one kind after another.
    """

    counts: np.ndarray  # of jobs, as (stages, kinds)
    work: np.ndarray  # of one job of each kind
    are_sequential: bool = False  # no job can be shared among lanes

    def blocks(self, stage: int, size: float, unit: int = 1) -> list[Block]:
        """Ranges of a stage's numbers that each hold about `size` of work. They start at multiples of `unit`."""
        counts = self.counts[stage]
        count = int(counts.sum())
        if counts @ self.work <= size:
            return [(0, count)]
        numbers = np.cumsum([0, *counts])
        work_before = np.cumsum([0, *(counts * self.work)])
        cuts = np.interp(np.arange(0, work_before[-1], size), work_before, numbers)
        starts = np.unique(cuts.astype(np.int64) // unit * unit).tolist()
        return list(zip(starts, [*starts[1:], count]))


Jobs = np.ndarray | NumberedJobs


def lane() -> Any:
    return ZERO


def first_job() -> Any:
    return ZERO


def job_step() -> Any:
    return ONE


def sync() -> None:
    """Wait for the worker's other lanes, so that what each has written can be read."""


def offset(pointer: Any, places: Any) -> Any:
    return pointer + places


def as_int32(pointer: Any) -> Any:
    """The same address, as a pointer to 32-bit integers."""
    raise NotImplementedError("only a compiled loop has pointers")


def as_float64(pointer: Any) -> Any:
    """The same address, as a pointer to 64-bit floats."""
    raise NotImplementedError("only a compiled loop has pointers")


def count_bits(word: Any) -> Any:
    """How many of the 64 bits of an integer are set."""
    raise NotImplementedError("only a compiled loop has words")


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two 64-bit integers, for a condition that cannot be predicted. LLVM would make `if` a branch."""
    raise NotImplementedError("only a compiled loop can do without a branch")


def at_difference(table: Any, a: Any, b: Any) -> Any:
    """`table[a - b]` for 32-bit integers, in the fewest instructions for a loop in which only `a` changes."""
    return offset(table, -b)[a]


def increment(counters: Any, place: Any) -> None:
    """Add 1 to a 32-bit counter, to which other lanes may be adding too."""
    counters[place] += 1


# Votes among the lanes.


def count_lanes(condition: Any) -> Any:
    return np.int64(condition)


def count_earlier_lanes(condition: Any) -> Any:
    return ZERO


def first_lane(condition: Any) -> Any:
    """The first for which the condition holds, or else the last."""
    return ZERO


# Chunks. On a GPU they are short and always whole, so that loops over them unroll and they stay in registers.


def empty_chunk() -> Any:
    """Room for `CHUNK` 64-bit integers, of this lane alone."""
    raise NotImplementedError("only a compiled loop has pointers")


def chunk_length(remaining: Any) -> Any:
    """How many of the remaining values the next chunk takes. On a GPU it is `CHUNK`, so the values must be padded."""
    return min(remaining, CHUNK)


def broadcast_chunk(pointer: Any) -> Any:
    """A chunk that every lane will read, until the next call. A GPU syncs, and copies it to shared memory."""
    return pointer


PLAIN_FUNCTIONS = (
    lane, first_job, job_step, sync, at_difference, increment,
    count_lanes, count_earlier_lanes, first_lane, chunk_length, broadcast_chunk,
)  # fmt: skip
"""Those that the CPU compiles as they stand. The others need LLVM's own instructions."""


def argument_types(jobs: Jobs, own_arguments: Sequence[Any]) -> tuple[str, ...]:
    """The types that a loop is compiled for: dtypes, with a "*" for a pointer."""
    which_jobs = ("int64", "int64", "int64") if isinstance(jobs, NumberedJobs) else ("int64*", "int64")
    own = ("int64" if isinstance(argument, int) else f"{argument.dtype.name}*" for argument in own_arguments)
    return *which_jobs, "int64*", "int64", "int64*", *own


def helpers_of(loop: Loop) -> dict[str, FunctionType]:
    """The functions that a loop calls, directly or through others, apart from those of the language."""
    helpers: dict[str, FunctionType] = {}
    for name in loop.__code__.co_names:
        value = loop.__globals__.get(name)
        if isinstance(value, FunctionType) and value.__module__ != __name__:
            helpers |= {name: value, **helpers_of(value)}
    return helpers
