"""Puts our Ascend kernels behind torch_npu's own operators, and takes them away again."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters import _register
from npu_paged_ops._adapters._table import TABLE, Entry, import_namespaces
from npu_paged_ops.backends.ascend import _plugin


class Switch:
    def __init__(self, namespace: str) -> None:
        self._namespace, self._lock = namespace, threading.Lock()
        self._library: torch.library.Library | None = None

    def override(self) -> None:
        """Serves NPU calls of torch_npu's operators in this namespace with this library's kernels, until `restore()`.

        No NPU has run those kernels, so test them on yours first. These calls still go to the vendor's kernels: modes
        that we lack, operators that need none of our kernels (norms and workspace queries, for example), training, and
        calls with lengths on the host that pass a `workspace` or are being captured. Without torch_npu's operators
        there is nothing to replace, and this does nothing.
        """
        skipped = _register.DEFINED_HERE | _register.LEFT_ALONE
        entries = [
            x for x in TABLE[self._namespace] if x.overload not in skipped and not (x.sizes_workspace or x.plain)
        ]
        with self._lock:
            if self._library is not None or not entries:
                return
            _plugin.library()  # a missing extension is reported now, not in the middle of a model
            kernels = {entry.overload: _kernel(entry) for entry in entries}
            self._library = torch.library.Library(self._namespace, "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for overload, kernel in kernels.items():
                    self._library.impl(overload, kernel, "PrivateUse1", with_keyset=True, allow_override=True)

    def restore(self) -> None:
        """Undoes `override()`: NPU calls of torch_npu's operators go to the vendor's kernels again."""
        with self._lock:
            if self._library is not None:
                self._library._destroy()
                self._library = None

    def follow_environment(self) -> None:
        """At import. "1" means `atb` alone."""
        setting = os.environ.get("NPU_PAGED_OPS_OVERRIDE")
        if setting == "all" or (setting == "1" and self._namespace == "atb"):
            self.override()
        if setting == "all":
            import_namespaces()


def _kernel(entry: Entry) -> Callable[..., Any]:
    vendors = torch.library.get_kernel(entry.operator(), "PrivateUse1")
    has_backward = torch._C._dispatch_has_kernel_for_dispatch_key(entry.operator().name(), "AutogradPrivateUse1")

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        trains = has_backward and torch._C._any_requires_grad(*args, **kwargs)
        if not trains and not _may_be_updated_in_a_graph(entry, entry.bind(args, kwargs)):
            try:
                return entry.adapter(*args, **kwargs)
            except NotImplementedError:  # raised before anything is written
                pass
        return vendors.call_boxed(keyset, *args, **kwargs)

    return kernel


def _may_be_updated_in_a_graph(entry: Entry, arguments: dict[str, Any]) -> bool:
    """vllm-ascend gives a captured call new host lengths by repeating it as a task update, with a workspace."""
    if all(x is None or (isinstance(x, Tensor) and not x.is_cpu) for x in map(arguments.get, entry.host_lengths)):
        return False
    return arguments.get("workspace") is not None or torch.get_device_module("npu").is_current_stream_capturing()
