"""Sparse MLA: split-KV in which each query has tiles of its own, and the keys are the places of its list."""

import triton
import triton.language as tl

from ...common import Pointers, Strides, at2, begin
from ..problem import Numbers
from .loaders import Source
from .sequences import find_query
from .softmax import Keys, Rows
from .split_kv import Cut, attend_piece, note_pieces

_SCAN = tl.constexpr(2048)  # entries in a step


@triton.jit
def _used_places(t: Pointers, s: Strides, n: Numbers, token: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A query that sees fewer keys than its list holds is likely to have it padded. That tail costs no steps."""
    stop = n.list_size
    if position + 1 < stop:
        stops = tl.zeros([_SCAN], tl.int32)
        for base in range(0, n.list_size, _SCAN):
            places = tl.cast(base, tl.int32) + tl.arange(0, _SCAN)
            entries = tl.load(at2(t.indices, s.indices, token, places), places < n.list_size, 0).to(tl.int64)
            stops = tl.where((places < n.list_size) & (entries >= 0) & (entries <= position), places + 1, stops)
        stop = tl.max(stops)
    return stop


@triton.jit
def attend_lists(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """Neighbouring programs take the bands of one query's heads, so that they share its keys in L2."""
    begin(C)
    BANDS: tl.constexpr = (C.group + C.rows - 1) // C.rows
    piece, tile = tl.program_id(0) // n.tiles, tl.program_id(0) % n.tiles
    token, heads = tile // BANDS, tile % BANDS * C.rows + tl.arange(0, C.rows)
    seq, position, _ = find_query(t, s, n, token, C)
    stop = _used_places(t, s, n, token, position)
    size = tl.maximum(tl.cdiv(stop, n.most_pieces * C.keys), C.least_steps) * C.keys
    count = tl.maximum(tl.cdiv(stop, size), 1)
    if piece < count:
        zero, zeros = token * 0, heads * 0
        source = Source(seq, zero, token, position)
        rows = Rows(source, token + zeros, heads, position + zeros, heads < C.group, zeros, zeros, zero)
        cut = Cut(piece, n.most_pieces, n.most_pieces, zero, zero)
        if piece == 0:
            note_pieces(t, n, rows, cut, count, C)
        attend_piece(t, s, n, rows, Keys(zero, zero, stop, zero, zero), cut, piece, size, count, C)
