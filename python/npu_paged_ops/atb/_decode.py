"""Attention of one query a sequence over a paged cache."""

import functools
from typing import Any

from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops._adapters._lengths import Batch, Lengths
from npu_paged_ops._adapters._table import Entry, no_workspace
from npu_paged_ops.atb import _masks
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops.attention import paged_decode

_CALL = "int num_kv_heads, int num_heads, float scale_value, Tensor block_table, Tensor context_lens"
_V1 = f"Tensor query, Tensor key_cache, Tensor value_cache, {_CALL}"
_V2 = (
    "Tensor query, Tensor key_cache, Tensor block_table, SymInt[] context_lens, *, Tensor? value_cache=None, "
    "Tensor? mask=None, int num_kv_heads=0, int num_heads=0, float scale_value=1.0, int mask_type=0"
)
_NAMES = {"scale": "scale_value", "bias": "mask"}
_NO_MASK, _ALIBI_MASK = 0, 2

_v1 = functools.partial(Entry, "atb", host_lengths=["context_lens"], names=_NAMES)
_v2 = functools.partial(_v1, module="torch_npu.atb")


_v2(f"_npu_paged_attention_v2_get_workspace({_V2}, Tensor(a!) out) -> Tensor", sizes_workspace=True)(no_workspace)
_v1(f"_npu_paged_attention_get_workspace({_V1}, Tensor(a!) out) -> Tensor", sizes_workspace=True)(no_workspace)


@_v1(f"_npu_paged_attention({_V1}, Tensor(a!) out, *, Tensor? workspace=None) -> ()")
def _decode(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, num_kv_heads: int, num_heads: int, scale_value: float,
    block_table: Tensor, context_lens: Lengths, out: Tensor, mask: Tensor | None = None, workspace: Any = None,
) -> None:  # fmt: skip
    """The batch is as long as `context_lens`, and a length of 0 leaves its row of `out` unwritten."""
    query, keys, values, out = _layouts.attention_tensors(query, key_cache, value_cache, out, num_heads, num_kv_heads)
    bias = written = None
    if isinstance(context_lens, Tensor) and not context_lens.is_cpu:
        _checks.index("context_lens", context_lens, "B")
        block_table = _layouts.first_rows("block_table", block_table, len(context_lens), "context_lens")
        written = context_lens.bool()
    else:
        batch = Batch(None, context_lens, query.device)
        block_table = batch.table(block_table, keys.shape[1])
        bias = None if mask is None else _masks.per_head(mask, query, batch)
        context_lens, written = batch.context_lens(), batch.rows_with_keys()
    query = _layouts.first_rows("query", query, len(context_lens), "context_lens")
    out = _layouts.first_rows("out", out, len(context_lens), "context_lens")
    with _layouts.writing("out", out, written) as result:
        paged_decode(query, keys, values, block_table, context_lens, scale=scale_value, bias=bias, out=result)


@_v1(
    f"_npu_paged_attention_mla(Tensor query, Tensor key_cache, {_CALL}, int mla_vheadsize, Tensor(a!) out) -> ()",
    names={**_NAMES, "value_cache": "mla_vheadsize"},
)
def attention_mla(key_cache: Tensor, mla_vheadsize: int, **call: Any) -> None:
    """V is the first `mla_vheadsize` channels of K."""
    query, out, heads, kv_heads = call["query"], call["out"], call["num_heads"], call["num_kv_heads"]
    _, key_cache, _, _ = _layouts.attention_tensors(query, key_cache, key_cache, out, heads, kv_heads)
    if not 1 <= mla_vheadsize <= key_cache.shape[3]:
        raise ValueError(
            f"mla_vheadsize must be in 1..{key_cache.shape[3]}, the head size of key_cache, got {mla_vheadsize}"
        )
    _decode(key_cache=key_cache, value_cache=key_cache[..., :mla_vheadsize], **call)


@_v1(
    f"_npu_paged_attention_quant({_V1}, int quant_type, int outdata_type, Tensor k_descale, Tensor v_descale, "
    "Tensor(a!) out) -> ()"
)
def attention_quant(**call: Any) -> None:
    raise NotImplementedError("int8 attention is not supported; paged_decode takes a float8 cache with scales")


@_v2(f"_npu_paged_attention_v2.out({_V2}, Tensor? workspace=None, Tensor(a!) out) -> Tensor(a!)")
def attention_v2(value_cache: Tensor | None, mask: Tensor | None, mask_type: int, **call: Any) -> None:
    if value_cache is None:
        raise ValueError("value_cache must be a tensor, got None")
    if mask_type not in (_NO_MASK, _ALIBI_MASK):
        raise ValueError(f"mask_type must be {_NO_MASK} or {_ALIBI_MASK}, got {mask_type}")
    if mask_type == _ALIBI_MASK and mask is None:
        raise ValueError(f"mask must be a tensor with mask_type {_ALIBI_MASK}, got None")
    _decode(value_cache=value_cache, mask=None if mask_type == _NO_MASK else mask, **call)
