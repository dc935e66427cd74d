"""Writes a tile's result: to the output, or as pieces for `join`."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import Pointers, Strides, at2, exp, finite
from ...runtime.gluon import barrier
from ..problem import Numbers
from ..results import head_options, normalise, notes, peaks
from .addresses import column_start, is_new, row_pointers, tile_rows
from .softmax import per_row, scaled
from .tiles import ROWS, Tile
from .work_list import ENTRIES, ENTRY


@gluon.jit
def _pieces(tile: Tile, token: gl.tensor, head: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return tile.piece + (token * (C.kv_heads * C.group) + head) * tile.splits


@gluon.jit
def _channels(tile: Tile, exists: gl.tensor, first: gl.tensor, x: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The channels of an accumulator that begins at `first`, and which of its elements are to be written."""
    places = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    channels = first + places
    if C.dv % x.shape[1] != 0:
        WIDTH: gl.constexpr = min(x.shape[1], 64)
        column = first + places // WIDTH * WIDTH
        channels = column_start(column, WIDTH, C.dv, tile, C) + places % WIDTH
        channels = gl.max_contiguous(gl.multiple_of(channels, [8, 8]), [1, 8])
        exists &= is_new(channels, column, C.dv, tile, C)
    return channels, exists


@gluon.jit
def _earlier_legs(t: Pointers, n: Numbers, C: gl.constexpr) -> gl.tensor:
    """Their sums wait in the scratch, after the work list."""
    return (notes(t, n, C) + ENTRIES + (n.batch + 1) * ENTRY).to(gl.pointer_type(gl.float32))


@gluon.jit
def join_legs(
    t: Pointers, n: Numbers, tile: Tile, first_row: gl.constexpr, accs: gl.tuple, ended: gl.tuple, C: gl.constexpr
) -> gl.tuple:
    """Adds the tile's earlier legs to this one, and keeps the sum for the next."""
    peak, total, unit = ended
    rows = gl.program_id(0) * C.rows + first_row + gl.arange(0, ROWS, peak.type.layout)
    kept = _earlier_legs(t, n, C)
    kept += rows * (C.value_width + C.value_tail + 2)
    resumes = tile.resumes != 0
    old_peak, old_total = gl.load(kept, resumes, -math.inf), gl.load(kept + 1, resumes, 0.0)
    new_peak = gl.maximum(peak, old_peak)
    weight, old_weight = exp(peak - finite(new_peak)), exp(old_peak - finite(new_peak))
    accs, total = scaled(accs, unit * weight), gl.fma(old_total, old_weight, total * weight)
    joined: gl.tuple = ()
    for i in gl.static_range(len(accs)):
        acc = accs[i]
        channels = i * C.value_width + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
        if resumes:
            acc = gl.fma(gl.load(per_row(kept, acc) + 2 + channels), per_row(old_weight, acc), acc)
        if tile.goes_on != 0:
            gl.store(per_row(kept, acc) + 2 + channels, acc)
        joined += (acc,)
    if tile.goes_on != 0:
        barrier()  # a row's four lanes have read its peak and total
        gl.store(kept, new_peak)
        gl.store(kept + 1, total)
    return joined, (new_peak, total, gl.full_like(unit, 1.0))


@gluon.jit
def end_leg(
    t: Pointers, n: Numbers, acc: gl.tensor, decay: gl.tensor, channel: gl.constexpr, resumes: gl.tensor,
    goes_on: gl.tensor, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """`join_legs` for MLA, whose softmax runs on through them. `decay` is the product of its factors in this leg."""
    layout: gl.constexpr = acc.type.layout
    rows = gl.program_id(0) * C.rows + gl.arange(0, C.rows, gl.SliceLayout(1, layout))[:, None]
    kept = _earlier_legs(t, n, C)
    kept = kept + rows * C.dv + channel + gl.arange(0, acc.shape[1], gl.SliceLayout(0, layout))[None, :]
    acc = gl.fma(gl.load(kept, resumes, 0.0), per_row(decay, acc), acc)
    gl.store(kept, acc, goes_on)
    return gl.where(goes_on, 0.0, acc)


@gluon.jit
def finish_rows(
    t: Pointers, s: Strides, n: Numbers, tile: Tile, first_row: gl.constexpr, ended: gl.tuple, C: gl.constexpr
) -> gl.tensor:
    """Writes the rows' LSE, or their pieces' peaks and totals. Returns the accumulator's factor."""
    peak, total, unit = ended
    token, head, exists = tile_rows(tile, first_row + gl.arange(0, peak.shape[0], peak.type.layout), C)
    if tile.splits > 1:
        pieces = peaks(t, n, C) + _pieces(tile, token, head, C)
        gl.store(pieces, peak, exists)
        gl.store(pieces + n.pieces, total, exists)
    else:
        factor, lse = normalise(head_options(t, s, n, head, exists, C), peak, total)
        unit *= factor
        if t.lse is not None:
            gl.store(at2(t.lse, s.lse, tile.q_start + token, head), lse, exists)
    return unit


@gluon.jit
def write_piece(
    t: Pointers, tile: Tile, first_row: gl.constexpr, channel: gl.tensor, acc: gl.tensor, C: gl.constexpr
) -> None:
    layout: gl.constexpr = acc.type.layout
    token, head, exists = tile_rows(tile, first_row + gl.arange(0, acc.shape[0], gl.SliceLayout(1, layout)), C)
    channels, wanted = _channels(tile, exists[:, None], channel, acc, C)
    gl.store((t.scratch + _pieces(tile, token, head, C) * C.dv)[:, None] + channels, acc, wanted)


@gluon.jit
def write_output(
    t: Pointers, s: Strides, tile: Tile, first_row: gl.constexpr, channel: gl.tensor, result: gl.tensor,
    C: gl.constexpr,
) -> None:  # fmt: skip
    rows = first_row + gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))
    pointers, exists = row_pointers(t.out, s.out, tile, rows, C)
    channels, wanted = _channels(tile, exists, channel, result, C)
    gl.store(pointers + channels, result, wanted)
