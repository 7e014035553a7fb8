"""Prepare attributes for measuring, on the device where they are."""

from gpuprox.features._construction import construct
from gpuprox.features._discretization import Discretizer
from gpuprox.features._not_fitted import NotFittedError
from gpuprox.features._reduction import PCA, TruncatedSVD
from gpuprox.features._scaling import RangeScaler, Standardizer
from gpuprox.features._selection import select
from gpuprox.features._selector import Selector
from gpuprox.features._signals import fourier, wavelet
from gpuprox.features._weighting import attribute_weights

__all__ = [
    "PCA",
    "Discretizer",
    "NotFittedError",
    "RangeScaler",
    "Selector",
    "Standardizer",
    "TruncatedSVD",
    "attribute_weights",
    "construct",
    "fourier",
    "select",
    "wavelet",
]
