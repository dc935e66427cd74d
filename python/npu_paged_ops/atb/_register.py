"""Puts the table's adapters into PyTorch's dispatcher, beside whatever torch_npu has put there."""

import warnings

import torch

from npu_paged_ops.atb._table import ADAPTERS, Entry
from npu_paged_ops.ops import _autograd, _compile

_LIBRARY = torch.library.Library("atb", "FRAGMENT")

DEFINED_HERE: set[str] = set()  # these have our kernel on the NPU too, for there is no other
LEFT_ALONE: set[str] = set()  # torch_npu defines these with a schema that we do not know


def register() -> None:
    for entry in ADAPTERS:
        found = _existing_schema(entry.overload)
        if found is None:
            _LIBRARY.define(entry.schema)
            DEFINED_HERE.add(entry.overload)
            _add_kernels(entry, ("CPU", "CUDA", "PrivateUse1"))
        elif found == str(torch._C.parse_schema(f"atb::{entry.schema}")):
            _add_kernels(entry, ("CPU", "CUDA"))
        else:
            LEFT_ALONE.add(entry.overload)
    if LEFT_ALONE:
        warnings.warn(
            "these atb operators have schemas other than those of torch_npu 2.13, so npu_paged_ops.atb leaves them "
            f"alone, with no CPU or CUDA kernel: {', '.join(sorted(LEFT_ALONE))}",
            stacklevel=3,
        )


def _existing_schema(overload: str) -> str | None:
    name, _, suffix = overload.partition(".")
    schemas = torch._C._jit_get_schemas_for_operator(f"atb::{name}")
    return next((str(schema) for schema in schemas if schema.overload_name == suffix), None)


def _add_kernels(entry: Entry, keys: tuple[str, ...]) -> None:
    name = f"atb::{entry.overload}"
    for key in keys:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
            _LIBRARY.impl(entry.overload, entry.adapter, key)
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
        torch.library.register_fake(name, entry.fake, lib=_LIBRARY)
    packet, _, suffix = entry.overload.partition(".")
    operator = getattr(getattr(torch.ops.atb, packet), suffix or "default")
    _autograd.watch_transforms(_LIBRARY, operator, entry.written)
    if not operator._schema.returns:
        _compile.register(operator)
