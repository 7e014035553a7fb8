"""Permutation tests of many pairs: p-values from the pairs that share a null distribution, and q-values.

A pool is a set of pairs that are exchangeable if their columns are independent. Each pair is judged against the
shuffled scores of its own pool, which may hold that pair alone.
"""

from __future__ import annotations

import hashlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._inputs.arrays import to_host
from gpuprox._inputs.limits import Share
from gpuprox._numerics.missing import may_have_nan
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.association._statistic import Statistic
from gpuprox.association._variables import Columns, Setting, distinct, loaded_blocks

_BYTES_PER_VALUE = 48
_ROUNDING_STEPS = 64  # by which equal scores may differ, in units of the last place
# Pearson's null distribution depends on the columns' shapes. Within these bounds it is close to that of normal ones.
_MAX_SKEWNESS = 1
_MAX_KURTOSIS = 5
_FLATNESS_STEP = 0.04  # of the mean absolute standard score, which is 0.80 for a normal column and 0.87 for a uniform


# Shuffles.


def _shuffled_values(setting: Setting, seed: int, values: Array, offset: int) -> Array:
    """Each column's order depends on the seed and on its place alone. Missing values stay where they are."""
    xp, backend = setting.xp, setting.backend
    n, count = values.shape
    generator = np.random.Generator(np.random.PCG64(seed).advance(offset * n))
    keys = xp.asarray(generator.integers(2**62, size=(count, n)), device=backend.device)  # one step for each
    rows = backend.transposed(values)
    if not may_have_nan(backend, rows):
        return xp.take_along_axis(rows, xp.argsort(keys, axis=1, stable=False), axis=1).mT
    is_missing = xp.isnan(rows)
    order = xp.argsort(xp.where(is_missing, xp.iinfo(keys.dtype).max, keys), axis=1, stable=False)
    places = xp.argsort(xp.astype(is_missing, xp.int8), axis=1, stable=True)
    return backend.unsort(xp.take_along_axis(rows, order, axis=1), places).mT


def shuffled(setting: Setting, columns: Columns, seed: int) -> Columns:
    """No copy is made until a block is read."""
    return columns._replace(shuffle=partial(_shuffled_values, setting, seed))


# Pools.


def _standard_scores(values: np.ndarray) -> np.ndarray:
    deviations = values.astype(float) - float(values[0])
    deviations /= np.abs(deviations).max()
    deviations -= deviations.mean()
    return deviations / deviations.std()


def _is_near_normal(scores: np.ndarray) -> bool:
    squares = scores * scores
    return bool(abs(np.mean(squares * scores)) <= _MAX_SKEWNESS and np.mean(squares * squares) <= _MAX_KURTOSIS)


def flatness_class(scores: np.ndarray) -> int:
    """A `Statistic.shape_class` that tells flat columns, such as uniform ones, from peaked ones."""
    return round(np.mean(np.abs(scores)) / _FLATNESS_STEP)


class _Description(NamedTuple):
    """For each column of one argument."""

    kinds: np.ndarray  # the same for columns that a shuffle makes alike
    has_ties: np.ndarray  # or anything else that makes some of its rows unlike the whole
    mask_numbers: np.ndarray  # which row of the masks says where it has values


class Pools:
    """Owns what tells the pool of a pair: the kind of each column, and the masks that give their shared rows."""

    def __init__(self, setting: Setting, statistic: Statistic, x: Columns, y: Columns) -> None:
        self._statistic = statistic
        self._n = x.row_count
        self._kinds: dict[Any, int] = {}
        self._mask_numbers: dict[bytes, int] = {}
        descriptions = [self._describe(setting, side) for side in distinct(x, y)]
        self._x = descriptions[0]
        self._y = descriptions[-1]
        self._masks = np.stack([np.frombuffer(mask, np.uint64) for mask in self._mask_numbers])
        self.is_single = len(self._masks) == 1 and all(np.ptp(side.kinds) == 0 for side in descriptions)

    def _describe(self, setting: Setting, columns: Columns) -> _Description:
        described = []
        for block in loaded_blocks(setting, columns, _BYTES_PER_VALUE):
            codes = self._statistic.codes(setting, block)
            rows = to_host(setting.backend.transposed(block.values) if codes is None else codes)
            for row, holds_labels in zip(rows, self._statistic.are_labels(setting, block)):
                is_present = row == row if codes is None else row >= 0
                if not setting.omits_missing and not is_present.all():  # it is in no tested pair
                    is_present = np.ones_like(is_present)
                described.append((*self._kind(row[is_present], holds_labels), self._mask_number(is_present)))
        return _Description(*map(np.array, zip(*described)))

    def _kind(self, values: np.ndarray, holds_labels: bool) -> tuple[int, bool]:
        _, counts = np.unique(values, return_counts=True)
        shape = None
        # Two values have one shape, whatever they are.
        if not (self._statistic.reads_only_order or holds_labels) and counts.size > 2:
            scores = _standard_scores(values)
            if not _is_near_normal(scores):
                return self._kinds.setdefault(object(), len(self._kinds)), True
            shape = self._statistic.shape_class(scores)
        ties = hashlib.blake2b((np.sort(counts) if holds_labels else counts).tobytes()).digest()
        return self._kinds.setdefault((ties, holds_labels, shape), len(self._kinds)), counts.size < values.size

    def _mask_number(self, is_present: np.ndarray) -> int:
        mask = np.packbits(is_present).tobytes()
        whole_words = mask + bytes(-len(mask) % 8)
        return self._mask_numbers.setdefault(whole_words, len(self._mask_numbers))

    def _shared_rows(self, i: np.ndarray, j: np.ndarray) -> np.ndarray | int:
        if len(self._masks) == 1:
            return 0  # any one number will do
        x_masks = self._x.mask_numbers[i]
        y_masks = self._y.mask_numbers[j]
        return sum(np.bitwise_count(word[x_masks] & word[y_masks]).astype(np.int64) for word in self._masks.T)

    def of(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """A number for the pool of column i of x with column j of y."""
        first = self._x.kinds[i]
        second = self._y.kinds[j]
        if self._statistic.is_symmetric:
            first, second = np.minimum(first, second), np.maximum(first, second)
        return (first * len(self._kinds) + second) * (self._n + 1) + self._shared_rows(i, j)

    def needs_own_rows(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Whether a pair's shared rows may have other ties than its whole columns, which shuffling those would miss."""
        return (self._x.mask_numbers[i] != self._y.mask_numbers[j]) & (self._x.has_ties[i] | self._y.has_ties[j])


# Counting.


def _lowered(thresholds: np.ndarray) -> np.ndarray:
    """So that a score that equals a threshold but for rounding reaches it."""
    return thresholds - np.abs(thresholds) * (_ROUNDING_STEPS * np.finfo(thresholds.dtype).eps)


class Tally:
    """Owns two counts for each of some thresholds: the scores of its pool so far, and those of them that reach it."""

    def __init__(self, setting: Setting, thresholds: np.ndarray, pools: np.ndarray) -> None:
        self._setting = setting
        thresholds = _lowered(thresholds)
        self._levels, level_numbers = np.unique(thresholds, return_inverse=True)
        self._pools, pool_numbers = np.unique(pools, return_inverse=True)
        # A key orders scores by their pool, and then by how many levels they reach.
        self._keys_per_pool = self._levels.size + 1
        keys = pool_numbers * self._keys_per_pool + level_numbers + 1
        self._order = np.argsort(keys)  # searches are much quicker in order
        self._keys = keys[self._order]
        self._thresholds = thresholds[self._order]
        self._pool_numbers = pool_numbers[self._order]
        self._largest = np.bincount(pool_numbers, minlength=1).argmax()
        self._totals = np.zeros(self._pools.size, np.int64)
        self._reaching = np.zeros(keys.size, np.int64)

    def add(self, sizes: Array, pools: np.ndarray | None) -> None:
        """`pools` is None if there is only one. The scores then need not leave their device."""
        if not self._keys.size:
            return
        if pools is None:
            self._add_to_largest_pool(sizes)
            return
        in_largest = pools == self._pools[self._largest]
        self._add_to_largest_pool(sizes[self._setting.xp.asarray(in_largest, device=self._setting.backend.device)])
        self._add_to_pools(to_host(sizes)[~in_largest], pools[~in_largest])

    def _add_to_largest_pool(self, sizes: Array) -> None:
        """Most scores are usually of one pool, and need only a sort."""
        xp = self._setting.xp
        members = slice(*np.searchsorted(self._pool_numbers, [self._largest, self._largest + 1]))
        thresholds = xp.asarray(self._thresholds[members], device=self._setting.backend.device)
        self._reaching[members] += sizes.shape[0] - to_host(xp.searchsorted(xp.sort(sizes, stable=False), thresholds))
        self._totals[self._largest] += sizes.shape[0]

    def _add_to_pools(self, sizes: np.ndarray, pools: np.ndarray) -> None:
        pool_numbers = np.searchsorted(self._pools, pools).clip(max=self._pools.size - 1)
        is_wanted = self._pools[pool_numbers] == pools
        pool_numbers = pool_numbers[is_wanted]
        wanted = sizes[is_wanted]
        order = np.argsort(wanted)
        reached = np.searchsorted(self._levels, wanted[order], side="right")
        keys = np.sort(pool_numbers[order] * self._keys_per_pool + reached)
        totals = np.bincount(pool_numbers, minlength=self._pools.size)
        self._reaching += np.cumsum(totals)[self._pool_numbers] - np.searchsorted(keys, self._keys)
        self._totals += totals

    def _in_given_order(self, values: np.ndarray) -> np.ndarray:
        out = np.empty_like(values)
        out[self._order] = values
        return out

    def reaching(self) -> np.ndarray:
        return self._in_given_order(self._reaching)

    def p_values(self) -> np.ndarray:
        """If the scores were shuffled ones. The observed score counts as one more."""
        return self._in_given_order((1 + self._reaching) / (1 + self._totals[self._pool_numbers]))


def p_value_on_shared_rows(
    setting: Setting, statistic: Statistic, x: Columns, y: Columns, permutations: int, seed: int
) -> float:
    """Of one column against another, by shuffling only the rows that they share."""
    xp = setting.xp

    def column(columns: Columns) -> Columns:
        loaded = columns.loaded(xp)
        values = loaded.values
        if (codes := statistic.codes(setting, loaded)) is not None:  # bins are cut on the whole column
            values = xp.where(codes < 0, np.nan, xp.astype(codes, setting.widest_float)).mT
        return Columns(values, [0], columns.argument, is_categorical=statistic.are_labels(setting, loaded))

    a = column(x)
    b = column(y)
    is_shared = ~(xp.isnan(a.values) | xp.isnan(b.values))
    a = a._replace(values=a.values[is_shared][:, None])
    shared = b.values[is_shared][:, None]
    n = shared.shape[0]

    def sizes(copies: Array) -> np.ndarray:
        count = copies.shape[1]
        others = b._replace(values=copies, names=range(count), is_categorical=list(b.is_categorical or ()) * count)
        return statistic.sizes(to_host(setting.as_result(statistic(setting, a, others))))

    threshold = _lowered(sizes(shared))
    reaching = 0
    for start, stop in blocks_of(permutations, setting.limits.bytes_for(Share.INPUT) / (_BYTES_PER_VALUE * n)):
        copies = _shuffled_values(setting, seed, xp.broadcast_to(shared, (n, stop - start)), start)
        reaching += int(np.sum(sizes(copies) >= threshold))
    return (1 + reaching) / (1 + permutations)


def q_values(p: np.ndarray, weights: np.ndarray, tested: int) -> np.ndarray:
    """Benjamini-Hochberg, where each p-value bounds those of `weights` pairs, and the other pairs tested have 1."""
    order = np.argsort(p)
    rates = p[order] * tested / np.cumsum(weights[order]).clip(min=1)
    q = np.empty_like(p)
    q[order] = np.minimum.accumulate(rates[::-1])[::-1].clip(max=1)
    return q
