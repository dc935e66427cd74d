"""What the host model counted. This module exists only under ci/npu-sim."""

import atexit
import contextlib
import ctypes
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

_RUNTIME = ctypes.CDLL("libascendcl.so")
_RUNTIME.npu_sim_launches.restype = _RUNTIME.npu_sim_record.restype = ctypes.c_char_p


class Core(NamedTuple):
    """`Counts` of model/launch.h."""

    cube: bool
    input_bytes: int
    output_bytes: int
    workspace_bytes: int
    dmas: int
    dma_bytes: int
    multiply_adds: int
    cube_tiles: int
    vector_repeats: int


class Launch(NamedTuple):
    kernel: str
    cores: list[Core]


def launches() -> Counter[str]:
    """How often each kernel has run in this process. Queued launches are not waited for."""
    lines = _RUNTIME.npu_sim_launches().decode().splitlines()
    return Counter({kernel: int(count) for kernel, count in map(str.split, lines)})


@contextlib.contextmanager
def record() -> Iterator[list[Launch]]:
    """Gives a list that, once the block has ended, holds its launches."""
    found: list[Launch] = []
    torch.accelerator.synchronize()
    _RUNTIME.npu_sim_record(True)
    try:
        yield found
        torch.accelerator.synchronize()
    finally:
        for kernel, *cores in map(json.loads, _RUNTIME.npu_sim_record(False).splitlines()):
            found.append(Launch(kernel, [Core(*core) for core in cores]))


def report_at_exit() -> None:
    if os.environ.get("NPU_SIM_REPORT") == "1":
        atexit.register(lambda: print(f"npu-sim: kernels that ran: {dict(launches())}", file=sys.stderr))
