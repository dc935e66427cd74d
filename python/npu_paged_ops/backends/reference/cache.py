"""Cache load and store, as indexing."""

import torch
from torch import Tensor

from npu_paged_ops.ops.cache import LoadCall, StoreCall

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def _bits(x: Tensor) -> Tensor:
    return x.view(_INTEGER_OF_SIZE[x.itemsize])


def paged_cache_load(call: LoadCall) -> None:
    page = call.key_cache.shape[1]
    counts = call.context_lens.long()
    lengths, first_row = (counts.diff(), int(counts[0])) if call.cumsum else (counts, 0)

    seqs = torch.repeat_interleave(lengths)  # [T]: the sequence of each packed token
    tokens = torch.arange(len(seqs), device=seqs.device) - (lengths.cumsum(0) - lengths)[seqs]
    if call.seq_starts is not None:
        tokens += call.seq_starts.long()[seqs]
    blocks = _bits_if_unsigned(call.block_table)[seqs, tokens // page].long()
    for cache, rows in ((call.key_cache, call.key), (call.value_cache, call.value)):
        _bits(rows)[first_row : first_row + len(seqs)] = _bits(cache)[blocks, tokens % page]


def _bits_if_unsigned(table: Tensor) -> Tensor:
    """PyTorch cannot index uint32 on every device. The ids in use are below 2^31."""
    return _bits(table) if table.dtype == torch.uint32 else table


def paged_cache_store(call: StoreCall) -> None:
    slots, keys, values = call.slot_mapping.long(), call.key, call.value
    if min(slots.tolist(), default=0) < 0:
        kept = (slots >= 0).nonzero()[:, 0]
        slots, keys = slots[kept], keys.index_select(0, kept)
        values = None if values is None else values.index_select(0, kept)
    page = call.key_cache.shape[1]
    places = slots // page, slots % page
    if call.scale_cache is not None:
        keys, scales = _scaled_by_group(keys, call.scale_cache.shape[3])
        _write(scales, call.scale_cache, places, None, None)
    _write(keys, call.key_cache, places, call.k_scale, call.k_scale_number)
    if values is not None and call.value_cache is not None:
        _write(values, call.value_cache, places, call.v_scale, call.v_scale_number)


def _scaled_by_group(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The keys over their scales, and those. The logarithm of a float32 is exact enough only in float64."""
    groups = keys.float().unflatten(2, (count, -1))
    least = (groups.abs().amax(3) / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-4)
    scales = least.double().log2().ceil().exp2().float()
    return (groups / scales[..., None]).flatten(2), scales


def _write(
    rows: Tensor, cache: Tensor, places: tuple[Tensor, Tensor], scale: Tensor | None, number: float | None
) -> None:
    if number is not None:
        scale = torch.tensor(number, dtype=torch.float32, device=rows.device)
    if scale is not None:
        rows = rows.float() / scale.reshape(-1, 1)
    if cache.dtype == torch.float8_e4m3fn and rows.dtype != cache.dtype:
        largest = torch.finfo(cache.dtype).max
        rows = rows.clamp(-largest, largest)
    _bits(cache)[places] = _bits(rows.to(cache.dtype))
