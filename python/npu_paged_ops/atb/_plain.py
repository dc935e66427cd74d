"""Prefill, decode and RoPE, which have no plain names in the vendor's namespace: as functions and as operators."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops.atb import _lengths
from npu_paged_ops.atb._table import adapter
from npu_paged_ops.ops.attention import attend, paged_decode, paged_prefill
from npu_paged_ops.ops.rope import rope

_PAGED = "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens"
_OPTIONS = (
    "float? scale=None, int? window=None, Tensor? sinks=None, Tensor? alibi_slopes=None, float? softcap=None, "
    "Tensor? bias=None, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? value_block_table=None, "
    'str kv_layout="NHD", Tensor(a!) out, Tensor(b!)? lse=None, bool batch_invariant=False'
)
_LENGTHS = ("context_lens", "cu_seqlens_q")


def _with_device_lengths(arguments: dict[str, Any]) -> dict[str, Any]:
    query = arguments.get("query")
    for name in _LENGTHS:
        if isinstance(query, Tensor) and isinstance(arguments.get(name), Tensor):
            arguments[name] = _lengths.on_device(name, arguments[name], query.device)
    return arguments


def _taking_host_lengths(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        moved = _with_device_lengths(kwargs | {name: args[i] for i, name in enumerate(positional[: len(args)])})
        leading = [moved[name] for name in positional[: len(args)]]
        return function(*leading, *args[len(positional) :], **{name: moved[name] for name in kwargs})

    return call


npu_paged_prefill = _taking_host_lengths(paged_prefill)
npu_paged_decode = _taking_host_lengths(paged_decode)
npu_rope = rope


def _attention(*args: Any, **kwargs: Any) -> None:
    """Calls the private operator, because the public functions allocate their own LSE."""
    names = "query", "key_cache", "value_cache", "block_table", "context_lens", "cu_seqlens_q"
    attend((), _with_device_lengths(dict(zip(names, args, strict=False), **kwargs)))


def _check_attention(**arguments: Any) -> None:
    """Host lengths are not copied, because that asks the device whether it is capturing."""
    for name in _LENGTHS:
        if name in arguments:
            arguments[name] = torch.empty_like(arguments[name], device=arguments["query"].device)
    _attention(**arguments)


def _rope(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, style: str = "neox", out: Tensor) -> None:
    rope(x, positions, cos, sin, style=style, out=out)


for _schema in (
    f"npu_paged_prefill({_PAGED}, Tensor cu_seqlens_q, *, bool causal=True, {_OPTIONS}) -> ()",
    f"npu_paged_decode({_PAGED}, *, {_OPTIONS}) -> ()",
):
    adapter(_schema, fake=_check_attention, vendors=False)(_attention)

adapter(
    'npu_rope(Tensor x, Tensor positions, Tensor cos, Tensor sin, *, str style="neox", Tensor(a!) out) -> ()',
    fake=_rope,
    vendors=False,
)(_rope)
