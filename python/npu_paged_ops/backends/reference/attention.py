"""Attention by its definition: gather a sequence's keys, score them, take the softmax, weigh the values.

Sequences are computed one at a time, in chunks that depend on that sequence alone, so every call is batch invariant.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops.attention import AttentionProblem
from npu_paged_ops.ops.mla import MlaCall
from npu_paged_ops.ops.sparse_mla import SparseMlaCall
from npu_paged_ops.ops.varlen import VarlenCall

CHUNK = 1 << 20  # elements of keys, or of scores, in hand at once: about what a processor's cache holds
_MIN_ROWS = 256  # fewer rows than this make a slow matrix product
_MOST_TERMS = 4096  # keys in one product: a longer running sum in float32 would drop small weights after a large one


class _Chunk(NamedTuple):
    rows: slice  # of the queries
    keys: slice  # all that those see
    shift: int  # row r is at position r + shift
    length: int  # of the context
    query_count: int  # of the sequence


def gather(cache: Tensor, table_row: Tensor, start: int, stop: int, kv_heads: slice = slice(None)) -> Tensor:
    """Tokens start..stop-1 of one sequence, as [tokens, KV heads, D]."""
    page = cache.shape[1]
    blocks, skipped = table_row[start // page : -(-stop // page)].long(), start % page
    return cache[:, :, kv_heads].index_select(0, blocks).flatten(0, 1)[skipped : skipped + stop - start]


def _read(call: AttentionProblem, seq: int, start: int, stop: int, kv_heads: slice) -> tuple[Tensor, Tensor]:
    if call.cu_seqlens_k is not None:
        first = int(call.cu_seqlens_k[seq].item())
        rows = slice(first + start, first + stop)
        return call.key_cache[rows, 0, kv_heads], call.value_cache[rows, 0, kv_heads]
    keys = gather(call.key_cache, call.block_table[seq], start, stop, kv_heads)
    value_table = call.block_table if call.value_block_table is None else call.value_block_table
    return keys, gather(call.value_cache, value_table[seq], start, stop, kv_heads)


def mla_decode(call: MlaCall) -> None:
    """Attention on one KV head whose key is the latent followed by the rope part, and whose value is the latent."""

    def read(_: AttentionProblem, seq: int, start: int, stop: int, kv_heads: slice) -> tuple[Tensor, Tensor]:
        parts = latent_and_rope(call, lambda cache: gather(cache, call.block_table[seq], start, stop))
        return torch.cat(parts, -1), parts[0]

    paged_attention(call.problem._replace(query=torch.cat([call.q_nope, call.q_rope], -1)), read)


def latent_and_rope(call: MlaCall | SparseMlaCall, tokens_of: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Some tokens of the latent and of the rope part, if there is one, with their scales applied."""
    caches = [x for x in (call.latent_cache, call.rope_cache) if x is not None]
    parts = [tokens_of(cache).to(working_dtype(cache.device)) for cache in caches]
    if call.scale_cache is not None:
        scales = tokens_of(call.scale_cache)
        parts[0] = (parts[0].unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)
    if (scale := call.k_scale_number if call.k_scale is None else call.k_scale) is not None:
        parts = [x * scale if cache.dtype == torch.float8_e4m3fn else x for x, cache in zip(parts, caches, strict=True)]
    return parts


def varlen_attention(call: VarlenCall) -> None:
    if call.q_rope is not None and call.key_rope is not None:
        query, key = torch.cat([call.query, call.q_rope], 2), torch.cat([call.key, call.key_rope], 2)
        call = call._replace(query=query, key=key, q_rope=None, key_rope=None)
    paged_attention(call.problem)


def paged_attention(call: AttentionProblem, read: Callable[..., tuple[Tensor, Tensor]] = _read) -> None:
    tokens, heads, d = call.query.shape
    kv_heads = call.key_cache.shape[2]
    if heads == 0:
        return
    lengths = (call.context_lens if call.cu_seqlens_k is None else call.cu_seqlens_k.long().diff()).tolist()
    offsets = query_offsets(call.cu_seqlens_q, tokens)
    dtype = working_dtype(call.query.device)
    if offsets[-1] < tokens:
        write_empty(call, slice(offsets[-1], tokens))

    for seq, (first_row, stop_row) in enumerate(itertools.pairwise(offsets)):
        length, shift = lengths[seq], lengths[seq] - stop_row
        keys_of = functools.partial(_keys_of, call, shift, length)
        blind = bisect.bisect(range(stop_row), 0, first_row, key=lambda row: keys_of(row).stop)
        if blind == stop_row or (span := _span(call, shift, length, slice(blind, stop_row))) is None:
            write_empty(call, slice(first_row, stop_row))
            continue
        if blind > first_row:
            write_empty(call, slice(first_row, blind))

        oldest, count = span.start, span.stop - span.start
        head_step = min(max(CHUNK // (count * max(d, stop_row - blind)), 1), kv_heads)
        row_step = max(max(CHUNK // (head_step * count), _MIN_ROWS) * kv_heads // heads, 1)
        for head in range(0, kv_heads, head_step):
            band = slice(head, min(head + head_step, kv_heads))
            keys, values = (x.transpose(0, 1).to(dtype) for x in read(call, seq, oldest, span.stop, band))
            for row in range(blind, stop_row, row_step):
                rows = slice(row, min(row + row_step, stop_row))
                if (seen := _span(call, shift, length, rows)) is None:
                    write_empty(call, rows)
                    continue
                held = slice(seen.start - oldest, seen.stop - oldest)
                chunk = _Chunk(rows, seen, shift, length, stop_row - first_row)
                _attend_chunk(call, chunk, band, keys[:, held], values[:, held])


def query_offsets(cu_seqlens_q: Tensor | None, tokens: int) -> list[int]:
    return list(range(tokens + 1)) if cu_seqlens_q is None else cu_seqlens_q.tolist()


def working_dtype(device: torch.device) -> torch.dtype:
    """float32, unless a process-wide setting lets float32 products round to TF32 or bfloat16."""
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return torch.float32 if library.matmul.fp32_precision in ("none", "ieee") else torch.float64


def _keys_of(call: AttentionProblem, shift: int, length: int, row: int) -> slice:
    lo, hi = call.visible(row + shift, length)
    return slice(max(lo, 0), min(hi, length))


def _ranges_of(call: AttentionProblem, shift: int, length: int, rows: slice) -> tuple[Tensor, Tensor]:
    assert call.key_ranges is not None
    positions = torch.arange(rows.start + shift, rows.stop + shift, device=call.query.device)
    return call.visible_within(call.key_ranges[rows].long(), positions, length)


def _span(call: AttentionProblem, shift: int, length: int, rows: slice) -> slice | None:
    """From the first key that any of the rows sees to the last, or None if their ranges hide all."""
    if call.key_ranges is None:
        return slice(_keys_of(call, shift, length, rows.start).start, _keys_of(call, shift, length, rows.stop - 1).stop)
    lo, hi = _ranges_of(call, shift, length, rows)
    sees = lo < hi
    return slice(int(lo[sees].min()), int(hi[sees].max())) if sees.any() else None


def write_empty(call: AttentionProblem | SparseMlaCall, rows: slice) -> None:
    call.out[rows] = 0
    if call.lse is not None:
        call.lse[rows] = -math.inf if call.sinks is None else call.sinks


def _attend_chunk(call: AttentionProblem, chunk: _Chunk, band: slice, k: Tensor, v: Tensor) -> None:
    """On the KV heads `band`. k is [KV heads, keys, D], and v alike."""
    rows, group = chunk.rows, call.query.shape[1] // call.key_cache.shape[2]
    heads = slice(band.start * group, band.stop * group)

    q = call.query[rows, heads].transpose(0, 1).to(k.dtype) * call.score_factor  # [heads, rows, D]
    grouped = q.reshape(k.shape[0], -1, q.shape[2])  # the heads that share a KV head make one matrix
    if call.k_scale is not None:
        grouped = grouped * _per_kv_head(call.k_scale, band)
    scores = torch.bmm(grouped, k.mT).view(*q.shape[:2], -1)  # [heads, rows, keys]
    _adjust(call, scores, chunk, heads)

    needs_lse = any(x is not None for x in (call.lse, call.sinks, call.bias, call.key_ranges, call.tree_mask))
    weights = torch.softmax(scores, -1, out=None if needs_lse else scores)  # a second buffer would not stay in cache
    out = weighted_sum(weights.view(*grouped.shape[:2], -1), v)
    if call.value_factor != 1:
        out *= call.value_factor
    if call.v_scale is not None:
        out *= _per_kv_head(call.v_scale, band)
    out = out.view(*q.shape[:2], -1)

    if needs_lse:
        lse = scores.logsumexp(-1, keepdim=True)
        hidden = lse == -math.inf  # a bias or a mask can hide a whole row
        if call.sinks is not None:  # a sink is one more key, whose value is 0. A huge `lse` is too coarse for its share
            sinks = call.sinks[heads, None, None]
            out *= torch.sigmoid(scores.amax(-1, keepdim=True) - sinks - weights.amax(-1, keepdim=True).log())
            lse = torch.logaddexp(lse, sinks)
        out.masked_fill_(hidden, 0)
        if call.lse is not None:
            call.lse[rows, heads] = lse[..., 0].T
    call.out[rows, heads] = out.transpose(0, 1)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Of [batch, rows, keys] and [batch, keys, Dv]."""
    if values.shape[1] <= _MOST_TERMS:
        return torch.bmm(weights, values)
    parts = zip(weights.split(_MOST_TERMS, -1), values.split(_MOST_TERMS, 1), strict=True)
    return functools.reduce(Tensor.add_, (w @ x for w, x in parts))


def _per_kv_head(scale: Tensor, band: slice) -> Tensor:
    return scale if scale.numel() == 1 else scale[band, None, None]


def _adjust(call: AttentionProblem, scores: Tensor, chunk: _Chunk, heads: slice) -> None:
    """Soft cap, ALiBi, bias and masks, in place."""
    rows, keys, shift, length, query_count = chunk
    arange = functools.partial(torch.arange, device=scores.device)
    positions = rows.start + shift, rows.stop + shift
    if call.softcap is not None:
        scores.div_(call.softcap).tanh_().mul_(call.softcap)
    if call.alibi_slopes is not None:
        distances = (arange(*positions)[:, None] - arange(keys.start, keys.stop)).abs()
        scores -= call.alibi_slopes[heads, None, None] * distances
    if call.bias is not None:
        scores += call.bias.expand(-1, call.query.shape[1], -1)[rows, heads, keys].transpose(0, 1)

    if call.tree_mask is not None and query_count <= call.tree_mask.shape[1]:
        root = length - query_count  # the key of column 0
        if (start := max(root, keys.start)) < keys.stop:
            scores[..., start - keys.start :].masked_fill_(
                ~call.tree_mask[rows, start - root : keys.stop - root], -math.inf
            )
    if call.key_ranges is not None:
        (lo, hi), j = _ranges_of(call, shift, length, rows), arange(keys.start, keys.stop)
        scores.masked_fill_((j < lo[:, None]) | (j >= hi[:, None]), -math.inf)
        return

    first, last = (_keys_of(call, shift, length, row) for row in (rows.start, rows.stop - 1))
    for start, stop in (keys.start, last.start), (first.stop, keys.stop):  # every row sees the keys between these
        if start < stop:
            (lo, hi), j = call.visible(arange(*positions)[:, None], length), arange(start, stop)
            scores[..., start - keys.start : stop - keys.start].masked_fill_((j < lo) | (j >= hi), -math.inf)
