"""Writes a tile's result: to the output, or as pieces, which a program of one warp then joins."""

import math

import triton
import triton.language as tl

from ...common import Pointers, Strides, at2, exp, finite
from ..problem import Numbers
from ..results import head_options, normalise, peaks, read_accs, read_sums
from .parts import part_channels
from .softmax import Partial, Rows


@triton.jit
def write_rows(t: Pointers, s: Strides, rows: Rows, options: tl.tuple, partial: Partial, C: tl.constexpr) -> None:
    factor, lse = normalise(options, partial.peak, partial.total)
    out = at2(t.out, s.out, rows.token, rows.head)
    for i in tl.static_range(C.value_parts.count):
        pointers, mask = part_channels(out, rows.exists, C.value_parts.each[i])
        tl.store(pointers, (partial.acc[i] * factor[:, None]).to(t.out.dtype.element_ty), mask)
    if t.lse is not None:
        tl.store(at2(t.lse, s.lse, rows.token, rows.head), lse, rows.exists)


@triton.jit
def write_pieces(
    t: Pointers, n: Numbers, pieces: tl.tensor, exists: tl.tensor, partial: Partial, C: tl.constexpr
) -> None:
    for i in tl.static_range(C.value_parts.count):
        pointers, mask = part_channels(t.scratch + pieces.to(tl.int64) * C.dv, exists, C.value_parts.each[i])
        tl.store(pointers, partial.acc[i], mask)
    tl.store(peaks(t, n, C) + pieces, partial.peak, exists)
    tl.store(peaks(t, n, C) + n.pieces + pieces, partial.total, exists)


@triton.jit
def join_row(
    t: Pointers, s: Strides, n: Numbers, row: tl.tuple, count: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """The JOIN_WITH of a program of one warp."""
    token, head, first, lanes = row
    options = head_options(t, s, n, head, True, C)
    for column in range(tl.program_id(0) % lanes, (C.dv + WIDTH - 1) // WIDTH, lanes):
        channels = column * WIDTH + tl.arange(0, WIDTH)
        acc, peak, total = tl.zeros([WIDTH], tl.float32), tl.cast(-math.inf, tl.float32), tl.cast(0.0, tl.float32)
        for base in range(0, count, DEPTH):
            pieces, exists = first + base + tl.arange(0, DEPTH), base + tl.arange(0, DEPTH) < count
            piece_peaks, piece_totals = read_sums(t, n, pieces, exists, C)
            accs = read_accs(t, pieces[:, None], exists[:, None], channels[None, :], C)
            new_peak = tl.maximum(peak, tl.max(piece_peaks))
            decay, weights = exp(peak - finite(new_peak)), exp(piece_peaks - finite(new_peak))
            total = total * decay + tl.sum(piece_totals * weights)
            acc = acc * decay + tl.sum(accs * weights[:, None], 0)
            peak = new_peak

        factor, lse = normalise(options, peak, total)
        tl.store(at2(t.out, s.out, token, head) + channels, (acc * factor).to(t.out.dtype.element_ty), channels < C.dv)
        if t.lse is not None:
            tl.store(at2(t.lse, s.lse, token, head), lse, column == 0)
