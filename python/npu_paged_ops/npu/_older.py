"""The two operators that fused attention replaced: its padded layouts, with no LSE."""

from typing import Any

from torch import Tensor

from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.npu import _attention, _axes, _options
from npu_paged_ops.npu._attention import Attention
from npu_paged_ops.npu._axes import Layout
from npu_paged_ops.npu._masks import Masks

_TENSORS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None, Tensor? atten_mask=None, "
    "Tensor? pse_shift=None"
)
_LAYOUTS = (*_axes.PADDED, "BNSD_BSND", "NSD")


def _result(query: Tensor, value: Tensor, input_layout: str, num_heads: int, **call: Any) -> Tensor:
    layout = Layout.parse(input_layout, _LAYOUTS)
    return _attention.new_output(query, value, layout, num_heads, call["num_key_value_heads"], call.get("block_table"))


def _attend(input_layout: str, scale_value: float, has_decode_kernel: bool, **call: Any) -> Tensor:
    masks = Masks(**{name: call.pop(name) for name in Masks._fields if name in call})
    served = {name: call.pop(name) for name in Attention.__match_args__ if name in call}
    _options.refuse(**call)
    layout = Layout.parse(input_layout, _LAYOUTS)
    return Attention(
        layout=layout, scale=scale_value, masks=masks, has_decode_kernel=has_decode_kernel, **served
    ).output()


@Entry(
    "npu",
    f"npu_prompt_flash_attention({_TENSORS}, int[]? actual_seq_lengths=None, Tensor? deq_scale1=None, "
    "Tensor? quant_scale1=None, Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
    'int num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, str input_layout="BSH", '
    "int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor",
    host_lengths=["actual_seq_lengths", "actual_seq_lengths_kv"],
    names=_attention.renaming(scale="scale_value"),
    fake=_result,
)
def prompt(**call: Any) -> Tensor:
    """Without a mask it is not causal, whatever `next_tokens` says."""
    return _attend(has_decode_kernel=False, **call)


@Entry(
    "npu",
    f"npu_incre_flash_attention({_TENSORS}, SymInt[]? actual_seq_lengths=None, Tensor? antiquant_scale=None, "
    "Tensor? antiquant_offset=None, Tensor? block_table=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None, "
    "Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? kv_padding_size=None, "
    'int num_heads=1, float scale_value=1.0, str input_layout="BSH", int num_key_value_heads=0, int block_size=0, '
    "int inner_precise=1) -> Tensor",
    host_lengths=["actual_seq_lengths"],
    names=_attention.renaming(scale="scale_value", actual_seq_lengths_kv="actual_seq_lengths"),
    fake=_result,
)
def incremental(actual_seq_lengths: list[int] | None, inner_precise: int, **call: Any) -> Tensor:
    """Its `actual_seq_lengths` count keys."""
    order = Layout.parse(call["input_layout"], _LAYOUTS).query
    if _axes.as_bsnd("query", call["query"], order, "num_heads", call["num_heads"]).shape[1] != 1:
        raise ValueError(f"query must have one token a sequence, got shape {list(call['query'].shape)}")
    return _attend(has_decode_kernel=True, actual_seq_lengths_kv=actual_seq_lengths, **call)
