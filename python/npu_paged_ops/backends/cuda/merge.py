"""Joins two partial attention results."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from npu_paged_ops.ops.merge import MergeCall

from .common import Numbers, Pointers, Strides, at2, begin, exp, finite, split_rows
from .runtime.gpu import Gpu
from .runtime.plan import Kernel, Plan, Work, plan
from .settings import cdiv, row_tile


@dataclass(frozen=True)
class _Constants:
    heads: int
    dv: int
    rows: int
    width: int
    dependent_launch: bool


def merge_attention(call: MergeCall, gpu: Gpu) -> Plan:
    _, heads, dv = call.out.shape
    c = _Constants(max(heads, 1), dv, *row_tile(dv, call.out.itemsize), gpu.dependent_launch)

    def work(call: MergeCall) -> Work:
        rows = call.out.shape[0] * heads
        return Work({"rows": rows}, [cdiv(rows, c.rows)])

    return plan(call, gpu, ("out_a", "out_b", "out"), [Kernel(npo_merge, c, warps=4)], work)


@triton.jit
def _weighted(part: tl.tensor, mask: tl.tensor, lse: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """An empty part may hold anything."""
    return tl.where((lse == -math.inf)[:, None], 0.0, tl.load(part, mask, 0.0).to(tl.float32) * weight[:, None])


@triton.jit
def npo_merge(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    begin(C)
    rows = tl.program_id(0) * C.rows + tl.arange(0, C.rows)
    token, head = split_rows(rows, C.heads)
    exists = rows < n.rows
    lse_a = tl.load(at2(t.lse_a, s.lse_a, token, head), exists, 0.0)
    lse_b = tl.load(at2(t.lse_b, s.lse_b, token, head), exists, 0.0)
    peak = tl.maximum(lse_a, lse_b)
    weight_a, weight_b = exp(lse_a - finite(peak)), exp(lse_b - finite(peak))
    total = tl.where(weight_a + weight_b == 0, 1.0, weight_a + weight_b)

    for start in tl.static_range(0, C.dv, C.width):
        channels = start + tl.arange(0, C.width)[None, :]
        mask = exists[:, None] & (channels < C.dv)
        a = _weighted(at2(t.out_a, s.out_a, token, head)[:, None] + channels, mask, lse_a, weight_a / total)
        b = _weighted(at2(t.out_b, s.out_b, token, head)[:, None] + channels, mask, lse_b, weight_b / total)
        tl.store(at2(t.out, s.out, token, head)[:, None] + channels, (a + b).to(t.out.dtype.element_ty), mask)
    tl.debug_barrier()  # `lse` may be an input, which another warp has yet to read
    tl.store(at2(t.lse, s.lse, token, head), peak + tl.log(total), exists)
