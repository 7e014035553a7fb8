"""A measure and the options of a call, checked before any data is read."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypedDict

from gpuprox._inputs.arrays import count_of, detached, is_traced, may_have_derivatives, number_of
from gpuprox._inputs.limits import Limits
from gpuprox._messages import one_of, suggestion
from gpuprox._types import Array, DType
from gpuprox.measure import Measure, call_hook, keywords_of

NanPolicy = Literal["propagate", "omit", "raise"]
NAN_POLICIES = ("propagate", "omit", "raise")
_STREAMING_LIMITS = Limits(2**31, is_memory_given=True)  # on the card, where it holds blocks of the data too


class Resources(TypedDict, total=False):
    """Options that change how a result is computed, and never its value."""

    memory: int | None
    threads: int | None
    progress: bool


class Options(Resources, total=False):
    """The keywords of every function between rows. A measure's own `parameters` are keywords too."""

    w: Array | Mapping[Any, float] | None
    nan_policy: NanPolicy | None
    dtype: DType
    device: str | None
    bits: int | None
    p: float
    alpha: float
    beta: float
    V: Array
    VI: Array
    cov: Array
    allow_singular: bool
    kinds: Mapping[Any, str] | Sequence[str] | None
    ranges: Mapping[Any, Any] | Sequence[Any] | None
    min_overlap: float


class OptionError(TypeError, ValueError):
    """An option that does not exist, or that the measure does not take."""


class Request(NamedTuple):
    """A measure with the checked options of one call or `Reference`."""

    measure: Measure
    parameters: tuple[tuple[str, Any], ...]  # numbers, or arrays that may have derivatives
    fit_options: dict[str, Any]
    w: Any
    bits: int | None
    nan_policy: str
    dtype: str | None
    device: str | None
    limits: Limits
    is_default: bool = False  # no option was given

    @property
    def operands(self) -> tuple[Any, ...]:
        """The options that may be arrays."""
        return self.w, *self.fit_options.values(), *(value for _, value in self.parameters)


def _float_name(dtype: DType) -> str | None:
    if dtype is None:
        return None
    name = "float64" if dtype is float else str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    if name not in ("float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64, got {dtype!r}")
    return name


def read_limits(options: Mapping[str, Any], defaults: Limits) -> Limits:
    memory, threads = options.get("memory"), options.get("threads")
    if isinstance(memory, float) and memory.is_integer():  # as in 1e9
        memory = int(memory)
    return Limits(
        defaults.memory if memory is None else count_of(memory, "memory"),
        defaults.threads if threads is None else count_of(threads, "threads"),
        options.get("progress", defaults.progress),
        is_memory_given=defaults.is_memory_given or memory is not None,
    )


def refuse_others(options: Mapping[str, Any], allowed: Sequence[str], owner: str) -> None:
    for name, value in options.items():
        if name not in allowed and (value is not None or name not in Options.__annotations__):
            hint = "" if name in Options.__annotations__ else suggestion(name, allowed)
            raise OptionError(f"{owner} takes no option {name!r}: {hint}its options are {', '.join(allowed)}")


GENERAL_OPTIONS = ("nan_policy", "dtype", "device", *Resources.__annotations__)


def read_request(measure: Measure, options: Mapping[str, Any]) -> Request:
    return _read(measure, options) if options else _defaults(measure)


@lru_cache(maxsize=256)
def _defaults(measure: Measure) -> Request:
    return _read(measure, {})._replace(is_default=True)


def _nan_policy(measure: Measure, given: str | None) -> str:
    default = "omit" if "gaps" in measure.accepts else "propagate"
    policy = default if given is None else given
    one_of("nan_policy", policy, NAN_POLICIES)
    if policy == "omit" and "omit" not in measure.accepts:
        raise OptionError(
            f"{measure.name} needs whole rows, so nan_policy cannot be 'omit': drop or fill the gaps first"
        )
    return policy


def _device_name(device: Any) -> str | None:
    if device is None:
        return None
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"device must be 'cuda', 'cuda:N' or 'cpu', got {device!r}")
    return str(device)


def _parameter(value: Any, name: str) -> Any:
    """A number, or else an array of one number, if converting it would lose its derivatives."""
    if not may_have_derivatives(value):
        return number_of(value, name)
    if value.ndim:
        raise TypeError(f"{name} must be a number, got an array of shape {tuple(value.shape)}")
    if not is_traced(value):
        number_of(detached(value), name)
    return value


def _read(measure: Measure, options: Mapping[str, Any]) -> Request:
    refuse_others(options, (*measure.options, *GENERAL_OPTIONS), measure.name)
    given = {name: value for name, value in options.items() if value is not None}
    parameters = {name: _parameter(given.get(name, default), name) for name, default in measure.parameters.items()}
    if measure.variant and not any(map(is_traced, parameters.values())):
        numbers = {name: number_of(detached(value), name) for name, value in parameters.items()}
        variant = call_hook(measure.variant, numbers)
        if variant and not any(map(may_have_derivatives, parameters.values())):  # a variant has no parameters
            measure, parameters = variant, {}
    device = _device_name(given.get("device"))
    fit_options = keywords_of(measure.fit) if measure.fit else ()
    return Request(
        measure=measure,
        parameters=tuple(parameters.items()),
        fit_options={name: given[name] for name in fit_options if name in given},
        w=given.get("w"),
        bits=count_of(given["bits"], "bits") if "bits" in given else None,
        nan_policy=_nan_policy(measure, given.get("nan_policy")),
        dtype=_float_name(given.get("dtype")),
        device=device,
        limits=read_limits(given, Limits() if device in (None, "cpu") else _STREAMING_LIMITS),
    )
