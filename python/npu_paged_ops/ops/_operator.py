"""Registers a `torch.ops.npu_paged_ops` operator, and carries its calls through the checks to a backend."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from npu_paged_ops.backends import _choice
from npu_paged_ops.ops import _checks

_LIBRARY = torch.library.Library("npu_paged_ops", "DEF")
_PACKAGE_BY_DISPATCH_KEY = {"CPU": "cpu", "CUDA": "cuda", "PrivateUse1": "ascend"}
_MAX_SIGNATURES = 4096  # per operator and device type; about 10 MB

Runner = Callable[[tuple[Any, ...]], None]


class Operator:
    """An operator that returns nothing. Its schema lists every tensor before any option.

    `call_type` is a NamedTuple of the schema's arguments. `check` judges shapes, dtypes and options without reading
    data, and `check_values` reads the indices. `check_values` and the backends see every cache as [N,P,Hk,D].

    The backend's function has the operator's name, in a file named like the one that defines `call_type`.
    """

    def __init__(
        self, schema: str, call_type: Any, check: Callable[[Any], None], check_values: Callable[[Any], None] | None
    ) -> None:
        self._name = _LIBRARY.define(schema)
        self._call_type, self._check, self._check_values = call_type, check, check_values
        self._tensor_count = schema.count("Tensor")
        self.overload = getattr(torch.ops.npu_paged_ops, self._name).default
        for key, package in _PACKAGE_BY_DISPATCH_KEY.items():
            _LIBRARY.impl(self._name, self._kernel(package), key)
        _LIBRARY.impl(self._name, torch.library.fallthrough_kernel, "Autograd")  # the public functions refuse grad
        torch.library.register_fake(self.overload, lambda *args: self._check_arguments(args), lib=_LIBRARY)

    def _check_arguments(self, args: tuple[Any, ...]) -> None:
        call = self._call_type(*args)
        _checks.same_device(call._fields[: self._tensor_count], args)
        self._check(call)

    def _as_nhd(self, args: tuple[Any, ...]) -> Any:
        call = self._call_type(*args)
        if getattr(call, "kv_layout", "NHD") == "NHD":
            return call
        value_cache = None if call.value_cache is None else call.value_cache.transpose(1, 2)
        return call._replace(key_cache=call.key_cache.transpose(1, 2), value_cache=value_cache, kv_layout="NHD")

    def _kernel(self, native: str) -> Callable[..., None]:
        """Checks and launch settings depend only on a call's signature, so they are worked out once for each."""
        count = self._tensor_count
        runners: dict[tuple[Any, ...], Runner] = {}

        def kernel(*args: Any) -> None:
            package = _choice.package or native
            tensors = [
                None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15) for x in args[:count]
            ]
            signature = (package, args[count:], *tensors)
            run = runners.get(signature)
            if run is None:
                if native == "ascend" and package != native:
                    raise NotImplementedError("use_backend serves CPU and CUDA tensors, got NPU tensors")
                self._check_arguments(args)
                if len(runners) >= _MAX_SIGNATURES:
                    runners.clear()
                run = runners[signature] = self._runner(package, args)
            if self._check_values and (package == "cpu" or _debug_checks_on(args[0])):
                self._check_values(self._as_nhd(args))
            run(args)

        return kernel

    def _runner(self, package: str, args: tuple[Any, ...]) -> Runner:
        file = self._call_type.__module__.rpartition(".")[2]
        function = getattr(importlib.import_module(f"npu_paged_ops.backends.{package}.{file}"), self._name)
        if package == "cuda":  # its functions launch nothing: they return a plan that serves the whole signature
            return function(self._as_nhd(args))
        return lambda args: function(self._as_nhd(args))


def _debug_checks_on(tensor: torch.Tensor) -> bool:
    """Reading values takes a sync, which a graph under capture cannot have."""
    if os.environ.get("NPU_PAGED_OPS_CHECK") != "1":
        return False
    return tensor.is_cpu or not torch.get_device_module(tensor.device).is_current_stream_capturing()
