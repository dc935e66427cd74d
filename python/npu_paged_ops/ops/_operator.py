"""Registers a `torch.ops.npu_paged_ops` operator, and carries its calls through the checks to a backend."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from npu_paged_ops.ops import _autograd, _checks, _compile, _limits, _overlap
from npu_paged_ops.ops._backend import Backend, as_nhd, choice
from npu_paged_ops.ops._signatures import Axes, Family, Geometry, Runner, Schema, Signatures

OPERATORS: list["Operator"] = []
_LIBRARY = torch.library.Library("npu_paged_ops", "DEF")
_SIGNATURES: list[Signatures] = []

# `os.environ` takes a microsecond to report a missing name, so every call first asks the dict behind it.
_ENVIRONMENT = vars(os.environ)["_data"]
_CHECK = os.environ.encodekey("NPU_PAGED_OPS_CHECK")


class Operator:
    """An operator that returns nothing. Its schema lists every tensor before any option.

    `call_type` is a NamedTuple of the arguments. `check` judges shapes, dtypes and options without reading
    data, and `check_values` reads the indices. `check_values` and the backends see every cache as [N,P,Hk,D].
    `axes` says which sizes may change without another `check`. The `alternating` caches may take turns in one pool.
    One that `rehearses` another, by name, raises all that a call of that would, and computes nothing.
    """

    def __init__(
        self, schema: str, call_type: Any, check: Callable[[Any], None], check_values: Callable[[Any], None] | None,
        axes: Callable[[Any], Axes], in_place: _overlap.InPlace | None = None, alternating: Collection[str] = (),
        rehearses: str | None = None,
    ) -> None:  # fmt: skip
        self._name, overload = _LIBRARY.define(schema), torch._C.parse_schema(schema).overload_name
        self._check, self._check_values, self._sharing = check, check_values, (in_place or {}, alternating)
        self._rehearses = rehearses
        self.overload = getattr(getattr(torch.ops.npu_paged_ops, self._name), overload or "default")
        self._schema = Schema.of(self.overload._schema, call_type, axes)
        self._written = [argument.name for argument in self.overload._schema.arguments if argument.is_write]
        _LIBRARY.impl(self.overload, torch.library.fallthrough_kernel, "Autograd")  # the public functions refuse grad
        torch.library.register_fake(self.overload, lambda *args: self._check_arguments(args), lib=_LIBRARY)
        _compile.register(self.overload)
        _autograd.watch_transforms(_LIBRARY, self.overload, self._written)
        OPERATORS.append(self)

    def serve(self, backends: Mapping[str, Callable[[], Backend]]) -> None:
        """Takes, for each dispatch key, what loads its backend."""
        for key, load in backends.items():
            _LIBRARY.impl(self.overload, self._kernel(load), key)

    def _kernel(self, native: Callable[[], Backend]) -> Callable[..., None]:
        signatures = Signatures(self._schema, functools.partial(self._prepare, native))
        _SIGNATURES.append(signatures)
        find = signatures.find

        def kernel(*args: Any) -> None:
            run, addresses = find(choice.load or native, args)
            if _CHECK in _ENVIRONMENT and _debug_checks_on(args[0]):
                self._check_then(run, args, addresses)
            else:
                run(args, addresses)

        return kernel

    def _prepare(self, native: Callable[[], Backend], load: Callable[[], Backend], args: tuple[Any, ...]) -> Family:
        if load is not native and not (args[0].is_cpu or args[0].is_cuda):
            raise NotImplementedError("use_backend serves CPU and CUDA tensors, got NPU tensors")
        self._check_arguments(args)
        schema = self._schema
        call = as_nhd(schema.parse(*args))
        tensors = schema.tensors(call)
        _limits.check(tensors)
        safe_size, guard = _limits.safe_size(tensors), _overlap.Guard(tensors, self._written, *self._sharing)
        backend, watched = load(), _autograd.watcher(call, schema.names, self._written)
        serve = backend.prepare(backend.kernel_for(self._rehearses or self._name, call).function, call, schema)

        def family(args: tuple[Any, ...], geometry: Geometry) -> Runner:
            if max(geometry.sizes) >= safe_size:
                _limits.check(schema.tensors(as_nhd(schema.parse(*args))))
            run = serve(args, geometry)
            run = functools.partial(watched, guard.around((lambda *_: None) if self._rehearses else run, geometry))
            return functools.partial(self._check_then, run) if backend.checks_values else run

        return family

    def _check_arguments(self, args: tuple[Any, ...]) -> None:
        call = self._schema.parse(*args)
        _checks.same_device(self._schema.tensors(call))
        self._judge(call, self._check)

    def _check_then(self, run: Runner, args: tuple[Any, ...], addresses: list[int]) -> None:
        if check := self._check_values:
            self._judge(self._schema.parse(*args), lambda call: check(as_nhd(call)))
        run(args, addresses)

    def _judge(self, call: Any, check: Callable[[Any], None]) -> None:
        def check_in(kv_layout: str) -> None:
            self._check(other := call._replace(kv_layout=kv_layout))
            check(other)

        try:
            check(call)
        except (ValueError, IndexError) as error:
            if hasattr(call, "kv_layout"):
                _checks.suspect_layout(error, call.kv_layout, check_in)
            raise


def forget_signatures() -> None:
    """For tests and benchmarks that change how a backend plans."""
    for signatures in _SIGNATURES:
        signatures.clear()


def _debug_checks_on(tensor: torch.Tensor) -> bool:
    """Reading values takes a sync, which a graph under capture cannot have."""
    if os.environ.get("NPU_PAGED_OPS_CHECK") != "1":
        return False
    return tensor.is_cpu or not torch.get_device_module(tensor.device).is_current_stream_capturing()
