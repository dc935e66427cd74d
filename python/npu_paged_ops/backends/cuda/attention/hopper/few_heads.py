"""MLA for one query of up to 32 heads. One persistent program an SM runs these roles:

    schedule      1 warp        claims the next tile; or `schedule_lists`
    stream_boxes  1 warp        streams KV tiles of 64 tokens by TMA; or the three warps of `latents` gather them
    _widen        4 warps each  converts the left or the right half of a float8 latent that `mla_float8` does not take
    _attend       4 warps       both products and the softmax

A wgmma always has 64 rows, but as few columns as one likes. So here the products are transposed: the scores are
K Q^T, [keys, heads], and the accumulators V^T P, [channels, heads].
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common import LOG2E, Pointers, Strides, begin, exp, finite
from ..problem import Numbers
from ..visibility import visible
from . import latents
from .addresses import row_pointers
from .latents import HALF, ROPE, Found, Half, Latents
from .lists import schedule_either
from .loaders import stream_boxes
from .results import finish_rows, write_output, write_piece
from .rings import Ring, new_buffers, publish, release
from .scheduler import schedule
from .softmax import mma_layout, per_row
from .tiles import Tile, Tiles, hold_tile, let_go, new_tiles, reread_tile, take_tile
from .warps import uniform


@gluon.jit
def _load_queries(t: Pointers, s: Strides, tile: Tile, targets: gl.tuple, C: gl.constexpr) -> None:
    """Fills the latent's halves and the rope part."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows, channels = gl.arange(0, C.rows, gl.SliceLayout(1, layout)), gl.arange(0, HALF, gl.SliceLayout(0, layout))
    pointers, exists = row_pointers(t.query, s.query, tile, rows, C)
    pointers += channels[None, :]
    parts: gl.tuple = gl.load(pointers, exists, 0.0), gl.load(pointers + HALF, exists, 0.0)
    if t.q_rope is not None:
        ropes = row_pointers(t.q_rope, s.q_rope, tile, rows, C)[0]
        parts += (gl.load(ropes + gl.arange(0, ROPE, gl.SliceLayout(0, layout))[None, :], exists, 0.0),)
    for i in gl.static_range(len(parts)):
        targets[i].store(parts[i])
    publish()


@gluon.jit
def _add_scores(
    scores: gl.tensor, keys: gl.shared_memory_descriptor, q: gl.shared_memory_descriptor, ADD: gl.constexpr
) -> gl.tensor:
    return hopper.warpgroup_mma(keys, q.permute([1, 0]), scores, use_acc=ADD, is_async=True)


@gluon.jit
def _add_values(
    acc: gl.tensor, decay: gl.tensor, values: gl.shared_memory_descriptor, p: gl.shared_memory_descriptor
) -> gl.tensor:
    return hopper.warpgroup_mma(values.permute([1, 0]), p, acc * decay[None, :], is_async=True)


@gluon.jit
def _write(
    t: Pointers, s: Strides, tile: Tile, acc: gl.tensor, factor: gl.tensor, channel: gl.constexpr, C: gl.constexpr
) -> None:
    by_head = acc.permute([1, 0])
    by_head *= per_row(factor, by_head)
    if tile.splits > 1:
        write_piece(t, tile, 0, channel, by_head, C)
    else:
        write_output(t, s, tile, 0, channel, by_head.to(t.out.dtype.element_ty), C)


@gluon.jit
def _attend(
    t: Pointers, s: Strides, n: Numbers, tiles: Tiles, kv: Latents, found: Found, buffers: gl.tuple, C: gl.constexpr
) -> None:
    BOOST: gl.constexpr = 0.0 if C.bfloat16 else 15.0  # log2; so that float16 does not flush small weights to 0
    layout: gl.constexpr = mma_layout(C.rows)
    zeros, keys = gl.zeros([C.keys, C.rows], gl.float32, layout), gl.arange(0, C.keys, gl.SliceLayout(1, layout))
    q_halves, q_rope, p_buffer = buffers
    tile, index, item = hold_tile(tiles, 0), 0, 0
    while tile.steps > 0:
        _load_queries(t, s, tile, (q_halves.index(0), q_halves.index(1), q_rope.index(0)), C)
        left, right = gl.zeros([HALF, C.rows], gl.float32, layout), gl.zeros([HALF, C.rows], gl.float32, layout)
        peak, totals = gl.full([C.rows], -math.inf, gl.float32, gl.SliceLayout(0, layout)), zeros
        factor, item = tile.factor_bits.to(gl.float32, bitcast=True), uniform(item)

        for step in range(tile.steps):
            zero = item >> 31  # not visibly constant: hoisted from the loop, the descriptors would spill
            slot = latents.wait_for_keys(kv.left, item, C)
            scores = _add_scores(zeros, kv.left.data.index(slot), q_halves.index(zero), False)
            if t.q_rope is not None:
                scores = _add_scores(scores, kv.ropes.index(slot), q_rope.index(zero), True)
            right_slot = latents.wait_for_keys(kv.right, item, C)
            scores = _add_scores(scores, kv.right.data.index(right_slot), q_halves.index(zero + 1), True)
            if t.indices is not None:
                seen = latents.is_kept(latents.kept_bits(found, item), keys)
            else:
                seen = keys < visible(n, tile.kv_len - 1, tile.kv_len, C)[1] - (tile.last_kv_tile - step) * C.keys
            scores = hopper.warpgroup_mma_wait(0, [scores])

            # A plain product would be fused into the subtraction of its own maximum.
            scores = gl.where(seen[:, None], gl.fma(scores, factor, 0.0), -math.inf)
            new_peak = gl.maximum(peak, gl.max(scores, 0))
            weights = gl.exp2(gl.fma(scores - finite(new_peak)[None, :], LOG2E, BOOST))
            p = p_buffer.index(zero).permute([1, 0])
            p.store(weights.to(p.dtype))
            publish()
            decay = exp(peak - finite(new_peak))
            right = _add_values(right, decay, kv.right.data.index(right_slot), p)
            left = _add_values(left, decay, kv.left.data.index(slot), p)
            peak, totals = new_peak, totals * decay[None, :] + weights
            right = hopper.warpgroup_mma_wait(1, [right])
            release(kv.right, right_slot, True)
            left = hopper.warpgroup_mma_wait(0, [left])
            release(kv.left, slot, True)
            item += 1

        tile, unit = reread_tile(tiles, index), gl.full_like(peak, 2.0**-BOOST)
        norm = finish_rows(t, s, n, tile, 0, (peak, gl.sum(totals, 0) * unit, unit), C)
        _write(t, s, tile, left, norm, 0, C)
        _write(t, s, tile, right, norm, HALF, C)
        let_go(tiles, index)
        index += 1
        tile = hold_tile(tiles, index)


@gluon.jit
def _widen(
    t: Pointers, tiles: Tiles, half: Half, ring: Ring, ropes: gl.shared_memory_descriptor, RIGHT: gl.constexpr,
    C: gl.constexpr,
) -> None:  # fmt: skip
    steps, index, item = take_tile(tiles, 0).steps, 0, 0
    while steps > 0:
        for _ in range(steps):
            latents.widen_half(t, half, ring, ropes, item, RIGHT, C)
            item += 1
        index += 1
        steps = take_tile(tiles, index).steps


@gluon.jit
def mla_few_heads(t: Pointers, s: Strides, n: Numbers, C: gl.constexpr, keys: gl.tensor, ropes: gl.tensor) -> None:
    tiles = new_tiles(5 if C.widened else 3 if C.box == 1 else 2)
    kv, landed = latents.new_latents(1, C)
    left, right = latents.landing(t, kv.left, kv.ropes, landed[0]), latents.landing(t, kv.right, kv.ropes, landed[1])
    found = latents.new_found() if C.box == 1 else None
    dtype: gl.constexpr = kv.ropes.dtype
    buffers = (
        new_buffers(dtype, [2, C.rows, HALF]), new_buffers(dtype, [1, C.rows, ROPE]),
        new_buffers(dtype, [1, C.rows, C.keys]),
    )  # fmt: skip
    hopper.fence_async_shared()
    begin(C)

    if C.widened:
        gl.warp_specialize([
            (_attend, (t, s, n, tiles, kv, found, buffers, C)),
            (_widen, (t, tiles, left, kv.left, kv.ropes, 0, C)),
            (_widen, (t, tiles, right, kv.right, kv.ropes, 1, C)),
            (latents.gather, (t, s, tiles, found, (left, right), C)),
            (latents.find_slots, (t, s, n, tiles, found, C)),
            (schedule_either, (t, s, n, tiles, C)),
        ], [4, 4, 2, 1, 1], [104, 104, 56, 56, 56])  # fmt: skip
    elif C.box == 1:
        gl.warp_specialize([
            (_attend, (t, s, n, tiles, kv, found, buffers, C)),
            (latents.gather, (t, s, tiles, found, (left, right), C)),
            (latents.find_slots, (t, s, n, tiles, found, C)),
            (schedule_either, (t, s, n, tiles, C)),
        ], [2, 1, 1], [56, 56, 56])  # fmt: skip
    else:
        halves, beside = (kv.left, kv.right), (ropes, kv.ropes)
        gl.warp_specialize([
            (_attend, (t, s, n, tiles, kv, None, buffers, C)),
            (stream_boxes, (t, s, n, tiles, keys, halves, landed, beside, False, C)),
            (schedule, (t, s, n, tiles, C)),
        ], [1, 1], [56, 56])  # fmt: skip
