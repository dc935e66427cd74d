"""Puts a namespace's adapters into PyTorch's dispatcher, beside whatever torch_npu has put there."""

import warnings
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from npu_paged_ops._adapters._table import TABLE, Entry, on_an_npu
from npu_paged_ops.ops import _autograd, _compile

DEFINED_HERE: set[str] = set()  # these overloads have our kernel on the NPU too, for there is no other
LEFT_ALONE: set[str] = set()  # torch_npu defines these with a schema that we do not know


def register(namespace: str) -> torch.library.Library:
    """The kernels last as long as the result."""
    library = torch.library.Library(namespace, "FRAGMENT")
    for entry in TABLE[namespace]:
        if entry.operator() is None:
            library.define(entry.schema)
            DEFINED_HERE.add(entry.overload)
            _add_kernels(library, entry, ("CPU", "CUDA", "PrivateUse1"))
        elif str(entry.operator()._schema) == str(torch._C.parse_schema(f"{namespace}::{entry.schema}")):
            _add_kernels(library, entry, ("CPU", "CUDA"))
        else:
            LEFT_ALONE.add(entry.overload)
    if unknown := sorted(entry.overload for entry in TABLE[namespace] if entry.overload in LEFT_ALONE):
        warnings.warn(
            f"these {namespace} operators have schemas other than those of torch_npu 2.13, so npu_paged_ops."
            f"{namespace} leaves them alone, with no CPU or CUDA kernel: {', '.join(unknown)}",
            stacklevel=3,
        )
    return library


def _add_kernels(library: torch.library.Library, entry: Entry, keys: tuple[str, ...]) -> None:
    operator = entry.operator()
    for key in keys:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            library.impl(operator, entry.adapter, key)
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"):
        torch.library.register_fake(operator, entry.fake_kernel, lib=library)
    _autograd.watch_transforms(library, operator, entry.marked)
    if entry.unmarked:
        _show_writes(library, entry)
    elif not entry.returns and not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Functionalize"):
        _compile.register(operator)


def _show_writes(library: torch.library.Library, entry: Entry) -> None:
    """A compiler believes the schema, and would drop or reorder the call. So it gets what the call is made of."""

    def when_functionalized(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if on_an_npu(args):
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with torch.overrides.enable_reentrant_dispatch(), mode:  # or a view that it takes would not know its base
            return entry.traced(**entry.bind(args, kwargs))  # type: ignore[misc]

    torch.library.register_torch_dispatch(entry.operator(), FunctionalTensorMode, when_functionalized, lib=library)
    _compile.watch_inputs(entry.operator(), entry.unmarked)
