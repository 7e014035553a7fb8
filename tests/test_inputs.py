"""Data as people hold it gives what a clean array gives, or a message that names the cause."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from backends import require
from references import close
from scipy import sparse
from scipy.spatial import distance

import gpuprox as gp
from gpuprox._inputs.door import read_data

VECTORS = np.random.default_rng(0).random((7, 3))
LISTS = VECTORS.tolist()
FIXED, RAGGED = pa.list_(pa.float64(), 3), pa.list_(pa.float64())
HOLDERS = {
    "lists": lambda: LISTS,
    "decimals": lambda: [[Decimal(value) for value in row] for row in LISTS],
    "objects": lambda: VECTORS.astype(object),
    "masked rows": lambda: [np.ma.masked_array(row) for row in VECTORS],
    "tensors": lambda: [require("torch").asarray(row) for row in VECTORS],
    "pandas arrays": lambda: pd.Series(list(VECTORS)),
    "pandas tuples": lambda: pd.Series(map(tuple, LISTS)),
    "objects of arrays": lambda: pd.DataFrame({"embedding": list(VECTORS)}).to_numpy(),
    "sparse rows": lambda: pd.Series([sparse.csr_matrix(row) for row in VECTORS]),
    "pandas lists": lambda: pd.Series(LISTS),
    "pandas arrow": lambda: pd.Series(LISTS, dtype=pd.ArrowDtype(FIXED)),
    "pandas table": lambda: pd.DataFrame({"embedding": list(VECTORS)}),
    "pandas rows": lambda: [pd.Series(row, list("abc")).iloc[:: (-1) ** k] for k, row in enumerate(VECTORS)],
    "polars array": lambda: pl.Series(VECTORS),
    "polars list": lambda: pl.Series(LISTS),
    "polars table": lambda: pl.DataFrame({"embedding": VECTORS}),
    "arrow fixed": lambda: pa.array(LISTS, FIXED),
    "arrow slice": lambda: pa.array([[9.0] * 3, *LISTS], RAGGED)[1:],
    "arrow chunks": lambda: pa.chunked_array([LISTS[:2], LISTS[2:]], FIXED),
    "arrow table": lambda: pa.table({"embedding": pa.array(LISTS, FIXED)}),
    "repeated names": lambda: pd.DataFrame(VECTORS, columns=["a", "b", "a"]),
    "two levels": lambda: pd.DataFrame(VECTORS, columns=pd.MultiIndex.from_product([["size"], list("xyz")])),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_rows_however_they_are_held(holder):
    rows = HOLDERS[holder]()
    close(np.asarray(gp.pdist(rows)), distance.pdist(VECTORS))  # to float64's tolerance
    close(np.asarray(gp.cdist(rows, rows, "cityblock")), distance.cdist(VECTORS, VECTORS, "cityblock"))


@pytest.mark.parametrize("holder", ["pandas arrow", "polars array", "arrow fixed", "arrow slice", "arrow table"])
def test_embeddings_are_not_copied(holder):
    rows = HOLDERS[holder]()
    assert np.shares_memory(read_data(rows, "X").array, read_data(rows, "X").array)


@pytest.mark.parametrize("column", [pd.Series, pl.Series, pa.array])
def test_missing_and_ragged_embeddings(column):
    close(gp.pdist(column([[0.0, 0.0], None, [3.0, 4.0]])), [np.nan, 5, np.nan])
    with pytest.raises(ValueError, match="equal length"):
        gp.pdist(column([[0.0, 0.0], [1.0], [3.0, 4.0, 5.0]]))


def test_masks_survive_in_lists():
    rows = [np.ma.masked_equal([1, 2, -1], -1), [4, np.ma.masked, 0], [5, 5, 5]]
    close(gp.pdist(rows, "chebyshev", nan_policy="omit"), [3, 4, 5])


def test_numpy_bfloat16():
    rows = VECTORS.astype(require("ml_dtypes").bfloat16)
    close(gp.pdist(rows), distance.pdist(rows.astype(float)), "float32")


@pytest.mark.parametrize("dtype", [str, bytes, object, np.dtypes.StringDType()])
@pytest.mark.parametrize("metric", ["hamming", "gower"])
def test_arrays_of_text(metric, dtype):
    reads, query = np.array([list("TTAG"), list("TCAG"), list("GCAA")], dtype), np.array(list("TNAA"), dtype)
    close(gp.pdist(reads, metric), [0.25, 0.75, 0.5])
    close(gp.cdist(query, reads, metric), [0.5, 0.5, 0.5])


def test_lists_of_mixed_values():
    close(gp.pdist([["red", 1], ["red", 3], ["blue", 5]], "gower"), [0.25, 1, 0.75])


def test_series_are_matched_by_label():
    first, second = pd.Series({1: 0.0, 2: 10.0}), pd.Series({2: 13.0, 1: 4.0})
    close(gp.cdist(first, second), 5)


def test_columns_of_two_levels_are_matched_by_name():
    table = HOLDERS["two levels"]()
    close(gp.cdist(table, table.iloc[:, ::-1]), distance.cdist(VECTORS, VECTORS))


def test_repeated_names_cannot_be_reordered():
    table = HOLDERS["repeated names"]()
    with pytest.raises(ValueError, match="repeat a column name"):
        gp.cdist(table, table.iloc[:, [1, 0, 2]])


@pytest.mark.parametrize(
    "column",
    [
        pd.PeriodIndex(["2001-03-01", "2001-03-02", "2001-03-05"], freq="D"),
        [dt.time(8), dt.time(8, 30), dt.time(10)],
        [dt.datetime.fromisoformat(f"2001-03-01T{time}") for time in ("00:00+00:00", "02:00+01:00", "01:00-03:00")],
        [Decimal("0.1"), Decimal("0.2"), Decimal("0.5")],
    ],
)
def test_ordered_values_are_numeric(column):
    close(gp.pdist(pd.DataFrame({"when": column}), "gower"), [0.25, 1, 0.75])


@pytest.mark.parametrize("metric", ["gower", "hamming"])
def test_a_code_equals_its_text(metric):
    as_text, as_numbers = pd.DataFrame({"room": ["12", "B", "012"]}), pd.DataFrame({"room": [12, 13]})
    close(gp.cdist(as_numbers, as_text, metric), [[0, 1, 1], [1, 1, 1]])


@pytest.mark.parametrize(
    "names", [("lng", "lat"), ("Longitude", "Latitude"), ("pickup_lon", "pickup_lat"), ("INTPTLON", "INTPTLAT")]
)
def test_coordinates_are_found_by_name(names, rng):
    places = rng.uniform(-1, 1, (4, 2))
    table = pd.DataFrame(places[:, ::-1], columns=names)
    expected = gp.cdist(places, places, "haversine")
    close(gp.cdist(table, table.iloc[:, ::-1], "haversine"), expected)
    close(gp.cdist(table.iloc[:, ::-1], places, "haversine"), expected)
    for x, y in [(table, places), (places, table)]:
        with pytest.raises(ValueError, match="in another order than haversine takes"):
            gp.cdist(x, y, "haversine")


@pytest.mark.parametrize(
    "call",
    [
        lambda table, series: gp.paired_distances(table, series.to_frame()),
        gp.correlation,
        gp.mutual_information,
        gp.mic,
        lambda table, series: gp.top_pairs(table, series, k=1),
        gp.features.attribute_weights,
        gp.features.Discretizer("entropy").fit,
    ],
)
def test_the_same_index_in_another_order(call):
    table = pd.DataFrame({"x": [0, 1] * 4}, index=list("abcdefgh"))
    with pytest.raises(ValueError, match="same index labels in another order"):
        call(table, table.x[::-1])


def test_other_indexes_pair_by_position():
    table = pd.DataFrame({"x": [0, 1, 5]}, index=list("abc"))
    close(gp.paired_distances(table, table[::-1].reset_index(drop=True)), [5, 0, 5])


@pytest.mark.parametrize(
    ("text", "reads_as"),
    [
        (["1.5", "2", "n/a", "40", "2"], "numbers, but for values such as 'n/a'"),
        (["$1,200", "$300", "$45", "$45"], "numbers"),
        (["2001-03-01", "2001-03-02", "2001-03-09", "2001-03-09"], "dates"),
        (["Jan 2001", "Feb 2001", "May 2001"], "dates"),
        (["3/1/2001", "3/2/2001", "3/9/2001", "3/9/2001"], "dates"),
    ],
)
def test_values_left_as_text(text, reads_as):
    table = pd.DataFrame({"value": text})
    with pytest.warns(UserWarning, match=f"column 'value' holds text that reads as {reads_as}"):
        guessed = gp.pdist(table, "gower")
    close(gp.pdist(table, "gower", kinds={"value": "nominal"}), guessed)
    with pytest.raises(TypeError, match=f"reads as {reads_as}"):
        gp.pdist(table)


@pytest.mark.parametrize("codes", [["54321", "04321", "19999", "90210"], ["1.2.10", "1.3.11", "2.0.12", "3.1.10"]])
def test_codes_are_not_taken_for_numbers_or_dates(codes):
    close(gp.pdist(pd.DataFrame({"code": codes}), "gower"), np.ones(6))


def test_longitudes_in_degrees(eager):
    with pytest.warns(UserWarning, match="look like degrees"):
        eager.cdist([[0.3, 32.6]], [[-1.3, 36.8]], "haversine")


def test_a_pair_that_is_undefined_on_its_shared_columns(engine):
    with pytest.warns(RuntimeWarning, match="columns that both have"):
        assert np.isnan(engine.cdist([[2, 2, 7]], [[1, 3, np.nan]], "correlation", nan_policy="omit"))


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        (np.ones((2, 2), complex), "real part"),
        (pd.DataFrame({"z": [1j, 2j]}), "real part"),
        (np.zeros(2, "f8,f8"), "pass it as a table"),
    ],
)
def test_refusals_do_not_suggest_what_would_be_refused_too(rows, advice):
    with pytest.raises(TypeError, match=advice) as raised:
        gp.pdist(rows)
    assert "gower" not in str(raised.value)


def test_a_metric_in_the_place_of_y():
    close(gp.cdist(VECTORS, "cityblock"), distance.cdist(VECTORS, VECTORS, "cityblock"))


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_dates_and_ordered_categories_as_variables(method):
    numbers = np.array([[0, 0, 1], [1, 2, 5], [5, 1, 2], [9, 2, 8]])
    sizes = pd.Categorical.from_codes(numbers[:, 1], ["small", "medium", "large"], ordered=True)
    table = pd.DataFrame({"day": pd.to_datetime(numbers[:, 0], unit="D"), "size": sizes, "count": numbers[:, 2]})
    close(gp.correlation(table, method=method).to_numpy(), gp.correlation(numbers, method=method))


@pytest.mark.parametrize("holder", ["repeated names", "two levels"])
def test_results_between_columns_keep_the_labels(holder):
    table = HOLDERS[holder]()
    pd.testing.assert_frame_equal(gp.correlation(table), table.corr())


def test_decimals_are_cut_into_bins():
    close(gp.entropy([Decimal(k) / 7 for k in range(12)], bins=4), 2)


@pytest.mark.parametrize(
    "levels",
    [
        pd.period_range("2001", periods=3, freq="M"),
        pd.date_range("2001", periods=3),
        pd.date_range("2001", periods=3, tz="Asia/Tokyo"),
        [dt.time(9), dt.time(7), dt.time(8)],
        [Decimal("0.1"), Decimal("0.7"), Decimal("0.3")],
    ],
)
def test_ordered_categories_of_any_type(levels):
    close(gp.pdist(pd.DataFrame({"c": pd.Categorical(levels, levels, ordered=True)}), "gower"), [0.5, 1, 0.5])


def test_moments_are_matched_to_the_nanosecond():
    fine, coarse = (pd.DataFrame({"t": np.array([0, 1], f"M8[{unit}]")}) for unit in ("ns", "s"))
    close(gp.cdist(coarse, fine, "hamming"), [[0, 1], [1, 1]])


@pytest.mark.parametrize(
    "rows",
    [
        [[2**60], [2**60 + 1], [None]],
        np.ma.masked_equal([[2**60], [2**60 + 1], [0]], 0),
        pd.DataFrame({"id": pd.array([2**60, 2**60 + 1, None], "Int64")}),
        pl.DataFrame({"id": [2**60, 2**60 + 1, None]}),
    ],
)
def test_large_integers_beside_a_gap(rows):
    close(gp.pdist(rows, "hamming"), [1, np.nan, np.nan])
    with pytest.warns(RuntimeWarning, match="integers that float64 rounds"):
        gp.pdist(rows)


@pytest.mark.parametrize(("text", "value"), [("7.0", 7), ("True", True), ("2001-03-01", dt.date(2001, 3, 1))])
def test_text_that_matches_no_value(text, value):
    tables = pd.DataFrame({"c": [text]}), pd.DataFrame({"c": [value]})
    for x, y in (tables, tables[::-1]):
        with pytest.warns(UserWarning, match="column 'c' is text in only one table"):
            gp.cdist(x, y, "hamming")


def test_a_reference_column_with_no_values():
    table = pd.DataFrame({"town": ["a", None], "age": [1, 2]}).astype({"town": object})
    close(gp.cdist(table, table[1:], "gower"), [[1], [0]])
    close(gp.cdist(table, table.iloc[1], "gower"), [1, 0])


def test_vectors_beside_other_columns_are_refused_unless_ignored():
    table = pd.DataFrame({"embedding": LISTS, "age": VECTORS[:, 0]})
    for rows in (table, table.to_numpy(), pl.from_pandas(table)):
        for metric in ("gower", "hamming", "euclidean"):
            with pytest.raises(TypeError, match="pass that column alone"):
                gp.pdist(rows, metric)
        close(gp.cdist(rows, rows[:], "gower", kinds={0: "ignore"}), gp.cdist(VECTORS[:, :1], metric="gower"))


def test_series_with_different_names_are_refused():
    with pytest.raises(ValueError, match="series with different labels"):
        gp.pdist((pd.Series({"a": 1, "b": 2}), pd.Series({"a": 1, "c": 2})))


def test_gaps_in_text():
    close(
        gp.pdist(np.array([["a"], [None], ["b"]], np.dtypes.StringDType(na_object=None)), "hamming"),
        [np.nan, 1, np.nan],
    )
    close(gp.pdist(pl.Series([["a"], None, ["b"]]), "hamming"), [np.nan, 1, np.nan])


def test_gowers_options_as_arrays():
    table = pd.DataFrame({"a": [0, 5], "b": [1, 2]})
    close(gp.pdist(table, "gower", kinds=pd.Series({"b": "ignore"}), ranges={"a": np.array([0, 20])}), [0.25])
