"""`select` as a step of a pipeline."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import is_table, library, to_host
from gpuprox._inputs.conversion import as_numpy
from gpuprox._inputs.forking import no_fork
from gpuprox._inputs.matching import order_like
from gpuprox._types import Array
from gpuprox.features._base import Transformer, move_to_backend
from gpuprox.features._selection import check_options, select


class Selector(Transformer):
    """Keep the `k` columns that `select` chooses, best first. In a pipeline, each fold then makes its own choice.

    A table gives a table of those columns, with their names and dtypes, and is matched by column name. Under
    "embedded", `fit` fits a copy of `model`. The other parameters are those of `select`, whose `score` is
    `scoring` here, since scikit-learn takes `score` for a method.

    Attributes:
        indices_: The places of the chosen columns.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"noise": [3, 1, 4, 1, 5, 9, 2, 6], "plan": list("aabbaabb")})
    >>> Selector(1).fit(table, [0, 0, 1, 1, 0, 0, 1, 1]).transform(table.tail(2))
      plan
    6    b
    7    b
    """

    _reads = "labels"
    indices_: np.ndarray

    def __init__(
        self,
        k: int,
        method: Literal["filter", "wrapper", "exhaustive", "embedded"] = "filter",
        scoring: str | Callable[[Array, Array], float] | None = None,
        *,
        direction: Literal["forward", "backward"] = "forward",
        model: Any = None,
        neighbors: int | None = None,
        bins: int | None = None,
    ) -> None:
        self.k = k
        self.method = method
        self.scoring = scoring
        self.direction = direction
        self.model = model
        self.neighbors = neighbors
        self.bins = bins

    @on_data_device
    def fit(self, X: Array, y: Array | None = None) -> Self:
        check_options(self.method, self.scoring, self.direction, self.model, self.neighbors, self.bins)
        data = self._read(X)
        if data.array.shape[0] == 1:
            raise ValueError("X must have several rows to choose columns by, got 1 sample")
        parameters = self.get_params(deep=False)
        parameters["score"] = parameters.pop("scoring")
        if self.model is not None:
            parameters["model"] = copy.deepcopy(self.model)
            parameters["model"].fit(X, y)
        self.indices_ = to_host(select(X, y, **parameters))
        self._note_columns(data)
        return self

    def fit_transform(self, X: Array, y: Array | None = None) -> Array:
        return self.fit(X, y).transform(X)

    @on_data_device
    def transform(self, X: Array) -> Array:
        self._require_fit()
        chosen = self._of_table(X) if is_table(X) else self._of_array(X)
        output_library = self._output_library()
        if output_library in ("default", library(chosen)):
            return chosen
        if not is_table(chosen):
            return self._as_frame(output_library, to_host(chosen), None)
        from gpuprox._inputs.tables import as_frame  # narwhals is slow to import

        frame = as_frame(chosen, "X")
        return frame.to_pandas() if output_library == "pandas" else frame.to_polars()

    def _of_table(self, X: Any) -> Any:
        with no_fork:
            from gpuprox._inputs.tables import Table, as_frame

        names = Table(X, "X").names
        order = order_like(names, True, self._schema, "X") if self._schema else None
        self._check_width(len(names), self.n_features_in_)
        places = self.indices_ if order is None else np.take(order, self.indices_)
        return as_frame(X, "X")[:, places.tolist()].to_native()

    def _of_array(self, X: Array) -> Array:
        data = self._read(X)
        self._check_width(data.array.shape[1], self.n_features_in_)
        if data.schema:  # text or objects, which were read as codes
            return as_numpy(X, "X")[:, self.indices_]
        setting, _ = move_to_backend(data.array)
        rows = setting.route.to_backend(data.array)  # with booleans as they are
        return setting.route.from_backend(setting.xp.take(rows, setting.indices(self.indices_), axis=1))

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        return super().get_feature_names_out(input_features)[self.indices_]

    def get_support(self, indices: bool = False) -> np.ndarray:
        """As in scikit-learn: a mask of the chosen columns, or their places in rising order."""
        self._require_fit()
        return np.sort(self.indices_) if indices else np.isin(np.arange(self.n_features_in_), self.indices_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
