"""Which tensors are the "NPU's". On the CPU their storage has a mark, which results inherit."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_MARK = "_stands_in_for_npu"
in_use = False  # until the first mark, calls need not look for any


class Allocation:
    """The mark. It lives as long as its storage, and so counts the bytes on the "NPU"."""

    current = peak = 0

    def __init__(self, size: int) -> None:
        self._size = size
        Allocation.current += size
        Allocation.peak = max(Allocation.peak, Allocation.current)

    def __del__(self) -> None:
        type(self).current -= self._size


def tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """In lists too. Sparse tensors, and others that have no storage, are left out."""
    for x in values:
        if isinstance(x, (list, tuple)):
            yield from tensors(x)
        elif isinstance(x, Tensor) and torch._C._has_storage(x):
            yield x


def storages(values: Iterable[Any]) -> list[torch.UntypedStorage]:
    with torch._C.DisableTorchFunction():
        return [x.untyped_storage() for x in tensors(values)]


def any_on_npu(held: Iterable[torch.UntypedStorage]) -> bool:
    return any(_MARK in vars(storage) or storage.device.type == "cuda" for storage in held)


def on_npu(*values: Any) -> bool:
    return any_on_npu(storages(values))


def mark(storage: Any) -> None:
    global in_use
    in_use = True
    if _MARK not in vars(storage) and storage.device.type == "cpu":
        vars(storage)[_MARK] = Allocation(storage.nbytes())


def inherit(result: Any, arguments: Iterable[Any]) -> None:
    """A result that lies in an argument's memory stays where that is."""
    if made := storages([result]):
        given = storages(arguments)
        for storage in made if any_on_npu(given) else ():
            if not any(storage is other for other in given):
                mark(storage)
