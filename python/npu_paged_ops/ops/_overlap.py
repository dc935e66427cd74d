"""Refuses a call that writes memory which another of its tensors holds. Disjoint views of one pool are fine."""

import itertools
import math
import operator
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from npu_paged_ops.ops._signatures import Geometry, Runner

InPlace = Mapping[str, Collection[str]]  # for an output, the inputs that it may be

_MAX_WORK: Any = 100_000  # steps of numpy's search; slices and transposes of one pool take a handful
_MAX_VERDICTS = 1024  # that a family remembers
_MESSAGE = "{} is written, so it must not share memory with {}"


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; 0 for an axis of size 1
    itemsize: int

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> "Layout":
        in_bytes = [stride * itemsize * (size > 1) for size, stride in zip(shape, strides, strict=True)]
        return cls(tuple(shape), tuple(in_bytes), itemsize)

    def width(self, axis: int) -> int:
        """The bytes that the axes from this one on span."""
        return self.itemsize + sum(map(operator.mul, self.shape[axis:], self.strides[axis:])) - sum(self.strides[axis:])

    def at(self, address: int) -> np.ndarray:
        """An array that is never read."""
        fields = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}", "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=fields | {"data": (address, True)}))


def share_memory(a: Layout, b: Layout, distance: int) -> bool:
    """`distance` is the address of a less that of b. Strides too tangled to judge get the benefit of the doubt."""
    origin = 1 + abs(distance)
    try:
        return np.shares_memory(a.at(origin + distance), b.at(origin), max_work=_MAX_WORK)
    except RuntimeError:  # numpy's TooHardError, whose home has moved between releases
        return False


def _side_by_side(a: Layout, b: Layout, distance: int) -> bool:
    """Whether they take different columns of the same rows, as the parts of a fused QKV or of a pool do. Unlike
    numpy's search this is quick, and it holds however many rows there are."""
    pitches = {axis: math.gcd(*a.strides[:axis], *b.strides[:axis]) for axis in (1, -1)}
    return any(pitch and b.width(axis) <= distance % pitch <= pitch - a.width(axis) for axis, pitch in pitches.items())


def _is_nested(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each axis steps over all those of shorter strides, as in any slice or transpose."""
    extent = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += (size - 1) * stride
    return True


def _overlaps_itself(x: Layout) -> bool:
    """Two elements first differ in some axis. Moved alike, they have index 0 in the axes before, and one in it too."""
    return any(
        share_memory(
            Layout((size - 1, *x.shape[axis + 1 :]), x.strides[axis:], x.itemsize),
            Layout(x.shape[axis + 1 :], x.strides[axis + 1 :], x.itemsize),
            x.strides[axis],
        )
        for axis, size in enumerate(x.shape)
        if size > 1
    )


def refuse(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """For two tensors that no one operator sees together."""
    if x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr():
        a, b = (Layout.of(y.shape, y.stride(), y.itemsize) for y in (x, other))
        if share_memory(a, b, x.data_ptr() - other.data_ptr()):
            raise ValueError(_MESSAGE.format(name, other_name))


class Guard:
    """For a family of calls. Only tensors whose address ranges meet are looked at closely, and then once for each
    distance between them."""

    def __init__(
        self, tensors: Mapping[str, Tensor], written: Collection[str], in_place: InPlace, alternating: Collection[str]
    ) -> None:
        self._names, self._in_place, self._alternating = list(tensors), in_place, set(alternating)
        stops = list(itertools.accumulate([x.dim() for x in tensors.values()], initial=0))
        self._places = [(*stops[i : i + 2], x.itemsize) for i, x in enumerate(tensors.values())]
        filled = [i for i, x in enumerate(tensors.values()) if x.numel()]
        self._written = [i for i in filled if self._names[i] in written]
        self._pairs = [(i, j) for i in self._written for j in filled if j not in self._written or j < i]
        self._harmless: set[tuple[int, ...]] = set()  # whatever the sizes of the first axes

    def around(self, run: Runner, geometry: Geometry) -> Runner:
        """`run`, after a check of each call's addresses."""
        tensors, sizes, strides = geometry
        for i in self._written:
            start, stop, itemsize = self._places[i]
            if not tensors[i].is_contiguous() and (i, *strides[start:stop]) not in self._harmless:
                self._judge_alone(i, sizes[start:stop], strides[start:stop], itemsize)
        reach = [0, *itertools.accumulate(map(operator.sub, map(operator.mul, sizes, strides), strides))]
        extents = [(reach[stop] - reach[start] + 1) * itemsize for start, stop, itemsize in self._places]
        pairs = [(i, j, -extents[i], extents[j]) for i, j in self._pairs]
        apart: set[tuple[int, ...]] = set()

        def check_and_run(args: tuple[Any, ...], addresses: list[int]) -> None:
            for i, j, low, high in pairs:
                if low < (distance := addresses[i] - addresses[j]) < high and (i, j, distance) not in apart:
                    self._judge(i, j, distance, sizes, strides)
                    _remember(apart, (i, j, distance))
            run(args, addresses)

        return check_and_run

    def _judge_alone(self, i: int, sizes: list[int], strides: list[int], itemsize: int) -> None:
        if strides[0] == max(strides) and _is_nested([2, *sizes[1:]], strides):
            _remember(self._harmless, (i, *strides))
        elif not _is_nested(sizes, strides) and _overlaps_itself(Layout.of(sizes, strides, itemsize)):
            raise ValueError(_MESSAGE.format(self._names[i], "itself") + f", got strides {strides}")

    def _judge(self, i: int, j: int, distance: int, sizes: list[int], strides: list[int]) -> None:
        (i0, i1, _), (j0, j1, _) = places = self._places[i], self._places[j]
        verdict = (i, j, distance, *strides[i0:i1], *strides[j0:j1], *sizes[j0 + 1 : j1])
        if verdict in self._harmless:
            return
        name, other = self._names[i], self._names[j]
        may_be = other in self._in_place.get(name, ())
        a, b = (Layout.of([2, *sizes[k0 + 1 : k1]][: k1 - k0], strides[k0:k1], size) for k0, k1, size in places)
        if {name, other} == self._alternating and abs(distance) == a.strides[0] == b.strides[0]:
            # K's blocks may alternate with V's in one pool, each cache a view of nearly all of it. The caller then
            # leaves every other block id unused. A slot's own K and V must still lie apart.
            a, b = (x._replace(shape=(1, *x.shape[1:])) for x in (a, b))
            harmless = not share_memory(a, b, distance)
        else:
            harmless = (may_be and distance == 0 and a == b) or _side_by_side(a, b, distance)
        if harmless:
            return _remember(self._harmless, verdict)
        a, b = (Layout.of(sizes[k0:k1], strides[k0:k1], size) for k0, k1, size in places)
        if not (may_be and distance == 0 and a == b) and share_memory(a, b, distance):
            raise ValueError(_MESSAGE.format(name, other) + f", unless it is {other} itself" * may_be)


def _remember(verdicts: set[tuple[int, ...]], verdict: tuple[int, ...]) -> None:
    if len(verdicts) >= _MAX_VERDICTS:
        verdicts.clear()
    verdicts.add(verdict)
