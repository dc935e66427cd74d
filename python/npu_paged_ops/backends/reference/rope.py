"""Rotary position embedding."""

import torch
from torch import Tensor

from npu_paged_ops.ops.rope import RopeAndStoreCall, RopeCall

from .cache import paged_cache_store


def _angles(call: RopeCall | RopeAndStoreCall) -> list[Tensor]:
    """Each token's cosines and sines, as [T, 1, R / 2]."""
    positions, tables = call.positions.long(), (call.cos, call.sin)
    if call.axes is None:
        return [table[positions, None].float() for table in tables]
    return [table.gather(0, positions[call.axes.long()].T)[:, None].float() for table in tables]


def _rotated(x: Tensor, style: str, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[2]
    if style == "neox":
        first, second = slice(0, half), slice(half, 2 * half)
    else:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    a, b = x[..., first].float(), x[..., second].float()
    result = x.clone(memory_format=torch.contiguous_format)
    result[..., first] = a * cos - b * sin
    result[..., second] = b * cos + a * sin
    return result


def rope(call: RopeCall) -> None:
    call.out.copy_(_rotated(call.x, call.style, *_angles(call)))


def rope_and_store(call: RopeAndStoreCall) -> None:
    angles = _angles(call)
    paged_cache_store(call.store._replace(key=_rotated(call.key, call.style, *angles)))
    call.query.copy_(_rotated(call.query, call.style, *angles))
