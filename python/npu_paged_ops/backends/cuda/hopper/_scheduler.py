"""The scheduler's role: it claims items from the work list and posts each as a `Tile` to the program's other roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from npu_paged_ops.backends.cuda.hopper._rings import WARP, uniform
from npu_paged_ops.backends.cuda.hopper._tiles import SLOTS, Tile, Tiles, overflowed, post, reread_tile
from npu_paged_ops.backends.cuda.hopper._work_list import CLAIMED, ENTRIES, ENTRY, Entry, block_range, work_list

_L2_KEYS = gl.constexpr(32768)  # keys, summed over heads, that concurrent tiles should share in L2


@gluon.jit
def _find_tile(n: gl.tuple, entry: Entry, item: gl.tensor, C: gl.constexpr) -> Tile:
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

    first, blocks = block_range(n, row, entry.q_len, entry.kv_len, C)
    low, high = split * blocks // entry.splits, (split + 1) * blocks // entry.splits
    kv_len = gl.where(high > low, entry.kv_len, 0)  # an empty piece is one block with nothing to see
    return Tile(
        gl.maximum(high - low, 1), gl.maximum(first + high - 1, 0), entry.seq, kv_head, row, entry.q_start, entry.q_len,
        kv_len, entry.first_piece + split, entry.splits, 0,
    )  # fmt: skip


@gluon.jit
def _hand_out(tiles: Tiles, posted: gl.tensor, tile: Tile) -> gl.tensor:
    """Returns the new count of posted tiles, once the loader wants another."""
    post(tiles, posted, tile)
    mbarrier.wait(tiles.claim.index(0), posted & 1)
    return posted + 1


@gluon.jit
def _review(tiles: Tiles, posted: gl.tensor, reviewed: gl.tensor, left: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Reads the reports on all but the last `left` tiles, and posts again any that overflowed.

    The same threads then write the same rows a second time. Only the data decides this, so the bits stay repeatable.
    """
    while posted - reviewed > left:
        if overflowed(tiles, reviewed, C):
            x = reread_tile(tiles, reviewed)
            if uniform(x.cautious) == 0:
                again = Tile(
                    x.blocks, x.last_block, x.seq, x.kv_head, x.row, x.q_start, x.q_len, x.kv_len, x.piece, x.splits, 1
                )
                posted = _hand_out(tiles, posted, again)
        reviewed += 1
    return posted, reviewed


@gluon.jit
def schedule(t: gl.tuple, n: gl.tuple, tiles: Tiles, C: gl.constexpr) -> None:
    """One warp. A program's items only grow, so one pass over the list, 32 entries at a time, finds them all."""
    header, lanes = work_list(t, n, C), gl.arange(0, 32, WARP)
    item, posted, reviewed, place = gl.program_id(0), 0, 0, 0
    while place <= n.batch:
        stops = gl.load(header + ENTRIES + (place + lanes) * ENTRY, place + lanes <= n.batch, 0)
        passed = gl.min(gl.where(stops > item, lanes, 32), 0)
        place += passed
        if passed < 32:
            fields: gl.tuple = ()
            for i in gl.static_range(ENTRY):
                fields += (gl.load(header + ENTRIES + place * ENTRY + i),)
            entry = Entry(*fields)
            posted = _hand_out(tiles, posted, _find_tile(n, entry, item - entry.first_item, C))
            item = gl.num_programs(0) + gl.atomic_add(header + CLAIMED, 1, sem="relaxed")
        if C.optimistic:  # before a tile's slot is used again, or the stream ends
            posted, reviewed = _review(tiles, posted, reviewed, gl.where(place <= n.batch, SLOTS - 1, 0), C)
    post(tiles, posted, (0,))
