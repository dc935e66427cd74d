"""Makes the device "npu" mean the CPU or a CUDA device, wherever PyTorch takes a device."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

from npu_paged_ops._standin import memory, recording, replays

NAMES = ["npu"]  # of the device; `transfer_to_npu` adds "cuda"
# On the CPU, "npu" becomes "cpu:0", which a script can pass around and we can still tell from the host.
_CPU_AS_NPU = torch.device("cpu", 0)
_DEVICE_PLACES: dict[Any, int] = {Tensor.to: 1, torch.device: 0, torch._C._nn._parse_to: 0}  # among the arguments
_MOVES = Tensor.to, torch.as_tensor, torch.asarray  # these copy only if they must
_RESTORE_PRIORITY = 15  # any number that PyTorch's own devices do not have
_tensor: Any = Tensor
_GET_DEVICE, _GET_IS_CUDA = _tensor.device.__get__, _tensor.is_cuda.__get__


def translate(device: Any, device_type: str) -> Any:
    """Whatever does not name an NPU is returned as it is. A number names one."""
    name = str(device) if isinstance(device, torch.device) else f"npu:{device}" if type(device) is int else device
    if not isinstance(name, str) or name.partition(":")[0] not in NAMES:
        return device
    _, colon, index = name.partition(":")
    if device_type == "cuda":
        return f"cuda{colon}{index}"
    if index not in ("", "0"):
        raise ValueError(f"device must be npu:0, the only NPU that the CPU stands in for, got {name}")
    return "cpu:0"


def translation(device_type: str) -> contextlib.AbstractContextManager[Any]:
    active = any(isinstance(mode, _Translation) for mode in _get_current_function_mode_stack())
    return contextlib.nullcontext() if active else _Translation(device_type)


class _Translation(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.compiler.is_compiling():  # the compiler traces this function, so it gets the simplest path
            if "device" in kwargs:
                kwargs["device"] = self._for_compiler(kwargs["device"])
            return func(*[self._for_compiler(x) for x in args], **kwargs)
        if self.device_type == "cpu" and (func == _GET_DEVICE or (func == _GET_IS_CUDA and "cuda" in NAMES)):
            if memory.in_use and _is_the_scripts(sys._getframe(1)) and memory.on_npu(args[0]):
                return _CPU_AS_NPU if func == _GET_DEVICE else True
            return func(*args)
        if func is torch.device:
            args, kwargs = _as_one_device(*args, **kwargs), {}
        if (place := _DEVICE_PLACES.get(func, len(args))) < len(args):
            args = (*args[:place], translate(args[place], self.device_type), *args[place + 1 :])
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"], self.device_type)
        if recording.state.recording is not None:
            recording.state.recording.see(func, args, kwargs)
        with replays.in_stream_order(func, args, kwargs) if replays.waiting else contextlib.nullcontext():
            return func(*args, **kwargs) if self.device_type == "cuda" else _with_separate_memory(func, args, kwargs)

    def _for_compiler(self, x: Any) -> Any:
        """To fake tensors, "cpu:0" and "cpu" are two devices."""
        if not isinstance(x, (str, torch.device)):
            return x
        x = translate(x, self.device_type)
        return "cpu" if str(x) == "cpu:0" else x


def _is_the_scripts(frame: Any) -> bool:
    """To PyTorch's own code, and to ours, host and "NPU" stay one device, so that a script may mix them."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "npu_paged_ops")


def _as_one_device(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The arguments of `torch.device`, with an NPU's type and index joined."""
    given = (*args, *(kwargs[name] for name in ("device", "type", "index") if name in kwargs))
    if len(given) == 2 and given[0] in NAMES:
        return ("npu",) if given[1] is None else (f"npu:{given[1]}",)
    return given


def _with_separate_memory(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A move between the host and the "NPU" must copy, or an operator's writes would reach the script's original."""
    if func is Tensor.cpu:
        result = func(*args, **kwargs)
        return result.clone() if result is args[0] and memory.on_npu(result) else result
    if func is Tensor.type_as and len(args) == 2 and memory.on_npu(args[1]):
        func = Tensor.to
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    device = _destination(func, args, kwargs)
    if device is None or device.type != "cpu" or func is torch._C._nn._parse_to:
        result = (Tensor.clone if func is Tensor.pin_memory else func)(*args, **kwargs)
        if memory.in_use and device is None:
            memory.inherit(result, (*args, *kwargs.values()))
        return result

    to_npu = device == _CPU_AS_NPU
    if func is Tensor.to and "device" not in kwargs:
        args = args if isinstance(args[1], Tensor) else (args[0], "cpu", *args[2:])
    else:
        kwargs["device"] = "cpu"
    result = func(*args, **kwargs)
    if not isinstance(result, Tensor) or result.layout != torch.strided:
        return result
    if memory.on_npu(result) != to_npu and func in _MOVES and _may_share(result, args):
        result = result.clone()
    if to_npu:
        memory.mark(result.untyped_storage())
    return result


def _destination(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """The device that a call names, or that `with torch.device("npu")` names for it."""
    device = kwargs.get("device", args[1] if func is Tensor.to and len(args) > 1 else None)
    if isinstance(device, Tensor):
        return _CPU_AS_NPU if memory.on_npu(device) else None
    if device is None and _device.CURRENT_DEVICE == _CPU_AS_NPU and func in _device._device_constructors():
        return _CPU_AS_NPU
    return torch.device(device) if isinstance(device, (str, torch.device)) else None


def _may_share(result: Tensor, args: tuple[Any, ...]) -> bool:
    return not args or not isinstance(args[0], Tensor) or result is args[0]


def install(device_type: str) -> None:
    start_thread, module_of = threading.Thread.start, torch.get_device_module

    def target(device: Any) -> Any:
        return translate("npu" if device is None else device, device_type)

    @functools.wraps(module_of)
    def get_device_module(device: Any = None) -> Any:
        names_npu = device is None or device == _CPU_AS_NPU or str(device).partition(":")[0] in NAMES
        return sys.modules["torch_npu.npu"] if names_npu else module_of(device)

    def tensor_npu(self: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return self.to(target(device), non_blocking=non_blocking, **options)

    def start_translating(self: Any) -> None:
        """A mode holds for one thread, so each new one enters its own, around whichever `run` it has."""
        run = self.run

        def translating() -> None:
            vars(self).pop("run", None)  # or the thread and this function would keep each other alive
            with _Translation(device_type):
                run()

        self.run = translating
        start_thread(self)

    def restore(storage: Any, location: str) -> Any:  # what was saved on an NPU, or is loaded onto one
        moved = translate(location, device_type)
        if moved == location:
            return None
        if device_type == "cuda":
            return torch.serialization.default_restore_location(storage, moved)
        memory.mark(storage)
        return storage

    torch.serialization.register_package(_RESTORE_PRIORITY, lambda storage: None, restore)
    for owner, name, member in (
        (Tensor, "npu", tensor_npu),
        (Tensor, "is_npu", property(lambda self: self.device.type == device_type)),
        (torch.nn.Module, "npu", lambda self, device=None: self.to(target(device))),
        (torch, "get_device_module", get_device_module),
        (threading.Thread, "start", start_translating),
    ):
        setattr(owner, name, member)
    if device_type == "cpu":
        _tensor.record_stream = lambda self, stream: None
    _Translation(device_type).__enter__()
