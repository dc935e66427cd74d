"""Private. A stand-in `torch_npu`, whose "npu" is the CPU or a CUDA device, for `python -m npu_paged_ops run`.

Its modules exist only in `sys.modules`, so only the launcher's process and its children ever find them.
"""

import functools
import sys
import unittest

import torch

from npu_paged_ops._adapters._table import TABLE, import_namespaces
from npu_paged_ops._standin import custom_operators, devices, launches, modules, runtime, testing, transfer, vllm_ascend
from npu_paged_ops._standin.recording import TaskGroup

_ND = 2  # torch_npu's number for the plain format
_DTYPES = {"hifloat8": 290, "float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296}  # as torch_npu numbers them


def install(device_type: str) -> None:
    """For the rest of the process."""
    version = torch.__version__.partition("+")[0]
    modules.add("torch_npu", {"__version__": version, "get_npu_format": lambda tensor: _ND, **_DTYPES})
    import_namespaces()  # they find the stand-in, so they do not import a real torch_npu
    for namespace, entries in TABLE.items():
        for entry in entries:
            module = sys.modules.get(entry.module) or modules.add(entry.module, {})
            setattr(module, entry.name, getattr(sys.modules[f"npu_paged_ops.{namespace}"], entry.name))

    members = runtime.members(device_type)
    sys.modules["torch.npu"] = vars(torch)["npu"] = modules.add("torch_npu.npu", members)
    for part, names in (("memory", runtime.MEMORY), ("utils", runtime.UTILS)):
        sys.modules[f"torch.npu.{part}"] = modules.add(f"torch_npu.npu.{part}", {x: members[x] for x in names})
    if device_type == "cpu":  # each is an object of its own, as Dynamo requires
        vars(torch.accelerator).update(
            {name: functools.partial(members[own]) for name, own in runtime.ACCELERATOR.items()}
        )
    modules.add("torch_npu._C", {"_weak_ref_tensor": torch.Tensor.detach, "_NPUTaskGroupHandle": TaskGroup})
    modules.add("torch_npu.op_plugin.atb._atb_ops", {"_register_atb_extensions": lambda: None})  # they are registered
    modules.add("torch_npu.profiler.dynamic_profile", {})  # engines import it, and use it only when asked to profile
    modules.add("torch_npu.contrib", {})
    modules.Offered("torch_npu.contrib.transfer_to_npu", lambda: transfer.to_npu(device_type))

    testcase = {"TestCase": testing.TestCase, "run_tests": unittest.main}
    common_utils = {"SupportedDevices": testing.supported_devices, **testing.HELPERS}
    modules.add("torch_npu.testing", testcase | common_utils)
    modules.add("torch_npu.testing.testcase", testcase)
    modules.add("torch_npu.testing.common_utils", common_utils)
    devices.install(device_type)
    custom_operators.install(device_type)
    launches.install()
    vllm_ascend.install()
