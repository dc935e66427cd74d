"""Prefill. One persistent program an SM runs these roles, joined by rings:

    schedule        1 warp        claims the next tile
    stream_queries  1 warp        loads Q
    _load           1 warp each   loads K or V
    widen           4 warps       converts K and V, if the cache is float8
    _attend         4 warps each  two or three consumers of 64 rows, which take turns on the tensor cores (ping-pong)

A consumer's step issues this KV tile's Q K^T and the previous KV tile's P V, then runs the softmax while they and the
other consumers' products execute. The steps run on across tiles, so the pipeline fills and drains once a launch.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common import Pointers, Strides, begin
from ..problem import Numbers
from . import operand, softmax
from .addresses import first_value_channel, regrouped
from .loaders import float8_box_width, stream_boxes, stream_rows, widen
from .queries import hold_queries, recast_queries, stream_queries
from .results import add_legs, finish_rows, weigh_legs, write_output, write_piece
from .rings import (
    PLAIN,
    Ring,
    new_barriers,
    new_buffers,
    new_ring,
    new_tile_ring,
    panel_of,
    panels,
    release,
    signal,
    slot_of,
    wait_full,
)
from .scheduler import schedule
from .scores import Factors, adjust, await_bias, clear_steps, factors, touch_bias
from .softmax import Sums, mma_layout
from .tiles import ROWS, Tile, Tiles, hold_tile, new_tiles, reread_tile
from .warps import declare_vote

_TURN_BARRIER = gl.constexpr(12)  # first of the consumers' named barriers; Triton numbers its own from 0


class _Rings(NamedTuple):
    tiles: Tiles
    q: Ring
    k: Ring
    v: Ring
    k_tails: gl.shared_memory_descriptor  # beside each slot, a head's last 16 or 32 channels; or None
    v_tails: gl.shared_memory_descriptor


@gluon.jit
def _await_turn(CONSUMER: gl.constexpr) -> None:
    """PTX: Gluon has no named barriers, which cost less than an mbarrier."""
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [_TURN_BARRIER + CONSUMER], gl.int32, False, 1)


@gluon.jit
def _pass_turn(CONSUMER: gl.constexpr, C: gl.constexpr) -> None:
    """PTX: the other side of `_await_turn`."""
    successor: gl.constexpr = (CONSUMER + 1) % C.consumers
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [_TURN_BARRIER + successor], gl.int32, False, 1)


@gluon.jit
def _without_padding(panel: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    """Of the last panel of Q or K."""
    if C.d % 64 != 0 and C.d % 64 <= 32:
        WIDTH: gl.constexpr = 16 if C.d % 64 <= 16 else 32
        panel = panel.slice(64 - WIDTH if C.box > 1 and C.d > 128 else 0, WIDTH, dim=1)
    return panel


@gluon.jit
def _start_scores(rings: _Rings, queries: gl.tuple, k_slot: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """`queries` has the consumer's slot of their ring, or the panels that it holds."""
    scores = gl.zeros([ROWS, C.keys], gl.float32, mma_layout(C.keys))
    for b in gl.static_range(panels(rings.k)):
        q, k = queries[b] if C.holds_queries else panel_of(rings.q, queries[0], b), panel_of(rings.k, k_slot, b)
        if b == panels(rings.k) - 1 and not C.key_tail:
            q, k = _without_padding(q, C), _without_padding(k, C)
        scores = hopper.warpgroup_mma(q, k.permute([1, 0]), scores, use_acc=b > 0, is_async=True)
    if C.key_tail:
        q, k = _without_padding(panel_of(rings.q, queries[0], 1), C), rings.k_tails.index(k_slot)
        scores = hopper.warpgroup_mma(q, k.permute([1, 0]), scores, is_async=True)
    return scores


@gluon.jit
def _start_values(rings: _Rings, p: gl.tensor, v_slot: gl.tensor, acc: gl.tuple, keep_acc: gl.tensor) -> gl.tuple:
    pending: gl.tuple = (hopper.warpgroup_mma(p, rings.v.data.index(v_slot), acc[0], use_acc=keep_acc, is_async=True),)
    if len(acc) > 1:
        p = gl.convert_layout(p, gl.DotOperandLayout(0, acc[1].type.layout, 2), assert_trivial=True)
        pending += (hopper.warpgroup_mma(p, rings.v_tails.index(v_slot), acc[1], use_acc=keep_acc, is_async=True),)
    return pending


@gluon.jit
def _await_values(pending: gl.tuple) -> gl.tuple:
    acc = hopper.warpgroup_mma_wait(0, pending)
    return acc if len(pending) > 1 else (acc,)


@gluon.jit
def _multiply(
    t: Pointers, s: Strides, n: Numbers, f: Factors, rings: _Rings, tile: Tile, queries: gl.tuple, previous: gl.tuple,
    first_item: gl.tensor, step: gl.tensor, has_k: gl.tensor, has_v: gl.tensor, MASKED: gl.constexpr,
    CONSUMER: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """This step's adjusted scores, and the previous step's P V still in flight. Without K or V, that one is garbage."""
    p, acc, keep_acc = previous
    item, kv_tile = first_item + step, tile.last_kv_tile - step
    if t.bias is not None:
        touched = touch_bias(t, s, tile, CONSUMER * ROWS, kv_tile, C)
    if C.d > 192:  # not visibly constant: hoisted from the loops, the 16 descriptors of its queries would spill
        queries = (queries[0] + (item >> 31),)
    p = operand.as_operand(p, rings.q.data.dtype, acc[0])
    k_slot = wait_full(rings.k, item, has_k)
    if C.box == 1 and not C.float8_stages:  # wgmma sees what cp.async wrote only after a fence
        wait_full(rings.v, item - 1, has_v)
        hopper.fence_async_shared()
    _await_turn(CONSUMER)
    scores = _start_scores(rings, queries, k_slot, C)
    v_slot = wait_full(rings.v, item - 1, has_v)
    pending = _start_values(rings, p, v_slot, acc, keep_acc)
    _pass_turn(CONSUMER, C)
    scores = hopper.warpgroup_mma_wait(len(acc), [scores])
    release(rings.k, k_slot, has_k)
    if t.bias is not None:
        await_bias(touched, first_item)
    return adjust(t, s, n, scores, f, tile, CONSUMER * ROWS, kv_tile, MASKED, C), pending, v_slot


@gluon.jit
def _weigh(
    f: Factors, rings: _Rings, scores: gl.tensor, sums: Sums, pending: gl.tuple, v_slot: gl.tensor, item: gl.tensor,
    C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The second half of a step. Returns the packed weights, the accumulator after P V, and the sums."""
    weights, sums = softmax.weigh(scores, sums, 0, C.early_keys, f.score, C)
    if C.early_keys > 0:
        softmax.keep_before_wait(sums.total)
    acc = _await_values(pending)
    release(rings.v, v_slot, True)
    operand.keep_order(item)
    weights, sums = softmax.weigh(weights, sums, C.early_keys, C.keys, f.score, C)
    return operand.pack(weights, rings.q.data.dtype, acc[0]), acc, sums


@gluon.jit
def _steps(
    t: Pointers, s: Strides, n: Numbers, f: Factors, rings: _Rings, tile: Tile, queries: gl.tuple, state: gl.tuple,
    item: gl.tensor, start: gl.tensor, stop: gl.tensor, MASKED: gl.constexpr, CONSUMER: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    p, acc, sums = state
    if not MASKED:
        p = operand.before_loop(p, item)
    for step in range(start, stop):
        scores, pending, v_slot = _multiply(
            t, s, n, f, rings, tile, queries, (p, acc, step > 1), item, step, True, True, MASKED, CONSUMER, C
        )
        scores, sums, decay, moved = softmax.follow(scores, sums, f.score, C)
        p, acc, sums = _weigh(f, rings, scores, sums, pending, v_slot, item, C)
        if moved:
            acc = softmax.scaled(acc, decay)
    return p, acc, sums


@gluon.jit
def _optimistic_steps(
    t: Pointers, s: Strides, n: Numbers, f: Factors, rings: _Rings, tile: Tile, queries: gl.tuple, state: gl.tuple,
    careful: gl.tensor, item: gl.tensor, start: gl.tensor, stop: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`_steps` without a mask, which look for a new maximum only once the warp is `careful`.

    Until then, a KV tile whose weights overflow is weighed again, before any product has read them. That makes the warp
    careful for the rest of the launch, so no data costs more than one such KV tile and the search in the others.
    """
    p, acc, sums = state
    careful |= softmax.is_shifted(sums, f.score) & (start < stop)
    p, step = operand.before_loop(p, item), start
    while step < stop:
        scores = gl.zeros([ROWS, C.keys], gl.float32, mma_layout(C.keys))
        total_before, decay, goes_on, rescale = sums.total, sums.offset, gl.to_tensor(True), careful
        while goes_on:  # a loop of its own, so that the rare work costs it no branch
            scores, pending, v_slot = _multiply(
                t, s, n, f, rings, tile, queries, (p, acc, step > 1), item, step, True, True, False, CONSUMER, C
            )
            moved = gl.to_tensor(False)
            if careful:
                scores, sums, decay, moved = softmax.follow(scores, sums, f.score, C)
            total_before = sums.total
            p, acc, sums = _weigh(f, rings, scores, sums, pending, v_slot, item, C)
            step += 1
            rescale = moved | (softmax.overflowed(sums) & ~careful)
            goes_on = (step < stop) & ~rescale
        if rescale:
            if ~careful:
                sums = Sums(sums.peak, sums.offset, total_before)
                scores, sums, decay, moved = softmax.follow(scores, sums, f.score, C)
                careful = gl.to_tensor(True)
                weights, sums = softmax.weigh(scores, sums, 0, C.early_keys, f.score, C)  # added as `_weigh` does
                weights, sums = softmax.weigh(weights, sums, C.early_keys, C.keys, f.score, C)
                p = operand.pack(weights, rings.q.data.dtype, acc[0])
            acc = softmax.scaled(acc, decay)
    return (p, acc, sums), careful


@gluon.jit
def _stand_by(rings: _Rings, start: gl.tensor, stop: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr) -> None:
    """The steps of a consumer that has no rows. They leave the SM to the other one, and to `widen`."""
    for item in range(start, stop):
        k_slot, v_slot = wait_full(rings.k, item), wait_full(rings.v, item - 1)
        _await_turn(CONSUMER)
        _pass_turn(CONSUMER, C)
        release(rings.k, k_slot, True)
        release(rings.v, v_slot, True)


@gluon.constexpr_function
def _output_layout(dv: int, run: int) -> gl.DistributedLinearLayout:
    """Each thread has runs of channels, in the rows that it has in the accumulator: only 4 lanes need to exchange."""
    channels, rows = [[0, 1 << i] for i in range(dv.bit_length() - 1)], [[1 << i, 0] for i in range(6)]
    bits = run.bit_length() - 1
    registers, lanes = [*channels[:bits], *channels[bits + 2 :], rows[3]], channels[bits : bits + 2] + rows[:3]
    return gl.DistributedLinearLayout(registers, lanes, rows[4:], [], [64, dv])


@gluon.jit
def _join_legs(
    t: Pointers, n: Numbers, tile: Tile, first_row: gl.constexpr, acc: gl.tuple, ended: gl.tuple, C: gl.constexpr
) -> gl.tuple:
    weight, old_weight, ended = weigh_legs(t, n, tile, first_row, ended, C)
    acc = softmax.scaled(acc, weight)
    joined: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        joined += (add_legs(t, n, tile, first_row, i * C.value_width, acc[i], old_weight, C),)
    return joined, ended


@gluon.jit
def _write(
    t: Pointers, s: Strides, n: Numbers, tile: Tile, acc: gl.tuple, ended: gl.tuple, CONSUMER: gl.constexpr,
    C: gl.constexpr,
) -> None:  # fmt: skip
    factor = finish_rows(t, s, n, tile, CONSUMER * ROWS, ended, C)
    for i in gl.static_range(len(acc)):
        channel, sums = first_value_channel(tile, C) + i * C.value_width, acc[i]
        if C.float8_stages and i == 0:  # as `widen` left V
            sums = gl.convert_layout(regrouped(sums, 2), _output_layout(C.value_width, 4), assert_trivial=True)
        row_factor = softmax.per_row(factor, sums)
        if tile.splits > 1:
            write_piece(t, tile, CONSUMER * ROWS, channel, sums * row_factor, C)
        else:
            result = (sums * row_factor).to(t.out.dtype.element_ty)
            if C.wide_stores and i == 0:
                result = gl.convert_layout(result, _output_layout(C.value_width, 8))
            write_output(t, s, tile, CONSUMER * ROWS, channel, result, C)


@gluon.jit
def _attend(t: Pointers, s: Strides, n: Numbers, rings: _Rings, CONSUMER: gl.constexpr, C: gl.constexpr) -> None:
    EARLY_KEYS: gl.constexpr = C.early_keys if C.invariant else C.keys // 2  # invariance needs one order of adding
    # Start as if after a tile of one step, so that filling the pipeline needs no code of its own.
    nothing = gl.zeros([ROWS, C.keys], gl.float32, mma_layout(C.keys))
    acc: gl.tuple = (gl.zeros([ROWS, C.value_width], gl.float32, mma_layout(C.product_width)),)
    if C.value_tail:
        acc += (gl.zeros([ROWS, C.value_tail], gl.float32, mma_layout(C.value_tail)),)
    p = operand.between_tiles(operand.pack(nothing, rings.q.data.dtype, acc[0]))
    peak, _, total = softmax.no_sums(nothing, n.score_factor, C)
    factor = gl.full_like(peak, 1.0) if C.recast and not C.capped and t.bias is None else n.score_factor
    index, item, steps_before, careful = 0, 0, 1, gl.to_tensor(False)
    if CONSUMER == C.consumers - 1:
        _pass_turn(CONSUMER, C)

    while steps_before > 0:
        tile = hold_tile(rings.tiles, index)
        has_k, has_v = tile.steps > 0, index > 0
        slot = wait_full(rings.q, index * C.consumers + CONSUMER, has_k)
        if C.holds_queries:
            queries, down = hold_queries(rings.q, slot, C)
            release(rings.q, slot, True)
        else:
            queries, down = (slot,), recast_queries(rings.q, slot, C) if C.recast else slot
            hopper.fence_async_shared()
        f = factors(t, s, n, tile, CONSUMER * ROWS, down if C.recast else None, C)

        # This tile's first scores go with the previous tile's last P V.
        scores, pending, v_slot = _multiply(
            t, s, n, f, rings, tile, queries, (p, acc, steps_before > 1), item, 0, has_k, has_v, True, CONSUMER, C
        )
        scores, sums = softmax.first_sums(scores, f.score, C)
        weights, sums = softmax.weigh(scores, sums, 0, EARLY_KEYS, f.score, C)
        if C.early_keys > 0:
            softmax.keep_before_wait(sums.total)
        weights, sums = softmax.weigh(weights, sums, EARLY_KEYS, C.keys, f.score, C)
        acc = _await_values(pending)
        release(rings.v, v_slot, has_v)
        p = operand.between_tiles(operand.pack(weights, rings.q.data.dtype, acc[0]))
        if has_v:
            ended = softmax.end(peak, total, f.score if t.k_scale is None and not C.recast else factor, C)
            finished = reread_tile(rings.tiles, index - 1)
            if C.leg_steps:
                acc, ended = _join_legs(t, n, finished, CONSUMER * ROWS, acc, ended, C)
            if C.leg_steps == 0 or finished.goes_on == 0:
                _write(t, s, n, finished, acc, ended, CONSUMER, C)

        start, stop = clear_steps(t, n, tile, CONSUMER * ROWS, C)
        start = gl.maximum(gl.minimum(start, tile.steps), 1)
        stop, last = gl.maximum(stop, start), tile.steps
        if C.consumers == 2 and CONSUMER > 0:  # three lose by it
            if (tile.row + CONSUMER * ROWS >= tile.q_len * C.group) & has_k:
                _stand_by(rings, item + 1, item + tile.steps, CONSUMER, C)
                start, stop, last = gl.to_tensor(1), gl.to_tensor(1), gl.to_tensor(1)
        state = operand.within_tile(p, rings.q.data.dtype, acc[0]), acc, sums
        state = _steps(t, s, n, f, rings, tile, queries, state, item, 1, start, True, CONSUMER, C)
        if C.optimistic:
            state, careful = _optimistic_steps(
                t, s, n, f, rings, tile, queries, state, careful, item, start, stop, CONSUMER, C
            )
        else:
            state = _steps(t, s, n, f, rings, tile, queries, state, item, start, stop, False, CONSUMER, C)
        if C.windowed:
            state = _steps(t, s, n, f, rings, tile, queries, state, item, stop, last, True, CONSUMER, C)
        p, acc, peak, total = operand.between_tiles(state[0]), state[1], state[2].peak, state[2].total
        release(rings.q, slot, not C.holds_queries)
        signal(rings.tiles.ring.empty, slot_of(rings.tiles.ring.empty, index - 1), has_v)  # the warps just met
        index, item, steps_before, factor = index + 1, item + tile.steps, tile.steps, f.score


@gluon.jit
def _load(
    t: Pointers, s: Strides, n: Numbers, tiles: Tiles, cache: gl.tensor, ring: Ring, own: gl.shared_memory_descriptor,
    tails: gl.tuple, VALUES: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    if C.box == 1:
        stream_rows(t, s, n, tiles, own, ring, VALUES, C)
    else:
        stream_boxes(
            t, s, n, tiles, cache, (ring,), (own,) if VALUES else None, tails if len(tails) else None, VALUES, C
        )


@gluon.jit
def _new_float8_ring(CHANNELS: gl.constexpr, SIZE: gl.constexpr, LOADERS: gl.constexpr, C: gl.constexpr) -> Ring:
    """For CHANNELS of a head of SIZE. A gather puts the tail in the same 128 bytes."""
    WIDTH: gl.constexpr = 128 if C.box == 1 else float8_box_width(SIZE)
    data = new_buffers(gl.float8e4nv, [C.float8_stages * ((CHANNELS + WIDTH - 1) // WIDTH), C.keys, WIDTH])
    return new_ring(data, C.float8_stages, LOADERS, 1)


@gluon.jit
def _loaded_tails(tails: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    """Where TMA puts them."""
    WIDTH: gl.constexpr = tails.shape[2]
    return new_buffers(gl.float8e4nv, [C.float8_stages, C.keys, WIDTH]) if C.float8_stages else tails


@gluon.jit
def prefill(
    t: Pointers, s: Strides, n: Numbers, C: gl.constexpr, keys: gl.tensor, values: gl.tensor, key_tails: gl.tensor,
    value_tails: gl.tensor,
) -> None:  # fmt: skip
    declare_vote()
    LOADERS: gl.constexpr = 32 if C.box == 1 else 1  # threads that say when their copies have landed
    FLOAT8: gl.constexpr = C.float8_stages > 0
    dtype: gl.constexpr = gl.float16 if FLOAT8 else t.query.dtype.element_ty
    q = new_tile_ring(dtype, C.query_stages * C.consumers, ROWS, C.d, 32, 1)
    k = new_tile_ring(dtype, C.stages, C.keys, 64 if C.key_tail else C.d, 1 if FLOAT8 else LOADERS, C.consumers)
    v = new_tile_ring(dtype, C.stages, C.keys, C.value_width, 1 if FLOAT8 else LOADERS, C.consumers)
    if FLOAT8:
        loaded_k = _new_float8_ring(64 if C.key_tail else C.d, C.d, LOADERS, C)
        loaded_v = _new_float8_ring(C.value_width, C.dv, LOADERS, C)
    tiles = new_tiles(C.consumers + (4 if FLOAT8 else 3))
    if C.box == 1:
        k_own = gl.allocate_shared_memory(gl.int32, [C.keys], PLAIN)
        v_own = gl.allocate_shared_memory(gl.int32, [C.keys], PLAIN)
    else:
        v_own = new_barriers(1, 1)
        k_own = v_own  # K needs none
    rings = _Rings(
        tiles, q, k, v, new_buffers(dtype, [C.stages, C.keys, C.key_tail]) if C.key_tail else None,
        new_buffers(dtype, [C.stages, C.keys, C.value_tail]) if C.value_tail else None,
    )  # fmt: skip
    k_tails: gl.tuple = (key_tails,) if t.key_rope is not None else ()
    v_tails: gl.tuple = ()
    if C.key_tail and C.box > 1:
        k_tails = key_tails, _loaded_tails(rings.k_tails, C)
    if C.value_tail and C.box > 1:
        v_tails = value_tails, _loaded_tails(rings.v_tails, C)
    hopper.fence_async_shared()
    begin(C)

    # The first role gets the registers that the others leave: as many as the other consumers.
    if FLOAT8:
        CROWDED: gl.constexpr = C.value_width > 128 or C.holds_queries
        gl.warp_specialize([
            (_attend, (t, s, n, rings, 0, C)),
            (_attend, (t, s, n, rings, 1, C)),
            (widen, (tiles, (loaded_k, k_tails[1:], k, rings.k_tails), (loaded_v, v_tails[1:], v, rings.v_tails), C)),
            (_load, (t, s, n, tiles, keys, loaded_k, k_own, k_tails, False, C)),
            (_load, (t, s, n, tiles, values, loaded_v, v_own, v_tails, True, C)),
            (stream_queries, (t, s, tiles, q, C)),
            (schedule, (t, s, n, tiles, C)),
        ], [4, 4, 1, 1, 1, 1], [224, 40, 24, 24, 24, 24] if CROWDED else [216, 48, 32, 32, 32, 32])  # fmt: skip
    elif C.consumers == 2:
        gl.warp_specialize([
            (_attend, (t, s, n, rings, 0, C)),
            (_attend, (t, s, n, rings, 1, C)),
            (_load, (t, s, n, tiles, keys, k, k_own, k_tails, False, C)),
            (_load, (t, s, n, tiles, values, v, v_own, v_tails, True, C)),
            (stream_queries, (t, s, tiles, q, C)),
            (schedule, (t, s, n, tiles, C)),
        ], [4, 1, 1, 1, 1], [232, 40, 40, 40, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_attend, (t, s, n, rings, 0, C)),
            (_attend, (t, s, n, rings, 1, C)),
            (_attend, (t, s, n, rings, 2, C)),
            (_load, (t, s, n, tiles, keys, k, k_own, k_tails, False, C)),
            (_load, (t, s, n, tiles, values, v, v_own, v_tails, True, C)),
            (stream_queries, (t, s, tiles, q, C)),
            (schedule, (t, s, n, tiles, C)),
        ], [4, 4, 1, 1, 1, 1], [160, 160, 32, 32, 32, 32])  # fmt: skip
