"""The package as a user meets it."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import gpuprox as gp
from gpuprox import __main__, plot


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_main(capsys):
    assert __main__.main() == 0
    assert "NumPy            agrees" in capsys.readouterr().out


@pytest.mark.parametrize("module", [gp, gp.features])
def test_public_names_have_examples(module):
    public = {name for name, value in inspect.getmembers(module) if name[0] != "_" and not inspect.ismodule(value)}
    assert public == set(module.__all__) - {"features", "plot"}
    assert [name for name in public if ">>>" not in getattr(module, name).__doc__] == []


def test_a_missing_extra_is_named(monkeypatch):
    for module in ("matplotlib.pyplot", "sklearn"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "gpuprox.sklearn", raising=False)
    with pytest.raises(ImportError, match="extra 'sklearn'"):
        importlib.import_module("gpuprox.sklearn")
    with pytest.raises(ImportError, match="extra 'plot'"):
        gp.plot.heatmap([[0, 1], [1, 0]])


def test_the_extras_are_not_imported_before_they_are_used():
    program = """
import sys, gpuprox as gp
gp.plot.heatmap
try:
    gp.features.PCA().transform([[1]])
except gp.features.NotFittedError:
    sys.exit(bool({"matplotlib", "scipy", "sklearn", "narwhals"} & sys.modules.keys()))
sys.exit(1)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(gp.__file__).parents[1], check=True)


def test_heatmap_clusters_and_downsamples(eager):
    matrix = eager.asarray(gp.cdist(np.arange(60)[:, None] % 2))
    image = plot.heatmap(matrix, cluster=True, max_size=2).images[0].get_array()
    assert image.tolist() == [[0, 1], [1, 0]]


def test_names_stay_text(rng):
    frame = pd.DataFrame(rng.random((30, 2)), columns=[r"$\oops$", "a_b"])
    given = pyplot.subplots()[1]
    assert plot.heatmap(gp.correlation(frame), given) is given
    assert [label.get_text() for label in given.get_yticklabels()] == list(frame)
    given.figure.canvas.draw()
    plot.mic_grid(frame.iloc[:, 0], frame.iloc[:, 1]).figure.canvas.draw()


def test_grid_and_variance(eager, rng):
    x = np.linspace(-1, 1, 100)
    assert len(plot.mic_grid(eager.asarray(x), eager.asarray(x**2)).lines) == 3
    bars = plot.explained_variance(gp.features.PCA().fit(eager.asarray(rng.random((9, 3))))).patches
    assert sum(bar.get_height() for bar in bars) == pytest.approx(1)
