"""JAX's arrays that are spread over several devices."""

from __future__ import annotations

import sys
from typing import Any

import array_api_compat

from gpuprox._inputs.arrays import is_traced, library
from gpuprox._types import Array


def is_sharded(array: Array) -> bool:
    return library(array) == "jax" and not is_traced(array) and len(array.devices()) > 1


def device_of(array: Array) -> Any:
    """Where to make arrays that go with this one. A sharding fits only one shape, so None leaves it to JAX."""
    return None if is_sharded(array) else array_api_compat.device(array)


def without_explicit_sharding(array: Array) -> Array:
    """The same shards, on a mesh whose axes are automatic. JAX refuses to sort or multiply along explicit ones."""
    if not (is_sharded(array) and hasattr(array.sharding, "mesh")):
        return array
    jax, mesh = sys.modules["jax"], array.sharding.mesh
    if not getattr(mesh, "explicit_axes", ()):
        return array
    automatic = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    return jax.device_put(array, jax.sharding.NamedSharding(automatic, array.sharding.spec))
