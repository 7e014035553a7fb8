"""Exact, fast proximity measures on CPU and GPU, written once against the array API."""

from gpuprox import features, plot
from gpuprox._measures import measures
from gpuprox._results import Neighbors, RadiusNeighbors, SpanningTree
from gpuprox.aggregates import aggregate, contributions, silhouette
from gpuprox.association._information import conditional_entropy, entropy, joint_entropy, mutual_information
from gpuprox.association._linear import correlation, covariance, inverse_covariance
from gpuprox.association._mic import Mine, mic, mine
from gpuprox.association._top_pairs import TopPairs, top_pairs
from gpuprox.axioms import check_distance, check_similarity
from gpuprox.measure import Measure
from gpuprox.neighbors import knn, radius_neighbors, spanning_tree
from gpuprox.pairwise import blocks, cdist, mahalanobis, paired_distances, pdist, similarity, squareform
from gpuprox.reference import Reference
from gpuprox.transforms import combine, rescale, squash, symmetrize, to_dissimilarity, to_similarity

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
