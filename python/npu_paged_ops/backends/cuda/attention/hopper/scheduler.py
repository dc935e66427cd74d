"""The scheduler's role: it claims items from the work list and posts each as a `Tile` to the program's other roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common import Pointers
from ..problem import Numbers
from ..results import notes
from .rings import WARP
from .tiles import Tile, Tiles, post
from .work_list import CLAIMED, ENTRIES, ENTRY, Entry, kv_tiles

_L2_KEYS = gl.constexpr(32768)  # keys, summed over heads, that concurrent tiles should share in L2


@gluon.jit
def _find_tile(n: Numbers, entry: Entry, item: gl.tensor, C: gl.constexpr) -> Tile:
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
    low, high = split * steps // entry.splits, (split + 1) * steps // entry.splits
    kv_len = gl.where(high > low, entry.kv_len, 0)  # an empty piece is one KV tile with nothing to see
    return Tile(
        gl.maximum(high - low, 1), gl.maximum(first + high - 1, 0), entry.seq, kv_head, row, entry.q_start, entry.q_len,
        kv_len, entry.first_piece + split, entry.splits,
    )  # fmt: skip


@gluon.jit
def schedule(t: Pointers, n: Numbers, tiles: Tiles, C: gl.constexpr) -> None:
    """One warp. A program's items only grow, so one pass over the list, 32 entries at a time, finds them all."""
    header, lanes = notes(t, n, C), gl.arange(0, 32, WARP)
    item, posted, place = gl.program_id(0), 0, 0
    while place <= n.batch:
        stops = gl.load(header + ENTRIES + (place + lanes) * ENTRY, place + lanes <= n.batch, 0)
        passed = gl.min(gl.where(stops > item, lanes, 32), 0)
        place += passed
        if passed < 32:
            fields: gl.tuple = ()
            for i in gl.static_range(ENTRY):
                fields += (gl.load(header + ENTRIES + place * ENTRY + i),)
            entry = Entry(*fields)
            post(tiles, posted, _find_tile(n, entry, item - entry.first_item, C))
            mbarrier.wait(tiles.claim.index(0), posted & 1)  # until the loader wants another
            posted += 1
            item = gl.num_programs(0) + gl.atomic_add(header + CLAIMED, 1, sem="relaxed")
    post(tiles, posted, (0,))
