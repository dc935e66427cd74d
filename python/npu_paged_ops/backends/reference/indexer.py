"""The indexer by its definition: score every key that a query sees, and sort."""

import itertools
import math

import torch

from npu_paged_ops.ops.indexer import IndexerCall

from .attention import CHUNK, gather, query_offsets, working_dtype


def lightning_indexer(call: IndexerCall) -> None:
    """Its rows are always best first."""
    offsets = query_offsets(call.cu_seqlens_q, len(call.query))
    call.out.fill_(-1)
    for seq, (length, rows) in enumerate(zip(call.context_lens.tolist(), itertools.pairwise(offsets), strict=True)):
        if length and rows[0] < rows[1]:
            _pick(call, seq, length, *rows)


def _pick(call: IndexerCall, seq: int, length: int, first: int, stop: int) -> None:
    dtype, table_row = working_dtype(call.query.device), call.block_table[seq]
    keys = gather(call.key_cache, table_row, 0, length)[:, 0].to(dtype)
    scales = 1 if call.scale_cache is None else gather(call.scale_cache, table_row, 0, length).flatten()
    key_positions = torch.arange(length, device=keys.device)
    step = max(CHUNK // max(length * call.query.shape[1], 1), 1)
    for row in range(first, stop, step):
        rows = slice(row, min(row + step, stop))
        positions = torch.arange(rows.start, rows.stop, device=keys.device)[:, None] + (length - stop)
        scores = (call.query[rows].transpose(0, 1).to(dtype) @ keys.T).relu_()  # [H, rows, keys]
        logits = scores.mul_(call.weights[rows].T[..., None].to(dtype)).sum(0) * scales
        logits.masked_fill_(key_positions > positions, -math.inf)  # a stable sort then leaves these last
        best = logits.argsort(dim=1, descending=True, stable=True)[:, : call.out.shape[1]]
        call.out[rows, : best.shape[1]] = best.masked_fill_(best > positions, -1)
