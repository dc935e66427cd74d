"""The online softmax, which prefill, decode and MLA share.

A program holds `C.rows` queries of one sequence and one KV head: the rows of both matrix products. A head's channels
are cut into parts, and MLA's rope is one more.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...common import LOG2E, Pointers, Strides, at, at2, finite, float16_range
from ..problem import Numbers
from ..visibility import visible
from .loaders import Source, load_tile, look_ahead
from .parts import load_parts
from .tree import Tree, shown_by


class Rows(NamedTuple):
    source: Source
    token: tl.tensor  # [rows], of the packed queries
    head: tl.tensor  # [rows]
    position: tl.tensor  # [rows], in the sequence
    exists: tl.tensor  # [rows]
    lo: tl.tensor  # [rows], of `visible_within`; only a call with key ranges reads these two
    hi: tl.tensor
    tree: Tree  # without a tree mask, anything


class Queries(NamedTuple):
    parts: tl.tuple
    factor: tl.tensor  # [rows], of the scores
    of_latent: tl.tensor  # [rows]; with `C.two_factors`, each of MLA's products has one more of its own
    of_rope: tl.tensor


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
def _meeting(q: tl.tuple, cache: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The queries' parts in the dtype in which they meet that cache, and the factor that undoes the change."""
    down = tl.full([C.rows], 1.0, tl.float32)
    if cache.dtype.element_ty == tl.float8e4nv and q[0].dtype == tl.bfloat16:
        largest = tl.zeros([C.rows], tl.float32)
        for i in tl.static_range(len(q)):
            largest = tl.maximum(largest, tl.max(tl.abs(q[i].to(tl.float32)), 1))
        up, down = float16_range(largest)
        narrowed: tl.tuple = ()
        for i in tl.static_range(len(q)):
            narrowed += ((q[i].to(tl.float32) * up[:, None]).to(tl.float16),)
        q = narrowed
    return q, down


@triton.jit
def _meeting_in_mla(t: Pointers, n: Numbers, q: tl.tuple, cache: tl.tensor, C: tl.constexpr) -> tl.tuple:
    q, down = _meeting(q, cache, C)
    if cache.dtype.element_ty == tl.float8e4nv:
        if t.float8_scale is not None:
            down *= tl.load(t.float8_scale).to(tl.float32)
        elif C.float8_number:
            down *= n.float8_scale
    return q, down


@triton.jit
def _load_queries(t: Pointers, s: Strides, n: Numbers, rows: Rows, C: tl.constexpr) -> Queries:
    q = load_parts(at2(t.query, s.query, rows.token, rows.head), rows.exists, C.key)
    rope: tl.tuple = ()
    if t.q_rope is not None:
        rope = load_parts(at2(t.q_rope, s.q_rope, rows.token, rows.head), rows.exists, C.rope)
    factor = tl.full([C.rows], n.score_factor, tl.float32)
    if t.k_scale is not None:
        factor *= tl.load(at(t.k_scale, s.k_scale, rows.source.kv_head)).to(tl.float32)

    of_latent, of_rope = tl.full([C.rows], 1.0, tl.float32), tl.full([C.rows], 1.0, tl.float32)
    if C.two_factors:
        if t.scale_cache is None:
            q, of_latent = _meeting_in_mla(t, n, q, t.key_cache, C)
        if C.rope.count > 0:
            rope, of_rope = _meeting_in_mla(t, n, rope, t.rope_cache, C)
    elif t.value_cache is not None:
        q, down = _meeting(q, t.key_cache, C)
        factor *= down
    return Queries(q + rope, factor, of_latent, of_rope)


@triton.jit
def _products(q: tl.tuple, k: tl.tuple, FIRST: tl.constexpr, STOP: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    scores = tl.zeros([C.rows, C.keys], tl.float32)
    for i in tl.static_range(FIRST, STOP):
        scores = tl.dot(q[i], tl.trans(k[i].to(q[i].dtype)), scores, input_precision="ieee")
    return scores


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
    t: Pointers, n: Numbers, scores: tl.tensor, rows: Rows, start: tl.tensor, span: Keys, owned: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    within = tl.arange(0, C.keys)[None, :]
    if t.indices is not None:
        seen = owned[None, :]
    elif C.one_query:  # the span is what it sees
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
    t: Pointers, s: Strides, n: Numbers, q: Queries, rows: Rows, span: Keys, low: tl.tensor, high: tl.tensor,
    state: tl.tuple, MASKED: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds the KV tiles that start in low..high-1 to `state`. Unless MASKED, every row must see all their keys."""
    acc, peak, weights = state
    to_log2 = q.factor * LOG2E if C.folded else tl.full([C.rows], LOG2E, tl.float32)
    ahead = look_ahead(t, s, n, rows.source, low, span.stop, C)

    for step in tl.range(low, high, C.keys, num_stages=C.stages):
        start = tl.cast(step, tl.int32)
        keys = start + tl.arange(0, C.keys)
        owned = keys < span.stop if MASKED else tl.full([C.keys], True, tl.int1)
        if MASKED and C.windowed and C.aligned:
            owned &= keys >= span.oldest
        k, v, owned, ahead = load_tile(t, s, n, rows.source, ahead, start, span.stop, owned, C)

        if C.two_factors:
            scores = _products(q.parts, k, 0, C.key.count, C) * q.of_latent[:, None]
            scores += _products(q.parts, k, C.key.count, len(k), C) * q.of_rope[:, None]
        else:
            scores = _products(q.parts, k, 0, len(k), C)
        if not C.folded:
            scores = _adjust(t, s, n, _rounded_product(scores, q.factor[:, None]), rows, keys, owned, C)
        if MASKED:
            scores = _mask(t, n, scores, rows, start, span, owned, C)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2((peak - finite(new_peak)) * to_log2)[:, None]
        p = tl.exp2(tl.fma(scores - finite(new_peak)[:, None], to_log2[:, None], C.boost))
        peak = new_peak
        weights = weights * decay + (p if C.late_sum else tl.sum(p, 1)[:, None])

        updated: tl.tuple = ()
        for i in tl.static_range(C.value_parts.count):
            values = v[i]
            if values.dtype == tl.float8e4nv:
                values = values.to(tl.float32 if q.parts[0].dtype == tl.float32 else tl.float16)
            if C.adds_apart:
                updated += (tl.fma(acc[i], decay, tl.dot(p.to(values.dtype), values)),)
            else:
                updated += (tl.dot(p.to(values.dtype), values, acc[i] * decay, input_precision="ieee"),)
        acc = updated
    return acc, peak, weights


@triton.jit
def attend(t: Pointers, s: Strides, n: Numbers, rows: Rows, span: Keys, C: tl.constexpr) -> Partial:
    q = _load_queries(t, s, n, rows, C)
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
            state = _steps(t, s, n, q, rows, span, span.start, low, state, True, C)
        high = tl.maximum(tl.minimum(span.clear_stop, span.stop) // C.keys * C.keys, low)
        state = _steps(t, s, n, q, rows, span, low, high, state, False, C)
        low = high
    acc, peak, weights = _steps(t, s, n, q, rows, span, low, span.stop, state, True, C)
    plain: tl.tuple = ()
    for i in tl.static_range(C.value_parts.count):
        plain += (acc[i] * 2.0**-C.boost,)
    return Partial(plain, _rounded_product(peak, q.factor) if C.folded else peak, tl.sum(weights, 1) * 2.0**-C.boost)
