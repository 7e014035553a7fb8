"""A reference set, fitted and prepared once for many queries."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Unpack

from gpuprox._backends.devices import on_data_device
from gpuprox._calls import cache_of, minimum_spanning_tree, nearest_neighbors, neighbors_within, similarities
from gpuprox._inputs.arrays import snapshot
from gpuprox._inputs.options import Options, Resources
from gpuprox._pairwise.aggregates import aggregated, silhouettes
from gpuprox._pairwise.cache import ReferenceCache
from gpuprox._pairwise.call import Call
from gpuprox._results import Neighbors, RadiusNeighbors, SpanningTree
from gpuprox._types import Array
from gpuprox.measure import Measure


class Reference:
    """The rows `Y` under one measure, to which other rows are compared.

    It takes the options of `cdist`, and keeps its own copy of `Y` unless that is memory-mapped. Each method takes
    `memory`, `threads` and `progress`, and with no `X` compares the reference with itself. What was fitted is
    in `fitted`, and also stands as attributes: `kinds` and `ranges`, `variance`, or `mean` and `covariance`.

    A tensor that requires a gradient, as `Y` or as an option, is not copied. Each call reads its current values, and
    fits the measure again.

    As the `metric` of any function, it compares other rows under its own measure, options and fit.

    >>> reference = gp.Reference([[0, 0], [2, 1], [1, 3], [4, 2], [3, 5]], "mahalanobis")
    >>> reference.covariance
    array([[2.5, 1.5],
           [1.5, 3.7]])
    >>> reference.knn([1, 1], k=2).indices
    array([0, 1])
    """

    _cache: ReferenceCache

    @on_data_device
    def __init__(self, Y: Array, metric: Metric = "euclidean", **options: Unpack[Options]) -> None:
        borrowed = cache_of(Y, "Y", metric, {name: snapshot(value) for name, value in options.items()})
        data = borrowed.data._replace(array=snapshot(borrowed.data.array), table=None, row_labels=None)
        self._cache = ReferenceCache(borrowed.request, data, is_kept=True, fitted_on=borrowed.fitted_on)
        Call(self._cache, None, {}).prepare_reference()

    def __repr__(self) -> str:
        return f"<Reference of shape {tuple(self._cache.data.array.shape)} under {self.measure.name}>"

    @property
    def _device_array(self) -> Array | None:
        """For `data_device`. There is none yet while `__init__` is entered."""
        return self._cache.data.array if "_cache" in vars(self) else None

    @property
    def measure(self) -> Measure:
        return self._cache.request.measure

    @property
    @on_data_device
    def fitted(self) -> dict[str, Any]:
        fit = Call(self._cache, None, {}).fit()

        def for_caller(value: Any) -> Any:
            return dict(value) if isinstance(value, dict) else fit.route.from_backend(fit.route.download(value))

        return {name: for_caller(value) for name, value in fit.fitted.items() if not name.startswith("_")}

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "fitted" and name in (fitted := self.fitted):
            return fitted[name]
        raise AttributeError(f"this Reference has no attribute {name!r}")

    @on_data_device
    def cdist(self, X: Array | None = None, *, out: Array | None = None, **resources: Unpack[Resources]) -> Array:
        """The dissimilarity of each row of `X` to each row of the reference. See `gpuprox.cdist`."""
        return Call(self._cache, X, resources, out).matrix()

    @on_data_device
    def similarity(self, X: Array | None = None, *, out: Array | None = None, **resources: Unpack[Resources]) -> Array:
        """The similarity of each row of `X` to each row of the reference. See `gpuprox.similarity`."""
        return similarities(Call(self._cache, X, resources, out))

    @on_data_device
    def blocks(self, X: Array | None = None, **resources: Unpack[Resources]) -> Iterator[tuple[slice, slice, Array]]:
        """The matrix of `cdist`, a block at a time. See `gpuprox.blocks`."""
        return Call(self._cache, X, resources).blocks()

    @on_data_device
    def knn(
        self, X: Array | None = None, *, k: int, same: Any = None, different: Any = None, **resources: Unpack[Resources]
    ) -> Neighbors:
        """The `k` nearest rows of the reference. See `gpuprox.knn`."""
        return nearest_neighbors(Call(self._cache, X, resources), k, same, different)

    @on_data_device
    def radius_neighbors(
        self,
        X: Array | None = None,
        *,
        radius: float | None = None,
        min_similarity: float | None = None,
        max_neighbors: int | None = None,
        same: Any = None,
        different: Any = None,
        **resources: Unpack[Resources],
    ) -> RadiusNeighbors:
        """The rows of the reference that are within a threshold. See `gpuprox.radius_neighbors`."""
        return neighbors_within(Call(self._cache, X, resources), radius, min_similarity, max_neighbors, same, different)

    @on_data_device
    def aggregate(
        self,
        X: Array | None = None,
        *,
        how: str = "sum",
        transform: Callable[[Any, Any], Any] | None = None,
        values: Array | None = None,
        by: Any = None,
        **resources: Unpack[Resources],
    ) -> Array:
        """For each row of `X`, a reduction of its distances to the reference. See `gpuprox.aggregate`."""
        return aggregated(Call(self._cache, X, resources), how, transform, values, by)

    @on_data_device
    def silhouette(self, labels: Any, **resources: Unpack[Resources]) -> Array:
        """The silhouette of each row of the reference, in these clusters. See `gpuprox.silhouette`."""
        return silhouettes(Call(self._cache, None, resources), labels)

    @on_data_device
    def spanning_tree(self, *, min_samples: int | None = None, **resources: Unpack[Resources]) -> SpanningTree:
        """The minimum spanning tree of the reference's rows. See `gpuprox.spanning_tree`."""
        return minimum_spanning_tree(Call(self._cache, None, resources), min_samples)


type Metric = str | Measure | Callable[..., Any] | Reference
