"""Makes a script's own operators work on the stand-in's device, in their Python kernels too."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from npu_paged_ops._standin import devices
from npu_paged_ops._standin.recording import PYTHON_OPERATORS

_NOT_THE_SCRIPTS = ("aten", "prim", "prims", "atb", "npu", "npu_paged_ops", "_")
_NPU_KEY = "PrivateUse1"


def install(device_type: str) -> None:
    register, key_of, own_key = Library.impl, torch._C._dispatch_key_for_device, device_type.upper()
    borrowed: dict[str, Library] = {}  # each gives an operator's NPU kernel to our device, until that gets its own

    def translating(kernel: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch switches a mode off for the length of each call that it sees."""

        @functools.wraps(kernel)
        def call(*args: Any, **kwargs: Any) -> Any:
            with devices.translation(device_type):
                return kernel(*args, **kwargs)

        return call

    @functools.wraps(register)
    def impl(self: Library, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or self.dispatch_key
        runs_here = key in (_NPU_KEY, own_key, "CompositeExplicitAutograd")
        if not runs_here or self.ns in _NOT_THE_SCRIPTS or fn is torch.library.fallthrough_kernel:
            register(self, op_name, fn, dispatch_key, **options)
            return
        name = f"{self.ns}::{(op_name if isinstance(op_name, str) else op_name.name()).rpartition('::')[2]}"
        if name in borrowed:
            borrowed.pop(name)._destroy()
        register(self, op_name, translating(fn), dispatch_key, **options)
        if key != _NPU_KEY:
            PYTHON_OPERATORS.add(name)
        elif not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, own_key):
            PYTHON_OPERATORS.add(name)
            borrowed[name] = Library(self.ns, "IMPL")
            register(borrowed[name], op_name, translating(fn), own_key, **options)

    setattr(Library, "impl", impl)  # noqa: B010
    torch._C._dispatch_key_for_device = lambda device_type: _NPU_KEY if device_type == "npu" else key_of(device_type)
