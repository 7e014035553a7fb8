"""Wording that errors and warnings share."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

from gpuprox._types import Array, Namespace

MAX_LISTED = 5  # things that a message names
_MAX_TYPO_LETTERS = 2  # added or dropped
_MIN_TYPO_LIKENESS = 0.81  # one wrong letter in five, as in "power" and "gower", is too many


class DtypeError(TypeError, ValueError):
    """Values of a kind that cannot be used. SciPy and scikit-learn raise `ValueError` for these."""


def listed(noun: str, names: Sequence[Any]) -> str:
    """As in "rows 1, 4 and 7"."""
    shown = [repr(name) for name in names[:MAX_LISTED]] + ["others"] * (len(names) > MAX_LISTED)
    return f"{noun} {shown[0]}" if len(shown) == 1 else f"{noun}s {', '.join(shown[:-1])} and {shown[-1]}"


def suggestion(got: str, known: Collection[str]) -> str:
    """The nearest known name, if `got` looks like a typo of it rather than the name of something else."""
    of_like_length = [name for name in known if abs(len(name) - len(got)) <= _MAX_TYPO_LETTERS]
    nearest = get_close_matches(got, of_like_length, n=1, cutoff=_MIN_TYPO_LIKENESS)
    return f"did you mean {nearest[0]!r}? " if nearest else ""


def one_of(argument: str, got: Any, allowed: Collection[Any]) -> None:
    if not isinstance(got, str | None) or got not in allowed:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, allowed))}, got {got!r}")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the caller's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals["__name__"].partition(".")[0] == "gpuprox":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def optional(module: str, extra: str) -> Any:
    """Import a module that an extra provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module}: install gpuprox with the extra {extra!r}") from error


def columns_where(xp: Namespace, mask: Array, names: Sequence[Any]) -> str:
    """The columns that a mask marks in any row or batch, in words."""
    marked = xp.any(xp.reshape(mask, (-1, mask.shape[-1])), axis=0)
    return listed("column", [names[int(k)] for k in xp.nonzero(marked)[0]])
