"""Rotary position embedding."""

import torch
from torch import Tensor

from npu_paged_ops.ops.rope import RopeAndStoreCall, RopeCall

from .cache import paged_cache_store


def _rotated(x: Tensor, call: RopeCall | RopeAndStoreCall) -> Tensor:
    half, positions = call.cos.shape[1], call.positions.long()
    tables = call.cos, call.sin
    if call.axes is None:
        cos, sin = (table[positions, None].float() for table in tables)  # [T, 1, R / 2]
    else:
        cos, sin = (table.gather(0, positions[call.axes.long()].T)[:, None].float() for table in tables)
    if call.style == "neox":
        first, second = slice(0, half), slice(half, 2 * half)
    else:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    a, b = x[..., first].float(), x[..., second].float()
    result = x.clone(memory_format=torch.contiguous_format)
    result[..., first] = a * cos - b * sin
    result[..., second] = b * cos + a * sin
    return result


def rope(call: RopeCall) -> None:
    call.out.copy_(_rotated(call.x, call))


def rope_and_store(call: RopeAndStoreCall) -> None:
    paged_cache_store(call.store._replace(key=_rotated(call.key, call)))
    call.query.copy_(_rotated(call.query, call))
