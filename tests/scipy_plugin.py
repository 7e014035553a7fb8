"""A pytest plugin that puts our `cdist`, `pdist` and `squareform` in the place of SciPy's, for SciPy's own tests.

Two differences run through those tests, so the stand-ins remove them: results are float64, and variances are fitted
on both sets of rows. The other differences are expected failures. docs/accuracy.md lists them all.
"""

from collections import Counter

import numpy as np
import pytest
from scipy.spatial import distance

import gpuprox as gp

DIFFERENCES = {
    "test_cdist_custom_notdouble": "a function takes only numbers",
    "test_pdist_custom_notdouble": "a function takes only numbers",
    "test_cdist_calling_conventions[jensenshannon]": "negative mass raises",
    "test_pdist_calling_conventions[jensenshannon]": "negative mass raises",
    "test_gh_17703": "dice takes any non-zero value as present",
    "test_zero_weight": "weights that are all zero raise",
}
_THEIRS = {"cdist": distance.cdist, "pdist": distance.pdist}
_calls = []
_outcomes = Counter()


def _fitted_on_both(rows, metric, options):
    """The metric as a Reference of the stacked rows, if it has something to fit."""
    name = getattr(metric, "__name__", metric)
    if len(rows) == 2 and name in ("seuclidean", "mahalanobis") and not options.keys() - {"out"}:
        return gp.Reference(np.vstack(rows), metric, dtype="float64")
    return None


def _stand_in(name, row_count):
    def call(*arguments, **options):
        rows, others = arguments[:row_count], arguments[row_count:]
        metric = options.get("metric", others[0] if others else "euclidean")
        if isinstance(metric, str) and metric.startswith("test_"):  # SciPy's plain Python formulas, to compare with
            return _THEIRS[name](*arguments, **options)
        _calls.append(name)
        measure_options = {key: value for key, value in options.items() if key != "metric"}
        if len(others) < 2 and (fitted := _fitted_on_both(rows, metric, measure_options)):
            return getattr(gp, name)(*rows, fitted, **measure_options)
        return getattr(gp, name)(*arguments, dtype="float64", **options)

    return call


def _squareform(*arguments, **options):
    _calls.append("squareform")
    return gp.squareform(*arguments, **options)


def pytest_configure():
    distance.cdist = _stand_in("cdist", 2)
    distance.pdist = _stand_in("pdist", 1)
    distance.squareform = _squareform


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name in DIFFERENCES:
            item.add_marker(pytest.mark.xfail(reason=DIFFERENCES[item.name], strict=True))


def pytest_runtest_setup():
    _calls.clear()


def pytest_runtest_logreport(report):
    if report.when == "call" and _calls:
        _outcomes["differ as documented" if hasattr(report, "wasxfail") else report.outcome] += 1


def pytest_terminal_summary(terminalreporter):
    counts = ", ".join(f"{count} {outcome}" for outcome, count in _outcomes.most_common())
    terminalreporter.line(f"Of the tests that call gpuprox: {counts}")
