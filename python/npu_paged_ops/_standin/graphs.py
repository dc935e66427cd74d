"""`NPUGraph`, as a list of operator calls that a replay makes again. It has a graph's meaning, but not its speed.

A CUDA graph would not do: scripts capture host lengths, and then replace single calls through task groups.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from npu_paged_ops._standin import replays
from npu_paged_ops._standin.recording import Recording, TaskGroup, state, with_lengths_read
from npu_paged_ops._standin.replays import ExternalEvent, Replay


class _Update(threading.local):
    group: TaskGroup | None = None


_update = _Update()
_pools = itertools.count(1)


def _begin(recording: Recording) -> None:
    if state.recording is not None:
        raise RuntimeError("this thread is already capturing a graph or updating a task group")
    state.recording = recording
    recording.__enter__()


def _recording() -> Recording:
    if state.recording is None:
        raise RuntimeError("this thread is not capturing a graph or updating a task group")
    return state.recording


def _end() -> Recording:
    recording, state.recording = _recording(), None
    recording.finish()
    return recording


def graph_pool_handle() -> tuple[int, int]:
    """A graph keeps its own tensors, so pools share nothing."""
    return 0, next(_pools)


class NPUGraph:
    """Engines subclass it, so its own attributes have mangled names."""

    auto_dispatch_capture = False
    __captured: Recording | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        self.__pool, self.__event = pool or graph_pool_handle(), ExternalEvent()
        _begin(Recording(self.__wait_for_update if self.auto_dispatch_capture else None))

    def __wait_for_update(self) -> None:
        if not _recording().updated:
            self.__event.wait()
            self.__event.reset()

    def capture_end(self) -> None:
        self.__captured = _end()

    def __recording(self) -> Recording:
        if self.__captured is None:
            raise RuntimeError("the graph must be captured before replay")
        return self.__captured

    def replay(self) -> None:
        groups = self.__recording().groups
        replays.finish(lambda replay: replay.groups is groups)
        Replay(groups).advance()

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Gives each attention call new arguments, and lets one replay go on. A single mapping serves them all."""
        if not self.auto_dispatch_capture:
            raise RuntimeError("update needs a graph that was captured with auto_dispatch_capture=True")
        groups = self.__recording().updated
        if len(cpu_update_input) not in (1, len(groups)):
            raise RuntimeError(
                f"cpu_update_input must have one entry, or one for each of the graph's {len(groups)} attention calls, "
                f"got {len(cpu_update_input)}"
            )
        with replays.progress:
            for (call,), new in zip(groups, itertools.cycle(cpu_update_input)):
                known = {name: x for name, x in new.items() if name in call.kwargs}
                call.kwargs.update(with_lengths_read(call.operator, known))
            self.__event.record()

    def pool(self) -> Any:
        return self.__pool

    def reset(self) -> None:
        self.__captured = None


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph, pool: Any = None, stream: Any = None, auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:  # fmt: skip
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    npu_graph.capture_begin(pool=pool, capture_error_mode=capture_error_mode)
    try:
        yield
    finally:
        npu_graph.capture_end()


def graph_task_group_begin(stream: Any) -> None:
    _recording().groups.append(TaskGroup())


def graph_task_group_end(stream: Any) -> TaskGroup:
    _recording().groups.append(TaskGroup())
    return _recording().groups[-2]


def graph_task_update_begin(stream: Any, handle: TaskGroup) -> None:
    _synchronize()
    _begin(Recording(is_update=True))
    _update.group = handle


def graph_task_update_end(stream: Any) -> None:
    if _update.group is None:
        raise RuntimeError("graph_task_update_end must follow graph_task_update_begin")
    group, _update.group = _update.group, None
    with replays.progress:
        group[:] = itertools.chain.from_iterable(_end().groups)
    _synchronize()


def _synchronize() -> None:
    """An update runs and undoes its calls on a stream of its own, which must not overlap a replay."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


MEMBERS = {
    "ExternalEvent": ExternalEvent,
    "NPUGraph": NPUGraph,
    "graph": graph,
    "graph_pool_handle": graph_pool_handle,
    "graph_task_group_begin": graph_task_group_begin,
    "graph_task_group_end": graph_task_group_end,
    "graph_task_update_begin": graph_task_update_begin,
    "graph_task_update_end": graph_task_update_end,
    "is_current_stream_capturing": lambda: state.recording is not None,
}
