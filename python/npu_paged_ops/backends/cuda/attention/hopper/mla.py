"""Dense and sparse MLA, for a latent of 512 and a rope part of 64. One persistent program an SM takes tiles of 64 rows:

    schedule      1 warp        claims the next tile; or `schedule_lists`
    stream_boxes  1 warp        streams KV tiles of 64 tokens by TMA; or the three warps of `latents` gather them
    _score        4 warps       Q K^T and the softmax
    _accumulate   4 warps each  P V for the left or the right half of the latent's channels

Each half has its own ring. The right half is scored last and accumulated at once, so two slots do. The left half has
three: its P V is held back to run during the next KV tile's softmax. Shared memory has room for that because the left
half of the queries lives in registers, and because P is written over the KV tile's rope part, which is spent by then.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common import Pointers, Strides, begin
from ...runtime.gluon import barrier
from ..problem import Numbers
from . import latents, softmax
from .latents import HALF, LEFT_SLOTS, ROPE, Found, Half
from .lists import schedule_either
from .loaders import stream_boxes
from .queries import load_mla_queries
from .results import finish_rows, write_output, write_piece
from .rings import PLAIN, Ring, new_barriers, new_buffers, publish, release, signal, slot_of, wait
from .scheduler import schedule
from .scores import adjust, clear_steps, factors
from .softmax import mma_layout
from .tiles import ROWS, Tiles, hold_tile, let_go, new_tiles, reread_tile
from .warps import any_in_warp, declare_vote, uniform


class _Rings(NamedTuple):
    tiles: Tiles
    left: Ring
    right: Ring
    # Beside each slot of the left ring:
    ropes: gl.shared_memory_descriptor  # the rope part, and then P, which has its shape
    decays: gl.shared_memory_descriptor  # for each row: the accumulator's factor before this KV tile
    norms: gl.shared_memory_descriptor  # and after it, if it is the last
    left_ready: gl.shared_memory_descriptor  # barriers: `_score` has handed the KV tile to that half's `_accumulate`
    right_ready: gl.shared_memory_descriptor


@gluon.jit
def _add_scores(scores: gl.tensor, q: gl.tensor, keys: gl.shared_memory_descriptor, ADD: gl.constexpr) -> gl.tensor:
    return hopper.warpgroup_mma(q, keys.permute([1, 0]), scores, use_acc=ADD, is_async=True)


@gluon.jit
def _score(
    t: Pointers, s: Strides, n: Numbers, rings: _Rings, q_right: gl.shared_memory_descriptor,
    q_rope: gl.shared_memory_descriptor, found: Found, C: gl.constexpr,
) -> None:  # fmt: skip
    layout: gl.constexpr = mma_layout(C.keys)
    zeros = gl.zeros([ROWS, C.keys], gl.float32, layout)
    tile, index, item = hold_tile(rings.tiles, 0), 0, 0
    while tile.steps > 0:
        zero = uniform(0)  # not visibly constant: hoisted from a loop, the queries' addresses would spill
        q_left = load_mla_queries(t, s, tile, q_right.index(zero), q_rope.index(zero), C)
        f = factors(t, s, n, tile, 0, None, C)
        sums = softmax.no_sums(zeros, f.score, C)
        masked_steps, item = clear_steps(t, n, tile, 0, C)[0], uniform(item)
        slot = item * 0

        for step in range(tile.steps):
            zero = item >> 31  # likewise, for their 20 descriptors
            previous = slot
            signal(rings.right_ready, previous, step > 0)
            slot = latents.wait_for_keys(rings.left, item, C)
            scores = _add_scores(zeros, q_left, rings.left.data.index(slot), False)
            q, right = q_right.index(zero), rings.right.data.index(latents.wait_for_keys(rings.right, item, C))
            scores = _add_scores(scores, q, right, True)
            signal(rings.left_ready, previous, step > 0)
            if t.q_rope is not None:
                scores = _add_scores(scores, q_rope.index(zero), rings.ropes.index(slot), True)
            kept = latents.kept_bits(found, item) if t.indices is not None else None
            scores = hopper.warpgroup_mma_wait(0, [scores])
            if t.indices is not None:
                scores = latents.hide_skipped(scores, kept, gl.arange(0, C.keys, gl.SliceLayout(0, layout))[None, :])
            elif step < masked_steps:
                kv_tile = tile.last_kv_tile - step
                scores = adjust(t, s, n, scores, f, reread_tile(rings.tiles, index), 0, kv_tile, True, C)
            scores, sums, decay, _ = softmax.follow(scores, sums, f.score, C)
            p, sums = softmax.weigh(scores, sums, 0, C.keys, f.score, C)
            barrier()  # every warp is done with the rope part
            rings.ropes.index(slot).store(p.to(q_rope.dtype))
            rings.decays.index(slot).store(decay)
            publish()
            item += 1

        ended = softmax.end(sums.peak, sums.total, f.score, C)
        rings.norms.index(slot).store(finish_rows(t, s, n, reread_tile(rings.tiles, index), 0, ended, C))
        let_go(rings.tiles, index)
        signal(rings.right_ready, slot)
        signal(rings.left_ready, slot)
        index += 1
        tile = hold_tile(rings.tiles, index)


@gluon.jit
def _release(rings: _Rings, item: gl.tensor, pred: gl.tensor, RIGHT: gl.constexpr) -> None:
    """Both halves read P, so both release the left ring."""
    release(rings.left, slot_of(rings.left.full, item), pred)
    if RIGHT:
        signal(rings.right.empty, slot_of(rings.right.full, item), pred)


@gluon.jit
def _accumulate(
    t: Pointers, s: Strides, n: Numbers, rings: _Rings, half: Half, RIGHT: gl.constexpr, C: gl.constexpr
) -> None:
    layout: gl.constexpr = mma_layout(HALF // 2)  # ptxas refuses a wider wgmma in a program of 16 warps
    per_row: gl.constexpr = gl.SliceLayout(1, layout)
    ring = rings.right if RIGHT else rings.left
    ready = rings.right_ready if RIGHT else rings.left_ready
    steps, index, item = hold_tile(rings.tiles, 0).steps, 0, 0
    while steps > 0:
        item = uniform(item)
        acc = gl.zeros([ROWS, HALF], gl.float32, layout)
        if C.widened and not RIGHT:  # its P V waits for the next KV tile's scores, so it widens one ahead
            latents.widen_half(t, half, ring, rings.ropes, item, RIGHT, C)
        for step in range(steps):
            if C.widened and (RIGHT or step < steps - 1):
                latents.widen_half(t, half, ring, rings.ropes, item + 1 - RIGHT, RIGHT, C)
            slot = wait(ready, item, 0, True)
            decay = rings.decays.index(slot).load(per_row)
            if any_in_warp(decay != 1):
                acc *= decay[:, None]
            values = ring.data.index(slot_of(ring.full, item))
            pending = hopper.warpgroup_mma(rings.ropes.index(slot), values, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, [pending])
            _release(rings, item, step < steps - 1, RIGHT)
            item += 1

        tile = reread_tile(rings.tiles, index)
        acc *= rings.norms.index(slot_of(ready, item - 1)).load(per_row)[:, None]
        if tile.splits > 1:
            write_piece(t, tile, 0, RIGHT * HALF, acc, C)
        else:  # by way of the last KV tile's spent slot, so that each warp writes whole rows
            staging = ring.data.index(slot_of(ring.full, item - 1))
            barrier()
            staging.store(acc.to(t.out.dtype.element_ty).to(staging.dtype, bitcast=True))
            barrier()
            whole_rows = staging.load(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0]))
            write_output(t, s, tile, 0, RIGHT * HALF, whole_rows.to(t.out.dtype.element_ty, bitcast=True), C)
        publish()
        _release(rings, item - 1, True, RIGHT)
        let_go(rings.tiles, index)
        index += 1
        steps = hold_tile(rings.tiles, index).steps


@gluon.jit
def mla(t: Pointers, s: Strides, n: Numbers, C: gl.constexpr, keys: gl.tensor, ropes: gl.tensor) -> None:
    declare_vote()
    tiles = new_tiles(5 if C.box == 1 else 4)
    kv, landed = latents.new_latents(2, C)
    rings = _Rings(
        tiles, kv.left, kv.right, kv.ropes, gl.allocate_shared_memory(gl.float32, [LEFT_SLOTS, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [LEFT_SLOTS, ROWS], PLAIN), new_barriers(LEFT_SLOTS, 1),
        new_barriers(LEFT_SLOTS, 1),
    )  # fmt: skip
    left = latents.landing(t, rings.left, rings.ropes, landed[0])
    right = latents.landing(t, rings.right, rings.ropes, landed[1])
    found = latents.new_found() if C.box == 1 else None
    halves, beside = (rings.left, rings.right), (ropes, rings.ropes) if C.box > 1 else None
    q_right = new_buffers(kv.ropes.dtype, [1, ROWS, HALF])
    q_rope = new_buffers(kv.ropes.dtype, [1, ROWS, ROPE])
    hopper.fence_async_shared()
    begin(C)

    # An accumulator of 128 registers needs 160 in all. `_score` gets the 168 that are left.
    if C.box == 1:
        gl.warp_specialize([
            (_score, (t, s, n, rings, q_right, q_rope, found, C)),
            (_accumulate, (t, s, n, rings, left, 0, C)),
            (_accumulate, (t, s, n, rings, right, 1, C)),
            (latents.gather, (t, s, rings.tiles, found, (left, right), C)),
            (latents.find_slots, (t, s, n, rings.tiles, found, C)),
            (schedule_either, (t, s, n, rings.tiles, C)),
        ], [4, 4, 2, 1, 1], [160, 160, 24, 24, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (_score, (t, s, n, rings, q_right, q_rope, None, C)),
            (_accumulate, (t, s, n, rings, None, 0, C)),
            (_accumulate, (t, s, n, rings, None, 1, C)),
            (stream_boxes, (t, s, n, rings.tiles, keys, halves, landed, beside, False, C)),
            (schedule, (t, s, n, rings.tiles, C)),
        ], [4, 4, 1, 1], [160, 160, 24, 24])  # fmt: skip
