"""Attention over keys and values that are packed like the queries, with no cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits, _values
from npu_paged_ops.ops._arguments import Real
from npu_paged_ops.ops._checks import surely
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes
from npu_paged_ops.ops.attention import AttentionProblem, check_heads, check_options


def varlen_attention(
    query: Tensor,  # [T, H, D]
    key: Tensor,  # [Tk, Hk, D]
    value: Tensor,  # [Tk, Hk, Dv]
    cu_seqlens_q: Tensor,  # [B + 1]
    cu_seqlens_k: Tensor | None = None,  # [B + 1]
    *,
    causal: bool = True,
    scale: Real | None = None,
    window: int | Tensor | None = None,
    sinks: Tensor | None = None,  # [H]
    alibi_slopes: Tensor | None = None,  # [H]
    softcap: Real | None = None,
    bias: Tensor | None = None,  # [T, H or 1, >= most keys of a sequence]
    key_ranges: Tensor | None = None,  # [T, 2]
    out: Tensor | None = None,  # [T, H, Dv]
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """`paged_prefill` where sequence b has rows `cu_seqlens_k[b]:cu_seqlens_k[b + 1]` of `key` and `value`.

    `cu_seqlens_k` defaults to `cu_seqlens_q`. Key positions, in `bias` and `key_ranges` too, count from a sequence's
    first key. Returns `out`, or `(out, lse)`.
    """
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    tensors = query, key, value, cu_seqlens_q, cu_seqlens_k
    if not _arguments.all_fit(*tensors):
        _arguments.tensors(dict(zip(VarlenCall._fields, tensors, strict=False)), {})
    out = _limits.new_output("query", query, (*query.shape[:2], *value.shape[2:])) if out is None else out
    return_lse = _arguments.flag("return_lse", return_lse)
    lse = _limits.new_output("query", query, query.shape[:2], torch.float32) if return_lse else None
    attend(tensors, {
        "sinks": sinks, "alibi_slopes": alibi_slopes, "bias": bias, "key_ranges": key_ranges, "out": out, "lse": lse,
        "scale": scale, "window": window, "softcap": softcap, "causal": causal, "batch_invariant": batch_invariant,
    })  # fmt: skip
    return out if lse is None else (out, lse)


class VarlenCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    bias: Tensor | None
    key_ranges: Tensor | None
    q_rope: Tensor | None  # MLA's rope parts, as torch_npu's callers hold them: apart. They come with a `scale`
    key_rope: Tensor | None
    out: Tensor
    lse: Tensor | None
    scale: float | None
    window: int | None
    softcap: float | None
    causal: bool
    batch_invariant: bool

    @property
    def problem(self) -> AttentionProblem:
        paging: dict[str, Any] = {"block_table": None, "context_lens": None}
        return AttentionProblem(
            key_cache=self.key[:, None], value_cache=self.value[:, None], **paging, **self._asdict()
        )


def _check(call: VarlenCall) -> None:
    query, key, value = call.query, call.key, call.value
    _checks.dtype("query", query, _checks.DATA_DTYPES)
    _checks.data("query", query, "T, H, D")
    for name, x, axes in (("key", key, "Tk, Hk, D"), ("value", value, "Tk, Hk, Dv")):
        _checks.same_dtype(name, x, "query", query)
        _checks.data(name, x, axes)
        if surely(x.shape[1] < 1) or surely(x.shape[2] < 1):
            raise ValueError(f"{name} must have a head count and head size of at least 1, got {list(x.shape)}")
    _checks.same_size("token count", "value", value.shape[0], "key", key.shape[0])
    _checks.same_size("head count", "value", value.shape[1], "key", key.shape[1])
    check_heads(query, key.shape[1], "key", key.shape[2], "value", value.shape[2])
    if call.q_rope is not None or call.key_rope is not None:
        _check_rope(call)

    _checks.index("cu_seqlens_q", call.cu_seqlens_q, "B + 1")
    if surely(call.cu_seqlens_q.shape[0] < 1):
        raise ValueError("cu_seqlens_q must have shape [B + 1], got [0]")
    _checks.index("cu_seqlens_k", call.cu_seqlens_k, "B + 1")
    _checks.shape("cu_seqlens_k", call.cu_seqlens_k, call.cu_seqlens_q.shape, "cu_seqlens_q")
    check_options(call.problem)
    _checks.attention_outputs(call.out, call.lse, "query", query, "value", value.shape[2])


def _check_rope(call: VarlenCall) -> None:
    if call.q_rope is None or call.key_rope is None or call.scale is None:
        raise ValueError("q_rope, key_rope and scale must all be given")
    for name, x, like in ("q_rope", call.q_rope, "query"), ("key_rope", call.key_rope, "key"):
        _checks.same_dtype(name, x, "query", call.query)
        _checks.data(name, x, "tokens, heads, R")
        _checks.shape(name, x, (*getattr(call, like).shape[:2], call.q_rope.shape[2]), f"{like} and q_rope")


def _check_values(call: VarlenCall) -> None:
    _values.query_lens(call.cu_seqlens_q, len(call.query))
    name, rows = "cu_seqlens_q" if call.cu_seqlens_k is call.cu_seqlens_q else "cu_seqlens_k", len(call.key)
    lengths = _values.offsets(name, _values.on_host(call.cu_seqlens_k), rows, f"key has {rows} rows")
    if call.bias is not None:
        _values.within(f"{name}.diff()", lengths, 0, call.bias.shape[2], f"bias covers {call.bias.shape[2]} keys")


def _axes(call: VarlenCall) -> Axes:
    queries = ["query", "q_rope", "out", "lse", "bias", "key_ranges"]
    return Axes([queries, ["key", "key_rope", "value"], ["cu_seqlens_q", "cu_seqlens_k"]], ["bias"])


_OPERATOR = Operator(
    "varlen_attention(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor? sinks, "
    "Tensor? alibi_slopes, Tensor? bias, Tensor? key_ranges, Tensor? q_rope, Tensor? key_rope, Tensor(a!) out, "
    "Tensor(b!)? lse, float? scale, SymInt? window, float? softcap, bool causal, bool batch_invariant) -> ()",
    VarlenCall,
    _check,
    _check_values,
    _axes,
).overload
attend = _arguments.by_name(_OPERATOR, AttentionProblem._field_defaults)
