"""torch_npu's `atb` operators under their own names and schemas, on the CPU and CUDA as well.

Each operator here is `torch.ops.atb.X`, apart from `npu_paged_prefill`, `npu_paged_decode` and `npu_rope`, which are
called like `paged_prefill`, `paged_decode` and `rope`. Importing this imports torch_npu, where it is installed, and
changes none of its NPU kernels unless NPU_PAGED_OPS_OVERRIDE is 1 or all, which calls `override()`.
"""

import typing

import torch

from npu_paged_ops._adapters import _override, _register, _table, _vendor
from npu_paged_ops.atb import _cache, _decode, _linear, _mla, _prefill, _rope, _unpaged  # noqa: F401
from npu_paged_ops.atb._plain import npu_paged_decode, npu_paged_prefill, npu_rope

_ADAPTERS = _table.TABLE["atb"]
_torch_npu = _vendor.load("atb")
_library = _register.register("atb")
_switch = _override.Switch("atb")
override, restore = _switch.override, _switch.restore

__all__ = ["npu_paged_decode", "npu_paged_prefill", "npu_rope", "override", "restore"]
__all__ += sorted({entry.name for entry in _ADAPTERS if entry.vendors})

for _entry in _ADAPTERS:
    _module = getattr(_torch_npu, _entry.module.removeprefix("torch_npu."), None)
    if _entry.vendors:
        globals()[_entry.name] = getattr(torch.ops.atb, _entry.name)
    elif _module is not None and not hasattr(_module, _entry.name):
        setattr(_module, _entry.name, globals()[_entry.name])
torch.ops.atb.npu_paged_cache_load.__doc__ = _cache.load.__doc__

if typing.TYPE_CHECKING:  # which cannot follow that loop

    def __getattr__(name: str) -> typing.Any: ...


_switch.follow_environment()

del torch, typing  # they would look public
