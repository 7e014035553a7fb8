"""What an engine is given: prepared rows, the operands they share, and the limits of the call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpuprox._types import Array

if TYPE_CHECKING:
    from collections.abc import Callable

    from gpuprox._compiler.graph import Program

DEFAULT_MEMORY = 256 * 2**20
NO_SKIP = -(2**62)  # a diagonal that no matrix has


class Csr:
    """Sparse rows, with each row's columns in order. Places and columns are 64-bit."""

    def __init__(self, data: Array, columns: Array, starts: Array, width: int) -> None:
        self.data, self.columns, self.starts = data, columns, starts
        self.shape, self.itemsize = (starts.shape[0] - 1, width), data.itemsize

    def __getitem__(self, key: tuple[Any, slice, slice]) -> Csr:
        return Csr(self.data, self.columns, self.starts[key[1].start : key[1].stop + 1], self.shape[1])


class Rows(NamedTuple):
    values: Array  # (..., n, width) in C order, or a `Csr`
    notes: Array = None  # (..., n, k), if there are any

    def __call__(self, start: int, stop: int) -> Rows:
        """A range of the rows."""
        stop = min(stop, self.count)
        return Rows(self.values[..., start:stop, :], None if self.notes is None else self.notes[..., start:stop, :])

    def contiguous(self, xp: Any) -> Rows:
        return Rows(*(None if part is None else xp.ascontiguousarray(part) for part in self))

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.values.shape[-2]

    @property
    def note_count(self) -> int:
        return 0 if self.notes is None else self.notes.shape[-1]


class Found(NamedTuple):
    """A list of pairs. Rows are numbered through all the batches."""

    rows: Array
    columns: Array
    values: Array


class Tally:
    """Counts the pairs that a search has found, and stops it before they outgrow memory."""

    def __init__(self, most: float) -> None:
        self.most, self._counts = most, [0]

    def check(self, count: int) -> None:
        if sum(self._counts) + count > self.most:
            raise MemoryError(
                f"the search finds more than {self.most:,.0f} pairs, which would not fit in memory: "
                "pass max_neighbors, tighten the threshold, or search fewer rows at a time"
            )

    def add(self, count: int) -> None:
        self.check(count)
        self._counts.append(count)


class Limits(NamedTuple):
    memory: int = DEFAULT_MEMORY
    threads: int | None = None
    progress: bool = False
    advance: Callable[[int], Any] | None = None  # told of each number of pairs done

    @property
    def quiet(self) -> Limits:
        """For work on the side, which is not progress."""
        return self._replace(advance=None) if self.advance else self


class Screen(NamedTuple):
    """Says that a search may prune by the Euclidean distance of the rows."""

    to_euclidean: Callable[[Array], Array]
    reach: float  # no pair is wanted beyond this distance
    cache: dict[str, Any] | None  # kept with y, if y is


class Job(NamedTuple):
    program: Program
    x: Rows
    y: Rows
    columns: Array | None = None  # (..., k, width), with the batch axes of y or none
    scalars: tuple[float, ...] = ()
    limits: Limits = Limits()
    mirrored: bool = False  # x is y and the program is symmetric
    screen: Screen | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        x, y = self.x.values.shape[:-2], self.y.values.shape[:-2]
        return tuple(x) if x == y else np.broadcast_shapes(x, y)

    def owners(self) -> np.ndarray:
        """For each batch of the result, the flat batch of x, of y and of the columns that it reads."""
        shapes = self.x.values.shape, self.y.values.shape, () if self.columns is None else self.columns.shape
        ranges = (np.arange(math.prod(shape[:-2])).reshape(shape[:-2]) for shape in shapes)
        return np.stack([np.broadcast_to(own, self.batch).ravel() for own in ranges], axis=1)


def spans(count: int, step: float) -> list[tuple[int, int]]:
    """Consecutive (start, stop) ranges of at most `step`, and at least 1, that cover `count`."""
    size = max(1, int(step))
    return [(start, min(start + size, count)) for start in range(0, count, size)]


def spans_of_work(work: np.ndarray, step: float) -> list[tuple[int, int]]:
    """Consecutive ranges of items that each hold about `step` of work, or one item."""
    starts = np.flatnonzero(np.diff((np.cumsum(work) - 1) // step, prepend=-1)).tolist()
    return list(zip(starts, [*starts[1:], len(work)]))


def free_host_bytes() -> float:
    import psutil

    return psutil.virtual_memory().available


def ensure_room(engine: Any, size: int, shape: tuple[int, ...], advice: str) -> None:
    """Refuse at once to make a result that cannot fit: on the engine's device, or with no engine on the host."""
    if size > DEFAULT_MEMORY and size > (free := engine.free_bytes() if engine else free_host_bytes()):
        sizes = f"needs {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free"
        raise MemoryError(f"a result of shape {shape} {sizes}: {advice}")


def progress_bar(limits: Limits, total: int) -> AbstractContextManager[Limits]:
    return _shown(limits, total) if limits.progress else nullcontext(limits)


@contextmanager
def _shown(limits: Limits, total: int) -> Iterator[Limits]:
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="pair", unit_scale=True) as bar:
        yield limits._replace(advance=lambda done: bar.update(min(done, total - bar.n)))
        bar.update(total - bar.n)
