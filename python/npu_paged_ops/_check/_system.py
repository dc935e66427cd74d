"""What this machine has. A broken library or driver gives a line of the report, never an exception."""

import functools
import importlib
import importlib.util
import os
import platform
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

import npu_paged_ops

_NOT_INSTALLED = "not installed"
_VARIABLES = (
    "NPU_PAGED_OPS_CHECK", "NPU_PAGED_OPS_OVERRIDE", "NPU_PAGED_OPS_L2_HINTS", "TRITON_INTERPRET",
    "CUDA_VISIBLE_DEVICES", "ASCEND_HOME_PATH", "ASCEND_RT_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING",
    "TASK_QUEUE_ENABLE", "TORCH_DEVICE_BACKEND_AUTOLOAD",
)  # fmt: skip


class Device(NamedTuple):
    name: str  # a kind alone, such as "cuda", where none can be listed
    state: Literal["ready", "unusable", "absent"]
    description: str


def versions() -> dict[str, str]:
    found = {
        "npu_paged_ops": f"{npu_paged_ops.__version__}, in {os.path.dirname(npu_paged_ops.__file__)}",
        "Python": f"{platform.python_version()}, on {platform.platform()}",
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "not in this build of torch",
    }
    for name in ("numpy", "triton", "torch_npu"):
        module = _import(name)
        found[name] = module if isinstance(module, str) else getattr(module, "__version__", "unknown")
        if name == "torch_npu" and not isinstance(module, str):
            found |= {"CANN": _cann_version(module, "CANN"), "NPU driver": _cann_version(module, "DRIVER")}
    return found


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def devices() -> list[Device]:
    found = [Device("cpu", "ready", f"{platform.machine()}: the reference, in PyTorch")]
    for kind, find in (("cuda", _gpus), ("npu", _npus)):
        try:
            found += find()
        except Exception as error:
            found.append(Device(kind, "unusable", f"cannot be listed: {_text(error)}"))
    return found


def _text(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


@functools.cache
def _import(name: str) -> Any:
    """The module, or why there is none. Tried once: a second try meets a half-imported package, and fails otherwise."""
    try:
        return importlib.import_module(name) if importlib.util.find_spec(name) else _NOT_INSTALLED
    except Exception as error:
        return f"fails to import: {_text(error)}"


def _cann_version(torch_npu: Any, part: str) -> str:
    try:
        return torch_npu.npu.utils.get_cann_version(part) or "unknown"
    except Exception as error:
        return f"unknown ({_text(error)})"


def _device(name: str, model: str, backend: str, load: Callable[[str], None]) -> Device:
    try:
        load(name)
    except Exception as error:
        return Device(name, "unusable", f"{model}: no backend. {_text(error)}")
    return Device(name, "ready", f"{model}: {backend}")


def _gpus() -> list[Device]:
    if not torch.cuda.is_available():
        reason = "PyTorch finds no GPU" if torch.backends.cuda.is_built() else "this torch was built without CUDA"
        return [Device("cuda", "absent", f"none: {reason}")]
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        _device(f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}", "the Triton kernels", _load_triton)
        for index, gpu in enumerate(gpus)
    ]


def _load_triton(name: str) -> None:
    from npu_paged_ops.backends.cuda.runtime import gpu

    gpu.describe(torch.device(name))


def _npus() -> list[Device]:
    torch_npu = _import("torch_npu")
    if isinstance(torch_npu, str):
        return [Device("npu", "absent" if torch_npu == _NOT_INSTALLED else "unusable", f"none: torch_npu {torch_npu}")]
    if not torch_npu.npu.is_available():
        return [Device("npu", "absent", "none: torch_npu finds no NPU")]
    return [
        _device(f"npu:{index}", torch_npu.npu.get_device_name(index), "the AscendC kernels", _load_plugin)
        for index in range(torch_npu.npu.device_count())
    ]


def _load_plugin(name: str) -> None:
    from npu_paged_ops.backends.ascend import _plugin

    torch.ops.load_library(str(_plugin.library()))
