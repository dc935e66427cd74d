"""The online softmax in wgmma's layout, in units of log 2.

A warp group holds 64 rows. A row's scores lie in 4 lanes: key 8 i + 2 lane + j is that lane's value (i, j).
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import LOG2E
from ..problem import Numbers
from ..visibility import oldest_key, visible
from .rings import any_in_warp
from .tiles import ROWS, Tile, tile_rows

_LOWEST = gl.constexpr(-3.4028234663852886e38)  # finite, so that a row which has seen nothing gets weights of 0
# From here on, float32 may round an `offset` by 1/16. Shifting is slower, and real scores reach 2^17 (pythia-160m).
_HUGE = gl.constexpr(2.0**20)
_MAX_TOTAL = gl.constexpr(2.0**40)  # the rest of float32's range is for the values that the weights multiply


class Sums(NamedTuple):
    """A key's weight is exp2(score * scale - offset), which is one multiply-add and one exponential.

    float32 cannot hold a huge `offset` closely enough. Such a row is shifted: its scores first lose their `peak`.
    """

    peak: gl.tensor  # [ROWS]: the row's maximum when `offset` last moved. Later scores may pass it
    offset: gl.tensor  # [ROWS]
    total: gl.tensor  # [ROWS, 4]: each lane's sum of weights; the lanes meet once a tile


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def per_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _score_factor(n: Numbers, C: gl.constexpr) -> gl.tensor:
    """What multiplies the result of `cap`."""
    return n.softcap if C.capped else n.score_factor


@gluon.jit
def _scale(n: Numbers, C: gl.constexpr) -> gl.tensor:
    return _score_factor(n, C) * LOG2E


@gluon.jit
def cap(scores: gl.tensor, n: Numbers, C: gl.constexpr) -> gl.tensor:
    """tanh. The hardware's own is good to 8e-6, which a cap of 100 makes a fifth of a bfloat16 weight's rounding. That
    is too rough for float16, and for an LSE."""
    if C.rough_tanh:  # PTX: Triton has no name for it
        scores *= n.score_factor / n.softcap
        scores = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [scores], gl.float32, True, 1)
    elif C.capped:
        grown = gl.exp2(scores * (n.score_factor * 2 * LOG2E / n.softcap)) + 1
        # PTX: a division would add range checks, which a divisor of at least 1 does not need.
        scores = 1 - 2 * gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [grown], gl.float32, True, 1)
    return scores


@gluon.jit
def _bits_below(end: gl.tensor) -> gl.tensor:
    """One bit for each of a lane's keys, set where the key is below `end`."""
    end = gl.maximum(end - 2 * gl.arange(0, 4)[None, None, :, None], 0)
    count = (end >> 3) * 2 + gl.minimum(end & 7, 2)
    # PTX: (1 << count) - 1 is undefined from 32 on.
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def mask(
    scores: gl.tensor, n: Numbers, tile: Tile, first_row: gl.constexpr, kv_tile: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    token = tile_rows(tile, first_row + gl.arange(0, ROWS)[:, None, None, None], C)[0]
    length = tile.kv_len - kv_tile * C.keys
    lo, hi = visible(n, length - 1 + gl.minimum(token + 1 - tile.q_len, 0), length, C)
    seen = _bits_below(hi) & ~_bits_below(lo) if C.windowed else _bits_below(hi)
    bit = 1 << (2 * gl.arange(0, C.keys // 8)[None, :, None, None] + gl.arange(0, 2)[None, None, None, :])
    # PTX: ptxas turns constant bits into predicates seven at a time. LLVM would make each a shift and a comparison.
    masked = gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.f32 $0, $1, 0fFF800000, p; }",
        "=f,f,r,r", [scores.reshape([ROWS, C.keys // 8, 4, 2]), seen, bit], gl.float32, True, 1,
    )  # fmt: skip
    return gl.convert_layout(masked.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def clear_steps(n: Numbers, tile: Tile, first_row: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The range of a tile's steps that need no mask for the 64 rows from `first_row`."""
    shift, row = tile.kv_len - tile.q_len, tile.row + first_row
    seen_by_all = gl.minimum(visible(n, shift + row // C.group, tile.kv_len, C)[1], tile.kv_len)
    if C.optimistic:  # so that every row has an `offset` by then
        seen_by_all -= 1
    start, stop = tile.last_kv_tile + 1 - gl.maximum(seen_by_all, 0) // C.keys, tile.steps
    if C.windowed:
        oldest = oldest_key(n, shift + (row + ROWS - 1) // C.group, tile.kv_len, C)
        stop = gl.minimum(tile.last_kv_tile + 1 - gl.cdiv(oldest, C.keys), stop)
    return start, stop


@gluon.constexpr_function
def _weight_range(bfloat16: bool) -> tuple[float, float]:
    """log2 of the weight that a row's `peak` gets, and of the most that a later key may have before `offset` moves.

    float16 weights are large, so that those of far lesser keys do not flush to 0.
    """
    return (-24.0, 16.0) if bfloat16 else (10.0, 15.5)


@gluon.jit
def _by_lane(x: gl.tensor) -> gl.tensor:
    return x.reshape([ROWS, x.shape[1] // 8, 4, 2])


@gluon.jit
def _lane_max(scores: gl.tensor) -> gl.tensor:
    return gl.max(gl.max(_by_lane(scores), 1), 2)


@gluon.jit
def _row_max(lanes: gl.tensor, scores: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.max(lanes, 1), gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def _is_huge(peak: gl.tensor, n: Numbers, C: gl.constexpr) -> gl.tensor:
    return gl.abs(peak * _scale(n, C)) >= _HUGE


@gluon.jit
def _anchor(peak: gl.tensor, n: Numbers, C: gl.constexpr) -> gl.tuple:
    """The `offset` for a `peak`, and log2 of the weight that the peak then gets, which its rounding has moved."""
    score = gl.where(_is_huge(peak, n, C), 0.0, peak)
    offset = gl.fma(score, _scale(n, C), -_weight_range(C.bfloat16)[0])
    return offset, gl.fma(score, _scale(n, C), -offset)


@gluon.jit
def is_shifted(sums: Sums, n: Numbers, C: gl.constexpr) -> gl.tensor:
    return any_in_warp(_is_huge(sums.peak, n, C))


@gluon.jit
def _shift(scores: gl.tensor, sums: Sums, n: Numbers, C: gl.constexpr) -> gl.tensor:
    if is_shifted(sums, n, C):
        scores -= gl.where(_is_huge(sums.peak, n, C), sums.peak, 0.0)[:, None]
    return scores


@gluon.jit
def no_sums(scores: gl.tensor, n: Numbers, C: gl.constexpr) -> Sums:
    peak = gl.full([ROWS], _LOWEST, gl.float32, gl.SliceLayout(1, scores.type.layout))
    return Sums(peak, _anchor(peak, n, C)[0], gl.zeros_like(_lane_max(scores)))


@gluon.jit
def begin(scores: gl.tensor, n: Numbers, C: gl.constexpr) -> gl.tuple:
    """`follow`, for a tile's first step."""
    lanes = _lane_max(scores)
    peak = gl.maximum(_row_max(lanes, scores), _LOWEST)
    sums = Sums(peak, _anchor(peak, n, C)[0], gl.zeros_like(lanes))
    return _shift(scores, sums, n, C), sums


@gluon.jit
def follow(scores: gl.tensor, sums: Sums, n: Numbers, C: gl.constexpr) -> gl.tuple:
    """Moves `offset` if a weight would be too large, which is rare: each lane looks, but the lanes need not meet.

    Returns the shifted scores, the sums, the accumulator's factor, and whether this warp must apply it.
    """
    lanes, decay = _lane_max(scores), gl.full_like(sums.offset, 1.0)
    too_high = gl.fma(lanes, _scale(n, C), -per_row(sums.offset, lanes)) > _weight_range(C.bfloat16)[1]
    moved = any_in_warp(too_high | per_row(_is_huge(sums.peak, n, C), lanes))
    if moved:
        peak = gl.maximum(sums.peak, _row_max(lanes, scores))
        offset, exponent = _anchor(peak, n, C)
        decay = gl.exp2(gl.fma(sums.peak - peak, _scale(n, C), exponent - _anchor(sums.peak, n, C)[1]))
        sums = Sums(peak, offset, sums.total * per_row(decay, sums.total))
        scores = _shift(scores, sums, n, C)
    return scores, sums, decay, moved


@gluon.jit
def weigh(x: gl.tensor, sums: Sums, START: gl.constexpr, STOP: gl.constexpr, n: Numbers, C: gl.constexpr) -> gl.tuple:
    """Turns the shifted scores of a KV tile's keys START..STOP into weights, and adds them up. Leaves the rest."""
    key = 8 * gl.arange(0, C.keys // 8)[None, :, None, None]
    chosen = (key >= START) & (key < STOP)  # known for each register, so choosing costs nothing
    p = gl.where(chosen, _by_lane(gl.exp2(gl.fma(x, _scale(n, C), -sums.offset[:, None]))), _by_lane(x))
    total = sums.total + gl.sum(gl.sum(gl.where(chosen, p, -0.0), 1), 2)
    return gl.convert_layout(p.reshape(x.shape), x.type.layout, assert_trivial=True), Sums(
        sums.peak, sums.offset, total
    )


@gluon.jit
def overflowed(sums: Sums) -> gl.tensor:
    """Whether `weigh` needed a `follow` before it, in bfloat16, which has float32's range."""
    return any_in_warp(sums.total > _MAX_TOTAL)


@gluon.jit
def keep_before_wait(total: gl.tensor) -> None:
    """PTX: ptxas would hoist the coming wait for P V above the exponentials. This store never happens, as no sum is
    negative, but it keeps those in `total` before the wait."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 a; setp.lt.f32 p, $2, 0.0; setp.lt.or.f32 p, $3, 0.0, p;"
        "mov.b32 a, $3; @p st.volatile.shared.f32 [a], $2; }", "=r,=r,f,f", [total], gl.int32, False, 2,
    )  # fmt: skip


@gluon.jit
def end(peak: gl.tensor, total: gl.tensor, n: Numbers, C: gl.constexpr) -> gl.tuple:
    """The rows' peak and total as the portable `Partial` has them, and what brings the accumulator to that scale."""
    unit = gl.exp2(-_anchor(peak, n, C)[1])
    total = gl.convert_layout(gl.sum(total, 1), peak.type.layout, assert_trivial=True) * unit
    return gl.where(total == 0, -math.inf, peak * _score_factor(n, C)), total, unit
