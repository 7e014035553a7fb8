"""Run a program that has a value for each column of a pair. Its result is as large as its input, so array code does."""

from __future__ import annotations

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job
from gpuprox._backends.portable.evaluate import Evaluation
from gpuprox._types import Array


def per_column(backend: Backend, job: Job) -> Array:
    """Each row of x with the same row of y, or with its only row: of shape (..., n, width)."""
    return Evaluation.of_same_rows(backend, job).output()
