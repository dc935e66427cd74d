"""What turns a consumer's products into scores: scales, the cap, ALiBi, the bias and the masks.

A row's scores lie in 4 lanes: key 8 i + 2 lane + j is that lane's value (i, j).
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import LOG2E, Pointers, Strides, at, at2
from ...runtime.gluon import PTXAS_13
from ..problem import Numbers
from ..visibility import oldest_key, visible, visible_within
from .addresses import tile_rows
from .operand import keep_order
from .softmax import mma_layout, per_row
from .tiles import ROWS, TINY_FACTOR, Tile


class Factors(NamedTuple):
    """All are positive. The last factor is left to the softmax, whose exponential applies it at no cost.

    Each is a scalar, or has a value for each row.
    """

    product: gl.tensor  # of q.k
    score: gl.tensor  # of what `adjust` returns
    slopes: gl.tensor  # [ROWS]: ALiBi's, over `score`. Without ALiBi, anything


@gluon.jit
def _queries(tile: Tile, rows: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The rows' tokens in the batch, heads and positions. One that does not exist repeats the last token."""
    token, head, _ = tile_rows(tile, rows, C)
    token = gl.minimum(token, tile.q_len - 1)
    return tile.q_start + token, head, tile.kv_len - tile.q_len + token


@gluon.jit
def factors(
    t: Pointers, s: Strides, n: Numbers, tile: Tile, first_row: gl.constexpr, down: gl.tensor, C: gl.constexpr
) -> Factors:
    """`down` is None, or what `recast_queries` returned."""
    product = n.score_factor if t.k_scale is None else gl.abs(tile.factor_bits.to(gl.float32, bitcast=True))
    if down is not None:
        product = gl.where(product * down < TINY_FACTOR, TINY_FACTOR, product * down)
    score = gl.to_tensor(1.0) if t.bias is not None else n.softcap if C.capped else product
    slopes = score
    if t.alibi_slopes is not None:
        head = _queries(tile, first_row + gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(C.keys))), C)[1]
        slopes = gl.load(at(t.alibi_slopes, s.alibi_slopes, head), tile.steps > 0, 0.0).to(gl.float32) / score
    return Factors(product, score, slopes)


@gluon.jit
def _tanh(x: gl.tensor, factor: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The hardware's own is good to 8e-6, which a cap of 100 makes a fifth of a bfloat16 weight's rounding. That is too
    rough for float16, and for an LSE."""
    if C.rough_tanh:  # PTX: Triton has no name for it
        x = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x * factor], gl.float32, True, 1)
    else:
        grown = gl.exp2(x * (factor * 2 * LOG2E)) + 1
        # PTX: a division would add range checks, which a divisor of at least 1 does not need.
        x = 1 - 2 * gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [grown], gl.float32, True, 1)
    return x


@gluon.jit
def _from_lanes(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x.reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def touch_bias(
    t: Pointers, s: Strides, tile: Tile, first_row: gl.constexpr, kv_tile: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Loads a value from each 32-byte sector of a KV tile's bias, which so comes to L1 while the scores are computed.

    `adjust` has registers for only ten loads at a time, and would wait for L2 six times. Prefetch instructions are
    slower than this on a busy GPU.
    """
    POINTS: gl.constexpr = max(C.keys * t.bias.dtype.element_ty.primitive_bitwidth // 256, 8)
    layout: gl.constexpr = mma_layout(8)
    token, head, _ = _queries(tile, first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout)), C)
    start, keys = kv_tile * C.keys, gl.arange(0, POINTS, gl.SliceLayout(0, layout))[None, :] * (C.keys // POINTS)
    left = gl.where(tile.steps > 0, tile.kv_len - start, 0)
    return gl.load((at2(t.bias, s.bias, token, head) + start)[:, None] + keys, keys < left, 0.0).to(gl.float32)


@gluon.jit
def await_bias(touched: gl.tensor, count: gl.tensor) -> None:
    """PTX: ptxas drops loads that nothing uses. This store never happens, as `count` is not negative."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 a; and.b32 a, $1, $2; setp.ne.b32 p, a, 0; @p st.volatile.shared.b32 [a], a; }",
        "=r,r,r", [touched.to(gl.int32, bitcast=True), count >> 31], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _add_bias_below(
    scores: gl.tensor, factor: gl.tensor, bias: gl.tensor, end: gl.tensor, tile: Tile, C: gl.constexpr
) -> gl.tensor:
    keys = gl.arange(0, C.keys, gl.SliceLayout(0, scores.type.layout))[None, :]
    if PTXAS_13:  # it would keep a lane's keys through the loops, and load all at once. Either spills
        for half in gl.static_range(2):
            chosen = keys // (C.keys // 2) == half  # known for each register, as is a key less its lane's bits
            loaded = gl.load(bias, chosen & (keys & ~6 < end - (keys & 6)), 0.0)
            scores = gl.where(chosen, gl.fma(scores, factor, loaded.to(gl.float32)), scores)
            keep_order(tile.steps)
    else:
        scores = gl.fma(scores, factor, gl.load(bias, keys < end, 0.0).to(gl.float32))
    return scores


@gluon.jit
def adjust(
    t: Pointers, s: Strides, n: Numbers, scores: gl.tensor, f: Factors, tile: Tile, first_row: gl.constexpr,
    kv_tile: gl.tensor, MASKED: gl.constexpr, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Unless MASKED, the KV tile must be one of the `clear_steps`."""
    layout: gl.constexpr = scores.type.layout
    token, head, position = _queries(tile, first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout)), C)
    start, keys = kv_tile * C.keys, gl.arange(0, C.keys, gl.SliceLayout(0, layout))[None, :]
    if C.capped:
        scores = _tanh(scores, per_row(f.product, scores) / n.softcap, C)
    if t.bias is not None:
        bias = (at2(t.bias, s.bias, token, head) + start)[:, None] + keys
        factor = n.softcap if C.capped else per_row(f.product, scores)
        if MASKED:
            scores = _add_bias_below(scores, factor, bias, gl.where(tile.steps > 0, tile.kv_len - start, 0), tile, C)
        else:
            scores = gl.fma(scores, factor, gl.load(bias).to(gl.float32))
    if t.alibi_slopes is not None:
        # A lane's keys are constants from its first one, so that a distance is one addition.
        lane = 2 * gl.arange(0, 4)[None, None, :, None]
        own = 8 * gl.arange(0, C.keys // 8)[None, :, None, None] + gl.arange(0, 2)[None, None, None, :]
        ahead = ((position - start)[:, None] + keys * 0).reshape([ROWS, C.keys // 8, 4, 2]) - lane
        distance = _from_lanes(gl.abs(ahead.to(gl.float32) - own.to(gl.float32)), scores)
        scores = gl.fma(distance, -f.slopes[:, None], scores)
    if MASKED:
        scores = _mask(t, s, n, scores, tile, first_row, start, C)
    return scores


@gluon.jit
def _bits_below(end: gl.tensor) -> gl.tensor:
    """One bit for each of a lane's keys, set where the key is below `end`."""
    end = gl.maximum(end - 2 * gl.arange(0, 4)[None, None, :, None], 0)
    count = (end >> 3) * 2 + gl.minimum(end & 7, 2)
    # PTX: (1 << count) - 1 is undefined from 32 on.
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def _tree_size(n: Numbers, tile: Tile) -> gl.tensor:
    """How many of the last keys the tree mask covers."""
    return gl.where((tile.q_len <= n.tree_size) & (tile.steps > 0), tile.q_len, 0)


@gluon.jit
def _cut_by_tree(
    t: Pointers, s: Strides, n: Numbers, seen: gl.tensor, token: gl.tensor, tile: Tile, start: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    size = _tree_size(n, tile)
    root = tile.kv_len - size - start
    for i in range(gl.maximum(root, 0) >> 3, gl.where(size > 0, gl.minimum(root + size + 7, C.keys) >> 3, 0)):
        for j in gl.static_range(2):
            column = 8 * i + 2 * gl.arange(0, 4)[None, None, :, None] + j - root
            shown = gl.load(at2(t.tree_mask, s.tree_mask, token, column), (column >= 0) & (column < size), 1)
            seen &= ~((shown == 0).to(gl.int32) << (2 * i + j))
    return seen


@gluon.jit
def _mask(
    t: Pointers, s: Strides, n: Numbers, scores: gl.tensor, tile: Tile, first_row: gl.constexpr, start: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    token, _, position = _queries(tile, first_row + gl.arange(0, ROWS)[:, None, None, None], C)
    lo, hi = visible_within(t, s, n, token, tile.steps > 0, position, tile.kv_len, C)
    seen = _bits_below(hi - start) & ~_bits_below(lo - start) if C.windowed else _bits_below(hi - start)
    if t.tree_mask is not None:
        seen = _cut_by_tree(t, s, n, seen, token, tile, start, C)
    bit = 1 << (2 * gl.arange(0, C.keys // 8)[None, :, None, None] + gl.arange(0, 2)[None, None, None, :])
    # PTX: ptxas turns constant bits into predicates seven at a time. LLVM would make each a shift and a comparison.
    masked = gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.f32 $0, $1, 0fFF800000, p; }",
        "=f,f,r,r", [scores.reshape([ROWS, C.keys // 8, 4, 2]), seen, bit], gl.float32, True, 1,
    )  # fmt: skip
    return _from_lanes(masked, scores)


@gluon.jit
def clear_steps(t: Pointers, n: Numbers, tile: Tile, first_row: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The range of a tile's steps that need no mask for the 64 rows from `first_row`."""
    shift, row = tile.kv_len - tile.q_len, tile.row + first_row
    if t.key_ranges is not None:
        low, high = tile.clear_start, tile.clear_stop
    else:
        low = oldest_key(n, shift + (row + ROWS - 1) // C.group, tile.kv_len, C)
        high = gl.minimum(visible(n, shift + row // C.group, tile.kv_len, C)[1], tile.kv_len)
    if t.tree_mask is not None:
        high = gl.minimum(high, tile.kv_len - _tree_size(n, tile))
    if C.optimistic:  # so that every row has an `offset` by then
        high -= 1
    start, stop = tile.last_kv_tile + 1 - gl.maximum(high, 0) // C.keys, tile.steps
    if C.windowed:
        stop = gl.minimum(tile.last_kv_tile + 1 - gl.cdiv(low, C.keys), stop)
    return start, stop
