"""Checks of shape, dtype, device and options. They read no data, so they serve fake tensors too."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT32 = torch.finfo(torch.float32)
FLOAT8 = torch.float8_e4m3fn
DATA_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
STORED_DTYPES = (*DATA_DTYPES, torch.int8, FLOAT8)
PER_HEAD_DTYPES = (*DATA_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64, torch.uint32)
MAX_HEAD_SIZE = 576
MAX_TREE_SIZE = 128
NO_KV_LAYOUT = ". This operator has no kv_layout: pass an [N, Hk, P, D] cache as its .transpose(1, 2)"


def surely(fault: Any) -> bool:
    """A fault that depends on a symbolic size is left for the real call to find, so that a check fixes no size."""
    if fault is True or fault is False:
        return fault
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which imports SymPy

    return statically_known_true(fault)


def _either(options: Sequence[Any]) -> str:
    names = [str(x).removeprefix("torch.") for x in options]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"


def same_device(tensors: dict[str, Tensor]) -> None:
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        if x.device != first.device:
            raise ValueError(f"{name} must be on the device of {first_name}, {first.device}, got {x.device}")


def choice(name: str, value: str, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be {_either([repr(x) for x in options])}, got {value!r}")


def finite(name: str, value: float | None) -> None:
    if value is not None and not abs(value) <= FLOAT32.max:
        raise ValueError(f"{name} must be finite in float32, got {value}")


def dtype(name: str, x: Tensor, options: Sequence[torch.dtype]) -> None:
    if x.dtype not in options:
        raise TypeError(f"{name} must be {_either(options)}, got {_either([x.dtype])}")


def not_bytes(**caches: Tensor | None) -> None:
    """Engines allocate a float8 cache as uint8."""
    for name, x in caches.items():
        if x is not None and x.dtype == torch.uint8:
            raise TypeError(f"{name} must not be uint8: a float8 cache held as bytes is its .view(torch.float8_e4m3fn)")


def same_dtype(name: str, x: Tensor, other_name: str, other: Tensor, *, also: torch.dtype | None = None) -> None:
    if x.dtype != other.dtype and x.dtype != also:
        alternative = "" if also in (None, other.dtype) else f", or be {_either([also])}"
        raise TypeError(
            f"{name} must have the dtype of {other_name}, {_either([other.dtype])}{alternative}, "
            f"got {_either([x.dtype])}"
        )


def rank(name: str, x: Tensor, axes: str) -> None:
    """`axes` names them, as in "T, H, D"."""
    if x.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], got {list(x.shape)}")


def same_size(what: str, name: str, size: int, other_name: str, other_size: int) -> None:
    if surely(size != other_size):
        raise ValueError(f"{name} must have the {what} of {other_name}, {other_size}, got {size}")


def shape(name: str, x: Tensor, expected: Sequence[int], source: str) -> None:
    if x.dim() != len(expected) or any(surely(a != b) for a, b in zip(x.shape, expected, strict=True)):
        raise ValueError(f"{name} must have shape {list(expected)} to match {source}, got {list(x.shape)}")


def data(name: str, x: Tensor, axes: str) -> None:
    """A tensor that kernels read or write in runs along its last axis."""
    rank(name, x, axes)
    if surely(x.stride(-1) != 1) and surely(x.shape[-1] > 1) and surely(x.numel() > 0):
        raise ValueError(f"{name} must have a dense last axis, of stride 1, got strides {list(x.stride())}")


def writable(name: str, x: Tensor) -> None:
    """Refuses strides that are sure to overlap: 0, or too short for the tensor's elements to fit."""
    if isinstance(x.numel(), int) and x.is_contiguous():
        return
    axes = list(zip(x.shape, x.stride(), strict=True))
    extent = 1 + sum((size - 1) * stride for size, stride in axes)
    if surely(extent < x.numel()) or any(surely(stride == 0) and surely(size > 1) for size, stride in axes):
        raise ValueError(f"{name} is written, so its elements must not share memory, got strides {list(x.stride())}")


def index(name: str, x: Tensor, axes: str) -> None:
    dtype(name, x, INDEX_DTYPES)
    rank(name, x, axes)


def cache(name: str, x: Tensor, kv_layout: str) -> tuple[int, int, int, int]:
    """Returns N, P, Hk and the head size."""
    choice("kv_layout", kv_layout, ("NHD", "HND"))
    data(name, x, "N, P, Hk, D" if kv_layout == "NHD" else "N, Hk, P, D")
    blocks, page, kv_heads, size = x.shape
    if surely(page < 1) or surely(kv_heads < 1) or surely(size < 1):
        raise ValueError(f"{name} must have a page size, head count and head size of at least 1, got {list(x.shape)}")
    return (blocks, page, kv_heads, size) if kv_layout == "NHD" else (blocks, kv_heads, page, size)


def shared_cache(name: str, x: Tensor) -> int:
    """Of one KV head, which all query heads share. Returns its size."""
    _, page, kv_heads, size = cache(name, x, "NHD")
    if surely(kv_heads != 1):
        hint = NO_KV_LAYOUT if surely(page == 1) else ""
        raise ValueError(f"{name} must have one KV head, as [N, P, 1, D], got {list(x.shape)}{hint}")
    return size


def scale_cache(x: Tensor, keys_name: str, keys: Tensor) -> None:
    """`keys` is a valid cache, in the same layout."""
    dtype(f"with scale_cache, {keys_name}", keys, (FLOAT8,))
    dtype("scale_cache", x, (torch.float32,))
    data("scale_cache", x, "N, P, Hk, G")
    groups, size = x.shape[3], keys.shape[3]
    shape("scale_cache", x, (*keys.shape[:3], groups), keys_name)
    if surely(groups < 1) or surely(size % groups != 0):
        raise ValueError(f"scale_cache must cut the {size} channels of {keys_name} into equal groups, got {groups}")


def suspect_layout(error: Exception, kv_layout: str, check: Callable[[str], None]) -> None:
    """Caches in the other layout fail on heads or on lengths. Says so in `error`, if that layout passes `check`."""
    other = {"NHD": "HND", "HND": "NHD"}.get(kv_layout, kv_layout)
    with contextlib.suppress(ValueError, IndexError, TypeError):
        check(other)
        error.args = (f"{error}. The call would fit with kv_layout={other!r}, or each cache's .transpose(1, 2)",)


def cache_pair(
    key_cache: Tensor, value_cache: Tensor, kv_layout: str, *, one_table: bool = True
) -> tuple[int, int, int]:
    """Returns Hk, D and Dv."""
    blocks, page, kv_heads, d = cache("key_cache", key_cache, kv_layout)
    value_blocks, value_page, value_heads, dv = cache("value_cache", value_cache, kv_layout)
    if one_table:
        same_size("block count", "value_cache", value_blocks, "key_cache", blocks)
    same_size("page size", "value_cache", value_page, "key_cache", page)
    same_size("head count", "value_cache", value_heads, "key_cache", kv_heads)
    return kv_heads, d, dv


def scale(name: str, tensor: Tensor | None, number: float | None, kv_heads: int) -> None:
    finite(name, number)
    if tensor is None:
        return
    if number is not None:
        raise ValueError(f"{name} must be a tensor or a number, got both")
    dtype(name, tensor, PER_HEAD_DTYPES)
    if tensor.dim() > 1 or (surely(tensor.numel() != 1) and surely(tensor.numel() != kv_heads)):
        raise ValueError(
            f"{name} must hold 1 value, or one for each of the cache's {kv_heads} KV heads, got {list(tensor.shape)}"
        )


def per_head(name: str, x: Tensor | None, query_name: str, query: Tensor) -> None:
    if x is not None:
        dtype(name, x, PER_HEAD_DTYPES)
        shape(name, x, (query.shape[1],), f"the heads of {query_name}")


def sequences(
    query_name: str, query: Tensor, block_table: Tensor, context_lens: Tensor, cu_seqlens_q: Tensor | None
) -> None:
    """Without `cu_seqlens_q`, every sequence has one query."""
    index("block_table", block_table, "B, pages")
    index("context_lens", context_lens, "B")
    batch = block_table.shape[0]
    same_size("batch size", "context_lens", context_lens.shape[0], "block_table", batch)
    if cu_seqlens_q is None:
        same_size("batch size", query_name, query.shape[0], "block_table", batch)
    else:
        index("cu_seqlens_q", cu_seqlens_q, "B + 1")
        shape("cu_seqlens_q", cu_seqlens_q, (batch + 1,), "block_table and context_lens")


def attention_outputs(
    out: Tensor, lse: Tensor | None, query_name: str, query: Tensor, value_name: str, dv: int
) -> None:
    same_dtype("out", out, query_name, query)
    shape("out", out, (*query.shape[:2], dv), f"{query_name} and {value_name}")
    data("out", out, "T, H, Dv")
    writable("out", out)
    if lse is not None:
        dtype("lse", lse, (torch.float32,))
        shape("lse", lse, query.shape[:2], query_name)
        writable("lse", lse)
