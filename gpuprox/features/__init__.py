"""Prepare attributes for measuring, on the device where they are."""

from gpuprox.features.base import NotFittedError
from gpuprox.features.construction import construct
from gpuprox.features.discretization import Discretizer
from gpuprox.features.reduction import PCA, TruncatedSVD
from gpuprox.features.scaling import RangeScaler, Standardizer
from gpuprox.features.selection import select
from gpuprox.features.signals import fourier, wavelet
from gpuprox.features.weighting import attribute_weights

__all__ = [
    "PCA",
    "Discretizer",
    "NotFittedError",
    "RangeScaler",
    "Standardizer",
    "TruncatedSVD",
    "attribute_weights",
    "construct",
    "fourier",
    "select",
    "wavelet",
]
