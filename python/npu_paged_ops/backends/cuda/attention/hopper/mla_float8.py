"""MLA on a cache that is all float8, with one scale. One persistent program an SM runs these roles:

    schedule      1 warp        claims the next tile; or `schedule_lists`
    stream_boxes  1 warp        streams KV tiles of 64 tokens by TMA; or the three warps of `latents` gather them
    _score        4 warps       K Q^T and the softmax
    _accumulate   4 warps each  V^T P for the left or the right half of the latent's channels

The products are transposed, as in `few_heads`. That makes the cache their first operand, which may come from registers:
it is widened to float16 on its way there, so shared memory holds and moves only its bytes. A KV tile's V^T P is held
back to run during the next one's softmax.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common import LOG2E, Pointers, Strides, begin
from ...runtime.gluon import barrier, reinterpret, swizzled
from ..problem import Numbers
from ..visibility import visible
from . import latents
from .addresses import regrouped, tile_rows
from .latents import HALF, Found
from .lists import schedule_either
from .loaders import stream_boxes
from .queries import load_regrouped_queries
from .results import add_legs, finish_rows, weigh_legs, write_output, write_piece
from .rings import PLAIN, Ring, column_runs, new_barriers, new_buffers, new_ring, release, signal, wait_empty, wait_full
from .scheduler import schedule
from .scores import clear_steps
from .softmax import LOWEST, mma_layout, weight_range
from .tiles import Tile, Tiles, hold_tile, let_go, new_tiles, reread_tile
from .warps import any_in_role, declare_vote, uniform

_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class _Rings(NamedTuple):
    tiles: Tiles
    left: Ring
    right: Ring  # full when the left one is
    ropes: gl.shared_memory_descriptor  # beside each of their slots
    p: Ring  # [rows, keys]. After a tile's steps comes one more item, which has only `factors`
    # Beside each of its slots:
    factors: gl.shared_memory_descriptor  # two for each row: of the accumulator, and of the tile's earlier legs
    moved: gl.shared_memory_descriptor  # the last KV tile that had a factor for the accumulator


@gluon.constexpr_function
def _operand(rows: int, run: int) -> gl.DotOperandLayout:
    """A wgmma's first operand, of which each thread has runs of so many columns."""
    return gl.DotOperandLayout(0, mma_layout(rows), run)


@gluon.jit
def _keys(rings: _Rings, slot: gl.tensor, PANEL: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """64 of their channels."""
    if PANEL < 8:
        column = column_runs(rings.left if PANEL < 4 else rings.right, slot, PANEL // 2 % 2, C.keys, 0)
        panel = column.slice(PANEL % 2 * 64, 64, dim=1)
    else:
        panel = rings.ropes.index(slot)
    return panel.load(_operand(C.rows, 4))


@gluon.jit
def _start_scores(rings: _Rings, slot: gl.tensor, q: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.tensor:
    """[keys, rows]. A thread loads runs of four channels where a wgmma takes runs of two, so they are `regrouped`."""
    PANELS: gl.constexpr = q.shape[0]
    zero = slot >> 31  # not visibly constant: hoisted from the loop, the descriptors would spill
    upcoming, scores = _keys(rings, slot, 0, C), gl.zeros([C.keys, C.rows], gl.float32, mma_layout(C.rows))
    for j in gl.static_range(PANELS):
        keys = gl.convert_layout(regrouped(upcoming.to(gl.float16), 4), _operand(C.rows, 2), assert_trivial=True)
        if j + 1 < PANELS:
            upcoming = _keys(rings, slot, j + 1, C)
        scores = hopper.warpgroup_mma(keys, q.index(zero + j).permute([1, 0]), scores, use_acc=j > 0, is_async=True)
        if j + 1 < PANELS:  # frees the registers of the panel before
            scores = hopper.warpgroup_mma_wait(1, [scores])
    return scores


@gluon.jit
def _mask(
    t: Pointers, n: Numbers, scores: gl.tensor, tile: Tile, found: Found, item: gl.tensor, step: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    layout: gl.constexpr = scores.type.layout
    keys = gl.arange(0, C.keys, gl.SliceLayout(1, layout))[:, None]
    if t.indices is not None:
        scores = latents.hide_skipped(scores, latents.kept_bits(found, item), keys)
    elif step < clear_steps(t, n, tile, 0, C)[0]:
        token = tile_rows(tile, uniform(0) + gl.arange(0, C.rows, gl.SliceLayout(0, layout)), C)[0]  # not hoisted
        stop = visible(n, tile.kv_len - tile.q_len + token, tile.kv_len, C)[1] - (tile.last_kv_tile - step) * C.keys
        scores = gl.where(keys < stop[None, :], scores, -math.inf)
    return scores


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """Of [keys, rows], axis 1 has a thread's two keys, and axes 3 and 5 its rows."""
    return x.reshape([4, 2, 8, x.shape[1] // 8, 4, 2])


@gluon.jit
def _weigh(scores: gl.tensor, peak: gl.tensor, factor: gl.tensor, p: gl.shared_memory_descriptor) -> gl.tensor:
    """Writes the weights to `p`. Returns each thread's sums of them."""
    weights = gl.exp2(gl.fma(scores - peak[None, :], factor[None, :], weight_range(False)[0]))
    p.permute([1, 0]).store(weights.to(gl.float16))
    hopper.fence_async_shared()
    return gl.sum(_by_thread(weights), 1)


@gluon.jit
def _end_rows(
    t: Pointers, s: Strides, n: Numbers, rings: _Rings, tile: Tile, peak: gl.tensor, totals: gl.tensor,
    slot: gl.tensor, C: gl.constexpr,
) -> None:  # fmt: skip
    unit = gl.full_like(peak, 2 ** -weight_range(False)[0])
    total = gl.convert_layout(gl.sum(totals.reshape([32, C.rows]), 0), _SPREAD) * unit
    weight, old_weight, ended = weigh_legs(t, n, tile, 0, (gl.where(total == 0, -math.inf, peak), total, unit), C)
    norm = ended[2]
    if tile.goes_on == 0:
        norm = finish_rows(t, s, n, tile, 0, ended, C)
    rings.factors.index(2 * slot).store(weight * norm)
    rings.factors.index(2 * slot + 1).store(old_weight * norm)


@gluon.jit
def _score(
    t: Pointers, s: Strides, n: Numbers, rings: _Rings, buffers: gl.tuple, found: Found, C: gl.constexpr
) -> None:
    """A row's scores lie in all four warps. So a KV tile is weighed with the peaks as they are, and only if a weight
    comes out too large do the warps find new ones and weigh it again."""
    by_row: gl.constexpr = gl.SliceLayout(0, mma_layout(C.rows))
    q, q_factors, peaks = buffers  # the registers have no room for the rows' factors and peaks
    tile, index, item = hold_tile(rings.tiles, 0), 0, 0
    while tile.steps > 0:
        peaks.store(gl.full([C.rows], LOWEST, gl.float32, _SPREAD))
        load_regrouped_queries(t, s, tile, q, q_factors, C)
        totals = gl.sum(_by_thread(gl.zeros([C.keys, C.rows], gl.float32, mma_layout(C.rows))), 1)
        item = uniform(item)
        kv_slot, slot = uniform(wait_full(rings.left, item)), item * 0

        for step in range(tile.steps):
            pending = _start_scores(rings, kv_slot, q, C)
            signal(rings.p.full, slot, step > 0)
            factor, peak, slot = q_factors.load(by_row), peaks.load(by_row), wait_empty(rings.p, item + index)
            scores = _mask(t, n, hopper.warpgroup_mma_wait(0, [pending]), tile, found, item, step, C)
            sums = _weigh(scores, peak, factor, rings.p.data.index(slot))
            kv_slot = uniform(wait_full(rings.left, item + 1, step + 1 < tile.steps))
            if any_in_role(~(gl.sum(sums, 2) < 2 ** weight_range(False)[1])):
                factor, peak = q_factors.load(by_row), peaks.load(by_row)
                new_peak = gl.maximum(peak, gl.max(scores, 0))
                decay = gl.exp2((peak - new_peak) * factor)
                totals *= gl.max(_by_thread(decay[None, :].broadcast_to(scores.shape)), 1)
                peaks.store(new_peak)
                rings.factors.index(2 * slot).store(decay)
                rings.moved.index(slot).store(gl.full([1], item, gl.int32, _SPREAD))
                sums = _weigh(scores, new_peak, factor, rings.p.data.index(slot))
                barrier()
            totals += sums
            item += 1

        barrier()
        signal(rings.p.full, slot)
        slot, last_peak = wait_empty(rings.p, item + index), peaks.load(_SPREAD) * (q_factors.load(_SPREAD) / LOG2E)
        _end_rows(t, s, n, rings, reread_tile(rings.tiles, index), last_peak, totals, slot, C)
        let_go(rings.tiles, index)
        signal(rings.p.full, slot)
        index += 1
        tile = hold_tile(rings.tiles, index)


@gluon.jit
def _values(
    ring: Ring, slot: gl.tensor, COLUMN: gl.constexpr, RUN: gl.constexpr, i: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """[64 pairs of channels, the i-th run of keys]. Shared memory transposes only 16 bits at a time."""
    pairs = reinterpret(column_runs(ring, slot, COLUMN, RUN, i), gl.float16, [RUN, 64], swizzled(gl.float16))
    return pairs.permute([1, 0]).load(_operand(C.rows, 2))


@gluon.jit
def _add_values(acc: gl.tuple, pairs: gl.tensor, p: gl.shared_memory_descriptor) -> gl.tuple:
    """To the accumulators of the even and of the odd channels. PTX: a register holds both, for two keys."""
    even, odd = gl.inline_asm_elementwise(
        "{ .reg .b16 a, b; .reg .b32 t; prmt.b32 t, $2, 0, 0x3120; mov.b32 {a, b}, t;"
        "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
        "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2,
    )  # fmt: skip
    even = hopper.warpgroup_mma(even, p.permute([1, 0]), acc[0], is_async=True)
    odd = hopper.warpgroup_mma(odd, p.permute([1, 0]), acc[1], is_async=True)
    return hopper.warpgroup_mma_wait(0, [even, odd])


@gluon.constexpr_function
def _output_layout() -> gl.DistributedLinearLayout:
    """16 rows of a half, as the accumulators hold them, but with each pair of channels side by side for its store."""
    channels, rows = [[0, 1 << i] for i in range(8)], [[1 << i, 0] for i in range(4)]
    registers = [channels[0], channels[4], channels[7], rows[0], rows[3]]
    return gl.DistributedLinearLayout(registers, rows[1:3] + channels[1:4], channels[5:7], [], [16, 256])


@gluon.jit
def _write(
    t: Pointers, s: Strides, n: Numbers, tile: Tile, acc: gl.tensor, factors: gl.tuple, FIRST: gl.constexpr,
    channel: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """The rows from FIRST, 16 at a time: the addresses of more would spill."""
    ROWS: gl.constexpr = acc.shape[0]
    if ROWS > 16:
        upper, lower = gl.split(acc.reshape([2, ROWS // 2, HALF]).permute([1, 2, 0]))
        _write(t, s, n, tile, upper, factors, FIRST, channel, C)
        _write(t, s, n, tile, lower, factors, FIRST + ROWS // 2, channel, C)
    else:
        by_row: gl.constexpr = gl.SliceLayout(1, _output_layout())
        acc, first = gl.convert_layout(acc, _output_layout(), assert_trivial=True), uniform(FIRST)  # not hoisted
        acc *= factors[0].slice(FIRST, ROWS).load(by_row)[:, None]
        acc = add_legs(t, n, tile, first, channel, acc, factors[1].slice(FIRST, ROWS).load(by_row), C)
        if tile.goes_on == 0:
            if tile.splits > 1:
                write_piece(t, tile, first, channel, acc, C)
            else:
                write_output(t, s, tile, first, channel, acc.to(t.out.dtype.element_ty), C)


@gluon.jit
def _accumulate(t: Pointers, s: Strides, n: Numbers, rings: _Rings, RIGHT: gl.constexpr, C: gl.constexpr) -> None:
    RUN: gl.constexpr = 16 if C.rows == 64 else C.keys  # keys; beside 128 accumulators, registers hold no more
    ring, zeros = rings.right if RIGHT else rings.left, gl.zeros([64, C.rows], gl.float32, mma_layout(C.rows))
    steps, index, item = hold_tile(rings.tiles, 0).steps, 0, 0
    while steps > 0:
        low, high, item = (zeros, zeros), (zeros, zeros), uniform(item)  # each for 128 channels
        for _ in range(steps):
            kv_slot = uniform(wait_full(ring, item))
            low_values, slot = _values(ring, kv_slot, 0, RUN, 0, C), wait_full(rings.p, item + index)
            if uniform(gl.sum(rings.moved.index(slot).load(_SPREAD), 0)) == item:
                decay = rings.factors.index(2 * slot).load(gl.SliceLayout(0, mma_layout(C.rows)))[None, :]
                low, high = (low[0] * decay, low[1] * decay), (high[0] * decay, high[1] * decay)
            for i in gl.static_range(C.keys // RUN):
                p = rings.p.data.index(slot).slice(RUN * i, RUN, dim=1)
                high_values = _values(ring, kv_slot, 1, RUN, i, C)
                low = _add_values(low, low_values, p)
                if i + 1 < C.keys // RUN:
                    low_values = _values(ring, kv_slot, 0, RUN, i + 1, C)
                high = _add_values(high, high_values, p)
            release(rings.p, slot, True)
            signal(ring.empty, kv_slot)
            item += 1

        slot = wait_full(rings.p, item + index)
        factors = rings.factors.index(2 * slot), rings.factors.index(2 * slot + 1)
        acc = gl.join(gl.join(*low), gl.join(*high)).permute([1, 3, 0, 2]).reshape([C.rows, HALF])
        _write(t, s, n, reread_tile(rings.tiles, index), acc, factors, 0, RIGHT * HALF, C)
        let_go(rings.tiles, index)
        signal(rings.p.empty, slot)
        index += 1
        steps = hold_tile(rings.tiles, index).steps


@gluon.jit
def mla_float8(t: Pointers, s: Strides, n: Numbers, C: gl.constexpr, keys: gl.tensor, ropes: gl.tensor) -> None:
    declare_vote()
    tiles = new_tiles(5 if C.box == 1 else 4)
    left, right = latents.new_float8_halves(C)
    found = latents.new_found() if C.box == 1 else None
    landed = (new_barriers(1, 1), new_barriers(1, 1)) if C.box > 1 else None
    rings = _Rings(
        tiles, left.latents, right.latents, left.ropes.data,
        new_ring(new_buffers(gl.float16, [2, C.rows, C.keys]), 2, 1, 2),
        gl.allocate_shared_memory(gl.float32, [4, C.rows], PLAIN), gl.allocate_shared_memory(gl.int32, [2, 1], PLAIN),
    )  # fmt: skip
    buffers = (
        new_buffers(gl.float16, [8 if t.q_rope is None else 9, C.rows, 64]),
        gl.allocate_shared_memory(gl.float32, [C.rows], PLAIN), gl.allocate_shared_memory(gl.float32, [C.rows], PLAIN),
    )  # fmt: skip
    for i in gl.static_range(2):
        rings.moved.index(i).store(gl.full([1], -1, gl.int32, _SPREAD))
    hopper.fence_async_shared()
    begin(C)

    # Registers. `_score` gets those that are left.
    MANY: gl.constexpr = 168 if C.rows == 64 else 136
    FEW: gl.constexpr = 24 if C.rows == 64 else 56
    if C.box == 1:
        gl.warp_specialize([
            (_score, (t, s, n, rings, buffers, found, C)),
            (_accumulate, (t, s, n, rings, 0, C)),
            (_accumulate, (t, s, n, rings, 1, C)),
            (latents.gather, (t, s, tiles, found, (left, right), C)),
            (latents.find_slots, (t, s, n, tiles, found, C)),
            (schedule_either, (t, s, n, tiles, C)),
        ], [4, 4, 2, 1, 1], [MANY, MANY, FEW, FEW, FEW])  # fmt: skip
    else:
        gl.warp_specialize([
            (_score, (t, s, n, rings, buffers, None, C)),
            (_accumulate, (t, s, n, rings, 0, C)),
            (_accumulate, (t, s, n, rings, 1, C)),
            (stream_boxes, (t, s, n, tiles, keys, (rings.left, rings.right), landed, (ropes, rings.ropes), False, C)),
            (schedule, (t, s, n, tiles, C)),
        ], [4, 4, 1, 1], [MANY, MANY, FEW, FEW])  # fmt: skip
