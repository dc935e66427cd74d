"""Attention of each sequence's last `seq_len[b]` tokens over a paged cache."""

import functools
from typing import Any

from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops._adapters._lengths import Batch, Lengths
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.atb import _masks
from npu_paged_ops.ops.attention import paged_prefill

_PAGED = "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table"
_HEADS = "int num_kv_heads, int num_heads, float scale_value"
_SPLITFUSE = f"{_PAGED}, Tensor context_lens, Tensor mask, Tensor seq_len, {_HEADS}"
_ENCODER = (
    "Tensor query, Tensor key, Tensor value, Tensor block_tables, SymInt[] seqlen, SymInt[] kv_seqlen, int q_headnum, "
    "float qk_scale, int kv_headnum, *, Tensor? mask=None, Tensor? slopes=None, str? mask_type=None"
)
_NAMES = {"scale": "scale_value", "bias": "mask", "alibi_slopes": "slopes"}
_ENCODER_NAMES = {
    **_NAMES, "scale": "qk_scale", "key_cache": "key", "value_cache": "value", "block_table": "block_tables",
    "seq_len": "seqlen", "context_lens": "kv_seqlen", "num_heads": "q_headnum", "num_kv_heads": "kv_headnum",
    "out": "output",
}  # fmt: skip

_CAUSAL, _TRIANGLE, _ALIBI, _SQRT_ALIBI = 9, 3, 4, 5  # the vendor's numbers for the masks of its prefix kernel
_ADDED = -1  # ours, for a mask that alone says what a query sees
_MASK_TYPES = {
    "mask_type_causal_mask": _CAUSAL,
    "mask_type_norm_compress": _TRIANGLE,
    "mask_type_alibi_compress": _ALIBI,
    "mask_type_alibi_compress_sort": _SQRT_ALIBI,  # spelled so by the vendor
}

_paged = functools.partial(Entry, "atb", host_lengths=["seq_len", "context_lens"], names=_NAMES)
_prefix = functools.partial(_paged, module="torch_npu.atb")
_encoder = functools.partial(_prefix, host_lengths=["seqlen", "kv_seqlen"], names=_ENCODER_NAMES)


@_paged(f"_npu_paged_attention_splitfuse({_SPLITFUSE}, Tensor(a!) out) -> ()")
def splitfuse(**call: Any) -> None:
    _prefill(mask_type=_ADDED, **call)


@_paged(f"_npu_paged_attention_splitfuse_v2({_SPLITFUSE}, *, int? mask_type=5, Tensor(a!) out) -> ()")
def splitfuse_v2(mask_type: int | None, **call: Any) -> None:
    """Its one mask type is a fixed causal triangle."""
    if mask_type not in (None, 5):
        raise ValueError(f"mask_type must be 5, got {mask_type}")
    _prefill(mask_type=_CAUSAL, **call)


@_paged(
    f"_npu_flash_attention_qlens({_PAGED}, Tensor mask, Tensor seq_len, Tensor context_lens, {_HEADS}, "
    "Tensor(a!) out) -> ()"
)
def qlens(**call: Any) -> None:
    _prefill(mask_type=_TRIANGLE, **call)


@_prefix(
    f"_npu_flash_attention_prefix_v2.out({_PAGED}, Tensor mask, SymInt[] seq_len, SymInt[] context_lens, *, "
    "Tensor? slopes=None, int kernel_type=1, int mask_type=3, int num_kv_heads=0, int num_heads=0, "
    "float scale_value=1, Tensor(a!) out) -> Tensor(a!)"
)
def prefix_v2(kernel_type: int, mask_type: int, **call: Any) -> None:
    if kernel_type not in (0, 1):  # the precision of the softmax, which is float32 here either way
        raise ValueError(f"kernel_type must be 0 or 1, got {kernel_type}")
    if mask_type not in (_TRIANGLE, _ALIBI, _SQRT_ALIBI):
        raise ValueError(f"mask_type must be {_TRIANGLE}, {_ALIBI} or {_SQRT_ALIBI}, got {mask_type}")
    _prefill(mask_type=mask_type, **call)


def _encoded(query: Tensor, value: Tensor, q_headnum: int, kv_headnum: int, **_: Any) -> Tensor:
    """As many axes as the query, with the value's head size."""
    heads = query.shape[1] if query.dim() == 3 else max(q_headnum, 1)
    size = value.shape[3] if value.dim() == 4 else value.shape[2:].numel() // max(kv_headnum or heads, 1)
    return query.new_empty((*query.shape[:2], size) if query.dim() == 3 else (*query.shape[:1], heads * size))


@_encoder(f"npu_self_attention_prefix_encoder({_ENCODER}) -> Tensor", fake=_encoded)
@_encoder(f"npu_self_attention_prefix_encoder.out({_ENCODER}, Tensor(a!) output) -> Tensor(a!)")
def prefix_encoder(
    query: Tensor, key: Tensor, value: Tensor, block_tables: Tensor, seqlen: list[int], kv_seqlen: list[int],
    q_headnum: int, qk_scale: float, kv_headnum: int, mask_type: str | None, output: Tensor | None = None, **masks: Any,
) -> Tensor:  # fmt: skip
    kind = _MASK_TYPES[_layouts.mode("mask_type", mask_type, list(_MASK_TYPES))]
    if output is None:
        output = _encoded(query, value, q_headnum, kv_headnum)
        if 0 in kv_seqlen or output.shape[:1] != (sum(seqlen),):  # some rows will not be written
            output.zero_()
    _prefill(query, key, value, block_tables, seqlen, kv_seqlen, kv_headnum, q_headnum, qk_scale, output, kind, **masks)
    return output


def _prefill(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_len: Lengths, context_lens: Lengths,
    num_kv_heads: int, num_heads: int, scale_value: float, out: Tensor, mask_type: int, mask: Tensor | None,
    slopes: Tensor | None = None,
) -> None:  # fmt: skip
    if mask_type == _SQRT_ALIBI:
        raise NotImplementedError("square-root ALiBi (mask_type 5, mask_type_alibi_compress_sort) is not supported")
    query, keys, values, out = _layouts.attention_tensors(query, key_cache, value_cache, out, num_heads, num_kv_heads)
    batch = Batch(seq_len, context_lens, query.device)
    block_table = batch.table(block_table, keys.shape[1])
    query = _layouts.first_rows("query", query, batch.tokens, "seq_len")
    out = _layouts.first_rows("out", out, batch.tokens, "seq_len")
    masking = _masking(mask_type, mask, slopes, query, batch)
    with _layouts.writing("out", out, batch.rows_with_keys()) as result:
        paged_prefill(query, keys, values, block_table, *batch.lengths(), scale=scale_value, out=result, **masking)


def _masking(mask_type: int, mask: Tensor | None, slopes: Tensor | None, query: Tensor, batch: Batch) -> dict[str, Any]:
    """The options of `paged_prefill` that the mask stands for."""
    if mask_type == _CAUSAL:
        return {}
    if mask is None:
        raise ValueError("mask must be a tensor with this mask_type, got None")
    if mask_type == _ADDED:
        return _masks.added(_masks.per_query(mask, query, batch)[:, 0], batch).options(batch, len(query))
    if mask_type == _TRIANGLE:
        return {"bias": _masks.diagonal_tiles(mask, query, batch)}
    return _masks.alibi(mask, slopes, query, batch)
