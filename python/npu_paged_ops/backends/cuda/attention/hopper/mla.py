"""Paged MLA, for a latent of 512 and a rope part of 64. One persistent program an SM takes tiles of 64 rows:

    schedule      1 warp        claims the next tile
    _load         1 warp        streams blocks of 64 tokens
    _score        4 warps       Q K^T and the softmax
    _accumulate   4 warps each  P V for the left or the right half of the latent's channels

Each half has its own ring. The right half is scored last and accumulated at once, so two slots do. The left half has
three: its P V is held back to run during the next block's softmax. Shared memory has room for that because the left
half of the queries lives in registers, and because P is written over the block's rope part, which is spent by then.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...common import begin
from ...runtime.gluon import barrier, gather_load
from . import softmax
from .loaders import block_pages, copy_block
from .results import finish_rows, write_output, write_piece
from .rings import (
    PLAIN,
    SWIZZLED,
    Ring,
    any_in_warp,
    declare_vote,
    new_barriers,
    new_ring,
    publish,
    release,
    signal,
    slot_of,
    uniform,
    wait,
    wait_full,
)
from .scheduler import schedule
from .softmax import ROWS, mma_layout
from .tiles import (
    Tile,
    Tiles,
    ask_for_next,
    hold_tile,
    let_go,
    new_tiles,
    reread_tile,
    row_pointers,
    take_tile,
)

_HALF, _ROPE = gl.constexpr(256), gl.constexpr(64)  # _ROPE is also ROWS and C.keys, so P fits a block's rope part
_LEFT_SLOTS, _RIGHT_SLOTS = gl.constexpr(3), gl.constexpr(2)


class _Rings(NamedTuple):
    tiles: Tiles
    left: Ring
    right: Ring
    # Beside each slot of the left ring:
    ropes: gl.shared_memory_descriptor  # the rope part, and then P
    decays: gl.shared_memory_descriptor  # for each row: the accumulator's factor before this block
    norms: gl.shared_memory_descriptor  # and after it, if it is the last
    left_ready: gl.shared_memory_descriptor  # barriers: `_score` has handed the block to that half's `_accumulate`
    right_ready: gl.shared_memory_descriptor


@gluon.jit
def _load(
    t: gl.tuple, s: gl.tuple, n: gl.tuple, rings: _Rings, latents: gl.tensor, ropes: gl.tensor,
    left_landed: gl.shared_memory_descriptor, right_landed: gl.shared_memory_descriptor, C: gl.constexpr,
) -> None:  # fmt: skip
    tile, index, item, cleaned = take_tile(rings.tiles, 0), 0, 0, 0
    while tile.blocks > 0:
        upcoming = block_pages(t.block_table, s.block_table, n, tile, tile.last_block, C)
        for step in range(tile.blocks):
            ask_for_next(rings.tiles, tile, step)
            block = tile.last_block - step
            pages, upcoming = upcoming, block_pages(t.block_table, s.block_table, n, tile, block - 1, C)
            # One block in flight an SM saturates memory. With more, some SMs run ahead and the others finish late.
            wait_full(rings.left, item - 1, step > 0)
            copy_block(
                rings.left, item, latents, 0, (ropes, rings.ropes), pages, n, tile, block, left_landed, cleaned, C
            )
            wait_full(rings.right, item - 1, step > 0)
            cleaned = copy_block(
                rings.right, item, latents, _HALF, None, pages, n, tile, block, right_landed, cleaned, C
            )
            item += 1
        index += 1
        tile = take_tile(rings.tiles, index)


@gluon.jit
def _query_rows(
    x: gl.tensor, strides: gl.tuple, tile: Tile, WIDTH: gl.constexpr, layout: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    pointers, exists = row_pointers(x, strides, tile, gl.arange(0, ROWS, gl.SliceLayout(1, layout)), C)
    return pointers + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :], exists


@gluon.jit
def _load_queries(
    t: gl.tuple, s: gl.tuple, tile: Tile, q_right: gl.shared_memory_descriptor, q_rope: gl.shared_memory_descriptor,
    C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fills `q_right` and `q_rope`, and returns the left half."""
    copying: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    pointers, exists = _query_rows(t.query + _HALF, s.query, tile, _HALF, copying, C)
    gather_load(q_right, pointers, exists)
    pointers, exists = _query_rows(t.q_rope, s.q_rope, tile, _ROPE, copying, C)
    gather_load(q_rope, pointers, exists)
    async_copy.commit_group()
    left, present = _query_rows(t.query, s.query, tile, _HALF, gl.DotOperandLayout(0, mma_layout(C.keys), 2), C)
    q_left = gl.load(left, present, 0.0)
    async_copy.wait_group(0)
    publish()
    return q_left


@gluon.jit
def _add_scores(scores: gl.tensor, q: gl.tensor, keys: gl.shared_memory_descriptor, ADD: gl.constexpr) -> gl.tensor:
    return hopper.warpgroup_mma(q, keys.permute([1, 0]), scores, use_acc=ADD, is_async=True)


@gluon.jit
def _score(
    t: gl.tuple, s: gl.tuple, n: gl.tuple, rings: _Rings, q_right: gl.shared_memory_descriptor,
    q_rope: gl.shared_memory_descriptor, C: gl.constexpr,
) -> None:  # fmt: skip
    zeros = gl.zeros([ROWS, C.keys], gl.float32, mma_layout(C.keys))
    tile, index, item = hold_tile(rings.tiles, 0), 0, 0
    while tile.blocks > 0:
        q_left = _load_queries(t, s, tile, q_right.index(0), q_rope.index(0), C)
        sums = softmax.no_sums(zeros, n, C)
        masked_steps, item = softmax.clear_steps(n, tile, 0, C)[0], uniform(item)
        slot = item * 0

        for step in range(tile.blocks):
            zero = item >> 31  # not visibly constant: hoisted from the loop, the queries' 20 descriptors would spill
            previous = slot
            signal(rings.right_ready, previous, step > 0)
            slot = wait_full(rings.left, item)
            scores = _add_scores(zeros, q_left, rings.left.data.index(slot), False)
            scores = _add_scores(
                scores, q_right.index(zero), rings.right.data.index(wait_full(rings.right, item)), True
            )
            signal(rings.left_ready, previous, step > 0)
            scores = _add_scores(scores, q_rope.index(zero), rings.ropes.index(slot), True)
            scores = hopper.warpgroup_mma_wait(0, [scores])
            if step < masked_steps:
                scores = softmax.mask(scores, n, reread_tile(rings.tiles, index), 0, tile.last_block - step, C)
            scores, sums, decay, _ = softmax.follow(scores, sums, n, C)
            p, sums = softmax.weigh(scores, sums, 0, C.keys, n, C)
            barrier()  # every warp is done with the rope part
            rings.ropes.index(slot).store(p.to(q_rope.dtype))
            rings.decays.index(slot).store(decay)
            publish()
            item += 1

        ended = softmax.end(sums.peak, sums.total, n, C)
        rings.norms.index(slot).store(finish_rows(t, s, n, reread_tile(rings.tiles, index), 0, ended, C))
        let_go(rings.tiles, index)
        signal(rings.right_ready, slot)
        signal(rings.left_ready, slot)
        index += 1
        tile = hold_tile(rings.tiles, index)


@gluon.jit
def _release_block(rings: _Rings, item: gl.tensor, pred: gl.tensor, RIGHT: gl.constexpr) -> None:
    """Both halves read P, so both release the left ring."""
    release(rings.left, slot_of(rings.left.full, item), pred)
    if RIGHT:
        signal(rings.right.empty, slot_of(rings.right.full, item), pred)


@gluon.jit
def _accumulate(t: gl.tuple, s: gl.tuple, rings: _Rings, RIGHT: gl.constexpr, C: gl.constexpr) -> None:
    layout: gl.constexpr = mma_layout(_HALF // 2)  # ptxas refuses a wider wgmma in a program of 16 warps
    per_row: gl.constexpr = gl.SliceLayout(1, layout)
    ring = rings.right if RIGHT else rings.left
    ready = rings.right_ready if RIGHT else rings.left_ready
    blocks, index, item = hold_tile(rings.tiles, 0).blocks, 0, 0
    while blocks > 0:
        item = uniform(item)
        acc = gl.zeros([ROWS, _HALF], gl.float32, layout)
        for step in range(blocks):
            slot = wait(ready, item, 0, True)
            decay = rings.decays.index(slot).load(per_row)
            if any_in_warp(decay != 1):
                acc *= decay[:, None]
            values = ring.data.index(slot_of(ring.full, item))
            acc = hopper.warpgroup_mma_wait(
                0, [hopper.warpgroup_mma(rings.ropes.index(slot), values, acc, is_async=True)]
            )
            _release_block(rings, item, step < blocks - 1, RIGHT)
            item += 1

        tile = reread_tile(rings.tiles, index)
        acc *= rings.norms.index(slot_of(ready, item - 1)).load(per_row)[:, None]
        if tile.splits > 1:
            write_piece(t, tile, 0, RIGHT * _HALF, acc, C)
        else:  # by way of the last block's spent slot, so that each warp writes whole rows
            staging = ring.data.index(slot_of(ring.full, item - 1))
            barrier()
            staging.store(acc.to(staging.dtype))
            barrier()
            write_output(
                t, s, tile, 0, RIGHT * _HALF, staging.load(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])), C
            )
        publish()
        _release_block(rings, item - 1, True, RIGHT)
        let_go(rings.tiles, index)
        index += 1
        blocks = hold_tile(rings.tiles, index).blocks


@gluon.jit
def mla(t: gl.tuple, s: gl.tuple, n: gl.tuple, C: gl.constexpr, latents: gl.tensor, ropes: gl.tensor) -> None:
    declare_vote()
    dtype: gl.constexpr = latents.dtype
    rings = _Rings(
        new_tiles(4),
        new_ring(gl.allocate_shared_memory(dtype, [_LEFT_SLOTS, C.keys, _HALF], SWIZZLED), _LEFT_SLOTS, 1, 2),
        new_ring(gl.allocate_shared_memory(dtype, [_RIGHT_SLOTS, C.keys, _HALF], SWIZZLED), _RIGHT_SLOTS, 1, 1),
        gl.allocate_shared_memory(dtype, [_LEFT_SLOTS, C.keys, _ROPE], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [_LEFT_SLOTS, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [_LEFT_SLOTS, ROWS], PLAIN),
        new_barriers(_LEFT_SLOTS, 1),
        new_barriers(_LEFT_SLOTS, 1),
    )
    left_landed, right_landed = new_barriers(_LEFT_SLOTS, 1), new_barriers(_RIGHT_SLOTS, 1)
    q_right = gl.allocate_shared_memory(dtype, [1, ROWS, _HALF], SWIZZLED)
    q_rope = gl.allocate_shared_memory(dtype, [1, ROWS, _ROPE], SWIZZLED)
    hopper.fence_async_shared()
    begin(C)

    # An accumulator of 128 registers needs 160 in all. `_score` gets the 168 that are left.
    gl.warp_specialize([
        (_score, (t, s, n, rings, q_right, q_rope, C)),
        (_accumulate, (t, s, rings, 0, C)),
        (_accumulate, (t, s, rings, 1, C)),
        (_load, (t, s, n, rings, latents, ropes, left_landed, right_landed, C)),
        (schedule, (t, n, rings.tiles, C)),
    ], [4, 4, 1, 1], [160, 160, 24, 24])  # fmt: skip
