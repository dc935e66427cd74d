"""Joins the pieces of the sequences that the work list split. A program takes JOIN_ROWS rows, one to a warp.

The portable join cannot serve: plain Triton lays several rows out so that their sums cross warps.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...common import Pointers, Strides, at2, exp, finite, split_rows
from ..problem import Numbers
from ..results import head_options, join_pieces, normalise, notes, read_accs, read_sums
from .work_list import JOIN, JOIN_ROWS, JOINED, JOINS, MOST_JOINS


@gluon.jit
def _join_rows(
    t: Pointers, s: Strides, n: Numbers, rows: gl.tuple, count: gl.tensor, DEPTH: gl.constexpr, WIDTH: gl.constexpr,
    C: gl.constexpr,
) -> None:  # fmt: skip
    q_start, first, row, stop_row = rows  # a sequence's first token and piece, and a range of its (token, head) pairs
    ACROSS: gl.constexpr = min(WIDTH // 4, 32)
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 32 // ACROSS, ACROSS], [JOIN_ROWS, 1, 1], [2, 1, 0])
    packed = row + gl.arange(0, JOIN_ROWS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]
    depths = gl.arange(0, DEPTH, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    token, head = split_rows(packed, C.kv_heads * C.group)
    exists = packed < stop_row
    options = head_options(t, s, n, head, exists, C)
    for column in range(gl.program_id(0) % n.lanes, (C.dv + WIDTH - 1) // WIDTH, n.lanes):
        channels = column * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
        zero = gl.zeros([JOIN_ROWS, 1, 1], gl.float32, layout)
        acc, peak, total = gl.zeros([JOIN_ROWS, 1, WIDTH], gl.float32, layout), zero - math.inf, zero
        for base in range(0, count, DEPTH):
            # Added in int64, the depths become offsets from one address. An address for each of them would spill.
            pieces, present = (first + packed * count + base).to(gl.int64) + depths, exists & (depths < count - base)
            piece_peaks, piece_totals = read_sums(t, n, pieces, present, C)
            accs = read_accs(t, pieces, present, channels, C)
            new_peak = gl.maximum(peak, gl.max(piece_peaks, 1, keep_dims=True))
            decay, weights = exp(peak - finite(new_peak)), exp(piece_peaks - finite(new_peak))
            total = total * decay + gl.sum(piece_totals * weights, 1, keep_dims=True)
            acc = acc * decay + gl.sum(accs * weights, 1, keep_dims=True)
            peak = new_peak

        factor, lse = normalise(options, peak, total)
        result = (acc * factor).to(t.out.dtype.element_ty)
        gl.store(at2(t.out, s.out, q_start + token, head) + channels, result, exists & (channels < C.dv))
        if t.lse is not None:
            gl.store(at2(t.lse, s.lse, q_start + token, head), lse, exists & (column == 0))


@gluon.jit
def join_work(t: Pointers, s: Strides, n: Numbers, C: gl.constexpr) -> None:
    gdc_launch_dependents()
    gdc_wait()
    header = notes(t, n, C)
    in_every_warp: gl.constexpr = gl.BlockedLayout([MOST_JOINS // 32], [32], [JOIN_ROWS], [0])
    joins = gl.arange(0, MOST_JOINS, in_every_warp)
    batches, stops = gl.load(header + JOINED), gl.load(header + JOINS + joins * JOIN)
    last = gl.min(gl.where(stops == batches, joins, MOST_JOINS), 0)  # the joins after this one were never written
    for batch in range(gl.program_id(0) // n.lanes, batches, gl.num_programs(0) // n.lanes):
        join = header + JOINS + gl.sum(((joins < last) & (stops <= batch)).to(gl.int32), 0) * JOIN
        stop_batch, q_start, first_piece = gl.load(join), gl.load(join + 1), gl.load(join + 2)
        splits, rows = gl.load(join + 3), gl.load(join + 4)
        row = (batch - stop_batch + gl.cdiv(rows, JOIN_ROWS)) * JOIN_ROWS
        join_pieces(t, s, n, (q_start, first_piece, row, rows), splits, _join_rows, C)
