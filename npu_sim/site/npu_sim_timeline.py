"""Estimates of how long launches would take on a 910B1. This module exists only under ci/npu-sim."""

import contextlib
import ctypes
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

CHIP = "Ascend910B1"
_RUNTIME = ctypes.CDLL("libascendcl.so")
_RUNTIME.npu_sim_estimate.restype = ctypes.c_char_p


@dataclass
class Estimate:
    """Of launches that follow each other with no gap."""

    microseconds: float = 0
    busy: Counter[str] = field(default_factory=Counter)  # microseconds, as in timeline/replay.h

    @property
    def bound(self) -> str:
        """The busiest pipe or memory. If its share of the time is small, the cores mostly wait for each other."""
        return self.busy.most_common(1)[0][0]


class Range(NamedTuple):
    kind: Estimate
    harsh: Estimate


@contextlib.contextmanager
def estimate(*, dry: bool = False, trace: Path | None = None) -> Iterator[Range]:
    """Gives a range that, once the block has ended, covers its launches.

    `dry` is far faster, but computes and checks no floating-point data, so the results are not to be used. `trace` is a
    file to write for Perfetto: every instruction of the first cores, at both ends of the range.
    """
    if (chip := torch.get_device_module("npu").get_device_name()) != CHIP:
        raise NotImplementedError(f"the timeline has only the rates of the {CHIP}, but NPU_SIM_SOC is {chip}")
    found = Range(Estimate(), Estimate())
    torch.accelerator.synchronize()
    _RUNTIME.npu_sim_estimate(True, dry, trace is not None)
    try:
        yield found
        torch.accelerator.synchronize()
    finally:
        lines = _RUNTIME.npu_sim_estimate(False, False, False).splitlines()
    slices = []
    for kernel, end, microseconds, busy, *spans in map(json.loads, lines):
        offset = found[end].microseconds
        for name, track, start, stop in [(kernel, "kernels", 0, microseconds), *spans]:
            slices.append((end, track, name, offset + start, offset + stop))
        found[end].microseconds += microseconds
        found[end].busy.update(busy)
    if trace is not None:
        trace.write_text(json.dumps({"displayTimeUnit": "ns", "traceEvents": list(_events(slices))}))


def _events(slices: list[tuple[int, str, str, float, float]]) -> Iterator[dict[str, Any]]:
    """Chrome's trace format, with a process for each end and a thread for each pipe."""
    tracks = sorted({(end, track) for end, track, *_ in slices})
    ids = {(end, track): {"pid": end + 1, "tid": 10 + index} for index, (end, track) in enumerate(tracks)}
    for (end, track), where in ids.items():
        yield {"ph": "M", "name": "process_name", "args": {"name": f"{Range._fields[end]} estimate"}, **where}
        yield {"ph": "M", "name": "thread_name", "args": {"name": track}, **where}
    for end, track, name, start, stop in slices:
        first, last = round(start * 1000), round(stop * 1000)  # Perfetto counts nanoseconds, and drops what overlaps
        yield {"ph": "X", "name": name, "ts": first / 1000, "dur": (last - first) / 1000, **ids[end, track]}
