"""Puts our Ascend kernels behind torch_npu's own `atb` operators, and takes them away again."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops.atb import _register
from npu_paged_ops.atb._table import ADAPTERS, Entry
from npu_paged_ops.backends.ascend import _plugin

_LENGTHS = ("context_lens", "seq_len", "seqlen", "kv_seqlen", "qseqlen")

_lock = threading.Lock()
_library: torch.library.Library | None = None


def override() -> None:
    """Serves NPU calls of torch_npu's `atb` operators with this library's kernels, until `restore()`.

    No NPU has run those kernels, so test them on yours first. These calls still go to the vendor's kernels: modes that
    we lack, the `get_workspace` operators, and calls with lengths on the host that pass a `workspace` or are being
    captured. Without torch_npu's operators there is nothing to replace, and this does nothing.
    """
    global _library
    skipped = _register.DEFINED_HERE | _register.LEFT_ALONE
    entries = [entry for entry in ADAPTERS if entry.overload not in skipped and "get_workspace" not in entry.overload]
    with _lock:
        if _library is not None or not entries:
            return
        _plugin.operators()  # a missing extension is reported now, not in the middle of a model
        kernels = {entry.overload: _kernel(entry) for entry in entries}
        _library = torch.library.Library("atb", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for overload, kernel in kernels.items():
                _library.impl(overload, kernel, "PrivateUse1", with_keyset=True, allow_override=True)


def restore() -> None:
    """Undoes `override()`: NPU calls of torch_npu's `atb` operators go to the vendor's kernels again."""
    global _library
    with _lock:
        if _library is not None:
            _library._destroy()
            _library = None


def _kernel(entry: Entry) -> Callable[..., Any]:
    vendors = torch.library.get_kernel(f"atb::{entry.overload}", "PrivateUse1")
    parameters = [argument.name for argument in torch._C.parse_schema(entry.schema).arguments]

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if not _may_be_updated_in_a_graph(dict(zip(parameters, args, strict=False), **kwargs)):
            try:
                return entry.adapter(*args, **kwargs)
            except NotImplementedError:  # raised before anything is written
                pass
        return vendors.call_boxed(keyset, *args, **kwargs)

    return kernel


def _may_be_updated_in_a_graph(arguments: dict[str, Any]) -> bool:
    """vllm-ascend gives a captured call new host lengths by repeating it as a task update, with a workspace."""
    lengths = [arguments[name] for name in _LENGTHS if arguments.get(name) is not None]
    if all(isinstance(x, Tensor) and not x.is_cpu for x in lengths):
        return False
    return arguments.get("workspace") is not None or torch.get_device_module("npu").is_current_stream_capturing()
