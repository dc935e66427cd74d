"""Other libraries' kernels on our problems. A builder imports its library and plans, untimed, then returns the call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.problems import Attention, Call, Inputs, Problem, Rope, RopeAndStore, SharedPrefix
from benchmarks.rows import Row


@functools.cache
def _workspace(user: str) -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def _window(p: Attention) -> tuple[int, int]:
    return (-1, -1) if p.row.window is None else (p.row.window - 1, 0)


def _require_plain(p: Attention) -> None:
    if p.row.window or p.row.sinks or p.row.softcap:
        raise NotImplementedError("is not called with a window, sinks or a soft cap here")


def flash_attention_3(p: Attention, splits: int) -> Call:
    """With a float8 cache it takes float8 queries. Rounding them is not timed."""
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    row, mla = p.row, p.row.kind == "mla"
    longest_q, longest = max(p.query_lens), max(row.lengths)
    plan = get_scheduler_metadata(
        len(row.lengths), longest_q, longest, row.heads, row.kv_heads, row.d - row.dv if mla else row.d, p.lengths,
        torch.float8_e4m3fn if row.float8 else row.dtype, headdim_v=row.dv, cu_seqlens_q=p.cu_seqlens_q,
        page_size=p.page, causal=True, window_size=_window(p), has_softcap=row.softcap is not None, num_splits=splits,
    )  # fmt: skip
    sinks = None if p.sinks is None else p.sinks.to(row.dtype)
    scale = torch.full((len(row.lengths), row.kv_heads), p.cache_scale, device="cuda") if row.float8 else None

    def call(x: Inputs) -> Tensor:
        q, k, q_v = (x.q_rope, x.rope_cache, x.q_nope) if mla else (x.q8 if row.float8 else x.q, x.k_cache, None)
        flash_attn_varlen_func(
            q, k, x.v_cache, longest_q, p.cu_seqlens_q, longest, seqused_k=p.lengths, q_v=q_v, block_table=p.table,
            causal=True, softmax_scale=p.scale, window_size=_window(p), s_aux=sinks, softcap=row.softcap or 0.0,
            out=x.out, scheduler_metadata=plan, num_splits=splits, fa_version=3, q_descale=scale, k_descale=scale,
            v_descale=scale,
        )  # fmt: skip
        return x.out

    return call


def flash_attention_3_unpaged(p: Attention) -> Call:
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    longest, offsets = max(p.query_lens), p.cu_seqlens_q
    return lambda x: flash_attn_varlen_func(
        x.q, x.k, x.v, longest, offsets, longest, offsets, causal=p.row.causal, out=x.out, num_splits=1, fa_version=3
    )


def cudnn(p: Attention) -> Call:
    if len(set(p.query_lens)) > 1:
        raise NotImplementedError("takes mixed lengths only outside a graph")

    def call(x: Inputs) -> Tensor:
        q, k, v = (rows.unflatten(0, (len(p.query_lens), -1)).transpose(1, 2) for rows in (x.q, x.k, x.v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=p.row.causal, enable_gqa=True).transpose(1, 2)

    return call


def _fa3_pass(p: Attention, offsets: Tensor, table: Tensor, lengths: Tensor, page: int, splits: int) -> Call:
    """Not causal, with the LSE."""
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    row, longest_q, longest = p.row, int(offsets.diff().max()), int(lengths.max())
    plan = get_scheduler_metadata(
        len(lengths), longest_q, longest, row.heads, row.kv_heads, row.d, lengths, cu_seqlens_q=offsets, page_size=page,
        num_splits=splits,
    )  # fmt: skip
    return lambda x: flash_attn_varlen_func(
        x.q, *(cache.view(-1, page, *cache.shape[2:]) for cache in (x.k_cache, x.v_cache)), longest_q, offsets, longest,
        seqused_k=lengths, block_table=table, return_softmax_lse=True, scheduler_metadata=plan, num_splits=splits,
        fa_version=3,
    )  # fmt: skip


def flash_attention_3_twice(p: Attention, splits: int) -> Call:
    """First the old or shared keys. Then each query is a sequence: of its own keys, or of its ancestors in the tree."""
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    singles = p.integers(range(sum(p.query_lens) + 1))
    if isinstance(p, SharedPrefix):
        first = _fa3_pass(p, p.all_queries, p.table[:1], p.lengths[:1], p.page, splits)
        second = _fa3_pass(p, singles, p.table[1:], p.lengths[1:], p.page, 1)
    else:
        shown, nodes = p.options["tree_mask"], p.query_lens[0]
        slots = torch.stack([context[-nodes:] for context in p.contexts()]).repeat_interleave(nodes, 0)
        ancestors = slots.gather(1, shown.argsort(dim=1, descending=True, stable=True)).int()
        first = _fa3_pass(p, p.cu_seqlens_q, p.table, p.lengths - nodes, p.page, splits)
        second = _fa3_pass(p, singles, ancestors, shown.sum(1).int(), 1, 1)
    return lambda x: merge_attn_states(x.out, *first(x), *second(x)) or x.out


def vllm_triton(p: Attention) -> Call:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    row = p.row
    shape = (max(len(row.lengths), 128 // row.kv_heads), row.heads, 16)
    segments = [torch.empty(size, device="cuda") for size in ((*shape, row.d), shape, shape)]

    def call(x: Inputs) -> Tensor:
        unified_attention(
            x.q, x.k_cache, x.v_cache, x.out, p.cu_seqlens_q, max(p.query_lens), p.lengths, max(row.lengths), p.scale,
            True, _window(p), p.table, row.softcap or 0, None, None, None, 128 // row.kv_heads, 16, *segments,
            sinks=p.sinks,
        )  # fmt: skip
        return x.out

    return call


def flashinfer_xqa(p: Attention) -> Call:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    workspace, longest, left = _workspace("xqa").zero_(), max(p.row.lengths), _window(p)[0]
    return lambda x: xqa_batch_decode_with_kv_cache(
        x.q, (x.k_cache, x.v_cache), workspace, p.table, p.lengths, longest, bmm1_scale=p.scale * p.cache_scale,
        bmm2_scale=p.cache_scale, window_left=left, sinks=p.sinks, out=x.out,
    )  # fmt: skip


def flashinfer_batch(p: Attention) -> Call:
    from flashinfer import BatchAttention

    _require_plain(p)
    row, wrapper = p.row, BatchAttention("NHD")
    wrapper.plan(
        p.cu_seqlens_q, p.page_offsets, p.page_ids, p.lengths, row.heads, row.kv_heads, row.d, row.dv, p.page,
        causal=True, sm_scale=p.scale, q_data_type=row.dtype, kv_data_type=row.dtype,
    )  # fmt: skip
    return lambda x: wrapper.run(x.q, (x.k_cache, x.v_cache), out=x.out)[0]


def flashinfer_fa2(p: Attention) -> Call:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    _require_plain(p)
    row, wrapper = p.row, BatchPrefillWithPagedKVCacheWrapper(_workspace("fa2"), "NHD", backend="fa2")
    wrapper.plan(
        p.cu_seqlens_q, p.page_offsets, p.page_ids, (p.lengths - 1) % p.page + 1, row.heads, row.kv_heads, row.d,
        p.page, causal=True, sm_scale=p.scale, q_data_type=row.dtype,
    )  # fmt: skip
    return lambda x: wrapper.run(x.q, (x.k_cache, x.v_cache), out=x.out)


def flashinfer_mla(p: Attention) -> Call:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    row, wrapper = p.row, BatchMLAPagedAttentionWrapper(_workspace("mla"), backend="fa3")
    wrapper.plan(
        p.cu_seqlens_q, p.page_offsets, p.page_ids, p.lengths, row.heads, row.dv, row.d - row.dv, p.page,
        row.query_lens is not None, p.scale, row.dtype, row.dtype,
    )  # fmt: skip
    return lambda x: wrapper.run(x.q_nope, x.q_rope, x.v_cache[:, :, 0], x.rope_cache[:, :, 0], out=x.out)


def flash_mla(p: Attention) -> Call:
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    if p.page != 64:
        raise NotImplementedError("takes only pages of 64")
    plan = get_mla_metadata()[0]  # filled by the first call
    return lambda x: flash_mla_with_kvcache(
        x.q.unflatten(0, (len(p.lengths), -1)), x.k_cache, p.table, p.lengths, p.row.dv, plan, softmax_scale=p.scale,
        causal=p.row.query_lens is not None,
    )[0]  # fmt: skip


def compiled_gather(p: Problem) -> Call:
    gather = torch.compile(lambda k, v, slots: (k.flatten(0, 1)[slots], v.flatten(0, 1)[slots]), dynamic=False)
    return lambda x: gather(x.k_cache, x.v_cache, p.slots)


def flashinfer_append(p: Problem) -> Call:
    from flashinfer import append_paged_kv_cache

    positions = torch.arange(p.tokens, dtype=torch.int32, device="cuda")
    seqs, last_page = torch.zeros_like(positions), (p.lengths - 1) % p.page + 1
    return lambda x: append_paged_kv_cache(
        x.k, x.v, seqs, positions, (x.k_cache, x.v_cache), p.page_ids, p.page_offsets, last_page, "NHD"
    )


def vllm_store(p: Problem) -> Call:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    one = torch.ones((), device="cuda")
    return lambda x: triton_reshape_and_cache_flash(x.k, x.v, x.k_cache, x.v_cache, p.slots, "auto", one, one)


def flashinfer_rope(p: Rope, in_place: bool) -> Call:
    from flashinfer import apply_rope_with_cos_sin_cache, apply_rope_with_cos_sin_cache_inplace

    rotate = apply_rope_with_cos_sin_cache_inplace if in_place else apply_rope_with_cos_sin_cache
    return lambda x: rotate(p.positions, x.q.flatten(1), x.k.flatten(1), p.row.d, p.cos_sin, True) or (x.q, x.k)


def flashinfer_rope_and_append(p: RopeAndStore, in_place: bool) -> Call:
    rotate, append = flashinfer_rope(p, in_place), flashinfer_append(p)

    def call(x: Inputs) -> Tensor:
        q, k = rotate(x)
        append(Inputs(k=k.view(x.k.shape), v=x.v, k_cache=x.k_cache, v_cache=x.v_cache))
        return q

    return call


def gather_and_sdpa(p: Attention) -> Call:
    """In float32, for batches of equal lengths."""
    batch, queries = len(p.query_lens), p.query_lens[0]

    def call(x: Inputs) -> Tensor:
        q = x.q.unflatten(0, (batch, queries)).transpose(1, 2).float()
        k, v = (cache[p.table].flatten(1, 2).transpose(1, 2).float() for cache in (x.k_cache, x.v_cache))
        out = scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)
        return out.transpose(1, 2).to(p.row.dtype)

    return call


Builders = dict[str, Callable[[Any], Call]]


def _both_ways(builder: Callable[..., Call]) -> Builders:
    return {
        "FlashInfer": functools.partial(builder, in_place=True),
        "FlashInfer, out of place": functools.partial(builder, in_place=False),
    }


_FA3: Builders = {f"FA3, num_splits={n}": functools.partial(flash_attention_3, splits=n) for n in (0, 1, 32)}

_BY_KIND: dict[str, Builders] = {
    "decode": {**_FA3, "FlashInfer XQA": flashinfer_xqa, "FlashInfer": flashinfer_batch, "vLLM Triton": vllm_triton},
    "prefill": {**_FA3, "FlashInfer": flashinfer_batch},
    "mla": {**_FA3, "FlashInfer": flashinfer_mla, "FlashMLA": flash_mla},
    "load": {"torch.compile": compiled_gather},
    "store": {"FlashInfer": flashinfer_append, "vLLM Triton": vllm_store},
    "rope": _both_ways(flashinfer_rope),
    "rope_and_store": _both_ways(flashinfer_rope_and_append),
}
ON_CPU: Builders = {"gather + SDPA": gather_and_sdpa}


def of(row: Row) -> Builders:
    """A row's peers on a GPU."""
    if row.unpaged:
        return {"FA3": flash_attention_3_unpaged, "cuDNN": cudnn}
    if row.tree or row.shared:
        return {f"FA3 twice, num_splits={n}": functools.partial(flash_attention_3_twice, splits=n) for n in (0, 1, 32)}
    if row.float8:
        return _FA3 | ({"FlashInfer XQA": flashinfer_xqa} if row.kind == "decode" else {})
    if row.kind in ("decode", "prefill") and row.d != row.dv:  # the others would read past V
        return _FA3
    if row.kind == "prefill" and (row.d > 256 or max(row.query_lens or ()) <= 16):  # elsewhere they are far behind
        return _BY_KIND["prefill"] | {"FlashInfer, FA2": flashinfer_fa2, "vLLM Triton": vllm_triton}
    return _BY_KIND[row.kind]
