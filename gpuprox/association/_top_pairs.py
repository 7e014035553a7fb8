"""The strongest pairs of columns, and how likely they are by chance."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of, number_of, to_host
from gpuprox._inputs.options import NanPolicy, Resources, refuse_others
from gpuprox._messages import one_of
from gpuprox._types import Array
from gpuprox.association._analytic import FormulaTest
from gpuprox.association._call import ColumnCall
from gpuprox.association._distance import DISTANCE
from gpuprox.association._kendall import KENDALL
from gpuprox.association._mic import mine_statistic
from gpuprox.association._mutual_information import information_statistic
from gpuprox.association._pair_search import PairSearch, Wanted
from gpuprox.association._permutations import PermutationTest
from gpuprox.association._products import PEARSON
from gpuprox.association._spearman import SPEARMAN
from gpuprox.association._statistic import Statistic
from gpuprox.association._variables import Columns, running, warn_of_doubtful_labels
from gpuprox.association._xi import XI
from gpuprox.measure import keywords_of

STATISTICS: dict[str, Callable[..., Statistic]] = {
    "mic": partial(mine_statistic, "mic"),
    "tic": partial(mine_statistic, "tic"),
    "mutual_information": information_statistic,
    "pearson": lambda: PEARSON,
    "spearman": lambda: SPEARMAN,
    "kendall": lambda: KENDALL,
    "distance": lambda: DISTANCE,
    "xi": lambda: XI,
}


class TopPairs(NamedTuple):
    """The result of `top_pairs`: columns by index, or by name for a table.

    `p` and `q` are None for a measure that needs permutations, if there were none.

    >>> gp.top_pairs([[1, 5, 2], [2, 9, 4], [3, 1, 6], [4, 2, 7]], measure="kendall", k=1)
    TopPairs(first=array([0]), second=array([2]), score=array([1.]), p=array([0.08333333]), q=array([0.25]))
    """

    first: Array
    second: Array
    score: Array
    p: Array | None = None
    q: Array | None = None

    @on_data_device
    def pairs(self) -> dict[str, np.ndarray]:
        """The fields that are not None, as NumPy columns for `pandas.DataFrame` or `polars.DataFrame`."""
        return {name: _typed(to_host(column)) for name, column in self._asdict().items() if column is not None}


def _typed(column: np.ndarray) -> np.ndarray:
    """Names as text or integers, if they all are. Polars can neither sort nor join a column of objects."""
    if column.dtype != object:
        return column
    if all(isinstance(name, str) for name in column):
        return column.astype(str)
    if all(isinstance(name, int) for name in column):
        return np.array(column.tolist())
    return column


def _read_wanted(k: int | None, q: float | None) -> Wanted:
    if k is None and q is None:
        raise TypeError("give k, the most pairs to return, or q, the greatest q-value, such as q=0.05, or both")
    level = None if q is None else number_of(q, "q")
    if level is not None and not 0 < level <= 1:
        raise ValueError(f"q must be a false discovery rate above 0 and at most 1, such as 0.05, got {q!r}")
    return Wanted(None if k is None else count_of(k, "k"), level)


def _found(search: PairSearch, measure: str, wanted: Wanted, permutations: int, seed: int | None) -> TopPairs:
    """As arrays of the backend, with columns by index."""
    setting = search.setting
    k = search.with_room_for(wanted.k or 1, "lower k")
    if permutations:
        tested = PermutationTest(search, permutations, seed).pairs(wanted)
    elif test := search.statistic.analytic_test(setting, search.x, search.y):
        tested = FormulaTest(search, test).pairs(wanted)
    elif wanted.level is None:
        values, places, _ = search.strongest(k)
        return TopPairs(places // search.y.count, places % search.y.count, values)
    else:
        raise ValueError(
            f"q={wanted.level} needs p-values, and {measure!r} has no formula for them: give permutations, such as "
            "permutations=99, or a measure that has one: 'pearson', 'spearman', 'kendall' or 'xi'"
        )
    numbers = (
        setting.xp.asarray(column.astype(setting.result_dtype), device=setting.backend.device)
        for column in (tested.values, tested.p, tested.q)
    )
    return TopPairs(*map(setting.indices, np.divmod(tested.places, search.y.count)), *numbers)


def _labelled(columns: Columns, indices: Array) -> Array:
    return indices if columns.table is None else np.fromiter(columns.names, object)[indices]


@on_data_device
def top_pairs(
    X: Array,
    Y: Array | None = None,
    measure: str = "mic",
    *,
    k: int | None = None,
    q: float | None = None,
    permutations: int = 0,
    seed: int | None = 0,
    nan_policy: NanPolicy = "propagate",
    **options: Any,
) -> TopPairs:
    """The most strongly associated pairs of columns, strongest first, without holding the whole matrix.

    Args:
        measure: "mic", "tic", "mutual_information", or a `method` of `correlation`. Correlations rank by their size.
            "xi" ranks by its value, takes `first` as x, and tests each pair in both directions.
        k: The most pairs to return.
        q: Return only the pairs with at most this q-value: every one of them, if `k` is not given. The q-values are
            Benjamini-Hochberg's, over all the pairs tested.
        permutations: How many times to shuffle the columns and score every pair again. A pair's p-value comes from
            the shuffled scores of the pairs that are like it in their shared rows and ties, or else from its own.
            With none, "pearson", "spearman", "kendall" and "xi" get SciPy's p-values, each on the pair's own rows.
        **options: Those of `mic` or `mutual_information`, and `memory`, `threads` and `progress`.

    >>> table = np.random.default_rng(1).normal(size=(60, 20))
    >>> table[:, 7] = table[:, 3] ** 2
    >>> found = gp.top_pairs(table, k=2, permutations=20)
    >>> int(found.first[0]), int(found.second[0]), found.q < 0.1
    (3, 7, array([ True, False]))
    >>> gp.top_pairs(table, measure="xi", q=0.01).pairs()
    {'first': array([3]), 'second': array([7]), 'score': array([0.90...]), 'p': array([...]), 'q': array([...])}
    """
    one_of("measure", measure, STATISTICS)
    keywords = keywords_of(STATISTICS[measure])
    refuse_others(options, (*keywords, *Resources.__annotations__), measure)
    statistic = STATISTICS[measure](**{name: options.pop(name) for name in keywords if name in options})
    wanted = _read_wanted(k, q)
    permutations = count_of(permutations, "permutations", 0)
    call = ColumnCall(X, Y, nan_policy, options, "labels" if measure == "mutual_information" else "order")
    call.need_rows(max(2, statistic.requirements.min_rows), measure)
    if call.is_dask:
        raise TypeError("top_pairs does not take Dask arrays: compute them first")
    setting, x, y = call.to_backend()
    if not setting.backend.can_read_values:
        raise TypeError("top_pairs cannot run under jit, since the size of its result depends on the values")
    with running(setting, (1 + permutations) * x.count * y.count) as setting:
        found = _found(PairSearch(setting, statistic, x, y), measure, wanted, permutations, seed)
    warn_of_doubtful_labels(setting)
    found = found._replace(first=_labelled(x, found.first), second=_labelled(y, found.second))
    return TopPairs(*(None if array is None else setting.route.from_backend(array) for array in found))
