"""`torch_npu.contrib.transfer_to_npu`, whose import makes code written for CUDA use the NPU."""

import sys
from typing import Any

import torch

from npu_paged_ops._standin import devices


def to_npu(device_type: str) -> dict[str, Any]:
    """Where CUDA is what stands in, such code already does. Returns the module's members: there are none."""
    if device_type == "cpu":
        npu = sys.modules["torch_npu.npu"]
        shared = {name: x for name, x in vars(npu).items() if not name.startswith("_") and hasattr(torch.cuda, name)}
        vars(torch.cuda).update({name: x for name, x in shared.items() if callable(x)}, CUDAGraph=npu.NPUGraph)
        for owner in (torch.Tensor, torch.nn.Module):
            setattr(owner, "cuda", vars(owner)["npu"])  # noqa: B010
        devices.NAMES.append("cuda")
    return {}
