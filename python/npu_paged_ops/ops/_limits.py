"""The largest call that any device takes. Kernels count tokens and rows in 32 bits; only offsets have 64."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

MAX_SIZE = 1 << 30  # so that a position, with a tile or a window added, stays within int32


def is_cache(name: str) -> bool:
    return name.endswith("_cache")


def check(tensors: Mapping[str, Tensor]) -> None:
    """Caches are [N, P, Hk, D] here."""
    page = next((x.shape[1] for name, x in tensors.items() if is_cache(name)), 0)
    for name, x in tensors.items():
        if max(x.shape, default=0) >= MAX_SIZE:
            raise ValueError(f"{name} must have every axis shorter than 2^30, got shape {list(x.shape)}")
        if x.dim() == 3 and x.shape[0] * x.shape[1] >= MAX_SIZE:
            raise ValueError(f"{name} must have fewer than 2^30 tokens times heads, got shape {list(x.shape)}")
        if name.endswith("block_table") and x.shape[1] * page >= MAX_SIZE:
            raise ValueError(f"a row of {name} must hold fewer than 2^30 tokens, got {x.shape[1]} pages of {page}")


def safe_size(tensors: Mapping[str, Tensor]) -> int:
    """`check` passes calls with these heads and pages as long as every axis is shorter than this."""
    return MAX_SIZE // max([x.shape[1] for x in tensors.values() if x.dim() > 2] + [1])


def new_output(name: str, x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An output that the argument `x` sizes. It is made before `check` runs, so a failure may be that limit's."""
    try:
        return x.new_empty(shape) if dtype is None else x.new_empty(shape, dtype=dtype)
    except RuntimeError:
        check({name: x})
        raise
