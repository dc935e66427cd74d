"""Turns the operator calls of a capture into steps that a replay makes again."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import DispatchKey, Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_paged_ops._adapters._table import TABLE, Entry
from npu_paged_ops._standin import memory

PYTHON_OPERATORS: set[str] = set()  # the script's own custom operators, whose kernels are Python functions
_aten = torch.ops.aten
READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu, Tensor.__repr__}  # no operator shows these
# The operators whose host lengths torch_npu lets `NPUGraph.update` change.
_UPDATED = {
    "npu_fused_infer_attention_score", "npu_fused_infer_attention_score.out", "npu_fused_infer_attention_score_v2",
    "npu_fused_infer_attention_score_v2.out", "_npu_paged_attention", "npu_multi_head_latent_attention.out",
}  # fmt: skip


class Call(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    storages: frozenset[int] = frozenset()  # the ids of all that a replay of it writes

    def run(self) -> None:
        result = self.operator(*self.args, **self.kwargs)
        for kept, new in zip(tree_leaves(self.result), tree_leaves(result), strict=True):
            if isinstance(kept, Tensor) and not (kept.is_set_to(new) and kept.dtype == new.dtype):
                kept.copy_(new)

    def written(self) -> list[Tensor]:
        """Its arguments that it writes to."""
        parameters, entry = self.operator._schema.arguments, _entry(self.operator)
        given = dict(zip((x.name for x in parameters), self.args, strict=False), **self.kwargs)
        names = [x.name for x in parameters if x.is_write] if entry is None else entry.written
        return list(memory.tensors(map(given.get, names)))


@functools.cache
def _entry(operator: Any) -> Entry | None:
    return next((x for x in TABLE.get(operator.namespace, ()) if x.operator() is operator), None)


class TaskGroup(list[Any]):
    """Steps that an update can replace. Each is a `Call`, or one of an event's."""


class Recording(TorchDispatchMode):
    """Calls run as they are recorded, so that they have results. A capture writes nothing, so `finish` undoes them.

    `before_updated` is called before each call that `NPUGraph.update` can change, which then gets a group of its own.
    """

    def __init__(self, before_updated: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.groups = [TaskGroup()]
        self.updated: list[TaskGroup] = []
        self._before_updated = before_updated
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._addresses_taken = 0
        self._inside: list[
            tuple[Call, list[str]]
        ] = []  # custom operators under way, and the kernels that each launched

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode passes these on whole, and `to` or `reshape` may be a view or a copy
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is _aten.lift_fresh.default:  # a constant, which each replay starts from
            func = _aten.clone.default
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.name() in PYTHON_OPERATORS:
            return self._look_inside(func, args, kwargs)
        if _is_read_by_the_host(func, args, kwargs) and memory.on_npu(*args):
            raise _cannot_replay(func)

        call, entry = Call(func, args, kwargs, None), _entry(func)
        if entry is not None and entry.written:  # not run, which spares a copy of each cache
            result = entry.fake_kernel(*args, **kwargs)
        else:
            self._keep(call)
            result = func(*args, **kwargs)
        if self._before_updated is not None and entry is not None and entry.overload in _UPDATED:
            self._before_updated()
            self.groups += [TaskGroup(), TaskGroup()]
            self.updated.append(self.groups[-2])
            self.updated[-1].append(_held(Call(func, (), entry.bind(args, kwargs), result)))
        else:
            self.groups[-1].append(_held(call._replace(result=result)))
        return result

    def _keep(self, call: Call) -> None:
        self._overwritten += [(x.detach(), x.clone()) for x in call.written()]

    def _look_inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A replay repeats a custom operator's calls, and not its Python, unless that may launch kernels of its own."""
        group, first, addresses = self.groups[-1], len(self.groups[-1]), self._addresses_taken
        on_cuda = any(x.is_cuda for x in memory.tensors([args, list(kwargs.values())]))
        self._inside.append((Call(func, args, kwargs, None), []))
        try:
            with self:
                result = func.redispatch(
                    torch.DispatchKeySet(DispatchKey.CUDA if on_cuda else DispatchKey.CPU), *args, **kwargs
                )
        finally:
            call, launched = self._inside.pop()
        if self.groups[-1] is not group:
            if launched:
                raise _cannot_launch(launched[0], f"in {func.name()}, which has a task group too")
        elif launched or self._addresses_taken > addresses:
            group[first:] = [_held(call._replace(result=result))]
        return result

    def launch(self, name: str, start: Callable[[], Any]) -> Any:
        """Of a Triton kernel. Only an operator says which tensors one writes, and only that can be run again."""
        if self not in _get_current_dispatch_mode_stack():  # it is in a call that is recorded whole
            return start()
        if not self._inside:
            raise _cannot_launch(name, "outside any operator")
        call, launched = self._inside[-1]
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if not launched:
                self._keep(call)
            launched.append(name)
            return start()

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """For each function of PyTorch's that the script calls, once its device is translated."""
        to_host = func is Tensor.to and any(
            isinstance(x, (str, torch.device)) and str(x) == "cpu" for x in (*args, *kwargs.values())
        )
        if func is Tensor.data_ptr:
            self._addresses_taken += 1
        elif (func in READS or to_host) and memory.on_npu(args[0]):
            raise _cannot_replay(func)

    def finish(self) -> None:
        self.__exit__(None, None, None)
        with torch.inference_mode():  # which may write to any tensor
            for x, before in reversed(self._overwritten):
                if x.shape == before.shape:  # an `out` argument may have been resized
                    x.copy_(before)
        self._overwritten.clear()


def _held(call: Call) -> Call:
    """With tensors of its own, whose shapes the script cannot change in place."""
    written = frozenset(map(id, memory.storages([call.result, call.written()])))
    return tree_map_only(Tensor, Tensor.detach, call)._replace(storages=written)


def _is_read_by_the_host(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the result is a number, or has a shape, that depends on a tensor's values."""
    if func is _aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(func.tags) and kwargs.get("output_size") is None


def _cannot_replay(func: Any) -> RuntimeError:
    name = "item" if func is _aten._local_scalar_dense.default else func.__name__
    return RuntimeError(
        f"{name} reads an NPU tensor on the host, which a graph cannot replay: call it outside the capture"
    )


def _cannot_launch(name: str, where: str) -> RuntimeError:
    return RuntimeError(
        f"the Triton kernel {name} is launched {where}, where the stand-in's graph cannot replay it: "
        "give it a torch.library.custom_op of its own, or launch it outside the capture"
    )


class _State(threading.local):
    recording: Recording | None = None


state = _State()
