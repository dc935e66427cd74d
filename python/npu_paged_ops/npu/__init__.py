"""torch_npu's `npu_*` attention, cache and RoPE operators under their own names and schemas, on the CPU and CUDA too.

Each operator here is `torch.ops.npu.X`. Importing this imports torch_npu, where it is installed, and changes none of
its NPU kernels unless NPU_PAGED_OPS_OVERRIDE=all, which calls `override()`.
"""

import typing

import torch

from npu_paged_ops._adapters import _override, _register, _table, _vendor
from npu_paged_ops.npu import _cache, _fused, _fusion, _layers, _merge, _older, _rope, _sparse  # noqa: F401

_ADAPTERS = _table.TABLE["npu"]
_vendor.load("npu")
_library = _register.register("npu")
_switch = _override.Switch("npu")
override, restore = _switch.override, _switch.restore

_operators = {entry.name: getattr(torch.ops.npu, entry.name) for entry in _ADAPTERS}
globals().update(_operators)
__all__ = ["override", "restore"]
__all__ += sorted(_operators)

if typing.TYPE_CHECKING:  # which cannot follow that update

    def __getattr__(name: str) -> typing.Any: ...


_switch.follow_environment()

del torch, typing  # they would look public
