"""Private. A stand-in `torch_npu`, whose "npu" is the CPU or a CUDA device, for `python -m npu_paged_ops run`.

Its modules exist only in `sys.modules`, so no other process ever finds them.
"""

import sys
import unittest
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from npu_paged_ops._adapters._table import TABLE, import_namespaces
from npu_paged_ops._standin import devices, runtime, testing


def install(device_type: str) -> None:
    """For the rest of the process."""
    _module("torch_npu", {})
    import_namespaces()  # they find the stand-in, so they do not import a real torch_npu
    for namespace, entries in TABLE.items():
        for entry in entries:
            module = sys.modules.get(entry.module) or _module(entry.module, {})
            setattr(module, entry.name, getattr(sys.modules[f"npu_paged_ops.{namespace}"], entry.name))

    sys.modules["torch.npu"] = vars(torch)["npu"] = _module("torch_npu.npu", runtime.members(device_type))
    testcase = {"TestCase": testing.TestCase, "run_tests": unittest.main}
    common_utils = {"SupportedDevices": testing.supported_devices}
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
