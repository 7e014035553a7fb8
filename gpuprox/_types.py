"""Names for the objects of the array API standard, which has no static types of its own."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any
