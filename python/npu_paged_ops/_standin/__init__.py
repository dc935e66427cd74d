"""Private. A stand-in `torch_npu`, whose "npu" is the CPU or a CUDA device, for `python -m npu_paged_ops run`.

Its modules exist only in `sys.modules`, so no other process ever finds them.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from npu_paged_ops._standin import devices, runtime, testing

# torch_npu has these in `torch_npu.atb`, and the other operators at its top level.
_UNDERSCORED_IN_ATB = (
    "_npu_flash_attention_prefix_v2",
    "_npu_multi_head_latent_attention_get_workspace",
    "_npu_paged_attention_v2",
    "_npu_paged_attention_v2_get_workspace",
)


def install(device_type: str) -> None:
    """For the rest of the process."""
    root = _module("torch_npu", {})
    atb = importlib.import_module("npu_paged_ops.atb")  # finds the stand-in, so it does not import a real torch_npu
    inner = {name: getattr(atb, name) for name in atb.__all__ if name.startswith("npu_") or name in _UNDERSCORED_IN_ATB}
    _module("torch_npu.atb", inner)
    vars(root).update({name: getattr(atb, name) for name in atb.__all__ if name.startswith("_") and name not in inner})

    sys.modules["torch.npu"] = vars(torch)["npu"] = _module("torch_npu.npu", runtime.members(device_type))
    testcase = {"TestCase": testing.TestCase, "run_tests": testing.run_tests}
    common_utils = {"SupportedDevices": testing.SupportedDevices}
    _module("torch_npu.testing", testcase | common_utils)
    _module("torch_npu.testing.testcase", testcase)
    _module("torch_npu.testing.common_utils", common_utils)
    devices.install(device_type)


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    def missing(attribute: str) -> Any:
        raise AttributeError(f"{name}.{attribute} is missing from npu_paged_ops' stand-in for torch_npu")

    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __getattr__=missing, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module
