"""Importing this gives transformers `attn_implementation="npu_paged_ops"`.

It takes the masks that transformers builds for SDPA or, in a model that lacks SDPA, for eager attention. So padding,
packing, windows, chunks and image spans are all decided there, and a mask of None means what it does for SDPA.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from npu_paged_ops import varlen_attention
from npu_paged_ops._adapters._layouts import dense, rows_and_sequences

__all__: list[str] = []

_NAME = "npu_paged_ops"
_USE_EAGER = 'load the model with attn_implementation="eager"'


def _attention(
    module: torch.nn.Module,
    query: Tensor,  # [B, H, Q, D]
    key: Tensor,  # [B, Hk, K, D]
    value: Tensor,  # [B, Hk, K, Dv]
    attention_mask: Tensor | None,  # broadcasts to [B, H, Q, K]
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,  # the sinks
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Returns [B, Q, H, Dv], and no weights."""
    _refuse_unserved(dropout, keywords, [query, key, value, s_aux, position_bias])
    if torch.is_autocast_enabled(query.device.type):  # RoPE leaves Q and K in float32, and V is not
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    batch, _, queries, _ = query.shape
    causal = attention_mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)

    offsets: tuple[Any, Any] = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if offsets[0] is None and causal and queries > 1:  # any more keys are the empty end of a static cache
        key, value = key[:, :, :queries], value[:, :, :queries]
    masks = _mask_options(attention_mask, position_bias, query, key.shape[2])
    if offsets[0] is not None and masks:  # which count keys from the start of the row, and may ignore the packing
        masks["key_ranges"] = _within_sequences(masks.get("key_ranges"), query, *offsets)
    if offsets[0] is None or masks:
        sequences = torch.arange(batch + 1, device=query.device)
        offsets = sequences * queries, sequences * key.shape[2]
    out = varlen_attention(
        _packed(query), _packed(key), _packed(value), *offsets, causal=causal, scale=scaling, softcap=softcap,
        sinks=s_aux, **masks,
    )  # fmt: skip
    return out.unflatten(0, (batch, queries)), None


def _refuse_unserved(dropout: float, keywords: dict[str, Any], inputs: list[Tensor | None]) -> None:
    if dropout:
        raise NotImplementedError(f"{_NAME} has no attention dropout, got {dropout}: call model.eval()")
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        raise RuntimeError(f"{_NAME} has no backward pass: run the model under torch.no_grad(), or {_USE_EAGER}")
    if keywords.get("output_attentions"):
        raise NotImplementedError(f"{_NAME} keeps no weights for output_attentions: {_USE_EAGER}")
    for name in ("indices", "block_indices", "sinks"):  # of sparse layers, and a sink for each token
        if keywords.get(name) is not None:
            raise NotImplementedError(f"{_NAME} does not take this layer's {name}: {_USE_EAGER}")


def _packed(x: Tensor) -> Tensor:
    """[B, H, S, D] as [B * S, H, D]: a view if B is 1, or if the tensor comes straight from a projection."""
    return dense(x.transpose(1, 2).flatten(0, 1))


def _mask_options(mask: Any, position_bias: Tensor | None, query: Tensor, keys: int) -> dict[str, Any]:
    """The bias is the exact mask. The ranges only let the kernels skip what it hides at both ends of a row."""
    if mask is None and position_bias is None:
        return {}

    def by_token(x: Tensor) -> Tensor:
        return _packed(x.expand(query.shape[0], -1, query.shape[2], keys))

    bias = query.new_zeros(()) if position_bias is None else position_bias[..., :keys].float()
    if mask is None:
        return {"bias": by_token(bias)}
    if not isinstance(mask, Tensor) or mask.dim() != 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        got = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise NotImplementedError(
            f"{_NAME} takes a bool or floating attention_mask of 4 dimensions, got {got}: pass the model a padding "
            f"mask of 2, or {_USE_EAGER}"
        )
    shown = mask = mask[..., :keys]
    if mask.is_floating_point():
        shown, bias = mask > torch.finfo(mask.dtype).min, bias + mask.float()
    bias = by_token(torch.where(shown, bias, -math.inf))
    shown = by_token(shown.any(1, keepdim=True))[:, 0].to(torch.uint8)
    ends = shown.argmax(1), (keys - shown.flip(1).argmax(1)) * shown.amax(1)  # argmax finds the first 1
    return {"bias": bias, "key_ranges": torch.stack(ends, 1)}


def _within_sequences(ranges: Tensor | None, query: Tensor, cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor) -> Tensor:
    """Each query's range of keys, cut to its own sequence of a packed row."""
    if len(query) != 1:
        raise NotImplementedError(
            f"where a layer has a mask, {_NAME} takes cu_seq_lens_q only for a batch of one row, got {len(query)}: "
            "pack all sequences into one row, or leave it out"
        )
    _, sequence = rows_and_sequences(query.shape[2], cu_seq_lens_q[1:-1])
    own = cu_seq_lens_k.long().unfold(0, 2, 1)[sequence]
    return own if ranges is None else ranges.clamp(own[:, :1], own[:, 1:])


def _mask(*args: Any, config: Any = None, **keywords: Any) -> Tensor | None:
    """transformers loads any model under our name. One that lacks SDPA may do arithmetic on its mask, or have a wrong
    `is_causal`, so it gets neither a bool mask nor None."""
    module_name = type(config).__module__.replace(".configuration_", ".modeling_")
    code = sys.modules.get(module_name)
    if code is not None and not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        if any(name.endswith("Attention") for name in vars(code)):
            raise NotImplementedError(f"{config.model_type}'s layers never call {_NAME}: {_USE_EAGER}")
    if _has_sdpa(module_name):
        return sdpa_mask(*args, config=config, **keywords)
    return eager_mask(*args, config=config, **keywords | {"allow_is_bidirectional_skip": False})


@torch.compiler.assume_constant_result
def _has_sdpa(module_name: str) -> bool:
    """Whether the module has models, and all of them say so."""
    members = vars(sys.modules[module_name]).values() if module_name in sys.modules else ()
    models: list[Any] = [x for x in members if isinstance(x, type) and issubclass(x, PreTrainedModel)]
    return {x._supports_sdpa for x in models if x.__module__ == module_name} == {True}


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
