"""The common parts of `torch.npu`: `torch.cuda`'s own on CUDA, and on the CPU, where all work is done at once, few."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from npu_paged_ops._standin import graphs, recording, replays
from npu_paged_ops._standin.devices import translate
from npu_paged_ops._standin.memory import Allocation

MEMORY = (
    "empty_cache", "max_memory_allocated", "max_memory_reserved", "mem_get_info", "memory_allocated", "memory_reserved",
    "memory_stats", "reset_peak_memory_stats",
)  # fmt: skip
UTILS = (
    "current_device", "current_stream", "default_stream", "device", "is_bf16_supported", "set_device", "set_stream",
    "stream", "synchronize",
)  # fmt: skip
_CUDA_FUNCTIONS = (
    *MEMORY, *UTILS, "device_count", "get_device_name", "get_device_properties", "get_rng_state", "init",
    "is_available", "is_initialized", "manual_seed", "manual_seed_all", "set_rng_state",
)  # fmt: skip
# Those of `torch.accelerator` that raise on the CPU, by their names here. It still reports no accelerator.
ACCELERATOR = {"current_device_index": "current_device", "set_device_index": "set_device", "synchronize": "synchronize"}
_ASCEND_910B1 = 220  # torch_npu's number for the chip


def members(device_type: str) -> dict[str, Any]:
    own = _cpu_members() if device_type == "cpu" else _cuda_members()

    def synchronize(device: Any = None) -> None:
        if recording.state.recording is not None:
            raise RuntimeError(
                "synchronize waits for the NPU, which a graph cannot replay: call it outside the capture"
            )
        replays.finish()
        own["synchronize"](device)

    return own | graphs.MEMBERS | {
        "config": SimpleNamespace(allow_internal_format=False),  # there is one format, whatever it is set to
        "get_soc_version": lambda: _ASCEND_910B1,
        "set_compile_mode": _nothing,
        "synchronize": synchronize,
    }  # fmt: skip


def _cuda_members() -> dict[str, Any]:
    functions = {name: _taking_npu(getattr(torch.cuda, name)) for name in _CUDA_FUNCTIONS}
    return functions | {"Event": torch.cuda.Event, "Stream": torch.cuda.Stream}


def _taking_npu(function: Callable[..., Any]) -> Callable[..., Any]:
    def moved(x: Any) -> Any:
        return x if isinstance(x, int) else translate(x, "cuda")  # a number may be a seed

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(moved, args), **{name: moved(x) for name, x in kwargs.items()})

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
        translate(device, "cpu")  # refuses all but the first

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
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "manual_seed": seed,
        "manual_seed_all": seed,
        "set_device": set_device,
        "set_stream": set_stream,
        "stream": on_stream,
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_initialized"), lambda *args: True),
        **dict.fromkeys(("empty_cache", "init", "synchronize"), _nothing),
        **_cpu_memory(),
    }


def _cpu_memory() -> dict[str, Any]:
    """Engines fill a device with their cache, so ours has only a quarter of the host's memory."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4

    def statistics(device: Any = None) -> dict[str, int]:
        pairs = itertools.product(("allocated", "reserved"), ("current", "peak"))
        return {f"{kind}_bytes.all.{when}": getattr(Allocation, when) for kind, when in pairs}

    def reset_peak(device: Any = None) -> None:
        Allocation.peak = Allocation.current

    return {
        "get_device_properties": lambda device=None: SimpleNamespace(name="CPU", total_memory=size),
        "mem_get_info": lambda device=None: (max(size - Allocation.current, 0), size),
        "memory_stats": statistics,
        "reset_peak_memory_stats": reset_peak,
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: Allocation.current),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: Allocation.peak),
    }
