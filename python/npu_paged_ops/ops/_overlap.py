"""Refuses a call that writes memory which another of its tensors holds. Disjoint views of one pool are fine."""

import functools
import itertools
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from npu_paged_ops.ops._signatures import Runner

InPlace = Mapping[str, Collection[str]]  # for an output, the inputs that it may be

_MAX_WORK: Any = 100_000  # steps of numpy's search; slices and transposes of one pool take a handful
_MESSAGE = "{} is written, so it must not share memory with {}"


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; 0 for an axis of size 1
    itemsize: int

    @classmethod
    def of(cls, x: Tensor) -> "_Layout":
        strides = [stride * x.itemsize * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
        return cls(tuple(x.shape), tuple(strides), x.itemsize)

    @property
    def extent(self) -> int:
        return self.itemsize + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def at(self, address: int) -> np.ndarray:
        """An array that is never read."""
        fields = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}", "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=fields | {"data": (address, True)}))


def _share_memory(a: _Layout, b: _Layout, distance: int) -> bool:
    """`distance` is the address of a less that of b. Strides too tangled to judge get the benefit of the doubt."""
    origin = 1 + abs(distance)
    try:
        return np.shares_memory(a.at(origin + distance), b.at(origin), max_work=_MAX_WORK)
    except RuntimeError:  # numpy's TooHardError, whose home has moved between releases
        return False


def _overlaps_itself(x: _Layout) -> bool:
    """Two elements first differ in some axis. Moved alike, they have index 0 in the axes before, and one in it too."""
    return any(
        _share_memory(
            _Layout((size - 1, *x.shape[axis + 1 :]), x.strides[axis:], x.itemsize),
            _Layout(x.shape[axis + 1 :], x.strides[axis + 1 :], x.itemsize),
            x.strides[axis],
        )
        for axis, size in enumerate(x.shape)
        if size > 1
    )


def refuse(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """For two tensors that no one operator sees together."""
    if x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr():
        if _share_memory(_Layout.of(x), _Layout.of(other), x.data_ptr() - other.data_ptr()):
            raise ValueError(_MESSAGE.format(name, other_name))


def guarded(run: Runner, tensors: Mapping[str, Tensor], written: Collection[str], in_place: InPlace) -> Runner:
    """`run`, after a check of each call's addresses.

    Only tensors whose address ranges meet are looked at closely, and then once for each distance between them.
    """
    names, layouts = list(tensors), [_Layout.of(x) for x in tensors.values()]
    extents = {i: layout.extent for i, layout in enumerate(layouts) if 0 not in layout.shape}
    for name, x in tensors.items():
        if name in written and not x.is_contiguous() and _overlaps_itself(_Layout.of(x)):
            raise ValueError(_MESSAGE.format(name, "itself") + f", got strides {list(x.stride())}")
    pairs = [
        (i, j, -extents[i], extents[j])
        for i, j in itertools.permutations(extents, 2)
        if names[i] in written and (names[j] not in written or j < i)
    ]

    @functools.lru_cache(maxsize=256)
    def judge(i: int, j: int, distance: int) -> None:
        a, b, may_be = layouts[i], layouts[j], names[j] in in_place.get(names[i], ())
        if may_be and distance == 0 and a == b:
            return
        if (names[i], names[j]) == ("value_cache", "key_cache") and abs(distance) == a.strides[0] == b.strides[0]:
            # K's blocks may alternate with V's in one pool, each cache a view of nearly all of it. The caller then
            # leaves every other block id unused. A slot's own K and V must still lie apart.
            a, b = (x._replace(shape=(1, *x.shape[1:])) for x in (a, b))
        if _share_memory(a, b, distance):
            raise ValueError(_MESSAGE.format(names[i], names[j]) + f", unless it is {names[j]} itself" * may_be)

    def check_and_run(args: tuple[Any, ...], addresses: list[int]) -> None:
        for i, j, low, high in pairs:
            if low < addresses[i] - addresses[j] < high:
                judge(i, j, addresses[i] - addresses[j])
        run(args, addresses)

    return check_and_run
