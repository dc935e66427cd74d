"""Where a call's tensors lie: any strides and offset, inside poison that shows a stray read or write."""

import itertools
import math
from typing import NamedTuple

import torch

from tests import oracle
from tests.calls import tensors_of

BAND = 4096  # elements on each side, beyond one more step along the first axis


class Layout(NamedTuple):
    order: tuple[int, ...]  # of the axes in memory, outermost first
    gaps: tuple[int, ...]  # unused entries at the end of each axis
    offset: int


def some_layout(pick, rank, aligned, *, first_axis_outermost=False):
    """With a dense last axis. An aligned one keeps rows of 16 bytes aligned, and the others never do."""
    orders = [order for order in itertools.permutations(range(rank - 1)) if not (first_axis_outermost and order[0])]
    offset, last_gap = pick([(0, 0), (0, 0), (16, 0), (0, 16)] if aligned else [(1, 0), (0, 1), (3, 3), (2, 2)])
    order, gaps = pick(orders[:1] + orders), [pick([0, 0, 0, 1]) for _ in range(rank - 1)]
    return Layout((*order, rank - 1), (*gaps, last_gap), offset)


def _poison(dtype):
    if dtype == torch.bool:
        return torch.tensor(True)
    return torch.tensor(math.nan if dtype.is_floating_point else -128 if dtype.itemsize == 1 else 2**31 - 1).to(dtype)


def is_poison(x):
    return x.float().isnan() if x.is_floating_point() else x == _poison(x.dtype)


def placed(x, layout):
    strides, extent = [0] * x.dim(), 1
    for axis in reversed(layout.order):
        strides[axis] = extent
        extent *= max(x.shape[axis] + layout.gaps[axis], 1)
    band = BAND + -(-strides[0] // 16) * 16
    pool = torch.full((extent + 2 * band,), oracle.bits(_poison(x.dtype)).item(), dtype=oracle.bits(x).dtype)
    return pool.as_strided(x.shape, strides, band + layout.offset).copy_(oracle.bits(x)).view(x.dtype)


def placed_together(xs, axis, layout):
    """Disjoint views of one pool, as a fused projection or a joint KV cache gives."""
    joint = torch.cat([oracle.bits(x) for x in xs], axis).view(xs[0].dtype)
    return placed(joint, layout).split([x.shape[axis] for x in xs], axis)


def scattered(pick, x):
    """For indices, LSEs and vectors of heads, whose last axis need not be dense."""
    return placed(x[..., None], some_layout(pick, x.dim() + 1, pick([True, False])))[..., 0]


class Watch:
    """Remembers every storage of a call, with its gaps and bands."""

    def __init__(self, case):
        self._case, self._pools = case, {}
        for name, x in tensors_of(case).items():
            if (address := x.untyped_storage().data_ptr()) not in self._pools:
                now = torch.empty(0, dtype=oracle.bits(x).dtype).set_(x.untyped_storage())
                self._pools[address] = name, now, now.clone()

    def assert_unchanged(self, but=()):
        for x in (self._case[name] for name in but if self._case.get(name) is not None):
            then = self._pools[x.untyped_storage().data_ptr()][2]
            then.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(oracle.bits(x))
        for name, now, then in self._pools.values():
            oracle.assert_same_bits(now, then, f"the storage of {name}")
