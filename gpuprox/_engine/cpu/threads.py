"""A pool on which the calling thread works too, so that Ctrl-C is seen between steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

from gpuprox._engine.job import Limits

Step = TypeVar("Step")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(32, os.cpu_count() or 1), "gpuprox")


os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count(limits: Limits) -> int:
    return limits.threads or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def run(work: Callable[[int, Step], int | None], tasks: Sequence[Iterable[Step]], limits: Limits) -> None:
    """Call `work(worker, step)`, which may return a number of pairs done. A task's steps run in order, on one worker."""
    waiting, failed = iter(tasks), []

    def serve(worker: int) -> None:
        try:
            for task in waiting:
                for step in task:
                    if failed:
                        return
                    done = work(worker, step)
                    if done and limits.advance:
                        limits.advance(done)
        except BaseException:
            failed.append(worker)
            raise

    helpers = [_pool().submit(serve, worker) for worker in range(1, min(thread_count(limits), len(tasks)))]
    try:
        serve(0)
    finally:
        # Kernels write to the caller's arrays, so none may outlive the call.
        started = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(started)
        except BaseException:
            failed.append(0)
            wait(started)
            raise
    for helper in started:
        helper.result()
