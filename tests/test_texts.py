"""The private operators' schemas, and error messages, word for word."""

import textwrap

import pytest
import torch

import npu_paged_ops
from tests.calls import valid_call
from tests.cases import ints


def listing(lines):
    return "".join(f"{textwrap.fill(line, 110, subsequent_indent='    ')}\n" for line in lines)


def test_schemas_mark_all_that_is_written():
    names = "paged_cache_load", "paged_cache_store", "paged_attention", "mla_decode", "merge_attention", "rope"
    schemas = [str(getattr(torch.ops.npu_paged_ops, name).default._schema) for name in (*names, "rope_and_store")]
    expected = """\
npu_paged_ops::paged_cache_load(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens,
    Tensor? seq_starts, Tensor(a!) key, Tensor(b!) value, bool cumsum, str kv_layout) -> ()
npu_paged_ops::paged_cache_store(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache,
    Tensor slot_mapping, Tensor? k_scale, Tensor? v_scale, Tensor(c!)? scale_cache, float? k_scale_number,
    float? v_scale_number, str kv_layout) -> ()
npu_paged_ops::paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor
    context_lens, Tensor? cu_seqlens_q, Tensor? value_block_table, Tensor? sinks, Tensor? alibi_slopes,
    Tensor? bias, Tensor? key_ranges, Tensor? tree_mask, Tensor? k_scale, Tensor? v_scale, Tensor(a!) out,
    Tensor(b!)? lse, float? k_scale_number, float? v_scale_number, float? scale, SymInt? window, float?
    softcap, bool causal, bool batch_invariant, str kv_layout) -> ()
npu_paged_ops::mla_decode(Tensor q_nope, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, Tensor
    block_table, Tensor context_lens, Tensor? cu_seqlens_q, Tensor? k_scale, Tensor? scale_cache, Tensor(a!)
    out, Tensor(b!)? lse, float? k_scale_number, float scale, bool batch_invariant) -> ()
npu_paged_ops::merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out,
    Tensor(b!) lse) -> ()
npu_paged_ops::rope(Tensor x, Tensor positions, Tensor cos, Tensor sin, Tensor? axes, Tensor(a!) out, str
    style) -> ()
npu_paged_ops::rope_and_store(Tensor(a!) query, Tensor key, Tensor? value, Tensor positions, Tensor cos,
    Tensor sin, Tensor? axes, Tensor(b!) key_cache, Tensor(c!)? value_cache, Tensor slot_mapping, Tensor?
    k_scale, Tensor? v_scale, float? k_scale_number, float? v_scale_number, str style, str kv_layout) -> ()
"""
    assert listing(schemas) == expected


def message(operator, **spoilers):
    case = valid_call(operator, d=32)
    case.update({name: change(case[name]) if callable(change) else change for name, change in spoilers.items()})
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError)) as caught:
        getattr(npu_paged_ops, operator)(**case)
    return f"{caught.typename}: {caught.value}"


def test_error_messages():
    messages = [
        message("paged_decode", query=torch.Tensor.double),
        message("paged_decode", key_cache=torch.Tensor.float),
        message("paged_decode", query=lambda x: x[0]),
        message("paged_decode", query=lambda x: x[:, :3]),
        message("paged_decode", query=lambda x: x[..., ::2]),
        message("paged_decode", query=torch.Tensor.requires_grad_),
        message("paged_decode", context_lens=[37, 3, 19]),
        message("paged_decode", context_lens=lambda x: x[:2]),
        message("paged_decode", context_lens=lambda x: x.to("meta")),
        message("paged_decode", context_lens=ints([37, 65, 19])),
        message("paged_decode", block_table=lambda x: torch.full_like(x, 9)),
        message("paged_decode", block_table=torch.Tensor.float),
        message("paged_decode", window=0),
        message("paged_decode", k_scale=torch.ones(3)),
        message("paged_decode", kv_layout="BNSD"),
        message("paged_prefill", cu_seqlens_q=ints([0, 5, 4, 6])),
        message("paged_cache_load", seq_starts=ints([30, 0, 0])),
        message("paged_cache_store", slot_mapping=ints([0, 144, 1])),
        message("paged_cache_store", value=None),
        message("rope", positions=ints([0, 1, 50])),
        message("rope", x=lambda x: x[..., :8]),
    ]
    expected = """\
TypeError: query must be float32, float16 or bfloat16, got float64
TypeError: key_cache must have the dtype of query, float16, or be float8_e4m3fn, got float32
ValueError: query must have shape [B, H, D], got [4, 32]
ValueError: query must have a multiple of key_cache's 2 heads, got 3
ValueError: query must have a dense last axis, of stride 1, got strides [128, 32, 2]
RuntimeError: query requires grad, but these operators are for inference only: call them under torch.no_grad()
    or torch.inference_mode()
TypeError: context_lens must be a tensor, got list
ValueError: context_lens must have the batch size of block_table, 3, got 2
ValueError: context_lens must be on the device of query, cpu, got meta
ValueError: context_lens[1] must be in 0..64 (a row of block_table holds 4 pages of 16), got 65
IndexError: block_table[0, 0] must be one of the cache's 9 block ids, got 9
TypeError: block_table must be int32, int64 or uint32, got float32
ValueError: window must be at least 1, or None for no window, got 0
ValueError: k_scale must hold 1 value, or one for each of the cache's 2 KV heads, got [3]
ValueError: kv_layout must be 'NHD' or 'HND', got 'BNSD'
ValueError: cu_seqlens_q[2] must be at least the offset before it, got 4
ValueError: (seq_starts + context_lens)[0] must be in 0..64 (a row of block_table holds 4 pages of 16), got 67
IndexError: slot_mapping[1] must be negative or one of the cache's 144 slots, got 144
ValueError: value and value_cache must both be tensors or both be None, got only value_cache
IndexError: positions[2] must be in 0..49 (cos has 50 rows), got 50
ValueError: cos and sin must have at most 4 columns, half the head size of x, got 8
"""
    assert listing(messages) == expected
