"""Skips tests on machines that lack their device."""

import functools
import importlib
import sys
import unittest
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

_Test = TypeVar("_Test", bound=Callable[..., Any])
_DEVICES = ("CPU", "CUDA", "Ascend910B")


class SupportedDevices:
    """Decorates a test function, method or class, which then runs only where one of `devices` is present.

    The names are "CPU", "CUDA" and "Ascend910B". Elsewhere pytest or unittest skips the test and says why.

        @SupportedDevices(["CUDA"])
        def test_decode(): ...
    """

    def __init__(self, devices: Iterable[str]) -> None:
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise TypeError(f"devices must be a list of names, got {devices!r}")
        self._devices = list(devices)
        if not self._devices or any(name not in _DEVICES for name in self._devices):
            raise ValueError(f"devices must name one or more of {list(_DEVICES)}, got {self._devices}")

    def __call__(self, test: _Test) -> _Test:
        reasons = []
        for name in self._devices:
            reason = _why_absent(name)
            if reason is None:
                return test
            reasons.append(reason)
        message = f"needs {' or '.join(self._devices)}, but {' and '.join(reasons)}"
        skipped: Any = unittest.skip(message)(test)
        if "pytest" in sys.modules:  # only its own mark covers a plain class, and skips before fixtures are set up
            sys.modules["pytest"].mark.skip(reason=message)(skipped)
        return skipped


def _why_absent(name: str) -> str | None:
    if name == "CUDA":
        return None if torch.cuda.is_available() else "PyTorch finds no CUDA device"
    return None if name == "CPU" else _why_no_910b()


@functools.cache
def _why_no_910b() -> str | None:
    try:
        npu = importlib.import_module("torch_npu").npu
    except (ImportError, OSError) as error:
        return f"torch_npu cannot be imported ({error})"
    if not npu.is_available():
        return "torch_npu finds no NPU"
    name = npu.get_device_name()
    return None if name.startswith("Ascend910B") else f"the NPU is an {name}"
