"""The recipes of docs/integrations.md, each of which is skipped if its library is not installed."""

import doctest
from pathlib import Path

import numpy as np
import pytest
from backends import require
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import gpuprox as gp

PAGE = Path(__file__).parents[1] / "docs" / "integrations.md"
SECTIONS = dict(section.split("\n", 1) for section in PAGE.read_text("utf-8").split("\n## ")[1:])

# UMAP warns that it has no index for new rows, and both libraries of what their own dependencies lack.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run_recipe(title):
    """Returns its variables."""
    recipe = doctest.DocTestParser().get_doctest(SECTIONS[title], {"gp": gp, "np": np}, title, str(PAGE), 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(recipe, clear_globs=False)
    assert attempted and not failed
    return recipe.globs


def test_every_recipe_has_a_test():
    assert list(SECTIONS) == ["scikit-learn", "scanpy", "UMAP", "HDBSCAN"]


def test_scikit_learn():
    run_recipe("scikit-learn")


def test_scanpy():
    scanpy = require("scanpy")
    from sklearn.neighbors import KNeighborsTransformer

    ours = run_recipe("scanpy")["cells"]
    theirs = ours.copy()
    scanpy.pp.neighbors(theirs, transformer=KNeighborsTransformer(n_neighbors=15, metric="cosine"))
    for graph in ("distances", "connectivities"):
        np.testing.assert_allclose(ours.obsp[graph].toarray(), theirs.obsp[graph].toarray(), atol=1e-3)


def test_umap():
    require("umap")
    names = run_recipe("UMAP")
    np.testing.assert_array_equal(names["model"]._knn_indices, names["found"].indices)  # it did not search again


def test_hdbscan():
    names = run_recipe("HDBSCAN")
    answer = HDBSCAN(min_cluster_size=10, min_samples=5, copy=True).fit_predict(names["flowers"])
    assert adjusted_rand_score(names["clusters"], answer) == 1
