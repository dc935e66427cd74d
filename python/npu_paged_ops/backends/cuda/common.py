"""Small pieces that every kernel uses. Each is `kernel(t, s, n, C, *tensor_maps)`, where C is a frozen dataclass of
compile-time constants, and the others are records of the types below."""

import math
from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Pointers: TypeAlias = tl.tuple  # t: `scratch`, and the call's tensors under their fields' names, or None
Strides: TypeAlias = tl.tuple  # s: by the same names, in elements; 0 for an axis of size 1, so that it broadcasts
Numbers: TypeAlias = tl.tuple  # n: a plan's integers and floats, by name

LOG2E = tl.constexpr(math.log2(math.e))
SCAN = tl.constexpr(128)  # lengths in a step of a prefix sum; fixed, so that no batch size recompiles


@triton.jit
def begin(C: tl.constexpr) -> None:
    """PDL: waits for the kernels before this one, then lets the next be launched. No memory is touched before."""
    if C.dependent_launch:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def at(x: tl.tensor, strides: tl.tuple, i: tl.tensor) -> tl.tensor:
    return x + i.to(tl.int64) * strides[0]


@triton.jit
def at2(x: tl.tensor, strides: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return x + (i.to(tl.int64) * strides[0] + j.to(tl.int64) * strides[1])


@triton.jit
def at3(x: tl.tensor, strides: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    return x + (i.to(tl.int64) * strides[0] + j.to(tl.int64) * strides[1] + k.to(tl.int64) * strides[2])


@triton.jit
def clamp(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    """An index of any type as an int32 in 0..high."""
    return tl.minimum(tl.maximum(x, 0), high.to(x.dtype)).to(tl.int32)


@triton.jit
def split_rows(rows: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Rows count (token, head) pairs, heads fastest."""
    rows = rows.to(tl.uint32)
    return (rows // HEADS).to(tl.int32), (rows % HEADS).to(tl.int32)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores, so that a row with no visible key gives weights of 0 and not NaN."""
    return tl.where(peak == -math.inf, 0.0, peak)


@triton.jit
def float16_range(largest: tl.tensor) -> tl.tuple:
    """The power of two that brings a row's largest value to 2^14, and its inverse.

    Float8 widens to float16 in one instruction and to bfloat16 in three, so bfloat16 queries go to float16 instead.
    Scaled like this, they lose nothing that could matter.
    """
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)
