"""Sparse MLA's scheduler. Lists are all of one size, so the host decides the splits, and programs take turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import Pointers, Strides, at2
from ..problem import Numbers, paged_length, queries_of
from ..results import notes
from .rings import WARP
from .scheduler import factor_bits, post_tile, schedule
from .tiles import Tile, Tiles, post
from .warps import uniform
from .work_list import JOIN, JOIN_ROWS, JOINED, JOINS

_SCAN = gl.constexpr(128)  # entries in a step


@gluon.jit
def _find_sequence(t: Pointers, s: Strides, n: Numbers, token: gl.tensor, seq: gl.tensor) -> gl.tuple:
    """The first sequence from `seq` on that claims the token, and how many of its queries follow; or `seq` and -1."""
    lanes, base, later = gl.arange(0, 32, WARP), seq, gl.to_tensor(-1)
    while (later < 0) & (base <= n.batch):
        first, count = queries_of(t, s, n, base + lanes)
        lane = gl.min(gl.where((token >= first) & (token - first < count) & (base + lanes <= n.batch), lanes, 32), 0)
        later = gl.max(gl.where(lanes == lane, first + count - 1 - token, -1), 0)
        seq = gl.where(later < 0, seq, base + lane)
        base += 32
    return seq, later


@gluon.jit
def _used_places(t: Pointers, s: Strides, n: Numbers, token: gl.tensor, seen: gl.tensor) -> gl.tensor:
    """A query that sees fewer keys than its list holds is likely to have it padded. That tail costs no steps."""
    stop, padded = gl.where(seen > 0, n.list_size, 0), seen < n.list_size
    while padded & (stop > 0):
        places = stop - 1 - gl.arange(0, _SCAN, WARP)
        entries = gl.load(at2(t.indices, s.indices, token, places), places >= 0, -1)
        last = gl.max(gl.where(entries.to(gl.uint64) < seen.to(gl.uint64), places, -1), 0)
        padded = last < 0
        stop = gl.where(padded, gl.maximum(stop - _SCAN, 0), last + 1)
    return stop


@gluon.jit
def _note_one_join(t: Pointers, n: Numbers, C: gl.constexpr) -> None:
    """To `join_work`, all the rows are one sequence's."""
    header, rows = notes(t, n, C), n.tokens * C.group
    fields = gl.cdiv(rows, JOIN_ROWS), 0, 0, n.splits, rows
    gl.store(header + JOINED, fields[0])
    for i in gl.static_range(JOIN):
        gl.store(header + JOINS + i, fields[i])


@gluon.jit
def schedule_lists(t: Pointers, s: Strides, n: Numbers, tiles: Tiles, C: gl.constexpr) -> None:
    """One warp. Neighbouring programs take the bands of one query's heads, so that they share its keys in L2.

    To the other roles, a tile's keys are the places of the list.
    """
    BANDS: gl.constexpr = (C.group + C.rows - 1) // C.rows
    if (n.splits > 1) & (gl.program_id(0) == 0):
        _note_one_join(t, n, C)
    seq, posted = 0, 0
    for item in range(gl.program_id(0), n.most_items, gl.num_programs(0)):
        token, split, later = item // BANDS // n.splits, item // BANDS % n.splits, 0
        if t.cu_seqlens_q is None:
            seq = token
        else:
            seq, later = _find_sequence(t, s, n, token, seq)
        seen = uniform(gl.where(later < 0, 0, gl.maximum(paged_length(t, s, n, seq) - later, 0)))
        places = _used_places(t, s, n, token, seen)
        steps = gl.cdiv(places, C.keys)
        low, high = split * steps // n.splits, (split + 1) * steps // n.splits
        tile = Tile(
            gl.maximum(high - low, 1), gl.maximum(high - 1, 0), seq, 0, item % BANDS * C.rows, token, 1,
            gl.where(high > low, places, 0), token * C.group * n.splits + split, n.splits, 0,
            factor_bits(t, s, n, item * 0), 0, seen, 0, 0, 0, 0,
        )  # fmt: skip
        posted = post_tile(tiles, posted, tile, C)
    post(tiles, posted, (0,))


@gluon.jit
def schedule_either(t: Pointers, s: Strides, n: Numbers, tiles: Tiles, C: gl.constexpr) -> None:
    if t.indices is not None:
        schedule_lists(t, s, n, tiles, C)
    else:
        schedule(t, s, n, tiles, C)
