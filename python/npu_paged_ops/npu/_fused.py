"""`npu_fused_infer_attention_score`, and its v2, which renames the arguments and adds sinks."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters._table import Entry, no_workspace
from npu_paged_ops.npu import _attention, _axes, _options
from npu_paged_ops.npu._attention import Attention
from npu_paged_ops.npu._axes import Layout
from npu_paged_ops.npu._masks import Masks
from npu_paged_ops.ops import _checks, _overlap

_V1 = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, "
    "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, "
    "Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, "
    "Tensor? block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None, "
    "Tensor? query_rope=None, Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1, "
    'float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0, "
    "int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False"
)
_V2 = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, "
    "Tensor? block_table=None, Tensor? dequant_scale_query=None, Tensor? dequant_scale_key=None, "
    "Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None, "
    "Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, Tensor? quant_offset_out=None, "
    "Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0, "
    'float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0, "
    "int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None, "
    "int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, "
    "int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? dequant_scale_key_dtype=None, "
    "int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, int? out_dtype=None"
)
_V1_SHAPES = (
    'Tensor query, Tensor value, *, str input_layout="BSH", Tensor? quant_scale2=None, Tensor? block_table=None, '
    "int num_heads=1, int num_key_value_heads=0, bool softmax_lse_flag=False, Tensor? query_rope=None"
)
_V2_SHAPES = (
    'Tensor query, Tensor value, *, int? query_dtype=None, int? value_dtype=None, str input_layout="BSH", '
    "Tensor? quant_scale_out=None, Tensor? block_table=None, int num_query_heads=1, int num_key_value_heads=0, "
    "bool return_softmax_lse=False, Tensor? query_rope=None, int? out_dtype=None"
)
_V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen", "actual_seq_lengths_kv": "actual_seq_kvlen", "scale": "softmax_scale",
    "num_heads": "num_query_heads", "softmax_lse_flag": "return_softmax_lse",
}  # fmt: skip
_LAYOUTS = (
    *_axes.PADDED, "TND", "NTD", "NSD", "TND_NTD", "NTD_TND", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD",
    "BSND_NBSD", "BNSD_NBSD",
)  # fmt: skip


def _attend(
    query: Tensor, key: Tensor, value: Tensor, input_layout: str, num_heads: int, num_key_value_heads: int,
    scale: float, softmax_lse_flag: bool, inner_precise: int, workspace: Tensor | None = None,
    out: list[Tensor] | None = None, **others: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`inner_precise` trades accuracy for speed, and we are always precise."""
    masks = Masks(*[others.pop(name) for name in Masks._fields])
    served = {name: others.pop(name) for name in Attention.__match_args__ if name in others}
    _options.refuse(**others)
    layout = Layout.parse(input_layout, _LAYOUTS)
    call = Attention(query, key, value, layout, num_heads, num_key_value_heads, scale, masks, **served)
    lse_shape = _attention.lse_shape(query, layout, num_heads) if softmax_lse_flag else [0]
    if out is None:
        out = [call.new_output(), query.new_empty(lse_shape, dtype=torch.float32)]
    elif len(out) != 2:
        raise ValueError(f"out must hold the output and the LSE, got {len(out)} tensors")
    elif softmax_lse_flag:  # otherwise the second is a dummy
        _checks.same_device({"query": query, "out[1]": out[1]})
        _checks.dtype("out[1]", out[1], (torch.float32,))
        _checks.shape("out[1]", out[1], lse_shape, "query")
        _checks.writable("out[1]", out[1])
        _overlap.refuse("out[1]", out[1], "out[0]", out[0])

    if not softmax_lse_flag:
        call.run(out[0])
    elif not call.run(out[0], out[1][None] if layout.packed else out[1].transpose(1, 2)):
        out[1].nan_to_num_(math.nan, math.inf, math.inf)  # the vendor's is +inf where a row sees no key
    return out[0], out[1]


def _results(
    query: Tensor, value: Tensor, input_layout: str, num_heads: int, num_key_value_heads: int,
    block_table: Tensor | None, softmax_lse_flag: bool, **others: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    changes_out = "quant_scale2", "quant_scale_out", "query_dtype", "value_dtype", "out_dtype"  # its dtype or size
    _options.refuse(**{name: others.get(name) for name in changes_out})
    layout = Layout.parse(input_layout, _LAYOUTS)
    lse_shape = _attention.lse_shape(query, layout, num_heads) if softmax_lse_flag else [0]
    lse = query.new_empty(lse_shape, dtype=torch.float32)
    return _attention.new_output(query, value, layout, num_heads, num_key_value_heads, block_table), lse


def _enter(name: str, arguments: str, shapes: str, names: dict[str, str]) -> None:
    """`names` has this version's words for those of the first."""

    def renamed(function: Any) -> Any:
        first = {own: v1 for v1, own in names.items()}
        return (lambda **call: function(**{first.get(k, k): x for k, x in call.items()})) if names else function

    def traced(out: list[Tensor], workspace: Tensor | None, **call: Any) -> tuple[Tensor, ...]:
        results = getattr(torch.ops.npu, name)(**call)
        out[0].copy_(results[0])
        if results[1].dim() > 1:
            out[1].copy_(results[1])
        return tuple(out)

    lengths = [names.get(x, x) for x in ("actual_seq_lengths", "actual_seq_lengths_kv")]
    entry = functools.partial(Entry, "npu", host_lengths=lengths, names=_attention.renaming(**names))
    entry(f"{name}({arguments}) -> (Tensor, Tensor)", fake=renamed(_results))(renamed(_attend))
    entry(
        f"{name}.out({arguments}, Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)",
        fake=lambda out, **_: tuple(out),
        unmarked=["out"],
        traced=traced,
    )(renamed(_attend))
    entry(f"_{name}_get_max_workspace({arguments}) -> Tensor", sizes_workspace=True)(no_workspace)
    entry(f"_{name}_infer_output({shapes}) -> (Tensor, Tensor)", host_lengths=(), plain=True)(renamed(_results))


_enter("npu_fused_infer_attention_score", _V1, _V1_SHAPES, {})
_enter("npu_fused_infer_attention_score_v2", _V2, _V2_SHAPES, _V2_NAMES)
