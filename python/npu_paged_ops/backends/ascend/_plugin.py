"""Finds and loads the compiled plugin."""

import functools
import os
from collections.abc import Callable
from operator import attrgetter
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


def launcher(name: str) -> Callable[[Any], None]:
    """Calls the operator's `.npu` overload. Its schema names the fields and properties of the call that it takes."""

    @functools.cache
    def find() -> tuple[Any, Any]:
        overload = getattr(operators(), name).npu
        return overload, attrgetter(*[argument.name for argument in overload._schema.arguments])

    def launch(call: Any) -> None:
        overload, arguments_of = find()
        overload(*arguments_of(call))

    return launch
