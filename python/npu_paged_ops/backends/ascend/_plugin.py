"""Finds and loads the compiled plugin."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

_LIBRARY = "libnpu_paged_ops_plugin.so"


@functools.cache
def operators() -> Any:
    """`torch.ops.npu_paged_ops`, once it has the plugin's overloads."""
    folder = Path(os.environ.get("_NPU_PAGED_OPS_PLUGIN_DIR") or Path(__file__).parent)
    if not (folder / _LIBRARY).exists():
        raise RuntimeError(
            "NPU tensors need the Ascend extension, and this npu_paged_ops was built without it. With CANN's toolkit "
            "and torch_npu installed, source CANN's set_env.sh, then run this in a checkout of npu_paged_ops: "
            "pip install --no-build-isolation --force-reinstall --no-deps ."
        )
    torch.ops.load_library(str(folder / _LIBRARY))
    return torch.ops.npu_paged_ops


def refuse_float8(call: Any) -> None:
    for name, x in zip(call._fields, call, strict=True):
        if isinstance(x, torch.Tensor) and x.dtype == torch.float8_e4m3fn:
            raise NotImplementedError(f"{name} is float8_e4m3fn, which the Ascend 910B lacks")
