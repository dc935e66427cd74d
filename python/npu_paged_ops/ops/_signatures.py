"""Remembers what was worked out for a call's signature: everything about it but its tensors' addresses and contents."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

Runner = Callable[[tuple[Any, ...], list[int]], None]  # takes the arguments, and the addresses of the tensors

_MAX_SIGNATURES = 2048  # for one operator and device type; each takes a few KiB


class _Entry(NamedTuple):
    tensors_of: Callable[[tuple[Any, ...]], tuple[Tensor, ...]]
    matches: Callable[..., bool]
    alignments: list[int]
    aligned: bool  # they are all 0
    run: Runner


def _guard(tensors: tuple[Tensor, ...], firsts: tuple[int, ...]) -> Callable[..., bool]:
    """Whether later tensors are like these. PyTorch's guards refuse one that is given twice, as in `rope(x, out=x)`."""
    pick = operator.itemgetter(*dict.fromkeys(firsts))
    distinct = pick(tensors)
    sizes, strides = [list(x.shape) for x in distinct], [list(x.stride()) for x in distinct]
    check = TensorGuards(*distinct, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]
    if len(distinct) == len(tensors):
        return check
    twins = operator.itemgetter(*firsts)
    return lambda *later: all(map(operator.is_, later, twins(later))) and check(*pick(later))


class Signatures:
    """A model's layers repeat one signature, so the last is tried first. PyTorch's own guards compare it in C++, at a
    fifth of the cost of reading every shape, stride, dtype and device from Python."""

    def __init__(self, schema: str, prepare: Callable[[str, tuple[Any, ...]], Runner]) -> None:
        self._count, self._has_optional = schema.count("Tensor"), re.search(r"Tensor\S*\?", schema) is not None
        self._prepare = prepare
        self._latest: dict[tuple[Any, ...], _Entry] = {}
        self._all: dict[tuple[Any, ...], _Entry] = {}

    def find(self, package: str, args: tuple[Any, ...]) -> tuple[Runner, list[int]]:
        """The runner, and the addresses to give it."""
        count = self._count
        kind = (package, args[count:], *map(type, args[:count])) if self._has_optional else (package, args[count:])
        entry = self._latest.get(kind)
        if entry is not None:
            tensors_of, matches, alignments, aligned, run = entry
            tensors = tensors_of(args)
            addresses = list(map(Tensor.data_ptr, tensors))
            same = math.gcd(16, *addresses) == 16 if aligned else [x & 15 for x in addresses] == alignments
            if same and matches(*tensors):
                return run, addresses

        present = [i for i in range(count) if args[i] is not None]
        tensors = tuple([args[i] for i in present])
        addresses = list(map(Tensor.data_ptr, tensors))
        alignments = [x & 15 for x in addresses]
        firsts = tuple(map(list(map(id, tensors)).index, map(id, tensors)))  # where each tensor was first given
        # Modes and kinds of tensor change no plan, but PyTorch's guards tell them apart, so each needs its own.
        signature = (
            kind, firsts, torch.is_inference_mode_enabled(), torch._C._is_any_autocast_enabled(), *alignments,
            *[(x.shape, x.stride(), x.dtype, x.device, type(x), x.requires_grad, x.is_inference()) for x in tensors],
        )  # fmt: skip
        entry = self._all.get(signature)
        if entry is None:
            run = self._prepare(package, args)
            if len(self._all) >= _MAX_SIGNATURES:
                self.clear()
            entry = _Entry(operator.itemgetter(*present), _guard(tensors, firsts), alignments, not any(alignments), run)
            self._all[signature] = entry
        self._latest[kind] = entry
        return entry.run, addresses

    def clear(self) -> None:
        self._latest.clear()
        self._all.clear()
