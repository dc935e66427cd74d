"""Writes a tile's result: to the output, or as pieces for `join`."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import Pointers, Strides, at2, exp, finite
from ...runtime.gluon import barrier
from ..problem import Numbers
from ..results import head_options, normalise, notes, peaks
from .addresses import column_start, is_new, row_pointers, tile_rows
from .softmax import per_row
from .tiles import Tile
from .work_list import ENTRIES, ENTRY


@gluon.jit
def _pieces(tile: Tile, token: gl.tensor, head: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return tile.piece + (token * (C.kv_heads * C.group) + head) * tile.splits


@gluon.jit
def _channels(tile: Tile, exists: gl.tensor, first: gl.tensor, x: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The channels of an accumulator that begins at `first`, and which of its elements are to be written."""
    places = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    channels = first + places
    if C.dv % max(x.shape[1], 64) != 0:
        WIDTH: gl.constexpr = min(x.shape[1], 64)
        column = first + places // WIDTH * WIDTH
        channels = column_start(column, WIDTH, C.dv, tile, C) + places % WIDTH
        channels = gl.max_contiguous(gl.multiple_of(channels, [8, 8]), [1, 8])
        exists &= is_new(channels, column, C.dv, tile, C)
    return channels, exists


@gluon.jit
def _earlier_legs(t: Pointers, n: Numbers, first_row: gl.tensor, like: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Each row's peak, total and accumulator wait in the scratch, after the work list."""
    rows = gl.program_id(0) * C.rows + first_row + gl.arange(0, like.shape[0], like.type.layout)
    kept = (notes(t, n, C) + ENTRIES + (n.batch + 1) * ENTRY).to(gl.pointer_type(gl.float32))
    return kept + rows * (C.value_width + C.value_tail + 2)


@gluon.jit
def weigh_legs(t: Pointers, n: Numbers, tile: Tile, first_row: gl.tensor, ended: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """Returns the factors of this leg's accumulator and of the earlier legs', and `ended` for their sum."""
    peak, total, unit = ended
    kept, resumes = _earlier_legs(t, n, first_row, peak, C), tile.resumes != 0
    old_peak, old_total = gl.load(kept, resumes, -math.inf), gl.load(kept + 1, resumes, 0.0)
    new_peak = gl.maximum(peak, old_peak)
    weight, old_weight = exp(peak - finite(new_peak)), exp(old_peak - finite(new_peak))
    total = gl.fma(old_total, old_weight, total * weight)
    if tile.goes_on != 0:
        barrier()  # all of a row's lanes have read its peak and total
        gl.store(kept, new_peak)
        gl.store(kept + 1, total)
    return unit * weight, old_weight, (new_peak, total, gl.full_like(unit, 1.0))


@gluon.jit
def add_legs(
    t: Pointers, n: Numbers, tile: Tile, first_row: gl.tensor, channel: gl.constexpr, acc: gl.tensor,
    old_weight: gl.tensor, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Adds the tile's earlier legs to this one, which has its factor already, and keeps the sum for the next."""
    kept = per_row(_earlier_legs(t, n, first_row, old_weight, C), acc) + 2 + channel
    channels = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    if tile.resumes != 0:
        acc = gl.fma(gl.load(kept + channels), per_row(old_weight, acc), acc)
    if tile.goes_on != 0:
        gl.store(kept + channels, acc)
    return acc


@gluon.jit
def finish_rows(
    t: Pointers, s: Strides, n: Numbers, tile: Tile, first_row: gl.tensor, ended: gl.tuple, C: gl.constexpr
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
    t: Pointers, tile: Tile, first_row: gl.tensor, channel: gl.tensor, acc: gl.tensor, C: gl.constexpr
) -> None:
    layout: gl.constexpr = acc.type.layout
    token, head, exists = tile_rows(tile, first_row + gl.arange(0, acc.shape[0], gl.SliceLayout(1, layout)), C)
    channels, wanted = _channels(tile, exists[:, None], channel, acc, C)
    gl.store((t.scratch + _pieces(tile, token, head, C) * C.dv)[:, None] + channels, acc, wanted)


@gluon.jit
def write_output(
    t: Pointers, s: Strides, tile: Tile, first_row: gl.tensor, channel: gl.tensor, result: gl.tensor,
    C: gl.constexpr,
) -> None:  # fmt: skip
    rows = first_row + gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))
    pointers, exists = row_pointers(t.out, s.out, tile, rows, C)
    channels, wanted = _channels(tile, exists, channel, result, C)
    gl.store(pointers + channels, result, wanted)
