"""Exact, fast proximity measures on CPU and GPU, written once against the array API."""

import importlib
import typing

from gpuprox._inputs import forking
from gpuprox._measures import measures
from gpuprox._results import Neighbors, RadiusNeighbors, SpanningTree
from gpuprox.aggregates import aggregate, contributions, silhouette
from gpuprox.axioms import check_distance, check_similarity
from gpuprox.measure import Measure
from gpuprox.neighbors import knn, radius_neighbors, spanning_tree
from gpuprox.pairwise import blocks, cdist, mahalanobis, paired_distances, pdist, similarity, squareform
from gpuprox.reference import Reference
from gpuprox.transforms import combine, rescale, squash, symmetrize, to_dissimilarity, to_similarity

if typing.TYPE_CHECKING:
    from gpuprox import features, plot
    from gpuprox.association._information import conditional_entropy, entropy, joint_entropy, mutual_information
    from gpuprox.association._linear import correlation, covariance, inverse_covariance
    from gpuprox.association._mic import Mine, mic, mine
    from gpuprox.association._top_pairs import TopPairs, top_pairs

# These are imported when first used, so that a short script which only measures rows does not wait for them.
_LAZY_SUBMODULES = ("features", "plot")
_LAZY_NAMES = {
    "association._information": ("conditional_entropy", "entropy", "joint_entropy", "mutual_information"),
    "association._linear": ("correlation", "covariance", "inverse_covariance"),
    "association._mic": ("Mine", "mic", "mine"),
    "association._top_pairs": ("TopPairs", "top_pairs"),
}

__all__ = [
    "Measure",
    "Mine",
    "Neighbors",
    "RadiusNeighbors",
    "Reference",
    "SpanningTree",
    "TopPairs",
    "aggregate",
    "blocks",
    "cdist",
    "check_distance",
    "check_similarity",
    "combine",
    "conditional_entropy",
    "contributions",
    "correlation",
    "covariance",
    "entropy",
    "features",
    "inverse_covariance",
    "joint_entropy",
    "knn",
    "mahalanobis",
    "measures",
    "mic",
    "mine",
    "mutual_information",
    "paired_distances",
    "pdist",
    "plot",
    "radius_neighbors",
    "rescale",
    "silhouette",
    "similarity",
    "spanning_tree",
    "squareform",
    "squash",
    "symmetrize",
    "to_dissimilarity",
    "to_similarity",
    "top_pairs",
]


def _submodule(name: str) -> object:
    with forking.no_fork:
        return importlib.import_module(f"gpuprox.{name}")


def _import_lazily(name: str) -> object:
    if name in _LAZY_SUBMODULES:
        return _submodule(name)
    for module, names in _LAZY_NAMES.items():
        if name in names:
            return globals().setdefault(name, getattr(_submodule(module), name))
    raise AttributeError(f"module 'gpuprox' has no attribute {name!r}")


if not typing.TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = _import_lazily


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
