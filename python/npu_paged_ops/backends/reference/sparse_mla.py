"""Sparse MLA by its definition: gather each query's listed keys, score them, take the softmax, weigh the latents."""

import itertools
import math

import torch
from torch import Tensor

from npu_paged_ops.ops.sparse_mla import SparseMlaCall

from .attention import CHUNK, latent_and_rope, query_offsets, weighted_sum, working_dtype, write_empty


def sparse_mla(call: SparseMlaCall) -> None:
    tokens, heads, latent = call.q_nope.shape
    offsets = query_offsets(call.cu_seqlens_q, tokens)
    step = max(CHUNK // max(call.indices.shape[1] * max(heads, latent), 1), 1)
    write_empty(call, slice(0, tokens))
    for seq, (length, (first, stop)) in enumerate(
        zip(call.context_lens.tolist(), itertools.pairwise(offsets), strict=True)
    ):
        for row in range(first, stop, step):
            _attend_rows(call, call.block_table[seq], slice(row, min(row + step, stop)), length - stop)


def _attend_rows(call: SparseMlaCall, table_row: Tensor, rows: slice, shift: int) -> None:
    """Row r is at position r + shift."""
    keys, dtype = call.indices[rows].long(), working_dtype(table_row.device)
    positions = torch.arange(rows.start + shift, rows.stop + shift, device=keys.device)
    listed = (keys >= 0) & (keys <= positions[:, None])  # [rows, K]
    if not listed.any():
        return
    page = call.latent_cache.shape[1]
    slots = table_row.long()[keys[listed] // page], keys[listed] % page, 0

    def gather(cache: Tensor) -> Tensor:
        """[rows, K, D], with zeros for the skipped entries."""
        found = cache.new_zeros(*keys.shape, cache.shape[3], dtype=dtype)
        found[listed] = cache[slots].to(dtype)
        return found

    latents, *ropes = latent_and_rope(call, gather)
    scores = (call.q_nope[rows].to(dtype) * call.scale) @ latents.mT  # [rows, H, K]
    if call.q_rope is not None:
        scores += (call.q_rope[rows].to(dtype) * call.scale) @ ropes[0].mT
    scores.masked_fill_(~listed[:, None], -math.inf)
    if call.sinks is not None:  # one more key, whose value is 0
        scores = torch.cat([scores, call.sinks.to(dtype)[:, None].expand(len(keys), -1, 1)], -1)
    out = weighted_sum(scores.softmax(-1)[..., : keys.shape[1]], latents)
    call.out[rows] = out.masked_fill_(~listed.any(1)[:, None, None], 0)
    if call.lse is not None:
        call.lse[rows] = scores.logsumexp(-1)
