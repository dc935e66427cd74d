"""What a public function does to its arguments before the dispatcher, whose own errors would be obscure."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

Scale = float | Tensor | None


def tensors(required: dict[str, Any], optional: dict[str, Any]) -> None:
    """Refuses what is not a tensor, and what autograd would expect a gradient for."""
    for name, x in required.items():
        if not isinstance(x, Tensor) or x.requires_grad:
            _refuse(name, x)
    for name, x in optional.items():
        if x is not None and (not isinstance(x, Tensor) or x.requires_grad):
            _refuse(name, x)


def all_fit(*xs: Any) -> bool:
    """A quick way to know that `tensors` would refuse none of these."""
    for x in xs:
        if not isinstance(x, Tensor) or x.requires_grad:
            return False
    return True


def _refuse(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires grad, but these operators are for inference only: "
            "call them under torch.no_grad() or torch.inference_mode()"
        )


def real(name: str, x: Any) -> float:
    if isinstance(x, bool) or not isinstance(x, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a float, got {type(x).__name__}")
    if isinstance(x, int) and abs(x) >= 1 << 128:
        raise ValueError(f"{name} must be finite in float32, got an int of {x.bit_length()} bits")
    return float(x)


def integer(name: str, x: Any) -> int:
    if isinstance(x, bool) or not isinstance(x, (int, np.integer)):
        raise TypeError(f"{name} must be an int, got {type(x).__name__}")
    return max(min(int(x), 1 << 62), -1 << 62)  # the dispatcher's integers have 64 bits


def flag(name: str, x: Any) -> bool:
    if not isinstance(x, (bool, np.bool_)):
        raise TypeError(f"{name} must be a bool, got {type(x).__name__}")
    return bool(x)


def text(name: str, x: Any) -> str:
    if not isinstance(x, str):
        raise TypeError(f"{name} must be a str, got {type(x).__name__}")
    return x


def scale(name: str, x: Any) -> tuple[Tensor | None, float | None]:
    """A schema has no union type, so a scale travels as a tensor or as a number."""
    if x is None:
        return None, None
    if not isinstance(x, Tensor):
        return None, real(name, x)
    if x.requires_grad:
        _refuse(name, x)
    return x, None
