"""What the transformers share: scikit-learn's protocol, without scikit-learn."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._backends.dispatch import choose_route
from gpuprox._backends.routes import Route
from gpuprox._inputs.arrays import is_dask, is_sparse, to_host
from gpuprox._inputs.door import Data, read_data
from gpuprox._inputs.limits import Limits
from gpuprox._inputs.schema import Schema
from gpuprox._inputs.sparse import as_csr
from gpuprox._messages import one_of
from gpuprox._types import Array, bool_as_uint8, result_dtype
from gpuprox.association._variables import Setting
from gpuprox.features._not_fitted import not_fitted_error


def refuse_sparse(data: Data, function_name: str) -> None:
    if is_sparse(data.array):
        raise TypeError(f"{function_name} does not take sparse rows: pass {data.argument}.toarray()")


def move_to_backend(array: Array, fitted_array: Array | None = None) -> tuple[Setting, Array]:
    """Choose the backend for an array, and move it there. It must share its library and device with `fitted_array`."""
    if is_dask(array):
        raise TypeError("gpuprox.features does not take Dask arrays: pass X.compute()")
    route = choose_route({"X": array} if fitted_array is None else {"the fitted data": fitted_array, "X": array})
    rows = as_csr(array) if is_sparse(array) else bool_as_uint8(route.backend.xp, route.to_backend(array))
    return Setting(route, result_dtype((array,), route.widest_float_name), True, Limits()), rows


def _from_backend(route: Route, value: Any) -> Any:
    """A fitted attribute, with its arrays in the caller's library."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, list):
        return [route.from_backend(array) for array in value]
    return route.from_backend(value)


def _shape_error(data: Data) -> ValueError:
    """In the words that scikit-learn's estimator checks look for."""
    shape = tuple(data.array.shape[1:] if data.is_vector else data.array.shape)
    if len(shape) == 2:
        return ValueError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    message = f"X must be a matrix with a row for each object, got shape {shape}"
    if data.is_vector:
        message += ". Reshape your data: for one attribute, pass X.reshape(-1, 1), or X.to_frame() for a series"
    return ValueError(message)


class Transformer:
    """Owns the reading of input, the names of columns, and the fitted attributes, which are in the caller's library.

    A subclass implements `_fit` and `_transform`, which see only the arrays of a backend.
    """

    _takes_sparse = False
    _takes_nan = True
    _reads = "numbers"  # see `read_data`
    _empty_array: Array  # in the library and on the device of the fitted data
    _schema: Schema | None
    n_features_in_: int

    def _check_parameters(self) -> None:
        """Refuse what is wrong whatever the data, before they are read."""

    def _fit(self, setting: Setting, rows: Array, y: Any) -> dict[str, Any]:
        """The fitted attributes, as arrays of the backend."""
        raise NotImplementedError

    def _transform(self, setting: Setting, rows: Array) -> Array:
        raise NotImplementedError

    def _read(self, X: Array, like: Schema | None = None) -> Data:
        data = read_data(X, "X", reads=self._reads, like=like)
        if data.is_vector or data.array.ndim != 2 or not data.array.shape[1]:
            raise _shape_error(data)
        if not self._takes_sparse:
            refuse_sparse(data, type(self).__name__)
        return data

    def _fit_data(self, data: Data, y: Array | None) -> None:
        setting, rows = move_to_backend(data.array)
        if not rows.shape[0]:
            raise ValueError("X has no rows to fit on")
        with np.errstate(all="ignore"):
            attributes = self._fit(setting._replace(names=data.names), rows, y)
        attributes["_empty_array"] = setting.backend.arange(0)
        for name in [name for name in vars(self) if name.endswith("_")]:  # other parameters may have fitted others
            delattr(self, name)
        for name, value in attributes.items():
            setattr(self, name, _from_backend(setting.route, value))
        self._note_columns(data)

    def _note_columns(self, data: Data) -> None:
        self._schema = data.schema
        self.n_features_in_ = data.array.shape[1]
        vars(self).pop("feature_names_in_", None)
        if data.table is not None:
            self.feature_names_in_ = np.array([str(name) for name in data.names], object)

    @on_data_device
    def fit(self, X: Array, y: Array | None = None) -> Self:
        self._check_parameters()
        self._fit_data(self._read(X), y)
        return self

    @on_data_device
    def transform(self, X: Array) -> Array:
        self._require_fit()
        return self._transform_data(self._read(X, self._schema))

    @on_data_device
    def fit_transform(self, X: Array, y: Array | None = None) -> Array:
        self._check_parameters()
        data = self._read(X)
        self._fit_data(data, y)
        return self._transform_data(data)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise not_fitted_error(f"this {type(self).__name__} is not fitted: call fit first")

    def _check_width(self, given: int, width: int) -> None:
        if given != width:
            raise ValueError(
                f"X has {given} features, but {type(self).__name__} is expecting {width} features as input"
            )

    def _apply(self, function: Callable[[Setting, Array], Array], data: Data, width: int) -> Array:
        """Run a function of the fitted transformer on rows that must have this width."""
        self._check_width(data.array.shape[1], width)
        setting, rows = move_to_backend(data.array, self._empty_array)
        with np.errstate(all="ignore"):
            return setting.route.from_backend(function(setting._replace(names=data.names), rows))

    def _output_library(self) -> str:
        """What `set_output` asked for, or else scikit-learn's own configuration."""
        if hasattr(self, "_sklearn_output_config"):
            return self._sklearn_output_config.get("transform", "default")
        if "sklearn" in sys.modules:
            return sys.modules["sklearn"].get_config()["transform_output"]
        return "default"

    def _transform_data(self, data: Data) -> Array:
        library = self._output_library()
        if library == "default":
            return self._apply(self._transform, data, self.n_features_in_)
        return self._as_frame(library, to_host(self._apply(self._transform, data, self.n_features_in_)), data.table)

    def _as_frame(self, library: str, result: np.ndarray, table: Any) -> Any:
        """A pandas result keeps the index of a pandas `table`."""
        frame_type = importlib.import_module(library).DataFrame
        names = list(self.get_feature_names_out())
        if library == "polars":
            return frame_type(result, names, orient="row")
        index = table.index if isinstance(table, frame_type) else None
        return frame_type(result, index, names)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        self._require_fit()
        if input_features is not None:
            if len(input_features) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to {self.n_features_in_}, got {len(input_features)}"
                )
            return np.array(input_features, object)
        if hasattr(self, "feature_names_in_"):
            return self.feature_names_in_.copy()
        return np.array([f"x{k}" for k in range(self.n_features_in_)], object)

    def set_output(self, *, transform: str | None = None) -> Self:
        if transform is not None:
            one_of("transform", transform, ("default", "pandas", "polars"))
            self._sklearn_output_config: dict[str, str] = {"transform": transform}
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **parameters: Any) -> Self:
        for name, value in parameters.items():
            one_of("a parameter", name, self.get_params())
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        parameters = ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())
        return f"{type(self).__name__}({parameters})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        inputs = InputTags(allow_nan=self._takes_nan, sparse=self._takes_sparse)
        return Tags(None, TargetTags(required=False), TransformerTags(["float64", "float32"]), input_tags=inputs)
