"""Finds and loads the compiled plugin."""

import functools
import os
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

_LIBRARY = "libnpu_paged_ops_plugin.so"


def library() -> Path:
    """Does not load it. That starts CANN's runtime, which then keeps the visible devices it saw."""
    folder = Path(os.environ.get("_NPU_PAGED_OPS_PLUGIN_DIR") or Path(__file__).parent)
    if not (folder / _LIBRARY).exists():
        raise RuntimeError(
            "NPU tensors need the Ascend extension, and this npu_paged_ops was built without it. With CANN's toolkit "
            "and torch_npu installed, source CANN's set_env.sh, then run this in a checkout of npu_paged_ops: "
            "pip install --no-build-isolation --force-reinstall --no-deps ."
        )
    return folder / _LIBRARY


def launcher(name: str) -> Callable[[Any], None]:
    """Calls the operator's `.npu` overload. Its schema names the fields and properties of the call that it takes."""

    @functools.cache
    def find() -> tuple[Any, Any]:
        torch.ops.load_library(str(library()))
        overload = getattr(torch.ops.npu_paged_ops, name).npu
        return overload, attrgetter(*[argument.name for argument in overload._schema.arguments])

    def launch(call: Any) -> None:
        overload, arguments_of = find()
        overload(*arguments_of(call))

    return launch
