"""What passes between the scheduler and a program's other roles: a ring of tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...runtime.gluon import barrier
from .rings import PLAIN, WARP, Ring, new_barriers, new_ring, signal, slot_of, wait_empty, wait_full
from .warps import uniform

ROWS = gl.constexpr(64)  # of a consumer: one wgmma's M
TINY_FACTOR = gl.constexpr(2.0**-100)  # of q.k. It stands for 0, which would turn masked scores into NaN
LEG_KEYS = gl.constexpr(1 << 14)  # the most in one sum of a float8 cache's products: see the scheduler's `post_tile`
_CLAIM_AHEAD = gl.constexpr(2)  # KV tiles left to load when the next tile is claimed: any earlier balances worse


class Tile(NamedTuple):
    steps: gl.tensor  # at least 1; 0 ends the stream
    last_kv_tile: gl.tensor  # KV tiles are visited from this one down, so that the masked ones come first
    seq: gl.tensor
    kv_head: gl.tensor
    row: gl.tensor  # the first packed row, within the sequence
    q_start: gl.tensor
    q_len: gl.tensor
    kv_len: gl.tensor  # in sparse MLA, the places of the list; `stop` then has the keys that the query sees
    piece: gl.tensor  # of the sequence's first row
    splits: gl.tensor  # 1: the result goes straight to the output
    value_pass: gl.tensor  # which `C.value_width` channels of V it is for
    factor_bits: gl.tensor  # of the float that multiplies q.k
    oldest: gl.tensor  # under key ranges: the keys that any of the rows sees,
    stop: gl.tensor
    clear_start: gl.tensor  # and that all of them see
    clear_stop: gl.tensor
    resumes: gl.tensor  # where tiles are cut into legs: 1 if another leg came before this one,
    goes_on: gl.tensor  # and if one follows


_FIELDS, _PITCH, _SLOTS = gl.constexpr(len(Tile._fields)), gl.constexpr(20), gl.constexpr(4)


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
        uniform(x.steps), uniform(x.last_kv_tile), uniform(x.seq), uniform(x.kv_head), uniform(x.row), x.q_start,
        uniform(x.q_len), uniform(x.kv_len), x.piece, x.splits, x.value_pass, x.factor_bits, x.oldest, x.stop,
        x.clear_start, x.clear_stop, x.resumes, x.goes_on,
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
    """One loader calls this before each step of a tile."""
    signal(tiles.claim, 0, step == gl.maximum(tile.steps - 1 - _CLAIM_AHEAD, 0))


@gluon.jit
def post(tiles: Tiles, index: gl.tensor, fields: gl.tuple) -> None:
    slot = wait_empty(tiles.ring, index)
    for i in gl.static_range(len(fields)):
        tiles.ring.data.index(slot * _PITCH + i).store(gl.full([1], fields[i], gl.int32, WARP))
    barrier()
    mbarrier.arrive(tiles.ring.full.index(slot))
