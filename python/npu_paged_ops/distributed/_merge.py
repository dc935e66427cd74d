"""Joins the partial attention results of all ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from npu_paged_ops.ops import _arguments, _autograd, _checks
from npu_paged_ops.ops.merge import merge_all


def merge_across_ranks(
    out: Tensor,  # [T, H, Dv]
    lse: Tensor,  # float32 [T, H]
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over the keys of all ranks, from each rank's result over its own.

    A collective: every rank of `group` (by default, of the world) calls it, for the same queries and with the same
    shapes and dtype. Each gets new tensors with the same bits. A row whose LSE is -inf is empty, and its `out` is
    ignored. Pass `sinks` to the attention call of one rank only, so that they count once.
    """
    _arguments.tensors({"out": out, "lse": lse}, {})
    _autograd.refuse_derivatives([("out", out), ("lse", lse)])
    _checks.same_device({"out": out, "lse": lse})
    _checks.dtype("out", out, _checks.DATA_DTYPES)
    _checks.data("out", out, "T, H, Dv")
    _checks.dtype("lse", lse, (torch.float32,))
    _checks.shape("lse", lse, out.shape[:2], "out")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("merge_across_ranks needs a process group: call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group must include the calling process, of rank {dist.get_rank()}")

    # An all-reduce leaves the order of its sum to the library. Here every rank joins the same parts in the same order,
    # in float32, so that 16-bit data is rounded once however many ranks there are.
    merged, total = merge_all(list(zip(_gather(out, group).float(), _gather(lse, group), strict=True)))
    return merged.to(out.dtype), total


def _gather(x: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """Every rank's `x`, as [ranks, ...]."""
    gathered = x.new_empty((dist.get_world_size(group), *x.shape))
    dist.all_gather(list(gathered), x.contiguous(), group)
    return gathered
