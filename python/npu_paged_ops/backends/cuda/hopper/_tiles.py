"""The scheduler's role: it claims items from the work list and posts each as a `Tile` to the program's other roles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from npu_paged_ops.backends.cuda._common import at2, split_rows
from npu_paged_ops.backends.cuda.hopper._compat import barrier
from npu_paged_ops.backends.cuda.hopper._rings import (
    PLAIN,
    WARP,
    Ring,
    new_barriers,
    new_ring,
    signal,
    slot_of,
    uniform,
    wait_empty,
    wait_full,
)
from npu_paged_ops.backends.cuda.hopper._work_list import (
    CLAIMED,
    ENTRIES,
    ENTRY,
    Entry,
    block_range,
    work_list,
)

_L2_KEYS = gl.constexpr(32768)  # keys, summed over heads, that concurrent tiles should share in L2
_CLAIM_AHEAD = gl.constexpr(2)  # blocks left to load when the next tile is claimed: any earlier balances worse
_FIELDS, _PITCH, _SLOTS = gl.constexpr(10), gl.constexpr(16), gl.constexpr(4)


class Tile(NamedTuple):
    blocks: gl.tensor  # at least 1; 0 ends the stream
    last_block: gl.tensor  # blocks are visited from this one down, so that the masked ones come first
    seq: gl.tensor
    kv_head: gl.tensor
    row: gl.tensor  # the first packed row, within the sequence
    q_start: gl.tensor
    q_len: gl.tensor
    kv_len: gl.tensor
    piece: gl.tensor  # of the sequence's first row
    splits: gl.tensor  # 1: the result goes straight to the output


class Tiles(NamedTuple):
    ring: Ring
    claim: gl.shared_memory_descriptor  # a barrier: the loader is near the end of its tile


@gluon.jit
def new_tiles(readers: gl.constexpr) -> Tiles:
    fields = gl.allocate_shared_memory(gl.int32, [_SLOTS * _PITCH, 1], PLAIN)
    return Tiles(new_ring(fields, _SLOTS, 1, readers), new_barriers(1, 1))


@gluon.jit
def reread_tile(tiles: Tiles, index: gl.tensor) -> Tile:
    """A tile that this role has not let go of. Reading it again spares the registers that would hold it."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    first = slot_of(tiles.ring.full, index) * _PITCH
    fields: gl.tuple = ()
    for i in gl.static_range(_FIELDS):
        fields += (gl.sum(tiles.ring.data.index(first + i).load(layout), 0),)
    return Tile(*fields)


@gluon.jit
def hold_tile(tiles: Tiles, index: gl.tensor) -> Tile:
    wait_full(tiles.ring, index)
    x = reread_tile(tiles, index)
    return Tile(
        uniform(x.blocks), uniform(x.last_block), uniform(x.seq), uniform(x.kv_head), uniform(x.row), x.q_start,
        uniform(x.q_len), uniform(x.kv_len), x.piece, x.splits,
    )  # fmt: skip


@gluon.jit
def let_go(tiles: Tiles, index: gl.tensor) -> None:
    barrier()
    mbarrier.arrive(tiles.ring.empty.index(slot_of(tiles.ring.full, index)))


@gluon.jit
def take_tile(tiles: Tiles, index: gl.tensor) -> Tile:
    tile = hold_tile(tiles, index)
    let_go(tiles, index)
    return tile


@gluon.jit
def ask_for_next(tiles: Tiles, tile: Tile, step: gl.tensor) -> None:
    """One loader calls this before each block of a tile."""
    signal(tiles.claim, 0, step == gl.maximum(tile.blocks - 1 - _CLAIM_AHEAD, 0))


@gluon.jit
def tile_rows(tile: Tile, rows: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The token within the sequence and the head of each of a tile's `rows`, and whether it exists."""
    token, member = split_rows(tile.row + rows, C.group)
    return token, tile.kv_head * C.group + member, token < tile.q_len


@gluon.jit
def row_pointers(x: gl.tensor, strides: gl.tuple, tile: Tile, rows: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """[rows, 1] pointers into the queries or the output, and which of those rows exist."""
    token, head, exists = tile_rows(tile, rows, C)
    return at2(x, strides, tile.q_start + token, head)[:, None], exists[:, None]


@gluon.jit
def _post(tiles: Tiles, index: gl.tensor, fields: gl.tuple) -> None:
    slot = wait_empty(tiles.ring, index)
    for i in gl.static_range(len(fields)):
        tiles.ring.data.index(slot * _PITCH + i).store(gl.full([1], fields[i], gl.int32, WARP))
    barrier()
    mbarrier.arrive(tiles.ring.full.index(slot))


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
        kv_len, entry.first_piece + split, entry.splits,
    )  # fmt: skip


@gluon.jit
def schedule(t: gl.tuple, n: gl.tuple, tiles: Tiles, C: gl.constexpr) -> None:
    """One warp. A program's items only grow, so one pass over the list, 32 entries at a time, finds them all."""
    header, lanes = work_list(t, n, C), gl.arange(0, 32, WARP)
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
            _post(tiles, posted, _find_tile(n, entry, item - entry.first_item, C))
            mbarrier.wait(tiles.claim.index(0), posted & 1)
            item = gl.num_programs(0) + gl.atomic_add(header + CLAIMED, 1, sem="relaxed")
            posted += 1
    _post(tiles, posted, (0,))
