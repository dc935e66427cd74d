"""Writes a tile's result: to the output, or as pieces for `join`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import Pointers, Strides, at2
from ..problem import Numbers
from ..results import head_options, normalise, peaks
from .tiles import ROWS, Tile, tile_pointers, tile_rows


@gluon.jit
def _pieces(tile: Tile, token: gl.tensor, head: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return tile.piece + (token * (C.kv_heads * C.group) + head) * tile.splits


@gluon.jit
def _within_head(exists: gl.tensor, channel: gl.tensor, x: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Which elements of x, whose channels begin at `channel`, are not padding."""
    if C.dv % x.shape[1] != 0:
        exists &= channel + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :] < C.dv
    return exists


@gluon.jit
def finish_rows(
    t: Pointers, s: Strides, n: Numbers, tile: Tile, first_row: gl.constexpr, ended: gl.tuple, C: gl.constexpr
) -> gl.tensor:
    """Writes the rows' LSE, or their pieces' peaks and totals. Returns the accumulator's factor."""
    peak, total, unit = ended
    token, head, exists = tile_rows(tile, first_row + gl.arange(0, ROWS, peak.type.layout), C)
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
    token, head, exists = tile_rows(tile, first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout)), C)
    channels = channel + gl.arange(0, acc.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = (t.scratch + _pieces(tile, token, head, C) * C.dv)[:, None] + channels
    gl.store(pointers, acc, _within_head(exists[:, None], channel, acc, C))


@gluon.jit
def write_output(
    t: Pointers, s: Strides, tile: Tile, first_row: gl.constexpr, channel: gl.tensor, result: gl.tensor,
    C: gl.constexpr,
) -> None:  # fmt: skip
    layout: gl.constexpr = result.type.layout
    pointers, exists = tile_pointers(t.out + channel, s.out, tile, first_row, result.shape[1], layout, C)
    gl.store(pointers, result, _within_head(exists, channel, result, C))
