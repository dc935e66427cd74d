"""Turns partial attention into output: at once, or by way of pieces in the scratch where a context was split.

The scratch holds `n.pieces` accumulators of Dv floats, then as many peaks, then as many totals. Sinks and `v_scale`
enter only when a row is normalised, which happens once.
"""

import math

import triton
import triton.language as tl

from npu_paged_ops.backends.cuda._common import at, at2
from npu_paged_ops.backends.cuda._softmax import Partial, Rows, exp, finite, part_channels


@triton.jit
def _normalise(
    t: tl.tuple, s: tl.tuple, n: tl.tuple, head: tl.tensor, exists: tl.tensor, peak: tl.tensor, total: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The accumulator's factor, and the LSE."""
    factor = tl.cast(n.value_factor, tl.float32)
    if t.v_scale is not None:
        factor *= tl.load(at(t.v_scale, s.v_scale, head // C.group), exists, 0.0)
    if t.sinks is not None:
        sink = tl.load(at(t.sinks, s.sinks, head), exists, 0.0)
        new_peak = tl.maximum(peak, sink)
        decay = exp(peak - finite(new_peak))
        total = total * decay + exp(sink - finite(new_peak))
        factor, peak = factor * decay, new_peak
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return tl.where(empty, 0.0, factor / total), peak + tl.log(total)


@triton.jit
def write_rows(t: tl.tuple, s: tl.tuple, n: tl.tuple, rows: Rows, partial: Partial, C: tl.constexpr) -> None:
    factor, lse = _normalise(t, s, n, rows.head, rows.exists, partial.peak, partial.total, C)
    out = at2(t.out, s.out, rows.token, rows.head)
    for i in tl.static_range(C.value_parts.count):
        pointers, mask = part_channels(out, rows.exists, C.value_parts.each[i])
        tl.store(pointers, (partial.acc[i] * factor[:, None]).to(t.out.dtype.element_ty), mask)
    if t.lse is not None:
        tl.store(at2(t.lse, s.lse, rows.token, rows.head), lse, rows.exists)


@triton.jit
def peaks(t: tl.tuple, n: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return t.scratch + n.pieces.to(tl.int64) * C.dv


@triton.jit
def write_pieces(
    t: tl.tuple, n: tl.tuple, pieces: tl.tensor, exists: tl.tensor, partial: Partial, C: tl.constexpr
) -> None:
    for i in tl.static_range(C.value_parts.count):
        pointers, mask = part_channels(t.scratch + pieces.to(tl.int64) * C.dv, exists, C.value_parts.each[i])
        tl.store(pointers, partial.acc[i], mask)
    tl.store(peaks(t, n, C) + pieces, partial.peak, exists)
    tl.store(peaks(t, n, C) + n.pieces + pieces, partial.total, exists)


@triton.jit
def join_pieces(
    t: tl.tuple, s: tl.tuple, n: tl.tuple, token: tl.tensor, head: tl.tensor, first: tl.tensor, count: tl.tensor,
    lane: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one row from the pieces first..first+count-1, in which `n.lanes` one-warp programs divide the channels.

    A warp holds 2048 values. Its steps wait on memory, so their shape follows the count.
    """
    if count <= 4:
        _join(t, s, n, token, head, first, count, lane, 4, min(512, C.dv_padded), C)
    else:
        _join(t, s, n, token, head, first, count, lane, C.join_depth, min(2048 // C.join_depth, C.dv_padded), C)


@triton.jit
def _join(
    t: tl.tuple, s: tl.tuple, n: tl.tuple, token: tl.tensor, head: tl.tensor, first: tl.tensor, count: tl.tensor,
    lane: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    for column in range(lane, (C.dv + WIDTH - 1) // WIDTH, n.lanes):
        channels = column * WIDTH + tl.arange(0, WIDTH)
        peak, total = tl.cast(-math.inf, tl.float32), tl.cast(0.0, tl.float32)
        acc = tl.zeros([WIDTH], tl.float32)
        for base in range(0, count, DEPTH):
            exists = base + tl.arange(0, DEPTH) < count
            pieces = first + base + tl.arange(0, DEPTH)
            piece_peaks = tl.load(peaks(t, n, C) + pieces, exists, -math.inf)
            piece_totals = tl.load(peaks(t, n, C) + n.pieces + pieces, exists, 0.0)
            piece_accs = t.scratch + pieces.to(tl.int64)[:, None] * C.dv + channels[None, :]
            accs = tl.load(piece_accs, exists[:, None] & (channels < C.dv)[None, :], 0.0)
            new_peak = tl.maximum(peak, tl.max(piece_peaks))
            decay, weights = exp(peak - finite(new_peak)), exp(piece_peaks - finite(new_peak))
            total = total * decay + tl.sum(piece_totals * weights)
            acc = acc * decay + tl.sum(accs * weights[:, None], 0)
            peak = new_peak

        factor, lse = _normalise(t, s, n, head, True, peak, total, C)
        tl.store(at2(t.out, s.out, token, head) + channels, (acc * factor).to(t.out.dtype.element_ty), channels < C.dv)
        if t.lse is not None:
            tl.store(at2(t.lse, s.lse, token, head), lse, column == 0)
