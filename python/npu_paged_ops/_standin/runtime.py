"""The common parts of `torch.npu`: `torch.cuda`'s own on CUDA, and on the CPU, where all work is done at once, few."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_paged_ops._standin import graphs
from npu_paged_ops._standin.devices import translate

_CUDA_FUNCTIONS = (
    "current_device", "current_stream", "default_stream", "device", "device_count", "empty_cache", "get_device_name",
    "get_device_properties", "init", "is_available", "is_bf16_supported", "is_initialized", "manual_seed",
    "manual_seed_all", "max_memory_allocated", "max_memory_reserved", "mem_get_info", "memory_allocated",
    "memory_reserved", "reset_peak_memory_stats", "set_device", "set_stream", "stream", "synchronize",
)  # fmt: skip


def members(device_type: str) -> dict[str, Any]:
    common = {"set_compile_mode": _nothing, **graphs.MEMBERS}
    if device_type == "cpu":
        return common | _cpu_members()
    functions = {name: _taking_npu(getattr(torch.cuda, name)) for name in _CUDA_FUNCTIONS}
    return common | functions | {"Event": torch.cuda.Event, "Stream": torch.cuda.Stream}


def _taking_npu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(translate(x, "cuda") for x in args), **{k: translate(x, "cuda") for k, x in kwargs.items()})

    return call


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be recorded before elapsed_time")
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True

    wait = synchronize = _nothing


class Stream:
    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    __init__ = wait_event = wait_stream = synchronize = _nothing


def _cpu_members() -> dict[str, Any]:
    default = Stream()
    current = [default]

    def set_device(device: Any) -> None:
        translate(f"npu:{device}" if isinstance(device, int) else device, "cpu")  # refuses all but the first

    def set_stream(stream: Stream) -> None:
        current[-1] = stream

    @contextlib.contextmanager
    def on_device(device: Any) -> Iterator[None]:
        set_device(device)
        yield

    @contextlib.contextmanager
    def on_stream(stream: Stream | None) -> Iterator[None]:
        current.append(stream or current[-1])
        try:
            yield
        finally:
            current.pop()

    # The "NPU" draws from the host's generator. `torch.manual_seed` is not used, for it may call back into this module.
    seed = torch.default_generator.manual_seed
    return {
        "Event": Event,
        "Stream": Stream,
        "current_device": lambda: 0,
        "current_stream": lambda device=None: current[-1],
        "default_stream": lambda device=None: default,
        "device": on_device,
        "device_count": lambda: 1,
        "get_device_name": lambda device=None: "CPU",
        "manual_seed": seed,
        "manual_seed_all": seed,
        "set_device": set_device,
        "set_stream": set_stream,
        "stream": on_stream,
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_initialized"), lambda *args: True),
        **dict.fromkeys(("empty_cache", "init", "reset_peak_memory_stats", "synchronize"), _nothing),
    }
