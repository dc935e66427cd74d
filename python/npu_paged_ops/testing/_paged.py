"""A paged cache in which any stray read spoils the result."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_SPARE_BLOCKS = 2


def hostile_cache(
    key: Tensor,  # [T, Hk, D]
    value: Tensor,  # [T, Hk, Dv]
    context_lens: Sequence[int],  # [B], summing to T
    *,
    page_size: int = 16,
    first_tokens: Sequence[int] | None = None,  # [B]
    table_width: int | None = None,
    index_dtype: torch.dtype = torch.int32,
    kv_layout: str = "NHD",
    seed: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Lays packed tokens out as `(key_cache, value_cache, block_table, context_lens)`, on the device of `key`.

    Pages are shuffled, unused rows hold NaN (-128 in int8), and unused table entries hold ids outside the cache.
    Tokens before `first_tokens[b]` count as unused, like those that have left a sliding window. `table_width` defaults
    to one entry more than the longest sequence needs. The placement of pages depends only on `seed` and the lengths.
    """
    lengths = torch.tensor(list(context_lens), dtype=torch.int64, device="cpu")
    firsts = torch.zeros_like(lengths) if first_tokens is None else lengths.new_tensor(list(first_tokens))
    if page_size < 1:
        raise ValueError(f"page_size must be at least 1, got {page_size}")
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
    if (lengths < 0).any() or not len(key) == len(value) == lengths.sum():
        raise ValueError(
            f"context_lens must divide up the {len(key)} rows of key and the {len(value)} of value, "
            f"got {lengths.tolist()}"
        )
    if firsts.shape != lengths.shape:
        raise ValueError(f"first_tokens must have the size of context_lens, {len(lengths)}, got {len(firsts)}")
    needed = -(-max(lengths.tolist(), default=0) // page_size)
    width = needed + 1 if table_width is None else table_width
    if width < needed:
        raise ValueError(f"table_width must be at least the {needed} pages that context_lens needs, got {width}")

    seqs = torch.repeat_interleave(lengths)
    tokens = torch.arange(len(seqs), device="cpu") - (lengths.cumsum(0) - lengths)[seqs]
    live = tokens >= firsts[seqs]
    seqs, tokens = seqs[live], tokens[live]
    used = lengths.new_zeros((len(lengths), width), dtype=torch.bool)
    used[seqs, tokens // page_size] = True

    generator = torch.Generator().manual_seed(seed)
    blocks = int(used.sum()) + _SPARE_BLOCKS
    wild = lengths.new_tensor([-1, blocks, 2**31 - 1, -(2**31), 10**9])
    table = wild[torch.randint(len(wild), used.shape, generator=generator, device="cpu")]
    table[used] = torch.randperm(blocks, generator=generator, device="cpu")[_SPARE_BLOCKS:]

    def paged(rows: Tensor) -> Tensor:
        poison = math.nan if rows.is_floating_point() else -128
        cache = torch.full((blocks, page_size, *rows.shape[1:]), poison, dtype=rows.dtype, device="cpu")
        row_bytes = rows.cpu().contiguous().view(torch.uint8)
        cache.view(torch.uint8)[table[seqs, tokens // page_size], tokens % page_size] = row_bytes[live]
        return (cache if kv_layout == "NHD" else cache.transpose(1, 2).contiguous()).to(key.device)

    return paged(key), paged(value), table.to(index_dtype).to(key.device), lengths.to(index_dtype).to(key.device)
