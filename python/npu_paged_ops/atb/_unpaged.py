"""Attention over packed keys and values."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts, _lengths, _rules
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops._adapters._rules import Rule
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.atb import _masks
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops.varlen import varlen_attention

_RING = (
    "Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask, Tensor seqlen, "
    "int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, float qk_scale=1, "
    "str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? calc_type=None"
)
_RING_NAMES = {
    "query": "q_nope", "key": "k_nope", "scale": "qk_scale", "seq_len": "seqlen",
    "context_lens": "seqlen", "num_kv_heads": "kv_head_num", "out": "output",
}  # fmt: skip

_ring = functools.partial(Entry, "atb", module="torch_npu.atb", host_lengths=["seqlen"], names=_RING_NAMES)

_CALL = "Tensor seq_len, float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out"
_flash = functools.partial(
    Entry,
    "atb",
    host_lengths=["seq_len"],
    names={"scale": "scale_value", "context_lens": "seq_len"},
)


@_flash(f"_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, {_CALL}) -> ()")
@_flash(f"_npu_flash_attention_unpad(Tensor query, Tensor key, Tensor value, {_CALL}) -> ()")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, seq_len: Tensor, scale_value: float, num_heads: int, num_kv_heads: int,
    out: Tensor, mask: Tensor | None = None,
) -> None:  # fmt: skip
    """The mask alone says what a query sees."""
    batch = _batch(seq_len, query.device)
    query = _rows("query", _layouts.dense(query), "num_heads", num_heads, batch.tokens)
    out = _rows("out", out, "num_heads", query.shape[1], batch.tokens)
    key, value = _keys({"key": key, "value": value}, query, num_kv_heads, batch)
    options = (Rule() if mask is None else _masks.top_left(mask, query, batch)).options(batch, len(query))
    with _layouts.writing("out", out, batch.rows_with_keys()) as result:
        varlen_attention(query, key, value, *batch.offsets(), scale=scale_value, out=result, **options)


def _ring_results(q_nope: Tensor, value: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = q_nope.shape[:2]
    return q_nope.new_empty((tokens, heads, value.shape[-1])), q_nope.new_empty((heads, tokens), dtype=torch.float32)


@_ring(f"npu_ring_mla({_RING}) -> (Tensor, Tensor)", fake=_ring_results)
@_ring(f"npu_ring_mla.out({_RING}, Tensor(a!) output, Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))")
def ring_mla(
    q_nope: Tensor, q_rope: Tensor, k_nope: Tensor, k_rope: Tensor, value: Tensor, mask: Tensor, seqlen: Tensor,
    head_num: int, kv_head_num: int, pre_out: Tensor | None, prev_lse: Tensor | None, qk_scale: float,
    kernel_type: str | None, mask_type: str | None, input_layout: str | None, calc_type: str | None,
    output: Tensor | None = None, softmax_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One step of attention over chunks of keys. The LSE is [H, T], and the outputs may be the previous step's."""
    _layouts.mode("kernel_type", kernel_type, ("kernel_type_high_precision", "kernel_type_default"))
    _layouts.mode("input_layout", input_layout, ("type_bsnd",))
    causal = _layouts.mode("mask_type", mask_type, ("no_mask", "mask_type_triu")) == "mask_type_triu"
    merges = _layouts.mode("calc_type", calc_type, ("calc_type_first_ring", "calc_type_default")) == "calc_type_default"
    _check_ring_inputs(q_nope, q_rope, k_nope, k_rope, value)
    batch = _batch(seqlen, q_nope.device)
    _rows("q_nope", q_nope, "head_num", head_num, batch.tokens)

    if output is None or softmax_lse is None:  # every row of new outputs gets a value
        output, softmax_lse = _ring_results(q_nope, value)
        rows, written = len(q_nope), None
    else:
        rows, written = batch.tokens, batch.rows_with_keys()
    new_out, new_lse = _partial_result(("output", "softmax_lse"), output, softmax_lse, q_nope, value, rows)
    _checks.writable("softmax_lse", softmax_lse)
    previous = _partial_result(("pre_out", "prev_lse"), pre_out, prev_lse, q_nope, value, rows) if merges else None

    query = torch.cat([q_nope[:rows], q_rope[:rows]], dim=2)
    *key_parts, value = _keys({"k_nope": k_nope, "k_rope": k_rope, "value": value}, query, kv_head_num, batch)
    call = (query, torch.cat(key_parts, dim=2), value, *batch.offsets())
    options = (_from_the_top_left(batch) if causal else Rule()).options(batch, rows)
    with _layouts.writing("output", new_out, written) as out, _layouts.writing("softmax_lse", new_lse, written) as lse:
        part = varlen_attention(*call, scale=qk_scale, out=None if merges else out, return_lse=True, **options)
        if previous is None:
            lse.copy_(part[1])
        else:  # the private operator, because it can write over one of its parts
            torch.ops.npu_paged_ops.merge_attention(_layouts.dense(previous[0]), previous[1], *part, out, lse)
    return output, softmax_lse


def _check_ring_inputs(q_nope: Tensor, q_rope: Tensor, k_nope: Tensor, k_rope: Tensor, value: Tensor) -> None:
    inputs = {"q_nope": q_nope, "q_rope": q_rope, "k_nope": k_nope, "k_rope": k_rope, "value": value}
    _checks.same_device(inputs)
    for name, x in inputs.items():
        _checks.rank(name, x, "T, H, D")
        _checks.same_dtype(name, x, "q_nope", q_nope)
    _checks.same_size("head size", "k_nope", k_nope.shape[2], "q_nope", q_nope.shape[2])
    _checks.shape("q_rope", q_rope, (*q_nope.shape[:2], k_rope.shape[2]), "q_nope and k_rope")


def _partial_result(
    names: Sequence[str], out: Tensor | None, lse: Tensor | None, q_nope: Tensor, value: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """The first rows of an output and its LSE, as [T, H, Dv] and [T, H]."""
    if out is None or lse is None:
        raise ValueError(f"{names[0]} and {names[1]} must be tensors with calc_type_default, got None")
    tokens, heads, _ = q_nope.shape
    _checks.same_device({"q_nope": q_nope, names[0]: out, names[1]: lse})
    _checks.same_dtype(names[0], out, "q_nope", q_nope)
    _checks.shape(names[0], out, (tokens, heads, value.shape[2]), "q_nope and value")
    _checks.dtype(names[1], lse, (torch.float32,))
    _checks.shape(names[1], lse, (heads, tokens), "q_nope")
    return out[:rows], lse.T[:rows]


def _from_the_top_left(batch: Batch) -> Rule:
    """Query i sees keys 0..i."""
    _, indices = _lengths.places(batch.query_lens)
    return _rules.of_packed(np.stack([np.zeros_like(indices), indices + 1], 1), batch)


def _batch(seq_len: Tensor, device: torch.device) -> Batch:
    if seq_len.dim() == 1:
        return Batch(seq_len, seq_len, device)
    if seq_len.dim() != 2 or len(seq_len) != 2:
        raise ValueError(f"seq_len must have shape [B], or [2, B] for queries and keys, got {list(seq_len.shape)}")
    return Batch(seq_len[0], seq_len[1], device)


def _rows(name: str, x: Tensor, heads_name: str, heads: int, count: int) -> Tensor:
    return _layouts.first_rows(name, _layouts.by_head(name, x, heads_name, heads), count, "seq_len")


def _keys(tensors: dict[str, Tensor], query: Tensor, kv_heads: int, batch: Batch) -> list[Tensor]:
    """The rows in use, as [Tk, Hk, D]."""
    kv_heads = kv_heads or query.shape[1]
    parts = []
    for name, x in tensors.items():
        _layouts.refuse_int8(name, x)
        _checks.same_device({"query": query, name: x})
        _checks.same_dtype(name, x, "query", query)
        parts.append(_rows(name, _layouts.dense(x), "num_kv_heads", kv_heads, int(batch.key_lens.sum())))
    return parts
