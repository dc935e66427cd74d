"""What a warp agrees on, put so that the assembler can see it, or cannot."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """PTX: a shuffle shows ptxas that a warp agrees on x, so that what follows can live in uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def declare_vote() -> None:
    """PTX: the register of `any_in_warp` and `any_in_role`. A kernel calls this once, first."""
    gl.inline_asm_elementwise(".reg .pred vote;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _vote(x: gl.tensor, INSTRUCTION: gl.constexpr) -> gl.tensor:
    """`x` is two bools a thread. PTX: Gluon reduces to a scalar only across all warps, so a named register carries the
    vote."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; setp.ne.or.b32 p, $3, 0, p; " + INSTRUCTION + "; }",
        "=r,=r,r,r", [x.to(gl.int32)], gl.int32, False, 2,
    )  # fmt: skip
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, vote;", "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def any_in_warp(x: gl.tensor) -> gl.tensor:
    """A scalar for an `if` that each warp decides for itself, so its body must not make warps meet."""
    return _vote(x, "vote.sync.any.pred vote, p, -1")


@gluon.jit
def any_in_role(x: gl.tensor) -> gl.tensor:
    """For four warps, in one role of a kernel. PTX: they vote as they meet, at a barrier of our own."""
    return _vote(x, "bar.red.or.pred vote, 12, 128, p")


@gluon.jit
def rolled(trips: gl.constexpr) -> gl.tensor:
    """Hides a trip count from the unroller: unrolled producers slow the consumers that share their SM."""
    return uniform(trips) if trips > 1 else 1
