"""Carries the softmax weights from one step of a loop to the next, where they are a wgmma operand, with no copy.

ptxas 12 and 13 each manage that in a different form.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...runtime.gluon import PTXAS_13, barrier


@gluon.jit
def pack(weights: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    if PTXAS_13:
        p = gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    else:  # PTX: pairs go into an int32 tensor's even elements, as 16-bit values in a loop get split and rejoined
        asm: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2;"
        p = gl.inline_asm_elementwise(asm, "=r,=r,f,f", [weights], gl.int32, False, 2)
    return p


@gluon.jit
def between_tiles(p: gl.tensor) -> gl.tensor:
    """PTX: the loop over tiles needs the int32 form with either assembler. It also keeps `pack` from sinking below a
    tile's write, where the float32 weights would spill."""
    if PTXAS_13:
        p = gl.inline_asm_elementwise("mov.b32 $0, $2;", "=r,=r,r", [p], gl.int32, False, 2)
    return p


@gluon.jit
def as_operand(p: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    if p.dtype == gl.int32:  # PTX: undoes the int32 form at no cost
        p = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [p], dtype.value, True, 2)
        p = gl.convert_layout(p, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    return p


@gluon.jit
def within_tile(p: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    """Undoes `between_tiles`."""
    return as_operand(p, dtype, acc) if PTXAS_13 else p


@gluon.jit
def keep_order(count: gl.tensor) -> None:
    """PTX: ptxas moves little across a loop, even this one, which is never entered, as `count` is not negative."""
    if PTXAS_13:
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ge.s32 p, $1, 0; again: @p bra.uni done; nanosleep.u32 0; bra.uni again; done: }",
            "=r,r", [count], gl.int32, False, 1,
        )  # fmt: skip


@gluon.jit
def before_loop(p: gl.tensor, anything: gl.tensor) -> gl.tensor:
    """PTX: one copy here lets the loop keep the weights in its own product's registers, and not copy in every step.

    The warps meet, since ptxas schedules the loop worse if it may be entered straight from a warp's own branch.
    """
    if PTXAS_13:
        p = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x3210;", "=r,r,r,r", [p, anything], p.dtype, False, 2)
    barrier()
    return p
