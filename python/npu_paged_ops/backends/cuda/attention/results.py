"""Turns partial attention into output: at once, or by way of pieces in the scratch where a context was split.

The scratch holds `n.pieces` accumulators of Dv floats, then as many peaks, then as many totals, then a kernel's own
notes, as int32. Sinks and `v_scale` enter only when a row is normalised, which happens once.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from ..common import Pointers, Strides, at, exp, finite
from ..runtime.gpu import Gpu
from ..runtime.plan import Kernel
from .problem import Constants, Numbers

_JOIN_REGISTERS = 128  # a thread; so that an SM holds 16 warps of a join, or 4 beside two programs of a decode


@dataclass(frozen=True)
class _JoinConstants:
    kv_heads: int
    group: int
    dv: int
    dv_padded: int
    dependent_launch: bool
    may_list: bool  # as in split-KV's constants


def join_kernel(function: Any, c: Constants, warps: int, may_list: bool = False) -> Kernel:
    constants = _JoinConstants(c.kv_heads, c.group, c.dv, c.dv_padded, c.dependent_launch, may_list)
    return Kernel(function, constants, warps, _JOIN_REGISTERS, tensors=("out", "lse", "sinks", "v_scale"))


def piece_floats(pieces: int, dv: int) -> int:
    return pieces * (dv + 2)


def join_lanes(rows: int, dv: int, gpu: Gpu) -> int:
    """Programs that divide the channels of a row's join: in all, about as many as can wait beside the attention."""
    return max(min(4 * gpu.sms // max(rows, 1), dv // 32), 1)


@triton.jit
def head_options(t: Pointers, s: Strides, n: Numbers, head: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The result's factor and, if there are sinks, the head's. Loaded early, they add no wait to a short kernel."""
    factor = tl.cast(n.value_factor, tl.float32)
    if t.v_scale is not None:
        factor *= tl.load(at(t.v_scale, s.v_scale, head // C.group), exists, 0.0).to(tl.float32)
    options: tl.tuple = (factor,)
    if t.sinks is not None:
        options += (tl.load(at(t.sinks, s.sinks, head), exists, 0.0).to(tl.float32),)
    return options


@triton.jit
def normalise(options: tl.tuple, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The accumulator's factor, and the LSE."""
    factor = options[0]
    if len(options) == 2:
        new_peak = tl.maximum(peak, options[1])
        decay = exp(peak - finite(new_peak))
        total = total * decay + exp(options[1] - finite(new_peak))
        factor, peak = factor * decay, new_peak
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return tl.where(empty, 0.0, factor / total), peak + tl.log(total)


@triton.jit
def peaks(t: Pointers, n: Numbers, C: tl.constexpr) -> tl.tensor:
    return t.scratch + n.pieces.to(tl.int64) * C.dv


@triton.jit
def notes(t: Pointers, n: Numbers, C: tl.constexpr) -> tl.tensor:
    return (peaks(t, n, C) + n.pieces + n.pieces).to(tl.pointer_type(tl.int32))


@triton.jit
def read_sums(t: Pointers, n: Numbers, pieces: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The pieces' peaks and totals."""
    return tl.load(peaks(t, n, C) + pieces, exists, -math.inf), tl.load(peaks(t, n, C) + n.pieces + pieces, exists, 0.0)


@triton.jit
def read_accs(t: Pointers, pieces: tl.tensor, exists: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(t.scratch + pieces.to(tl.int64) * C.dv + channels, exists & (channels < C.dv), 0.0)


@triton.jit
def join_pieces(
    t: Pointers, s: Strides, n: Numbers, rows: tl.tuple, count: tl.tensor, JOIN_WITH: tl.constexpr, C: tl.constexpr
) -> None:
    """Has JOIN_WITH write `rows`, as it describes them, from `count` pieces each. `n.lanes` programs divide channels.

    A warp holds 2048 values. Its steps wait on memory, so their shape follows the count.
    """
    if C.dv > 256 and count <= 4:
        JOIN_WITH(t, s, n, rows, count, 4, 512, C)
    elif C.dv > 128 and count <= 8:
        JOIN_WITH(t, s, n, rows, count, 8, 256, C)
    elif count <= 16:
        JOIN_WITH(t, s, n, rows, count, 16, min(128, C.dv_padded), C)
    elif count <= 32:
        JOIN_WITH(t, s, n, rows, count, 32, min(64, C.dv_padded), C)
    else:
        JOIN_WITH(t, s, n, rows, count, 64, min(32, C.dv_padded), C)
