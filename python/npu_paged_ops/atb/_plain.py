"""Prefill, decode and RoPE, which have no plain names in the vendor's namespace: as functions and as operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters import _lengths
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.ops.attention import attend, paged_decode, paged_prefill
from npu_paged_ops.ops.rope import rope

_PAGED = "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens"
_OPTIONS = (
    "float? scale=None, int? window=None, Tensor? sinks=None, Tensor? alibi_slopes=None, float? softcap=None, "
    "Tensor? bias=None, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? value_block_table=None, "
    'str kv_layout="NHD", Tensor(a!) out, Tensor(b!)? lse=None, bool batch_invariant=False'
)


def _check_attention(**arguments: Any) -> None:
    """Host lengths are not copied, because that asks the device whether it is capturing."""
    for name in arguments.keys() & set(_PREFILL.host_lengths):
        arguments[name] = torch.empty_like(arguments[name], device=arguments["query"].device)
    _attention(**arguments)


_ours = functools.partial(Entry, "atb", module="torch_npu.atb", vendors=False, fake=_check_attention)
_DECODE = _ours(f"npu_paged_decode({_PAGED}, *, {_OPTIONS}) -> ()", host_lengths=["context_lens"])
_PREFILL = _ours(
    f"npu_paged_prefill({_PAGED}, Tensor cu_seqlens_q, *, bool causal=True, {_OPTIONS}, "
    "Tensor? key_ranges=None, Tensor? tree_mask=None) -> ()",
    host_lengths=[*_DECODE.host_lengths, "cu_seqlens_q"],
)


@_DECODE
@_PREFILL
def _attention(**arguments: Any) -> None:
    """Calls the private operator, because the public functions allocate their own LSE."""
    attend((), _on_device(_PREFILL.host_lengths, arguments))


def _on_device(lengths: Sequence[str], arguments: dict[str, Any]) -> dict[str, Any]:
    query = arguments.get("query")
    for name in lengths:
        if isinstance(query, Tensor) and isinstance(arguments.get(name), Tensor):
            arguments[name] = _lengths.on_device(name, arguments[name], query.device)
    return arguments


def _taking_host_lengths(function: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leading = dict(zip(entry.parameters, args, strict=False))
        moved = _on_device(entry.host_lengths, kwargs | leading)
        return function(*[moved[name] for name in leading], **{name: moved[name] for name in kwargs})

    return call


_ROPE = (
    'npu_rope(Tensor x, Tensor positions, Tensor cos, Tensor sin, *, str style="neox", Tensor(a!) out, '
    "Tensor? axes=None) -> ()"
)
npu_rope = _ours(_ROPE, fake=rope)(rope)
npu_paged_prefill = _taking_host_lengths(paged_prefill, _PREFILL)
npu_paged_decode = _taking_host_lengths(paged_decode, _DECODE)
