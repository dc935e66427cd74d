"""Remembers what was worked out for earlier calls, at three levels.

    family      dtypes, devices, alignments, options, and the axes that no batch changes: checks and kernels
    signature   a family with all its sizes and strides: limits, overlap and launch grids, which cost a few microseconds
    call        addresses and the values of float options, which are passed on as they are

Only families are kept for long, so a server's memory of them stops growing after its first steps.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from npu_paged_ops.ops._limits import is_cache


class Axes(NamedTuple):
    """The axes that change with the batch. Checks may ask only how those of a group differ, and whether one is 0."""

    firsts: Sequence[Sequence[str]]  # groups of tensors, whose first axes change together
    lasts: Sequence[str] = ()  # tensors whose last axes change, each by itself
    transposed: Sequence[str] = ()  # tensors whose last axes change with their group, in place of their first


class Schema(NamedTuple):
    names: list[str]  # of an operator's arguments
    first_option: int  # those before it are tensors, or None
    optional: slice | None  # holds all of those that may be None
    parse: Callable[..., Any]  # makes the operator's call of them
    axes: Callable[[Any], Axes]  # of a call

    @classmethod
    def of(cls, schema: torch.FunctionSchema, call_type: Any, axes: Callable[[Any], Axes]) -> "Schema":
        """Each argument goes to the field of its name. The other fields keep their defaults."""
        names, defaults = [x.name for x in schema.arguments], tuple(call_type._field_defaults.values())
        if unknown := set(names) - set(call_type._fields):
            raise TypeError(f"{call_type.__name__} lacks the fields {unknown}")
        pick = operator.itemgetter(*map([*names, *call_type._field_defaults].index, call_type._fields))
        tensors = [x.type for x in schema.arguments if x.type.isSubtypeOf(torch.OptionalType.ofTensor())]
        places = [i for i, x in enumerate(tensors) if isinstance(x, torch.OptionalType)]
        optional = slice(places[0], places[-1] + 1) if places else None
        return cls(names, len(tensors), optional, lambda *args: tuple.__new__(call_type, pick(args + defaults)), axes)

    def tensors(self, call: Any) -> dict[str, Tensor]:
        """Those that the call was given, in the order of the arguments."""
        return {name: x for name in self.names[: self.first_option] if (x := getattr(call, name)) is not None}


class Geometry(NamedTuple):
    """Of the tensors that a call is given, in order."""

    tensors: tuple[Tensor, ...]
    sizes: list[int]  # of one tensor after another
    strides: list[int]

    @classmethod
    def of(cls, tensors: tuple[Tensor, ...]) -> "Geometry":
        sizes: list[int] = []
        strides: list[int] = []
        for x in tensors:
            sizes += x.shape
            strides += x.stride()
        return cls(tensors, sizes, strides)


Runner = Callable[[tuple[Any, ...], list[int]], None]  # for a signature; takes the arguments and the tensors' addresses
Family = Callable[[tuple[Any, ...], Geometry], Runner]

_RECENT = 8  # signatures of one kind that are tried in turn; a model's layers alternate between few
_MOST = 4096  # kinds, or families, of one operator and device type
_dtype_and_device = operator.attrgetter("dtype", "device")


def _ranges(options: tuple[Any, ...], types: tuple[type, ...]) -> tuple[Any, ...]:
    """The options, with those of `types` reduced to all that checks and compiled code may know of them: whether they
    are at most 128, or else their power of two. That holds if all are positive and moderate."""
    if not all(2.0**-20 <= x <= 2.0**40 for x in options if type(x) in types):
        return options
    return tuple([range(max(math.ceil(x) - 1, 127).bit_length()) if type(x) in types else x for x in options])


class _Pattern:
    """Says which family a call is of. It serves calls whose tensors have the names and ranks of this one's."""

    def __init__(self, tensors: dict[str, Tensor], axes: Axes) -> None:
        *starts, end = itertools.accumulate([x.dim() for x in tensors.values()], initial=0)
        first = {name: start for (name, x), start in zip(tensors.items(), starts, strict=True) if x.dim()}
        against = [end] * end  # the axis that each is measured against; `end` stands for 0
        for group in axes.firsts:
            members = [first[x] + (tensors[x].dim() - 1) * (x in axes.transposed) for x in group if x in first]
            for axis in members:
                against[axis] = members[0]
        self._stride_bits: list[int] = []
        self._address_bits: list[int] = []
        self._dense: list[int] = []  # changing axes of data, which may have any stride only while their size is 1
        for name, x in tensors.items():
            if name in axes.lasts and name in first:
                against[first[name] + x.dim() - 1] = first[name] + x.dim() - 1
                self._dense += [first[name] + x.dim() - 1] * x.is_floating_point()
            # Kernels are compiled for a cache's strides, and for whether other rows of data can be moved in 16 bytes.
            alignment = 0 if name in axes.lasts or name in axes.transposed or x.dim() < 2 else 15
            self._stride_bits += [-1 if is_cache(name) or i == x.dim() - 1 else alignment for i in range(x.dim())]
            self._address_bits.append(alignment)
        self._against = operator.itemgetter(*against, end, end)
        self.families: dict[tuple[Any, ...], Family] = {}

    def key(self, geometry: Geometry, addresses: list[int]) -> tuple[Any, ...]:
        tensors, sizes, strides = geometry
        return (
            *map(operator.sub, sizes, self._against([*sizes, 0])),
            *map(operator.and_, strides, self._stride_bits),
            *map(operator.and_, addresses, self._address_bits),
            *map(_dtype_and_device, tensors),
            *[sizes[axis] == 1 for axis in self._dense],
            *(map(bool, sizes) if 0 in sizes else ()),
        )


class _Kind:
    """Calls that are given the same tensors, by name, and the same options but for the values of floats."""

    def __init__(self, present: list[int], patterns: dict[tuple[int, ...], _Pattern]) -> None:
        self.present, self.tensors_of = present, operator.itemgetter(*present)
        self.patterns = patterns  # by ranks; shared with the kinds whose integers are in the same ranges
        self.recent: list[tuple[Any, Callable[..., bool], Runner, Family]] = []  # the first two: alignments, guard


def _guard(tensors: tuple[Tensor, ...]) -> Callable[..., bool]:
    """Whether later tensors are like these. PyTorch's guards refuse one that is given twice, as in `rope(x, out=x)`."""
    ids = list(map(id, tensors))
    if len(set(ids)) == len(ids):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    firsts = list(map(ids.index, ids))
    pick, twins = operator.itemgetter(*dict.fromkeys(firsts)), operator.itemgetter(*firsts)
    check = TensorGuards(*pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda *later: all(map(operator.is_, later, twins(later))) and check(*pick(later))


class Signatures:
    """A model's layers repeat a signature, so the latest are tried first. PyTorch's own guards compare one in C++, at
    a quarter of the cost of reading every shape, stride, dtype and device from Python."""

    def __init__(self, schema: Schema, prepare: Callable[[Any, tuple[Any, ...]], Family]) -> None:
        self._names, self._count, self._optional, self._parse, self._axes = schema
        self._prepare = prepare
        self.clear()

    def clear(self) -> None:
        self._by_values: dict[tuple[Any, ...], _Kind] = {}
        self._kinds: dict[tuple[Any, ...], _Kind] = {}
        self._patterns: dict[tuple[Any, ...], dict[tuple[int, ...], _Pattern]] = {}
        self._family_count = 0

    def find(self, backend: Any, args: tuple[Any, ...]) -> tuple[Runner, list[int]]:
        """The runner, and the addresses to give it."""
        options, optional = args[self._count :], self._optional
        values = (options, backend, *map(type, args[optional])) if optional else (options, backend)
        kind = self._by_values.get(values) or self._find_kind(values, args)
        tensors = kind.tensors_of(args)
        addresses = list(map(Tensor.data_ptr, tensors))
        alignments = math.gcd(16, *addresses) == 16 or [x & 15 for x in addresses]
        for known, matches, run, _ in kind.recent:
            if known == alignments and matches(*tensors):
                return run, addresses

        geometry = Geometry.of(tensors)
        family = self._find_family(kind, backend, args, geometry, addresses)
        run, recent = family(args, geometry), kind.recent
        if len(recent) > 1 and recent[0][3] is recent[1][3] is family:  # the batch drifts, and older sizes are past
            recent = [recent[0], *recent[2:]]
        kind.recent = [(alignments, _guard(tensors), run, family), *recent[: _RECENT - 1]]
        return run, addresses

    def _find_kind(self, values: tuple[Any, ...], args: tuple[Any, ...]) -> _Kind:
        if len(self._kinds) >= _MOST:
            self.clear()
        elif len(self._by_values) >= _MOST:
            self._by_values.clear()
        key = _ranges(values[0], (float,)), values[1:]
        if (kind := self._kinds.get(key)) is None:
            patterns = self._patterns.setdefault((_ranges(values[0], (float, int)), values[1:]), {})
            kind = self._kinds[key] = _Kind([i for i in range(self._count) if args[i] is not None], patterns)
        self._by_values[values] = kind
        return kind

    def _find_family(
        self, kind: _Kind, backend: Any, args: tuple[Any, ...], geometry: Geometry, addresses: list[int]
    ) -> Family:
        ranks = tuple(map(Tensor.dim, geometry.tensors))
        if (pattern := kind.patterns.get(ranks)) is None:
            named = {self._names[i]: args[i] for i in kind.present}
            pattern = kind.patterns[ranks] = _Pattern(named, self._axes(self._parse(*args)))
        key = pattern.key(geometry, addresses)
        if (family := pattern.families.get(key)) is None:
            family = pattern.families[key] = self._prepare(backend, args)
            self._family_count += 1
            if self._family_count >= _MOST:
                self.clear()
        return family
