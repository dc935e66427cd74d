"""Registers a `torch.ops.npu_paged_ops` operator, and carries its calls through the checks to a backend."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from npu_paged_ops.backends import _choice
from npu_paged_ops.ops import _autograd, _checks, _compile, _limits, _overlap
from npu_paged_ops.ops._signatures import Axes, Family, Geometry, Runner, Schema, Signatures

_LIBRARY = torch.library.Library("npu_paged_ops", "DEF")
_PACKAGE_BY_DISPATCH_KEY = {"CPU": "cpu", "CUDA": "cuda", "PrivateUse1": "ascend"}
_SIGNATURES: list[Signatures] = []

# `os.environ` takes a microsecond to report a missing name, so every call first asks the dict behind it.
_ENVIRONMENT = vars(os.environ)["_data"]
_CHECK = os.environ.encodekey("NPU_PAGED_OPS_CHECK")


class Operator:
    """An operator that returns nothing. Its schema lists every tensor before any option.

    `call_type` makes a NamedTuple of the arguments. `check` judges shapes, dtypes and options without reading
    data, and `check_values` reads the indices. `check_values` and the backends see every cache as [N,P,Hk,D].
    `axes` says which sizes may change without another `check`.

    The backend's function has the operator's name, in a file named like the one that defines `call_type`.
    """

    def __init__(
        self, schema: str, call_type: Any, check: Callable[[Any], None], check_values: Callable[[Any], None] | None,
        axes: Callable[[Any], Axes], in_place: _overlap.InPlace | None = None,
    ) -> None:  # fmt: skip
        _LIBRARY.define(schema)
        full_name = schema.partition("(")[0]
        self._name, _, overload = full_name.partition(".")
        self._call_type, self._check, self._check_values = call_type, check, check_values
        self._axes, self._in_place = axes, in_place or {}
        self.overload = getattr(getattr(torch.ops.npu_paged_ops, self._name), overload or "default")
        self._schema = Schema.of(self.overload._schema, call_type)
        self._written = [argument.name for argument in self.overload._schema.arguments if argument.is_write]
        for key, package in _PACKAGE_BY_DISPATCH_KEY.items():
            _LIBRARY.impl(full_name, self._kernel(package), key)
        _LIBRARY.impl(full_name, torch.library.fallthrough_kernel, "Autograd")  # the public functions refuse grad
        torch.library.register_fake(self.overload, lambda *args: self._check_arguments(args), lib=_LIBRARY)
        _compile.register(self.overload)
        _autograd.watch_transforms(_LIBRARY, self.overload, self._written)

    def _check_arguments(self, args: tuple[Any, ...]) -> None:
        call = self._call_type(*args)
        _checks.same_device(_tensors_of(call))
        try:
            self._check(call)
        except ValueError as error:
            self._suspect_layout(error, call, None)
            raise

    def _suspect_layout(self, error: Exception, call: Any, check_values: Callable[[Any], None] | None) -> None:
        def check(kv_layout: str) -> None:
            self._check(other := call._replace(kv_layout=kv_layout))
            if check_values:
                check_values(_as_nhd(other))

        if hasattr(call, "kv_layout"):
            _checks.suspect_layout(error, call.kv_layout, check)

    def _kernel(self, native: str) -> Callable[..., None]:
        signatures = Signatures(self._schema, self._axes, functools.partial(self._prepare, native))
        _SIGNATURES.append(signatures)
        find, check_values = signatures.find, self._check_values

        def kernel(*args: Any) -> None:
            package = _choice.package or native
            run, addresses = find(package, args)
            if check_values and (package == "cpu" or (_CHECK in _ENVIRONMENT and _debug_checks_on(args[0]))):
                call = self._call_type(*args)
                try:
                    check_values(_as_nhd(call))
                except (ValueError, IndexError) as error:
                    self._suspect_layout(error, call, check_values)
                    raise
            run(args, addresses)

        return kernel

    def _prepare(self, native: str, package: str, args: tuple[Any, ...]) -> Family:
        if native == "ascend" and package != native:
            raise NotImplementedError("use_backend serves CPU and CUDA tensors, got NPU tensors")
        self._check_arguments(args)
        call = _as_nhd(self._call_type(*args))
        tensors = _tensors_of(call)
        _limits.check(tensors)
        safe_size, guard = _limits.safe_size(tensors), _overlap.Guard(tensors, self._written, self._in_place)
        serve, watched = self._backend(package, call), _autograd.watcher(call, self._schema.names, self._written)

        def family(args: tuple[Any, ...], geometry: Geometry) -> Runner:
            if max(geometry.sizes) >= safe_size:
                _limits.check(_tensors_of(_as_nhd(self._call_type(*args))))
            return functools.partial(watched, guard.around(serve(args, geometry), geometry))

        return family

    def _backend(self, package: str, call: Any) -> Family:
        file = self._call_type.__module__.rpartition(".")[2]
        function = getattr(importlib.import_module(f"npu_paged_ops.backends.{package}.{file}"), self._name)
        if package == "cuda":  # its functions launch nothing: they return a plan that serves the whole family
            return functools.partial(function(call).runner, self._schema)
        if package == "cpu":  # like a kernel, it then writes inference tensors in any mode
            function = torch.inference_mode()(function)
        return lambda *_: lambda args, addresses: function(_in_float32(_as_nhd(self._call_type(*args))))


def _as_nhd(call: Any) -> Any:
    if getattr(call, "kv_layout", "NHD") == "NHD":
        return call
    value_cache = None if call.value_cache is None else call.value_cache.transpose(1, 2)
    return call._replace(key_cache=call.key_cache.transpose(1, 2), value_cache=value_cache, kv_layout="NHD")


def _in_float32(call: Any) -> Any:
    """The Triton kernels convert per-head values as they load them. The other backends are given float32."""
    given = [(name, getattr(call, name, None)) for name in ("sinks", "alibi_slopes", "k_scale", "v_scale")]
    converted = {name: x.float() for name, x in given if x is not None and x.dtype != torch.float32}
    return call._replace(**converted) if converted else call


def _tensors_of(call: Any) -> dict[str, torch.Tensor]:
    return {name: x for name, x in call._asdict().items() if isinstance(x, torch.Tensor)}


def forget_signatures() -> None:
    """For tests and benchmarks that change how a backend plans."""
    for signatures in _SIGNATURES:
        signatures.clear()


def _debug_checks_on(tensor: torch.Tensor) -> bool:
    """Reading values takes a sync, which a graph under capture cannot have."""
    if os.environ.get("NPU_PAGED_OPS_CHECK") != "1":
        return False
    return tensor.is_cpu or not torch.get_device_module(tensor.device).is_current_stream_capturing()
