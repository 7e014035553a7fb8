"""Imports point down the layers, and only the backends know which backend is running."""

import ast
import graphlib
from pathlib import Path

import gpuprox
from gpuprox._inputs.limits import Share

PACKAGE = Path(gpuprox.__file__).parent
# From the top. A module may import from its own package, and from those on later lines.
LAYERS = [
    "__main__ sklearn torch_operator",
    "__init__",
    "features plot",
    "association",
    "axioms",
    "pairwise neighbors aggregates transforms",
    "reference",
    "_calls",
    "_results _measures",
    "_pairwise",
    "_numerics",
    "_backends",
    "_compiler",
    "_inputs",
    "measure _messages",
    "_types _ranges",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """All that it imports, within functions too. The package's own modules are named as in `MODULES`."""
    names = []
    for statement in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names += [f"{statement.module}.{alias.name}" for alias in statement.names]
    return {_own_module(name) if name.split(".")[0] == "gpuprox" else name for name in names}


def _own_module(name):
    parts = name.split(".")[1:]
    candidates = (".".join(path) for path in (parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]))
    return next(candidate for candidate in candidates if candidate in MODULES)


def top(module):
    return module.split(".")[0]


GRAPH = {module: imports_of(module) & MODULES.keys() for module in MODULES}


def test_imports_point_down():
    upward = [
        (module, imported)
        for module, imports in GRAPH.items()
        for imported in imports
        if top(module) != top(imported) and DEPTHS[top(imported)] <= DEPTHS[top(module)]
    ]
    assert upward == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_code_above_the_backends_imports_none_of_them():
    backends = ("_backends.cpu", "_backends.cuda", "_backends.portable", "llvmlite", "numba", "torch", "jax")
    above = [module for module in MODULES if top(module) != "_backends"]
    assert [(module, name) for module in above for name in imports_of(module) if name.startswith(backends)] == []


def test_no_measure_sees_a_backend():
    measures = [module for module in MODULES if top(module) == "_measures"]
    assert [name for module in measures for name in imports_of(module) if top(name) in ("_backends", "numpy")] == []
    assert [module for module in measures if "backend" in MODULES[module].read_text("utf-8")] == []


def test_the_shares_of_memory_add_up():
    assert sum(share for name, share in vars(Share).items() if name.isupper()) == 1
