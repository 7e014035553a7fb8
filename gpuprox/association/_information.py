"""The public functions for entropy and mutual information, from labels, from binned values or from counts."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.options import NanPolicy, Resources
from gpuprox._types import Array, drop_axes
from gpuprox.association._call import ColumnCall
from gpuprox.association._entropies import (
    ConditionalEntropy,
    Information,
    JointEntropy,
    MutualInformation,
    entropies_of_counts,
    entropies_of_labels,
    log_of_base,
    read_bins,
)
from gpuprox.association._mutual_information import information_statistic

Normalization = Literal["min", "mean", "levels"]


def _read(X: Any, Y: Any, counts: Any, bins: int | None, nan_policy: str, resources: Mapping[str, Any]) -> ColumnCall:
    if (X is None) == (counts is None) or (counts is not None and (Y is not None or bins is not None)):
        raise TypeError("give either X, with Y and bins if they apply, or counts alone")
    if counts is None:
        call = ColumnCall(X, Y, nan_policy, resources, "labels")
    else:
        call = ColumnCall(counts, None, nan_policy, resources)
    call.need_rows(1, "entropy")
    return call


def _between(
    statistic: Information, X: Any, Y: Any, counts: Any, nan_policy: str, resources: Mapping[str, Any]
) -> Array:
    call = _read(X, Y, counts, statistic.bins, nan_policy, resources)
    if counts is None:
        return call.shaped(call.compute(statistic.result))
    if call.x.is_vector or call.is_dask:
        raise ValueError(
            "counts must be a contingency table in memory, with a row for each value of X and a column for each of Y"
        )
    return drop_axes(call.compute(statistic.of_table, matrices=0), True, True)


@on_data_device
def entropy(
    X: Array | None = None,
    *,
    counts: Array | None = None,
    bins: int | None = None,
    base: float = 2,
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """The entropy of a vector of labels, or of each column of a matrix or table, in bits by default.

    Labels are integers, text, booleans, categories or whole-valued floats. Other numbers need `bins`, which cuts
    each numeric column into that many bins of equal frequency. `counts` takes the place of `X`. Whole numbers that
    are mostly distinct, in 100 rows or more, get a warning.

    >>> float(gp.entropy(["heads", "tails"])), round(float(gp.entropy(counts=[75, 15, 5, 0, 5])), 4)
    (1.0, 1.154)
    """
    call = _read(X, None, counts, bins, nan_policy, resources)
    call.against_one_vector()
    unit = log_of_base(base)
    if counts is None:
        return call.shaped(call.compute(partial(entropies_of_labels, read_bins(bins), unit)))
    return call.shaped(call.compute(partial(entropies_of_counts, unit)))


@on_data_device
def joint_entropy(
    X: Array | None = None,
    Y: Array | None = None,
    *,
    counts: Array | None = None,
    bins: int | None = None,
    base: float = 2,
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """H(X, Y) for each column of `X` with each column of `Y`, which by default is `X`. See `entropy`.

    Two vectors give a scalar. `counts` is a contingency table, with the values of X down its side.

    >>> float(gp.joint_entropy([0, 0, 1, 1], ["a", "b", "a", "b"]))
    2.0
    """
    return _between(JointEntropy(bins, base), X, Y, counts, nan_policy, resources)


@on_data_device
def conditional_entropy(
    X: Array | None = None,
    Y: Array | None = None,
    *,
    counts: Array | None = None,
    bins: int | None = None,
    base: float = 2,
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """H(X | Y), the entropy left in `X` once `Y` is known. See `joint_entropy`.

    >>> round(float(gp.conditional_entropy([-1, 1, -2, 2], [1, 1, 4, 4])), 6)
    1.0
    """
    return _between(ConditionalEntropy(bins, base), X, Y, counts, nan_policy, resources)


@on_data_device
def mutual_information(
    X: Array | None = None,
    Y: Array | None = None,
    *,
    counts: Array | None = None,
    bins: int | None = None,
    neighbors: int | None = None,
    normalize: Normalization | None = None,
    base: float = 2,
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """I(X; Y) for each column of `X` with each column of `Y`, which by default is `X`. See `joint_entropy`.

    With no `bins`, a column that has fractional values is continuous. Two such columns get the estimator of Kraskov,
    Stögbauer and Grassberger, and one against labels gets Ross's. Both scale a column to unit variance, give 0 for a
    negative estimate, and handle ties with no random noise.

    Args:
        neighbors: How many nearest neighbours those estimators use, by default 3. More give less noise and more bias.
            If it is given, columns of whole numbers are continuous too. Text and categories are always labels.
        normalize: Divide by the smaller entropy ("min"), by their "mean", or by the logarithm of the smaller number of
            "levels". Continuous columns then need `bins`.

    >>> round(float(gp.mutual_information(counts=[[5, 30, 10], [30, 20, 5]])), 4)
    0.1625
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 10_000))
    >>> gp.mutual_information(np.column_stack([x + noise, noise]), x).round(1)
    array([0.5, 0. ])
    """
    if counts is None:
        statistic = information_statistic(bins=bins, neighbors=neighbors, normalize=normalize, base=base)
        call = _read(X, Y, counts, bins, nan_policy, resources)
        return call.shaped(call.compute(statistic.result))
    if neighbors is not None:
        raise TypeError("neighbors applies to the values in X and Y: give counts alone")
    return _between(MutualInformation(bins, base, normalize), X, Y, counts, nan_policy, resources)
