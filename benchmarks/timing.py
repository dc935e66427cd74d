"""How a call is timed. Every function returns microseconds."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch


def device_time(call: Callable[[Any], Any], copies: Sequence[Any]) -> float:
    """The median of 11 replays of one CUDA graph, whose calls rotate over `copies` so that L2 is cold."""
    calls = list(copies) * math.ceil(8 / len(copies))
    call(copies[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call(x) for x in calls]  # kept, so that an allocating call cannot reuse one warm output
    graph.replay()
    torch.cuda.synchronize()
    time.sleep(0.1)  # every contender starts from a rested power budget
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del results
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(calls)


def host_time(call: Callable[[Any], Any], x: Any) -> float:
    """What an eager call costs the host: the median of 21 bursts, each too short to fill the launch queue."""
    bursts = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call(x)
        bursts.append((time.perf_counter() - start) * 1e4)
    return statistics.median(bursts)


def cpu_time(call: Callable[[Any], Any], copies: Sequence[Any]) -> float:
    """The median of 11 calls."""
    times = []
    for _ in range(11):
        start = time.perf_counter()
        call(copies[0])
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)
