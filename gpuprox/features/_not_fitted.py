"""The error of a transformer that is not fitted, which is scikit-learn's too wherever that is in use."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any


class NotFittedError(ValueError, AttributeError):
    """A transformer was used before `fit`. `except sklearn.exceptions.NotFittedError` catches it too.

    >>> gp.features.Standardizer().transform([[1]])
    Traceback (most recent call last):
    gpuprox.features._not_fitted.NotFittedError: this Standardizer is not fitted: call fit first
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return not_fitted_error, self.args  # a class that is made at run time cannot be pickled by name


@cache
def _joined_with(their_error: type[Exception]) -> type[NotFittedError]:
    return type("NotFittedError", (NotFittedError, their_error), {"__module__": __name__})


def not_fitted_error(*args: Any) -> NotFittedError:
    """scikit-learn is slow to import, and a program that has not imported it cannot be catching its error."""
    their_error = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", None)
    return _joined_with(their_error)(*args) if their_error else NotFittedError(*args)
