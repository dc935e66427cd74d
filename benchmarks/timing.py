"""How a call is timed. Every function returns microseconds."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_LEAST_GRAPH_US = 1000  # a shorter graph goes round its inputs again, so that its own launch does not count
_QUEUED_CALLS, _SLEEP_CYCLES = 24, 100_000_000  # the host has over 2 ms for each


def device_time(call: Callable[[Any], Any], copies: Sequence[Any], least_us: float = 0) -> float:
    """The median of 11 replays of one CUDA graph, whose calls rotate over `copies` so that L2 is cold."""
    call(copies[0])
    graph, results = _capture(call, copies)
    rounds = math.ceil(max(least_us, _LEAST_GRAPH_US) / _replay(graph, 1))
    if rounds > 1:
        graph, results = _capture(call, [*copies] * rounds)
    time.sleep(0.1)  # every contender starts from a rested power budget
    return _replay(graph, 11) / len(results)


def _capture(call: Callable[[Any], Any], copies: Sequence[Any]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """The results are kept, so that an allocating call cannot reuse one warm output."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            results = [call(x) for x in copies]
        finally:
            graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    return graph, results


def _replay(graph: torch.cuda.CUDAGraph, times: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3


def queued_time(call: Callable[[Any], Any], copies: Sequence[Any]) -> float:
    """`device_time` for a call that no graph can hold. The calls queue up while the GPU sleeps, and then run.

    A round in which it woke before the last was queued has timed the host, and does not count.
    """
    inputs, times = [*itertools.islice(itertools.cycle(copies), _QUEUED_CALLS)], []
    for _ in range(11):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_SLEEP_CYCLES)
        start.record()
        for x in inputs:
            call(x)
        end.record()
        woke_early = start.query()
        torch.cuda.synchronize()
        if not woke_early:
            times.append(start.elapsed_time(end) * 1e3 / len(inputs))
    return statistics.median(times)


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
    """The least of 11 calls: other work on a shared processor only ever adds time."""
    times = []
    for _ in range(11):
        start = time.perf_counter()
        call(copies[0])
        times.append((time.perf_counter() - start) * 1e6)
    return min(times)
