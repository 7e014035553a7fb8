"""The loop language, and both ways of giving a loop its jobs."""

import numpy as np
import pytest

from gpuprox._backends.dispatch import choose_route
from gpuprox._compiler.loops import LANES, NumberedJobs, choose, count_bits, first_job, job_step, lane, offset
from gpuprox._inputs.limits import Limits


def fill_ranges(jobs, job_count, scratch, scratch_size, stop, out):
    for number in range(first_job(), job_count, job_step()):
        job = offset(jobs, 3 * number)
        for k in range(job[0] + lane(), job[1], LANES):
            out[k] = job[0]


def sum_pairs(stage, first_number, end_number, scratch, scratch_size, stop, levels, width):
    for number in range(first_number + first_job(), end_number, job_step()):
        below = offset(levels, stage * width + 2 * number)
        levels[(stage + 1) * width + number] = below[0] + below[1]


def count_through_scratch(stage, first_number, end_number, scratch, scratch_size, stop, out):
    own = offset(scratch, first_job() * scratch_size)
    for number in range(first_number + first_job(), end_number, job_step()):
        own[scratch_size - 1] = choose(number < 40, number, -number)
        out[number] += count_bits(own[scratch_size - 1])


def run(fused, loop, jobs, scratch_size, array, *others, **limits):
    array = fused.asarray(array)
    backend = choose_route({"X": array}).backend
    with backend.scope():
        backend.run_loop(loop, jobs, scratch_size, (array, *others), Limits(**limits))
    return fused.home(array)


@pytest.mark.second_gpu
def test_a_table_of_jobs(fused):
    jobs = np.array([[0, 70, 10**11], [70, 71, 1], [71, 100, 10**11]])
    got = run(fused, fill_ranges, jobs, 1, np.full(100, -1))
    assert got.tolist() == [0] * 70 + [70] + [71] * 29


@pytest.mark.second_gpu
def test_each_stage_follows_the_one_before(fused):
    levels = np.zeros((5, 16), np.int64)
    levels[0] = np.arange(16)
    jobs = NumberedJobs(np.array([[8], [4], [2], [1]]), np.array([10**11]))
    assert run(fused, sum_pairs, jobs, 0, levels, 16)[-1, 0] == 120


@pytest.mark.parametrize("workers", [5, 45, 100])
def test_each_sequential_job_runs_once_in_its_workers_scratch(fused, workers):
    jobs = NumberedJobs(np.array([[70]]), np.array([1]), are_sequential=True)
    got = run(fused, count_through_scratch, jobs, 8, np.zeros(70, np.int64), memory=128 * workers, is_memory_given=True)
    assert got.tolist() == [(k if k < 40 else 2**64 - k).bit_count() for k in range(70)]


def test_blocks_of_numbered_jobs():
    jobs = NumberedJobs(np.array([[4, 0, 20], [4, 0, 0]]), np.array([10, 5, 1]))
    assert jobs.blocks(0, 20) == [(0, 2), (2, 4), (4, 24)]
    assert jobs.blocks(0, 10, unit=4) == [(0, 4), (4, 12), (12, 24)]
    assert jobs.blocks(1, 1) == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert jobs.blocks(1, 40) == [(0, 4)]
