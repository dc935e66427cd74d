"""The loaders of queries. They gather with cp.async, so that any group size packs densely."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...common import Pointers, Strides, float16_range
from ...runtime.gluon import barrier, gather_load
from .addresses import column_start, is_new, row_pointers
from .rings import Ring, column_runs, panel_of, panels, publish, row_width, wait_empty
from .softmax import mma_layout, per_row
from .tiles import ROWS, Tile, Tiles, take_tile
from .warps import rolled

_COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def stream_queries(t: Pointers, s: Strides, tiles: Tiles, ring: Ring, C: gl.constexpr) -> None:
    """A role of one warp. The softmax needs a positive factor, so the sign of `k_scale` goes into the queries."""
    WIDTH: gl.constexpr = row_width(ring.data.dtype)
    layout: gl.constexpr = gl.BlockedLayout([1, WIDTH // 8], [8, 4], [1, 1], [1, 0])
    rows = gl.arange(0, 8, gl.SliceLayout(1, layout))
    channels = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    tile, index = take_tile(tiles, 0), 0
    while tile.steps > 0:
        for consumer in range(rolled(C.consumers)):
            slot = wait_empty(ring, index * C.consumers + consumer)
            for i in range(rolled(ROWS // 8)):
                pointers, exists = row_pointers(t.query, s.query, tile, consumer * ROWS + i * 8 + rows, C)
                for j in gl.static_range((C.d + WIDTH - 1) // WIDTH):
                    own = column_start(j * WIDTH, C.key_tail if C.key_tail and j else WIDTH, C.d, tile, C) + channels
                    target, source = column_runs(ring, slot, j, 8, i), pointers + own
                    if t.q_rope is not None and (j + 1) * WIDTH == C.d:
                        source = row_pointers(t.q_rope, s.q_rope, tile, consumer * ROWS + i * 8 + rows, C)[0] + channels
                    wanted = exists if (j + 1) * WIDTH <= C.d else exists & is_new(own, j * WIDTH, C.d, tile, C)
                    if t.k_scale is not None and tile.factor_bits < 0:
                        target.store((-gl.load(source, wanted, 0.0)).to(target.dtype, bitcast=True))
                        publish()
                    else:
                        gather_load(target, source.to(gl.pointer_type(target.dtype)), wanted)
            async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)
        index += 1
        tile = take_tile(tiles, index)


@gluon.jit
def _recast(columns: gl.tuple, largest: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Turns bfloat16 queries into float16 in place. Returns their `float16_range`, which takes in `largest`."""
    layout: gl.constexpr = mma_layout(64)
    for j in gl.static_range(len(columns)):
        q = columns[j].load(layout).to(gl.bfloat16, bitcast=True)
        largest = gl.maximum(largest, gl.max(gl.abs(q.to(gl.float32)), 1))
    up, down = float16_range(largest)
    for j in gl.static_range(len(columns)):
        q = columns[j].load(layout).to(gl.bfloat16, bitcast=True)
        columns[j].store((q.to(gl.float32) * up[:, None]).to(gl.float16))
    publish()
    return up, gl.convert_layout(down, gl.SliceLayout(1, mma_layout(C.keys)), assert_trivial=True)


@gluon.jit
def recast_queries(ring: Ring, slot: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """`_recast` for a consumer's queries. Returns the factor that undoes it."""
    columns: gl.tuple = ()
    for j in gl.static_range((C.d + 63) // 64):
        columns += (column_runs(ring, slot, j, ROWS, 0),)
    return _recast(columns, gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, mma_layout(64))), C)[1]


@gluon.jit
def _recast_operand(q: gl.tensor, up: gl.tensor) -> gl.tensor:
    """PTX: one by one, the values would take more registers than there are."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 a, b; mul.rn.bf16x2 b, $1, $2; shl.b32 a, b, 16; and.b32 b, b, 0xffff0000;"
        "cvt.rn.f16x2.f32 $0, b, a; }",
        "=r,r,r", [q, per_row(up.to(gl.bfloat16), q)], gl.float16, True, 2,
    )  # fmt: skip


@gluon.jit
def hold_queries(ring: Ring, slot: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """A consumer's panels as wgmma operands in registers, and the factor that undoes any recast.

    Widening float8 leaves shared memory little bandwidth to spare, and no room for the next tile's queries.
    """
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(C.keys))
    held: gl.tuple = ()
    for b in gl.static_range(panels(ring)):
        held += (panel_of(ring, slot, b).load(gl.DotOperandLayout(0, mma_layout(C.keys), 2)),)
    down = gl.zeros([ROWS], gl.float32, by_row)
    if C.recast:
        largest = down
        for b in gl.static_range(len(held)):
            sizes = gl.max(gl.abs(held[b].to(gl.bfloat16, bitcast=True).to(gl.float32)), 1)
            largest = gl.maximum(largest, gl.convert_layout(sizes, by_row, assert_trivial=True))
        up, down = float16_range(largest)
        recast: gl.tuple = ()
        for b in gl.static_range(len(held)):
            recast += (_recast_operand(held[b], up),)
        held = recast
    return held, down


@gluon.jit
def _tile_pointers(
    x: gl.tensor, strides: gl.tuple, tile: Tile, WIDTH: gl.constexpr, layout: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """`row_pointers` for [ROWS, WIDTH]."""
    pointers, exists = row_pointers(x, strides, tile, gl.arange(0, ROWS, gl.SliceLayout(1, layout)), C)
    return pointers + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :], exists


@gluon.jit
def _gather_rows(
    target: gl.shared_memory_descriptor, x: gl.tensor, strides: gl.tuple, tile: Tile, C: gl.constexpr
) -> gl.tuple:
    """Returns the target's columns."""
    x = x.to(gl.pointer_type(target.dtype))
    gather_load(target, *_tile_pointers(x, strides, tile, target.shape[1], _COPYING, C))
    columns: gl.tuple = ()
    for j in gl.static_range(target.shape[1] // 64):
        columns += (target.slice(64 * j, 64, dim=1),)
    return columns


@gluon.jit
def load_mla_queries(
    t: Pointers, s: Strides, tile: Tile, right: gl.shared_memory_descriptor, rope: gl.shared_memory_descriptor,
    C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Fills `right` and `rope`. Returns the left half as a wgmma operand, and the factor that undoes any `_recast`.

    The sign of `k_scale` goes into all.
    """
    HALF: gl.constexpr = right.shape[1]
    columns = _gather_rows(right, t.query + HALF, s.query, tile, C)
    if t.q_rope is not None:
        columns += _gather_rows(rope, t.q_rope, s.q_rope, tile, C)
    async_copy.commit_group()
    operand: gl.constexpr = gl.DotOperandLayout(0, mma_layout(C.keys), 2)
    left = gl.load(*_tile_pointers(t.query, s.query, tile, HALF, operand, C), 0.0)
    async_copy.wait_group(0)
    down = gl.to_tensor(1.0)
    if C.recast:
        largest = gl.max(gl.abs(left).to(gl.float32), 1)
        barrier()
        up, down = _recast(columns, gl.convert_layout(largest, gl.SliceLayout(1, mma_layout(64)), True), C)
        left = _recast_operand(left, up)
    if t.k_scale is not None:
        # PTX: under the branch, Triton 3.8 would give each value a register of its own, and spill.
        signs = gl.where(tile.factor_bits < 0, -0x8000, 0).to(gl.int16)
        left = gl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r", [left, signs], left.dtype, True, 2)
        if tile.factor_bits < 0:
            barrier()
            for j in gl.static_range(len(columns)):
                columns[j].store(-columns[j].load(_COPYING))
    publish()
    return left, down
