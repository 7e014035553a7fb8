"""Selection as a step of a pipeline, and selection by the measures between continuous columns."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from references import close
from sklearn.base import clone
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import gpuprox as gp
from gpuprox.features import NotFittedError, Selector, Standardizer, attribute_weights, select


@pytest.fixture
def customers(rng):
    frame = pd.DataFrame({"noise": rng.random(200), "plan": rng.choice(["a", "b"], 200), "age": rng.random(200)})
    frame.index = frame.index[::-1]
    return frame, (frame["plan"] == "a") & (frame["age"] > 0.2)


def test_it_keeps_what_select_chooses(eager, rng):
    x = np.float32(rng.normal(size=(60, 4)))
    y = x[:, 3] + 0.7 * x[:, 1] > 0
    got = eager.call(Selector(2, scoring="kendall").fit_transform, x, y)
    assert got.dtype == "float32" and (got == x[:, [3, 1]]).all()


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, lambda frame: pa.table(pl.from_pandas(frame))])
def test_a_table_keeps_its_names_and_is_matched_by_them(convert, customers):
    frame, y = customers
    selector = pickle.loads(pickle.dumps(Selector(2).fit(convert(frame), y.to_numpy())))
    assert selector.transform(convert(frame[["age", "noise", "plan"]])).equals(convert(frame[["plan", "age"]]))
    assert selector.get_feature_names_out().tolist() == ["plan", "age"]
    assert selector.get_support().tolist() == [False, True, True] and selector.get_support(True).tolist() == [1, 2]
    with pytest.raises(ValueError, match="lacks column 'noise'"):
        selector.transform(convert(frame[["age", "plan"]]))


def test_the_output_can_be_set(customers):
    frame, y = customers
    assert Selector(1).fit_transform(frame.to_numpy(), y).tolist() == frame[["plan"]].to_numpy().tolist()
    assert Selector(1).set_output(transform="polars").fit_transform(frame, y)["plan"].to_list() == list(frame["plan"])
    pipeline = make_pipeline(Selector(1), Standardizer()).set_output(transform="pandas")
    assert list(pipeline.fit_transform(frame[["noise", "age"]].to_numpy(), frame["age"] > 0.5)) == ["x1"]


def test_selection_inside_cross_validation_does_not_leak(rng):
    x, y = rng.normal(size=(60, 1500)), np.arange(60) % 2
    leaked = cross_val_score(LogisticRegression(), x[:, select(x, y, 12, score="correlation")], y).mean()
    honest = cross_val_score(make_pipeline(Selector(12, scoring="correlation"), LogisticRegression()), x, y).mean()
    assert leaked > 0.85 and honest < 0.7


def test_a_model_is_fitted_on_each_fold_and_left_as_it_was(rng):
    x = rng.normal(size=(90, 5))
    model = LogisticRegression()
    pipeline = make_pipeline(Selector(1, "embedded", model=model), LogisticRegression())
    search = GridSearchCV(pipeline, {"selector__k": [1, 2]}, cv=3).fit(x, x[:, 0] > x[:, 4])
    assert search.best_estimator_[0].get_support(True).tolist() == [0, 4]
    assert pipeline.fit(x, x[:, 2] > 0)[0].indices_.tolist() == [2] and not hasattr(model, "coef_")


def test_misuse(rng):
    x = rng.random((20, 3))
    with pytest.raises(NotFittedError):
        clone(Selector(1).fit(x, x[:, 0])).transform(x)
    with pytest.raises(ValueError, match="expecting 3"):
        Selector(1).fit(x, x[:, 0]).transform(x[:, :2])
    with pytest.raises(ValueError, match="requires y"):
        Selector(1).fit(x)
    with pytest.raises(TypeError, match="neighbors and bins"):
        Selector(1, scoring="xi", neighbors=3).fit(x, x[:, 0])
    with pytest.raises(TypeError, match="bins is for"):
        attribute_weights(x, x[:, 0] > 0.5, bins=3)


@pytest.mark.parametrize("neighbors", [None, 5])
def test_weights_are_scikit_learns_information(engine, neighbors, rng):
    x = rng.normal(size=(70, 3))
    y = x @ [1, 0.6, 0]
    for target, peer in ((y, mutual_info_regression), (y > 0, mutual_info_classif)):
        answer = peer(x, target, n_neighbors=neighbors or 3, random_state=0)
        close(
            engine.call(attribute_weights, x, target, "mutual_information", neighbors=neighbors), answer / sum(answer)
        )


def test_an_infinite_value_does_not_hide_a_column(engine, rng):
    x = rng.normal(size=(60, 3))
    y = x[:, 1].copy()
    x[y.argmin(), 1] = -np.inf
    assert engine.call(select, x, y, 1).tolist() == [1]


def test_weights_in_bins(rng):
    x = rng.normal(size=(70, 3))
    answer = gp.mutual_information(x, x[:, 0] + x[:, 1], bins=4)
    close(attribute_weights(x, x[:, 0] + x[:, 1], "mutual_information", bins=4), answer / answer.sum())


@pytest.mark.parametrize("score", ["mutual_information", "distance", "xi"])
def test_a_curve_is_found_and_its_duplicate_is_not(score, rng):
    x = rng.normal(size=(600, 5))
    x[:, 0] = rng.integers(0, 10**6, 600)
    x[:, 4] = 2 * x[:, 2]
    chosen = select(x, x[:, 2] ** 2 + abs(x[:, 1]), 2, score=score)
    assert chosen[0] in (2, 4) and chosen[1] == 1


def test_numbers_beside_text_in_a_list_stay_numbers():
    rows, y = [[k % 2 + k / 100, "ab"[k // 20]] for k in range(40)], np.arange(40) % 2
    selector = Selector(1).fit(rows, y)
    assert selector.transform(rows)[:2].tolist() == [[0.0], [1.01]]
    assert selector.get_feature_names_out().tolist() == ["x0"]
