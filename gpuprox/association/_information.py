"""Entropy and mutual information, from labels, from binned values or from counts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of, number_of
from gpuprox._inputs.options import NanPolicy, Resources
from gpuprox._messages import columns_where, one_of, warn
from gpuprox._types import Array, Namespace, drop_axes
from gpuprox.association._call import Variables
from gpuprox.association._codes import Codes, encode
from gpuprox.association._counting import joint_levels, joint_sums, x_log_x
from gpuprox.association._variables import Columns, Setting, Statistic

Normalization = Literal["min", "mean", "levels"]


class Entropies(NamedTuple):
    """In nats, for each pair. `levels` gives the smaller number of distinct values."""

    x: Array
    y: Array
    joint: Array
    levels: Callable[[], Array]


def _presence(xp: Namespace, codes: Codes) -> Codes:
    return Codes(-xp.astype(codes.values < 0, xp.int8), 1)


def _everywhere(setting: Setting, size: int) -> Codes:
    return Codes(setting.xp.zeros((1, size), dtype=setting.xp.int8, device=setting.backend.device), 1)


def _entropy(xp: Namespace, sums: Array, n: Array) -> Array:
    """From Σ c·log c over counts that add up to n."""
    value = xp.log(n) - sums / n
    # Any spread at all gives more than log(n)/n, so less than this is the rounding of a constant.
    return xp.where(value * n < 0.1, 0.0, value)


def _of_labels(bins: int | None, setting: Setting, x: Columns, y: Columns) -> Entropies:
    xp, quiet = setting.xp, setting._replace(limits=setting.limits.unreported)
    a = encode(setting, x, bins)
    b = a if y is x else encode(setting, y, bins)
    size, gaps = a.values.shape[1], [xp.any(codes.values < 0, axis=-1) for codes in (a, b)]
    if setting.omits_missing and (not setting.backend.can_read_values or any(bool(xp.any(flags)) for flags in gaps)):
        has_a, has_b = _presence(xp, a), _presence(xp, b)
        n = xp.astype(has_a.values + 1, setting.widest_float) @ xp.astype(has_b.values + 1, setting.widest_float).mT
    else:
        has_a = has_b = _everywhere(setting, size)
        n = xp.where(
            gaps[0][:, None] | gaps[1],
            math.nan,
            xp.full((1, 1), size, dtype=setting.widest_float, device=setting.backend.device),
        )
    own_a = joint_sums(quiet, a, has_b)
    own_b = own_a.mT if b is a else joint_sums(quiet, has_a, b)

    joint = joint_sums(setting, a, b)
    joint = (joint + joint.mT) / 2 if b is a else joint
    return Entropies(
        _entropy(xp, own_a, n),
        _entropy(xp, own_b, n),
        _entropy(xp, joint, n),
        lambda: xp.minimum(joint_levels(quiet, a, has_b), joint_levels(quiet, has_a, b)),
    )


def _shares(setting: Setting, counts: Array, axis: Any) -> Array:
    xp, counts = setting.xp, setting.xp.astype(counts, setting.widest_float)
    counts = xp.where(xp.isnan(counts), 0.0, counts) if setting.omits_missing else counts
    total = xp.sum(counts, axis=axis, keepdims=True)
    if setting.backend.can_read_values and (bool(xp.any((counts < 0) | xp.isinf(counts))) or bool(xp.any(total == 0))):
        raise ValueError("counts must be finite, not negative and not all zero")
    return xp.where(counts < 0, math.nan, counts / total)


def _of_table(setting: Setting, table: Columns, _: Columns) -> Entropies:
    xp, shares = setting.xp, _shares(setting, table.values, (0, 1))
    rows, columns = xp.sum(shares, axis=1, keepdims=True), xp.sum(shares, axis=0, keepdims=True)
    x, y, joint = (0 - xp.sum(x_log_x(xp, part / xp.sum(part)), keepdims=True) for part in (rows, columns, shares))
    return Entropies(
        x, y, joint, lambda: xp.minimum(*(xp.sum(xp.sign(part), keepdims=True) for part in (rows, columns)))
    )


def _log_of_base(base: float) -> float:
    if not 1 < number_of(base, "base") < math.inf:
        raise ValueError(f"base must be greater than 1, got {base}")
    return math.log(base)


def _read(X: Any, Y: Any, counts: Any, bins: int | None, nan_policy: str, resources: Any) -> Variables:
    if (X is None) == (counts is None) or (counts is not None and (Y is not None or bins is not None)):
        raise TypeError("give either X, with Y and bins if they apply, or counts alone")
    if bins is not None:
        count_of(bins, "bins", 2)
    variables = (
        Variables(X, Y, nan_policy, resources, "labels")
        if counts is None
        else Variables(counts, None, nan_policy, resources)
    )
    variables.need_rows(1, "entropy")
    return variables


def _finished(source: Any, finish: Any, setting: Setting, x: Columns, y: Columns) -> Array:
    return finish(setting, source(setting, x, y), x, y)


def _between(finish: Any, X: Any, Y: Any, counts: Any, bins: int | None, nan_policy: str, resources: Any) -> Array:
    variables = _read(X, Y, counts, bins, nan_policy, resources)
    if counts is None:
        return variables.shaped(variables.compute(partial(_finished, partial(_of_labels, bins), finish)))
    if variables.x.is_vector or variables.is_dask:
        raise ValueError(
            "counts must be a contingency table in memory, with a row for each value of X and a column for each of Y"
        )
    return drop_axes(variables.compute(partial(_finished, _of_table, finish)), True, True)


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
    each numeric column into that many bins of equal frequency. `counts` takes the place of `X`.

    >>> float(gp.entropy(["heads", "tails"])), round(float(gp.entropy(counts=[75, 15, 5, 0, 5])), 4)
    (1.0, 1.154)
    """
    variables, unit = _read(X, None, counts, bins, nan_policy, resources), _log_of_base(base)
    variables.y = variables.x(0, 1)._replace(is_vector=True, is_categorical=[True], values=variables.x.values[:, :1])

    def statistic(setting: Setting, x: Columns, _: Columns) -> Array:
        xp = setting.xp
        if counts is not None:
            return (0 - xp.sum(x_log_x(xp, _shares(setting, x.values, 0)), axis=0))[:, None] / unit
        codes, size = encode(setting, x, bins), x.values.shape[0]
        n = xp.count_nonzero(codes.values >= 0, axis=1, keepdims=True)
        n = xp.where(setting.omits_missing | (n == size), xp.astype(n, setting.widest_float), math.nan)
        return _entropy(xp, joint_sums(setting, codes, _everywhere(setting, size)), n) / unit

    return variables.shaped(variables.compute(statistic))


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
    unit = _log_of_base(base)
    return _between(lambda _, h, *__: h.joint / unit, X, Y, counts, bins, nan_policy, resources)


def _shared(xp: Namespace, h: Entropies) -> Array:
    return xp.minimum(xp.clip((h.x + h.y) - h.joint, min=0), xp.minimum(h.x, h.y))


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
    unit = _log_of_base(base)
    return _between(lambda s, h, *_: (h.x - _shared(s.xp, h)) / unit, X, Y, counts, bins, nan_policy, resources)


def _information(normalize: str | None, unit: float, setting: Setting, h: Entropies, x: Columns, y: Columns) -> Array:
    xp = setting.xp
    if normalize is None:
        return _shared(xp, h) / unit
    most = (
        xp.log(h.levels()) if normalize == "levels" else xp.minimum(h.x, h.y) if normalize == "min" else (h.x + h.y) / 2
    )
    if setting.backend.can_read_values and bool(xp.any(most == 0)):
        flat = [(xp.any((own == 0) & (most == 0), axis=axis), c) for own, axis, c in ((h.x, 1, x), (h.y, 0, y))]
        places = [f"{columns_where(xp, flags, c.names)} of {c.argument}" for flags, c in flat if bool(xp.any(flags))]
        warn(f"normalized information is NaN for columns that are constant: {'; '.join(dict.fromkeys(places))}")
    return xp.clip(_shared(xp, h) / most, max=1)


def information_statistic(*, bins: int | None = None, normalize: str | None = None, base: float = 2) -> Statistic:
    one_of("normalize", normalize, (None, "min", "mean", "levels"))
    bins = None if bins is None else count_of(bins, "bins", 2)
    return partial(_finished, partial(_of_labels, bins), partial(_information, normalize, _log_of_base(base)))


@on_data_device
def mutual_information(
    X: Array | None = None,
    Y: Array | None = None,
    *,
    counts: Array | None = None,
    bins: int | None = None,
    normalize: Normalization | None = None,
    base: float = 2,
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """I(X; Y) for each column of `X` with each column of `Y`, which by default is `X`. See `joint_entropy`.

    `normalize` divides by the smaller entropy ("min"), by their "mean", or by the logarithm of the smaller number of
    "levels".

    >>> round(float(gp.mutual_information(counts=[[5, 30, 10], [30, 20, 5]])), 4)
    0.1625
    """
    one_of("normalize", normalize, (None, "min", "mean", "levels"))
    return _between(partial(_information, normalize, _log_of_base(base)), X, Y, counts, bins, nan_policy, resources)
