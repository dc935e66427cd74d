"""The loaders of queries. They gather with cp.async, so that any group size packs densely."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...common import LOG2E, Pointers, Strides, float16_range
from ...runtime.gluon import barrier, gather_load, reinterpret, row_width, swizzled
from .addresses import column_start, is_new, regrouped, row_pointers
from .rings import Ring, column_runs, panel_of, panels, publish, wait_empty
from .softmax import mma_layout, per_row
from .tiles import ROWS, TINY_FACTOR, Tile, Tiles, take_tile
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
def recast_queries(ring: Ring, slot: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Turns a consumer's bfloat16 queries into float16, in place and in `float16_range`. Returns what undoes that."""
    layout: gl.constexpr = mma_layout(64)
    largest = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout))
    for j in gl.static_range((C.d + 63) // 64):
        q = column_runs(ring, slot, j, ROWS, 0).load(layout).to(gl.bfloat16, bitcast=True)
        largest = gl.maximum(largest, gl.max(gl.abs(q.to(gl.float32)), 1))
    up, down = float16_range(largest)
    for j in gl.static_range((C.d + 63) // 64):
        column = column_runs(ring, slot, j, ROWS, 0)
        column.store((column.load(layout).to(gl.bfloat16, bitcast=True).to(gl.float32) * up[:, None]).to(gl.float16))
    publish()
    return gl.convert_layout(down, gl.SliceLayout(1, mma_layout(C.keys)), assert_trivial=True)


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
    """`row_pointers` for [C.rows, WIDTH]."""
    pointers, exists = row_pointers(x, strides, tile, gl.arange(0, C.rows, gl.SliceLayout(1, layout)), C)
    return pointers + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :], exists


@gluon.jit
def load_mla_queries(
    t: Pointers, s: Strides, tile: Tile, right: gl.shared_memory_descriptor, rope: gl.shared_memory_descriptor,
    C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fills `right` and `rope`. Returns the left half as a wgmma operand."""
    HALF: gl.constexpr = right.shape[1]
    gather_load(right, *_tile_pointers(t.query + HALF, s.query, tile, HALF, _COPYING, C))
    if t.q_rope is not None:
        gather_load(rope, *_tile_pointers(t.q_rope, s.q_rope, tile, rope.shape[1], _COPYING, C))
    async_copy.commit_group()
    operand: gl.constexpr = gl.DotOperandLayout(0, mma_layout(C.keys), 2)
    left = gl.load(*_tile_pointers(t.query, s.query, tile, HALF, operand, C), 0.0)
    async_copy.wait_group(0)
    publish()
    return left


@gluon.jit
def load_regrouped_queries(
    t: Pointers, s: Strides, tile: Tile, q: gl.shared_memory_descriptor, factors: gl.shared_memory_descriptor,
    C: gl.constexpr,
) -> None:  # fmt: skip
    """Fills `mla_float8`'s panels in `float16_range`, `regrouped` as its keys are, and with the sign of `k_scale`.

    `factors` gets what is then left to multiply each row's q.k by, in units of log 2.
    """
    PANELS: gl.constexpr = q.shape[0]
    given = reinterpret(q, t.query.dtype.element_ty, [PANELS, C.rows, 64], swizzled(gl.float16))
    pointers, exists = _tile_pointers(t.query, s.query, tile, 64, _COPYING, C)
    for j in range(rolled(C.dv // 64)):
        gather_load(given.index(j), pointers + 64 * j, exists)
    if t.q_rope is not None:
        gather_load(given.index(PANELS - 1), *_tile_pointers(t.q_rope, s.q_rope, tile, 64, _COPYING, C))
    async_copy.commit_group()
    async_copy.wait_group(0)

    # PTX: Triton would compare them one by one, in float32.
    asm: gl.constexpr = "max.xorsign.abs.bf16x2 $0, $1, $2;" if C.recast else "max.xorsign.abs.f16x2 $0, $1, $2;"
    sizes = gl.zeros([C.rows, 64], given.dtype, _COPYING)
    for j in gl.static_range(PANELS):
        sizes = gl.inline_asm_elementwise(asm, "=r,r,r", [sizes, given.index(j).load(_COPYING)], given.dtype, True, 2)
    up, down = float16_range(gl.max(gl.abs(sizes.to(gl.float32)), 1))
    factor = tile.factor_bits.to(gl.float32, bitcast=True)
    up, down = gl.where(factor < 0, -up, up), down * (gl.abs(factor) * LOG2E)
    for j in range(rolled(PANELS)):
        panel = given.index(j).load(_COPYING).to(gl.float32) * up[:, None]
        barrier()
        q.index(j).store(regrouped(panel.to(gl.float16), 4))
    factors.store(gl.where(down < TINY_FACTOR, TINY_FACTOR, down))
    publish()
