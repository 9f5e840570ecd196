"""The types that recur."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import chex

Array: TypeAlias = chex.ArrayDevice
Scalar: TypeAlias = Array | float
Flag: TypeAlias = Array | bool
Key: TypeAlias = chex.PRNGKey
Weights: TypeAlias = Array  # [n], or [G, n] with G predictions
Bits: TypeAlias = Array  # random uint32, drawn ahead of the step that uses them
Tree: TypeAlias = object  # a pytree whose structure is its owner's business


class SupportsArray(Protocol):
    """An array of NumPy, JAX, pandas or xarray."""

    def __array__(self) -> object: ...


# What a caller may write where numbers are wanted. It is spelt out to keep text from matching.
_Item: TypeAlias = float | SupportsArray
Numbers: TypeAlias = _Item | Sequence[_Item | Sequence[_Item | Sequence[_Item]]]
