"""Labels, however they are held, become codes of one sorted set of levels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from backends import require

from gpuprox._inputs.door import read_data
from gpuprox._inputs.labels import MISSING, read_labels

TEXT = ["pear", "10", "pear", "9"]
NUMBERS = [7, -3, 7, 5]
HOLDERS = {
    "text": lambda: TEXT,
    "NumPy's text": lambda: np.array(TEXT),
    "NumPy's strings": lambda: np.array(TEXT, "T"),
    "bytes": lambda: np.array(TEXT, "S"),
    "pandas": lambda: pd.Series(TEXT),
    "pandas categories": lambda: pd.Series(pd.Categorical(TEXT, ["unused", "pear", "9", "10"])),
    "a bare categorical": lambda: pd.Categorical(NUMBERS),
    "nullable integers": lambda: pd.Series(NUMBERS, dtype="Int64"),
    "an index": lambda: pd.Index(TEXT),
    "one column": lambda: pd.DataFrame({"fruit": TEXT}),
    "Polars": lambda: pl.Series(TEXT, dtype=pl.Categorical),
    "Arrow": lambda: pa.array(TEXT),
    "dates": lambda: np.array(NUMBERS, "datetime64[D]"),
    "a column": lambda: np.array(NUMBERS, float)[:, None],
    "small integers": lambda: np.array([3, 0, 3, 2], "uint64"),
    "large integers": lambda: 2**60 + np.array(NUMBERS),
    "Dask": lambda: require("dask.array").from_array(np.array(NUMBERS), 2),
}


def rows(count, argument="X"):
    return read_data(np.zeros((count, 1)), argument)


def codes_of(*labels, **options):
    found = read_labels({f"labels {k}": (one, rows(np.shape(one)[0])) for k, one in enumerate(labels)}, **options)
    return [codes.tolist() for codes in found.codes]


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_any_holder(holder):
    assert codes_of(holder()) == [[2, 0, 2, 1]]


def test_any_array_library(eager):
    assert codes_of(eager.asarray(np.array(NUMBERS))) == [[2, 0, 2, 1]]


def test_levels_are_shared():
    found = read_labels({"a": (["x", "z"], rows(2)), "b": (pl.Series(["z", "y", "z"]), rows(3))})
    assert found.levels.tolist() == ["x", "y", "z"]
    assert [codes.tolist() for codes in found.codes] == [[0, 2], [2, 1, 2]]
    assert codes_of([2**60 + 1, 1], [2.0**60, 1.0]) == [[2, 0], [1, 0]]
    assert codes_of([], ["a"]) == [[], [0]]


@pytest.mark.parametrize(
    "labels", [["b", None, "a"], [2, np.nan, 1], pl.Series([2, None, 1]), np.ma.masked_equal([2, 0, 1], 0)]
)
def test_missing_labels(labels):
    assert codes_of(labels, allows_missing=True) == [[1, MISSING, 0]]
    with pytest.raises(ValueError, match="labels 0 has no label in row 1"):
        codes_of(labels)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2], "one label for each of the 3 rows of Y, got 2"),
        (np.zeros((3, 2)), r"a vector with a label for each row, got shape \(3, 2\)"),
        ("kind", "a vector with a label for each row, got 'kind'"),
        (pd.DataFrame({"a": [1, 2, 3], "b": [1, 2, 3]}), "one column of labels"),
        ([1, 0.5, 2], "hold labels, but has fractional values"),
        ([1, "a", 2], "of one kind, which can be sorted"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises((TypeError, ValueError), match=f"by must .*{message}"):
        read_labels({"by": (labels, rows(3, "Y"))})


def test_labels_that_could_never_match():
    with pytest.raises(TypeError, match="numbers in labels 0 and text in labels 1"):
        codes_of([1, 2], ["1", "2"])


def test_an_index_in_another_order():
    table = pd.DataFrame({"a": [1.0, 2.0, 3.0]})
    with pytest.raises(ValueError, match="same index labels in another order"):
        read_labels({"by": (table["a"][::-1], read_data(table, "Y"))})
