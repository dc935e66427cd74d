"""Attention of each sequence's last `seq_len[b]` tokens over a paged cache."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_paged_ops.atb import _layouts, _masks
from npu_paged_ops.atb._lengths import Batch, Lengths
from npu_paged_ops.atb._table import adapter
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
_MASK_TYPES = {
    "mask_type_causal_mask": _CAUSAL,
    "mask_type_norm_compress": _TRIANGLE,
    "mask_type_alibi_compress": _ALIBI,
    "mask_type_alibi_compress_sort": _SQRT_ALIBI,  # spelled so by the vendor
}

Options = Callable[[Tensor, Batch], dict[str, Any]]  # (query, batch) -> the options that the mask stands for

_paged = functools.partial(adapter, host_lengths=["seq_len", "context_lens"], names=_NAMES)
_prefix = functools.partial(_paged, module="torch_npu.atb")
_encoder = functools.partial(_prefix, host_lengths=["seqlen", "kv_seqlen"], names=_ENCODER_NAMES)


@_paged(f"_npu_paged_attention_splitfuse({_SPLITFUSE}, Tensor(a!) out) -> ()")
def splitfuse(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, context_lens: Tensor, mask: Tensor,
    seq_len: Tensor, num_kv_heads: int, num_heads: int, scale_value: float, out: Tensor,
) -> None:  # fmt: skip
    """The mask alone says what a query sees."""
    _prefill(
        query, key_cache, value_cache, block_table, seq_len, context_lens, num_kv_heads, num_heads, scale_value, out,
        lambda query, batch: {"causal": False, "bias": _masks.per_query(mask, query, batch)},
    )  # fmt: skip


@_paged(f"_npu_paged_attention_splitfuse_v2({_SPLITFUSE}, *, int? mask_type=5, Tensor(a!) out) -> ()")
def splitfuse_v2(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, context_lens: Tensor, mask: Tensor,
    seq_len: Tensor, num_kv_heads: int, num_heads: int, scale_value: float, *, mask_type: int | None = 5, out: Tensor,
) -> None:  # fmt: skip
    """Its one mask type is a fixed causal triangle."""
    if mask_type not in (None, 5):
        raise ValueError(f"mask_type must be 5, got {mask_type}")
    _prefill(
        query, key_cache, value_cache, block_table, seq_len, context_lens, num_kv_heads, num_heads, scale_value, out,
        _prefix_options(_CAUSAL, None, None),
    )  # fmt: skip


@_paged(
    f"_npu_flash_attention_qlens({_PAGED}, Tensor mask, Tensor seq_len, Tensor context_lens, {_HEADS}, "
    "Tensor(a!) out) -> ()"
)
def qlens(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, mask: Tensor, seq_len: Tensor,
    context_lens: Tensor, num_kv_heads: int, num_heads: int, scale_value: float, out: Tensor,
) -> None:  # fmt: skip
    _prefill(
        query, key_cache, value_cache, block_table, seq_len, context_lens, num_kv_heads, num_heads, scale_value, out,
        _prefix_options(_TRIANGLE, mask, None),
    )  # fmt: skip


@_prefix(
    f"_npu_flash_attention_prefix_v2.out({_PAGED}, Tensor mask, SymInt[] seq_len, SymInt[] context_lens, *, "
    "Tensor? slopes=None, int kernel_type=1, int mask_type=3, int num_kv_heads=0, int num_heads=0, "
    "float scale_value=1, Tensor(a!) out) -> Tensor(a!)"
)
def prefix_v2(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, mask: Tensor, seq_len: list[int],
    context_lens: list[int], *, slopes: Tensor | None = None, kernel_type: int = 1, mask_type: int = _TRIANGLE,
    num_kv_heads: int = 0, num_heads: int = 0, scale_value: float = 1.0, out: Tensor,
) -> Tensor:  # fmt: skip
    if kernel_type not in (0, 1):  # the precision of the softmax, which is float32 here either way
        raise ValueError(f"kernel_type must be 0 or 1, got {kernel_type}")
    if mask_type not in (_TRIANGLE, _ALIBI, _SQRT_ALIBI):
        raise ValueError(f"mask_type must be {_TRIANGLE}, {_ALIBI} or {_SQRT_ALIBI}, got {mask_type}")
    _prefill(
        query, key_cache, value_cache, block_table, seq_len, context_lens, num_kv_heads, num_heads, scale_value, out,
        _prefix_options(mask_type, mask, slopes),
    )  # fmt: skip
    return out


def _encoded(query: Tensor, value: Tensor, q_headnum: int, kv_headnum: int, **_: Any) -> Tensor:
    """As many axes as the query, with the value's head size."""
    heads = query.shape[1] if query.dim() == 3 else max(q_headnum, 1)
    size = value.shape[2:].numel() // max(kv_headnum or heads, 1)
    return query.new_empty((*query.shape[:2], size) if query.dim() == 3 else (*query.shape[:1], heads * size))


@_encoder(f"npu_self_attention_prefix_encoder({_ENCODER}) -> Tensor", fake=_encoded)
@_encoder(f"npu_self_attention_prefix_encoder.out({_ENCODER}, Tensor(a!) output) -> Tensor(a!)")
def prefix_encoder(
    query: Tensor, key: Tensor, value: Tensor, block_tables: Tensor, seqlen: list[int], kv_seqlen: list[int],
    q_headnum: int, qk_scale: float, kv_headnum: int, *, mask: Tensor | None = None, slopes: Tensor | None = None,
    mask_type: str | None = None, output: Tensor | None = None,
) -> Tensor:  # fmt: skip
    options = _prefix_options(_MASK_TYPES[_layouts.mode("mask_type", mask_type, list(_MASK_TYPES))], mask, slopes)
    if output is None:
        output = _encoded(query, value, q_headnum, kv_headnum)
        if 0 in kv_seqlen or output.shape[:1] != (sum(seqlen),):  # some rows will not be written
            output.zero_()
    _prefill(query, key, value, block_tables, seqlen, kv_seqlen, kv_headnum, q_headnum, qk_scale, output, options)
    return output


def _prefix_options(mask_type: int, mask: Tensor | None, slopes: Tensor | None) -> Options:
    """All of these are causal."""
    if mask_type == _SQRT_ALIBI:
        raise NotImplementedError("square-root ALiBi (mask_type 5, mask_type_alibi_compress_sort) is not supported")
    if mask_type == _CAUSAL:
        return lambda query, batch: {}
    if mask is None:
        raise ValueError("mask must be a tensor with this mask_type, got None")
    if mask_type == _TRIANGLE:
        return lambda query, batch: {"bias": _masks.diagonal_tiles(mask, query, batch)}
    return lambda query, batch: _masks.alibi(mask, slopes, query, batch)


def _prefill(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_len: Lengths, context_lens: Lengths,
    kv_heads: int, heads: int, scale: float, out: Tensor, options: Options,
) -> None:  # fmt: skip
    query, key_cache, value_cache, out = _layouts.attention_tensors(query, key_cache, value_cache, out, heads, kv_heads)
    batch = Batch(seq_len, context_lens, query.device)
    block_table = batch.table(block_table, key_cache.shape[1])
    query = _layouts.first_rows("query", query, batch.tokens, "seq_len")
    out = _layouts.first_rows("out", out, batch.tokens, "seq_len")
    masking = options(query, batch)
    with _layouts.writing("out", out, batch.rows_with_keys()) as result:
        paged_prefill(
            query, key_cache, value_cache, block_table, batch.context_lens(), batch.cu_seqlens_q(), scale=scale,
            out=result, **masking,
        )  # fmt: skip
