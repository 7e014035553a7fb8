"""Arrays that no kernel can read: ndonnx's, pydata's sparse ones, and JAX's on several devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from backends import require
from public_calls import CALLS, ROWS, assert_like_numpy
from references import close

import gpuprox as gp

# These use the standard's linalg or fft, which ndonnx lacks.
NEED_EXTENSIONS = ["Reference", "inverse_covariance", "mahalanobis", "PCA", "TruncatedSVD", "fourier"]
# ndonnx starts a runtime for each operation, and these take thousands.
SLOW = ["blocks", "Mine"]


@pytest.fixture
def ndonnx():
    require("onnxruntime")  # with which it computes at once
    return require("ndonnx")


@pytest.mark.parametrize("name", [name for name in CALLS if name not in NEED_EXTENSIONS + SLOW])
@pytest.mark.sampled(8)
def test_ndonnx(ndonnx, name):
    assert_like_numpy(CALLS[name](ndonnx.asarray), CALLS[name])


@pytest.mark.parametrize("name", NEED_EXTENSIONS)
def test_a_missing_extension_is_named(ndonnx, name):
    with pytest.raises(TypeError, match="extension, which ndonnx lacks"):
        CALLS[name](ndonnx.asarray)


def test_a_reference_of_ndonnx(ndonnx):
    got = gp.Reference(ndonnx.asarray(ROWS), "seuclidean").cdist()
    close(got.unwrap_numpy(), gp.cdist(ROWS, "seuclidean"), "float32")


def test_a_search_becomes_an_onnx_model(ndonnx):
    queries = ndonnx.argument(shape=(3, 5), dtype=ndonnx.float32)
    found = gp.knn(queries, ndonnx.asarray(ROWS), "cosine", k=2)
    model = ndonnx.build({"queries": queries}, {"distances": found.distances})
    session = require("onnxruntime").InferenceSession(model.SerializeToString())
    (got,) = session.run(None, {"queries": ROWS[:3] ** 2})
    close(got, gp.knn(ROWS[:3] ** 2, ROWS, "cosine", k=2).distances, "float32")


@pytest.mark.parametrize("layout", ["coo", "gcxs", "dok"])
def test_pydata_sparse(layout):
    sparse = require("sparse")
    rows = ROWS * (ROWS > 0.4)
    matrix = sparse.COO(rows).asformat(layout)
    close(gp.cdist(sparse.COO(rows[0]), matrix, "cityblock"), gp.cdist(rows[0], rows, "cityblock"), "float32")
    close(gp.correlation(matrix), gp.correlation(rows), "float32")


def test_pydata_sparse_must_be_filled_with_zeros():
    with pytest.raises(ValueError, match="fill value"):
        gp.cdist(require("sparse").COO(ROWS) + 1)


SHARDED = """
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from public_calls import CALLS, assert_like_numpy

def to(array):
    layout = PartitionSpec() if len(array) % 2 else PartitionSpec("rows")
    return jax.device_put(array, NamedSharding(mesh, layout))

# Recent releases give the second mesh explicit axes.
for mesh in (Mesh(np.array(jax.devices("cpu")), ["rows"]), jax.make_mesh([2], ["rows"])):
    for name in ("knn", "covariance", "rescale", "squareform"):
        assert_like_numpy(CALLS[name](to), CALLS[name])
"""


def test_jax_arrays_that_are_sharded_by_row():
    require("jax")
    tests = Path(__file__).parent
    variables = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (tests, tests.parent)))
    subprocess.run([sys.executable, "-c", SHARDED], env=os.environ | variables, timeout=300, check=True)
