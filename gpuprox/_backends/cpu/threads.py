"""A pool on which the calling thread works too, so that Ctrl-C is seen between steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache

from gpuprox._inputs.forking import register_at_fork
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.process import usable_cores

_WAIT_SECONDS = 0.1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(32, os.cpu_count() or 1), "gpuprox")


register_at_fork(after_in_child=_pool.cache_clear)


# The most threads for work that is given no limits of its own, or that already runs side by side.
_max_threads = ContextVar("max_threads", default=2**31)


def thread_count(limits: Limits) -> int:
    return min(limits.threads or usable_cores(), _max_threads.get())


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    token = _max_threads.set(count)
    try:
        yield
    finally:
        _max_threads.reset(token)


def _await(helper: Future[None]) -> None:
    """Raise what it raises. The wait is broken up, since Windows does not interrupt one for Ctrl-C."""
    while not helper.done():
        with suppress(TimeoutError):
            helper.exception(_WAIT_SECONDS)
    helper.result()


def run[Step](
    work: Callable[[int, Step], int | None],
    tasks: Sequence[Iterable[Step]],
    limits: Limits,
    interrupt: Callable[[], None] | None = None,
) -> None:
    """Call `work(worker, step)`, which may return a number of pairs done. A task's steps run in order, on one worker.

    For long steps give `interrupt`, which makes them return early. The calling thread then only waits.
    """
    failed: list[int] = []
    waiting = iter(tasks)
    count = min(thread_count(limits), len(tasks)) if len(tasks) > 1 else 1

    def serve(worker: int) -> None:
        try:
            for task in waiting:
                for step in task:
                    if failed:
                        return
                    done = work(worker, step)
                    if done:
                        limits.report(done)
        except BaseException:
            failed.append(worker)
            raise

    if count == 1 and not interrupt:
        return serve(0)
    helpers = []
    try:
        with at_most_threads(1):
            for worker in range(0 if interrupt else 1, count):
                helpers.append(_pool().submit(copy_context().run, serve, worker))
            if not interrupt:
                serve(0)
                helpers = [helper for helper in helpers if not helper.cancel()]
        for helper in helpers:
            _await(helper)
    except BaseException:
        failed.append(0)
        if interrupt:
            interrupt()
        # Kernels write to the caller's arrays, so none may outlive the call.
        wait([helper for helper in helpers if not helper.cancel()])
        raise
