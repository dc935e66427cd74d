"""Every operator by its definition, in float64, and the error that each dtype may show against it.

The functions take the public functions' arguments, change none of them, and share no code with any backend.
"""

import math
from typing import NamedTuple

import torch

ROUNDOFF = {torch.float32: 2.0**-24, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
FLOAT32_SLACK = 1e-5  # for float32 sums, and for exponentials of scores that carry float32's error


class Attention(NamedTuple):
    out: torch.Tensor  # [T, H, Dv]
    lse: torch.Tensor  # [T, H]
    mass: torch.Tensor  # [T, H, Dv]: the weighted sum of |v|, which bounds what rounding the weights can do


def bits(x):
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def _nhd(cache, kv_layout):
    return cache if kv_layout == "NHD" else cache.transpose(1, 2)


def _tokens(cache, table_row, start, stop):
    """[stop - start, Hk, D], in the cache's dtype."""
    j = torch.arange(start, stop, device=cache.device)
    return bits(cache)[table_row.long()[j // cache.shape[1]], j % cache.shape[1]].view(cache.dtype)


def _per_head(scale, heads, device):
    """[heads, 1], from None, a number, or a tensor with one value for each group of heads."""
    values = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float64, device=device).reshape(-1)
    return values.repeat_interleave(heads // len(values))[:, None]


def paged_prefill(
    query, key_cache, value_cache, block_table, context_lens, cu_seqlens_q, *, causal=True, scale=None, window=None,
    sinks=None, alibi_slopes=None, softcap=None, bias=None, k_scale=None, v_scale=None, value_block_table=None,
    kv_layout="NHD", batch_invariant=False, key_ranges=None, tree_mask=None,
):  # fmt: skip
    key_cache, value_cache = _nhd(key_cache, kv_layout), _nhd(value_cache, kv_layout)
    value_block_table = block_table if value_block_table is None else value_block_table
    (tokens, heads, d), (kv_heads, dv), device = query.shape, value_cache.shape[2:], query.device
    factor = (d**-0.5 if scale is None else scale) * _per_head(k_scale, heads, device)
    sink = torch.full((heads,), -math.inf, device=device).double() if sinks is None else sinks.double()
    both = torch.zeros(tokens, heads, 2 * dv, dtype=torch.float64, device=device)
    lse = sink.repeat(tokens, 1)

    offsets = cu_seqlens_q.tolist()
    for b, length in enumerate(context_lens.tolist()):
        rows, count = slice(offsets[b], offsets[b + 1]), offsets[b + 1] - offsets[b]
        if count == 0 or length == 0:
            continue
        start = 0 if window is None else max(length - count - window + 1, 0)
        i = torch.arange(length - count, length, device=device)[:, None, None]
        j = torch.arange(start, length, device=device)
        hidden = (j > i) & bool(causal)  # [queries, 1, keys]
        if window is not None:
            hidden |= (i - j).abs() >= window
        if key_ranges is not None:
            lo, hi = key_ranges[rows].long().T[..., None, None]
            hidden |= (j < lo) | (j >= hi)
            if hidden.all():
                continue
            first, last = (~hidden).any(0)[0].nonzero()[[0, -1], 0].tolist()  # the keys beside these may be freed
            j, hidden = j[first : last + 1], hidden[..., first : last + 1]
        if tree_mask is not None and count <= tree_mask.shape[1]:
            column = j - (length - count)
            hidden = hidden | ((column >= 0) & ~tree_mask[rows][:, None, column.clamp(min=0)])
        start, stop = int(j[0]), int(j[-1]) + 1
        k = _tokens(key_cache, block_table[b], start, stop).double()
        v = _tokens(value_cache, value_block_table[b], start, stop).double()

        q = query[rows].double().unflatten(1, (kv_heads, -1))
        s = torch.einsum("tkgd,jkd->tkgj", q, k).flatten(1, 2) * factor  # [queries, H, keys]
        if softcap is not None:
            s = softcap * torch.tanh(s / softcap)
        if alibi_slopes is not None:
            s = s - alibi_slopes.double()[:, None] * (i - j).abs()
        if bias is not None:
            s = s + bias[rows, :, start:stop].double()
        s = s.masked_fill(hidden, -math.inf)

        top = torch.maximum(s.amax(-1), sink).nan_to_num(nan=math.nan, neginf=0.0)
        weights = torch.exp(s - top[..., None])
        total = weights.sum(-1) + torch.exp(sink - top)
        weights = (weights / total.clamp(min=1e-300)[..., None]).unflatten(1, (kv_heads, -1))
        both[rows] = torch.einsum("tkgj,jkd->tkgd", weights, torch.cat([v, v.abs()], -1)).flatten(1, 2)
        lse[rows] = top + total.log()

    both *= _per_head(v_scale, heads, device)
    return Attention(both[..., :dv], lse, both[..., dv:].abs())


def paged_decode(query, key_cache, value_cache, block_table, context_lens, **options):
    one_each = torch.arange(len(query) + 1)
    return paged_prefill(query, key_cache, value_cache, block_table, context_lens, one_each, **options)


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k=None, **options):
    """Each key is a page."""
    bounds = (cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k).long()
    table = bounds[:-1, None] + torch.arange(len(key), device=key.device)
    return paged_prefill(query, key[:, None], value[:, None], table, bounds.diff(), cu_seqlens_q, **options)


def _scaled_latents(latent_cache, rope_cache, k_scale, scale_cache):
    if scale_cache is not None:
        scales = scale_cache.double().repeat_interleave(latent_cache.shape[3] // scale_cache.shape[3], 3)
        return latent_cache.double() * scales, rope_cache
    k_scale = 1.0 if k_scale is None else float(k_scale)
    return [x.double() * k_scale if x is not None and x.itemsize == 1 else x for x in (latent_cache, rope_cache)]


def mla_decode(
    q_nope, q_rope, latent_cache, rope_cache, block_table, context_lens, *, cu_seqlens_q=None, k_scale=None,
    scale_cache=None, **options,
):  # fmt: skip
    latent_cache, rope_cache = _scaled_latents(latent_cache, rope_cache, k_scale, scale_cache)
    offsets = torch.arange(len(q_nope) + 1) if cu_seqlens_q is None else cu_seqlens_q
    query, key_cache = torch.cat([q_nope, q_rope], -1), torch.cat([latent_cache.double(), rope_cache.double()], -1)
    return paged_prefill(query, key_cache, latent_cache, block_table, context_lens, offsets, **options)


def sparse_mla(
    q_nope, q_rope, latent_cache, rope_cache, block_table, context_lens, indices, *, scale, cu_seqlens_q=None,
    sinks=None, k_scale=None, scale_cache=None,
):  # fmt: skip
    latent_cache, rope_cache = _scaled_latents(latent_cache, rope_cache, k_scale, scale_cache)
    (tokens, heads, _), page = q_nope.shape, latent_cache.shape[1]
    offsets = range(tokens + 1) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    sink = torch.full((heads,), -math.inf, device=q_nope.device).double() if sinks is None else sinks.double()
    out, mass = torch.zeros(2, *q_nope.shape, dtype=torch.float64, device=q_nope.device)
    lse = sink.repeat(tokens, 1)
    for b, (length, table_row) in enumerate(zip(context_lens.tolist(), block_table.tolist(), strict=True)):
        for t in range(offsets[b], offsets[b + 1]):
            keys = [j for j in indices[t].tolist() if 0 <= j <= length - (offsets[b + 1] - t)]
            if not keys:
                continue
            at = [table_row[j // page] for j in keys], [j % page for j in keys], 0
            latents = latent_cache[at].double()
            s = q_nope[t].double() @ latents.T
            if q_rope is not None:
                s = s + q_rope[t].double() @ rope_cache[at].double().T
            scores = torch.cat([scale * s, sink[:, None]], 1)
            lse[t], weights = scores.logsumexp(1), scores.softmax(1)[:, :-1]
            out[t], mass[t] = weights @ latents, weights @ latents.abs()
    return Attention(out, lse, mass)


def indexer_logits(query, weights, key_cache, block_table, context_lens, *, cu_seqlens_q=None, scale_cache=None):
    """For each query, the logits of the keys that it sees, and the sums of their terms' magnitudes."""
    offsets = range(len(query) + 1) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    rows = [(torch.zeros(0), torch.zeros(0))] * len(query)
    for b, length in enumerate(context_lens.tolist()):
        for t in range(offsets[b], offsets[b + 1]):
            if (seen := length - (offsets[b + 1] - 1 - t)) > 0:
                keys, q = _tokens(key_cache, block_table[b], 0, seen)[:, 0].double(), query[t].double()
                scales = 1 if scale_cache is None else _tokens(scale_cache, block_table[b], 0, seen).flatten()
                w = weights[t].double()
                rows[t] = scales * (w @ (q @ keys.T).clamp(min=0)), abs(scales) * (w.abs() @ (q.abs() @ keys.abs().T))
    return rows


def assert_picked(lists, logits):
    """A list names its row's largest logits, as far as float32 can tell them apart, each once, and then -1."""
    assert lists.dtype == torch.int32
    for row, (values, mass) in zip(lists.long(), logits, strict=True):
        count = min(len(row), len(values))
        picked = torch.isin(torch.arange(len(values)), row[:count])
        assert picked.sum() == count and (row[count:] == -1).all()
        if 0 < count < len(values):
            slack = 1e-6 * mass
            assert (values + slack)[picked].min() >= (values - slack)[~picked].max()


def merge_attention(out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a.double(), lse_b.double())
    a, b = (
        torch.where(own[..., None] == -math.inf, 0.0, out.double() * torch.sigmoid(own.double() - other)[..., None])
        for out, own, other in ((out_a, lse_a, lse_b), (out_b, lse_b, lse_a))
    )
    return Attention(a + b, lse, a.abs() + b.abs())


def rope(x, positions, cos, sin, *, style="neox", axes=None):
    """Each pair of channels is a complex number, multiplied by cos + i sin."""
    half = cos.shape[1]
    pairs = torch.arange(half, device=x.device)
    real, imag = (pairs, pairs + half) if style == "neox" else (2 * pairs, 2 * pairs + 1)
    out = x.double().clone()
    rows = positions.long()[:, None] if axes is None else positions.long().T[:, axes.long()]
    turn = torch.complex(cos.double(), sin.double())[rows, pairs][:, None]
    turned = torch.complex(out[..., real], out[..., imag]) * turn
    out[..., real], out[..., imag] = turned.real, turned.imag
    return out


def paged_cache_load(key_cache, value_cache, block_table, context_lens, *, seq_starts=None, kv_layout="NHD"):
    """The packed tokens, in the caches' dtypes."""
    starts = [0] * len(block_table) if seq_starts is None else seq_starts.tolist()
    spans = list(zip(block_table, starts, context_lens.tolist(), strict=True))

    def packed(cache):
        parts = [bits(_tokens(cache, row, start, start + length)) for row, start, length in spans]
        return torch.cat([bits(cache).new_empty(0, *cache.shape[2:]), *parts]).view(cache.dtype)

    return packed(_nhd(key_cache, kv_layout)), packed(_nhd(value_cache, kv_layout))


def stored(rows, cache, slot_mapping, *, scale=None, kv_layout="NHD"):
    """One cache after a store: its exact bits where the store only copies, else unrounded float64."""
    if scale is None and rows.dtype == cache.dtype:
        rows, after = bits(rows), bits(cache).clone()
    else:
        rows, after = rows.double() / _per_head(scale, rows.shape[1], rows.device), cache.double().clone()
        if cache.dtype == torch.float8_e4m3fn:
            rows = rows.clamp(-448, 448)
    pages = _nhd(after, kv_layout)
    for row, slot in zip(rows, slot_mapping.tolist(), strict=True):
        if slot >= 0:
            pages[divmod(slot, pages.shape[1])] = row
    return after if after.is_floating_point() else after.view(cache.dtype)


def assert_within(actual, expected, allowed, name="result"):
    """Infinities and NaNs must match exactly."""
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, expected {expected.shape}"
    actual = actual.to(expected.device).double()
    close = ((actual - expected).abs() <= allowed) & expected.isfinite()
    bad = ~(close | (actual == expected) | (actual.isnan() & expected.isnan()))
    if bad.any():
        at = tuple(bad.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}{list(at)} is {actual[at].item()}, expected {expected[at].item()}; "
            f"{int(bad.sum())} of {bad.numel()} elements are wrong"
        )


def assert_attention(result, expected):
    """`result` is `out` or `(out, lse)`. A kernel may round its weights, and its output, to the data's dtype."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    rounding = ROUNDOFF[out.dtype] * (expected.out.abs() + expected.mass)
    slack = FLOAT32_SLACK * (1 + expected.out.abs()) * (expected.mass > 0)  # an empty row is exactly 0
    assert_within(out, expected.out, rounding + slack, "out")
    if lse is not None:
        assert lse.dtype == torch.float32
        assert_within(lse, expected.lse, 2 * FLOAT32_SLACK + 1e-6 * expected.lse.abs(), "lse")


def assert_rounded(actual, expected, name="result"):
    """`actual` is `expected` after a little float32 arithmetic on numbers near 1, and one rounding to its dtype."""
    info = torch.finfo(actual.dtype)
    half_step = info.eps / 2 * torch.exp2(expected.abs().clamp(min=info.smallest_normal).log2().floor())
    assert_within(actual, expected, half_step + 1e-6 * (1 + expected.abs()), name)


def assert_same_bits(actual, expected, name="result"):
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, expected {expected.dtype}"
    actual, expected = bits(actual).to(expected.device), bits(expected)
    if not torch.equal(actual, expected):
        assert_within(actual, expected.double(), 0, f"bits of {name}")
        raise AssertionError(f"{name} differs in bits that float64 cannot hold")
