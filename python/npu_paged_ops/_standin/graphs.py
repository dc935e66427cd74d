"""`NPUGraph`, as a list of operator calls that a replay makes again. It has a graph's meaning, but not its speed.

A CUDA graph would not do: scripts capture host lengths, and then replace single calls through task groups.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Call(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def replay(self) -> None:
        result = self.operator(*self.args, **self.kwargs)
        for kept, new in zip(tree_leaves(self.result), tree_leaves(result), strict=True):
            if isinstance(kept, Tensor) and kept is not new:
                kept.copy_(new)


TaskGroup = list[_Call]


class _Recording(TorchDispatchMode):
    """Calls run as they are recorded, so that they have results. A capture writes nothing, so `finish` undoes them."""

    def __init__(self) -> None:
        super().__init__()
        self.groups: list[TaskGroup] = [[]]
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False), **kwargs)
        written = [given.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
        self._overwritten += [(x, x.clone()) for x in tree_leaves(written) if isinstance(x, Tensor)]
        result = func(*args, **kwargs)
        self.groups[-1].append(_Call(func, args, kwargs, result))
        return result

    def finish(self) -> list[TaskGroup]:
        self.__exit__(None, None, None)
        with torch.inference_mode():  # which may write to any tensor
            for x, before in reversed(self._overwritten):
                if x.shape == before.shape:  # an `out` argument may have been resized
                    x.copy_(before)
        return self.groups


class _State(threading.local):
    recording: _Recording | None = None
    updated: TaskGroup | None = None


_state = _State()


def _begin() -> None:
    if _state.recording is not None:
        raise RuntimeError("this thread is already capturing a graph or updating a task group")
    _state.recording = _Recording()
    _state.recording.__enter__()


def _recording() -> _Recording:
    if _state.recording is None:
        raise RuntimeError("this thread is not capturing a graph or updating a task group")
    return _state.recording


def _end() -> list[TaskGroup]:
    recording, _state.recording = _recording(), None
    return recording.finish()


class NPUGraph:
    def __init__(self) -> None:
        self._groups: list[TaskGroup] | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        _begin()

    def capture_end(self) -> None:
        self._groups = _end()

    def replay(self) -> None:
        if self._groups is None:
            raise RuntimeError("the graph must be captured before replay")
        with torch.inference_mode():
            for group in self._groups:
                for call in group:
                    call.replay()

    def reset(self) -> None:
        self._groups = None


@contextlib.contextmanager
def graph(npu_graph: NPUGraph, pool: Any = None, stream: Any = None) -> Iterator[None]:
    npu_graph.capture_begin()
    try:
        yield
    finally:
        npu_graph.capture_end()


def graph_task_group_begin(stream: Any) -> None:
    _recording().groups.append([])


def graph_task_group_end(stream: Any) -> TaskGroup:
    _recording().groups.append([])
    return _recording().groups[-2]


def graph_task_update_begin(stream: Any, handle: TaskGroup) -> None:
    _synchronize()
    _begin()
    _state.updated = handle


def graph_task_update_end(stream: Any) -> None:
    if _state.updated is None:
        raise RuntimeError("graph_task_update_end must follow graph_task_update_begin")
    _state.updated[:] = [call for group in _end() for call in group]
    _state.updated = None
    _synchronize()


def _synchronize() -> None:
    """An update runs and undoes its calls on a stream of its own, which must not overlap a replay."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class ExternalEvent:
    """It holds a replay back until an update is done. Here an update is done when its call returns."""

    def record(self, stream: Any = None) -> None:
        pass

    wait = reset = record


MEMBERS = {
    "ExternalEvent": ExternalEvent,
    "NPUGraph": NPUGraph,
    "graph": graph,
    "graph_task_group_begin": graph_task_group_begin,
    "graph_task_group_end": graph_task_group_end,
    "graph_task_update_begin": graph_task_update_begin,
    "graph_task_update_end": graph_task_update_end,
    "is_current_stream_capturing": lambda: _state.recording is not None,
}
