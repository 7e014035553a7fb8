"""Exact, fast proximity measures on CPU and GPU, written once against the array API."""

from gpuprox._engine.measure import Measure
from gpuprox._measures import measures
from gpuprox._results import Neighbors, RadiusNeighbors
from gpuprox.neighbors import knn, radius_neighbors
from gpuprox.pairwise import blocks, cdist, mahalanobis, paired_distances, pdist, similarity, squareform
from gpuprox.reference import Reference
