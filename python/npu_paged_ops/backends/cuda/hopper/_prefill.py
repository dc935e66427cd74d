"""Paged prefill. One persistent program an SM runs these roles, joined by rings:

    schedule        1 warp        claims the next tile
    _load_queries   1 warp        gathers Q with cp.async, so that any group size packs densely
    _load_pages     1 warp each   streams K or V in blocks
    _attend         4 warps each  two or three consumers of 64 rows, which take turns on the tensor cores

A consumer's step issues this block's Q K^T and the previous block's P V, then runs the softmax while they and the
other consumers' products execute. The steps run on across tiles, so the pipeline fills and drains once a launch.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from npu_paged_ops.backends.cuda._common import begin
from npu_paged_ops.backends.cuda.hopper import _softmax, _weights
from npu_paged_ops.backends.cuda.hopper._compat import PTXAS_13, gather_load, reinterpret
from npu_paged_ops.backends.cuda.hopper._loading import block_pages, copy_block
from npu_paged_ops.backends.cuda.hopper._results import finish_rows, write_output, write_piece
from npu_paged_ops.backends.cuda.hopper._rings import (
    SWIZZLE,
    SWIZZLED,
    Ring,
    new_barriers,
    new_ring,
    release,
    rolled,
    wait_empty,
    wait_full,
)
from npu_paged_ops.backends.cuda.hopper._scheduler import schedule
from npu_paged_ops.backends.cuda.hopper._softmax import LOWEST, ROWS, mma_layout
from npu_paged_ops.backends.cuda.hopper._tiles import (
    Tile,
    Tiles,
    ask_for_next,
    hold_tile,
    let_go,
    new_tiles,
    report_totals,
    reread_tile,
    row_pointers,
    send_report,
    take_tile,
)

_TURN_BARRIER = gl.constexpr(12)  # first of the consumers' named barriers; Triton numbers its own from 0


class _Rings(NamedTuple):
    tiles: Tiles
    q: Ring
    k: Ring
    v: Ring


@gluon.jit
def _load_queries(t: gl.tuple, s: gl.tuple, rings: _Rings, C: gl.constexpr) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0])
    rows = gl.arange(0, 8, gl.SliceLayout(1, layout))
    channels = gl.arange(0, SWIZZLE, gl.SliceLayout(0, layout))[None, :]
    tile, index = take_tile(rings.tiles, 0), 0
    while tile.blocks > 0:
        for consumer in range(rolled(C.consumers)):
            slot = wait_empty(rings.q, index * C.consumers + consumer)
            q = rings.q.data.index(slot)
            octets = reinterpret(q, q.dtype, [C.dv // SWIZZLE * 8, 8, SWIZZLE], SWIZZLED)
            for i in range(rolled(ROWS // 8)):
                pointers, exists = row_pointers(t.query, s.query, tile, consumer * ROWS + i * 8 + rows, C)
                for j in gl.static_range(C.dv // SWIZZLE):
                    gather_load(octets.index(j * 8 + i), pointers + j * SWIZZLE + channels, exists)
            async_copy.mbarrier_arrive(rings.q.full.index(slot), increment_count=False)
        index += 1
        tile = take_tile(rings.tiles, index)


@gluon.jit
def _load_pages(
    table: gl.tensor, strides: gl.tuple, n: gl.tuple, tiles: Tiles, ring: Ring, cache: gl.tensor,
    landed: gl.shared_memory_descriptor, C: gl.constexpr,
) -> None:  # fmt: skip
    """`landed` is None for K."""
    tile, index, item, cleaned = take_tile(tiles, 0), 0, 0, 0
    while tile.blocks > 0:
        upcoming = block_pages(table, strides, n, tile, tile.last_block, C)
        for step in range(tile.blocks):
            if landed is None:
                ask_for_next(tiles, tile, step)
            block = tile.last_block - step
            pages, upcoming = upcoming, block_pages(table, strides, n, tile, block - 1, C)
            cleaned = copy_block(ring, item, cache, 0, None, pages, n, tile, block, landed, cleaned, C)
            item += 1
        index += 1
        tile = take_tile(tiles, index)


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
def _multiply(
    rings: _Rings, q_slot: gl.tensor, p: gl.tensor, acc: gl.tensor, keep_acc: gl.tensor, item: gl.tensor,
    has_k: gl.tensor, has_v: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """This step's scores, and the previous step's P V still in flight. Without K or V, that one is garbage."""
    # Not visibly constant: hoisted from the loops, the 16 descriptors of a wide head's queries would spill.
    q = rings.q.data.index(q_slot + (item >> 31 if C.dv > 128 else 0))
    p = _weights.as_operand(p, q.dtype, acc)
    k_slot = wait_full(rings.k, item, has_k)
    _await_turn(CONSUMER)
    scores = gl.zeros([ROWS, C.keys], gl.float32, mma_layout(C.keys))
    scores = hopper.warpgroup_mma(q, rings.k.data.index(k_slot).permute([1, 0]), scores, use_acc=False, is_async=True)
    v_slot = wait_full(rings.v, item - 1, has_v)
    pending = hopper.warpgroup_mma(p, rings.v.data.index(v_slot), acc, use_acc=keep_acc, is_async=True)
    _pass_turn(CONSUMER, C)
    scores = hopper.warpgroup_mma_wait(1, [scores])
    release(rings.k, k_slot, has_k)
    return scores, pending, v_slot


@gluon.jit
def _steps(
    n: gl.tuple, rings: _Rings, tile: Tile, q_slot: gl.tensor, state: gl.tuple, item: gl.tensor,
    start: gl.tensor, stop: gl.tensor, MASKED: gl.constexpr, CONSUMER: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    OPTIMISTIC: gl.constexpr = C.optimistic and not MASKED
    # Left to itself, ptxas 13 packs the weights before the wait for P V, and must then copy them. With two consumers,
    # it pays to weigh three quarters of the keys before that wait, and the rest between the packing instructions.
    STAGED: gl.constexpr = OPTIMISTIC and PTXAS_13 and C.consumers == 2
    EARLY: gl.constexpr = C.keys * 3 // 4
    p, acc, top, total = state
    if not MASKED:
        p = _weights.before_loop(p, item)
    for step in range(start, stop):
        scores, pending, v_slot = _multiply(rings, q_slot, p, acc, step > 1, item + step, True, True, CONSUMER, C)
        scores = _softmax.cap(scores, n, C)
        if MASKED:
            scores = _softmax.mask(scores, n, tile, CONSUMER * ROWS, tile.last_block - step, C)
        if STAGED:
            weights, total = _softmax.weigh_keys(scores * _softmax.score_scale(n, C) - top[:, None], total, 0, EARLY, C)
            _weights.keep_order(item + 1)
        elif OPTIMISTIC:
            weights, total = _softmax.optimistic_step(scores, top, total, _softmax.score_scale(n, C), C)
        else:
            weights, decay, top, total = _softmax.softmax_step(scores, top, total, _softmax.score_scale(n, C), C)
        acc = hopper.warpgroup_mma_wait(0, [pending])
        release(rings.v, v_slot, True)
        if OPTIMISTIC:
            _weights.keep_order(item)
            if STAGED:
                weights, total = _softmax.weigh_keys(weights, total, EARLY, C.keys, C)
            p = _weights.pack(weights, rings.q.data.dtype, acc)
        elif PTXAS_13:  # there, packing first would take registers that the product in flight still reads
            acc, p = _softmax.rescale(acc, decay), _weights.pack(weights, rings.q.data.dtype, acc)
        else:
            p, acc = _weights.pack(weights, rings.q.data.dtype, acc), _softmax.rescale(acc, decay)
    return p, acc, top, total


@gluon.jit
def _write(
    t: gl.tuple, s: gl.tuple, n: gl.tuple, tiles: Tiles, index: gl.tensor, acc: gl.tensor, top: gl.tensor,
    total: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    tile = reread_tile(tiles, index)
    factor = finish_rows(t, s, n, tile, CONSUMER * ROWS, top, total, C)
    if tile.splits > 1:
        write_piece(t, tile, CONSUMER * ROWS, 0, acc, C)
    else:
        layout: gl.constexpr = gl.BlockedLayout([4, 8], [4, 8], [4, 1], [1, 0])  # each warp keeps its own rows
        result = (acc * _softmax.per_row(factor, acc)).to(t.out.dtype.element_ty)
        write_output(t, s, tile, CONSUMER * ROWS, 0, gl.convert_layout(result, layout), C)
    let_go(tiles, index)


@gluon.jit
def _attend(t: gl.tuple, s: gl.tuple, n: gl.tuple, rings: _Rings, CONSUMER: gl.constexpr, C: gl.constexpr) -> None:
    # Start as if after a tile of one block, so that filling the pipeline needs no code of its own.
    nothing = gl.zeros([ROWS, C.keys], gl.float32, mma_layout(C.keys))
    acc = gl.zeros([ROWS, C.dv], gl.float32, mma_layout(C.dv))
    p = _weights.between_tiles(_weights.pack(nothing, rings.q.data.dtype, acc))
    top, total = _softmax.row_max(nothing), _softmax.lane_sums(nothing, C)
    index, item, blocks_before = 0, 0, 1
    if CONSUMER == C.consumers - 1:
        _pass_turn(CONSUMER, C)

    while blocks_before > 0:
        tile = hold_tile(rings.tiles, index)
        has_k, has_v = tile.blocks > 0, index > 0
        q_slot = wait_full(rings.q, index * C.consumers + CONSUMER, has_k)
        hopper.fence_async_shared()

        # This tile's first scores go with the previous tile's last P V.
        scores, pending, v_slot = _multiply(rings, q_slot, p, acc, blocks_before > 1, item, has_k, has_v, CONSUMER, C)
        scores = _softmax.mask(_softmax.cap(scores, n, C), n, tile, CONSUMER * ROWS, tile.last_block, C)
        first_top = gl.maximum(_softmax.row_max(scores) * _softmax.score_scale(n, C), LOWEST)
        weights = gl.exp2(scores * _softmax.score_scale(n, C) - first_top[:, None])
        first_total = _softmax.lane_sums(weights, C)
        acc = hopper.warpgroup_mma_wait(0, [pending])
        release(rings.v, v_slot, has_v)
        p = _weights.between_tiles(_weights.pack(weights, rings.q.data.dtype, acc))
        if has_v:
            _write(t, s, n, rings.tiles, index - 1, acc, top, total, CONSUMER, C)

        start, stop = _softmax.clear_steps(n, tile, CONSUMER * ROWS, C)
        start = gl.maximum(gl.minimum(start, tile.blocks), 1)
        stop = gl.maximum(stop, start)
        state = _weights.within_tile(p, rings.q.data.dtype, acc), acc, first_top, first_total
        state = _steps(n, rings, tile, q_slot, state, item, 1, start, True, CONSUMER, C)
        state = _steps(n, rings, tile, q_slot, state, item, start, stop, False, CONSUMER, C)
        report_totals(rings.tiles, index, state[3], CONSUMER, C)
        if C.windowed:
            state = _steps(n, rings, tile, q_slot, state, item, stop, tile.blocks, True, CONSUMER, C)
        p, acc, top, total = _weights.between_tiles(state[0]), state[1], state[2], state[3]
        release(rings.q, q_slot, True)
        send_report(rings.tiles, index, C)
        index, item, blocks_before = index + 1, item + tile.blocks, tile.blocks


@gluon.jit
def prefill(t: gl.tuple, s: gl.tuple, n: gl.tuple, C: gl.constexpr, keys: gl.tensor, values: gl.tensor) -> None:
    Q_SLOTS: gl.constexpr = C.query_stages * C.consumers
    q = new_ring(gl.allocate_shared_memory(keys.dtype, [Q_SLOTS, ROWS, C.dv], SWIZZLED), Q_SLOTS, 32, 1)
    k = new_ring(gl.allocate_shared_memory(keys.dtype, [C.stages, C.keys, C.dv], SWIZZLED), C.stages, 1, C.consumers)
    v = new_ring(gl.allocate_shared_memory(keys.dtype, [C.stages, C.keys, C.dv], SWIZZLED), C.stages, 1, C.consumers)
    rings, landed = _Rings(new_tiles(C.consumers + 3, C), q, k, v), new_barriers(C.stages, 1)
    v_table = t.block_table if t.value_block_table is None else t.value_block_table
    v_strides = s.block_table if t.value_block_table is None else s.value_block_table
    hopper.fence_async_shared()
    begin(C)

    # The first role gets the registers that the others leave: as many as the other consumers.
    if C.consumers == 2:
        gl.warp_specialize([
            (_attend, (t, s, n, rings, 0, C)),
            (_attend, (t, s, n, rings, 1, C)),
            (_load_pages, (t.block_table, s.block_table, n, rings.tiles, k, keys, None, C)),
            (_load_pages, (v_table, v_strides, n, rings.tiles, v, values, landed, C)),
            (_load_queries, (t, s, rings, C)),
            (schedule, (t, n, rings.tiles, C)),
        ], [4, 1, 1, 1, 1], [232, 40, 40, 40, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_attend, (t, s, n, rings, 0, C)),
            (_attend, (t, s, n, rings, 1, C)),
            (_attend, (t, s, n, rings, 2, C)),
            (_load_pages, (t.block_table, s.block_table, n, rings.tiles, k, keys, None, C)),
            (_load_pages, (v_table, v_strides, n, rings.tiles, v, values, landed, C)),
            (_load_queries, (t, s, rings, C)),
            (schedule, (t, n, rings.tiles, C)),
        ], [4, 4, 1, 1, 1, 1], [160, 160, 32, 32, 32, 32])  # fmt: skip
