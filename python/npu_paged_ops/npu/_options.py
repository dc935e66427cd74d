"""The vendor's arguments that select something which we lack."""

from typing import Any

from torch import Tensor


def refuse(**arguments: Any) -> None:
    """Each must be at its default, which is None or 0."""
    for name, x in arguments.items():
        if isinstance(x, Tensor) or x not in (None, 0):
            raise NotImplementedError(f"{name} is not supported: leave it at its default")
