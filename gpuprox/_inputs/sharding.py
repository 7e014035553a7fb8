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
    """A copy on each device, if the array's mesh has explicit axes. JAX refuses to sort or multiply along those."""
    if not (is_sharded(array) and hasattr(array.sharding, "mesh")):
        return array
    jax, mesh = sys.modules["jax"], array.sharding.mesh
    if not getattr(mesh, "explicit_axes", ()):
        return array
    return jax.device_put(array, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))
