"""The scheduler's role: it claims items from the work list and posts each as a `Tile` to the program's other roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common import Pointers, Strides, at
from ..problem import Numbers
from ..results import notes
from ..visibility import visible_within
from .rings import WARP
from .tiles import TINY_FACTOR, Tile, Tiles, post
from .work_list import CLAIMED, ENTRIES, ENTRY, Entry, kv_tiles

_L2_KEYS = gl.constexpr(32768)  # keys, summed over heads, that concurrent tiles should share in L2


@gluon.jit
def _keys_in_ranges(t: Pointers, s: Strides, n: Numbers, entry: Entry, row: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """`Tile.oldest` to `Tile.clear_stop`. A query that sees nothing does not widen the keys to read."""
    zeros = gl.zeros([32], gl.int32, WARP)
    oldest, stop, clear_start, clear_stop = zeros + entry.kv_len, zeros, zeros, zeros + entry.kv_len
    last = gl.minimum((row + C.rows - 1) // C.group, entry.q_len - 1)
    for first in range(row // C.group, last + 1, 32):
        token = gl.minimum(first + gl.arange(0, 32, WARP), last)
        position = entry.kv_len - entry.q_len + token
        lo, hi = visible_within(t, s, n, entry.q_start + token, token >= 0, position, entry.kv_len, C)
        oldest, stop = gl.where(lo < hi, gl.minimum(oldest, lo), oldest), gl.where(lo < hi, gl.maximum(stop, hi), stop)
        clear_start, clear_stop = gl.maximum(clear_start, lo), gl.minimum(clear_stop, hi)
    stop = gl.max(stop, 0)
    return gl.minimum(gl.min(oldest, 0), stop), stop, gl.max(clear_start, 0), gl.min(clear_stop, 0)


@gluon.jit
def factor_bits(t: Pointers, s: Strides, n: Numbers, kv_head: gl.tensor) -> gl.tensor:
    factor = n.score_factor
    if t.k_scale is not None:
        factor *= gl.load(at(t.k_scale, s.k_scale, kv_head)).to(gl.float32)
    return gl.where(gl.abs(factor) < TINY_FACTOR, TINY_FACTOR, factor).to(gl.int32, bitcast=True)


@gluon.jit
def _find_tile(
    t: Pointers, s: Strides, n: Numbers, entry: Entry, item: gl.tensor, value_pass: gl.tensor, C: gl.constexpr
) -> Tile:
    """Orders a sequence's items: by piece, then bands of heads that fit in L2, then the longest rows first."""
    row_tiles = gl.cdiv(entry.q_len * C.group, C.rows)
    split, index = item // (row_tiles * C.kv_heads), item % (row_tiles * C.kv_heads)
    kv_head = index * 0
    if C.kv_heads > 1:
        band = gl.minimum(gl.maximum(_L2_KEYS // gl.maximum(entry.kv_len, 1), 1), C.kv_heads)
        first_head = index // (band * row_tiles) * band
        index -= first_head * row_tiles
        band = gl.minimum(band, C.kv_heads - first_head)
        kv_head, index = first_head + index % band, index // band
    row = (row_tiles - 1 - index) * C.rows

    first, steps = kv_tiles(n, row, entry.q_len, entry.kv_len, C)
    span: gl.tuple = (0, 0, 0, 0)
    if t.key_ranges is not None:
        span = _keys_in_ranges(t, s, n, entry, row, C)
        first = span[0] // C.keys
        steps = gl.cdiv(span[1], C.keys) - first
    low, high = split * steps // entry.splits, (split + 1) * steps // entry.splits
    kv_len = gl.where(high > low, entry.kv_len, 0)  # an empty piece is one KV tile with nothing to see
    if t.key_ranges is not None:
        span = span[0], gl.minimum(span[1], kv_len), span[2], span[3]
    return Tile(
        gl.maximum(high - low, 1), gl.maximum(first + high - 1, 0), entry.seq, kv_head, row, entry.q_start, entry.q_len,
        kv_len, entry.first_piece + split, entry.splits, value_pass, factor_bits(t, s, n, kv_head),
        span[0], span[1], span[2], span[3], 0, 0,
    )  # fmt: skip


@gluon.jit
def _post_and_wait(tiles: Tiles, posted: gl.tensor, fields: gl.tuple) -> gl.tensor:
    post(tiles, posted, fields)
    mbarrier.wait(tiles.claim.index(0), posted & 1)  # until the loader wants another
    return posted + 1


@gluon.jit
def post_tile(tiles: Tiles, posted: gl.tensor, tile: Tile, C: gl.constexpr) -> gl.tensor:
    """Returns the new count of `posted` tiles, in which a leg counts as one.

    Tensor cores truncate the small terms of a large sum, by 0.3% of it over 128k keys. Legs keep the sums short. They
    end at fixed keys, so that a row's bits do not depend on its tile.
    """
    if C.leg_steps:
        first, last = tile.last_kv_tile + 1 - tile.steps, tile.last_kv_tile
        while last >= first:
            low = gl.maximum(last // C.leg_steps * C.leg_steps, first)
            flags = (last < tile.last_kv_tile).to(gl.int32), (low > first).to(gl.int32)
            posted = _post_and_wait(tiles, posted, (last + 1 - low, last) + tile[2:-2] + flags)  # noqa: RUF005
            last = low - 1
    else:
        posted = _post_and_wait(tiles, posted, tile)
    return posted


@gluon.jit
def schedule(t: Pointers, s: Strides, n: Numbers, tiles: Tiles, C: gl.constexpr) -> None:
    """One warp. A program's items only grow, so one pass over the list, 32 entries at a time, finds them all."""
    header, lanes = notes(t, n, C), gl.arange(0, 32, WARP)
    claimed, posted, place = gl.program_id(0), 0, 0
    while place <= n.batch:
        item, value_pass = claimed // C.passes, claimed % C.passes
        stops = gl.load(header + ENTRIES + (place + lanes) * ENTRY, place + lanes <= n.batch, 0)
        passed = gl.min(gl.where(stops > item, lanes, 32), 0)
        place += passed
        if passed < 32:
            fields: gl.tuple = ()
            for i in gl.static_range(ENTRY):
                fields += (gl.load(header + ENTRIES + place * ENTRY + i),)
            entry = Entry(*fields)
            posted = post_tile(tiles, posted, _find_tile(t, s, n, entry, item - entry.first_item, value_pass, C), C)
            claimed = gl.num_programs(0) + gl.atomic_add(header + CLAIMED, 1, sem="relaxed")
    post(tiles, posted, (0,))
