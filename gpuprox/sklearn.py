"""Exact neighbour graphs for scikit-learn's estimators."""

from __future__ import annotations

from typing import Any, Literal, Self

import numpy as np

from gpuprox._inputs.arrays import count_of, is_table, number_of
from gpuprox._inputs.conversion import as_numpy, holds_numbers
from gpuprox._inputs.embeddings import embedding_matrix
from gpuprox._inputs.encoding import takes_categories
from gpuprox._measures import find_measure
from gpuprox._messages import one_of, optional
from gpuprox._types import Array
from gpuprox.reference import Metric, Reference

optional("sklearn", "sklearn")

from scipy.sparse import csr_matrix  # noqa: E402
from sklearn import get_config  # noqa: E402
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402


class NeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turn rows into the sparse graph of distances that an estimator takes with `metric="precomputed"`.

    Args:
        n_neighbors: As in scikit-learn, a row of distances has one more than this, since a fitted row finds itself.
        mode: "connectivity" stores 1 for each neighbour, in place of its distance.
        radius: If given, a row has every neighbour within it instead.
        metric: A name, a function of two rows, a `Measure` or a `Reference`.
        metric_params: Options of `gpuprox.cdist`, such as `{"p": 3}` or `{"device": "cuda"}`.

    >>> from sklearn.cluster import DBSCAN
    >>> from sklearn.pipeline import make_pipeline
    >>> steps = NeighborsTransformer(radius=2), DBSCAN(eps=2, min_samples=2, metric="precomputed")
    >>> make_pipeline(*steps).fit_predict([[0], [1], [8], [9], [30]])
    array([ 0,  0,  1,  1, -1])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        mode: Literal["distance", "connectivity"] = "distance",
        radius: float | None = None,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.mode = mode
        self.radius = radius
        self.metric = metric
        self.metric_params = metric_params

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        accepts = find_measure(self.metric).accepts
        nan_policy = (self.metric_params or {}).get("nan_policy")
        if isinstance(self.metric, Reference):
            nan_policy = self.metric._cache.request.nan_policy
        tags.input_tags.sparse = "sparse" in accepts
        tags.input_tags.allow_nan = "gaps" in accepts or nan_policy == "omit"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validated(self, X: Array, reset: bool) -> Array:
        """X after scikit-learn's checks. A table stays a table, so that its columns are matched by name."""
        if isinstance(X, list | tuple | np.ma.MaskedArray):
            X = as_numpy(X, "X")  # scikit-learn would drop masks, and make numbers of text
        elif (embeddings := embedding_matrix(X, "X")) is not None:
            X = embeddings
        may_hold_categories = is_table(X) or (isinstance(X, np.ndarray) and not holds_numbers(as_numpy(X, "X")))
        if may_hold_categories and takes_categories(find_measure(self.metric).reads):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        finite = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
        rows = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=finite)
        return X if is_table(X) else rows

    def fit(self, X: Array, y: Any = None) -> Self:
        count_of(self.n_neighbors, "n_neighbors")
        one_of("mode", self.mode, ("distance", "connectivity"))
        if self.radius is not None:
            number_of(self.radius, "radius")
        rows = self._validated(X, reset=True)
        self.reference_ = Reference(rows, self.metric, **(self.metric_params or {}))
        self.n_samples_fit_ = self._n_features_out = np.shape(rows)[0]
        return self

    def _graph(self, rows: Array) -> Any:
        if self.radius is not None:
            return self.reference_.radius_neighbors(rows, radius=self.radius).to_sparse()
        k = self.n_neighbors + (self.mode == "distance")
        return self.reference_.knn(rows, k=min(k, self.n_samples_fit_)).to_sparse()

    def transform(self, X: Array) -> Any:
        """The graph is a `csr_matrix`, or a `csr_array` if scikit-learn's `sparse_interface` asks for one."""
        check_is_fitted(self)
        graph = self._graph(self._validated(X, reset=False))
        if self.mode == "connectivity":
            graph.data.fill(1)
        return graph if get_config().get("sparse_interface") == "sparray" else csr_matrix(graph)
