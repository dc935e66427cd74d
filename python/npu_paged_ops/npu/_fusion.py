"""`npu_fusion_attention`, the vendor's operator for training, as far as inference uses it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters import _lengths
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.npu import _attention, _axes, _options
from npu_paged_ops.npu._attention import Attention
from npu_paged_ops.npu._axes import Layout
from npu_paged_ops.npu._masks import Masks
from npu_paged_ops.ops import _checks

_LAYOUTS = (*_axes.PADDED, "SBH", "TND")
_REPEATS = 8  # of each row's statistics


def _layout(query: Tensor, key: Tensor, head_num: int, input_layout: str) -> tuple[Layout, int]:
    """And Hk, which only the key's shape tells."""
    layout = Layout.parse(input_layout.upper(), _LAYOUTS)
    size = _axes.as_bsnd("query", query, layout.query, "head_num", head_num).shape[3]
    _checks.rank("key", key, ", ".join(layout.query))
    return layout, key.shape[-1] // max(size, 1) if "H" in layout.query else key.shape[layout.query.index("N")]


def _results(query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, **_: Any) -> tuple[Any, ...]:
    layout, kv_heads = _layout(query, key, head_num, input_layout)
    shape = _attention.lse_shape(query, layout, head_num, _REPEATS)
    peak, total = query.new_empty(shape, dtype=torch.float32), query.new_ones(shape, dtype=torch.float32)
    out = _attention.new_output(query, value, layout, head_num, kv_heads, None)
    return out, peak, total, query.new_empty(0), 0, 0, 0


@Entry(
    "npu",
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0) '
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    host_lengths=["actual_seq_qlen", "actual_seq_kvlen"],
    names=_attention.renaming(
        num_heads="head_num", num_key_value_heads="key", actual_seq_lengths="actual_seq_qlen",
        actual_seq_lengths_kv="actual_seq_kvlen",
    ),
    fake=_results,
)  # fmt: skip
def fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, atten_mask: Tensor | None,
    scale: float, keep_prob: float, pre_tockens: int, next_tockens: int, actual_seq_qlen: list[int] | None,
    actual_seq_kvlen: list[int] | None, sparse_mode: int, softmax_layout: str, **others: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """Results 1 and 2 are a row's peak and the sum of exp(score - peak). Our peak is the LSE, so that sum is 1.

    The rest of `others` changes only accuracy, or how dropout draws its mask.
    """
    if keep_prob != 1:
        raise NotImplementedError(f"dropout is not supported: keep_prob must be 1, got {keep_prob}")
    _options.refuse(**{name: others[name] for name in ("pse", "padding_mask", "prefix", "sink", "dropout_mask")})
    _checks.choice("softmax_layout", softmax_layout, ("", "TND"))
    layout, kv_heads = _layout(query, key, head_num, input_layout)
    if not layout.packed:
        _options.refuse(actual_seq_qlen=actual_seq_qlen or None, actual_seq_kvlen=actual_seq_kvlen or None)
    masks = Masks(None) if atten_mask is None else Masks(atten_mask, sparse_mode, pre_tockens, next_tockens)
    lengths = _held(actual_seq_qlen), _held(actual_seq_kvlen)
    call = Attention(query, key, value, layout, head_num, kv_heads, scale, masks, *lengths, has_decode_kernel=False)

    results = _results(query, key, value, head_num, input_layout)
    rows = _axes.as_bsnd("query", query, layout.query, "head_num", head_num).shape[:3]
    lse = query.new_empty(rows, dtype=torch.float32)
    call.run(results[0], lse[..., None])
    if not layout.packed:
        lse = lse.transpose(1, 2)
    else:
        lse = lse[0] if softmax_layout == "TND" else _head_major(lse[0], call.batch)
    results[1].copy_(lse[..., None])
    return results


def _held(totals: list[int] | None) -> list[int] | None:
    """Zeros at the end switch sequences off, as repeating the last total does."""
    if totals is None:
        return None
    live = np.trim_zeros(totals, "b")
    return [*live, *[live[-1] if len(live) else 0] * (len(totals) - len(live))]


def _head_major(lse: Tensor, batch: Batch) -> Tensor:
    """[T, H], in whose memory each sequence has its rows as [H, n]. Rows of no sequence count as one more."""
    tokens, heads = lse.shape
    counts = np.append(batch.query_lens, tokens - batch.tokens)
    sequences, indices = _lengths.places(counts)
    first, step = batch.upload(
        np.stack([_lengths.offsets(counts)[sequences] * heads + indices, counts[sequences]]), np.int64
    )
    places = first[:, None] + step[:, None] * torch.arange(heads, device=lse.device)
    return lse.new_empty(lse.numel()).index_copy_(0, places.flatten(), lse.flatten()).view(tokens, heads)
