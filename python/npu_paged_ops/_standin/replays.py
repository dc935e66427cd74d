"""Replays, which stop at an `ExternalEvent` that is not set, and go on in whichever thread then records it.

So an engine may call `replay()` first and update its task groups afterwards, or meanwhile, as it does on an NPU.
"""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu_paged_ops._standin import memory, reads
from npu_paged_ops._standin.recording import Call, TaskGroup, state

_PATIENCE = 60  # seconds that another thread gets for an update
progress = threading.Condition()  # held while steps run or change
waiting: list["Replay"] = []  # from their first stop until their end


class ExternalEvent:
    def __init__(self) -> None:
        self.is_set = False

    def wait(self, stream: Any = None) -> None:
        """Only a replay can wait. Anywhere else, the work before it is already done."""
        if state.recording is not None:
            state.recording.groups[-1].append(_EventStep(self, None))

    def record(self, stream: Any = None) -> None:
        self._set(True)

    def reset(self, stream: Any = None) -> None:
        self._set(False)

    def _set(self, value: bool) -> None:
        if state.recording is not None:
            state.recording.groups[-1].append(_EventStep(self, value))
            return
        with progress:
            self.is_set = value
            for replay in [replay for replay in waiting if replay.event is self]:
                replay.advance()


class _EventStep(NamedTuple):
    event: ExternalEvent
    value: bool | None  # None waits


class Replay:
    def __init__(self, groups: list[TaskGroup]) -> None:
        self.groups, self.thread = groups, threading.current_thread()
        self.event: ExternalEvent | None = None
        self._unread, self._steps = collections.deque(groups), collections.deque[Any]()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def advance(self) -> None:
        on_stream = contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with progress, on_stream, torch.inference_mode(), _running():
            self.event = None
            try:
                self.event = self._run()
            finally:
                waiting[:] = [replay for replay in waiting if replay is not self] + [self] * (self.event is not None)
                progress.notify_all()

    def _run(self) -> ExternalEvent | None:
        """Returns the event that stops it. A group is read only in its turn, as an update may replace it till then."""
        while self._steps or self._unread:
            if not self._steps:
                self._steps.extend(self._unread.popleft())
            elif isinstance(step := self._steps[0], Call):
                self._steps.popleft().run()
            elif step.value is None and not step.event.is_set:
                return step.event
            elif self._steps.popleft().value is not None:
                step.event._set(step.value)
        return None

    def will_write(self, held: Iterable[torch.UntypedStorage]) -> bool:
        ids, steps = set(map(id, held)), itertools.chain(self._steps, *self._unread)
        return any(isinstance(step, Call) and not ids.isdisjoint(step.storages) for step in steps)


class _Thread(threading.local):
    replays = False


_thread = _Thread()


@contextlib.contextmanager
def _running() -> Iterator[None]:
    before, _thread.replays = _thread.replays, True
    try:
        yield
    finally:
        _thread.replays = before


def finish(matters: Callable[[Replay], bool] = lambda replay: True) -> None:
    """Waits for the replays that this thread started. An NPU would wait for ever for an update that never comes."""

    def done() -> bool:
        return not any(replay.thread is threading.current_thread() and matters(replay) for replay in waiting)

    with progress:
        if not progress.wait_for(done, _PATIENCE if threading.active_count() > 1 else 0):
            raise RuntimeError(
                "a replay still waits for an ExternalEvent: update its task groups, and record their events or call "
                "NPUGraph.update, before you use its results"
            )


class _AfterReplays(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and "workspace" not in func.name():
            _before_using(args, list((kwargs or {}).values()))
        return func(*args, **kwargs or {})


def _before_using(*values: Any) -> None:
    held = memory.storages(values)
    finish(lambda replay: replay.will_write(held))


def in_stream_order(func: Any, args: Any, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """For a call made while a replay waits. It must not see what that replay has yet to write."""
    if _thread.replays or state.recording is not None:
        return contextlib.nullcontext()
    if read := reads.read_by_function(func, args, kwargs):
        _before_using(read)
    return _AfterReplays()
