"""Entropies of labels and of tables of counts, and the statistics that are made of them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._inputs.arrays import count_of, is_sparse, number_of
from gpuprox._inputs.limits import Share
from gpuprox._messages import one_of, warn
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace, sign_of
from gpuprox.association._codes import ENCODING_BYTES_PER_VALUE, Codes, encode, refuse_fractions, value_range
from gpuprox.association._counting import joint_levels, joint_sums, x_log_x
from gpuprox.association._shared_rows import shared_row_counts
from gpuprox.association._statistic import Plan, Statistic, memory_for_one_tile
from gpuprox.association._undefined import Requirements
from gpuprox.association._variables import Columns, Setting, distinct, loaded_blocks

_BYTES_PER_PAIR = 80  # three sums, three entropies, a count of rows and the temporaries between them
_BYTES_PER_CODE = 6  # as int32, with the marks of missing ones
_FEW_LEVELS = 16
_BYTES_PER_CODE_OF_FEW = 2  # as int8, or as a bit for each level
_BYTES_PER_COUNT = 40


class Entropies(NamedTuple):
    """In nats, for each pair. `levels` gives the smaller number of distinct values."""

    x: Array
    y: Array
    joint: Array
    levels: Callable[[], Array]

    def mutual_information(self, backend: Backend) -> Array:
        return backend.elementwise(_mutual_information, self.x, self.y, self.joint)


def _mutual_information(xp: Namespace, x: Array, y: Array, joint: Array) -> Array:
    return xp.minimum(xp.clip((x + y) - joint, min=0), xp.minimum(x, y))


def log_of_base(base: float) -> float:
    if not 1 < number_of(base, "base") < math.inf:
        raise ValueError(f"base must be greater than 1, got {base}")
    return math.log(base)


def read_bins(bins: int | None) -> int | None:
    return None if bins is None else count_of(bins, "bins", 2)


# From labels.


def _entropy(xp: Namespace, sums: Array, n: Array) -> Array:
    """From Σ c·log c over counts that add up to n."""
    value = xp.log(n) - sums / n
    # Any spread at all gives more than log(n)/n, so less than this is the rounding of a constant.
    return xp.where(value * n < 0.1, 0.0, value)


def _presence(xp: Namespace, codes: Codes) -> Codes:
    """Variables of one level, which are missing where these are."""
    return Codes(-xp.astype(codes.values < 0, xp.int8), 1)


def _constant(setting: Setting, n: int) -> Codes:
    return Codes(setting.xp.zeros((1, n), dtype=setting.xp.int8, device=setting.backend.device), 1)


def _has_missing(setting: Setting, codes: Codes) -> Array:
    return setting.xp.min(codes.values, axis=-1) < 0


def _complete_row_counts(setting: Setting, x: Codes, y: Codes) -> Array:
    """The number of rows, or NaN for a pair that lacks any."""
    xp = setting.xp
    all_rows = xp.full((1, 1), x.sample_count, dtype=setting.widest_float, device=setting.backend.device)
    if not (x.may_be_missing or y.may_be_missing):
        return all_rows
    x_has_missing = _has_missing(setting, x)
    y_has_missing = x_has_missing if y is x else _has_missing(setting, y)
    return xp.where(x_has_missing[:, None] | y_has_missing, math.nan, all_rows)


def _mean_of_two(_: Namespace, a: Array, b: Array) -> Array:
    return (a + b) / 2


def _of_codes(setting: Setting, x: Codes, y: Codes) -> Entropies:
    xp, backend = setting.xp, setting.backend
    aside = setting.unreported
    if setting.omits_missing and (x.may_be_missing or y.may_be_missing):
        x_presence = _presence(xp, x)
        y_presence = x_presence if y is x else _presence(xp, y)
        n = shared_row_counts(setting, x.values >= 0, y.values >= 0)
    else:
        x_presence = y_presence = _constant(setting, x.sample_count)
        n = _complete_row_counts(setting, x, y)
    x_sums = joint_sums(aside, x, y_presence)
    y_sums = x_sums.mT if y is x else joint_sums(aside, y, x_presence).mT
    sums = joint_sums(setting, x, y)
    if y is x:
        sums = backend.elementwise(_mean_of_two, sums, sums.mT)

    def levels() -> Array:
        return xp.minimum(joint_levels(aside, x, y_presence), joint_levels(aside, x_presence, y))

    def entropy(of_counts: Array) -> Array:
        return backend.elementwise(_entropy, of_counts, n)

    return Entropies(entropy(x_sums), entropy(y_sums), entropy(sums), levels)


def entropies_of_labels(bins: int | None, unit: float, setting: Setting, x: Columns, _: Columns) -> Array:
    """Of each column alone, as a matrix of one column."""
    xp = setting.xp

    def of_block(columns: Columns) -> Array:
        codes = encode(setting, columns, bins)
        present = xp.count_nonzero(codes.values >= 0, axis=1, keepdims=True)
        is_defined = setting.omits_missing | (present == x.row_count)
        n = xp.where(is_defined, xp.astype(present, setting.widest_float), math.nan)
        return _entropy(xp, joint_sums(setting, codes, _constant(setting, x.row_count)), n)

    blocks = blocks_of(x.count, setting.bytes_for(Share.INPUT) / (_BYTES_PER_CODE * x.row_count))
    return setting.as_result(xp.concat([of_block(x(*block)) for block in blocks]) / unit)


# From counts.


def _as_counts(setting: Setting, values: Array) -> Array:
    xp = setting.xp
    counts = xp.astype(values, setting.widest_float)
    if setting.omits_missing:
        counts = xp.where(xp.isnan(counts), 0.0, counts)
    if setting.backend.is_true(xp.any((counts < 0) | xp.isinf(counts))):
        raise ValueError("counts must be finite, not negative and not all zero")
    return xp.where(counts < 0, math.nan, counts)


def _entropy_of_counts(setting: Setting, counts: Array) -> Array:
    """Along the first axis."""
    xp = setting.xp
    total = xp.sum(counts, axis=0, keepdims=True)
    if setting.backend.is_true(xp.any(total == 0)):
        raise ValueError("counts must be finite, not negative and not all zero")
    return 0 - xp.sum(x_log_x(xp, counts / total), axis=0, keepdims=True)  # unlike a minus sign, this gives no −0


def entropies_of_counts(unit: float, setting: Setting, x: Columns, _: Columns) -> Array:
    """Of each column alone, as a matrix of one column."""
    blocks = loaded_blocks(setting, x, _BYTES_PER_COUNT)
    entropies = [_entropy_of_counts(setting, _as_counts(setting, block.values)).mT for block in blocks]
    return setting.as_result(setting.xp.concat(entropies) / unit)


def _of_table(setting: Setting, table: Array) -> Entropies:
    xp = setting.xp
    if is_sparse(table):
        table = table.copy().astype("float64")
        table.sum_duplicates()
        table.data = cells = _as_counts(setting, table.data)
        margins = [xp.asarray(table.sum(axis=axis)) for axis in (1, 0)]
    else:
        cells = _as_counts(setting, table)
        margins = [xp.sum(cells, axis=axis) for axis in (1, 0)]
    x, y, joint = (_entropy_of_counts(setting, xp.reshape(counts, (-1, 1))) for counts in (*margins, cells))
    return Entropies(x, y, joint, lambda: xp.minimum(*(xp.sum(sign_of(xp, margin)) for margin in margins)))


# Statistics of a pair.


class Information(Statistic):
    """A function of the entropies of two variables and of their pair."""

    requirements = Requirements("entropy", min_rows=1)

    def __init__(self, bins: int | None, base: float) -> None:
        self.bins = read_bins(bins)
        self.unit = log_of_base(base)

    @abstractmethod
    def finish(self, backend: Backend, entropies: Entropies) -> Array: ...

    def codes(self, setting: Setting, columns: Columns) -> Array:
        return encode(setting, columns, self.bins).values

    def are_labels(self, setting: Setting, columns: Columns) -> Sequence[bool]:
        return [True] * columns.count

    def _has_few_levels(self, setting: Setting, columns: Columns) -> bool:
        if self.bins is None:
            _, extent = value_range(setting.backend, columns.values)
            return extent < _FEW_LEVELS
        return self.bins <= _FEW_LEVELS and not any(columns.is_categorical or ())

    def wanted_memory(self, setting: Setting, x: Columns, y: Columns) -> float:
        return memory_for_one_tile(x, y, ENCODING_BYTES_PER_VALUE, _BYTES_PER_PAIR)

    def plan(self, setting: Setting, x: Columns, y: Columns) -> Plan:
        backend = setting.backend

        def measure(a: Codes, b: Codes) -> Array:
            return self.finish(backend, _of_codes(setting, a, b))

        def measure_both_ways(a: Codes, b: Codes) -> tuple[Array, Array]:
            entropies = _of_codes(setting, a, b)
            swapped = entropies._replace(x=entropies.y, y=entropies.x)
            return self.finish(backend, entropies), self.finish(backend, swapped).mT

        column_bytes = _BYTES_PER_CODE * x.row_count
        is_tight = column_bytes * (x.count + y.count) > setting.bytes_for(Share.INPUT)
        if is_tight and all(self._has_few_levels(setting, side) for side in distinct(x, y)):
            column_bytes = _BYTES_PER_CODE_OF_FEW * x.row_count
        return Plan(
            prepare=partial(encode, setting, bins=self.bins),
            measure=measure,
            column_bytes=column_bytes,
            pair_bytes=_BYTES_PER_PAIR,
            measure_both_ways=None if self.is_symmetric else measure_both_ways,
            check=partial(refuse_fractions, setting) if self.bins is None else None,
        )

    def of_table(self, setting: Setting, table: Columns, _: Columns) -> Array:
        """From a contingency table, as a matrix of one entry."""
        xp = setting.xp
        entropies = _of_table(setting, table.values)
        value = self.finish(setting.backend, entropies)
        if setting.backend.is_true(xp.all(xp.isnan(value) & ~xp.isnan(entropies.joint))):
            warn(f"{self.requirements.name} is NaN for a constant variable: counts has only one row or column in use")
        return setting.as_result(value)


class JointEntropy(Information):
    def finish(self, backend: Backend, entropies: Entropies) -> Array:
        return entropies.joint / self.unit


class ConditionalEntropy(Information):
    is_symmetric = False

    def finish(self, backend: Backend, entropies: Entropies) -> Array:
        return (entropies.x - entropies.mutual_information(backend)) / self.unit


class MutualInformation(Information):
    def __init__(self, bins: int | None, base: float, normalize: str | None) -> None:
        one_of("normalize", normalize, (None, "min", "mean", "levels"))
        super().__init__(bins, base)
        self.normalize = normalize
        if normalize is None:
            self.requirements = Requirements("mutual information", min_rows=1)
        else:
            self.requirements = Requirements(
                "normalized information", min_rows=1, needs_variation=True, one_may_be_constant=normalize == "mean"
            )

    def finish(self, backend: Backend, entropies: Entropies) -> Array:
        xp = backend.xp
        information = entropies.mutual_information(backend)
        if self.normalize is None:
            return information / self.unit
        if self.normalize == "levels":
            divisor = xp.log(entropies.levels())
        elif self.normalize == "min":
            divisor = xp.minimum(entropies.x, entropies.y)
        else:
            divisor = (entropies.x + entropies.y) / 2
        return xp.clip(information / divisor, max=1)
