"""The vendor's masks as the options of our attention. A `bias` is [T, H or 1, keys], added to the scores."""

import math

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts, _lengths, _rules
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops._adapters._rules import Rule
from npu_paged_ops.ops import _checks

_TILE = 128  # the vendor's compressed masks describe tiles of this many queries and keys
_HIDING = -9984.0  # the customary -10000, in bfloat16


def _check(mask: Tensor, query: Tensor, fits: bool, expected: str) -> None:
    _checks.same_device({"query": query, "mask": mask})
    _checks.same_dtype("mask", mask, "query", query, also=torch.float32)
    if not fits:
        raise ValueError(f"mask must have shape {expected}, got {list(mask.shape)}")


def _one_hides(mask: Tensor) -> Tensor:
    """The vendor multiplies such a bfloat16 mask by -3e38. A negative entry can only be meant additively."""
    return mask.masked_fill(mask > 0, -math.inf) if mask.dtype == torch.bfloat16 else mask


def per_query(mask: Tensor, query: Tensor, batch: Batch) -> Tensor:
    """[T, keys], additive in every dtype."""
    fits = mask.dim() == 2 and mask.shape[0] >= batch.tokens and mask.shape[1] >= batch.longest
    _check(mask, query, fits, f"[{batch.tokens} queries, {batch.longest} keys] or larger")
    return _layouts.dense(mask[: batch.tokens, None])


def added(mask: Tensor, batch: Batch, rows: np.ndarray | None = None) -> Rule:
    """Of an additive [rows, keys] mask. Packed query t takes its row `rows[t]`, or else t.

    A prefill's mask is read, which syncs, since most say no more than a range of keys for each query.
    """
    if batch.longest and batch.query_lens.max() > 1:
        mask = mask[:, : batch.longest]
        if (ranges := _rules.runs(mask == 0, mask <= _HIDING)) is not None:
            ranges, lengths = ranges if rows is None else ranges[rows], np.repeat(batch.key_lens, batch.query_lens)
            sees = ranges[:, 0] < np.minimum(ranges[:, 1], lengths)
            if (sees | (lengths == 0)).all():  # -10000 on all of a query's keys hides none
                return _rules.of_packed(ranges, batch)
    return Rule(bias=_layouts.dense(mask if rows is None else mask.index_select(0, batch.upload(rows)))[:, None])


def is_causal(bias: Tensor, batch: Batch) -> bool:
    """Whether a `per_query` bias says no more than causality does. Reads it on the host."""
    values = bias.cpu()[:, 0, : batch.longest].float().numpy()
    keys = np.arange(batch.longest)
    unowned = keys >= np.repeat(batch.key_lens, batch.query_lens)[:, None]
    return bool((np.where(keys <= batch.positions()[:, None], values == 0, values <= _HIDING) | unowned).all())


def per_head(mask: Tensor, query: Tensor, batch: Batch) -> Tensor:
    """A decode's [B, H or 1, 1, keys] or [H, 1, keys], additive in every dtype."""
    heads, rows = query.shape[1], mask[None] if mask.dim() == 3 else mask
    fits = rows.dim() == 4 and rows.shape[1] in (1, heads) and rows.shape[2] == 1 and rows.shape[3] >= batch.longest
    fits = fits and (rows.shape[0] == 1 or rows.shape[0] >= batch.size)
    _check(mask, query, fits, f"[{batch.size}, {heads} or 1, 1, S] or [{heads}, 1, S] with S >= {batch.longest}")
    return _layouts.dense(rows[: batch.size, :, 0]).expand(batch.size, -1, -1)


def top_left(mask: Tensor, query: Tensor, batch: Batch) -> Rule:
    """[S, S] or [B, S, S], of which each sequence reads the top-left corner."""
    most, planes = int(batch.query_lens.max(initial=0)), mask[None] if mask.dim() == 2 else mask
    fits = planes.dim() == 3 and len(planes) in (1, batch.size)
    fits = fits and planes.shape[1] >= most and planes.shape[2] >= batch.longest
    _check(mask, query, fits, f"[{most}, {batch.longest}] or [{batch.size}, {most}, {batch.longest}], or larger")
    corners = _one_hides(planes[:, :most, : batch.longest]).flatten(0, 1)
    sequences, indices = _lengths.places(batch.query_lens)
    return added(corners, batch, indices + (sequences * most if len(planes) > 1 else 0))


def diagonal_tiles(mask: Tensor, query: Tensor, batch: Batch) -> Tensor | None:
    """[128, 128], added to each diagonal tile of a causal attention. None if that would change nothing.

    The mask is read on the host to tell, because the bias is as large as the scores of a head.
    """
    _check(mask, query, mask.shape == (_TILE, _TILE), f"[{_TILE}, {_TILE}]")
    if not mask.cpu().tril().any():
        return None
    queries, keys = _grid(batch)
    return _one_hides(mask)[queries % _TILE, keys % _TILE].masked_fill(queries // _TILE != keys // _TILE, 0)[:, None]


def alibi(mask: Tensor, slopes: Tensor | None, query: Tensor, batch: Batch) -> dict[str, Tensor]:
    """The option of `paged_prefill` that a compressed ALiBi mask stands for."""
    heads = query.shape[1]
    expected = f"[{2 * _TILE}, {2 * _TILE}], or [{heads}, S, {_TILE}] with S >= {batch.longest}"
    if mask.dim() == 3:  # the bias itself, over the first tile of keys; a later tile shifts the queries back as far
        _check(mask, query, mask.shape[::2] == (heads, _TILE) and mask.shape[1] >= batch.longest, expected)
        queries, keys = _grid(batch)
        bias = mask[:, (queries - keys // _TILE * _TILE).clamp(min=0), keys % _TILE]
        return {"bias": _layouts.dense(bias.transpose(0, 1))}
    _check(mask, query, mask.shape == (2 * _TILE, 2 * _TILE), expected)  # a table of i - j, which our kernels compute
    if slopes is None:
        raise ValueError("slopes must be a tensor with a mask of distances, got None")
    return {"alibi_slopes": -slopes}


def _grid(batch: Batch) -> tuple[Tensor, Tensor]:
    """The positions of the queries, [T, 1], and of the keys. One before its sequence's start sees nothing anyway."""
    queries = batch.upload(batch.positions().clip(min=0), np.int64)
    return queries[:, None], torch.arange(batch.longest, device=batch.device)
