"""Joining two partial attention results."""

import math

import torch

from npu_paged_ops.ops.merge import MergeCall


def merge_attention(call: MergeCall) -> None:
    outs, lses = torch.stack([call.out_a, call.out_b]).float(), torch.stack([call.lse_a, call.lse_b])
    weighted = outs * lses.softmax(0)[..., None]
    call.out.copy_(weighted.masked_fill((lses == -math.inf)[..., None], 0).sum(0))
    call.lse.copy_(lses.logsumexp(0))
