"""Makes the device "npu" mean the CPU or a CUDA device, wherever PyTorch takes a device."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# On the CPU, "npu" becomes "cpu:0", which a script can pass around and we can still tell from the host.
_CPU_AS_NPU = torch.device("cpu", 0)
_TAKE_A_POSITIONAL_DEVICE = (Tensor.to, torch.device, torch._C._nn._parse_to)
_RESTORE_PRIORITY = 15  # any number that PyTorch's own devices do not have


def translate(device: Any, device_type: str) -> Any:
    """Whatever does not name an NPU is returned as it is."""
    name = str(device) if isinstance(device, torch.device) else device
    if not isinstance(name, str) or name.partition(":")[0] != "npu":
        return device
    if device_type == "cuda":
        return "cuda" + name.removeprefix("npu")
    if name not in ("npu", "npu:0"):
        raise ValueError(f"device must be npu:0, the only NPU that the CPU stands in for, got {name}")
    return "cpu:0"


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
        if func is torch.device:
            args, kwargs = _as_one_device(*args, **kwargs), {}
        if func in _TAKE_A_POSITIONAL_DEVICE:
            args = tuple(translate(x, self.device_type) for x in args)
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"], self.device_type)
        return func(*args, **kwargs) if self.device_type == "cuda" else _with_separate_memory(func, args, kwargs)

    def _for_compiler(self, x: Any) -> Any:
        """To fake tensors, "cpu:0" and "cpu" are two devices."""
        if not isinstance(x, (str, torch.device)):
            return x
        x = translate(x, self.device_type)
        return "cpu" if str(x) == "cpu:0" else x


def _as_one_device(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The arguments of `torch.device`, with an NPU's type and index joined."""
    given = (*args, *(kwargs[name] for name in ("device", "type", "index") if name in kwargs))
    if len(given) == 2 and given[0] == "npu":
        return ("npu",) if given[1] is None else (f"npu:{given[1]}",)
    return given


def _with_separate_memory(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A move between the host and the "NPU" must copy, or an operator's writes would reach the script's original.

    Storage that was moved to the "NPU", or made there, is marked, and moving it there again changes nothing.
    """
    if func is Tensor.cpu:
        result = func(*args, **kwargs)
        return result.clone() if result is args[0] else result
    device: Any = kwargs.get("device", args[1] if func is Tensor.to and len(args) > 1 else None)
    on_cpu = isinstance(device, (str, torch.device)) and torch.device(device).type == "cpu"
    if not on_cpu or func is torch._C._nn._parse_to:
        return func(*args, **kwargs)

    to_npu = torch.device(device) == _CPU_AS_NPU
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    else:
        args = (args[0], "cpu", *args[2:])
    result = func(*args, **kwargs)
    if not isinstance(result, Tensor) or result.layout != torch.strided:
        return result
    # A tensor's own device is a plain torch.device("cpu"), so only the string "cpu" surely means the host.
    crosses = _is_marked(result) != to_npu and (to_npu or isinstance(device, str))
    if crosses and (func is Tensor.to or func is torch.as_tensor) and _may_share(result, args):
        result = result.clone()
    if to_npu:
        vars(result.untyped_storage())["_stands_in_for_npu"] = True
    return result


def _may_share(result: Tensor, args: tuple[Any, ...]) -> bool:
    return not args or not isinstance(args[0], Tensor) or result is args[0]


def _is_marked(x: Tensor) -> bool:
    return hasattr(x.untyped_storage(), "_stands_in_for_npu")


def install(device_type: str) -> None:
    start_thread = threading.Thread.start

    def target(device: Any) -> Any:
        name = "npu" if device is None else f"npu:{device}" if isinstance(device, int) else device
        return translate(name, device_type)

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
        return torch.serialization.default_restore_location(storage, "cpu" if device_type == "cpu" else moved)

    torch.serialization.register_package(_RESTORE_PRIORITY, lambda storage: None, restore)
    for owner, name, member in (
        (Tensor, "npu", tensor_npu),
        (Tensor, "is_npu", property(lambda self: self.device.type == device_type)),
        (torch.nn.Module, "npu", lambda self, device=None: self.to(target(device))),
        (threading.Thread, "start", start_translating),
    ):
        setattr(owner, name, member)
    _Translation(device_type).__enter__()
