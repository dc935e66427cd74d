"""Attention over a cache, after rotating and appending. A dense cache is a paged one with a page for each sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops.flash_attn._attention import flash_attn_func
from npu_paged_ops.flash_attn._options import Sides, alibi_options, by_sequence, even_offsets, packed, score_options
from npu_paged_ops.ops import _arguments, _checks
from npu_paged_ops.ops.attention import attend, rehearse
from npu_paged_ops.ops.cache import paged_cache_store
from npu_paged_ops.ops.rope import rope


def flash_attn_with_kvcache(
    q: Tensor,  # [B, Sq, H, D]
    k_cache: Tensor,  # [>= B, longest context, Hk, D], or with `block_table` [N, P, Hk, D]
    v_cache: Tensor,
    k: Tensor | None = None,  # [B, Sk, Hk, D]
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,  # [positions, R / 2]
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,  # [B]
    cache_batch_idx: Tensor | None = None,  # [B]
    cache_leftpad: Tensor | None = None,  # [B]
    block_table: Tensor | None = None,  # [B, pages]
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` after each sequence's `cache_seqlens` tokens, then attends over both.

    The tables rotate `k` from position `cache_seqlens` on. So they do `q` under a mask; with none, all of a sequence's
    queries take that first position. Returns `out`, or `(out, lse [B, H, Sq])`.
    """
    query, (batch, queries) = packed("q", q), q.shape[:2]
    _arguments.tensors({"k_cache": k_cache, "v_cache": v_cache}, {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin})
    _checks.rank("k_cache", k_cache, "blocks, tokens, Hk, D")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v must come together, and with cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must come together, and with k and v")
    if block_table is None and cache_batch_idx is None and len(k_cache) < batch:  # a kernel would read another's row
        raise ValueError(f"k_cache must have a row for each of the {batch} sequences of q, got {len(k_cache)}")
    whole = all(x is None for x in (cache_seqlens, cache_batch_idx, cache_leftpad, block_table))
    if whole and k_cache.dtype == v_cache.dtype == q.dtype:  # such caches grow, and each page size would compile
        _checks.rank("v_cache", v_cache, "blocks, tokens, Hk, Dv")
        _checks.shape("v_cache", v_cache, (*k_cache.shape[:3], v_cache.shape[3]), "k_cache")
        result = flash_attn_func(
            q, k_cache[:batch], v_cache[:batch], softmax_scale=softmax_scale, causal=causal, window_size=window_size,
            softcap=softcap, alibi_slopes=alibi_slopes, return_attn_probs=return_softmax_lse,
        )  # fmt: skip
        return result[:2] if return_softmax_lse else result

    table, sides = _table(q, block_table, cache_batch_idx), Sides.of(causal, window_size)
    capacity = table.shape[1] * k_cache.shape[1]
    lengths = _lengths(q, capacity if cache_seqlens is None else cache_seqlens)
    first_keys = None if cache_leftpad is None else _per_sequence("cache_leftpad", cache_leftpad, q)
    options = score_options(softmax_scale, softcap)

    appended = None
    if k is not None and v is not None:
        key, value = packed("k", k), packed("v", v)
        _checks.same_size("batch size", "k", len(k), "q", batch)
        _checks.shape("v", v, (*k.shape[:3], v.shape[3]), "k")
        positions = _counting_from(lengths, k.shape[1])
        if rotary_cos is not None and rotary_sin is not None:
            style = "gptj" if rotary_interleaved else "neox"
            turns = lengths[:, None].expand(-1, queries) if sides == (None, None) else _counting_from(lengths, queries)
            query = rope(query, turns.flatten(), rotary_cos, rotary_sin, style=style)
            key = rope(key, positions.flatten(), rotary_cos, rotary_sin, style=style)
        appended = key, value, k_cache, v_cache, _slots(table, positions, k_cache)
        lengths = lengths + k.shape[1]

    def places() -> tuple[Tensor, Tensor]:
        sequence = torch.arange(batch, device=q.device).repeat_interleave(queries)
        return sequence, _counting_from(lengths - queries, queries).flatten()

    options |= alibi_options(alibi_slopes, batch, q.shape[2], capacity, places)
    if queries == 1 and first_keys is None:
        options["window"] = None if sides.left is None else sides.left + 1
    else:
        options |= sides.options(places) | {"cu_seqlens_q": even_offsets(q)}
        if first_keys is not None:
            unpadded = torch.stack([first_keys, lengths], 1).repeat_interleave(queries, 0)
            options["key_ranges"] = options.get("key_ranges", unpadded).clamp(min=unpadded[:, :1])
    out = options["out"] = query.new_empty((*query.shape[:2], *v_cache.shape[3:]))
    lse = options["lse"] = query.new_empty(query.shape[:2], dtype=torch.float32) if return_softmax_lse else None

    tensors = query, k_cache, v_cache, table, lengths
    if appended is not None:
        rehearse(tensors, options)
        paged_cache_store(*appended)
    attend(tensors, options)
    return out.unflatten(0, q.shape[:2]) if lse is None else by_sequence(q, out, lse)


def _per_sequence(name: str, x: Tensor, q: Tensor) -> Tensor:
    _checks.index(name, _arguments.tensor(name, x), "B")
    _checks.same_size("batch size", name, len(x), "q", len(q))
    _checks.same_device({"q": q, name: x})
    return x.long()


def _lengths(q: Tensor, cache_seqlens: int | Tensor) -> Tensor:
    if isinstance(cache_seqlens, Tensor) and cache_seqlens.dim() > 0:
        return _per_sequence("cache_seqlens", cache_seqlens, q)
    return torch.full((len(q),), int(_arguments.integer("cache_seqlens", cache_seqlens)), device=q.device)


def _table(q: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor:
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx is for a dense cache, and cannot come with block_table")
        _checks.index("block_table", _arguments.tensor("block_table", block_table), "B, pages")
        _checks.same_size("batch size", "block_table", len(block_table), "q", len(q))
        _checks.same_device({"q": q, "block_table": block_table})
        return block_table
    if cache_batch_idx is None:
        return torch.arange(len(q), device=q.device)[:, None]
    return _per_sequence("cache_batch_idx", cache_batch_idx, q)[:, None]


def _counting_from(firsts: Tensor, count: int) -> Tensor:
    return firsts[:, None] + torch.arange(count, device=firsts.device)


def _slots(table: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
    """A negative position is padding, and is skipped. One that its row of the table does not hold gets a slot past
    the cache, which no store writes."""
    blocks, page = cache.shape[:2]
    width, columns = table.shape[1], positions // page
    ids = torch.nn.functional.pad(table.long(), (0, 1), value=-1)
    ids = ids.gather(1, torch.where((columns >= 0) & (columns < width), columns, width))
    slots = torch.where((ids >= 0) & (ids < blocks), ids, blocks) * page + positions % page
    return slots.masked_fill_(positions < 0, -1).flatten()
