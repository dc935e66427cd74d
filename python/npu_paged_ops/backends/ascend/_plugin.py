"""Finds and loads the compiled plugin."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

_LIBRARY = "libnpu_paged_ops_plugin.so"


class _Operators:
    """Loads the plugin at the first call. That starts CANN's runtime, which then keeps the visible devices it saw."""

    def __init__(self, library: Path) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        torch.ops.load_library(str(self._library))
        operator = getattr(torch.ops.npu_paged_ops, name)
        setattr(self, name, operator)
        return operator


@functools.cache
def operators() -> _Operators:
    """Those of `torch.ops.npu_paged_ops`, with the plugin's overloads."""
    folder = Path(os.environ.get("_NPU_PAGED_OPS_PLUGIN_DIR") or Path(__file__).parent)
    if not (folder / _LIBRARY).exists():
        raise RuntimeError(
            "NPU tensors need the Ascend extension, and this npu_paged_ops was built without it. With CANN's toolkit "
            "and torch_npu installed, source CANN's set_env.sh, then run this in a checkout of npu_paged_ops: "
            "pip install --no-build-isolation --force-reinstall --no-deps ."
        )
    return _Operators(folder / _LIBRARY)


def refuse_float8(call: Any) -> None:
    for name, x in zip(call._fields, call, strict=True):
        if isinstance(x, torch.Tensor) and x.dtype == torch.float8_e4m3fn:
            raise NotImplementedError(f"{name} is float8_e4m3fn, which the Ascend 910B lacks")
