"""Joins two partial attention results."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes


def merge_attention(
    out_a: Tensor,  # [T, H, Dv]
    lse_a: Tensor,  # float32 [T, H]
    out_b: Tensor,
    lse_b: Tensor,
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over two disjoint sets of keys, from the result over each.

    A part whose LSE is -inf is empty: its `out` is ignored. Two empty parts give 0 and -inf.
    """
    _arguments.tensors({"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}, {})
    out, lse = _limits.new_output("out_a", out_a, out_a.shape), _limits.new_output("lse_a", lse_a, lse_a.shape)
    _OPERATOR(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


def merge_all(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """`merge_attention` over one or more `(out, lse)`, in their order. Returns new tensors."""
    (out, lse), *others = parts
    for other in others or [(out, torch.full_like(lse, -math.inf))]:  # a lone part's empty rows must still become 0
        out, lse = merge_attention(out, lse, *other)
    return out, lse


class MergeCall(NamedTuple):
    out_a: Tensor
    lse_a: Tensor
    out_b: Tensor
    lse_b: Tensor
    out: Tensor  # may be out_a or out_b
    lse: Tensor  # may be lse_a or lse_b


def _check(call: MergeCall) -> None:
    out_a = call.out_a
    _checks.dtype("out_a", out_a, _checks.DATA_DTYPES)
    _checks.data("out_a", out_a, "T, H, Dv")
    _checks.same_dtype("out_b", call.out_b, "out_a", out_a)
    _checks.shape("out_b", call.out_b, out_a.shape, "out_a")
    _checks.data("out_b", call.out_b, "T, H, Dv")
    for name, lse in (("lse_a", call.lse_a), ("lse_b", call.lse_b)):
        _checks.dtype(name, lse, (torch.float32,))
        _checks.shape(name, lse, out_a.shape[:2], "out_a")
    _checks.attention_outputs(call.out, call.lse, "out_a", out_a, "out_b", out_a.shape[2])


_OPERATOR = Operator(
    "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse) -> ()",
    MergeCall,
    _check,
    None,
    lambda call: Axes([MergeCall._fields]),
    in_place={"out": ["out_a", "out_b"], "lse": ["lse_a", "lse_b"]},
).overload
