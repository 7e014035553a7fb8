"""How MIC's jobs fill a GPU, and that sharing them out in any way leaves its scores as they are."""

from types import SimpleNamespace

import numpy as np
import pytest
from backends import require
from references import close, stored_cases
from sklearn.metrics import mutual_info_score
from test_cuda import check_compiles

import gpuprox as gp
from gpuprox._inputs.limits import Limits
from gpuprox._numerics.ranks import Sorted
from gpuprox.association import _mic_jobs
from gpuprox.association._grids import GridSearch, Parameters
from gpuprox.association._variables import read_columns, to_backend


@pytest.fixture
def spread(monkeypatch, spy):
    """Spread every recurrence over many workers, on the CPU too. Gives the calls that do so."""
    monkeypatch.setattr(_mic_jobs.LoopPartitioner, "_is_spread", lambda _, passes, __: np.full(len(passes.bins), True))
    return spy(_mic_jobs.LoopPartitioner, "_run_stages")


@pytest.fixture
def planned(gpu, simulator, monkeypatch):
    """The launches of loops, which are recorded but not run."""
    device = require("gpuprox._backends.cuda.device").Device
    launches, launch = [], device.launch

    def record(self, source, grid, threads, arguments, *rest):
        if "loop_lane" not in source:
            launch(self, source, grid, threads, arguments, *rest)
            return
        _, start, stop, *_ = arguments
        warps = grid[0] * threads // 32
        live_bytes = simulator.counts().live_bytes
        launches.append(SimpleNamespace(source=source, warps=warps, jobs=stop - start, live_bytes=live_bytes))

    monkeypatch.setattr(device, "launch", record)
    return launches


def by_array_code(x, **options):
    """TIC sums every grid's score. Array code shares none of the loops."""
    return np.asarray(gp.mine(require("array_api_strict").asarray(x), **options).tic)


def plan_search(gpu, rng, n, columns):
    """Only the search for the best columns, since the array code around it would be slow in the simulator."""
    x = read_columns(gpu.asarray(rng.random((n, columns))), "X")
    setting, x, _ = to_backend(x, x, "propagate", Limits())
    search = GridSearch(setting, Parameters(), n)
    labels = setting.xp.empty((len(search.layout.passes), columns, n), dtype="int32")
    search.partitioner.gains(labels, Sorted.of(setting.backend, x.values.T), search.layout.passes)


@pytest.mark.parametrize("case", [case for case in stored_cases("mic.json") if len(case.values[0]["x"]) <= 300])
@pytest.mark.second_gpu
def test_spread_pairs_equal_minepy(fused, spread, case):
    x, y = (fused.asarray(np.array(case[name], float)) for name in "xy")
    for estimator in ("approx", "e"):
        matrix = fused.home(gp.mine(x, y, alpha=case["alpha"], c=case["c"], estimator=estimator).matrix)
        answer = np.concatenate(case[f"mic_{estimator}"]["matrix"])
        np.testing.assert_allclose(matrix[~np.isnan(matrix)], answer, rtol=0, atol=1e-9)


@pytest.mark.parametrize("estimator", ["approx", "e"])
@pytest.mark.parametrize("memory", [None, 500_000])
@pytest.mark.second_gpu
def test_several_panels_and_groups_of_lines(fused, spread, estimator, memory, rng):
    """The smaller memory has room for only some of the passes and pairs at a time."""
    x = rng.normal(size=(150, 2))
    x[:, 1] = (x[:, 0] + x[:, 1]).round(2)
    options = {"alpha": 76, "c": 2, "estimator": estimator}
    got = gp.mine(fused.asarray(x), memory=memory, **options)
    assert spread
    close(fused.home(got.tic), by_array_code(x, **options))


def test_spread_pairs_with_missing_values(fused, spread, rng):
    x = rng.normal(size=(90, 3)).round(1)
    x[rng.random(x.shape) < 0.05] = np.nan
    close(fused.home(gp.mine(fused.asarray(x), nan_policy="omit").tic), by_array_code(x, nan_policy="omit"))
    assert spread


@pytest.mark.second_gpu
def test_the_best_grid_of_a_spread_pair(fused, spread, rng):
    x = rng.normal(size=200).round(2)
    y = (np.sin(3 * x) + 0.3 * rng.normal(size=200)).round(1)
    got = gp.mine(fused.asarray(x), fused.asarray(y))
    x_edges, y_edges = fused.home((got.x_edges, got.y_edges))
    shared = mutual_info_score(np.digitize(x, x_edges), np.digitize(y, y_edges))
    close(fused.home(got.mic), shared / np.log(1 + min(len(x_edges), len(y_edges))))


@pytest.mark.second_gpu
def test_a_few_warps_take_many_jobs_in_short_launches(gpu, rng, monkeypatch, spy):
    monkeypatch.setattr("gpuprox._backends.cuda.loops.MAX_LAUNCH_WORK", 2e7)
    launches = spy(require("gpuprox._backends.cuda.device").Device, "launch")
    x = rng.normal(size=(150, 4)).round(1)
    x[:, 3] = x[:, 3] > 0
    close(gpu.call(lambda x: gp.mine(x, memory=200_000).tic, x), by_array_code(x))
    assert len(launches) > 10


@pytest.mark.parametrize(("n", "columns"), [(23, 100), (1000, 30), (10_000, 16)])
def test_many_pairs_fill_the_card(gpu, planned, n, columns, rng):
    plan_search(gpu, rng, n, columns)
    assert all(launch.warps >= min(4000, launch.jobs) for launch in planned)
    assert np.median([launch.warps for launch in planned]) >= 4000


def test_one_large_pair_fills_the_card(gpu, planned, rng):
    plan_search(gpu, rng, 100_000, 1)
    assert np.median([launch.warps for launch in planned]) >= 4000
    assert len(planned) < 300


def test_no_table_of_jobs_is_uploaded(gpu, planned, simulator, rng):
    before = simulator.counts()
    plan_search(gpu, rng, 100, 200)
    assert sum(launch.jobs for launch in planned) == 6 * 200**2
    assert (simulator.counts() - before).uploaded_bytes < 8 * 100 * 200 + 10_000


def test_a_given_memory_bounds_the_workspace(gpu, simulator, planned, rng):
    memory = 2**24
    before = simulator.counts().live_bytes
    gp.mic(gpu.asarray(rng.random((3000, 6))), memory=memory)
    assert max(launch.live_bytes for launch in planned) - before <= memory


def test_the_loops_keep_to_their_registers(gpu, planned, rng):
    """Each is compiled for 32 warps on a multiprocessor, so one that needed more registers would spill."""
    plan_search(gpu, rng, 1000, 1)
    sources = {launch.source for launch in planned}
    assert len(sources) == 3
    check_compiles(sources, doubles=False)
