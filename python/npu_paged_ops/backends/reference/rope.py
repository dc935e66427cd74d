"""Rotary position embedding."""

import torch
from torch import Tensor

from npu_paged_ops.ops.rope import RopeAndStoreCall, RopeCall

from .cache import paged_cache_store


def _angles(call: RopeCall | RopeAndStoreCall) -> list[Tensor]:
    """Each token's cosines and sines, as [T, 1, R / 2]."""
    positions, tables = call.positions.long(), (call.cos, call.sin)
    if call.axes is None:
        return [table.index_select(0, positions).unsqueeze(1).float() for table in tables]
    return [table.gather(0, positions[call.axes.long()].T)[:, None].float() for table in tables]


def _rotate(x: Tensor, call: RopeCall | RopeAndStoreCall) -> None:
    """In place."""
    cos, sin = _angles(call)
    half = cos.shape[2]
    if call.style == "neox":
        first, second = x[..., :half], x[..., half : 2 * half]
    else:
        first, second = x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]
    a, b = first.float(), second.float()
    a, b = a * cos - b * sin, b * cos + a * sin
    first.copy_(a)
    second.copy_(b)


def rope(call: RopeCall) -> None:
    result = call.x.clone(memory_format=torch.contiguous_format)
    _rotate(result, call)
    call.out.copy_(result)


def rope_and_store(call: RopeAndStoreCall) -> None:
    heads = call.query.shape[1]
    both = torch.cat([call.query, call.key], 1)
    _rotate(both, call)
    paged_cache_store(call.store._replace(key=both[:, heads:]))
    call.query.copy_(both[:, :heads])
