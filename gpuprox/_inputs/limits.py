"""The limits of a call: its memory and how that is shared out, its threads, and its progress bar."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

DEFAULT_MEMORY = 256 * 2**20
UNCHECKED_BYTES = 64 * 2**20  # for a smaller result, asking how much memory is free would be a noticeable cost


class Share:
    """The shares of `memory`, which add up to 1. A call holds at most one block of each kind at a time."""

    INPUT = 1 / 4  # blocks of rows that are read, converted and prepared: half for x, and half for y
    INDEX = 1 / 8  # what a search builds to skip pairs
    OUTPUT = 1 / 8  # a block of the result, on its way to the caller
    SCRATCH = 1 / 2  # the temporaries of one step: a kernel's buffers, or the arrays of some array code


class Limits(NamedTuple):
    memory: int = DEFAULT_MEMORY
    threads: int | None = None
    progress: bool = False
    on_progress: Callable[[int], Any] | None = None
    is_memory_given: bool = False  # if not, a GPU may size a workspace from its free memory instead

    def bytes_for(self, share: float) -> float:
        return self.memory * share

    def report(self, pairs_done: int) -> None:
        if self.on_progress:
            self.on_progress(pairs_done)

    @property
    def unreported(self) -> Limits:
        """For work on the side, which does not count as progress."""
        return self._replace(on_progress=None) if self.on_progress else self


def progress_bar(limits: Limits, total: int) -> AbstractContextManager[Limits]:
    """Gives the limits that report to a bar, if one was asked for."""
    return _shown_bar(limits, total) if limits.progress else nullcontext(limits)


@contextmanager
def _shown_bar(limits: Limits, total: int) -> Iterator[Limits]:
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="pair", unit_scale=True) as bar:
        yield limits._replace(on_progress=lambda done: bar.update(min(done, total - bar.n)))
        bar.update(total - bar.n)
