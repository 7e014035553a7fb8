"""All that is derived from a reference and kept between calls."""

from __future__ import annotations

from typing import Any

from gpuprox._backends.job import Rows
from gpuprox._backends.routes import Route
from gpuprox._compiler.compose import Dtypes
from gpuprox._inputs.arrays import requires_grad
from gpuprox._inputs.door import Data
from gpuprox._inputs.options import Request
from gpuprox._pairwise.fitting import Fit, fit_measure
from gpuprox._pairwise.index import Index
from gpuprox._pairwise.preparation import integer_origin, to_storage


class FittedReference:
    """A reference on one backend and in one precision. Comparisons fill in the rest as they first need it.

    `is_kept` says that it will serve many calls, so that it pays to keep what a search builds. By default the measure
    is fitted on these rows, or on their `summary` if one is given.
    """

    def __init__(
        self,
        request: Request,
        route: Route,
        dtypes: Dtypes,
        data: Data,
        *,
        is_kept: bool = False,
        fit: Fit | None = None,
        summary: Any = None,
    ) -> None:
        with route.scope(request.limits.threads):
            self.array = to_storage(request, route, dtypes, data.array)
            self.fit = fit or fit_measure(request, route, dtypes, self.array, data.schema, summary)
            self.integer_origin = integer_origin(self.fit, self.array, data)
            if is_kept:
                route.backend.wait()  # the next call may be on another stream
        self.argument = data.argument
        self.rows: Rows | None = None  # prepared, unless they are read in blocks
        self.cannot_underflow = False  # until that is known
        self.index = Index(route.backend, is_kept)


class ReferenceCache:
    """Owns a reference's data, and a `FittedReference` for each backend and precision that it has been used with.

    With `fitted_on`, the measure stays as that other reference fitted it.
    """

    def __init__(self, request: Request, data: Data, is_kept: bool, fitted_on: ReferenceCache | None = None) -> None:
        self.request = request
        self.data = data
        self.fitted_on = fitted_on
        # An optimizer changes such tensors in place, so nothing that is derived from them outlives a call.
        self._is_being_learnt: bool = is_kept and self._has_tensors_to_learn()
        self._is_kept = is_kept and not self._is_being_learnt
        self._fitted: dict[tuple[Route, Dtypes], FittedReference] = {}

    def _has_tensors_to_learn(self) -> bool:
        given = (self.data.array, *self.request.operands)
        return any(map(requires_grad, given)) or bool(self.fitted_on and self.fitted_on._has_tensors_to_learn())

    def __getstate__(self) -> dict[str, Any]:
        """What was derived belongs to this process's backends."""
        return vars(self) | {"_fitted": {}}

    def get(self, route: Route, dtypes: Dtypes) -> FittedReference:
        reference = self._fitted.get((route, dtypes))
        if reference is None:
            fit = self.fitted_on.get(route, dtypes).fit if self.fitted_on else None
            reference = FittedReference(self.request, route, dtypes, self.data, is_kept=self._is_kept, fit=fit)
            # A graph of gradients, or a trace, belongs to one call.
            if not (route.backend.needs_gradients or self._is_being_learnt):
                self._fitted[route, dtypes] = reference
        return reference
