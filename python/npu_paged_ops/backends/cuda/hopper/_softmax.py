"""The online softmax in wgmma's layout, in units of log 2.

A warp group holds 64 rows. A row's scores lie in 4 lanes: key 8 i + 2 lane + j is that lane's value (i, j).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from npu_paged_ops.backends.cuda._softmax import LOG2E
from npu_paged_ops.backends.cuda.hopper._tiles import Tile, tile_rows

ROWS = gl.constexpr(64)  # one wgmma's M
LOWEST = gl.constexpr(-1e30)  # the least `top`: finite, even for a row that has seen nothing
_MAX_GROWTH = gl.constexpr(8.0)  # log2 of how far a row's maximum may grow before the accumulator is rescaled


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def per_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def score_scale(n: gl.tuple, C: gl.constexpr) -> gl.tensor:
    """What multiplies the result of `cap`."""
    return (n.softcap if C.capped else n.score_factor) * LOG2E


@gluon.jit
def cap(scores: gl.tensor, n: gl.tuple, C: gl.constexpr) -> gl.tensor:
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
    scores: gl.tensor, n: gl.tuple, tile: Tile, first_row: gl.constexpr, block: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    token = tile_rows(tile, first_row + gl.arange(0, ROWS)[:, None, None, None], C)[0]
    stop = tile.kv_len - block * C.keys + (gl.minimum(token + 1 - tile.q_len, 0) if C.causal else token * 0)
    visible = _bits_below(stop)
    if C.windowed:
        visible &= ~_bits_below(stop - n.window)
    bit = 1 << (2 * gl.arange(0, C.keys // 8)[None, :, None, None] + gl.arange(0, 2)[None, None, None, :])
    # PTX: ptxas turns constant bits into predicates seven at a time. LLVM would make each a shift and a comparison.
    masked = gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.f32 $0, $1, 0fFF800000, p; }",
        "=f,f,r,r", [scores.reshape([ROWS, C.keys // 8, 4, 2]), visible, bit], gl.float32, True, 1,
    )  # fmt: skip
    return gl.convert_layout(masked.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def clear_steps(n: gl.tuple, tile: Tile, first_row: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The range of a tile's steps whose blocks need no mask for the 64 rows from `first_row`."""
    shift, row = tile.kv_len - tile.q_len, tile.row + first_row
    seen_by_all = gl.minimum(shift + row // C.group + 1, tile.kv_len) if C.causal else tile.kv_len
    if C.optimistic:  # so that every row has a `top` by then
        seen_by_all -= 1
    start, stop = tile.last_block + 1 - gl.maximum(seen_by_all, 0) // C.keys, tile.blocks
    start = gl.where(tile.cautious != 0, tile.blocks, start)
    if C.windowed:
        oldest = gl.maximum(shift + (row + ROWS - 1) // C.group + 1 - n.window, 0)
        stop = gl.minimum(tile.last_block + 1 - gl.cdiv(oldest, C.keys), stop)
    return start, stop


@gluon.jit
def row_max(scores: gl.tensor) -> gl.tensor:
    """In two stages, because Triton reduces a lane's values in one dependent chain."""
    top = gl.max(gl.max(scores.reshape([ROWS, scores.shape[1] // 32, 32]), 1), 1)
    return gl.convert_layout(top, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def lane_sums(p: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """[ROWS, 4] partial row sums; the lanes meet once a tile."""
    left, right = gl.split(gl.sum(gl.sum(p.reshape([ROWS, 2, C.keys // 16, 4, 2]), 2), 3).permute(0, 2, 1))
    if C.consumers == 2:
        # PTX: ptxas would hoist the coming wait for P V above the exponentials. This store never happens, as no sum is
        # negative, but it keeps half of them before the wait. Three consumers hide that wait unaided.
        gl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 a; setp.lt.f32 p, $2, 0.0; setp.lt.or.f32 p, $3, 0.0, p;"
            "mov.b32 a, $3; @p st.volatile.shared.f32 [a], $2; }", "=r,=r,f,f", [left], gl.int32, False, 2,
        )  # fmt: skip
    return left + right


@gluon.jit
def softmax_step(scores: gl.tensor, top: gl.tensor, total: gl.tensor, scale: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Returns the weights, the accumulator's factor, `top` and `total`. `top` trails the maximum by _MAX_GROWTH."""
    new_top = row_max(scores) * scale
    new_top = gl.where(new_top > top + _MAX_GROWTH, new_top, top)
    decay, p = gl.exp2(top - new_top), gl.exp2(scores * scale - new_top[:, None])
    return p, decay, new_top, total * per_row(decay, total) + lane_sums(p, C)


@gluon.jit
def optimistic_step(
    scores: gl.tensor, top: gl.tensor, total: gl.tensor, scale: gl.tensor, C: gl.constexpr
) -> gl.tuple:  # fmt: skip
    """The weights and `total`, with `top` left where the tile's masked steps put it. That saves a tenth of the time.

    Any `top` gives the same softmax, as long as the weights do not overflow, and bfloat16 has float32's range. The
    totals are reported afterwards, and the scheduler repeats a tile whose scores did rise too far.
    """
    p = gl.exp2(scores * scale - top[:, None])
    return p, total + lane_sums(p, C)


@gluon.jit
def weigh_keys(x: gl.tensor, total: gl.tensor, START: gl.constexpr, STOP: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """A part of `optimistic_step`: turns the exponents of a block's keys START..STOP into weights, and adds them up."""
    key = 8 * gl.arange(0, C.keys // 8)[None, :, None, None]
    chosen = (key >= START) & (key < STOP)  # known for each register, so choosing costs nothing
    p = x.reshape([ROWS, C.keys // 8, 4, 2])
    p = gl.where(chosen, gl.exp2(p), p)
    sums = gl.sum(gl.sum(gl.where(chosen, p, -0.0), 1), 2)
    total += gl.convert_layout(sums, total.type.layout, assert_trivial=True)
    return gl.convert_layout(p.reshape(x.shape), x.type.layout, assert_trivial=True), total


@gluon.constexpr_function
def _rescale_asm(count: int) -> str:
    """Operands: a lane's results, its values, their factors. Values 0 and 2 are of its two rows."""
    test = (
        f"setp.eq.f32 p, ${2 * count}, 1.0; setp.eq.and.f32 p, ${2 * count + 2}, 1.0, p; vote.sync.all.pred p, p, -1;"
    )
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"{{ .reg .pred p; {test} @p bra.uni done; {products} done: }}"


@gluon.constexpr_function
def _rescale_constraints(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def rescale(acc: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """acc * decay. PTX: a warp whose factors are all 1 skips it, and Gluon's own `if` cannot differ between warps."""
    count: gl.constexpr = acc.shape[1] // 2
    operands = [acc, per_row(decay, acc)]
    return gl.inline_asm_elementwise(
        _rescale_asm(count), _rescale_constraints(count), operands, gl.float32, False, count
    )
