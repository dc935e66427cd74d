"""What a backend declares, and how a call is held to that. `npu_paged_ops.backends` has the backends themselves."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops._limits import is_cache
from npu_paged_ops.ops._signatures import Family, Schema


class Served(NamedTuple):
    function: Callable[..., Any]
    features: str = ""  # all that it serves, with spaces between them


class Backend(NamedTuple):
    name: str
    kernels: Mapping[str, Served]  # by the operator's name
    prepare: Callable[[Callable[..., Any], Any, Schema], Family]  # takes a kernel's function, and a family's first call
    checks_values: bool = False  # whether a bad index raises even without NPU_PAGED_OPS_CHECK

    def kernel_for(self, operator: str, call: Any) -> Served:
        if (kernel := self.kernels.get(operator)) is None:
            raise NotImplementedError(f"the {self.name} lacks {operator}")
        for cause in lacking(call, kernel.features).values():
            raise NotImplementedError(f"{cause}, which the {self.name} lacks")
        return kernel


class _Choice(threading.local):
    load: Callable[[], Backend] | None = None  # None leaves the choice to the tensors' device


choice = _Choice()


def lacking(call: Any, served: str) -> dict[str, str]:
    """The call's features that are not among `served`, each with its cause. They come from its fields, not from a list:

    NAME         a field that is not None or False, unless it is a tensor that every call has
    NAME=VALUE   a string
    float8       a tensor of that dtype
    """
    used = {}
    for name, x in call._asdict().items():
        if isinstance(x, str):
            used[f"{name}={x}"] = f"{name} is {x!r}"
        elif x is not None and x is not False and type(call).__annotations__[name] is not Tensor:
            used[name] = f"{name} is given"
        if isinstance(x, Tensor) and x.dtype == torch.float8_e4m3fn:
            used.setdefault("float8", f"{name} is float8_e4m3fn")
    return {feature: cause for feature, cause in used.items() if feature not in ("kv_layout=NHD", *served.split())}


def as_nhd(call: Any) -> Any:
    """The call as backends get it, with every cache viewed as [N, P, Hk, D]."""
    if getattr(call, "kv_layout", "NHD") == "NHD":
        return call
    caches = {name: x.transpose(1, 2) for name, x in call._asdict().items() if is_cache(name) and x is not None}
    return call._replace(**caches, kv_layout="NHD")


def eagerly(function: Callable[[Any], None], first: Any, schema: Schema) -> Family:
    """The `prepare` of a backend whose functions compute each call afresh. They get per-head values in float32."""
    tensors = schema.tensors(first).items()
    per_head = [name for name, x in tensors if x.dim() < 2 and x.is_floating_point() and x.dtype != torch.float32]

    def run(args: tuple[Any, ...], addresses: list[int]) -> None:
        call = as_nhd(schema.parse(*args))
        function(call._replace(**{name: getattr(call, name).float() for name in per_head}) if per_head else call)

    return lambda args, geometry: run
