"""The ways in which the host reads a device tensor. A replay could not read it again, so a capture refuses them."""

from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._standin import memory

# No operator shows these.
_METHODS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu, Tensor.__repr__, Tensor.__format__}
# On the CPU the first reads a tensor of its own making, which has no mark. The second gets past the dispatcher.
_HIDDEN = {Tensor.__contains__, Tensor.__dlpack__}
# `torch.Tensor([x[0]])` and its typed kin call these with the dispatcher's modes off.
_NUMBERS = {Tensor.__float__, Tensor.__index__, Tensor.__int__}
_READS = _METHODS | _HIDDEN | _NUMBERS
# With the place of the data among their arguments.
_CONSTRUCTORS = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1, Tensor.new: 1}
_aten = torch.ops.aten


class Guard:
    """For one capture. A host tensor that it fills from the device is as unreadable as the device's own."""

    def __init__(self) -> None:
        self._filled: dict[int, torch.UntypedStorage] = {}  # by id

    def before_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._refuse(func, read_by_function(func, args, kwargs))

    def before_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if _depends_on_values(func, args, kwargs):
            self._refuse(func, args)

    def after_operator(self, inputs: Any, written: list[Tensor], result: Any) -> None:
        given = memory.storages(inputs)
        if self._any_filled(given):
            filled = memory.storages([written, result])
        else:
            filled = memory.storages(written) if memory.any_on_npu(given) else []
        self._filled.update({id(storage): storage for storage in filled if not memory.any_on_npu([storage])})

    def _any_filled(self, held: list[torch.UntypedStorage]) -> bool:
        return any(id(storage) in self._filled for storage in held)

    def _refuse(self, func: Any, read: Any) -> None:
        held = memory.storages(read)
        if memory.any_on_npu(held) or self._any_filled(held):
            name = "item" if func is _aten._local_scalar_dense.default else func.__name__
            raise RuntimeError(
                f"{name} reads an NPU tensor on the host, which a graph cannot replay: call it outside the capture"
            )


def read_by_function(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments whose values one of PyTorch's functions takes to the host."""
    given = [*args, *kwargs.values()]
    to_host = any(isinstance(x, (str, torch.device)) and str(x) == "cpu" for x in given)
    if func in _CONSTRUCTORS:  # a tensor is copied whole, but a list is read entry by entry
        return [x for x in given[_CONSTRUCTORS[func] :] if to_host or isinstance(x, (list, tuple))]
    if func in (torch.tensor_split, Tensor.tensor_split):
        return given[1:]
    if func is torch.nn.functional.one_hot:
        return given if kwargs.get("num_classes", args[1] if len(args) > 1 else -1) == -1 else []
    return given[:1] if (to_host and func is Tensor.to) or func in _READS else []


def _depends_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operator's result is a number, or has a shape, that depends on a tensor's values."""
    if func is _aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(func.tags) and kwargs.get("output_size") is None
