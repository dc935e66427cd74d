"""The online softmax in wgmma's layout, in units of log 2.

A warp group holds 64 rows, each in 4 lanes. Their scores still lack a positive `factor`, of all rows or of each.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import LOG2E
from .tiles import ROWS
from .warps import any_in_warp

LOWEST = gl.constexpr(-3.4028234663852886e38)  # finite, so that a row which has seen nothing gets weights of 0
# From here on, float32 may round an `offset` by 1/16. Shifting is slower, and real scores reach 2^17 (pythia-160m).
_HUGE = gl.constexpr(2.0**20)


class Sums(NamedTuple):
    """A key's weight is exp2(score * factor * log2(e) - offset), which is one multiply-add and one exponential.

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
    """A scalar, or a value for each row, made to broadcast over `like`."""
    if len(x.shape) > 0:
        x = gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]
    return x


@gluon.jit
def scaled(accs: gl.tuple, factor: gl.tensor) -> gl.tuple:
    """An accumulator's parts, times a factor for each row."""
    result: gl.tuple = ()
    for i in gl.static_range(len(accs)):
        result += (accs[i] * per_row(factor, accs[i]),)
    return result


@gluon.constexpr_function
def weight_range(bfloat16: bool) -> tuple[float, float]:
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
def _is_huge(peak: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return gl.abs(peak * (factor * LOG2E)) >= _HUGE


@gluon.jit
def _anchor(peak: gl.tensor, factor: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The `offset` for a `peak`, and log2 of the weight that the peak then gets, which its rounding has moved."""
    score = gl.where(_is_huge(peak, factor), 0.0, peak)
    offset = gl.fma(score, factor * LOG2E, -weight_range(C.bfloat16)[0])
    return offset, gl.fma(score, factor * LOG2E, -offset)


@gluon.jit
def _is_too_high(score: gl.tensor, offset: gl.tensor, factor: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.fma(score, factor * LOG2E, -offset) > weight_range(C.bfloat16)[1]


@gluon.jit
def is_shifted(sums: Sums, factor: gl.tensor) -> gl.tensor:
    return any_in_warp(_is_huge(sums.peak, factor))


@gluon.jit
def _shift(scores: gl.tensor, sums: Sums, factor: gl.tensor) -> gl.tensor:
    if is_shifted(sums, factor):
        scores -= gl.where(_is_huge(sums.peak, factor), sums.peak, 0.0)[:, None]
    return scores


@gluon.jit
def no_sums(scores: gl.tensor, factor: gl.tensor, C: gl.constexpr) -> Sums:
    peak = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, scores.type.layout))
    return Sums(peak, _anchor(peak, factor, C)[0], gl.zeros_like(_lane_max(scores)))


@gluon.jit
def first_sums(scores: gl.tensor, factor: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """`follow`, for a tile's first step."""
    lanes = _lane_max(scores)
    peak = gl.maximum(_row_max(lanes, scores), LOWEST)
    sums = Sums(peak, _anchor(peak, factor, C)[0], gl.zeros_like(lanes))
    return _shift(scores, sums, factor), sums


@gluon.jit
def follow(scores: gl.tensor, sums: Sums, factor: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Moves `offset` if a weight would be too large, which is rare: each lane looks, but the lanes need not meet.

    Returns the shifted scores, the sums, the accumulator's factor, and whether this warp must apply it.
    """
    lanes, decay = _lane_max(scores), gl.full_like(sums.offset, 1.0)
    too_high = _is_too_high(lanes, per_row(sums.offset, lanes), per_row(factor, lanes), C)
    moved = any_in_warp(too_high | per_row(_is_huge(sums.peak, factor), lanes))
    if moved:
        peak = gl.maximum(sums.peak, _row_max(lanes, scores))
        if C.invariant:  # a row must not move because its neighbour does
            peak = gl.where(_is_too_high(peak, sums.offset, factor, C) | _is_huge(sums.peak, factor), peak, sums.peak)
        offset, exponent = _anchor(peak, factor, C)
        decay = gl.exp2(gl.fma(sums.peak - peak, factor * LOG2E, exponent - _anchor(sums.peak, factor, C)[1]))
        sums = Sums(peak, offset, sums.total * per_row(decay, sums.total))
        scores = _shift(scores, sums, factor)
    return scores, sums, decay, moved


@gluon.jit
def weigh(
    x: gl.tensor, sums: Sums, START: gl.constexpr, STOP: gl.constexpr, factor: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """Turns the shifted scores of a KV tile's keys START..STOP into weights, and adds them up. Leaves the rest."""
    key = 8 * gl.arange(0, C.keys // 8)[None, :, None, None]
    chosen = (key >= START) & (key < STOP)  # known for each register, so choosing costs nothing
    p = gl.where(chosen, _by_lane(gl.exp2(gl.fma(x, per_row(factor, x) * LOG2E, -sums.offset[:, None]))), _by_lane(x))
    total = sums.total + gl.sum(gl.sum(gl.where(chosen, p, -0.0), 1), 2)
    return gl.convert_layout(p.reshape(x.shape), x.type.layout, assert_trivial=True), Sums(
        sums.peak, sums.offset, total
    )


@gluon.jit
def overflowed(sums: Sums) -> gl.tensor:
    """Whether `weigh` may have needed a `follow` before it, in bfloat16, which has float32's range.

    It holds wherever `follow` would have moved, so the bits do not depend on whether a warp was careful.
    """
    return any_in_warp(~(sums.total < 2 ** (weight_range(True)[1] - 1)))


@gluon.jit
def keep_before_wait(total: gl.tensor) -> None:
    """PTX: ptxas would hoist the coming wait for P V above the exponentials. This store never happens, as no sum is
    negative, but it keeps those in `total` before the wait."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 a; setp.lt.f32 p, $2, 0.0; setp.lt.or.f32 p, $3, 0.0, p;"
        "mov.b32 a, $3; @p st.volatile.shared.f32 [a], $2; }", "=r,=r,f,f", [total], gl.int32, False, 2,
    )  # fmt: skip


@gluon.jit
def end(peak: gl.tensor, total: gl.tensor, factor: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The rows' peak and total as the portable `Partial` has them, and what brings the accumulator to that scale."""
    unit = gl.exp2(-_anchor(peak, factor, C)[1])
    total = gl.convert_layout(gl.sum(total, 1), peak.type.layout, assert_trivial=True) * unit
    return gl.where(total == 0, -math.inf, peak * factor), total, unit
