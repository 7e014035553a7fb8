"""Transforms of proximities, and checks of their axioms."""

import numpy as np
import pandas as pd
import pytest
from references import close

import gpuprox as gp
from gpuprox._inputs import tables

D = np.array([0, 0.5, 2, 10])


def test_transforms(each):
    close(each.rescale([1, 4, 10], 1, 10), [0, 1 / 3, 1])
    close(each.rescale([2.0, np.nan, 4, np.inf]), [0, np.nan, 1, np.inf])
    close(each.rescale([3.0, 3]), [0, 0])
    close(each.squash(D), D / (1 + D))
    for method, answer in {"reciprocal": 1 / (1 + D), "negate": -D, "exp": np.exp(-D), "linear": 1 - D / 10}.items():
        close(each.to_similarity(D, method), answer)
    s = np.array([1, 0.5, 0])
    answers = {"complement": 1 - s, "negate": -s, "log": [0, np.log(2), np.inf], "chord": np.sqrt(2 - 2 * s)}
    for method, answer in answers.items():
        close(each.to_dissimilarity(s, method), answer)
    close(each.symmetrize([[160, 40], [30, 170]]), [[160, 35], [35, 170]])
    close(each.combine([[1, 0.5, np.nan], [0, np.nan, np.nan]], w=[3, 1]), [0.75, 0.5, np.nan])
    assert each.squash(np.float32(D)).dtype == each.combine(np.float32([D, D])).dtype == "float32"


def test_values_outside_a_transforms_domain():
    for call in (
        lambda: gp.squash([-1]),
        lambda: gp.to_dissimilarity([2]),
        lambda: gp.rescale(D, 3, 3),
        lambda: gp.symmetrize(D),
        lambda: gp.combine([D, D[:2]]),
        lambda: gp.combine([D], [-1]),
    ):
        with pytest.raises(ValueError, match="must"):
            call()


def test_rounding_is_allowed_for(eager, real, rng):
    on_a_line = (rng.random((60, 1)) * [1, 2, 3]).astype(real)
    assert eager.check_distance(gp.cdist(on_a_line))
    assert eager.check_similarity(gp.similarity(rng.random((9, 4)).astype(real)))


@pytest.mark.parametrize(
    ("axiom", "matrix", "counterexample"),
    [
        ("nonnegative", [[0, -1], [-1, 0]], (0, 1)),
        ("nonnegative", [[0, np.nan], [np.nan, 0]], (0, 1)),
        ("zero_diagonal", [[0, 1], [1, 1]], (1, 1)),
        ("identity", [[0, 0], [0, 0]], (0, 1)),
        ("symmetric", [[0, 1], [np.inf, 0]], (0, 1)),
        ("triangle", [[0, 1, 4], [1, 0, 1], [4, 1, 0]], (0, 1, 2)),
        ("triangle", [[0, 1, 4, 1e18], [1, 0, 1, 1e18], [4, 1, 0, 1e18], [1e18, 1e18, 1e18, 0]], (0, 1, 2)),
    ],
)
def test_counterexamples(engine, axiom, matrix, counterexample):
    report = engine.check_distance(matrix)
    assert not report and report[axiom].counterexample == counterexample


def test_a_table_is_read_once_and_keeps_its_labels(spy):
    reads = spy(tables, "Table")
    table = pd.DataFrame([[0.0, 1.0], [3.0, 0.0]], index=["p", "q"], columns=["a", "b"])
    pd.testing.assert_frame_equal(gp.to_similarity(D=table, method="linear"), 1 - table / 3)
    assert len(reads) == 1
    pd.testing.assert_frame_equal(gp.combine([table, 3 * table.iloc[::-1, ::-1]]), 2 * table)
    assert len(reads) == 3
