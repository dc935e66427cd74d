"""Rotary position embedding, in place."""

import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.ops import _checks, _overlap
from npu_paged_ops.ops.rope import rope


@Entry(
    "atb",
    "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox_style) -> ()",
    names={"x": "query", "cos": "cos_sin_cache", "sin": "cos_sin_cache"},
)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    """A head is as wide as the table, whatever `head_size` says: callers slice out the part that rotates."""
    cos, sin = _layouts.cos_and_sin(cos_sin_cache)
    width = cos_sin_cache.shape[1]
    positions, tokens = positions.flatten(), positions.numel()

    # The key is rotated last, so all that could be wrong with it is judged first.
    _checks.same_device({"query": query, "key": key})
    _checks.same_dtype("key", key, "query", query)
    query_heads, key_heads = _heads("query", query, tokens, width), _heads("key", key, tokens, width)
    launches = _joined(query_heads, key_heads)
    if len(launches) > 1:
        for name, x in (("query", query), ("positions", positions), ("cos_sin_cache", cos_sin_cache)):
            _overlap.refuse("key", key, name, x)
    for heads in launches:
        rope(heads, positions, cos, sin, style="neox" if is_neox_style else "gptj", out=heads)
    for x, heads in ((query, query_heads), (key, key_heads)):
        if heads.data_ptr() != x.data_ptr():
            x.copy_(heads.reshape(x.shape))


def _heads(name: str, x: Tensor, tokens: int, width: int) -> Tensor:
    """[T, heads, R]: a view where the strides allow one, and otherwise a copy."""
    if len(shape := x.shape) not in (2, 3, 4) or shape[-1] % width != 0 or (len(shape) == 3 and shape[-1] != width):
        raise ValueError(
            f"{name} must have shape [T, heads * R], [T, heads, R] or [B, S, heads, R], with the R = {width} of "
            f"cos_sin_cache, got {list(x.shape)}"
        )
    _checks.writable(name, x)
    token_axes = 2 if len(shape) == 4 else 1
    _checks.same_size("token count", name, shape[:token_axes].numel(), "positions", tokens)
    return _layouts.dense(x.reshape(tokens, shape[token_axes:].numel() // width, width))


def _joined(query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
    """One launch serves both where the key's heads follow the query's, as in a fused QKV projection."""
    tokens, heads, width = query.shape
    if (
        query.stride() == key.stride()
        and key.storage_offset() == query.storage_offset() + heads * query.stride(1)
        and query.stride(0) >= (heads + key.shape[1]) * query.stride(1)
        and query.untyped_storage().data_ptr() == key.untyped_storage().data_ptr()
    ):
        return (torch.as_strided(query, (tokens, heads + key.shape[1], width), query.stride()),)
    return query, key
