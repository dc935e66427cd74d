"""torch_npu's `atb` operators under their own names and schemas, on the CPU and CUDA as well.

Each operator here is `torch.ops.atb.X`, apart from `npu_paged_prefill`, `npu_paged_decode` and `npu_rope`, which are
called like `paged_prefill`, `paged_decode` and `rope`. Importing this imports torch_npu, where it is installed, and
changes none of its NPU kernels unless NPU_PAGED_OPS_OVERRIDE=1, which calls `override()`.
"""

import os

import torch

from npu_paged_ops._adapters import _override, _register, _vendor
from npu_paged_ops.atb import _cache, _decode, _mla, _prefill, _rope, _unpaged  # noqa: F401
from npu_paged_ops.atb._plain import npu_paged_decode, npu_paged_prefill, npu_rope
from npu_paged_ops.atb._table import ADAPTERS as _ADAPTERS

_torch_npu = _vendor.load("atb")
_library = _register.register("atb")
_switch = _override.Switch("atb")
override, restore = _switch.override, _switch.restore

npu_paged_cache_load = torch.ops.atb.npu_paged_cache_load
npu_paged_cache_load.__doc__ = _cache.load.__doc__
_npu_reshape_and_cache = torch.ops.atb._npu_reshape_and_cache
_npu_reshape_and_cache_siso = torch.ops.atb._npu_reshape_and_cache_siso
_npu_rotary_embedding = torch.ops.atb._npu_rotary_embedding

_npu_paged_attention = torch.ops.atb._npu_paged_attention
_npu_paged_attention_get_workspace = torch.ops.atb._npu_paged_attention_get_workspace
_npu_paged_attention_mla = torch.ops.atb._npu_paged_attention_mla
_npu_paged_attention_quant = torch.ops.atb._npu_paged_attention_quant
_npu_paged_attention_v2 = torch.ops.atb._npu_paged_attention_v2
_npu_paged_attention_v2_get_workspace = torch.ops.atb._npu_paged_attention_v2_get_workspace

_npu_paged_attention_splitfuse = torch.ops.atb._npu_paged_attention_splitfuse
_npu_paged_attention_splitfuse_v2 = torch.ops.atb._npu_paged_attention_splitfuse_v2
_npu_flash_attention = torch.ops.atb._npu_flash_attention
_npu_flash_attention_qlens = torch.ops.atb._npu_flash_attention_qlens
_npu_flash_attention_prefix_v2 = torch.ops.atb._npu_flash_attention_prefix_v2
npu_self_attention_prefix_encoder = torch.ops.atb.npu_self_attention_prefix_encoder

npu_multi_head_latent_attention = torch.ops.atb.npu_multi_head_latent_attention
_npu_multi_head_latent_attention_get_workspace = torch.ops.atb._npu_multi_head_latent_attention_get_workspace
npu_ring_mla = torch.ops.atb.npu_ring_mla

__all__ = [
    "_npu_flash_attention",
    "_npu_flash_attention_prefix_v2",
    "_npu_flash_attention_qlens",
    "_npu_multi_head_latent_attention_get_workspace",
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_mla",
    "_npu_paged_attention_quant",
    "_npu_paged_attention_splitfuse",
    "_npu_paged_attention_splitfuse_v2",
    "_npu_paged_attention_v2",
    "_npu_paged_attention_v2_get_workspace",
    "_npu_reshape_and_cache",
    "_npu_reshape_and_cache_siso",
    "_npu_rotary_embedding",
    "npu_multi_head_latent_attention",
    "npu_paged_cache_load",
    "npu_paged_decode",
    "npu_paged_prefill",
    "npu_ring_mla",
    "npu_rope",
    "npu_self_attention_prefix_encoder",
    "override",
    "restore",
]

for _entry in _ADAPTERS:
    _module = getattr(_torch_npu, _entry.module.removeprefix("torch_npu."), None)
    if not _entry.vendors and _module is not None and not hasattr(_module, _entry.name):
        setattr(_module, _entry.name, globals()[_entry.name])

if os.environ.get("NPU_PAGED_OPS_OVERRIDE") == "1":
    override()

del os, torch  # they would look public
