"""What a program that was written for SciPy's distances relies on."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import distance

import gpuprox as gp
from gpuprox._measures import find_measure

ROWS = np.random.default_rng(0).random((9, 3))
THEIR_TESTS = "scipy.spatial.tests.test_distance"


def test_scipys_own_tests(tmp_path):
    """They run from the installed SciPy. `pytest -s` shows the counts."""
    if not find_spec("scipy.spatial.tests"):
        pytest.skip("this SciPy was installed without its tests")
    paths = [Path(__file__).parent, Path(gp.__file__).parents[1]]
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "scipy_plugin", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    (tmp_path / "pytest.ini").touch()  # SciPy may lie in this project's folder, whose settings must not apply
    command += ["-c", "pytest.ini", "--disable-warnings", "--tb=short", "--pyargs", THEIR_TESTS]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert int(re.search(r"call gpuprox: (\d+) passed", run.stdout)[1]) > 300


@pytest.mark.parametrize("name", sorted(gp.measures().keys() & distance._METRICS.keys()))
def test_scipys_aliases_and_functions(name):
    for metric in (*distance._METRICS[name].aka, getattr(distance, name)):
        assert find_measure(metric).name == name


@pytest.mark.parametrize(
    ("alias", "name"),
    [("supremum", "chebyshev"), ("linf", "chebyshev"), ("Pearson", "correlation"), ("extended_jaccard", "tanimoto")],
)
def test_the_textbooks_names(alias, name):
    assert gp.Reference(ROWS, alias).measure.name == name


@pytest.mark.parametrize(
    ("typo", "name"),
    [("manhatan", "manhattan"), ("cosnie", "cosine"), ("jacard", "jaccard"), ("city_block", "cityblock")],
)
def test_a_typo_gets_a_suggestion(typo, name):
    with pytest.raises(ValueError, match=f"did you mean '{name}'"):
        gp.pdist(ROWS, typo)


@pytest.mark.parametrize("name", ["dtw", "l3", "kendall", "power", "nan_euclidean", "sokalmichener", "hausdorff"])
def test_another_measure_gets_none(name):
    with pytest.raises(ValueError, match=f"unknown metric '{name}': gpuprox.measures"):
        gp.pdist(ROWS, name)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (None, {}),
        ([["a"], ["b"]], {}),
        ([[{}], [{}]], {}),
        (np.zeros((2, 2), "f8,f8"), {}),
        (ROWS, {"out": np.zeros((9, 9), int)}),
        (ROWS, {"out": [[0] * 9] * 9}),
    ],
)
def test_bad_values_raise_value_error_as_well_as_type_error(rows, options):
    with pytest.raises(ValueError) as caught:
        gp.cdist(rows, ROWS, **options)
    assert isinstance(caught.value, TypeError)


def test_squareform_without_checks(each):
    matrix = np.arange(16.0).reshape(4, 4)
    np.testing.assert_array_equal(each.squareform(matrix, checks=False), distance.squareform(matrix, checks=False))


@pytest.mark.parametrize(("force", "right", "wrong"), [("tomatrix", 3, (3, 3)), ("ToVector", (3, 3), 3)])
def test_squareform_with_force(force, right, wrong):
    assert gp.squareform(np.zeros(right), force).shape == distance.squareform(np.zeros(right), force).shape
    with pytest.raises(ValueError, match=f"for force='{force}'"):
        gp.squareform(np.zeros(wrong), force)
    with pytest.raises(ValueError, match="force must be one of"):
        gp.squareform(np.zeros(right), "vector")
