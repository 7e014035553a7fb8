"""The host's side of a search through a tree."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from gpuprox._backends.cpu import threads
from gpuprox._backends.cpu.arguments import AlignedSpace, Step, address
from gpuprox._backends.cpu.kernels import KEPT_KERNELS
from gpuprox._backends.cpu.launch import Launch, RunStep
from gpuprox._backends.cpu.schedule import MAX_STEP_WORK, step_work
from gpuprox._backends.cpu.transpose import transposed_copy
from gpuprox._backends.cpu.tree_kernel import descent_kernel
from gpuprox._backends.job import Job
from gpuprox._backends.tree import FAN_OUT, Descent, NearestInTree, Tree, WithinInTree, filled_up
from gpuprox._compiler.graph import Node
from gpuprox._compiler.program import Program
from gpuprox._ranges import blocks_of

_LEAST_QUERY_WORK = 8000  # in vector instructions that would take as long
_WORST_CASE_STEPS = 4  # that a step may take as long as, if its queries must visit every leaf


class PanelTree:
    """Owns a tree as the kernel reads it: a `Level` of panels for the rows, and one for each level of boxes."""

    def __init__(self, tree: Tree, width: int) -> None:
        self._arrays: list[np.ndarray] = []
        self._table: list[int] = []
        self._add_level(tree.leaves, tree.order)
        for low, high, first in tree.levels:
            is_spread = np.any(low[:, :width] != high[:, :width], axis=1, keepdims=True)
            self._add_level(filled_up(np, np.concat([low, high, is_spread], axis=1), FAN_OUT), first)
        self.order = tree.order
        self.top = len(tree.levels)
        self.table = np.array(self._table)

    def _add_level(self, groups: np.ndarray, first_indices: np.ndarray) -> None:
        """`groups` has the shape (`FAN_OUT`, groups, columns)."""
        panels = AlignedSpace(groups.nbytes, zeroed=False).view(groups.dtype).reshape(-1, FAN_OUT)
        transposed_copy(np.ascontiguousarray(groups).reshape(FAN_OUT, -1), out=panels)
        padded = AlignedSpace(4 * groups.shape[1] * FAN_OUT).view(np.int32)
        padded[: len(first_indices)] = first_indices
        self._arrays += [panels, padded]
        self._table += [address(panels), address(padded), len(first_indices)]


@lru_cache(maxsize=KEPT_KERNELS)
def _with_bound(program: Program, bound: Node) -> Program:
    return program.with_outputs(program.outputs[0], bound)


class TreeLaunch(Launch):
    def __init__(self, job: Job, descent: Descent, k: int | None) -> None:
        program = _with_bound(job.program, descent.bound)
        super().__init__(job._replace(program=program, x_index=descent.queries))
        self.kernel = descent_kernel(program, k, self.width, self.target)
        self.descent = descent

    def descend(self, perform: Callable[[RunStep, Step], None] | None = None, /, **fields: int) -> None:
        tree = self.descent.tree
        fields |= {"tree": address(tree.table), "tree_top": tree.top, "bounds": address(self.descent.max_values)}
        fields["queries_are_rows"] = self.descent.queries is tree.order
        even_share = step_work(self.n * _LEAST_QUERY_WORK, threads.thread_count(self.job.limits)) / _LEAST_QUERY_WORK
        step_queries = min(even_share, _WORST_CASE_STEPS * MAX_STEP_WORK / (self.m * self.pair_work))
        self.run([[Step(0, 1, *queries, 0, self.m, **fields)] for queries in blocks_of(self.n, step_queries)], perform)


def nearest(job: Job, reduction: NearestInTree) -> tuple[np.ndarray, np.ndarray]:
    shape, descent = (job.x.count, reduction.k), reduction.descent
    distances, indices = np.empty(shape, job.program.result_dtype), np.empty(shape, np.int64)
    if len(descent.queries) < job.x.count:
        distances.fill(math.nan)
    TreeLaunch(job, descent, reduction.k).descend(out=address(distances), out_j=address(indices), k=reduction.k)
    return distances, indices


def _pair_counts(job: Job, reduction: WithinInTree) -> np.ndarray:
    """Of each query. Too many pairs are refused early, since counting them all could take hours."""
    counts = np.zeros(job.x.count, np.int64)
    so_far = 0  # threads may lose an update, which only delays a refusal

    def count(run_step: RunStep, step: Step) -> None:
        nonlocal so_far
        run_step(step)
        found = int(counts.take(reduction.descent.queries[step.x_start : step.x_stop]).sum())
        so_far += found
        reduction.counter.check(so_far)

    TreeLaunch(job.unreported(), reduction.descent, None).descend(count, out_i=address(counts))
    return counts


def within(job: Job, reduction: WithinInTree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Counting first lets each query write its pairs straight to their place in the result."""
    starts = np.cumulative_sum(_pair_counts(job, reduction), include_initial=True)
    reduction.counter.add(int(starts[-1]))
    distances, indices = np.empty(starts[-1], job.program.result_dtype), np.empty(starts[-1], np.int64)
    if starts[-1]:
        launch = TreeLaunch(job, reduction.descent, None)
        launch.descend(out=address(distances), out_j=address(indices), out_i=address(starts))
    return distances, indices, starts
