"""Turns the operator calls of a capture into steps that a replay makes again."""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import DispatchKey, Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_paged_ops._adapters._table import TABLE, Entry
from npu_paged_ops._standin import memory, reads

PYTHON_OPERATORS: set[str] = set()  # the script's own custom operators, whose kernels are Python functions
_aten = torch.ops.aten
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


def with_lengths_read(operator: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """An update reads the lengths that are on the host at once, so the script may then reuse their memory."""
    names = () if (entry := _entry(operator)) is None else entry.host_lengths
    on_host = {name: x for name, x in arguments.items() if name in names and not memory.on_npu(x)}
    return arguments | {name: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x) for name, x in on_host.items()}


class TaskGroup(list[Any]):
    """Steps that an update can replace. Each is a `Call`, or one of an event's."""


class Recording(TorchDispatchMode):
    """Calls run as they are recorded, so that they have results. A capture writes nothing, so `finish` undoes them.

    `before_updated` is called before each call that `NPUGraph.update` can change, which then gets a group of its own.
    """

    def __init__(self, before_updated: Callable[[], None] | None = None, *, is_update: bool = False) -> None:
        super().__init__()
        self.groups = [TaskGroup()]
        self.updated: list[TaskGroup] = []
        self._before_updated, self._is_update = before_updated, is_update
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._addresses_taken = 0
        self._reads = reads.Guard()
        self._inside: list[tuple[Call, list[str]]] = []  # custom operators under way, and what each has launched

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
        self._reads.before_operator(func, args, kwargs)

        call, entry = Call(func, args, kwargs, None), _entry(func)
        if entry is not None and entry.written:  # not run, which spares a copy of each cache
            result = entry.fake_kernel(*args, **kwargs)
        else:
            self._keep(call)
            result = func(*args, **kwargs)
        self._reads.after_operator([*args, *kwargs.values()], call.written(), result)
        if self._before_updated is not None and entry is not None and entry.overload in _UPDATED:
            self._before_updated()
            self.groups += [TaskGroup(), TaskGroup()]
            self.updated.append(self.groups[-2])
            self.updated[-1].append(_held(Call(func, (), entry.bind(args, kwargs), result)))
        elif self._is_update and entry is not None:
            self.groups[-1].append(_held(Call(func, (), with_lengths_read(func, entry.bind(args, kwargs)), result)))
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
        if func is Tensor.data_ptr or (func is Tensor.__dlpack__ and self._inside):
            self._addresses_taken += 1
        else:
            self._reads.before_function(func, args, kwargs)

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


def _cannot_launch(name: str, where: str) -> RuntimeError:
    return RuntimeError(
        f"the Triton kernel {name} is launched {where}, where the stand-in's graph cannot replay it: "
        "give it a torch.library.custom_op of its own, or launch it outside the capture"
    )


class _State(threading.local):
    recording: Recording | None = None


state = _State()
