"""What the transformers share: scikit-learn's protocol, without scikit-learn."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._inputs.arrays import is_dask, is_sparse
from gpuprox._inputs.door import Data, read_data
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.sparse import as_csr
from gpuprox._messages import one_of
from gpuprox._results import to_host
from gpuprox._types import Array, bool_as_uint8, result_dtype
from gpuprox.association._variables import Setting


class NotFittedError(ValueError, AttributeError):
    """A transformer was used before `fit`.

    >>> gp.features.Standardizer().transform([[1]])
    Traceback (most recent call last):
    gpuprox.features._base.NotFittedError: this Standardizer is not fitted: call fit first
    """


def entered(array: Array, fitted: Array | None = None) -> tuple[Setting, Array]:
    """An array on the backend that suits it."""
    if is_dask(array):
        raise TypeError("gpuprox.features does not take Dask arrays: compute them, or use map_blocks with transform")
    way = choose_route({"X": array} if fitted is None else {"the fitted data": fitted, "X": array})
    rows = as_csr(array) if is_sparse(array) else bool_as_uint8(way.backend.xp, way.to_backend(array))
    return Setting(way, result_dtype((array,), way.widest_float_name), True, Limits()), rows


class Transformer:
    _takes_sparse = False
    _takes_nan = True
    _like: Array  # in the library and on the device of the fitted data

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        """The fitted attributes, as arrays of the backend."""
        raise NotImplementedError

    def _transform(self, setting: Setting, rows: Array) -> Array:
        raise NotImplementedError

    def _read(self, X: Array, like: Any = None) -> Data:
        source = read_data(X, "X", like=like)
        if source.is_vector or source.array.ndim != 2 or not source.array.shape[1]:
            shape = tuple(source.array.shape[source.is_vector :])
            raise ValueError(
                f"X must be a matrix with a row for each object, got shape {shape}: for one attribute, pass X[:, None]"
            )
        if is_sparse(source.array) and not self._takes_sparse:
            raise TypeError(f"{type(self).__name__} does not take sparse rows: make them dense, or use TruncatedSVD")
        return source

    @on_data_device
    def fit(self, X: Array, y: Array | None = None) -> Self:
        source = self._read(X)
        setting, rows = entered(source.array)
        if not rows.shape[0]:
            raise ValueError("X has no rows to fit on")
        with np.errstate(all="ignore"):
            fitted = self._fit(
                setting._replace(names=source.schema.names if source.schema else range(rows.shape[1])), rows, y
            )
            fitted["_like"] = setting.backend.arange(0)
        for name, value in fitted.items():
            leave = setting.route.from_backend
            setattr(
                self,
                name,
                [leave(a) for a in value]
                if isinstance(value, list)
                else value
                if isinstance(value, int)
                else leave(value),
            )
        self._schema, self.n_features_in_ = source.schema, rows.shape[1]
        vars(self).pop("feature_names_in_", None)
        if source.schema:
            self.feature_names_in_ = np.array(list(map(str, source.schema.names)), object)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted: call fit first")

    def _apply(self, function: Any, X: Array, inverse: bool = False) -> Array:
        self._require_fit()
        # What `transform` gave may have other columns, or these with their names made text.
        renamed = hasattr(self, "n_components_") or (
            self._schema and self._schema.names != list(self.feature_names_in_)
        )
        same_columns = not (inverse and renamed)
        array = self._read(X, self._schema if same_columns else None).array
        width = len(self.get_feature_names_out())
        if array.shape[1] != (width := width if inverse else self.n_features_in_):
            raise ValueError(
                f"X has {array.shape[1]} features, but {type(self).__name__} is expecting {width} features as input"
            )
        setting, rows = entered(array, self._like)
        with np.errstate(all="ignore"):
            return setting.route.from_backend(function(setting, rows))

    @on_data_device
    def transform(self, X: Array) -> Array:
        result = self._apply(self._transform, X)
        library = getattr(self, "_sklearn_output_config", {}).get("transform")
        library = library or (
            sys.modules["sklearn"].get_config()["transform_output"] if "sklearn" in sys.modules else "default"
        )
        if library == "default":
            return result
        frame = importlib.import_module(library).DataFrame
        names = list(self.get_feature_names_out())
        if library == "polars":
            return frame(to_host(result), names, orient="row")
        return frame(to_host(result), X.index if isinstance(X, frame) else None, names)

    def fit_transform(self, X: Array, y: Array | None = None) -> Array:
        return self.fit(X, y).transform(X)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        self._require_fit()
        if hasattr(self, "n_components_"):
            return np.array([f"{type(self).__name__.lower()}{k}" for k in range(self.n_components_)], object)
        known = getattr(self, "feature_names_in_", [f"x{k}" for k in range(self.n_features_in_)])
        if input_features is not None and len(input_features) != len(known):
            raise ValueError(f"input_features should have length equal to {len(known)}, got {len(input_features)}")
        return np.array(known if input_features is None else input_features, object)

    def set_output(self, *, transform: str | None = None) -> Self:
        if transform is not None:
            one_of("transform", transform, ("default", "pandas", "polars"))
            self._sklearn_output_config = {"transform": transform}
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **parameters: Any) -> Self:
        for name, value in parameters.items():
            one_of("a parameter", name, self.get_params())
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.get_params().items())})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        inputs = InputTags(allow_nan=self._takes_nan, sparse=self._takes_sparse)
        return Tags(None, TargetTags(required=False), TransformerTags(["float64", "float32"]), input_tags=inputs)
