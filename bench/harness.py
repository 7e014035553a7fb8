"""Time a case beside its peers, and check every answer."""

import importlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.arrays import to_host


class Missing(Exception):
    """A peer is not installed."""


class _Peer:
    """A module that is imported when first used."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        try:
            return getattr(importlib.import_module(self._name), attribute)
        except ImportError as error:
            raise Missing(self._name) from error


faiss, torch, numkong, gower, pandas, polars, jax, cupy = map(
    _Peer, ["faiss", "torch", "numkong", "gower", "pandas", "polars", "jax", "cupy"]
)
distance, metrics, neighbors = map(_Peer, ["scipy.spatial.distance", "sklearn.metrics", "sklearn.neighbors"])
peer = _Peer


@dataclass
class Part:
    """A slow peer, timed on the first `share` of the work. Its time is scaled up."""

    run: Callable[[], Any]
    share: float


@dataclass
class Timed:
    """An answer from a run that took its own time, as in another process."""

    answer: Any
    seconds: float


@dataclass
class Case:
    name: str
    ours: Callable[[], Any]
    peers: dict[str, Any] = field(default_factory=dict)
    target: float | None = None
    check: Callable[[Any], None] | None = None  # of our answer, against an independent one
    agree: Callable[[Any, Any], None] | None = None  # of a peer's with ours. By default, their first values


def agree(ours, theirs, tolerance=2e-3):
    """Peers are less exact than we promise to be, so this only shows that both did the same work."""
    ours, theirs = (to_host(answer).ravel() for answer in (ours, theirs))
    step, count = 1 + min(ours.size, theirs.size) // 99_991, min(ours.size, theirs.size)
    np.testing.assert_allclose(ours[:count:step], theirs[:count:step], rtol=tolerance, atol=tolerance)


class Clock(NamedTuple):
    wait: Callable[[], None] = lambda: None  # for work that is still under way
    pause: float = 0.2  # before a turn, until another library's threads stop spinning
    budget: float = 0.2  # for the runs of one turn
    turns: int = 3


_MAX_REPEATED_SECONDS = 1.5  # a longer run has only one turn, since it outlasts most busy spells of the machine


def best_time(run, clock):
    """The answer, and the least time of one turn's runs."""
    time.sleep(clock.pause)
    times, answer = [], None
    while sum(times) < clock.budget and len(times) < 2000:
        answer, start = None, time.perf_counter()
        answer = run()
        clock.wait()
        times.append(answer.seconds if isinstance(answer, Timed) else time.perf_counter() - start)
    return answer.answer if isinstance(answer, Timed) else answer, min(times)


def _checked_parts(case, clock):
    """Run ours and each installed peer once, which also compiles them, and check the answers."""
    once = clock._replace(pause=0, budget=1e-12)
    answer, _ = best_time(case.ours, once)
    if case.check:
        case.check(answer)
    parts = {None: Part(case.ours, 1)}
    for name, other in case.peers.items():
        part = other if isinstance(other, Part) else Part(other, 1)
        try:
            theirs, _ = best_time(part.run, once)
        except Missing:
            continue
        if theirs is not None:
            (case.agree or agree)(answer, theirs)
        parts[name] = part
    return parts


def measure(case, clock):
    """We and the peers take turns, so that a busy spell of the machine does not slow only one."""
    parts = _checked_parts(case, clock)
    seconds = dict.fromkeys(parts, math.inf)
    for turn in range(clock.turns):
        for name, part in parts.items():
            if turn == 0 or seconds[name] < _MAX_REPEATED_SECONDS:
                seconds[name] = min(seconds[name], best_time(part.run, clock)[1])
    ours = seconds.pop(None)
    peers = {name: seconds[name] / parts[name].share for name in seconds}
    return {"name": case.name, "ours": ours, "peers": peers, "target": case.target}


def duration(seconds):
    size, unit = next((size, unit) for size, unit in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= size)
    return f"{float(f'{seconds / (size or 1e-6):.3g}'):g} {unit}"


def ratio(result):
    return min(result["peers"].values(), default=float("nan")) / result["ours"]


HEADER = "| work | gpuprox | fastest peer | ratio | target |\n| --- | --- | --- | --- | --- |"


def line(result):
    peers, target = result["peers"], result["target"]
    if not peers:
        return f"| {result['name']} | {duration(result['ours'])} | | | |"
    fastest, times = min(peers, key=peers.get), float(f"{ratio(result):.2g}")
    verdict = "" if target is None else f"{target:g}×" + " **short**" * (ratio(result) < target)
    cells = result["name"], duration(result["ours"]), f"{fastest} {duration(peers[fastest])}", f"{times:g}×", verdict
    return f"| {' | '.join(cells)} |"
