"""Tables, and Gower's measure."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from references import close, stored_cases

import gpuprox as gp

LIBRARIES = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


@pytest.fixture(params=LIBRARIES)
def table(request):
    return lambda columns: LIBRARIES[request.param](pd.DataFrame(columns))


def answer(case):
    return np.array(case.get("dissimilarity_declared_levels", case["dissimilarity"]), float)


@pytest.mark.filterwarnings("ignore:rows that are mostly missing")
@pytest.mark.parametrize("case", stored_cases("gower.json"))
def test_daisy_on_arrays(each, case):
    def codes(column):
        levels = column.get("levels") or sorted({value for value in column["values"] if isinstance(value, str)})
        return [levels.index(value) if isinstance(value, str) else value for value in column["values"]]

    columns = case["columns"]
    ranges = {k: len(column["levels"]) - 1 for k, column in enumerate(columns) if column["kind"] == "ordinal"}
    options = {"kinds": dict(enumerate(column["kind"] for column in columns)), "ranges": ranges, "w": case["weights"]}
    rows = np.array([codes(column) for column in columns], float).T.copy()
    close(each.cdist(rows, None, "gower", **options), answer(case))
    close(each.similarity(rows, None, "gower", **options), 1 - answer(case))


@pytest.mark.filterwarnings("ignore:rows that are mostly missing")
@pytest.mark.parametrize("case", stored_cases("gower.json"))
def test_daisy_on_tables(case):
    columns = case["columns"]
    values = {
        c["name"]: pd.Categorical(c["values"], c["levels"], True) if c.get("levels") else c["values"] for c in columns
    }
    kinds = {c["name"]: c["kind"] for c in columns if c["kind"] in ("asymmetric", "nominal")}
    w = case["weights"] and dict(zip(values, case["weights"]))
    close(gp.cdist(pd.DataFrame(values), metric="gower", kinds=kinds, w=w), answer(case))


@pytest.mark.filterwarnings("ignore:rows that are mostly missing")
@pytest.mark.parametrize(
    ("column", "kind", "first_row"),
    [
        ([-4, -2, 0], "numeric", [0, 0.5, 1]),
        (1.8e9 + np.array([0, 10, 40]), "numeric", [0, 0.25, 1]),
        (2**62 + np.array([0, 10, 40]), "numeric", [0, 0.25, 1]),
        (pd.array([1, None, 5], "Int64"), "numeric", [0, np.nan, 1]),
        (pd.array([True, None, False], "boolean"), "binary", [0, np.nan, 1]),
        (["a", "b", "a"], "nominal", [0, 1, 0]),
        (["a", None, "b"], "nominal", [0, np.nan, 1]),
        (pd.Categorical(["7", "8", "9"]), "nominal", [0, 1, 1]),
        (pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-05"], utc=True), "numeric", [0, 0.25, 1]),
        ([datetime.date(2020, 1, 1), None, datetime.date(2020, 1, 5)], "numeric", [0, np.nan, 1]),
        (pd.to_timedelta([0, 1, 4], "ns"), "numeric", [0, 0.25, 1]),
    ],
)
def test_kinds_come_from_dtypes(table, column, kind, first_row):
    reference = gp.Reference(table({"c": column}), "gower")
    assert reference.kinds == {"c": kind}
    close(reference.cdist()[0], first_row)


def test_ordered_categories_keep_their_declared_levels():
    values, levels = ["low", "high", "mid"], ["none", "low", "mid", "high", "top"]
    frame = pd.DataFrame({"c": pd.Categorical(values, levels, ordered=True)})
    for given in (frame, pa.Table.from_pandas(frame), pl.DataFrame({"c": pl.Series(values, dtype=pl.Enum(levels))})):
        close(gp.cdist(given, metric="gower")[0], [0, 0.5, 0.25])
    close(gp.cdist(pd.DataFrame({"c": ["top", "unseen"]}), frame, "gower"), [[0.75, 0.25, 0.5], [1, 1, 1]])


@pytest.mark.parametrize("name", ["euclidean", "gower", "hamming"])
def test_columns_are_matched_by_name(table, name):
    columns = {"a": [1.0, 2, 4], "b": [9, 7, 7]}
    swapped = table(dict(reversed(columns.items())))
    close(
        gp.cdist(swapped, table(columns), name, w={"a": 2}),
        gp.cdist(np.array([*columns.values()]).T, None, name, w=[2, 1]),
    )
    with pytest.raises(ValueError, match="X lacks column 'b'"):
        gp.cdist(table({"a": [1.0]}), swapped, name)
    with pytest.raises(ValueError, match="X has the extra column 'c'"):
        gp.cdist(table(columns | {"c": [0, 0, 0]}), swapped, name)


def test_categories_are_matched_by_value_and_terms_are_capped(table):
    reference = gp.Reference(table({"kind": pd.Categorical(["a", "b"]), "size": [0, 2]}), "gower")
    queries = pd.DataFrame({"size": [1, 99], "kind": pd.Categorical(["b", "new"], ["new", "b"])})
    close(pickle.loads(pickle.dumps(reference)).cdist(queries), [[0.75, 0.25], [1, 1]])
    close(reference.cdist(queries.iloc[0]), [0.75, 0.25])
    assert reference.ranges == {"size": 2}
    with pytest.raises(TypeError, match="must be a table"):
        reference.cdist([[0, 1]])


def test_hamming_takes_text(table):
    close(gp.pdist(table({"a": ["x", "x", "y"], "b": [1, 2, 2]}), "hamming"), [0.5, 1, 0.5])


def test_text_under_a_numeric_measure(table):
    with pytest.raises(TypeError, match=r"column 'city'.*gower"):
        gp.cdist(table({"size": [1, 2], "city": ["a", "b"]}))


def test_nullable_numbers_and_dtypes(table):
    frame = table({"a": pd.array([1, None, 4], "Int64"), "b": [True, False, True]})
    close(gp.pdist(frame, "cityblock", nan_policy="omit"), [2, 3, 2])
    assert gp.cdist(table({"a": np.float32([1, 2]), "b": np.float32([0, 1])})).dtype == "float32"


def test_a_labelled_covariance_is_matched_by_name(rng):
    frame = pd.DataFrame(rng.normal(size=(9, 3)) * [1, 5, 9], columns=list("abc"))
    close(gp.cdist(frame, None, "mahalanobis", cov=frame[list("cab")].cov()), gp.cdist(frame, None, "mahalanobis"))


def test_warnings_and_overlap():
    frame = pd.DataFrame({"id": [f"r{k}" for k in range(12)], "a": np.arange(12.0) ** 2, "b": 1.0, "c": 2.0})
    with pytest.warns(UserWarning, match="'id' looks like an ID"):
        gp.cdist(frame, metric="gower")
    frame.loc[3, ["a", "b"]] = np.nan
    with pytest.warns(UserWarning, match="mostly missing.*row 3"):
        matrix = gp.cdist(frame, metric="gower", kinds={"id": "ignore"}, min_overlap=0.5)
    assert np.isnan(matrix[3, 4]) and matrix[0, 11] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"z": "numeric"}}, "names column 'z'"),
        ({"kinds": {"a": "number"}}, "use one of"),
        ({"kinds": {"t": "ordinal"}}, "ordered category"),
        ({"w": {"z": 1}}, "names column 'z'"),
        ({"ranges": {"a": -1}}, "finite range"),
        ({"min_overlap": 2}, "from 0 to 1"),
    ],
)
def test_bad_gower_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gp.cdist(pd.DataFrame({"a": [1, 2], "t": ["x", "y"]}), metric="gower", **options)


def test_results_between_columns_are_labelled(rng):
    frame = pd.DataFrame(rng.integers(0, 4, (30, 3)), columns=list("abc"))
    pd.testing.assert_frame_equal(gp.correlation(frame), frame.corr())
    pd.testing.assert_series_equal(gp.correlation(frame, frame["a"]), frame.corrwith(frame["a"]))
    assert list(gp.entropy(frame).index) == list(gp.mine(frame).tic.columns) == list("abc")
    assert (
        gp.mic(pl.from_pandas(frame)).columns == gp.covariance(pa.Table.from_pandas(frame)).column_names == list("abc")
    )
    assert gp.top_pairs(frame.assign(d=frame["b"]), measure="pearson", k=1)[:2] == (["b"], ["d"])


def test_centuries_of_nanoseconds_and_ranges_of_time():
    frame = pd.DataFrame({"t": np.array(["1700", "2000", "2250"], "datetime64[ns]")})
    np.testing.assert_allclose(gp.cdist(frame, metric="gower")[0], [0, 6 / 11, 1], atol=1e-4)
    days = pd.DataFrame({"t": pd.to_datetime(["2020-01-01", "2020-01-02"])})
    for span in (datetime.timedelta(8), np.timedelta64(8, "D"), np.timedelta64(8, "D").astype("m8[ns]")):
        close(gp.pdist(days, "gower", ranges={"t": span}), [0.125])


def test_a_row_as_a_series_is_matched_by_name():
    assert gp.cdist(pd.Series({"a": 1, "b": 5}), pd.Series({"b": 5, "a": 1})) == 0
    assert gp.cdist(pd.Series([0, 3]), pd.Series([4, 0], index=[7, 8])) == 5
    with pytest.raises(ValueError, match="lacks column 'b'"):
        gp.cdist(pd.Series({"a": 1, "c": 5}), pd.DataFrame({"b": [5], "a": [1]}))


def test_a_text_column_with_no_values():
    frame = pd.DataFrame({"t": pd.array([None, None], "string"), "a": [0, 2], "b": [0, 2]})
    close(gp.cdist(pd.DataFrame({"t": ["x"], "a": [1], "b": [1]}), frame, "gower"), [[0.5, 0.5]])


def test_transforms_keep_and_match_labels():
    frame = pd.DataFrame({"a": [1.0, 0.2], "b": [0.0, 0.4]}, index=["x", "y"])
    pd.testing.assert_frame_equal(gp.combine([frame, frame.iloc[::-1, ::-1]]), frame)
    pd.testing.assert_frame_equal(gp.to_dissimilarity(frame), 1 - frame)


def test_a_time_zone_on_one_side_only():
    naive, zoned = (pd.DataFrame({"t": pd.to_datetime(["2020-01-01", "2020-01-02"], utc=utc)}) for utc in (False, True))
    with pytest.raises(TypeError, match="time zone"):
        gp.cdist(naive, zoned, "gower")
