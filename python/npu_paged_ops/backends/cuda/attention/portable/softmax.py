"""The online softmax over a paged cache or unpaged keys, which prefill, decode and MLA share.

A program holds `C.rows` queries of one sequence and one KV head: the rows of both matrix products. A head's channels
are cut into parts whose widths are powers of two, so that 576 costs 512 + 64 and not 1024. MLA's rope is one more part.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...common import LOG2E, Pointers, Strides, at, at2, at3, finite
from ..problem import Numbers, first_key_row
from ..visibility import visible
from .tree import Tree, shown_by


class Rows(NamedTuple):
    seq: tl.tensor
    kv_head: tl.tensor
    token: tl.tensor  # [rows], of the packed queries
    head: tl.tensor  # [rows]
    position: tl.tensor  # [rows], in the sequence
    exists: tl.tensor  # [rows]
    lo: tl.tensor  # [rows], of `visible_within`; only a call with key ranges reads these two
    hi: tl.tensor
    tree: Tree  # without a tree mask, anything


class Keys(NamedTuple):
    start: tl.tensor  # of the first KV tile; a multiple of `C.keys` if `C.aligned`
    oldest: tl.tensor  # only oldest..stop-1 are read: the rest of a page may hold NaN, and 0 * NaN is NaN
    stop: tl.tensor
    clear_start: tl.tensor  # every row sees clear_start..clear_stop-1
    clear_stop: tl.tensor


class Partial(NamedTuple):
    """Attention over some of the keys, not yet normalised."""

    acc: tl.tuple  # of [rows, width], one for each part of V: the sum of exp(score - peak) * v
    peak: tl.tensor  # [rows]; -inf where no key is visible
    total: tl.tensor  # [rows]: the sum of exp(score - peak)


@triton.jit
def _rounded_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """A plain product would be fused into the subtraction of its own maximum, and leave its rounding error there."""
    return tl.fma(x, y, 0.0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The quotient cancels near 0, and the cap multiplies its error; there the series is exact to float32."""
    y = x * x
    series = x + x * y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835))))
    return tl.where(y < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def part_channels(rows: tl.tensor, live: tl.tensor, PART: tl.constexpr) -> tl.tuple:
    """Pointers to a part's channels in each of `rows`, and which of them exist."""
    channels = PART.start + tl.arange(0, PART.width)[None, :]
    mask = live[:, None]
    if PART.start + PART.width > PART.stop:
        mask = mask & (channels < PART.stop)
    return rows[:, None] + channels, mask


@triton.jit
def _load_parts(rows: tl.tensor, live: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for i in tl.static_range(PARTS.count):
        pointers, mask = part_channels(rows, live, PARTS.each[i])
        parts += (tl.load(pointers, mask, 0.0),)
    return parts


@triton.jit
def _load_queries(t: Pointers, s: Strides, n: Numbers, rows: Rows, C: tl.constexpr) -> tl.tuple:
    """The queries' parts, and the factor of each row's scores."""
    q = _load_parts(at2(t.query, s.query, rows.token, rows.head), rows.exists, C.key)
    if t.q_rope is not None:
        q += _load_parts(at2(t.q_rope, s.q_rope, rows.token, rows.head), rows.exists, C.rope)
    factor = tl.full([C.rows], n.score_factor, tl.float32)
    if t.k_scale is not None:
        factor *= tl.load(at(t.k_scale, s.k_scale, rows.kv_head)).to(tl.float32)

    if t.key is None and t.key_cache.dtype.element_ty == tl.float8e4nv and t.query.dtype.element_ty == tl.bfloat16:
        # float8 widens to float16 in one instruction and to bfloat16 in three, so the queries go to float16 instead.
        # A power of two first brings each row's largest value to 2^14, which loses nothing that could matter.
        largest = tl.zeros([C.rows], tl.float32)
        for i in tl.static_range(C.key.count):
            largest = tl.maximum(largest, tl.max(tl.abs(q[i].to(tl.float32)), 1))
        exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64)
        up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
        narrowed: tl.tuple = ()
        for i in tl.static_range(C.key.count):
            narrowed += ((q[i].to(tl.float32) * up[:, None]).to(tl.float16),)
        q = narrowed
        factor *= ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    return q, factor


@triton.jit
def _page_places(start: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For the KV tile at `start`: its column or columns of the block table, and each key's row in its page."""
    start, within = start.to(tl.uint32), tl.arange(0, C.keys).to(tl.uint32)
    if C.aligned and C.page % C.keys == 0:
        columns, page_rows = start // C.page, start % C.page + within
    elif C.aligned and C.keys % C.page == 0:
        columns, page_rows = start // C.page + within // C.page, within % C.page
    else:
        columns, page_rows = (start + within) // C.page, (start + within) % C.page
    return columns, page_rows


@triton.jit
def _block_ids(
    table: tl.tensor, strides: tl.tuple, seq: tl.tensor, start: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Their low words. An id that is narrowed after its load makes Triton give up pipelining the whole loop."""
    columns, _ = _page_places(start, C)
    ids = (at(table, strides, seq) + columns.to(tl.int64) * strides[1]).to(tl.pointer_type(tl.uint32))
    return tl.load(ids, columns * C.page < stop.to(tl.uint32), 0)


@triton.jit
def _load_pages(
    t: Pointers, s: Strides, k_blocks: tl.tensor, v_blocks: tl.tensor, page_rows: tl.tensor, kv_head: tl.tensor,
    owned: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The parts of a KV tile's K, and of its V."""
    k = _load_parts(at3(t.key_cache, s.key_cache, k_blocks, page_rows, kv_head), owned, C.key)
    if t.rope_cache is not None:
        v = k
        k += _load_parts(at3(t.rope_cache, s.rope_cache, k_blocks, page_rows, kv_head), owned, C.rope)
    else:
        v = _load_parts(at3(t.value_cache, s.value_cache, v_blocks, page_rows, kv_head), owned, C.value_parts)
    return k, v


@triton.jit
def _adjust(
    t: Pointers, s: Strides, n: Numbers, scores: tl.tensor, rows: Rows, keys: tl.tensor, owned: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if C.capped:
        scores = _rounded_product(_tanh(scores * (1 / n.softcap)), n.softcap)
    if t.alibi_slopes is not None:
        slopes = tl.load(at(t.alibi_slopes, s.alibi_slopes, rows.head), rows.exists, 0.0).to(tl.float32)
        scores -= slopes[:, None] * tl.abs(rows.position[:, None] - keys[None, :]).to(tl.float32)
    if t.bias is not None:
        bias = at2(t.bias, s.bias, rows.token, rows.head)[:, None] + keys[None, :]
        scores += tl.load(bias, rows.exists[:, None] & owned[None, :], 0.0).to(tl.float32)
    return scores


@triton.jit
def _mask(
    t: Pointers, n: Numbers, scores: tl.tensor, rows: Rows, start: tl.tensor, span: Keys, C: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, C.keys)[None, :]
    if C.one_query:  # the span is what it sees
        seen = within < span.stop - start
    elif t.key_ranges is not None:
        seen = (within >= (rows.lo - start)[:, None]) & (within < (rows.hi - start)[:, None])
    else:
        lo, hi = visible(n, (rows.position - start)[:, None], span.stop - start, C)
        seen = (within >= lo) & (within < hi) if C.windowed else within < hi
    if t.tree_mask is not None:
        seen &= shown_by(rows.tree, start, C.keys)
    return tl.where(seen, scores, -math.inf)


@triton.jit
def _steps(
    t: Pointers, s: Strides, n: Numbers, q: tl.tuple, factor: tl.tensor, rows: Rows, span: Keys, low: tl.tensor,
    high: tl.tensor, state: tl.tuple, MASKED: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds the KV tiles that start in low..high-1 to `state`. Unless MASKED, every row must see all their keys."""
    acc, peak, weights = state
    to_log2 = factor * LOG2E if C.folded else tl.full([C.rows], LOG2E, tl.float32)
    if t.key is not None:
        first_row = first_key_row(t, s, n, rows.seq)
    else:  # ids are carried from the step before: loaded in their own, they would take half of the pipeline's stages
        next_k_ids = _block_ids(t.block_table, s.block_table, rows.seq, low, span.stop, C)
        next_v_ids = next_k_ids
    if t.value_block_table is not None:
        next_v_ids = _block_ids(t.value_block_table, s.value_block_table, rows.seq, low, span.stop, C)

    for step in tl.range(low, high, C.keys, num_stages=C.stages):
        start = tl.cast(step, tl.int32)
        keys = start + tl.arange(0, C.keys)
        owned = keys < span.stop if MASKED else tl.full([C.keys], True, tl.int1)
        if MASKED and C.windowed and C.aligned:
            owned &= keys >= span.oldest
        if t.key is not None:
            k = _load_parts(at2(t.key, s.key, first_row + keys, rows.kv_head), owned, C.key)
            v = _load_parts(at2(t.value, s.value, first_row + keys, rows.kv_head), owned, C.value_parts)
        else:
            k_blocks = tl.minimum(next_k_ids, n.last_key_block.to(tl.uint32))
            v_blocks, after = k_blocks, start + C.keys
            next_k_ids = _block_ids(t.block_table, s.block_table, rows.seq, after, span.stop, C)
            if t.value_block_table is not None:
                v_blocks = tl.minimum(next_v_ids, n.last_value_block.to(tl.uint32))
                next_v_ids = _block_ids(t.value_block_table, s.value_block_table, rows.seq, after, span.stop, C)
            k, v = _load_pages(t, s, k_blocks, v_blocks, _page_places(start, C)[1], rows.kv_head, owned, C)

        scores = tl.zeros([C.rows, C.keys], tl.float32)
        for i in tl.static_range(C.key.count + C.rope.count):
            scores = tl.dot(q[i], tl.trans(k[i].to(q[i].dtype)), scores, input_precision="ieee")
        if not C.folded:
            scores = _adjust(t, s, n, _rounded_product(scores, factor[:, None]), rows, keys, owned, C)
        if MASKED:
            scores = _mask(t, n, scores, rows, start, span, C)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2((peak - finite(new_peak)) * to_log2)[:, None]
        p = tl.exp2(tl.fma(scores - finite(new_peak)[:, None], to_log2[:, None], C.boost))
        peak = new_peak
        weights = weights * decay + (p if C.late_sum else tl.sum(p, 1)[:, None])

        updated: tl.tuple = ()
        for i in tl.static_range(C.value_parts.count):
            values = v[i]
            if values.dtype == tl.float8e4nv:
                values = values.to(tl.float32 if q[0].dtype == tl.float32 else tl.float16)
            if C.adds_apart:
                updated += (tl.fma(acc[i], decay, tl.dot(p.to(values.dtype), values)),)
            else:
                updated += (tl.dot(p.to(values.dtype), values, acc[i] * decay, input_precision="ieee"),)
        acc = updated
    return acc, peak, weights


@triton.jit
def attend(t: Pointers, s: Strides, n: Numbers, rows: Rows, span: Keys, C: tl.constexpr) -> Partial:
    q, factor = _load_queries(t, s, n, rows, C)
    acc: tl.tuple = ()
    for i in tl.static_range(C.value_parts.count):
        acc += (tl.zeros([C.rows, C.value_parts.each[i].width], tl.float32),)
    # Where several warps share a row, its weights are summed after the loop. That saves them a meeting in each step.
    weights = tl.zeros([C.rows, C.keys if C.late_sum else 1], tl.float32)
    state = acc, tl.full([C.rows], -math.inf, tl.float32), weights

    low = span.start
    if C.peeled:
        if C.windowed:
            low = tl.minimum(tl.maximum(tl.cdiv(span.clear_start, C.keys) * C.keys, span.start), span.stop)
            state = _steps(t, s, n, q, factor, rows, span, span.start, low, state, True, C)
        high = tl.maximum(tl.minimum(span.clear_stop, span.stop) // C.keys * C.keys, low)
        state = _steps(t, s, n, q, factor, rows, span, low, high, state, False, C)
        low = high
    acc, peak, weights = _steps(t, s, n, q, factor, rows, span, low, span.stop, state, True, C)
    plain: tl.tuple = ()
    for i in tl.static_range(C.value_parts.count):
        plain += (acc[i] * 2.0**-C.boost,)
    return Partial(plain, _rounded_product(peak, factor) if C.folded else peak, tl.sum(weights, 1) * 2.0**-C.boost)
